//! Dequantising packed weights, whose layout [`Packing`] describes. A thread takes whole sub-blocks of 32 weights.

mod grid;
pub mod int16;
mod pairs;
mod scales;
mod words;

use cubecl::prelude::*;
use half::bf16;

use super::intrinsics::{Dialect, HIGH_HALVES, in_register, permute, prmt};
use super::launch::{CHUNK, Chunk};
use crate::packed::Packing;
use crate::packed::definition::Codes;
use crate::packed::packing::{SUB_BLOCK, quad_mask};
use scales::{of_half, shuffled, widen};
pub use words::{load_low, load_tail, load_words, registers};

/// Chunks in a sub-block.
pub const SUB_BLOCK_CHUNKS: usize = SUB_BLOCK / CHUNK;

/// The layout, instruction set and precision that the dequantising code is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reader {
    pub packing: Packing,
    pub dialect: Dialect,
    /// Whether to use the faster, less exact arithmetic that [`Ops::relaxed`](crate::Ops::relaxed) allows.
    pub relaxed: bool,
    /// The word of the buffer at which the grid starts, or the first expert's table of groups.
    pub table: usize,
    /// The words from one expert's table of groups to the next.
    pub table_stride: usize,
}

impl Reader {
    /// A code becomes a float by being put among the mantissa's bits of this power of two, where they count in
    /// ones. That is one instruction, and NVIDIA's conversion of integers takes the time of eight.
    fn offset(&self) -> f32 {
        if self.fills_bytes() { 32768.0 } else { 128.0 }
    }

    /// The reader of the plain bytes that [`grid::widen`] gives.
    fn widened(&self) -> Self {
        Self { packing: self.packing.widened(), ..*self }
    }

    fn decodes_in_pairs(&self) -> bool {
        self.relaxed && self.dialect == Dialect::Ptx && !self.fills_bytes() && self.packing.has_integer_products()
    }

    /// Whether BF16 values are made by [`truncate`].
    fn truncates(&self) -> bool {
        self.relaxed && self.dialect == Dialect::Amd && self.packing.has_integer_products()
    }

    fn table(&self) -> [u32; 4] {
        bytemuck::cast(self.packing.table().unwrap_or_default())
    }

    /// Whether its table is read by [`look_up_run`].
    fn looks_up_runs(&self) -> bool {
        self.packing.table().is_some() && self.dialect == Dialect::Ptx
    }

    /// Whether integer products take such runs as they are. A run has codes of both halves, which must share a scale.
    fn multiplies_runs(&self) -> bool {
        self.looks_up_runs() && !self.packing.scales_halves()
    }

    /// Whether a code, after any table, can pass 127.
    fn fills_bytes(&self) -> bool {
        self.packing.largest_code > 127
    }
}

/// Rounds F32 to `F`, to nearest even. AMD has no instruction that makes BF16, and the compiler's sequence for it
/// spends half its time on keeping NaN. This one keeps only a [`plain_nan`], whose payload no carry can overflow.
#[cube]
fn narrow<F: Float>(values: Chunk<f32>, #[comptime] dialect: Dialect) -> Chunk<F> {
    let (to, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    if comptime!(dialect == Dialect::Amd && to == bf16_type) {
        let bits = Chunk::<u32>::reinterpret(values);
        let carried =
            bits + Chunk::<u32>::new(0x7fffu32) + ((bits >> Chunk::<u32>::new(16u32)) & Chunk::<u32>::new(1u32));
        Chunk::<F>::reinterpret(Chunk::<u16>::cast_from(carried >> Chunk::<u32>::new(16u32)))
    } else {
        Chunk::<F>::cast_from(values)
    }
}

/// What makes cutting a value down to BF16 nearly as good as rounding it: half a step, on average over the mantissas.
/// The error is then under three quarters of a step, and values that BF16 holds stay as they are.
const HALF_A_STEP: f32 = 1.0 + 1.0 / 512.0 / std::f32::consts::LN_2;

/// The high halves of F32 values, as BF16. It takes AMD a fifth of the instructions of [`narrow`].
#[cube]
fn truncate<F: Float>(values: Chunk<f32>) -> Chunk<F> {
    let bits = Chunk::<u32>::reinterpret(values);
    let mut pairs = Vector::<u32, Const<4>>::empty();
    #[unroll]
    for i in 0..4usize {
        let (low, high) = (bits.extract(comptime!(2 * i)), bits.extract(comptime!(2 * i + 1)));
        pairs.insert(i, permute(low, high, HIGH_HALVES.runtime(), Dialect::Amd));
    }
    Chunk::<F>::reinterpret(pairs)
}

/// `x`, with the smallest payload if it is NaN. A comparison would cost AMD a scalar register for each value.
#[cube]
fn plain_nan(x: f32, #[comptime] dialect: Dialect) -> f32 {
    if comptime!(dialect == Dialect::Amd) {
        let bits = u32::reinterpret(x);
        f32::reinterpret((bits & 0x8000_0000u32) | min(bits & 0x7fff_ffff, 0x7f80_0001))
    } else {
        x
    }
}

/// The table's entries for the four codes in the low or the high half of a word, in the order that they lie there.
/// That suits NVIDIA's selectors, which are half a byte each.
#[cube]
fn look_up_run(word: u32, #[comptime] high: bool, #[comptime] reader: Reader) -> u32 {
    let (table, shift) = (comptime!(reader.table()), comptime!(if high { 16u32 } else { 0 }));
    let (a, b) = (in_register(comptime!(table[0])), comptime!(table[1]).runtime());
    let (c, d) = (in_register(comptime!(table[2])), comptime!(table[3]).runtime());
    if comptime!(reader.fills_bytes()) {
        let (within, which) = (word & 0x7777_7777, ((word >> 1) & 0x4444_4444) | 0x3210_3210);
        prmt(prmt(a, b, within >> shift), prmt(c, d, within >> shift), which >> shift)
    } else {
        // A selector's top bit asks for its byte's sign, which is zero. The multiplier has time for the sum.
        prmt(a, b, word >> shift) * in_register(1u32) + prmt(c, d, (word ^ 0x8888_8888u32) >> shift)
    }
}

/// The table's entries for the low or the high half of each byte.
#[cube]
fn look_up(word: u32, #[comptime] high: bool, #[comptime] reader: Reader) -> u32 {
    let (table, dialect) = (comptime!(reader.table()), comptime!(reader.dialect));
    if comptime!(reader.looks_up_runs()) {
        let selectors = comptime!(if high { 0x7531u32 } else { 0x6420 }).runtime();
        prmt(look_up_run(word, false, reader), look_up_run(word, true, reader), selectors)
    } else {
        let (a, b) = (comptime!(table[0]).runtime(), comptime!(table[1]).runtime());
        let (c, d) = (comptime!(table[2]).runtime(), comptime!(table[3]).runtime());
        let quad = word >> comptime!(if high { 4u32 } else { 0 });
        let (within, which) = (quad & comptime!(quad_mask(3)), ((quad >> 1) & 0x0404_0404) | 0x0302_0100);
        permute(permute(a, b, within, dialect), permute(c, d, within, dialect), which, dialect)
    }
}

/// Quad `q` of the `nth` of the sub-blocks that were loaded to `words[at..]`, after any table.
#[cube]
fn quad(
    words: &Array<u32>,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] nth: usize,
    #[comptime] q: usize,
    #[comptime] reader: Reader,
) -> u32 {
    let (low, high) = (comptime!(reader.packing.bits[0]), comptime!(reader.packing.bits[1]));
    let lows = words[comptime!(at + nth * low + q % low)];
    let mut codes = (lows >> comptime!((q / low * low) as u32)) & comptime!(quad_mask(low));
    if comptime!(high > 0) {
        let (highs, from) =
            (words[comptime!(at + sub_blocks * low + nth * high + q % high)], comptime!(q / high * high));
        let moved = (highs >> comptime!(from.saturating_sub(low) as u32)) << comptime!(low.saturating_sub(from) as u32);
        codes |= moved & comptime!(quad_mask(high) << low);
    }
    if comptime!(reader.packing.table().is_some()) {
        codes = look_up(lows, comptime!(q >= 4), reader);
    }
    codes
}

/// One chunk of the codes that were loaded to `words[at..]`, as F32, each plus [`Reader::offset`].
#[cube]
fn codes(
    words: &Array<u32>,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] chunk: usize,
    #[comptime] reader: Reader,
) -> Chunk<f32> {
    let offset = comptime!(reader.offset().to_bits()).runtime();
    let mut out = Chunk::<f32>::empty();
    #[unroll]
    for q in comptime!(chunk % SUB_BLOCK_CHUNKS * 2)..comptime!(chunk % SUB_BLOCK_CHUNKS * 2 + 2) {
        let four = quad(words, at, sub_blocks, comptime!(chunk / SUB_BLOCK_CHUNKS), q, reader);
        #[unroll]
        for byte in 0..4usize {
            let selectors =
                comptime!(if reader.fills_bytes() { 0x0704_0004 | byte << 8 } else { 0x0700_0404 | byte << 16 });
            let bits = permute(four, offset, comptime!(selectors as u32).runtime(), reader.dialect);
            out.insert(comptime!(q % 2 * 4 + byte), f32::reinterpret(bits));
        }
    }
    out
}

/// One chunk of the E4M3 codes that were loaded to `words[at..]`, each over 256. That is what its bits mean in an F16.
#[cube]
fn small_floats(words: &Array<u32>, #[comptime] at: usize, #[comptime] chunk: usize) -> Chunk<f32> {
    let mut out = Chunk::<f32>::empty();
    #[unroll]
    for i in 0..4usize {
        let high_bytes = words[comptime!(at + 2 * chunk + i / 2)] << comptime!(if i % 2 == 0 { 8u32 } else { 0 });
        let halves = (high_bytes & 0x8000_8000u32) | ((high_bytes >> 1) & 0x3f80_3f80);
        out.insert(comptime!(i / 2 * 4 + i % 2), widen(halves, 0usize));
        out.insert(comptime!(i / 2 * 4 + i % 2 + 2), widen(halves, 1usize));
    }
    out
}

/// Where a thread's sub-blocks are.
#[derive(CubeType)]
pub struct Origin {
    pub expert: usize,
    /// The first word of their row's tail.
    pub tail: usize,
    pub sub_block: usize,
}

/// Dequantises the sub-blocks that were loaded to `words[at..]` into `out`, rounded to `F`.
#[cube]
pub fn decode<F: Float, W: Float, N: Size, T: Float, M: Size>(
    values: &[Vector<W, N>],
    tails: &[Vector<T, M>],
    origin: &Origin,
    words: &Array<u32>,
    out: &mut Array<Chunk<F>>,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) {
    if comptime!(reader.packing.grid().is_some()) {
        let wide = grid::widen::<W, N>(values, words, origin.sub_block, at, sub_blocks, reader);
        decode_codes::<F, W, N, T, M>(
            values,
            tails,
            origin,
            &wide,
            out,
            0usize,
            sub_blocks,
            comptime!(reader.widened()),
        );
    } else {
        decode_codes::<F, W, N, T, M>(values, tails, origin, words, out, at, sub_blocks, reader);
    }
}

/// [`decode`], for codes that index no grid.
#[cube]
fn decode_codes<F: Float, W: Float, N: Size, T: Float, M: Size>(
    values: &[Vector<W, N>],
    tails: &[Vector<T, M>],
    origin: &Origin,
    words: &Array<u32>,
    out: &mut Array<Chunk<F>>,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) {
    let (packing, offset, dialect) = (comptime!(reader.packing), comptime!(reader.offset()), comptime!(reader.dialect));
    let (to, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    #[unroll]
    for half in 0..comptime!(2 * sub_blocks) {
        let shared = of_half(words, origin.sub_block, at, sub_blocks, half, packing);
        let (scale, minimum) = (plain_nan(shared.scale, dialect), plain_nan(shared.minimum, dialect));
        let zero = Chunk::<f32>::new(shared.zero + offset);
        #[unroll]
        for chunk in comptime!(2 * half)..comptime!(2 * half + 2) {
            if comptime!(reader.decodes_in_pairs() && to == bf16_type) {
                out[chunk] = pairs::decode::<F>(words, &shared, at, sub_blocks, chunk, reader);
            } else if comptime!(reader.truncates() && to == bf16_type) {
                let scale = shared.scale * HALF_A_STEP;
                let base = fma(-(shared.zero + offset), scale, shared.minimum * HALF_A_STEP);
                let codes = codes(words, at, sub_blocks, chunk, reader);
                out[chunk] = truncate::<F>(fma(codes, Chunk::<f32>::new(scale), Chunk::<f32>::new(base)));
            } else if comptime!(packing.codes == Codes::Fp8) {
                out[chunk] = narrow::<F>(small_floats(words, at, chunk) * Chunk::<f32>::new(scale * 256.0), dialect);
            } else {
                let mut decoded = codes(words, at, sub_blocks, chunk, reader);
                if comptime!(packing.is_shuffled()) {
                    #[unroll]
                    for i in 0..CHUNK {
                        let (sub_block, column) =
                            (origin.sub_block + comptime!(half / 2), comptime!(chunk % SUB_BLOCK_CHUNKS * CHUNK + i));
                        let own = shuffled::<W, N, T, M>(values, tails, origin, sub_block, column, reader);
                        decoded.insert(i, (decoded.extract(i) - (own.zero + offset)) * plain_nan(own.scale, dialect));
                    }
                } else if comptime!(reader.relaxed) {
                    // One instruction for each value, at the cost of 2⁻⁹ of a step at most.
                    let base = fma(-(shared.zero + offset), scale, minimum);
                    decoded = fma(decoded, Chunk::<f32>::new(scale), Chunk::<f32>::new(base));
                } else {
                    decoded = fma(decoded - zero, Chunk::<f32>::new(scale), Chunk::<f32>::new(minimum));
                }
                out[chunk] = narrow::<F>(decoded, dialect);
            }
        }
    }
}

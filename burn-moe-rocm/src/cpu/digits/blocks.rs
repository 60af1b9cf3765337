//! GGML's commonest blocks times one row of digits, read where they lie. For so few inputs, repacking a row would
//! take longer than the product, and the memory would idle during that.

use bytemuck::{Zeroable, cast, cast_slice};
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::vectors::{Bytes, Floats, Work};
use crate::Encoding;
use crate::packed::blocks::{AHEAD, scales_and_minima};
use crate::packed::packing::{BLOCK, quad_mask};
use crate::pages::prefetch;

/// Where some bits of a block's codes are. Each unit's are in a run of 32 bytes, one in each byte.
struct Part {
    start: usize,
    bits: usize,
    /// For each unit: its run, and the first of its bits there.
    runs: [usize; BLOCK],
    shifts: [u32; BLOCK],
}

trait Format {
    const BYTES: usize;
    const LOW: Part;
    const HIGH: Option<Part>;
    /// Whether it starts with two factors and 12 bytes of scales and minima. If not, it ends with a signed scale for
    /// each half of a unit, and their factor.
    const MINIMA: bool;
}

const NIBBLES: Part = Part { start: 16, bits: 4, runs: [0, 0, 1, 1, 2, 2, 3, 3], shifts: [0, 4, 0, 4, 0, 4, 0, 4] };

struct Q4K;
struct Q5K;
struct Q6K;

impl Format for Q4K {
    const BYTES: usize = 144;
    const LOW: Part = NIBBLES;
    const HIGH: Option<Part> = None;
    const MINIMA: bool = true;
}

impl Format for Q5K {
    const BYTES: usize = 176;
    const LOW: Part = Part { start: 48, ..NIBBLES };
    const HIGH: Option<Part> = Some(Part { start: 16, bits: 1, runs: [0; BLOCK], shifts: [0, 1, 2, 3, 4, 5, 6, 7] });
    const MINIMA: bool = true;
}

impl Format for Q6K {
    const BYTES: usize = 210;
    const LOW: Part = Part { start: 0, bits: 4, runs: [0, 1, 0, 1, 2, 3, 2, 3], shifts: [0, 0, 4, 4, 0, 0, 4, 4] };
    const HIGH: Option<Part> =
        Some(Part { start: 128, bits: 2, runs: [0, 0, 0, 0, 1, 1, 1, 1], shifts: [0, 2, 4, 6, 0, 2, 4, 6] });
    const MINIMA: bool = false;
}

pub fn reads(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::Q4K | Encoding::Q5K | Encoding::Q6K)
}

/// `out[r]` is the input `chosen` times the row `r` of `blocks`.
pub struct Product<'a, B: Bytes> {
    pub encoding: Encoding,
    pub blocks: &'a [u8],
    pub inputs: &'a Inputs<B>,
    pub chosen: usize,
    pub out: &'a mut [f32],
}

// Everything below must be inlined into `Bytes::run`, hence the plain loops.
impl<B: Bytes> Work<B> for Product<'_, B> {
    #[inline(always)]
    fn with(self, bytes: B) {
        match self.encoding {
            Encoding::Q4K => self.run::<Q4K>(bytes),
            Encoding::Q5K => self.run::<Q5K>(bytes),
            Encoding::Q6K => self.run::<Q6K>(bytes),
            other => unreachable!("{other} is repacked"),
        }
    }
}

/// Scales are looked up into the top byte of a word, which keeps their signs.
const TOP_BYTE: f32 = (1 << 24) as f32;

impl<B: Bytes> Product<'_, B> {
    #[inline(always)]
    fn run<F: Format>(self, bytes: B) {
        let (simd, per_block) = (bytes.simd(), BLOCK / B::UNITS);
        let (digits, sums) = self.inputs.row(self.chosen).split_at(GROUP * self.inputs.groups);
        let (digits, sums) = (digits.as_chunks::<GROUP>().0, cast_slice::<_, f32>(sums));
        for (out, row) in self.out.iter_mut().zip(self.blocks.chunks_exact(digits.len() / per_block * F::BYTES)) {
            let mut total = simd.splat_f32s(0.0);
            for (at, (block, x)) in row.chunks_exact(F::BYTES).zip(digits.chunks_exact(per_block)).enumerate() {
                prefetch(block, AHEAD, F::BYTES);
                let (scales, factors): (u128, _) = if F::MINIMA {
                    (cast(scales_and_minima(&block[4..])), [block[0], block[1], block[2], block[3]])
                } else {
                    (bytemuck::pod_read_unaligned(&block[192..208]), [block[208], block[209], 0, 0])
                };
                let (scales, [of_scales, of_minima]) = (bytes.repeat(scales), bytes.halves(factors));

                let mut sum = group::<B, F, 0>(bytes, block, scales, x, simd.splat_f32s(0.0));
                sum = group::<B, F, 1>(bytes, block, scales, x, sum);
                if per_block > 2 {
                    sum = group::<B, F, 2>(bytes, block, scales, x, sum);
                    sum = group::<B, F, 3>(bytes, block, scales, x, sum);
                }
                total = simd.mul_add_e_f32s(sum, simd.splat_f32s(of_scales), total);
                if F::MINIMA {
                    let minima = bytes.to_floats(bytes.look_up(scales, bytes.load(&const { minimum_of_each_unit() })));
                    let taken = simd.mul_f32s(minima, cast(bytes.load(&sums[BLOCK * at..])));
                    total = simd.mul_add_e_f32s(taken, simd.splat_f32s(-of_minima), total);
                }
            }
            *out = simd.reduce_sum_f32s(total) / TOP_BYTE;
        }
    }
}

/// Adds the products of a block's group of units number `N`, each times its scale.
#[inline(always)]
fn group<B: Bytes, F: Format, const N: usize>(
    bytes: B,
    block: &[u8],
    scales: B::Vector,
    x: &[[B::Vector; GROUP]],
    sum: Floats<B>,
) -> Floats<B> {
    let simd = bytes.simd();
    let mut codes = const { Gather::new(&F::LOW, N, B::UNITS) }.read(bytes, block);
    let high = const { if let Some(part) = &F::HIGH { Some(Gather::new(part, N, B::UNITS)) } else { None } };
    if let Some(high) = high {
        for (codes, high) in codes.iter_mut().zip(high.read(bytes, block)) {
            *codes = cast(simd.or_u32s(cast(*codes), simd.wrapping_dyn_shl_u32s(cast(high), simd.splat_u32s(4))));
        }
    }
    let scale = bytes.look_up(scales, bytes.load(&const { scale_of_each_word(N * B::UNITS, !F::MINIMA) }));
    simd.mul_add_e_f32s(bytes.product(codes, &x[N]), bytes.to_floats(scale), sum)
}

/// How a group's codes get from a [`Part`] into the order of the digits.
struct Gather {
    /// The first byte to load, and whether the group's runs go on into a second vector.
    start: usize,
    spills: bool,
    /// For both vectors of codes: the loaded word that each word is.
    words: [[u32; 16]; 2],
    shifts: [u32; 16],
    mask: u32,
}

impl Gather {
    const fn new(part: &Part, group: usize, units: usize) -> Self {
        let (first, in_vector) = (group * units % BLOCK, units / 2);
        let base = part.runs[first] / in_vector * in_vector;
        let (start, mask) = (part.start + 32 * base, quad_mask(part.bits));
        let (mut gather, mut word) = (Self { start, spills: false, words: [[0; 16]; 2], shifts: [0; 16], mask }, 0);
        while word < 4 * units {
            let (unit, run) = (first + word / 4, part.runs[first + word / 4] - base);
            let from = (8 * run + word % 4 / 2 * 4 + word % 2) as u32;
            (gather.words[0][word], gather.words[1][word], gather.shifts[word]) = (from, from + 2, part.shifts[unit]);
            gather.spills |= run >= in_vector;
            word += 1;
        }
        gather
    }

    #[inline(always)]
    fn read<B: Bytes>(&self, bytes: B, block: &[u8]) -> [B::Vector; 2] {
        let (simd, loaded, mut codes) = (bytes.simd(), bytes.load(&block[self.start..]), [B::Vector::zeroed(); 2]);
        if self.spills {
            codes = bytes.interleave(bytes.deal([loaded, bytes.load(&block[self.start + size_of::<B::Vector>()..])]));
        }
        for (codes, words) in codes.iter_mut().zip(&self.words) {
            let ordered = if self.spills { *codes } else { bytes.permute_words(loaded, bytes.load(words)) };
            let moved = simd.wrapping_dyn_shr_u32s(cast(ordered), cast(bytes.load(&self.shifts)));
            *codes = cast(simd.and_u32s(moved, simd.splat_u32s(self.mask)));
        }
        codes
    }
}

/// Indices that put this byte of a table at the top of a word, above zeros.
const fn on_top(byte: usize) -> u32 {
    (byte as u32) << 24 | 0x0080_8080
}

/// For a group of units from `first` on. The last two words of a unit are its second half's.
const fn scale_of_each_word(first: usize, of_halves: bool) -> [u32; 16] {
    let (mut words, mut word) = ([0; 16], 0);
    while word < 16 {
        words[word] = on_top(if of_halves { 2 * first + word / 2 } else { first + word / 4 });
        word += 1;
    }
    words
}

/// And zeros after the last.
const fn minimum_of_each_unit() -> [u32; 16] {
    let (mut words, mut unit) = ([0x8080_8080; 16], 0);
    while unit < BLOCK {
        words[unit] = on_top(BLOCK + unit);
        unit += 1;
    }
    words
}

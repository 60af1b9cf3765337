//! GEMV of Q4_K, Q5_K and Q6_K blocks, read in GGML's own layout, with int16 activations. For so few inputs, repacking
//! a row would take longer than the product, and the memory would idle during that.

use std::marker::PhantomData;

use bytemuck::{Zeroable, cast};
use pulp::Simd;

use super::inputs::Inputs;
use super::nested::{Block, Order, Sum};
use super::vectors::{Bytes, Work};
use crate::Encoding;
use crate::packed::blocks::{AHEAD, scales_and_minima};
use crate::packed::packing::{BLOCK, quad_mask};
use crate::pages::prefetch;

/// Where some bits of a block's codes are. Each sub-block's are in a run of 32 bytes, one in each byte.
struct Part {
    start: usize,
    bits: usize,
    /// For each sub-block: its run, and the first of its bits there.
    runs: [usize; BLOCK],
    shifts: [u32; BLOCK],
}

/// The byte layout of one of GGML's blocks of 256 weights.
trait Format {
    const BYTES: usize;
    const LOW: Part;
    const HIGH: Option<Part>;
    /// Whether it starts with two factors and 12 bytes of scales and minima. If not, it ends with a signed scale for
    /// each half of a sub-block, and their factor.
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

/// Whether blocks of `encoding` can be multiplied without repacking.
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

impl<B: Bytes> Product<'_, B> {
    #[inline(always)]
    fn run<F: Format>(self, bytes: B) {
        let length = self.inputs.groups * B::SUB_BLOCKS / BLOCK * F::BYTES;
        let zero = Sum::new(bytes, self.inputs, self.chosen);
        for (out, row) in self.out.iter_mut().zip(self.blocks.chunks_exact(length)) {
            let mut sum = zero;
            for (at, block) in row.chunks_exact(F::BYTES).enumerate() {
                prefetch(block, AHEAD, F::BYTES);
                sum.add(at, &Stored::<F>(block, PhantomData));
            }
            *out = sum.total();
        }
    }
}

struct Stored<'a, F>(&'a [u8], PhantomData<F>);

impl<B: Bytes, F: Format> Block<B> for Stored<'_, F> {
    const ORDER: Order = if F::MINIMA { Order::ScalesThenMinima } else { Order::Halves };

    #[inline(always)]
    fn scales(&self) -> (u128, [u16; 2]) {
        let block = self.0;
        if F::MINIMA {
            (cast(scales_and_minima(&block[4..])), bytemuck::pod_read_unaligned(&block[..4]))
        } else {
            (bytemuck::pod_read_unaligned(&block[192..208]), [u16::from_le_bytes([block[208], block[209]]), 0])
        }
    }

    #[inline(always)]
    fn codes<const N: usize>(&self, bytes: B) -> [B::Vector; 2] {
        let simd = bytes.simd();
        let mut codes = const { Gather::new(&F::LOW, N, B::SUB_BLOCKS, !F::MINIMA) }.read(bytes, self.0);
        let high = const {
            if let Some(part) = &F::HIGH { Some(Gather::new(part, N, B::SUB_BLOCKS, !F::MINIMA)) } else { None }
        };
        if let Some(high) = high {
            for (codes, high) in codes.iter_mut().zip(high.read(bytes, self.0)) {
                *codes = cast(simd.or_u32s(cast(*codes), simd.wrapping_dyn_shl_u32s(cast(high), simd.splat_u32s(4))));
            }
        }
        codes
    }
}

/// How a group's codes get from a [`Part`] into the order of the int16 activations.
struct Gather {
    /// The first byte to load, and whether the group's runs go on into a second vector.
    start: usize,
    spills: bool,
    /// See [`Inputs`] on the order of halves.
    splits: bool,
    /// For both vectors of codes: the loaded word that each word is.
    words: [[u32; 16]; 2],
    shifts: [u32; 16],
    mask: u32,
}

impl Gather {
    const fn new(part: &Part, group: usize, sub_blocks: usize, splits: bool) -> Self {
        let first = group * sub_blocks % BLOCK;
        let in_vector = sub_blocks / 2;
        let base = part.runs[first] / in_vector * in_vector;
        let start = part.start + 32 * base;
        let mask = quad_mask(part.bits);
        let mut gather = Self { start, spills: false, splits, words: [[0; 16]; 2], shifts: [0; 16], mask };
        let mut word = 0;
        while word < 4 * sub_blocks {
            let (sub_block, run) = (first + word / 4, part.runs[first + word / 4] - base);
            let [a, b] = if splits { [[0, 2], [1, 3], [4, 6], [5, 7]][word % 4] } else { [word % 4, word % 4 + 4] };
            (gather.words[0][word], gather.words[1][word]) = ((8 * run + a) as u32, (8 * run + b) as u32);
            gather.shifts[word] = part.shifts[sub_block];
            gather.spills |= run >= in_vector;
            word += 1;
        }
        gather
    }

    #[inline(always)]
    fn read<B: Bytes>(&self, bytes: B, block: &[u8]) -> [B::Vector; 2] {
        let simd = bytes.simd();
        let loaded = bytes.load(&block[self.start..]);
        let mut codes = [B::Vector::zeroed(); 2];
        if self.spills {
            codes = bytes.deal([loaded, bytes.load(&block[self.start + size_of::<B::Vector>()..])]);
            if self.splits {
                codes = bytes.interleave(codes);
            }
        }
        for (codes, words) in codes.iter_mut().zip(&self.words) {
            let ordered = if self.spills { *codes } else { bytes.permute_words(loaded, bytes.load(words)) };
            let moved = simd.wrapping_dyn_shr_u32s(cast(ordered), cast(bytes.load(&self.shifts)));
            *codes = cast(simd.and_u32s(moved, simd.splat_u32s(self.mask)));
        }
        codes
    }
}

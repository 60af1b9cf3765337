//! Packed weight rows times a few rows of int16 activations, on one thread.

use burn::tensor::DType;
use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::rows::{ByWidth, Codes, each_word, flatten, has_bases, padded};
use super::single::{BySubBlocks, by_blocks};
use super::vectors::{Bytes, Floats, Work};
use crate::Integers;
use crate::cpu::scales::RowScales;
use crate::cpu::unpack::PackedRows;
use crate::packed::definition::{Fine, Scales};
use crate::packed::packing::SUB_BLOCK;
use crate::pages::prefetch;

/// The fewest words between what is read and what is prefetched.
const AHEAD: usize = 768;

/// `out[t][r]` is the input `chosen[t]` times the weight row `r`.
pub struct Product<'a, 'b, B: Bytes> {
    pub rows: PackedRows<'a>,
    pub inputs: &'a Inputs<B>,
    /// The rows of `inputs` to multiply.
    pub chosen: &'a [usize],
    pub out: &'a mut [&'b mut [f32]],
}

// Everything below must be inlined into `Bytes::run`, hence the plain loops.
impl<B: Bytes> Work<B> for Product<'_, '_, B> {
    #[inline(always)]
    fn with(self, bytes: B) {
        let packing = self.rows.packing;
        match (self.chosen.len(), packing.scales, packing.bits) {
            (1, Scales::Nested(Fine::ScaleAndMinimum), [4, 0]) => by_blocks::<B, 0>(self, bytes),
            (1, Scales::Nested(Fine::ScaleAndMinimum), [4, 1]) => by_blocks::<B, 1>(self, bytes),
            (1, Scales::Nested(Fine::TwoScales), [4, 2]) => by_blocks::<B, 2>(self, bytes),
            (1, Scales::Grouped(format), _)
                if format == Integers::new(format.bits, SUB_BLOCK, DType::F16)
                    && packing.sub_blocks().is_multiple_of(B::SUB_BLOCKS) =>
            {
                BySubBlocks(self).run_for(packing, bytes);
            }
            _ => self.run_for(packing, bytes),
        }
    }
}

impl<B: Bytes> ByWidth<B> for Product<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(mut self, bytes: B) {
        let packing = self.rows.packing;
        let count = self.out[0].len();
        let sums = self.inputs.sums;
        let stored = &*padded(self.rows, count);
        // Each row's scales, then its bases. With one input, all rows use the same room in turn.
        let size = 2 * sums + 1;
        let kept = if self.chosen.len() == 1 { 0 } else { 1 };
        let mut all = vec![B::Vector::zeroed(); size + kept * (count - 1) * size];
        let mut decoded = RowScales::new(packing);

        let mut done = 0;
        while done < self.chosen.len() {
            let taken = match self.chosen.len() - done {
                4.. => 4,
                left => left.min(2),
            };
            for row in 0..count {
                let own = &stored[row * packing.row_words..];
                let affine = &mut all[kept * row * size..][..size];
                if done == 0 {
                    decoded.read(bytes.simd(), packing, own);
                    let (scales, bases) = cast_slice_mut(affine).split_at_mut(4 * B::SUB_BLOCKS * sums);
                    flatten(&decoded, packing, scales, bases);
                }
                match taken {
                    4 => self.row::<LOW, HIGH, TABLE, 4>(bytes, own, affine, done, row),
                    2 => self.row::<LOW, HIGH, TABLE, 2>(bytes, own, affine, done, row),
                    _ => self.row::<LOW, HIGH, TABLE, 1>(bytes, own, affine, done, row),
                }
            }
            done += taken;
        }
    }
}

#[expect(clippy::needless_range_loop)]
impl<B: Bytes> Product<'_, '_, B> {
    /// One row against the inputs `first..first + T`.
    #[inline(always)]
    fn row<const LOW: usize, const HIGH: usize, const TABLE: bool, const T: usize>(
        &mut self,
        bytes: B,
        words: &[u32],
        affine: &[B::Vector],
        first: usize,
        row: usize,
    ) {
        let simd = bytes.simd();
        let packing = self.rows.packing;
        let &Inputs { groups, sums: summed, .. } = self.inputs;
        let mut x: [&[[B::Vector; GROUP]]; T] = [&[]; T];
        let mut sums: [Floats<B>; T] = [simd.splat_f32s(0.0); T];
        for t in 0..T {
            let (quantised, halves) = self.inputs.row(self.chosen[first + t]);
            x[t] = quantised;
            let bases = if has_bases(packing) { &affine[summed..] } else { &[] };
            for (half, &base) in halves[..summed * B::LANES].chunks_exact(B::LANES).zip(bases) {
                sums[t] = simd.mul_add_e_f32s(cast(bytes.load(half)), cast(base), sums[t]);
            }
        }
        let per_sub_block = 1 + usize::from(packing.scales_halves());
        let owners = bytes.load(&const { [each_word(1, 4, 0), each_word(2, 2, 0)] }[per_sub_block - 1]);
        let codes = Codes::<B, LOW, HIGH, TABLE>::new(bytes, packing, words);
        let scales = cast_slice(affine);
        let ahead = packing.row_words.max(AHEAD);
        let step = packing.row_words.div_ceil(groups);
        for group in 0..groups {
            // A little at a time: a whole row at once would stall for as long as the work takes.
            prefetch(words, ahead + group * step, B::SUB_BLOCKS * (LOW + HIGH + 1));
            let sub_block = group * B::SUB_BLOCKS;
            let codes = codes.read(bytes, sub_block);
            let scale = cast(bytes.spread_words(&scales[per_sub_block * sub_block..], owners));
            for t in 0..T {
                sums[t] = simd.mul_add_e_f32s(bytes.product(codes, &x[t][group]), scale, sums[t]);
            }
        }
        for t in 0..T {
            self.out[first + t][row] = simd.reduce_sum_f32s(sums[t]);
        }
    }
}

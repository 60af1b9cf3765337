//! Packed rows times some rows of digits, on one thread.

use burn::tensor::DType;
use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::nested::{Block, Order, Sum};
use super::rows::{ByWidth, Codes, each_word, flatten, has_bases, padded};
use super::vectors::{Bytes, Floats, Work};
use crate::Integers;
use crate::cpu::scales::RowScales;
use crate::cpu::unpack::PackedRows;
use crate::packed::packing::{BLOCK, Fine, Scales, UNIT};
use crate::pages::prefetch;

/// The fewest words between what is read and what is prefetched.
const AHEAD: usize = 768;

pub struct Product<'a, 'b, B: Bytes> {
    pub rows: PackedRows<'a>,
    pub inputs: &'a Inputs<B>,
    /// Which of them.
    pub chosen: &'a [usize],
    pub out: &'a mut [&'b mut [f32]],
}

// Everything below must be inlined into `Bytes::run`, hence the plain loops.
impl<B: Bytes> Work<B> for Product<'_, '_, B> {
    #[inline(always)]
    fn with(self, bytes: B) {
        let packing = self.rows.packing;
        match (self.chosen.len(), packing.scales, packing.bits) {
            (1, Scales::Nested(Fine::ScaleAndMinimum), [4, 0]) => self.by_blocks::<0>(bytes),
            (1, Scales::Nested(Fine::ScaleAndMinimum), [4, 1]) => self.by_blocks::<1>(bytes),
            (1, Scales::Nested(Fine::TwoScales), [4, 2]) => self.by_blocks::<2>(bytes),
            (1, Scales::Grouped(format), _)
                if format == Integers::new(format.bits, UNIT, DType::F16)
                    && packing.units().is_multiple_of(B::UNITS) =>
            {
                ByUnits(self).run_for(packing, bytes);
            }
            _ => self.run_for(packing, bytes),
        }
    }
}

impl<B: Bytes> ByWidth<B> for Product<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(mut self, bytes: B) {
        let (packing, count, sums) = (self.rows.packing, self.out[0].len(), self.inputs.sums);
        let stored = &*padded(self.rows, count);
        // Each row's scales, then its bases. With one input, all rows use the same room in turn.
        let (size, kept) = (2 * sums + 1, if self.chosen.len() == 1 { 0 } else { 1 });
        let mut all = vec![B::Vector::zeroed(); size + kept * (count - 1) * size];
        let mut decoded = RowScales::new(packing);

        let mut done = 0;
        while done < self.chosen.len() {
            let taken = match self.chosen.len() - done {
                4.. => 4,
                left => left.min(2),
            };
            for row in 0..count {
                let (own, affine) = (&stored[row * packing.row_words..], &mut all[kept * row * size..][..size]);
                if done == 0 {
                    decoded.read(bytes.simd(), packing, own);
                    let (scales, bases) = cast_slice_mut(affine).split_at_mut(4 * B::UNITS * sums);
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
    /// For one input, and Q4_K, Q5_K or Q6_K.
    #[inline(always)]
    fn by_blocks<const HIGH: usize>(self, bytes: B) {
        let (packing, stored) = (*self.rows.packing, &*padded(self.rows, self.out[0].len()));
        let (blocks, zero) = (packing.units() / BLOCK, Sum::new(bytes, self.inputs, self.chosen[0]));
        let step = packing.row_words.div_ceil(blocks);
        for (row, out) in self.out[0].iter_mut().enumerate() {
            let words = &stored[row * packing.row_words..];
            let (codes, mut sum) = (Codes::new(bytes, &packing, words), zero);
            let factors = &words[packing.fields[0].start..][..blocks];
            let scales = words[packing.fields[1].start..][..4 * blocks].as_chunks().0;
            for (at, (&scales, &factors)) in scales.iter().zip(factors).enumerate() {
                // A block's codes, and at most eight words of scales and padding.
                prefetch(words, packing.row_words + AHEAD + at * step, BLOCK * (4 + HIGH) + 8);
                sum.add(at, &PackedBlock::<B, HIGH> { codes: codes.narrow(at * BLOCK, BLOCK), scales, factors });
            }
            *out = sum.total();
        }
    }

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
        let (simd, packing, &Inputs { groups, sums: summed, .. }) = (bytes.simd(), self.rows.packing, self.inputs);
        let mut x: [&[[B::Vector; GROUP]]; T] = [&[]; T];
        let mut sums: [Floats<B>; T] = [simd.splat_f32s(0.0); T];
        for t in 0..T {
            let (digits, halves) = self.inputs.row(self.chosen[first + t]);
            x[t] = digits;
            let bases = if has_bases(packing) { &affine[summed..] } else { &[] };
            for (half, &base) in halves[..summed * B::LANES].chunks_exact(B::LANES).zip(bases) {
                sums[t] = simd.mul_add_e_f32s(cast(bytes.load(half)), cast(base), sums[t]);
            }
        }
        let per_unit = 1 + usize::from(packing.scales_halves());
        let owners = bytes.load(&const { [each_word(1, 4, 0), each_word(2, 2, 0)] }[per_unit - 1]);
        let (codes, scales) = (Codes::<B, LOW, HIGH, TABLE>::new(bytes, packing, words), cast_slice(affine));
        let (ahead, step) = (packing.row_words.max(AHEAD), packing.row_words.div_ceil(groups));
        for group in 0..groups {
            // A little at a time: a whole row at once would stall for as long as the work takes.
            prefetch(words, ahead + group * step, B::UNITS * (LOW + HIGH + 1));
            let unit = group * B::UNITS;
            let (codes, scale) =
                (codes.read(bytes, unit), cast(bytes.spread_words(&scales[per_unit * unit..], owners)));
            for t in 0..T {
                sums[t] = simd.mul_add_e_f32s(bytes.product(codes, &x[t][group]), scale, sums[t]);
            }
        }
        for t in 0..T {
            self.out[first + t][row] = simd.reduce_sum_f32s(sums[t]);
        }
    }
}

/// For one input, and whole groups of units that have an F16 scale and nothing else.
struct ByUnits<'a, 'b, B: Bytes>(Product<'a, 'b, B>);

impl<B: Bytes> ByWidth<B> for ByUnits<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(self, bytes: B) {
        let (Product { rows, inputs, chosen, out }, simd) = (self.0, bytes.simd());
        let (packing, stored) = (*rows.packing, &*padded(rows, out[0].len()));
        let (x, _) = inputs.row(chosen[0]);
        let step = packing.row_words.div_ceil(x.len());
        for (row, out) in out[0].iter_mut().enumerate() {
            let words = &stored[row * packing.row_words..];
            let codes = Codes::<B, LOW, HIGH, TABLE>::new(bytes, &packing, words);
            let scales = cast_slice(&words[packing.fields[0].start..]).chunks_exact(B::UNITS);
            let mut sum = simd.splat_f32s(0.0);
            for (group, (x, scales)) in x.iter().zip(scales).enumerate() {
                prefetch(words, packing.row_words + AHEAD + group * step, B::UNITS * (LOW + HIGH + 1));
                let products = bytes.product(codes.read(bytes, group * B::UNITS), x);
                sum = simd.mul_add_e_f32s(products, bytes.spread_halves(scales), sum);
            }
            *out = simd.reduce_sum_f32s(sum);
        }
    }
}

struct PackedBlock<'a, B: Bytes, const HIGH: usize> {
    codes: Codes<'a, B, 4, HIGH, false>,
    scales: [u32; 4],
    factors: u32,
}

impl<B: Bytes, const HIGH: usize> Block<B> for PackedBlock<'_, B, HIGH> {
    const ORDER: Order = if HIGH == 2 { Order::Halves } else { Order::Pairs };

    #[inline(always)]
    fn scales(&self) -> (u128, [u8; 4]) {
        (cast(self.scales), self.factors.to_le_bytes())
    }

    #[inline(always)]
    fn codes<const N: usize>(&self, bytes: B) -> [B::Vector; 2] {
        self.codes.read(bytes, N * B::UNITS)
    }
}

//! GEMM of packed weights with many rows of int16 activations, as in prefill. Two vectors' worth of weight rows at a
//! time are transposed into a panel, where each lane is a row. A scale then costs one step for a whole sub-block, and
//! nothing is added across lanes.

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::product::Product;
use super::rows::{ByWidth, Codes, flatten, has_bases, padded};
use super::vectors::{Bytes, Floats, MOST_LANES, Work};
use crate::cpu::scales::RowScales;
use crate::packed::Packing;
use crate::pages::prefetch;

/// The fewest inputs that repay filling a panel.
pub const FEWEST_INPUTS: usize = 6;
const SIDES: usize = 2;
/// The most inputs in a pass. Their sums for a run take 12 of AVX2's 16 registers.
const MOST_INPUTS: usize = 6;
/// The prefetches in a run, which is the cache lines that it has in Q8_0 if the rows take three passes.
const PREFETCHES: usize = 3;

pub struct ByPanels<'a, 'b, B: Bytes>(pub Product<'a, 'b, B>);

// Everything below must be inlined into `Bytes::run`, hence the plain loops.
impl<B: Bytes> Work<B> for ByPanels<'_, '_, B> {
    #[inline(always)]
    fn with(self, bytes: B) {
        let Product { rows, inputs, chosen, out } = self.0;
        let packing = rows.packing;
        let count = out[0].len();
        let height = SIDES * B::LANES;
        let stored = padded(rows, count);
        let mut panel = Panel::new(packing);
        for first in (0..count).step_by(height) {
            let rows = first..count.min(first + height);
            let words = &stored[first * packing.row_words..];
            Fill { panel: &mut panel, words, count: rows.len() }.run_for(packing, bytes);
            // The next rows arrive while these are multiplied.
            let share = (height * packing.row_words).div_ceil(chosen.len().div_ceil(MOST_INPUTS));
            for (step, (chosen, out)) in chosen.chunks(MOST_INPUTS).zip(out.chunks_mut(MOST_INPUTS)).enumerate() {
                let ahead = words.get(height * packing.row_words + step * share..).unwrap_or_default();
                let pass = Pass { panel: &panel, inputs, chosen, ahead: &ahead[..share.min(ahead.len())] };
                let sums = match (chosen.len(), packing.scales_halves()) {
                    (5.., false) => pass.run::<MOST_INPUTS, 4>(bytes),
                    (5.., true) => pass.run::<MOST_INPUTS, 2>(bytes),
                    (3.., false) => pass.run::<4, 4>(bytes),
                    (3.., true) => pass.run::<4, 2>(bytes),
                    (_, false) => pass.run::<2, 4>(bytes),
                    (_, true) => pass.run::<2, 2>(bytes),
                };
                for (out, sums) in out.iter_mut().zip(&sums) {
                    out[rows.clone()].copy_from_slice(&cast_slice(sums)[..rows.len()]);
                }
            }
        }
    }
}

/// One column of a panel: a value for each of its weight rows.
type Column<T> = [T; SIDES];

struct Panel<'a, B: Bytes> {
    packing: &'a Packing,
    /// For each word of a group, the [`Bytes::operands`] of its codes.
    codes: Vec<Column<B::Vector>>,
    /// Sub-blocks, or halves of them if those have scales of their own.
    runs: usize,
    /// For each run: the scales, then the bases.
    affine: Vec<[Column<B::Vector>; 2]>,
    decoded: RowScales,
    /// The scales and the bases of one side, row by row.
    flat: [Vec<B::Vector>; 2],
}

impl<'a, B: Bytes> Panel<'a, B> {
    fn new(packing: &'a Packing) -> Self {
        let runs = packing.sub_blocks() << usize::from(packing.scales_halves());
        let room = runs.next_multiple_of(B::LANES);
        Self {
            packing,
            codes: bytemuck::zeroed_vec(packing.sub_blocks().div_ceil(B::SUB_BLOCKS) * B::LANES * B::OPERANDS),
            runs,
            affine: bytemuck::zeroed_vec(room),
            decoded: RowScales::new(packing),
            flat: [bytemuck::zeroed_vec(room), bytemuck::zeroed_vec(room)],
        }
    }

    /// What [`Bytes::operands`] leaves in the codes, and the bases must take away.
    #[inline(always)]
    fn zero_left(&self) -> f32 {
        if B::SIGNED { 0.0 } else { self.packing.zero.into() }
    }
}

/// Puts `count` rows into the panel. Any lanes after them repeat the last.
struct Fill<'a, 'b, B: Bytes> {
    panel: &'a mut Panel<'b, B>,
    words: &'a [u32],
    count: usize,
}

impl<B: Bytes> ByWidth<B> for Fill<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(self, bytes: B) {
        let simd = bytes.simd();
        let zero_left = bytes.simd().splat_f32s(-self.panel.zero_left());
        let Panel { packing, codes, affine, decoded, flat, .. } = self.panel;
        let pitch = affine.len() / B::LANES;
        for side in 0..SIDES {
            let mut rows = [Codes::<B, LOW, HIGH, TABLE>::new(bytes, packing, self.words); MOST_LANES];
            for lane in 0..B::LANES {
                let words = &self.words[(side * B::LANES + lane).min(self.count - 1) * packing.row_words..];
                rows[lane] = Codes::new(bytes, packing, words);
                decoded.read(simd, packing, words);
                let [scales, bases] = flat.each_mut().map(|all| cast_slice_mut(&mut all[lane * pitch..]));
                flatten(decoded, packing, scales, bases);
            }
            let mut read = [[B::Vector::zeroed(); MOST_LANES]; 2];
            for (at, out) in affine.chunks_exact_mut(B::LANES).enumerate() {
                for lane in 0..B::LANES {
                    [read[0][lane], read[1][lane]] = [flat[0][lane * pitch + at], flat[1][lane * pitch + at]];
                }
                let (scales, bases) = (bytes.transpose(read[0]), bytes.transpose(read[1]));
                for run in 0..B::LANES {
                    out[run][0][side] = scales[run];
                    out[run][1][side] = cast(simd.mul_add_e_f32s(cast(scales[run]), zero_left, cast(bases[run])));
                }
            }
            for (group, out) in codes.chunks_exact_mut(B::LANES * B::OPERANDS).enumerate() {
                for lane in 0..B::LANES {
                    [read[0][lane], read[1][lane]] = rows[lane].read(bytes, group * B::SUB_BLOCKS);
                }
                for vector in 0..2 {
                    let words = bytes.transpose(read[vector]);
                    for word in 0..B::LANES {
                        let operands = bytes.operands(words[word], packing.zero);
                        let each = B::OPERANDS / 2;
                        for at in 0..each {
                            out[word * B::OPERANDS + vector * each + at][side] = operands[at];
                        }
                    }
                }
            }
        }
    }
}

/// The panel against a few inputs.
struct Pass<'a, B: Bytes> {
    panel: &'a Panel<'a, B>,
    inputs: &'a Inputs<B>,
    chosen: &'a [usize],
    /// What to prefetch meanwhile.
    ahead: &'a [u32],
}

impl<B: Bytes> Pass<'_, B> {
    /// The panel's dot products with `T` inputs, of which the last may repeat. Weights have a scale for every `WORDS`
    /// words.
    #[inline(always)]
    fn run<const T: usize, const WORDS: usize>(&self, bytes: B) -> [Column<Floats<B>>; MOST_INPUTS] {
        let simd = bytes.simd();
        let &Panel { packing, runs, .. } = self.panel;
        let codes = self.panel.codes.chunks_exact(WORDS * B::OPERANDS);
        let affine = &self.panel.affine[..runs];
        let mut x: [&[[B::Vector; GROUP]]; T] = [&[]; T];
        let mut summed: [&[f32]; T] = [&[]; T];
        for t in 0..T {
            let (quantised, sums) = self.inputs.row(self.chosen[t.min(self.chosen.len() - 1)]);
            (x[t], summed[t]) = (&quantised[..self.inputs.groups], &sums[..runs]);
        }
        let mut totals = [Column::<Floats<B>>::zeroed(); MOST_INPUTS];
        if has_bases(packing) || self.panel.zero_left() != 0.0 {
            for (run, [_, bases]) in affine.iter().enumerate() {
                for t in 0..T {
                    let sum = simd.splat_f32s(summed[t][run]);
                    for side in 0..SIDES {
                        totals[t][side] = simd.mul_add_e_f32s(cast(bases[side]), sum, totals[t][side]);
                    }
                }
            }
        }
        let step = self.ahead.len().div_ceil(runs * PREFETCHES);
        for (run, (codes, [scales, _])) in codes.zip(affine).enumerate() {
            for nth in 0..PREFETCHES {
                prefetch(self.ahead, (run * PREFETCHES + nth) * step, 1);
            }
            let (group, first) = (run * WORDS / B::LANES, run * WORDS % B::LANES);
            let mut sums = [Column::<B::Vector>::zeroed(); T];
            let mut own = [&x[0][group]; T];
            for t in 1..T {
                own[t] = &x[t][group];
            }
            Self::add::<T, WORDS, 0>(bytes, codes, own, first, &mut sums);
            Self::add::<T, WORDS, 1>(bytes, codes, own, first, &mut sums);
            Self::add::<T, WORDS, 2>(bytes, codes, own, first, &mut sums);
            Self::add::<T, WORDS, 3>(bytes, codes, own, first, &mut sums);
            for t in 0..T {
                let own = cast(bytes.splat_word(&own[t][4], first));
                for side in 0..SIDES {
                    let sum = simd.mul_f32s(bytes.to_floats(sums[t][side]), own);
                    totals[t][side] = simd.mul_add_e_f32s(sum, cast(scales[side]), totals[t][side]);
                }
            }
        }
        totals
    }

    /// Adds a run's products with vector number `VECTOR` of each input's group, from the word `first` on.
    #[inline(always)]
    fn add<const T: usize, const WORDS: usize, const VECTOR: usize>(
        bytes: B,
        codes: &[Column<B::Vector>],
        x: [&[B::Vector; GROUP]; T],
        first: usize,
        sums: &mut [Column<B::Vector>; T],
    ) {
        let simd = bytes.simd();
        for word in 0..WORDS {
            let codes = codes[word * B::OPERANDS + VECTOR % B::OPERANDS];
            for t in 0..T {
                let quantised = bytes.splat_word(&x[t][VECTOR], first + word);
                for (sum, codes) in sums[t].iter_mut().zip(codes) {
                    // Where operands come round again, they meet the activations' low bytes.
                    if VECTOR == B::OPERANDS && word == 0 {
                        *sum = cast(simd.wrapping_dyn_shl_u32s(cast(*sum), simd.splat_u32s(8)));
                    }
                    *sum = bytes.add_products(*sum, codes, quantised);
                }
            }
        }
    }
}

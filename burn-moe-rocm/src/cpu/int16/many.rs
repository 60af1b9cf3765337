//! GEMM of packed weights with many rows of int16 activations, as in prefill. It multiplies one [`Panel`] of weight
//! rows at a time.

use bytemuck::{Zeroable, cast, cast_slice};
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::panel::{Column, Panel, SIDES};
use super::product::Product;
use super::rows::{has_bases, padded};
use super::vectors::{Bytes, Floats, Work};
use crate::pages::prefetch;

/// The fewest inputs that repay filling a panel.
pub const FEWEST_INPUTS: usize = 6;
/// The most inputs in a pass. Their sums for a run take 12 of AVX2's 16 registers.
const MOST_INPUTS: usize = 6;
/// The prefetches in a run, which is the cache lines that it has in Q8_0 if the rows take three passes.
const PREFETCHES: usize = 3;
/// Runs between the activations that are read and those that are prefetched. The panel leaves them no room in L1.
const RUNS_AHEAD: usize = 4;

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
            panel.fill(bytes, words, rows.len());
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
        let codes = &self.panel.codes[..runs * WORDS * B::OPERANDS];
        let affine = &self.panel.affine[..runs];
        let mut x: [&[[B::Vector; GROUP]]; T] = [&[]; T];
        let mut summed: [&[f32]; T] = [&[]; T];
        for t in 0..T {
            let (quantised, sums) = self.inputs.row(self.chosen[t.min(self.chosen.len() - 1)]);
            (x[t], summed[t]) = (&quantised[..self.inputs.groups], &sums[..runs]);
        }
        let mut totals = [Column::<Floats<B>>::zeroed(); MOST_INPUTS];
        if has_bases(packing) || self.panel.zero_left() != 0.0 {
            // The totals themselves live in memory, since the next loop leaves them no registers.
            let mut sums = [Column::<Floats<B>>::zeroed(); T];
            for (run, [_, bases]) in affine.iter().enumerate() {
                for t in 0..T {
                    let sum = simd.splat_f32s(summed[t][run]);
                    for side in 0..SIDES {
                        sums[t][side] = simd.mul_add_e_f32s(cast(bases[side]), sum, sums[t][side]);
                    }
                }
            }
            totals[..T].copy_from_slice(&sums);
        }
        let step = self.ahead.len().div_ceil(runs * PREFETCHES);
        let mut fetched = 0;
        for (run, [scales, _]) in affine.iter().enumerate() {
            for _ in 0..PREFETCHES {
                prefetch(self.ahead, fetched, 1);
                fetched += step;
            }
            for x in x {
                prefetch::<u32>(cast_slice(x), (run + RUNS_AHEAD) * WORDS * GROUP, WORDS * GROUP);
            }
            let codes = &codes[run * WORDS * B::OPERANDS..][..WORDS * B::OPERANDS];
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
                    *sum = match (VECTOR, word) {
                        (0, 0) => bytes.products(codes, quantised),
                        _ => bytes.add_products(*sum, codes, quantised),
                    };
                }
            }
        }
    }
}

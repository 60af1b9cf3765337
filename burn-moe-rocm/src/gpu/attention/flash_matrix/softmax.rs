//! Flash attention's online softmax, over the sums that a lane holds.

use cubecl::prelude::*;

use super::Plan;
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::intrinsics::quick_exp;

/// The state of the online softmax, with one entry for each of a lane's queries.
#[derive(CubeType)]
pub struct Softmax {
    /// The number of positions that the query may attend to: its causal mask.
    pub seen: Array<usize>,
    /// The largest score so far, and this lane's part of the sum of the exponentials below it.
    pub peaks: Array<f32>,
    totals: Array<f32>,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Softmax {
    /// The state before any position. The caller sets [`seen`](Self::seen).
    pub fn new(#[comptime] plan: Plan) -> Softmax {
        let rows = comptime!(plan.cores.rows());
        let mut softmax = Softmax { seen: Array::new(rows), peaks: Array::new(rows), totals: Array::new(rows), plan };
        #[unroll]
        for row in 0..rows {
            softmax.peaks[row] = f32::MIN;
            softmax.totals[row] = 0.0;
        }
        softmax
    }

    /// Turns the scores of the stage at position `first` into exponentials. Returns what each query's result so far must
    /// be multiplied by, since its largest score may have grown.
    pub fn absorb<F: Float>(&mut self, scores: &mut Array<f32>, first: usize, scale: f32) -> Array<f32> {
        let plan = comptime!(self.plan);
        let (cores, sums) = (comptime!(plan.cores), comptime!(plan.cores.sums()));
        let mut fades = Array::<f32>::new(comptime!(cores.rows()));
        #[unroll]
        for nth in 0..comptime!(plan.scores()) {
            scores[nth] *= scale;
        }
        // Only the last stages have anything to mask.
        if plane_any(first + comptime!(plan.positions()) > min(self.seen[0], self.seen[comptime!(cores.rows() - 1)])) {
            #[unroll]
            for nth in 0..comptime!(plan.scores()) {
                let (_, position) = fragment::position::<F>(comptime!(nth % sums), cores);
                let visible = first + comptime!(nth / sums * SIDE) + position < self.seen[comptime!(cores.row_of(nth))];
                scores[nth] = select(visible, scores[nth], f32::NEG_INFINITY);
            }
        }
        #[unroll]
        for row in 0..comptime!(cores.rows()) {
            let held = comptime!((0..plan.scores()).filter(|nth| cores.row_of(*nth) == row).collect::<Vec<_>>());
            let mut peak = self.peaks[row];
            #[unroll]
            for i in 0..comptime!(held.len()) {
                peak = max(peak, scores[comptime!(held[i])]);
            }
            #[unroll]
            for i in 0..comptime!(fragment::distances(cores).len()) {
                peak = max(peak, plane_shuffle_xor(peak, comptime!(fragment::distances(cores)[i])));
            }
            fades[row] = quick_exp(self.peaks[row] - peak, plan.dialect);
            self.peaks[row] = peak;
            self.totals[row] *= fades[row];
            #[unroll]
            for i in 0..comptime!(held.len()) {
                let nth = comptime!(held[i]);
                scores[nth] = quick_exp(scores[nth] - peak, plan.dialect);
                self.totals[row] += scores[nth];
            }
        }
        fades
    }

    /// The whole sum of a query's exponentials.
    pub fn total(&self, #[comptime] row: usize) -> f32 {
        let distances = comptime!(fragment::distances(self.plan.cores));
        let mut total = self.totals[row];
        #[unroll]
        for i in 0..comptime!(distances.len()) {
            total += plane_shuffle_xor(total, comptime!(distances[i]));
        }
        total
    }
}

//! Flash attention's two products by Hopper's `wgmma`, in which four planes multiply their queries together.
//!
//! A stage holds each cache line of its keys or values apart, as `[line, position, chunk]`, each a
//! [swizzled](crate::gpu::warpgroups) row. The named sums are a lane's results and then its scores.

use cubecl::prelude::*;

use super::Plan;
use super::plan::LINE;
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::warpgroups::{commit, declare_sums, fence, multiply_registers, scale_sum, sum, transposed, wait};

#[cube]
pub fn declare(#[comptime] plan: Plan) {
    declare_sums(comptime!(plan.results() + plan.scores()));
}

/// Starts this plane's `share` of the scores, for the keys that `stage` describes.
#[cube]
pub fn start_scores<F: Float>(queries: &Array<u32>, stage: u64, share: usize, #[comptime] plan: Plan) {
    let sums = comptime!((plan.results()..plan.results() + plan.scores()).collect::<Vec<_>>());
    let own = stage + 2 * share as u64;
    fence();
    #[unroll]
    for nth in 0..comptime!(plan.key_fragments()) {
        let chunk = comptime!(2 * nth * plan.shares);
        let keys = own + comptime!((chunk / LINE * plan.line_stride() + chunk % LINE) as u64);
        multiply_registers::<F>(queries, comptime!(4 * nth), keys, comptime!(sums.clone()), comptime!(nth > 0), false);
    }
    commit();
}

#[cube]
pub fn await_scores(#[comptime] plan: Plan) -> Array<f32> {
    let mut scores = Array::<f32>::new(comptime!(plan.scores()));
    wait(0usize);
    #[unroll]
    for i in 0..comptime!(plan.scores()) {
        scores[i] = sum(comptime!(plan.results() + i));
    }
    scores
}

/// Multiplies the results by `fades`, and adds this plane's `share` of the values of `stage`, each times its weight.
#[cube]
pub fn mix<F: Float>(weights: &Array<f32>, fades: &Array<f32>, stage: u64, share: usize, #[comptime] plan: Plan) {
    // Far into a sequence, most stages bring no query a larger score.
    if plane_any(fades[0] != 1.0 || fades[1] != 1.0) {
        #[unroll]
        for i in 0..comptime!(plan.results()) {
            scale_sum(i, fades[comptime!(plan.cores.row_of(i))]);
        }
    }
    let mut rounded = Sequence::<Array<u32>>::new();
    #[unroll]
    for i in 0..plan.span {
        rounded.push(fragment::of_sums::<F>(weights, comptime!(i * plan.cores.sums()), plan.cores));
    }
    let first = comptime!(plan.values()) + share * comptime!(2 * plan.value_fragments() / LINE * plan.line_stride());
    let values = stage + first as u64 + comptime!(transposed(plan.line_stride()));
    fence();
    #[unroll]
    for i in 0..plan.span {
        let sums = comptime!((0..plan.results()).collect::<Vec<_>>());
        multiply_registers::<F>(&rounded[i], 0usize, values + comptime!((i * SIDE * LINE) as u64), sums, true, true);
    }
    commit();
    wait(0usize);
}

//! Flash attention's two products by Hopper's `wgmma`, in which four planes multiply their queries together.
//!
//! A stage holds each cache line of its keys or values apart, as `[line, position, chunk]`, each a
//! [swizzled](crate::gpu::warpgroups) row. So do the queries. The named sums are a lane's results and then its scores.

use cubecl::prelude::*;

use super::plan::LINE;
use super::{Plan, Queries};
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::launch::{CHUNK, Chunk};
use crate::gpu::staging::{self, copy_async};
use crate::gpu::warpgroups::{
    commit, declare_sums, descriptor, fence, multiply_registers, multiply_shared, scale_sum, sum, transposed, wait,
};

#[cube]
pub fn declare(#[comptime] plan: Plan) {
    declare_sums(comptime!(plan.results() + plan.scores()));
}

/// Starts the copies of the workgroup's queries, from the `first` of its chunk on.
#[cube]
pub fn stage_queries<F: Float>(
    q: &[Vector<F, Const<2>>],
    queries: &Queries,
    first: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] plan: Plan,
) {
    let own = UNIT_POS as usize % LINE;
    for query in
        range_stepped(UNIT_POS as usize / LINE, comptime!(plan.groups * SIDE), comptime!(plan.threads() / LINE))
    {
        let from = (queries.row(first + query) * plan.heads.key_chunks + own) * 4;
        let to = comptime!(plan.queries()) + query * LINE + (own ^ (query % 8));
        #[unroll]
        for line in 0..comptime!(plan.heads.key_chunks / LINE) {
            let at = to + comptime!(line * plan.query_line_stride());
            copy_async::<F, Const<2>, F, Const<CHUNK>>(q, from, comptime!(line * LINE), shared, at);
        }
    }
    staging::commit();
}

/// Starts this warpgroup's share of the scores, for the keys of the stage at `start`.
#[cube]
pub fn start_scores<F: Float>(shared: &Shared<[Chunk<F>]>, start: usize, warpgroup: usize, #[comptime] plan: Plan) {
    let sums = comptime!((plan.results()..plan.results() + plan.scores()).collect::<Vec<_>>());
    let (first, teams) = (descriptor::<F>(shared), comptime!(plan.groups / 4));
    let own = first + (warpgroup / teams * 2) as u32;
    let queries = own + (comptime!(plan.queries()) + warpgroup % teams * comptime!(4 * SIDE * LINE)) as u32;
    let keys = own + start as u32;
    fence();
    #[unroll]
    for nth in 0..comptime!(plan.key_fragments()) {
        let (line, chunk) = (comptime!(2 * nth * plan.shares / LINE), comptime!(2 * nth * plan.shares % LINE));
        multiply_shared::<F>(
            queries + comptime!((line * plan.query_line_stride() + chunk) as u32),
            keys + comptime!((line * plan.line_stride() + chunk) as u32),
            comptime!(sums.clone()),
            comptime!(nth > 0),
            comptime!([false; 2]),
        );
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

/// Multiplies the results by `fades`, and adds this warpgroup's share of the values of the stage at `start`, each times
/// its weight.
#[cube]
pub fn mix<F: Float>(
    weights: &Array<f32>,
    fades: &Array<f32>,
    shared: &Shared<[Chunk<F>]>,
    start: usize,
    warpgroup: usize,
    #[comptime] plan: Plan,
) {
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
    let share = warpgroup / comptime!(plan.groups / 4);
    let first =
        start + comptime!(plan.values()) + share * comptime!(2 * plan.value_fragments() / LINE * plan.line_stride());
    let values = descriptor::<F>(shared) + first as u32 + comptime!(transposed(plan.line_stride()));
    fence();
    #[unroll]
    for i in 0..plan.span {
        let sums = comptime!((0..plan.results()).collect::<Vec<_>>());
        multiply_registers::<F>(&rounded[i], 0usize, values + comptime!((i * SIDE * LINE) as u32), sums, true);
    }
    commit();
    wait(0usize);
}

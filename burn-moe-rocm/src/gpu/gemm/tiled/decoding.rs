//! Staging through registers, for every device and encoding.
//!
//! The next slice of the depth is loaded while the current one is multiplied, and is decoded on its way
//! into shared memory. So the matrix cores see only the value dtype, whatever is stored.

use cubecl::prelude::*;

use super::tile::Tile;
use super::work::{Work, loader, multiply_stage, staged_row};
use crate::gpu::cores::SIDE;
use crate::gpu::decode::{Fetched, Portion, Spot, fetch_row};
use crate::gpu::gemm::Problem;
use crate::gpu::launch::{Chunk, chunks};

/// A thread's share of one slice of the depth, as stored.
#[derive(CubeType)]
struct Slice<F: Float, W: Float, U: Float> {
    x: Array<Chunk<F>>,
    weight: Fetched<W>,
    up: Fetched<U>,
}

/// The loop over the depth.
#[cube]
pub fn accumulate<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    x: &[Vector<F, NX>],
    weight: &[Vector<W, NW>],
    up: &[Vector<U, NU>],
    work: &Work,
    x_starts: &Array<usize>,
    shared: &mut Shared<[Chunk<F>]>,
    sums: &mut Array<f32>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let steps = comptime!(problem.weight.chunks().div_ceil(tile.chunks));
    let of_weight = comptime!(tile.portion(&problem, problem.weight));
    let of_up = comptime!(tile.portion(&problem, problem.up));

    let mut slice = Slice::<F, W, U> {
        x: chunks::<F>(comptime!(tile.tokens_per_loader())),
        weight: Fetched::<W>::new(of_weight),
        up: Fetched::<U>::new(of_up),
    };
    load::<F, W, U, NX, NW, NU>(x, weight, up, work, x_starts, 0usize, &mut slice, problem, tile);

    for step in 0..steps {
        stage_inputs::<F>(&slice.x, step, shared, problem, tile);
        stage_weight::<F, W, NW>(weight, &slice.weight, work, step, shared, 0usize, of_weight, problem, tile);
        if comptime!(problem.gated()) {
            stage_weight::<F, U, NU>(up, &slice.up, work, step, shared, SIDE, of_up, problem, tile);
        }
        sync_cube();
        if step + 1 < steps {
            load::<F, W, U, NX, NW, NU>(x, weight, up, work, x_starts, step + 1, &mut slice, problem, tile);
        }
        multiply_stage::<F>(&*shared, 0usize, work, sums, tile);
        sync_cube();
    }
}

/// This thread's first row of the tile, and its piece of a slice.
#[cube]
fn share(#[comptime] portion: Portion, #[comptime] tile: Tile) -> (usize, usize) {
    let pieces = comptime!(tile.chunks / portion.span);
    (UNIT_POS as usize / pieces * portion.rows, UNIT_POS as usize % pieces)
}

/// A piece of the slice `step` as one of the whole row, or the last if it is past the depth.
#[cube]
fn piece_at(
    step: usize,
    own: usize,
    #[comptime] span: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) -> usize {
    let piece = step * comptime!(tile.chunks / span) + own;
    if comptime!(problem.weight.chunks().is_multiple_of(tile.chunks)) {
        piece
    } else {
        min(piece, comptime!(problem.weight.chunks() / span - 1))
    }
}

/// Where this thread loads a weight. One with no rows of its own repeats another's, which costs no traffic.
#[cube]
fn spot(
    work: &Work,
    step: usize,
    #[comptime] portion: Portion,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) -> Spot {
    let (row, own) = share(portion, tile);
    Spot {
        expert: work.expert,
        row: work.column + row % comptime!(tile.outputs(&problem)),
        piece: piece_at(step, own, portion.span, problem, tile),
    }
}

#[cube]
fn load<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    x: &[Vector<F, NX>],
    weight: &[Vector<W, NW>],
    up: &[Vector<U, NU>],
    work: &Work,
    x_starts: &Array<usize>,
    step: usize,
    slice: &mut Slice<F, W, U>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    slice
        .weight
        .load::<NW>(weight, &spot(work, step, comptime!(tile.portion(&problem, problem.weight)), problem, tile));
    if comptime!(problem.gated()) {
        slice.up.load::<NU>(up, &spot(work, step, comptime!(tile.portion(&problem, problem.up)), problem, tile));
    }
    let (_, own) = loader(tile);
    let chunk = piece_at(step, own, 1usize, problem, tile);
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        slice.x[i] = fetch_row::<F, NX>(x, x_starts[i], chunk, problem.x);
    }
}

#[cube]
fn stage_inputs<F: Float>(
    inputs: &Array<Chunk<F>>,
    step: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (loader, chunk) = loader(tile);
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        let token = loader + comptime!(i * tile.loaders());
        if comptime!(tile.tokens >= tile.loaders()) || token < tile.tokens {
            shared[token * comptime!(tile.block().pitch) + chunk] =
                zero_past_depth::<F>(inputs[i], step * tile.chunks + chunk, problem, tile);
        }
    }
}

/// Decodes a loaded slice of a weight into shared memory, `below` rows under the gate's.
#[cube]
fn stage_weight<F: Float, W: Float, N: Size>(
    values: &[Vector<W, N>],
    fetched: &Fetched<W>,
    work: &Work,
    step: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] below: usize,
    #[comptime] portion: Portion,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (row, own) = share(portion, tile);
    if comptime!(tile.rows_per_loader(&problem) >= portion.span) || row < comptime!(tile.outputs(&problem)) {
        let (spot, chunk) = (spot(work, step, portion, problem, tile), own * portion.span);
        let first = staged_row(row, problem, tile) + chunk;
        #[unroll]
        for r in 0..portion.rows {
            let decoded = fetched.decode::<F, N>(values, &spot, r);
            #[unroll]
            for i in 0..portion.span {
                shared[first + comptime!((below + r) * tile.block().pitch + i)] =
                    zero_past_depth::<F>(decoded[i], step * tile.chunks + chunk, problem, tile);
            }
        }
    }
}

#[cube]
fn zero_past_depth<F: Float>(
    values: Chunk<F>,
    chunk: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) -> Chunk<F> {
    if comptime!(problem.weight.chunks().is_multiple_of(tile.chunks)) {
        values
    } else {
        select(chunk < comptime!(problem.weight.chunks()), values, Chunk::<F>::zeroed())
    }
}

//! The GEMM main loop that dequantises weights into shared memory. It serves every device and encoding.
//!
//! The next slice of the depth is loaded into registers while the current one is multiplied, and is dequantised on its
//! way into shared memory. So the matrix cores see only the value dtype, whatever is stored.

use cubecl::prelude::*;

use super::tile::Tile;
use super::work::{Work, loader, multiply_stage, staged_row};
use crate::gpu::cores::SIDE;
use crate::gpu::decode::{Fetched, Portion, Spot, fetch_row};
use crate::gpu::gemm::Problem;
use crate::gpu::launch::{Chunk, chunks};

/// A thread's share of the weights in one slice of the depth, as stored.
#[derive(CubeType)]
pub struct Slice<W: Float, U: Float> {
    weight: Fetched<W>,
    up: Fetched<U>,
}

#[cube]
impl<W: Float, U: Float> Slice<W, U> {
    pub fn new(#[comptime] problem: Problem, #[comptime] tile: Tile) -> Self {
        Slice::<W, U> {
            weight: Fetched::<W>::new(comptime!(tile.portion(&problem, problem.weight))),
            up: Fetched::<U>::new(comptime!(tile.portion(&problem, problem.up))),
        }
    }

    pub fn load<NW: Size, NU: Size>(
        &mut self,
        weight: &[Vector<W, NW>],
        up: &[Vector<U, NU>],
        work: &Work,
        step: usize,
        #[comptime] problem: Problem,
        #[comptime] tile: Tile,
    ) {
        let of_weight = comptime!(tile.portion(&problem, problem.weight));
        self.weight.load::<NW>(weight, &spot(work, step, of_weight, problem, tile));
        if comptime!(problem.gated()) {
            self.up.load::<NU>(up, &spot(work, step, comptime!(tile.portion(&problem, problem.up)), problem, tile));
        }
    }

    /// Dequantises the loaded slice to `F`, into shared memory, whose element `S` has the bits of one chunk.
    pub fn stage<F: Float, S: CubePrimitive, NW: Size, NU: Size>(
        &self,
        weight: &[Vector<W, NW>],
        up: &[Vector<U, NU>],
        work: &Work,
        step: usize,
        shared: &mut Shared<[S]>,
        #[comptime] problem: Problem,
        #[comptime] tile: Tile,
    ) {
        let of_weight = comptime!(tile.portion(&problem, problem.weight));
        let of_up = comptime!(tile.portion(&problem, problem.up));
        stage_weight::<F, S, W, NW>(weight, &self.weight, work, step, shared, 0usize, of_weight, problem, tile);
        if comptime!(problem.gated()) {
            stage_weight::<F, S, U, NU>(up, &self.up, work, step, shared, SIDE, of_up, problem, tile);
        }
    }
}

/// Adds this plane's block of the product to `sums`, a slice of the depth at a time.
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
    let steps = work.first_step + comptime!(tile.steps(&problem));
    let mut slice = Slice::<W, U>::new(problem, tile);
    let mut inputs = chunks::<F>(comptime!(tile.tokens_per_loader()));
    slice.load::<NW, NU>(weight, up, work, work.first_step, problem, tile);
    load_inputs::<F, NX>(x, x_starts, work.first_step, &mut inputs, problem, tile);

    for step in work.first_step..steps {
        stage_inputs::<F, Chunk<F>>(&inputs, step, shared, problem, tile);
        slice.stage::<F, Chunk<F>, NW, NU>(weight, up, work, step, shared, problem, tile);
        sync_cube();
        if step + 1 < steps {
            slice.load::<NW, NU>(weight, up, work, step + 1, problem, tile);
            load_inputs::<F, NX>(x, x_starts, step + 1, &mut inputs, problem, tile);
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

/// The index in the whole row of piece `own` of the slice `step`, clamped to the row's last piece.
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

/// Where this thread loads a weight. A thread with no rows of its own repeats another's, which costs no traffic.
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

/// The chunk of a route's inputs that this thread loads in the slice `step`.
#[cube]
pub fn input_chunk(step: usize, #[comptime] problem: Problem, #[comptime] tile: Tile) -> usize {
    let (_, own) = loader(tile);
    piece_at(step, own, 1usize, problem, tile)
}

#[cube]
fn load_inputs<F: Float, NX: Size>(
    x: &[Vector<F, NX>],
    x_starts: &Array<usize>,
    step: usize,
    inputs: &mut Array<Chunk<F>>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let chunk = input_chunk(step, problem, tile);
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        inputs[i] = fetch_row::<F, NX>(x, x_starts[i], chunk, problem.x);
    }
}

/// Writes this thread's chunks of the slice `step` to shared memory.
#[cube]
pub fn stage_inputs<F: Float, S: CubePrimitive>(
    inputs: &Array<S>,
    step: usize,
    shared: &mut Shared<[S]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (loader, chunk) = loader(tile);
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        let token = loader + comptime!(i * tile.loaders());
        if comptime!(tile.tokens >= tile.loaders()) || token < tile.tokens {
            shared[token * comptime!(tile.block().pitch) + chunk] =
                zero_past_depth::<F, S>(inputs[i], step * tile.chunks + chunk, problem, tile);
        }
    }
}

/// Dequantises a loaded slice of one weight into shared memory, `below` rows under the gate's.
#[cube]
fn stage_weight<F: Float, S: CubePrimitive, W: Float, N: Size>(
    values: &[Vector<W, N>],
    fetched: &Fetched<W>,
    work: &Work,
    step: usize,
    shared: &mut Shared<[S]>,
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
                    zero_past_depth::<F, S>(S::reinterpret(decoded[i]), step * tile.chunks + chunk, problem, tile);
            }
        }
    }
}

#[cube]
fn zero_past_depth<F: Float, S: CubePrimitive>(
    values: S,
    chunk: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) -> S {
    if comptime!(problem.weight.chunks().is_multiple_of(tile.chunks)) {
        values
    } else {
        select(chunk < comptime!(problem.weight.chunks()), values, S::reinterpret(Chunk::<F>::zeroed()))
    }
}

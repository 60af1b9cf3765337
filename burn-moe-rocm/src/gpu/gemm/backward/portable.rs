//! The backward kernel's main loop for every device and encoding.

use cubecl::prelude::*;

use super::tile::{Gradient, Problem, Tile};
use super::{Work, origin};
use crate::gpu::cores::{Cores, SIDE, fragment};
use crate::gpu::decode::{Fetched, Portion, Spot, fetch_row};
use crate::gpu::launch::{CHUNK, Chunk};
use crate::gpu::stored::View;

/// Sets `sums` to this thread's part of the tile.
#[cube]
pub fn accumulate<F: Float, W: Float, NL: Size, NR: Size>(
    left: &[Vector<F, NL>],
    right: &[Vector<W, NR>],
    order: &[u32],
    work: &Work,
    shared: &mut Shared<[Chunk<F>]>,
    sums: &mut Array<f32>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    #[unroll]
    for i in 0..comptime!(tile.sums()) {
        sums[i] = 0.0;
    }
    for term in range_stepped(0usize, work.terms, tile.slice) {
        let left_stage = comptime!(Staged::new(0, tile.left(&problem), problem.left, problem.routes_per_row[0], tile));
        if comptime!(problem.gradient == Gradient::Input) {
            stage_routes::<F, F, NL>(left, order, work, 0usize, term / CHUNK, shared, left_stage);
            stage_weight::<F, W, NR>(right, work, term, shared, problem, tile);
        } else {
            let right_stage = comptime!({
                let size = [tile.slice, tile.width / CHUNK];
                Staged::new(tile.right_start(&problem), size, problem.right, problem.routes_per_row[1], tile)
            });
            stage_routes::<F, F, NL>(left, order, work, term, work.left_chunk, shared, left_stage);
            stage_routes::<F, W, NR>(right, order, work, term, work.right_chunk, shared, right_stage);
        }
        sync_cube();
        if comptime!(tile.cores == Cores::Plain) {
            multiply_squares::<F>(&*shared, sums, problem, tile);
        } else {
            multiply_fragments::<F>(&*shared, sums, problem, tile);
        }
        sync_cube();
    }
}

/// Where in shared memory some routes' rows go, and where they come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Staged {
    start: usize,
    rows: usize,
    chunks: usize,
    view: View,
    routes_per_row: usize,
    threads: usize,
}

impl Staged {
    fn new(start: usize, [rows, chunks]: [usize; 2], view: View, routes_per_row: usize, tile: Tile) -> Self {
        Self { start, rows, chunks, view, routes_per_row, threads: tile.threads() }
    }
}

/// Stages the rows of the routes from `first_route` on, from `first_chunk` on. What lies past either end is zeros.
#[cube]
fn stage_routes<F: Float, E: Float, N: Size>(
    values: &[Vector<E, N>],
    order: &[u32],
    work: &Work,
    first_route: usize,
    first_chunk: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] staged: Staged,
) {
    let chunks = comptime!(staged.view.chunks());
    #[unroll]
    for turn in 0..comptime!(staged.rows * staged.chunks / staged.threads) {
        let index = UNIT_POS as usize + comptime!(turn * staged.threads);
        let (row, own) = (index / staged.chunks, index % staged.chunks);
        let start = work.route(order, first_route + row) / staged.routes_per_row * staged.view.row_stride;
        let loaded = fetch_row::<E, N>(values, start, min(first_chunk + own, comptime!(chunks - 1)), staged.view);
        let exists = first_route + row < work.count && first_chunk + own < chunks;
        shared[staged.start + row * comptime!(staged.chunks + 1) + own] =
            select(exists, Chunk::<F>::cast_from(loaded), Chunk::<F>::zeroed());
    }
}

/// Dequantises the weight's rows from `first_row` on into shared memory. Those past its last are zeros.
#[cube]
fn stage_weight<F: Float, W: Float, N: Size>(
    values: &[Vector<W, N>],
    work: &Work,
    first_row: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (view, span, chunks) = (problem.right, comptime!(problem.right.span()), comptime!(tile.width / CHUNK));
    let pieces = comptime!(chunks / span);
    for index in range_stepped(UNIT_POS as usize, comptime!(tile.slice * pieces), comptime!(tile.threads())) {
        let (row, own) = (index / pieces, index % pieces);
        let piece = min(work.right_chunk / span + own, comptime!(view.chunks() / span - 1));
        let spot = Spot { expert: work.expert, row: first_row + row, piece };
        let mut fetched = Fetched::<W>::new(comptime!(Portion { view, rows: 1, span }));
        fetched.load::<N>(values, &spot);
        let decoded = fetched.decode::<F, N>(values, &spot, 0usize);
        #[unroll]
        for i in 0..span {
            shared[comptime!(tile.right_start(&problem) + i) + row * comptime!(chunks + 1) + own * span] =
                select(first_row + row < view.rows, decoded[i], Chunk::<F>::zeroed());
        }
    }
}

#[cube]
fn multiply_fragments<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    sums: &mut Array<f32>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (first_row, first_column) = origin(tile);
    let (down, across) = (comptime!(tile.fragments()[0]), comptime!(tile.fragments()[1]));
    let (left_pitch, right_pitch) = (comptime!(tile.left(&problem)[1] + 1), comptime!(tile.width / CHUNK + 1));
    let by_columns = comptime!(problem.gradient == Gradient::Weight);
    for term in range_stepped(0usize, tile.slice, SIDE) {
        let mut rights = Sequence::<Array<u32>>::new();
        #[unroll]
        for j in 0..across {
            let start = comptime!(tile.right_start(&problem) + j * SIDE / CHUNK) + first_column / CHUNK;
            rights.push(fragment::read::<F>(shared, start + term * right_pitch, right_pitch, true, tile.cores));
        }
        #[unroll]
        for i in 0..down {
            let row = first_row + comptime!(i * SIDE);
            let start = if by_columns { term * left_pitch + row / CHUNK } else { row * left_pitch + term / CHUNK };
            let own = fragment::read::<F>(shared, start, left_pitch, by_columns, tile.cores);
            #[unroll]
            for j in 0..across {
                let starts = comptime!([0, 0, (i * across + j) * tile.cores.sums()]);
                fragment::multiply::<F>(&own, &rights[j], sums, starts, tile.cores);
            }
        }
    }
}

/// Without matrix cores, a thread takes a square of a chunk's side. Returns its first row, and its chunk.
#[cube]
pub fn square(#[comptime] tile: Tile) -> (usize, usize) {
    let chunks = comptime!(tile.width / CHUNK);
    (UNIT_POS as usize / chunks * CHUNK, UNIT_POS as usize % chunks)
}

#[cube]
fn multiply_squares<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    sums: &mut Array<f32>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (row, chunk) = square(tile);
    let (left_pitch, right_pitch) = (comptime!(tile.left(&problem)[1] + 1), comptime!(tile.width / CHUNK + 1));
    let by_columns = comptime!(problem.gradient == Gradient::Weight);
    for term in range_stepped(0usize, tile.slice, CHUNK) {
        let mut lefts = Array::<Chunk<f32>>::new(CHUNK);
        #[unroll]
        for i in 0..CHUNK {
            let at =
                if by_columns { (term + i) * left_pitch + row / CHUNK } else { (row + i) * left_pitch + term / CHUNK };
            lefts[i] = Chunk::<f32>::cast_from(shared[at]);
        }
        #[unroll]
        for k in 0..CHUNK {
            let at = comptime!(tile.right_start(&problem)) + (term + k) * right_pitch + chunk;
            let right = Chunk::<f32>::cast_from(shared[at]);
            #[unroll]
            for i in 0..CHUNK {
                let left = if by_columns { lefts[k].extract(i) } else { lefts[i].extract(k) };
                #[unroll]
                for j in 0..CHUNK {
                    sums[comptime!(i * CHUNK + j)] = fma(left, right.extract(j), sums[comptime!(i * CHUNK + j)]);
                }
            }
        }
    }
}

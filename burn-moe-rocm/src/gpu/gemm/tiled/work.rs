//! Index arithmetic of the tiled GEMM: each workgroup's tile, and each plane's and thread's share of it.

use cubecl::prelude::*;

use super::tile::Tile;
use crate::gpu::cores::{SIDE, multiply};
use crate::gpu::gemm::Problem;
use crate::gpu::gemm::sort::tile_entry;
use crate::gpu::launch::Chunk;

/// A workgroup's routes and weight rows.
#[derive(CubeType)]
pub struct Work {
    pub expert: usize,
    /// The first of its places in the sorted order, and how many.
    pub first: usize,
    pub count: usize,
    /// The first of its output columns.
    pub column: usize,
    /// Its part of the depth, and the first slice of that.
    pub split: usize,
    pub first_step: usize,
}

/// This workgroup's routes and weight rows. A workgroup that has none terminates here.
#[cube]
pub fn assigned(
    tiles: &ComptimeOption<&[Vector<u32, Const<4>>]>,
    routes: usize,
    tile_count: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) -> Work {
    // Columns vary fastest, so workgroups that run together share their routes' rows in the cache.
    let outputs = comptime!(tile.outputs(&problem));
    let columns = comptime!(problem.weight.rows.div_ceil(outputs));
    let (index, split) = (CUBE_POS / columns / tile.splits, CUBE_POS / columns % tile.splits);
    if index >= tile_count {
        terminate!();
    }
    #[comptime]
    let entry = match tiles {
        ComptimeOption::Some(tiles) => tiles[index],
        ComptimeOption::None => {
            let first = index * tile.present;
            tile_entry(0u32, first as u32, min(routes - first, tile.present) as u32)
        }
    };
    let work = Work {
        expert: entry.extract(0usize) as usize,
        first: entry.extract(1usize) as usize,
        count: entry.extract(2usize) as usize,
        column: CUBE_POS % columns * outputs,
        split,
        first_step: split * comptime!(tile.steps(&problem)),
    };
    if work.count == 0 {
        terminate!();
    }
    work
}

/// The route in a row of the tile. Rows past the last repeat it, and are not stored.
#[cube]
pub fn route_at(order: &ComptimeOption<&[u32]>, work: &Work, token: usize) -> usize {
    let place = work.first + min(token, work.count - 1);
    #[comptime]
    match order {
        ComptimeOption::Some(order) => order[place] as usize,
        ComptimeOption::None => place,
    }
}

/// This thread's number among those that load the same chunk of different rows, and that chunk.
#[cube]
pub fn loader(#[comptime] tile: Tile) -> (usize, usize) {
    (UNIT_POS as usize / tile.chunks, UNIT_POS as usize % tile.chunks)
}

/// Where the rows of `x` start that this thread loads: one in every `tile.loaders()`.
#[cube]
pub fn x_starts(
    order: &ComptimeOption<&[u32]>,
    work: &Work,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) -> Array<usize> {
    let (loader, _) = loader(tile);
    let mut starts = Array::<usize>::new(comptime!(tile.tokens_per_loader()));
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        let route = route_at(order, work, loader + comptime!(i * tile.loaders()));
        starts[i] = route / problem.routes_per_row * problem.x.row_stride;
    }
    starts
}

/// Where in a stage the gate's `row` of this tile starts. Gate and up alternate in runs of [`SIDE`]
/// rows, so that one lane ends up with both values of an output.
#[cube]
pub fn staged_row(row: usize, #[comptime] problem: Problem, #[comptime] tile: Tile) -> usize {
    (tile.tokens + row / SIDE * comptime!(problem.operands() * SIDE) + row % SIDE) * comptime!(tile.block().pitch)
}

/// The first token and the first staged weight row of this plane's block.
#[cube]
pub fn block_origin(#[comptime] tile: Tile) -> (usize, usize) {
    let (block, across) = (comptime!(tile.block()), comptime!(tile.planes[1]));
    let plane = UNIT_POS_Y as usize;
    (plane / across * comptime!(block.tokens * SIDE), plane % across * comptime!(block.rows * SIDE))
}

/// Adds this plane's block of the stage at `start` to `sums`, unless it has no routes.
#[cube]
pub fn multiply_stage<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    start: usize,
    work: &Work,
    sums: &mut Array<f32>,
    #[comptime] tile: Tile,
) {
    let block = comptime!(tile.block());
    let (token, row) = block_origin(tile);
    if token < work.count {
        multiply::<F>(shared, start + token * block.pitch, start + (tile.tokens + row) * block.pitch, sums, block);
    }
}

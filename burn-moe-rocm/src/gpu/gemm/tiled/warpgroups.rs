//! The GEMM main loop for plain weights on Hopper. A [warpgroup](crate::gpu::warpgroups) multiplies 64 routes by all of a
//! tile's rows, straight from shared memory, while its threads start the next copies.

use cubecl::prelude::*;

use super::async_plain::start_slice;
use super::tile::Tile;
use super::work::Work;
use crate::gpu::gemm::Problem;
use crate::gpu::launch::Chunk;
use crate::gpu::staging::wait;
use crate::gpu::warpgroups::{self, declare_sums, descriptor, multiply, publish_copies, read_sums};

/// Routes for each warpgroup.
const ROUTES: usize = 64;

/// Sets `sums` to this plane's block of the product. The depth must be a whole number of slices.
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
    let (x, weight, up) = (x.downcast::<Chunk<F>>(), weight.downcast::<Chunk<F>>(), up.downcast::<Chunk<F>>());
    let count = comptime!(tile.block().sums());
    declare_sums(count);

    // One stage is being multiplied, and the one before may still be.
    let ahead = comptime!(tile.stages - 2);
    for step in 0..ahead {
        start_slice::<F>(x, weight, up, work, x_starts, step, shared, problem, tile);
    }
    let first = descriptor::<F>(&*shared);
    let warpgroup = warpgroups::warpgroup();
    let own = warpgroup * comptime!(ROUTES * tile.chunks);
    // An expert's last tile may leave a warpgroup no routes. It then only copies.
    let has_routes = warpgroup * ROUTES < work.count;
    for step in 0..comptime!(tile.steps(&problem)) {
        wait(comptime!(ahead - 1));
        publish_copies();
        sync_cube();
        let stage = first + (step % tile.stages * comptime!(tile.stage())) as u32;
        if has_routes {
            let rows = stage + comptime!((tile.tokens * tile.chunks) as u32);
            multiply::<F>(stage + own as u32, rows, count, comptime!([false; 2]));
        }
        start_slice::<F>(x, weight, up, work, x_starts, step + ahead, shared, problem, tile);
        warpgroups::wait(1usize);
    }
    warpgroups::wait(0usize);
    read_sums(sums, count);
}

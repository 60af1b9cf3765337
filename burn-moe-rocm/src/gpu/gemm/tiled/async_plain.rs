//! The GEMM main loop for plain weights that are stored in the activations' dtype. NVIDIA's asynchronous copies take
//! both operands straight to shared memory.
//!
//! The copies use no registers, so several slices of the depth can be in flight at once. The stages hold the same
//! values as in `shared_dequant`, and so the results have the same bits.

use cubecl::prelude::*;

use super::tile::{Tile, Way};
use super::work::{Work, loader, multiply_stage, staged_row};
use crate::gpu::cores::SIDE;
use crate::gpu::decode::row_start;
use crate::gpu::gemm::Problem;
use crate::gpu::launch::{CHUNK, Chunk};
use crate::gpu::staging::{commit, copy, copy_async, wait};
use crate::gpu::stored::View;

/// Adds this plane's block of the product to `sums`. The depth must be a whole number of slices.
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
    let ahead = comptime!(tile.stages - 1);
    for step in 0..ahead {
        start_slice::<F>(x, weight, up, work, x_starts, step, shared, problem, tile);
    }
    for step in 0..comptime!(tile.steps(&problem)) {
        wait(comptime!(ahead - 1));
        // After this, everyone's copies for this step have landed, and the last step's stage is free.
        sync_cube();
        start_slice::<F>(x, weight, up, work, x_starts, step + ahead, shared, problem, tile);
        multiply_stage::<F>(&*shared, step % tile.stages * comptime!(tile.stage()), work, sums, tile);
    }
}

/// Starts this thread's copies for a slice as one group, which is empty past the last slice.
#[cube]
pub fn start_slice<F: Float>(
    x: &[Chunk<F>],
    weight: &[Chunk<F>],
    up: &[Chunk<F>],
    work: &Work,
    x_starts: &Array<usize>,
    step: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    if step < comptime!(tile.steps(&problem)) {
        let (loader, own) = loader(tile);
        let staged = if comptime!(tile.way == Way::Warpgroups) { own ^ (loader % 8) } else { own };
        let (chunk, stage) =
            ((work.first_step + step) * tile.chunks + own, step % tile.stages * comptime!(tile.stage()) + staged);
        let pitch = comptime!(tile.block().pitch);
        copy_rows::<F>(weight, work, chunk, shared, stage, problem.weight, problem, tile);
        if comptime!(problem.gated()) {
            copy_rows::<F>(up, work, chunk, shared, stage + comptime!(SIDE * pitch), problem.up, problem, tile);
        }
        // A row with no route keeps whatever it held, and its results are not stored.
        #[unroll]
        for i in 0..comptime!(tile.tokens_per_loader()) {
            let token = loader + comptime!(i * tile.loaders());
            if token < work.count {
                copy::<F, Const<CHUNK>>(x, x_starts[i] / CHUNK + chunk, shared, stage + token * pitch, true);
            }
        }
    }
    commit();
}

/// Starts the copies of this thread's `chunk` of one weight's rows.
#[cube]
fn copy_rows<F: Float>(
    values: &[Chunk<F>],
    work: &Work,
    chunk: usize,
    shared: &mut Shared<[Chunk<F>]>,
    stage: usize,
    #[comptime] view: View,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (loader, _) = loader(tile);
    // Beside `wgmma`, other instructions are slow. Evenly spaced rows need none for their addresses.
    let is_even = comptime!(view.rows.is_multiple_of(tile.outputs(&problem)) && tile.loaders().is_multiple_of(SIDE));
    #[unroll]
    for i in 0..comptime!(tile.rows_per_loader(&problem)) {
        let (skipped, row) = if comptime!(is_even) {
            (comptime!(i * tile.loaders() * problem.operands() * tile.block().pitch).runtime(), loader)
        } else {
            (0usize.runtime(), loader + comptime!(i * tile.loaders()))
        };
        let further = comptime!(if is_even { i * tile.loaders() * view.row_stride / CHUNK } else { 0 });
        let from = row_start(work.expert, work.column + row, view) / CHUNK + chunk;
        let to = stage + staged_row(row, problem, tile) + skipped;
        copy_async::<F, Const<CHUNK>, F, Const<CHUNK>>(values, from, further, shared, to);
    }
}

//! The backward kernel's main loop on Hopper, whose `wgmma` can transpose its operands.
//!
//! Rows are staged in *panels* of 64 rows and 64 columns, each swizzled as in a forward product.

use cubecl::prelude::*;

use super::Work;
use super::tile::{Gradient, Problem, Tile};
use crate::gpu::decode::row_start;
use crate::gpu::launch::{CHUNK, Chunk};
use crate::gpu::staging::{commit, copy, wait};
use crate::gpu::stored::View;
use crate::gpu::warpgroups::{self, declare_sums, descriptor, multiply, publish_copies, read_sums, transposed};

/// Chunks in a panel's row, and in all of it.
const ROW: usize = 8;
const PANEL: usize = 64 * ROW;
const TRANSPOSED: u32 = transposed(PANEL);

/// Sets `sums` to this thread's part of the tile. Both operands' rows must be whole panels wide.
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
    let (left, right) = (left.downcast::<Chunk<F>>(), right.downcast::<Chunk<F>>());
    let by_columns = comptime!(problem.gradient == Gradient::Weight);
    declare_sums(comptime!(tile.sums()));

    let mut starts = Array::<usize>::new(comptime!(tile.height * ROW / tile.threads()));
    if comptime!(!by_columns) {
        #[unroll]
        for turn in 0..comptime!(tile.height * ROW / tile.threads()) {
            let route = work.route(order, loaded_row(turn, tile));
            starts[turn] = route / comptime!(problem.routes_per_row[0]) * problem.left.row_stride;
        }
    }
    // With four stages, the one before may still be multiplied while the next is filled.
    let (ahead, pending) = (2usize, comptime!(tile.stages - 3));
    for step in 0..ahead {
        start_slice::<F>(left, right, order, work, &starts, step, shared, problem, tile);
    }
    let first = descriptor::<F>(&*shared);
    let warpgroup = warpgroups::warpgroup();
    let own = (warpgroup * PANEL) as u32 + comptime!(if by_columns { TRANSPOSED } else { 0 });
    let has_rows = work.has_row(warpgroup * 64, problem);
    for step in 0..work.terms.div_ceil(tile.slice) {
        wait(1usize);
        publish_copies();
        sync_cube();
        let stage = first + (step % tile.stages * comptime!(tile.stage(&problem))) as u32;
        if has_rows {
            let rows = stage + comptime!(tile.right_start(&problem) as u32 + TRANSPOSED);
            multiply::<F>(stage + own, rows, comptime!(tile.sums()), comptime!([by_columns, true]));
        }
        start_slice::<F>(left, right, order, work, &starts, step + ahead, shared, problem, tile);
        warpgroups::wait(pending);
    }
    warpgroups::wait(0usize);
    read_sums(sums, comptime!(tile.sums()));
}

/// The row of which this thread copies a chunk in its `turn`.
#[cube]
fn loaded_row(#[comptime] turn: usize, #[comptime] tile: Tile) -> usize {
    UNIT_POS as usize / ROW + comptime!(turn * tile.threads() / ROW)
}

/// Starts this thread's copies for a slice as one group, which is empty past the last slice.
#[cube]
fn start_slice<F: Float>(
    left: &[Chunk<F>],
    right: &[Chunk<F>],
    order: &[u32],
    work: &Work,
    starts: &Array<usize>,
    step: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let term = step * tile.slice;
    if term < work.terms {
        let own = UNIT_POS as usize % ROW;
        let stage = step % tile.stages * comptime!(tile.stage(&problem)) + (own ^ (UNIT_POS as usize / ROW % 8));
        #[unroll]
        for turn in 0..comptime!(tile.slice * ROW / tile.threads()) {
            let row = loaded_row(turn, tile);
            let (to, exists) = (stage + row * ROW, term + row < work.terms);
            let right_start = if comptime!(problem.gradient == Gradient::Weight) {
                let route = work.route(order, term + row);
                let start = route / comptime!(problem.routes_per_row[0]) * problem.left.row_stride;
                copy_row::<F>(left, start, work.left_chunk + own, exists, shared, to, problem.left, tile.height);
                route / comptime!(problem.routes_per_row[1]) * problem.right.row_stride
            } else {
                row_start(work.expert, term + row, problem.right)
            };
            let to = to + comptime!(tile.right_start(&problem));
            copy_row::<F>(right, right_start, work.right_chunk + own, exists, shared, to, problem.right, tile.width);
        }
        if comptime!(problem.gradient == Gradient::Input) {
            // A row with no route keeps whatever it held, and its results are not stored.
            #[unroll]
            for turn in 0..comptime!(tile.height * ROW / tile.threads()) {
                let row = loaded_row(turn, tile);
                if row < work.count {
                    copy::<F, Const<CHUNK>>(left, (starts[turn] + term) / CHUNK + own, shared, stage + row * ROW, true);
                }
            }
        }
    }
    commit();
}

/// Copies the same chunk of each panel for `width` columns of a row, or writes zeros if there is no such row.
#[cube]
fn copy_row<F: Float>(
    values: &[Chunk<F>],
    start: usize,
    chunk: usize,
    exists: bool,
    shared: &mut Shared<[Chunk<F>]>,
    to: usize,
    #[comptime] view: View,
    #[comptime] width: usize,
) {
    #[unroll]
    for panel in 0..comptime!(width / CHUNK / ROW) {
        let (chunk, to) = (chunk + comptime!(panel * ROW), to + comptime!(panel * PANEL));
        if !exists {
            shared[to] = Chunk::<F>::zeroed();
        } else if comptime!(view.depth.is_multiple_of(width)) || chunk < comptime!(view.chunks()) {
            copy::<F, Const<CHUNK>>(values, start / CHUNK + chunk, shared, to, true);
        }
    }
}

//! The two products of a backward pass. Both sum over the *rows* of their right operand, where a forward product sums
//! along them:
//!
//! - an input's gradient is `upstream · W`, summed over the weight's rows;
//! - a weight's gradient is `upstreamᵀ · x`, summed over the expert's routes in their order.
//!
//! So one kernel serves both. It stages rows as they are stored, dequantising them if need be, and transposes them as
//! it reads shared memory.

mod order;
mod portable;
mod tile;
mod warpgroups;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::sort::{self, Sorted};
use super::{Epilogue, Routing, combine};
use crate::Ops;
use crate::gpu::cores::{Cores, SIDE, fragment};
use crate::gpu::decode::{store_row, store_width};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, element, empty, grid, planes};
use crate::gpu::stored::{Access, Stored, View};
use crate::gpu::warpgroups::PERIOD;
use tile::{Gradient, Problem, Tile};

/// `upstream · W` for each route, as `[routes, in]`; or if `sums_routes`, added up for each token. `upstream` has a row
/// for each token or for each route.
pub fn input_gradient(upstream: CubeTensor, weight: Stored, ids: CubeTensor, sums_routes: bool) -> CubeTensor {
    let [tokens, top_k] = ids.shape().dims();
    let (routes, view) = (tokens * top_k, weight.view);
    let rows = if view.access == Access::AcrossRows {
        // An `[in, out]` weight is its own transpose in the usual layout.
        let (rows, depth, row_stride) = (view.depth, view.rows, view.depth_stride);
        let view = View { access: Access::AlongDepth, rows, depth, row_stride, depth_stride: 1, ..view };
        let routing = Routing::routed(&upstream, ids, weight.experts, Ops::default());
        routing.product(upstream, vec![Stored { view, ..weight }], Epilogue::Plain).launch()
    } else {
        let (hardware, left) = (Hardware::of(&upstream), Stored::activations(upstream));
        let out = empty(&left.tensor, [routes, view.depth], left.tensor.dtype);
        let problem = Problem::new(Gradient::Input, &left, &weight, routes, weight.experts);
        let tile = Tile::new(&problem, routes, [&left.tensor, &weight.tensor, &out].map(|it| it.dtype), &hardware);
        let sorted = sort::launch(&into_contiguous(ids), weight.experts, weight.experts, tile.height, &hardware);
        launch(&left, &weight, &sorted, out, problem, tile)
    };
    if sums_routes && top_k > 1 { combine::launch(rows, top_k, None) } else { rows }
}

/// `upstreamᵀ · x` over each expert's routes, as `[experts, out, in]` in `dtype`. Each operand has a row for each token
/// or for each route.
pub fn weight_gradient(
    upstream: CubeTensor,
    x: CubeTensor,
    ids: CubeTensor,
    experts: usize,
    dtype: DType,
) -> CubeTensor {
    let (hardware, routes) = (Hardware::of(&x), ids.shape().num_elements());
    let [left, right] = [upstream, x].map(Stored::activations);
    let out = empty(&left.tensor, [experts, left.view.depth, right.view.depth], dtype);
    let problem = Problem::new(Gradient::Weight, &left, &right, routes, experts);
    let tile = Tile::new(&problem, routes, [&left.tensor, &right.tensor, &out].map(|it| it.dtype), &hardware);
    launch(&left, &right, &order::launch(&into_contiguous(ids), experts, &hardware), out, problem, tile)
}

fn launch(left: &Stored, right: &Stored, sorted: &Sorted, out: CubeTensor, problem: Problem, tile: Tile) -> CubeTensor {
    let entries = sorted.tiles.shape()[0];
    // SAFETY: the entry is checked against `entries`, and holds only real routes. Loads clamp their rows and chunks;
    // stores check theirs.
    unsafe {
        backward::launch_unchecked(
            &client(&out),
            grid(entries * tile.blocks(&problem).iter().product::<usize>()),
            planes(tile.plane, tile.threads() / tile.plane),
            addresses([&left.tensor, &right.tensor, &out]),
            problem.left.width(1),
            problem.right.width(1),
            if tile.scatters { 1 } else { store_width(problem.right.depth) },
            buffer(&left.tensor),
            buffer(&right.tensor),
            buffer(&sorted.order),
            buffer(&sorted.tiles),
            buffer(&out),
            entries,
            problem,
            tile,
            [left.tensor.dtype, problem.right.declared(&right.tensor), out.dtype].map(element),
        );
    }
    out
}

/// A workgroup's share.
#[derive(CubeType)]
struct Work {
    expert: usize,
    /// The first of its routes in the sorted order, and how many.
    first: usize,
    count: usize,
    /// The first chunks of the left operand's rows, if the gradient is a weight's, and of the right operand's.
    left_chunk: usize,
    right_chunk: usize,
    /// The terms of each sum.
    terms: usize,
}

#[cube]
impl Work {
    /// Its `nth` route. Those past the last repeat it.
    fn route(&self, order: &[u32], nth: usize) -> usize {
        order[self.first + min(nth, self.count - 1)] as usize
    }

    /// Writes a chunk of the tile, if the gradient has it.
    fn store<O: Float, N: Size>(
        &self,
        out: &mut [Vector<O, N>],
        order: &[u32],
        row: usize,
        chunk: usize,
        values: Chunk<O>,
        #[comptime] problem: Problem,
    ) {
        if self.has_row(row, problem) && self.right_chunk + chunk < comptime!(problem.right.chunks()) {
            let start = self.row_start(order, row, problem);
            store_row::<O, N>(out, start, self.right_chunk + chunk, values, problem.right.depth);
        }
    }

    fn has_row(&self, row: usize, #[comptime] problem: Problem) -> bool {
        match comptime!(problem.gradient) {
            Gradient::Input => row < self.count,
            Gradient::Weight => self.left_chunk * CHUNK + row < problem.left.depth,
        }
    }

    /// Where a row of the tile starts in the gradient.
    fn row_start(&self, order: &[u32], row: usize, #[comptime] problem: Problem) -> usize {
        let number = match comptime!(problem.gradient) {
            Gradient::Input => self.route(order, row),
            Gradient::Weight => self.expert * problem.left.depth + self.left_chunk * CHUNK + row,
        };
        number * problem.right.depth
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn backward<F: Float, W: Float, O: Float, NL: Size, NR: Size, NO: Size>(
    left: &[Vector<F, NL>],
    right: &[Vector<W, NR>],
    order: &[u32],
    entries: &[Vector<u32, Const<4>>],
    out: &mut [Vector<O, NO>],
    entry_count: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
    #[define(F, W, O)] _dtypes: [ElemType; 3],
) {
    let (down, across) = (comptime!(tile.blocks(&problem)[0]), comptime!(tile.blocks(&problem)[1]));
    if CUBE_POS / across / down >= entry_count {
        terminate!();
    }
    let entry = entries[CUBE_POS / across / down];
    let (expert, count) = (entry.extract(0usize) as usize, entry.extract(2usize) as usize);
    let mut terms = count;
    if comptime!(problem.gradient == Gradient::Input) {
        if count == 0 {
            terminate!();
        }
        terms = select(expert < problem.experts, problem.left.depth.runtime(), 0usize);
    }
    let work = Work {
        expert,
        first: entry.extract(1usize) as usize,
        count,
        left_chunk: CUBE_POS / across % down * comptime!(tile.height / CHUNK),
        right_chunk: CUBE_POS % across * comptime!(tile.width / CHUNK),
        terms,
    };

    let alignment = comptime!(if tile.warpgroups { PERIOD } else { 32 });
    let mut shared = Shared::<[Chunk<F>]>::new_aligned_slice(comptime!(tile.shared(&problem)), alignment);
    let mut sums = Array::<f32>::new(comptime!(tile.sums()));
    if comptime!(tile.warpgroups) {
        warpgroups::accumulate::<F, W, NL, NR>(left, right, order, &work, &mut shared, &mut sums, problem, tile);
    } else {
        portable::accumulate::<F, W, NL, NR>(left, right, order, &work, &mut shared, &mut sums, problem, tile);
    }

    if comptime!(tile.cores == Cores::Plain) {
        let (row, chunk) = portable::square(tile);
        #[unroll]
        for i in 0..CHUNK {
            let mut values = Chunk::<f32>::empty();
            #[unroll]
            for j in 0..CHUNK {
                values.insert(j, sums[comptime!(i * CHUNK + j)]);
            }
            work.store::<O, NO>(out, order, row + i, chunk, Chunk::<O>::cast_from(values), problem);
        }
    } else {
        store_fragments::<F, O, NO>(&sums, &work, order, &mut shared, out, problem, tile);
    }
}

/// The first row and column of this plane's fragments.
#[cube]
fn origin(#[comptime] tile: Tile) -> (usize, usize) {
    let (plane, across) = (UNIT_POS_Y as usize, comptime!(tile.planes[1]));
    (plane / across * comptime!(tile.height / tile.planes[0]), plane % across * comptime!(tile.width / across))
}

/// A lane's sums are scattered over the tile. Where they can, they pass through shared memory, to leave as chunks.
#[cube]
fn store_fragments<F: Float, O: Float, N: Size>(
    sums: &Array<f32>,
    work: &Work,
    order: &[u32],
    shared: &mut Shared<[Chunk<F>]>,
    out: &mut [Vector<O, N>],
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (first_row, first_column) = origin(tile);
    let (down, across) = (comptime!(tile.fragments()[0]), comptime!(tile.fragments()[1]));
    let chunks = comptime!(tile.width / CHUNK);
    sync_cube();
    #[unroll]
    for index in 0..comptime!(down * across) {
        #[unroll]
        for nth in 0..comptime!(tile.cores.sums()) {
            let (own, other) = fragment::position::<F>(nth, tile.cores);
            let row = first_row + comptime!(index / across * SIDE) + own;
            let column = first_column + comptime!(index % across * SIDE) + other;
            let value = sums[comptime!(index * tile.cores.sums() + nth)];
            if comptime!(!tile.scatters) {
                let finished = shared.as_mut_slice().with_vector_size_mut::<Const<1>>();
                finished[row * comptime!((chunks + 1) * CHUNK) + column] = Vector::cast_from(value);
            } else if work.has_row(row, problem) && work.right_chunk * CHUNK + column < problem.right.depth {
                out[work.row_start(order, row, problem) + work.right_chunk * CHUNK + column] = Vector::cast_from(value);
            }
        }
    }
    if comptime!(!tile.scatters) {
        sync_cube();
        for index in range_stepped(UNIT_POS as usize, comptime!(tile.height * chunks), comptime!(tile.threads())) {
            let (row, chunk) = (index / chunks, index % chunks);
            let values = Chunk::<O>::cast_from(shared[row * comptime!(chunks + 1) + chunk]);
            work.store::<O, N>(out, order, row, chunk, values, problem);
        }
    }
}

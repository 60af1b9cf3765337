//! The tiled GEMM on Vulkan's cooperative matrices.
//!
//! Weights are dequantised to F16 on their way into shared memory, as in `shared_dequant`. Each worker multiplies all
//! of the tile's routes by its share of the weight rows. The sums then go back through shared memory for the epilogue.
//!
//! Chunks of F16 are declared as [`Words`], which move 16 bytes at a time. SPIR-V's vectors of F16 have only 8.

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cmma::{self, Matrix};
use cubecl::prelude::*;
use half::f16;

use super::shared_dequant::{Slice, input_chunk, stage_inputs};
use super::tile::Tile;
use super::work::{assigned, route_at, x_starts};
use crate::gpu::cooperative::{Matrices, left, right, store, zero_sums};
use crate::gpu::cores::SIDE;
use crate::gpu::decode::{store_row, store_width};
use crate::gpu::gemm::sort::Sorted;
use crate::gpu::gemm::{Problem, Product, route_weight, swiglu};
use crate::gpu::launch::{CHUNK, Chunk, Words, addresses, buffer, client, empty, grid};
use crate::gpu::stored::Stored;

/// Launches the GEMM in tiles of `tokens` routes. Returns `[routes, weight rows]` in the activations' dtype.
pub fn launch(
    product: &Product,
    sorted: Option<&Sorted>,
    tokens: usize,
    problem: Problem,
    matrices: Matrices,
) -> CubeTensor {
    let [x, weight, up] = product.tensors();
    let routes = product.routing.routes;
    let scaled = product.routing.scaled(&product.x);
    let problem = Problem { x: Stored::activations(scaled.values.clone()).view, ..problem };
    let tile = Tile::cooperative(tokens);
    let tiles = sorted.map_or(routes.div_ceil(tokens), |sorted| sorted.tiles.shape()[0]);
    let out = empty(x, [routes, problem.weight.rows], x.dtype);
    // SAFETY: the tile index is checked against `tiles`, and the sort puts only real routes in a tile.
    // Loads clamp their rows and chunks; stores check theirs.
    unsafe {
        cooperative_tiles::launch_unchecked(
            &client(x),
            grid(tiles * problem.weight.rows.div_ceil(tile.outputs(&problem))),
            // Vulkan wants the first axis to hold whole subgroups.
            CubeDim::new_1d(tile.threads() as u32),
            addresses([&scaled.values, weight, up, &out]),
            problem.weight.width(tile.rows_per_loader(&problem)),
            problem.up.width(tile.rows_per_loader(&problem)),
            store_width(problem.weight.rows),
            buffer(&scaled.values),
            buffer(&scaled.scales),
            buffer(weight),
            buffer(up),
            sorted.map(|sorted| buffer(&sorted.order)).into(),
            sorted.map(|sorted| buffer(&sorted.tiles)).into(),
            product.route_weights.as_ref().map(buffer).into(),
            buffer(&out),
            routes,
            tiles,
            problem,
            tile,
            Share::new(&tile, matrices),
            product.elements(&problem),
        );
    }
    out
}

/// A worker's share of a tile, in fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Share {
    side: usize,
    workers: usize,
    /// Fragments along the routes and along the weight rows.
    tokens: usize,
    rows: usize,
}

impl Share {
    fn new(tile: &Tile, matrices: Matrices) -> Self {
        let workers = matrices.workers(tile.threads());
        Self {
            side: matrices.side,
            workers,
            tokens: tile.tokens / matrices.side,
            rows: tile.rows / workers / matrices.side,
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cooperative_tiles<F: Float, W: Float, U: Float, NW: Size, NU: Size, NO: Size>(
    x: &[Words],
    x_scales: &[f32],
    weight: &[Vector<W, NW>],
    up: &[Vector<U, NU>],
    order: ComptimeOption<&[u32]>,
    tiles: ComptimeOption<&[Vector<u32, Const<4>>]>,
    route_weights: ComptimeOption<Box<[f32]>>,
    out: &mut [Vector<F, NO>],
    routes: usize,
    tile_count: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
    #[comptime] share: Share,
    #[define(F, W, U)] _dtypes: [ElemType; 3],
) {
    let work = assigned(&tiles, routes, tile_count, problem, tile);
    let has_expert = work.expert < problem.experts;
    let mut shared = Shared::<[Words]>::new_aligned_slice(comptime!(tile.stage()), 32usize);
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime!(share.tokens * share.rows) {
        sums.push(zero_sums(share.side));
    }

    if has_expert {
        let starts = x_starts(&order, &work, problem, tile);
        let steps = comptime!(problem.weight.chunks().div_ceil(tile.chunks));
        let mut slice = Slice::<W, U>::new(problem, tile);
        let mut inputs = Array::<Words>::new(comptime!(tile.tokens_per_loader()));
        slice.load::<NW, NU>(weight, up, &work, 0usize, problem, tile);
        load_inputs(x, &starts, 0usize, &mut inputs, problem, tile);
        for step in 0..steps {
            stage_inputs::<f16, Words>(&inputs, step, &mut shared, problem, tile);
            slice.stage::<f16, Words, NW, NU>(weight, up, &work, step, &mut shared, problem, tile);
            sync_cube();
            if step + 1 < steps {
                slice.load::<NW, NU>(weight, up, &work, step + 1, problem, tile);
                load_inputs(x, &starts, step + 1, &mut inputs, problem, tile);
            }
            if (PLANE_POS as usize) < share.workers {
                multiply(&shared, &mut sums, tile, share);
            }
            sync_cube();
        }
    }

    // The stage has room for the sums of `SIDE` routes at a time.
    let pitch = comptime!(tile.rows / 4 + 1);
    let chunks = comptime!(tile.outputs(&problem) / CHUNK);
    #[unroll]
    for round in 0..comptime!(tile.tokens / SIDE) {
        let first = comptime!(round * SIDE);
        if work.count > first {
            if (PLANE_POS as usize) < share.workers {
                #[unroll]
                for nth in 0..comptime!(SIDE / share.side * share.rows) {
                    let down = comptime!(nth / share.rows * share.side);
                    let across = (PLANE_POS as usize * share.rows + comptime!(nth % share.rows)) * share.side;
                    let fragment = &sums[comptime!(first / share.side * share.rows + nth)];
                    store(shared.as_mut_slice(), comptime!(down * pitch) + across / 4, fragment, comptime!(pitch * 4));
                }
            }
            sync_cube();
            for index in
                range_stepped(UNIT_POS as usize, min(work.count - first, SIDE) * chunks, comptime!(tile.threads()))
            {
                let (token, chunk) = (index / chunks, index % chunks);
                if work.column + chunk * CHUNK < problem.weight.rows {
                    let route = route_at(&order, &work, first + token);
                    let scale =
                        x_scales[route / problem.routes_per_row] * route_weight(&route_weights, route, has_expert);
                    let values = finish::<F>(&shared, token * pitch, chunk, scale, problem);
                    let start = route * problem.weight.rows;
                    store_row::<F, NO>(out, start, work.column / CHUNK + chunk, values, problem.weight.rows);
                }
            }
            sync_cube();
        }
    }
}

#[cube]
fn load_inputs(
    x: &[Words],
    x_starts: &Array<usize>,
    step: usize,
    inputs: &mut Array<Words>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let chunk = input_chunk(step, problem, tile);
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        inputs[i] = x[x_starts[i] / CHUNK + chunk];
    }
}

/// Adds this worker's share of the stage to `sums`.
#[cube]
fn multiply(
    shared: &Shared<[Words]>,
    sums: &mut Sequence<Matrix<f32>>,
    #[comptime] tile: Tile,
    #[comptime] share: Share,
) {
    let pitch = comptime!(tile.block().pitch);
    let fragment_stride = comptime!(share.side * pitch);
    let rows = comptime!(tile.tokens * pitch) + PLANE_POS as usize * comptime!(share.rows * fragment_stride);
    for step in 0..comptime!(tile.chunks * CHUNK / share.side) {
        let chunk = step * comptime!(share.side / CHUNK);
        let mut weights = Sequence::<Matrix<f16>>::new();
        #[unroll]
        for j in 0..share.rows {
            let at = rows + comptime!(j * fragment_stride) + chunk;
            weights.push(right(shared.as_slice(), at, comptime!(pitch * 4), true, share.side));
        }
        #[unroll]
        for i in 0..share.tokens {
            let inputs =
                left(shared.as_slice(), comptime!(i * fragment_stride) + chunk, comptime!(pitch * 4), share.side);
            #[unroll]
            for j in 0..share.rows {
                let sum = &sums[comptime!(i * share.rows + j)];
                cmma::execute(&inputs, &weights[j], sum, sum);
            }
        }
    }
}

/// The epilogue of one chunk of a route's outputs, from its sums at `shared[start..]`.
#[cube]
fn finish<F: Float>(
    shared: &Shared<[Words]>,
    start: usize,
    chunk: usize,
    scale: f32,
    #[comptime] problem: Problem,
) -> Chunk<F> {
    // Gate and up alternate in runs of `SIDE` sums, and an element of `shared` holds four.
    let at = start + chunk / 2 * comptime!(4 * problem.operands()) + chunk % 2 * 2;
    let mut values = Chunk::<f32>::empty();
    #[unroll]
    for half in 0..2usize {
        let first = shared[at + half];
        let second = shared[at + comptime!(half + 4 * (problem.operands() - 1))];
        #[unroll]
        for i in 0..4usize {
            let mut value = first.extract(i) * scale;
            if comptime!(problem.gated()) {
                value = swiglu::<F>(value, second.extract(i) * scale);
            }
            values.insert(comptime!(4 * half + i), value);
        }
    }
    Chunk::<F>::cast_from(values)
}

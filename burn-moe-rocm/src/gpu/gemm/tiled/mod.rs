//! The tiled schedule: a GEMM for prefill and other passes of many tokens. A workgroup multiplies some of one expert's
//! routes by some of its rows, a slice of the depth at a time, through shared memory.

mod async_dequant;
mod async_plain;
pub mod cooperative;
mod epilogue;
mod register_dequant;
mod shared_dequant;
mod split;
pub mod tile;
mod warpgroups;
pub mod warpgroups_dequant;
mod work;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::sort::Sorted;
use super::{Epilogue, Problem, Product, route_weight};
use crate::gpu::decode::{store_row, store_width};
use crate::gpu::early::await_inputs;
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, empty, grid, planes};
use crate::gpu::warpgroups::PERIOD;
use tile::{Tile, Way};
use work::{assigned, block_origin, route_at, x_starts};

/// With more routes, the F32 sums of a split depth would cost more than the idle multiprocessors do.
const SPLIT_ROUTES: usize = 128;

/// Launches the GEMM in tiles of `tokens` routes. Returns `[routes, weight rows]` in the activations' dtype.
pub fn launch(product: &Product, sorted: Option<&Sorted>, tokens: usize, problem: Problem) -> CubeTensor {
    let [x, weight, up] = product.tensors();
    let routes = product.routing.routes;
    let hardware = &product.routing.hardware;
    let mut tile = Tile::new(tokens, &problem, [x.dtype, weight.dtype, up.dtype], hardware);
    let tiles = sorted.map_or(routes.div_ceil(tokens), |sorted| sorted.tiles.shape()[0]);
    let workgroups = tiles * problem.weight.rows.div_ceil(tile.outputs(&problem));
    if sorted.is_none() && problem.epilogue == Epilogue::Plain && routes <= SPLIT_ROUTES {
        tile = tile.filling(workgroups, &problem, hardware);
    }
    let interleaved = (tile.way == Way::WarpgroupsDequant).then(|| product.routing.interleaved(&product.x));
    let x = interleaved.as_ref().unwrap_or(x);
    let out = empty(x, [routes, problem.weight.rows], x.dtype);
    let parts = (tile.splits > 1).then(|| empty(x, [tile.splits, routes, problem.weight.rows], DType::F32));
    // SAFETY: the tile index is checked against `tiles`, and the sort puts only real routes in a tile.
    // Loads clamp their rows and chunks; stores check theirs.
    unsafe {
        tiled_early::launch_unchecked(
            &client(x),
            grid(workgroups * tile.splits),
            planes(tile.plane, tile.planes[0] * tile.planes[1]),
            addresses([x, weight, up, &out]),
            problem.x.width(1),
            problem.weight.width(tile.rows_per_loader(&problem)),
            problem.up.width(tile.rows_per_loader(&problem)),
            if tile.scatters { 1 } else { store_width(problem.weight.rows) },
            buffer(x),
            buffer(weight),
            buffer(up),
            sorted.map(|sorted| buffer(&sorted.order)).into(),
            sorted.map(|sorted| buffer(&sorted.tiles)).into(),
            product.route_weights.as_ref().map(buffer).into(),
            buffer(&out),
            parts.as_ref().map(buffer).into(),
            routes,
            tiles,
            problem,
            tile,
            product.elements(&problem),
        );
    }
    parts.iter().for_each(|parts| split::add_up(parts, &out));
    out
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiled_early<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size, NO: Size>(
    x: &[Vector<F, NX>],
    weight: &[Vector<W, NW>],
    up: &[Vector<U, NU>],
    order: ComptimeOption<&[u32]>,
    tiles: ComptimeOption<&[Vector<u32, Const<4>>]>,
    route_weights: ComptimeOption<Box<[f32]>>,
    out: &mut [Vector<F, NO>],
    mut parts: ComptimeOption<Box<[f32]>>,
    routes: usize,
    tile_count: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
    #[define(F, W, U)] _dtypes: [ElemType; 3],
) {
    await_inputs();
    let work = assigned(&tiles, routes, tile_count, problem, tile);
    let outputs = comptime!(tile.outputs(&problem));
    let block = comptime!(tile.block());
    let alignment = comptime!(if tile.way.uses_warpgroups() { PERIOD } else { 32 });
    let mut shared = Shared::<[Chunk<F>]>::new_aligned_slice(comptime!(tile.shared(&problem)), alignment);
    let mut sums = Array::<f32>::new(comptime!(block.sums()));
    #[unroll]
    for i in 0..comptime!(block.sums()) {
        sums[i] = 0.0;
    }

    let mut scales = Shared::<[f32]>::new_slice(tile.tokens);
    let mut members = Shared::<[u32]>::new_slice(tile.tokens);
    for token in range_stepped(UNIT_POS as usize, tile.tokens, comptime!(tile.threads())) {
        let route = route_at(&order, &work, token);
        members[token] = route as u32;
        scales[token] = route_weight(&route_weights, route, work.expert < problem.experts);
    }

    if work.expert < problem.experts {
        let (starts, staged) = (x_starts(&order, &work, problem, tile), &mut shared);
        let (work, sums) = (&work, &mut sums);
        match comptime!(tile.way) {
            Way::AsyncPlain => async_plain::accumulate::<F, W, U, NX, NW, NU>(
                x, weight, up, work, &starts, staged, sums, problem, tile,
            ),
            Way::SharedDequant => shared_dequant::accumulate::<F, W, U, NX, NW, NU>(
                x, weight, up, work, &starts, staged, sums, problem, tile,
            ),
            Way::AsyncDequant | Way::WarpgroupsDequant => async_dequant::accumulate::<F, W, U, NX, NW, NU>(
                x, weight, up, work, &starts, &members, staged, sums, problem, tile,
            ),
            Way::RegisterDequant => register_dequant::accumulate::<F, W, U, NX, NW, NU>(
                x, weight, up, work, &starts, staged, sums, problem, tile,
            ),
            Way::Warpgroups => {
                warpgroups::accumulate::<F, W, U, NX, NW, NU>(x, weight, up, work, &starts, staged, sums, problem, tile)
            }
        }
    }
    sync_cube();

    // A lane's sums are scattered over the tile. Where they can, they pass through shared memory, to leave as chunks.
    let (first_token, _) = block_origin(tile);
    if comptime!(tile.way.uses_warpgroups() && tile.splits == 1) {
        epilogue::finish_fragments::<F>(&sums, &scales, &work, &mut shared, problem, tile);
    } else if first_token < work.count {
        epilogue::finish::<F, NO>(&sums, &scales, &members, &work, &mut shared, out, &mut parts, routes, problem, tile);
    }
    if comptime!(!tile.scatters && tile.splits == 1) {
        sync_cube();
        let chunks = comptime!(outputs / CHUNK);
        for index in range_stepped(UNIT_POS as usize, work.count * chunks, comptime!(tile.threads())) {
            let (token, chunk) = (index / chunks, index % chunks);
            if work.column + chunk * CHUNK < problem.weight.rows {
                let values = shared[token * comptime!(tile.output_pitch(&problem)) + chunk];
                let start = members[token] as usize * problem.weight.rows;
                store_row::<F, NO>(out, start, work.column / CHUNK + chunk, values, problem.weight.rows);
            }
        }
    }
}

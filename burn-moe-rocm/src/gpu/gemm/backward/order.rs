//! A stable sort of routes by expert. A weight's gradient adds them up, so their order must be the same in every run.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::gpu::gemm::sort::{Sorted, tile_entry};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{buffer, client, empty, grid, planes};
use crate::gpu::sums::team_scan;

/// Neighbouring ids that a lane takes at once.
const BATCH: usize = 8;

/// Sorts the routes of `ids` into one tile for each expert. Those that name no expert are left out.
pub fn launch(ids: &CubeTensor, experts: usize, hardware: &Hardware) -> Sorted {
    let routes = ids.shape().num_elements();
    let sorted = Sorted { order: empty(ids, [routes], DType::U32), tiles: empty(ids, [experts, 4], DType::U32) };
    let count = hardware.max_threads.min(if routes > 8192 { 1024 } else { 128 }) / hardware.plane;
    // SAFETY: there is a workgroup for each expert, loads are clamped, and the counts add up to at most `routes`.
    unsafe {
        stable_sort::launch_unchecked(
            &client(ids),
            grid(experts),
            planes(hardware.plane, count),
            buffer(ids),
            buffer(&sorted.order),
            buffer(&sorted.tiles),
            routes,
            hardware.plane,
            count,
        );
    }
    sorted
}

/// Each plane takes a run of the routes. It counts them first, to learn where its own go.
#[cube(launch_unchecked)]
fn stable_sort(
    ids: &[i32],
    order: &mut [u32],
    tiles: &mut [Vector<u32, Const<4>>],
    routes: usize,
    #[comptime] plane: usize,
    #[comptime] planes: usize,
) {
    let (expert, stride) = (CUBE_POS as u32, comptime!(plane * BATCH));
    let turns = routes.div_ceil(comptime!(planes * stride));
    let start = UNIT_POS_Y as usize * turns * stride + UNIT_POS_X as usize * BATCH;
    let mut lower = 0u32;
    let mut equal = 0u32;
    for turn in 0..turns {
        #[unroll]
        for i in 0..BATCH {
            let id = id_at(ids, start + turn * stride + i, routes);
            lower += u32::cast_from(id < expert);
            equal += u32::cast_from(id == expert);
        }
    }
    let mut counts = Shared::<[u32]>::new_slice(comptime!(2 * planes));
    let ((_, all_lower), (_, all_equal)) = (team_scan(lower, plane), team_scan(equal, plane));
    if UNIT_POS_X == 0 {
        counts[UNIT_POS_Y as usize] = all_lower;
        counts[planes + UNIT_POS_Y as usize] = all_equal;
    }
    sync_cube();
    let mut first = 0u32;
    let mut total = 0u32;
    let mut place = 0u32;
    for other in 0..planes {
        first += counts[other];
        total += counts[planes + other];
        place += select(other < UNIT_POS_Y as usize, counts[planes + other], 0u32);
    }
    if UNIT_POS == 0 {
        tiles[CUBE_POS] = tile_entry(expert, first, total);
    }
    for turn in 0..turns {
        let mut found = 0u32;
        #[unroll]
        for i in 0..BATCH {
            found |= u32::cast_from(id_at(ids, start + turn * stride + i, routes) == expert) << comptime!(i as u32);
        }
        let (before, all) = team_scan(found.count_ones(), plane);
        #[unroll]
        for i in 0..BATCH {
            if found & comptime!(1u32 << i) != 0 {
                let earlier = (found & comptime!((1u32 << i) - 1)).count_ones();
                order[(first + place + before + earlier) as usize] = (start + turn * stride + i) as u32;
            }
        }
        place += all;
    }
}

/// Negative ids, and routes past the last, come after every expert.
#[cube]
fn id_at(ids: &[i32], route: usize, routes: usize) -> u32 {
    select(route < routes, u32::reinterpret(ids[min(route, routes - 1)]), u32::MAX)
}

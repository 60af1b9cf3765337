//! A counting sort of routes by expert, and the cutting of each expert's routes into tiles.
//!
//! Integer atomics hand out the places, so the order within an expert varies from run to run. No
//! result does: a route's values do not depend on where in a tile it sits.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::gpu::early::await_inputs;
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{buffer, client, empty, grid, planes};
use crate::gpu::sums::team_scan;

/// Ids that a thread loads at once. Few workgroups do the whole sort, so they wait on every load.
const BATCH: usize = 8;
/// Every workgroup counts all routes, and then places its own share of at least this many.
const SHARE: usize = 2048;
const MOST_WORKGROUPS: usize = 32;

type Pair = Vector<u32, Const<2>>;

/// Routes sorted by expert and cut into tiles, in U32. Routes whose id names no expert go to one more bucket after the
/// last, whose tiles write zeros.
pub struct Sorted {
    /// `[routes]`: the routes, grouped by expert.
    pub order: CubeTensor,
    /// `[tiles, 4]`: the expert, the first index in `order`, the number of routes, and padding. There
    /// are as many as the worst case needs; the spare ones have no routes.
    pub tiles: CubeTensor,
}

/// Sorts the routes of `ids`, `[tokens, top_k]`, into tiles of at most `tile` routes. At most `distinct` of the
/// `experts` occur among them.
pub fn launch(ids: &CubeTensor, experts: usize, distinct: usize, tile: usize, hardware: &Hardware) -> Sorted {
    let routes = ids.shape().num_elements();
    let tiles = routes.min(distinct + routes.div_ceil(tile));
    let sorted = Sorted { order: empty(ids, [routes], DType::U32), tiles: empty(ids, [tiles, 4], DType::U32) };
    let threads = hardware.max_threads.min(if routes > SHARE { 1024 } else { 256 });
    let share = SHARE.max(routes.div_ceil(MOST_WORKGROUPS));
    // SAFETY: ids are clamped to a bucket; the counts add up to `routes`; and at most one tile of each
    // of the `distinct + 1` buckets with routes is not full, so `tiles` is enough.
    unsafe {
        sort_early::launch_unchecked(
            &client(ids),
            grid(routes.div_ceil(share)),
            planes(hardware.plane, threads / hardware.plane),
            buffer(ids),
            buffer(&sorted.order),
            buffer(&sorted.tiles),
            routes,
            share,
            tiles,
            experts,
            tile as u32,
            hardware.plane,
            threads,
        );
    }
    sorted
}

#[cube(launch_unchecked)]
fn sort_early(
    ids: &[i32],
    order: &mut [u32],
    tiles: &mut [Vector<u32, Const<4>>],
    routes: usize,
    share: usize,
    tile_count: usize,
    #[comptime] experts: usize,
    #[comptime] tile: u32,
    #[comptime] plane: usize,
    #[comptime] threads: usize,
) {
    await_inputs();
    let thread = UNIT_POS as usize;
    let buckets = comptime!((experts + 1).next_multiple_of(plane));
    // Each bucket's count, and later its next free place.
    let cursors = Shared::<[Atomic<u32>]>::new_slice(buckets);
    // For each run of `plane` buckets, its routes and its tiles.
    let mut totals = Shared::<[Pair]>::new_slice(comptime!(buckets / plane));

    for bucket in range_stepped(thread, buckets, threads) {
        cursors[bucket].store(0u32);
    }
    sync_cube();
    let own = CUBE_POS * share;
    take_places(ids, &cursors, order, 0usize, own, false, experts, threads);
    sync_cube();
    // The routes of this thread's buckets that other workgroups put before this one's.
    let rounds = comptime!(buckets.div_ceil(threads));
    let mut earlier = Array::<u32>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        earlier[round] = cursors[min(thread + comptime!(round * threads), buckets - 1)].load();
    }
    sync_cube();
    take_places(ids, &cursors, order, own, routes, false, experts, threads);
    sync_cube();

    for bucket in range_stepped(thread, buckets, threads) {
        let (_, total) = needs(cursors[bucket].load(), tile, plane);
        if UNIT_POS_X == 0 {
            totals[bucket / plane] = total;
        }
    }
    sync_cube();

    #[unroll]
    for round in 0..rounds {
        let bucket = thread + comptime!(round * threads);
        if bucket < buckets {
            let count = cursors[bucket].load();
            let (before, _) = needs(count, tile, plane);
            let mut first = before;
            for run in 0..bucket / plane {
                first += totals[run];
            }
            cursors[bucket].store(first.extract(0usize) + earlier[round]);
            for index in range_stepped(CUBE_POS as u32, count.div_ceil(tile), CUBE_COUNT as u32) {
                let done = index * tile;
                let entry = tile_entry(bucket as u32, first.extract(0usize) + done, min(count - done, tile));
                tiles[(first.extract(1usize) + index) as usize] = entry;
            }
        }
    }
    let mut used = 0u32;
    for run in 0..comptime!(buckets / plane) {
        used += totals[run].extract(1usize);
    }
    for spare in range_stepped(used as usize + CUBE_POS * threads + thread, tile_count, CUBE_COUNT * threads) {
        tiles[spare] = tile_entry(0u32, 0u32, 0u32);
    }
    sync_cube();
    take_places(ids, &cursors, order, own, min(own + share, routes), true, experts, threads);
}

/// Advances the bucket of each route from `start` to `end` by one, and if `record`, writes the route to the place it took.
#[cube]
fn take_places(
    ids: &[i32],
    cursors: &Shared<[Atomic<u32>]>,
    order: &mut [u32],
    start: usize,
    end: usize,
    #[comptime] record: bool,
    #[comptime] experts: usize,
    #[comptime] threads: usize,
) {
    for first in range_stepped(start + UNIT_POS as usize, end, comptime!(BATCH * threads)) {
        let mut buckets = Array::<usize>::new(BATCH);
        #[unroll]
        for i in 0..BATCH {
            buckets[i] = min(u32::reinterpret(ids[min(first + i * threads, end - 1)]) as usize, experts);
        }
        #[unroll]
        for i in 0..BATCH {
            let route = first + i * threads;
            if route < end {
                let place = cursors[buckets[i]].fetch_add(1u32);
                if record {
                    order[place as usize] = route as u32;
                }
            }
        }
    }
}

/// Prefix sums over a plane's buckets, as `(routes, tiles)`: of the lanes before this one, and of the whole plane.
#[cube]
fn needs(count: u32, #[comptime] tile: u32, #[comptime] plane: usize) -> (Pair, Pair) {
    let (places_before, places) = team_scan(count, plane);
    let (tiles_before, tiles) = team_scan(count.div_ceil(tile), plane);
    let mut before = Pair::new(places_before);
    let mut all = Pair::new(places);
    before.insert(1usize, tiles_before);
    all.insert(1usize, tiles);
    (before, all)
}

/// One row of [`Sorted::tiles`].
#[cube]
pub fn tile_entry(expert: u32, first: u32, count: u32) -> Vector<u32, Const<4>> {
    let mut entry = Vector::<u32, Const<4>>::new(expert);
    entry.insert(1usize, first);
    entry.insert(2usize, count);
    entry
}

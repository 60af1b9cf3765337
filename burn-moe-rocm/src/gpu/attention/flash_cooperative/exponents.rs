//! The largest exponent among the keys, and among the values, that each sequence of a pass attends to. Those decide
//! how they are scaled to fit F16.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::extension::CacheLayout;
use crate::gpu::attention::Past;
use crate::gpu::attention::rows::{Held, load};
use crate::gpu::cooperative::largest_exponent;
use crate::gpu::launch::{CHUNK, THREADS, addresses, buffer, client, element, empty, grid};
use crate::gpu::places::{Pages, Pool, entry, place, pool, visible};

/// Workgroups that share a head of the cache, each with a result of its own.
const PARTS: usize = 32;

/// Returns the largest exponent in each part of each cache head, as U32 `[tokens, heads, PARTS]`. Only the first token
/// of each run is written.
pub fn launch(past: &Past, held: Held) -> CubeTensor {
    let CacheLayout { heads, width, .. } = past.call.cache;
    let exponents = empty(&past.cache, [past.call.pass.tokens, heads, PARTS], DType::U32);
    let workgroups = past.call.pass.runs * heads * PARTS;
    // SAFETY: each workgroup is checked against their number, and each place against the cache.
    unsafe {
        cache_exponents::launch_unchecked(
            &client(&past.cache),
            grid(workgroups),
            CubeDim::new_1d(THREADS as u32),
            addresses([&past.cache]),
            held.vector(),
            buffer(&past.cache),
            buffer(&past.places),
            buffer(&exponents),
            past.call.pass.first_run(),
            workgroups,
            pool(past.call.cache),
            heads,
            width / CHUNK,
            held,
            element(past.cache.dtype),
        );
    }
    exponents
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cache_exponents<C: Float, N: Size>(
    cache: &[Vector<C, N>],
    places: &[i32],
    exponents: &mut [u32],
    first_run: usize,
    workgroups: usize,
    pool: &Pool,
    #[comptime] heads: usize,
    #[comptime] chunks: usize,
    #[comptime] held: Held,
    #[define(C)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let first_token = entry(places, first_run + CUBE_POS / comptime!(heads * PARTS));
    let before = visible(places, first_token, pool);
    if before == 0 {
        terminate!();
    }
    let length = min(before + place(places, first_token).length - 1, pool.context);
    let pages = Pages::of(places, first_token, pool, heads);
    let head = CUBE_POS / PARTS % heads;
    let part = CUBE_POS % PARTS;

    let mut largest = 0u32;
    for index in range_stepped(part * THREADS + UNIT_POS as usize, length * chunks, comptime!(PARTS * THREADS)) {
        let row = pages.row(places, head, index / chunks);
        largest = largest_exponent(load::<f32, C, N>(cache, row, index % chunks, chunks, held), largest);
    }
    let of_all = Shared::<[Atomic<u32>]>::new_slice(1usize);
    if UNIT_POS == 0 {
        of_all[0].store(0u32);
    }
    sync_cube();
    of_all[0].fetch_max(largest);
    sync_cube();
    if UNIT_POS == 0 {
        exponents[(first_token * heads + head) * PARTS + part] = of_all[0].load();
    }
}

/// The largest exponent in a head of the cache, numbered across the pass's tokens.
#[cube]
pub fn of_head(exponents: &[u32], head: usize) -> u32 {
    let mut largest = 0u32;
    for part in 0..PARTS {
        largest = max(largest, exponents[head * PARTS + part]);
    }
    largest
}

//! The largest exponent among the keys, and among the values, that each sequence of a pass attends to. Those decide
//! how they are scaled to fit F16.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::gpu::attention::Past;
use crate::gpu::cooperative::largest_exponent;
use crate::gpu::launch::{CHUNK, Chunk, THREADS, addresses, buffer, client, element, empty, grid};
use crate::gpu::places::{entry, locate, place};

/// Workgroups that share a head of the cache, each with a result of its own.
const PARTS: usize = 32;

/// Returns `[slots, heads, PARTS]`. Only the slots of the pass are written.
pub fn launch(past: &Past) -> CubeTensor {
    let [slots, heads, context, width] = past.call.cache;
    let exponents = empty(&past.cache, [slots, heads, PARTS], DType::U32);
    let workgroups = past.call.pass.runs * heads * PARTS;
    // SAFETY: each workgroup is checked against their number, and each place against the cache.
    unsafe {
        cache_exponents::launch_unchecked(
            &client(&past.cache),
            grid(workgroups),
            CubeDim::new_1d(THREADS as u32),
            addresses([&past.cache]),
            buffer(&past.cache),
            buffer(&past.places),
            buffer(&exponents),
            past.call.pass.first_run(),
            workgroups,
            slots,
            context,
            heads,
            width / CHUNK,
            element(past.cache.dtype),
        );
    }
    exponents
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cache_exponents<F: Float>(
    cache: &[Chunk<F>],
    places: &[i32],
    exponents: &mut [u32],
    first_run: usize,
    workgroups: usize,
    slots: usize,
    context: usize,
    #[comptime] heads: usize,
    #[comptime] chunks: usize,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let first_token = entry(places, first_run + CUBE_POS / comptime!(heads * PARTS));
    let (slot, before) = locate(places, first_token, slots, context);
    if before == 0 {
        terminate!();
    }
    let length = min(before + place(places, first_token).length - 1, context);
    let head = slot * heads + CUBE_POS / PARTS % heads;
    let part = CUBE_POS % PARTS;

    let mut largest = 0u32;
    for index in range_stepped(part * THREADS + UNIT_POS as usize, length * chunks, comptime!(PARTS * THREADS)) {
        largest = largest_exponent(Chunk::<f32>::cast_from(cache[head * context * chunks + index]), largest);
    }
    let of_all = Shared::<[Atomic<u32>]>::new_slice(1usize);
    if UNIT_POS == 0 {
        of_all[0].store(0u32);
    }
    sync_cube();
    of_all[0].fetch_max(largest);
    sync_cube();
    if UNIT_POS == 0 {
        exponents[head * PARTS + part] = of_all[0].load();
    }
}

/// The largest exponent in a head of the cache, numbered across its slots.
#[cube]
pub fn of_head(exponents: &[u32], head: usize) -> u32 {
    let mut largest = 0u32;
    for part in 0..PARTS {
        largest = max(largest, exponents[head * PARTS + part]);
    }
    largest
}

//! Argmax, the index of each row's largest value: a workgroup for each row.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::hardware::Hardware;
use super::launch::{addresses, buffer, client, element, empty, grid, planes, vector_width};
use super::sums::team_max;

/// Vectors that a thread loads at once.
const BATCH: usize = 4;

pub fn launch(logits: CubeTensor) -> CubeTensor {
    let logits = into_contiguous(logits);
    let [rows, width] = logits.shape().dims();
    let hardware = Hardware::of(&logits);
    // Two larger workgroups would not fit one of AMD's compute units.
    let count = (if hardware.is_roomy() { 1024 } else { 512 }).min(hardware.max_threads) / hardware.plane;
    // One plane compares the results of all.
    let count = count.min(hardware.plane);
    let out = empty(&logits, [rows], DType::I32);
    // SAFETY: each workgroup is checked against the number of rows, and reads are clamped to its own.
    unsafe {
        argmax::launch_unchecked(
            &client(&logits),
            grid(rows),
            planes(hardware.plane, count),
            addresses([&logits]),
            vector_width(width),
            buffer(&logits),
            buffer(&out),
            rows,
            width / vector_width(width),
            count,
            hardware.plane,
            element(logits.dtype),
        );
    }
    out
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn argmax<F: Float, N: Size>(
    logits: &[Vector<F, N>],
    out: &mut [i32],
    rows: usize,
    vectors: usize,
    #[comptime] planes: usize,
    #[comptime] plane: usize,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let mut best = f32::NEG_INFINITY.runtime();
    let mut place = 0u32;
    for first in range_stepped(UNIT_POS as usize, vectors, BATCH * CUBE_DIM as usize) {
        #[unroll]
        for batch in 0..BATCH {
            let index = min(first + batch * CUBE_DIM as usize, vectors - 1);
            let values = Vector::<f32, N>::cast_from(logits[CUBE_POS * vectors + index]);
            #[unroll]
            for i in 0..N::value() {
                // NaN counts as infinity.
                let value = select(values.extract(i) < f32::INFINITY, values.extract(i), f32::INFINITY);
                place = select(value > best, (index * N::value() + i) as u32, place);
                best = max(best, value);
            }
        }
    }

    let mut bests = Shared::<[f32]>::new_slice(planes);
    let mut places = Shared::<[u32]>::new_slice(planes);
    let (largest, first) = first_largest(best, place, plane);
    if UNIT_POS_X == 0 {
        bests[UNIT_POS_Y as usize] = largest;
        places[UNIT_POS_Y as usize] = first;
    }
    sync_cube();
    let own = UNIT_POS_X as usize % planes;
    let (largest, first) = first_largest(bests[own], places[own], plane);
    if UNIT_POS == 0 {
        out[CUBE_POS] = select(largest.abs() < f32::INFINITY, first as i32, -1i32);
    }
}

/// The largest `value` among a plane's lanes, and the lowest `place` that has it.
#[cube]
fn first_largest(value: f32, place: u32, #[comptime] plane: usize) -> (f32, u32) {
    let largest = team_max::<f32>(value, plane);
    (largest, u32::MAX - team_max::<u32>(select(value == largest, u32::MAX - place, 0u32), plane))
}

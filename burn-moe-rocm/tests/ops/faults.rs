//! Proof that the interpreter can fail, through the same compiler and allocator as the real kernels.
//! A fault ends the device's use, so each of these needs a process of its own.

use cubecl::prelude::*;

use crate::support::On;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Fault {
    None,
    NoBarrier,
    NoBoundsCheck,
    PlaneOf32,
}

const LENGTH: usize = 100;
const THREADS: usize = 128;

/// Gives every element the sum of all of them.
#[cube(launch_unchecked)]
fn total(values: &mut [f32], #[comptime] plane: usize, #[comptime] fault: Fault) {
    let unit = UNIT_POS as usize;
    let inside = comptime!(fault == Fault::NoBoundsCheck) || unit < LENGTH;
    let mut own = 0.0f32;
    if inside {
        own = values[unit];
    }
    let mut sums = Shared::<[f32]>::new_slice(comptime!(THREADS / plane));
    let sum = plane_sum(own);
    if unit.is_multiple_of(plane) {
        sums[unit / plane] = sum;
    }
    if comptime!(fault != Fault::NoBarrier) {
        sync_cube();
    }
    let mut all = 0.0f32;
    for index in 0..comptime!(THREADS / plane) {
        all += sums[index];
    }
    if inside {
        values[unit] = all;
    }
}

/// The result, unless the device faulted.
fn run(fault: Fault) -> Option<Vec<f32>> {
    drop(On::gpu_native());
    let client = cubecl::Device::rocm(0).unwrap().client();
    let plane = if fault == Fault::PlaneOf32 { 32 } else { client.properties().hardware.plane_size_max as usize };
    let values = client.create_from_slice(f32::as_bytes(&[1.0; LENGTH]));
    // SAFETY: the device is interpreted, and stops at an access outside the buffer before making it.
    unsafe {
        let buffer = BufferArg::from_raw_parts(values.clone(), LENGTH);
        total::launch_unchecked(
            &client,
            CubeCount::Static(1, 1, 1),
            CubeDim::new_1d(THREADS as u32),
            buffer,
            plane,
            fault,
        );
    }
    client.read_one(values).ok().map(|bytes| f32::from_bytes(&bytes).to_vec())
}

#[track_caller]
fn after_a_sound_run(fault: Fault) -> Option<Vec<f32>> {
    assert_eq!(std::env::var("AMD_INTERPRETER_TARGET").as_deref(), Ok("gfx942"));
    assert_eq!(run(Fault::None), Some(vec![LENGTH as f32; LENGTH]));
    run(fault)
}

#[test]
#[ignore = "needs the interpreter as gfx942"]
fn a_removed_barrier_faults() {
    assert_eq!(after_a_sound_run(Fault::NoBarrier), None);
}

#[test]
#[ignore = "needs the interpreter as gfx942"]
fn a_dropped_bounds_check_faults() {
    assert_eq!(after_a_sound_run(Fault::NoBoundsCheck), None);
}

#[test]
#[ignore = "needs the interpreter as gfx942"]
fn a_plane_fixed_at_32_counts_twice() {
    assert_eq!(after_a_sound_run(Fault::PlaneOf32), Some(vec![2.0 * LENGTH as f32; LENGTH]));
}

//! Kernels that may start before the one ahead of them has ended: NVIDIA's programmatic dependent launch.
//!
//! Most kernels of a decode step take about as long as starting one does. An *early* kernel is started while the one
//! ahead still runs, loads its weights, and then waits for its inputs. Only a captured graph whose
//! [edges have been relaxed](super::devices::cuda_graph) does that; anywhere else there is nothing to wait for.
//!
//! A kernel says that it is early by a name that ends in `_early`, and then keeps these rules:
//!
//! - Before [`await_inputs`] it writes no global memory, and reads only weights, places and recurrent state.
//! - Its first workgroup reaches that call, so that its end implies the end of all kernels before it.

use cubecl::ir::DeviceProperties;
use cubecl::prelude::*;

/// Whether a device can start kernels early. That takes NVRTC, which alone offers asynchronous copies, and sm_90.
pub fn starts_early(properties: &DeviceProperties) -> bool {
    let capability = properties.identity.fingerprint.rsplit_once("sm").and_then(|(_, number)| number.parse().ok());
    properties.features.copy_async && capability.is_some_and(|capability: u32| capability >= 90)
}

pub fn knob(name: &str) -> usize {
    std::env::var(name).map_or(0, |it| it.parse().unwrap())
}

#[cube]
pub fn is_early() -> comptime_type!(bool) {
    let properties = comptime::device_properties();
    comptime!(starts_early(&properties))
}

/// Waits until the kernel ahead has ended, and lets the next one start.
#[cube]
pub fn await_inputs() {
    wait();
    start_next();
}

/// The first half of [`await_inputs`].
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn wait() {
    if is_early() {
        let mut time = 0u64;
        gpu_asm!("griddepcontrol.wait; mov.u64 {}, %%clock64;", out(_) time);
        // Compilers take a kernel's inputs to be constant, and would move loads of them above the wait. They cannot
        // move them above this branch, which is never taken.
        if time == u64::MAX {
            terminate!();
        }
    }
}

/// The second half of [`await_inputs`].
#[cube]
pub fn start_next() {
    if is_early() {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Workgroups past these start after the kernel ahead has ended, and would only queue for lines that others have fetched.
const FIRST_WORKGROUPS: usize = 128;

/// Brings the cache line of `values[index]` into L2, for a load that has to come after [`await_inputs`].
#[cube]
pub fn prefetch<E: CubePrimitive>(values: &[E], index: usize) {
    if is_early() {
        if CUBE_POS < FIRST_WORKGROUPS {
            let address = values[index..index + 1].as_ptr();
            gpu_asm!("prefetch.global.L2 [{}];", in(_) address);
        }
    }
}

/// Brings `count` bytes, a multiple of 16, into L2, from `values[first]` on.
#[cube]
pub fn prefetch_range<E: CubePrimitive>(values: &[E], first: usize, count: usize) {
    if is_early() {
        if count > 0 {
            let (address, bytes) = (values[first..first + 1].as_ptr(), (count & comptime!(!15usize)) as u32);
            gpu_asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(_) address, in(_) bytes);
        }
    }
}

/// What `values[index]` holds for now, on a device that [starts early](is_early). The kernel ahead may yet write it, so it
/// is only a guess.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn peek(values: &[i32], index: usize) -> usize {
    let address = values[index..index + 1].as_ptr();
    let mut value = 0u32;
    gpu_asm!("ld.relaxed.gpu.global.u32 {}, [{}];", out(_) value, in(_) address);
    value as usize
}

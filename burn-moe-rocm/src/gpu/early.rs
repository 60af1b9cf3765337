//! Kernels that may start before the one ahead of them has ended: NVIDIA's programmatic dependent launch.
//!
//! Most kernels of a decode step take about as long as starting one does. An *early* kernel is started while the one
//! ahead still runs, loads its weights, and then waits for its inputs. That happens only in a graph that
//! [`overlap_kernels`](crate::overlap_kernels) has changed; anywhere else there is nothing to wait for.
//!
//! A kernel says that it is early by a name that ends in `_early`, and then keeps these rules:
//!
//! - Before it [waits](wait), it writes no global memory, and relies only on weights, places and caches.
//! - Its first workgroup waits, so that its end implies the end of all kernels before it.
//! - It [starts the next](start_next) only after waiting. Norms and RoPE do so first, since they are too short to give the
//!   next one time for its loads.

use cubecl::ir::DeviceProperties;
use cubecl::prelude::*;

/// Workgroups past these would only queue for cache lines that others have prefetched.
const FIRST_WORKGROUPS: usize = 128;

/// Whether a device can start kernels early. That takes NVRTC, which alone offers asynchronous copies, and sm_90.
pub fn starts_early(properties: &DeviceProperties) -> bool {
    let capability = properties.identity.fingerprint.rsplit_once("sm").and_then(|(_, number)| number.parse().ok());
    properties.features.copy_async && capability.is_some_and(|capability: u32| capability >= 90)
}

/// [`starts_early`], for the device that a kernel is being compiled for.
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

/// Waits until the kernel ahead has ended.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn wait() {
    if is_early() {
        let mut time = 0u64;
        gpu_asm!("griddepcontrol.wait; mov.u64 {}, %%clock64;", out(_) time);
        // Compilers take a kernel's inputs to be constant, and could move loads of them above the wait. They cannot
        // move them above this branch, which is never taken.
        if time == u64::MAX {
            terminate!();
        }
    }
}

/// Lets the next kernel start, once every workgroup has come here or ended.
#[cube]
pub fn start_next() {
    if is_early() {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Brings the cache line of `values[index]` into L2, for a load that all workgroups make after they [`wait`].
#[cube]
pub fn prefetch<E: CubePrimitive>(values: &[E], index: usize) {
    if is_early() {
        if CUBE_POS < FIRST_WORKGROUPS {
            let address = values[index..index + 1].as_ptr();
            gpu_asm!("prefetch.global.L2 [{}];", in(_) address);
        }
    }
}

/// Brings `count` bytes into L2, from `values[first]` on. Both ends must be multiples of 16.
#[cube]
pub fn prefetch_bytes<E: CubePrimitive>(values: &[E], first: usize, count: usize) {
    if is_early() {
        let (address, bytes) = (values[first..first + 1].as_ptr(), count as u32);
        gpu_asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(_) address, in(_) bytes);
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

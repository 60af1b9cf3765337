//! What a loader needs to know about a device.

use burn::backend::DispatchDevice;
use burn::tensor::Device;
#[cfg(feature = "gpu")]
use burn_cubecl::CubeDevice;

use crate::{Api, Gpu, GpuMemory};

/// The interface and the index that a device goes by, if it is a GPU that has them.
fn address(device: &Device) -> Option<(Api, usize)> {
    let device = device.clone().without_autodiff();
    match device.as_dispatch() {
        #[cfg(feature = "vulkan")]
        DispatchDevice::Cube(CubeDevice::Wgpu(_)) => {
            Some((Api::Vulkan, crate::gpu::devices::vulkan::index_of(&device)?))
        }
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(CubeDevice::Hip(device)) => Some((Api::Rocm, device.index)),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(CubeDevice::Cuda(device)) => Some((Api::Cuda, device.index)),
        _ => None,
    }
}

/// `cpu`, `rocm:N`, `cuda:N` or `vulkan:N`, or Burn's own description of any other device.
pub fn device_name(device: &Device) -> String {
    match (address(device), device.clone().without_autodiff().as_dispatch()) {
        (Some((api, index)), _) => format!("{api}:{index}"),
        (_, DispatchDevice::Flex(_)) => "cpu".into(),
        #[allow(unreachable_patterns, reason = "the application's Burn features decide which backends exist")]
        (_, other) => format!("{other:?}"),
    }
}

/// The GPU behind a device, if its driver lists it.
pub fn gpu_of(device: &Device) -> Option<Gpu> {
    let (api, index) = address(device)?;
    api.gpus().ok()?.into_iter().nth(index)
}

/// The memory that new tensors can take on a GPU: what its driver has free, and what Burn holds but does not use.
pub fn gpu_memory(device: &Device) -> Option<GpuMemory> {
    let (api, index) = address(device)?;
    // This starts the device, so that the driver counts what that takes.
    let idle = device.memory_pool_usage().map_or(0, |pools| pools.bytes_reserved.saturating_sub(pools.bytes_in_use));
    let memory = api.driver().ok()?.memory(index)?;
    Some(GpuMemory { free: memory.free + idle, ..memory })
}

/// The size in bytes that no tensor can exceed, on a device whose driver sets one. AMD's Vulkan drivers allow 2 GiB.
pub fn largest_buffer(device: &Device) -> Option<u64> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device @ CubeDevice::Wgpu(_)) => Some(device.client().properties().memory.max_page_size),
        _ => None,
    }
}

/// Compiles the kernels of this crate that `work` would launch on `devices`, several at a time, and launches none.
///
/// The results of this crate's ops in `work` mean nothing, and caches stay as they are. That goes for all ops on the
/// calling thread's stream until this returns. `work` is not called unless every device is a ROCm or CUDA one that was
/// opened by this crate, which turns on the kernel cache.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
pub fn compile_ahead(devices: &[Device], work: impl FnOnce()) {
    #[cfg(feature = "gpu")]
    crate::gpu::ahead::dry_run(devices, work);
}

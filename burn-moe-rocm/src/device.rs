//! What a loader needs to know about a device.

use burn::backend::DispatchDevice;
use burn::tensor::Device;
#[cfg(feature = "gpu")]
use burn_cubecl::CubeDevice;

use crate::{Api, Gpu, GpuMemory};

/// The interface and the index that a device goes by, if it is a GPU that has them.
pub(crate) fn address(device: &Device) -> Option<(Api, usize)> {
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

/// What a device can do, for loaders and schedulers to ask in place of comparing devices.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Whether it computes on the caller's own processor and memory. It then has no driver, queue or graphs, can read
    /// weights from a mapped file, and gains nothing from half precision, since it computes in F32.
    pub is_host: bool,
    /// The most tokens of prompts that are worth putting in one pass. On the CPU, more would push an expert's inputs
    /// out of the processor's cache.
    pub prefill_tokens: usize,
    /// The most tokens that add less time to a pass than launching another pass takes.
    pub cheap_tokens: usize,
    /// The most decode steps that are worth queueing before the host waits for their tokens.
    pub queued_steps: usize,
    /// The size in bytes that no tensor can exceed, if the driver sets one. AMD's Vulkan drivers allow 2 GiB.
    pub largest_buffer: Option<u64>,
}

impl DeviceInfo {
    /// Describes `device`.
    pub fn of(device: &Device) -> Self {
        let gpu =
            Self { is_host: false, prefill_tokens: 4096, cheap_tokens: 256, queued_steps: 16, largest_buffer: None };
        match device.clone().without_autodiff().as_dispatch() {
            DispatchDevice::Flex(_) => {
                Self { is_host: true, prefill_tokens: 512, cheap_tokens: 0, queued_steps: 1, ..gpu }
            }
            #[cfg(feature = "gpu")]
            DispatchDevice::Cube(device @ CubeDevice::Wgpu(_)) => {
                Self { largest_buffer: Some(device.client().properties().memory.max_page_size), ..gpu }
            }
            #[allow(unreachable_patterns, reason = "the application's Burn features decide which backends exist")]
            _ => gpu,
        }
    }
}

/// `count`, rounded up to 1, 2, 3, 4, 6, 8, 12, 16 and so on. Numbers of tokens in one class take the same kernels.
#[doc(hidden)]
pub fn size_class(count: usize) -> usize {
    let power = count.checked_next_power_of_two().unwrap_or(count);
    let between = power / 4 * 3;
    if count <= between { between } else { power }
}

/// Compiles the kernels of this crate that `work` would launch on `devices`, several at a time, and launches none.
///
/// The results of this crate's ops in `work` mean nothing, and caches stay as they are. That goes for all ops on the
/// calling thread's stream and these devices until this returns. `work` is not called unless every device is a ROCm or CUDA one that was
/// opened by this crate, which turns on the kernel cache.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
pub fn compile_ahead(devices: &[Device], work: impl FnOnce()) {
    #[cfg(feature = "gpu")]
    crate::gpu::ahead::dry_run(devices, work);
}

/// Lets this crate's kernels in a graph start while the one ahead of them still runs, and returns how many will.
///
/// Call it last in the closure that [`capture`](burn::tensor::capture) is given, and drop the graph after an error. It
/// does nothing outside a capture, or on any device but an NVIDIA GPU of sm_90 or later through CUDA.
///
/// # Safety
///
/// If an op of the graph writes a tensor that a later one takes as a weight, as places or as a cache, a matrix product
/// must come between them.
#[doc(hidden)]
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub unsafe fn overlap_kernels(device: &Device) -> crate::Result<usize> {
    #[cfg(feature = "cuda")]
    if let Some(cuda @ burn_cubecl::CubeDevice::Cuda(_)) = crate::gpu::cube_device(device) {
        // Fusion still holds the last ops. A failure shows at the next read.
        drop(device.flush());
        return crate::gpu::devices::cuda_graph::relax_edges(&cuda);
    }
    Ok(0)
}

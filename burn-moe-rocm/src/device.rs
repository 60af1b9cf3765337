//! What a loader needs to know about a device.

use burn::backend::DispatchDevice;
use burn::tensor::Device;
#[cfg(feature = "gpu")]
use burn_cubecl::CubeDevice;

/// `cpu`, `rocm:N`, `cuda:N` or `vulkan:N`, or Burn's own description of any other device.
pub fn device_name(device: &Device) -> String {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => "cpu".into(),
        #[cfg(feature = "vulkan")]
        DispatchDevice::Cube(CubeDevice::Wgpu(_))
            if let Some(index) = crate::gpu::vulkan::DEVICES.iter().position(|known| known == device) =>
        {
            format!("vulkan:{index}")
        }
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(CubeDevice::Hip(device)) => format!("rocm:{}", device.index),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(CubeDevice::Cuda(device)) => format!("cuda:{}", device.index),
        #[allow(unreachable_patterns, reason = "the application's Burn features decide which backends exist")]
        other => format!("{other:?}"),
    }
}

/// All of a GPU's memory, in bytes, if it is known. Less than that is free.
pub fn gpu_memory(device: &Device) -> Option<u64> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device) => device.client().properties().memory.max_memory(),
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
    crate::gpu::ahead::rehearse(devices, work);
}

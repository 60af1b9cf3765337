//! Listing and opening GPUs through each driver.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
pub mod cuda_graph;
#[cfg(all(feature = "rocm", target_os = "linux"))]
mod hip_library;
mod kernel_cache;
#[cfg(all(feature = "rocm", target_os = "linux"))]
mod library_alias;
#[cfg(feature = "rocm")]
pub mod rocm;
#[cfg(any(feature = "rocm", feature = "cuda"))]
mod unified;
#[cfg(feature = "vulkan")]
pub mod vulkan;

use burn::tensor::Device;

use crate::{Api, Result};

/// `Device::rocm(index)`, or what is missing: ROCm, the GPU, or support for its target. See [`Api::open`].
#[cfg(feature = "rocm")]
pub fn open_rocm(index: usize) -> Result<Device> {
    Api::Rocm.open(index)
}

/// `Device::cuda(index)`, or what is missing: the driver, the GPU, or the CUDA toolkit. See [`Api::open`].
#[cfg(feature = "cuda")]
pub fn open_cuda(index: usize) -> Result<Device> {
    Api::Cuda.open(index)
}

/// A Vulkan device, or what is missing. Discrete GPUs are numbered first, then integrated ones. With `software`,
/// drivers that run on the CPU, such as lavapipe, are counted too. See [`Api::open`].
#[cfg(feature = "vulkan")]
pub fn open_vulkan(index: usize, software: bool) -> Result<Device> {
    let mut gpus = Api::Vulkan.gpus()?;
    gpus.retain(|gpu| software || gpu.kind != crate::GpuKind::Software);
    Api::Vulkan.open_among(gpus, index)
}

//! Opening a GPU. Burn hands out any device unchecked, and panics at its first use if it is absent.
//!
//! Opening one also turns on the kernel cache, unless the application has configured or used CubeCL already.

use burn::tensor::Device;

use super::ahead::keep_kernels;
use crate::{Error, Result};

fn check_index(index: usize, count: usize, vendor: &str) -> Result<()> {
    match count {
        0 => {
            Err(Error::Unavailable(format!("no {vendor} GPU was found; check that one is present and has its driver")))
        }
        count if index >= count => Err(Error::Unavailable(format!("the last {vendor} GPU is number {}", count - 1))),
        _ => Ok(()),
    }
}

/// `Device::cuda(index)`, or what is missing.
#[cfg(feature = "cuda")]
pub fn open_cuda(index: usize) -> Result<Device> {
    keep_kernels();
    check_index(index, Device::enumerate(burn::tensor::DeviceType::Cuda).len(), "NVIDIA").map(|()| Device::cuda(index))
}

/// A Vulkan device, or what is missing. Discrete GPUs are numbered first, then integrated ones. With `software`,
/// drivers that run on the CPU, such as lavapipe, are counted too.
#[cfg(feature = "vulkan")]
pub fn open_vulkan(index: usize, software: bool) -> Result<Device> {
    use super::vulkan::{DEVICES, is_software};

    keep_kernels();
    let devices: Vec<_> = DEVICES.iter().filter(|device| software || !is_software(device)).collect();
    check_index(index, devices.len(), "Vulkan")?;
    // Burn panics if it cannot bring the device up, and has no call that would say so first.
    let started = std::panic::catch_unwind(|| devices[index].identity());
    started.map_err(|_| Error::Unavailable("its driver could not start it, or is older than Vulkan 1.2".into()))?;
    Ok(devices[index].clone())
}

/// `Device::rocm(index)`, or what is missing: ROCm, the GPU, or CubeCL's support for it.
#[cfg(feature = "rocm")]
pub fn open_rocm(index: usize) -> Result<Device> {
    use cubecl::ir::amd::GfxArch;

    keep_kernels();
    if !cubecl_hip_sys::is_available() {
        let advice = "ROCm's libamdhip64 and libhiprtc were not found; install ROCm, or set ROCM_PATH to its folder";
        return Err(Error::Unavailable(advice.into()));
    }
    check_index(index, Device::enumerate(burn::tensor::DeviceType::Rocm).len(), "AMD")?;

    // SAFETY: the struct is plain C data, for which zeros are valid, and the library is loaded.
    let (status, properties) = unsafe {
        let mut properties: cubecl_hip_sys::hipDeviceProp_tR0600 = std::mem::zeroed();
        (cubecl_hip_sys::hipGetDevicePropertiesR0600(&mut properties, index as i32), properties)
    };
    if status != cubecl_hip_sys::HIP_SUCCESS {
        return Err(Error::Unavailable(format!("ROCm cannot describe the GPU (HIP error {status})")));
    }
    let name: String =
        properties.gcnArchName.iter().take_while(|&&byte| byte != 0).map(|&byte| byte as u8 as char).collect();
    let target = GfxArch::parse(&name);
    if target.plane_dim() != u32::try_from(properties.warpSize).ok() {
        let known = "gfx908, gfx90a, gfx94x, gfx101x, gfx103x, gfx11xx and gfx12xx";
        return Err(Error::Unavailable(format!("CubeCL does not know the target {}; it knows {known}", target.name())));
    }
    Ok(Device::rocm(index))
}

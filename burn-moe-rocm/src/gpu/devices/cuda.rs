//! NVIDIA GPUs through CUDA. The driver lists them, but compiling kernels also takes the toolkit.

use burn::tensor::Device;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    CU_DEVICE_ATTRIBUTE_INTEGRATED,
};
use cudarc::driver::{CudaContext, DriverError, result as driver, sys};
use cudarc::nvrtc::sys as nvrtc;

use super::{kernel_cache, unified};
use crate::gpus::Driver;
use crate::{Api, Error, Gpu, GpuKind, GpuMemory, Result};

pub struct Cuda;

impl Driver for Cuda {
    fn gpus(&self) -> Result<Vec<Gpu>> {
        // SAFETY: this only tries to load the driver's library, without which any other call would panic.
        let has_driver = unsafe { cudarc::driver::sys::is_culib_present() };
        let count = if has_driver { CudaContext::device_count().unwrap_or(0) as usize } else { 0 };
        if count == 0 {
            return Err(Api::Cuda.no_gpu());
        }
        let gpus = (0..count).map(describe).collect::<std::result::Result<_, _>>();
        gpus.map_err(|error| Error::Unavailable(format!("NVIDIA's driver cannot describe its GPUs: {error}")))
    }

    fn open(&self, index: usize) -> Result<Device> {
        kernel_cache::turn_on();
        Ok(Device::cuda(index))
    }

    fn memory(&self, index: usize) -> Option<GpuMemory> {
        let ask = |context: &CudaContext| {
            Ok((driver::mem_get_info()?.0 as u64, context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)?))
        };
        let (free, integrated) = in_context(index, ask).ok()?;
        Some(if integrated == 0 { GpuMemory { free, is_hosts: false } } else { unified::memory(free, None) })
    }

    unsafe fn pin(&self, index: usize, pages: &[u8]) -> Result<u64> {
        let pinned = in_context(index, |_| {
            let (start, mut address) = (pages.as_ptr().cast_mut().cast(), 0);
            // SAFETY: the caller keeps the pages mapped, and the driver writes nothing to them.
            unsafe {
                sys::cuMemHostRegister_v2(start, pages.len(), sys::CU_MEMHOSTREGISTER_DEVICEMAP).result()?;
                let found = sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0).result();
                found.inspect_err(|_| _ = sys::cuMemHostUnregister(start))?;
            }
            Ok(address)
        });
        pinned.map_err(|error| Error::Unavailable(format!("NVIDIA's driver cannot pin {} bytes: {error}", pages.len())))
    }

    fn unpin(&self, index: usize, pages: &[u8]) {
        // SAFETY: the driver refuses an address that it has not pinned.
        _ = in_context(index, |_| unsafe { sys::cuMemHostUnregister(pages.as_ptr().cast_mut().cast()) }.result());
    }
}

/// Runs `work` in a GPU's context, on a thread of its own: the application may rely on its threads' current contexts.
fn in_context<T: Send>(
    index: usize,
    work: impl FnOnce(&CudaContext) -> std::result::Result<T, DriverError> + Send,
) -> std::result::Result<T, DriverError> {
    let ended = std::thread::scope(|scope| scope.spawn(|| work(&*CudaContext::new(index)?)).join());
    ended.unwrap_or(Err(DriverError(sys::CUresult::CUDA_ERROR_UNKNOWN)))
}

fn describe(index: usize) -> std::result::Result<Gpu, DriverError> {
    let device = driver::device::get(index as i32)?;
    // SAFETY: the handle is the driver's own.
    let attribute = |attribute| unsafe { driver::device::get_attribute(device, attribute) };
    let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Gpu {
        api: Api::Cuda,
        index,
        name: driver::device::get_name(device)?,
        target: format!("sm_{capability}"),
        kind: if attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0 { GpuKind::Discrete } else { GpuKind::Integrated },
        native_api: Some(Api::Cuda),
        // SAFETY: the handle is the driver's own.
        total_memory: unsafe { driver::device::total_mem(device) }? as u64,
        problem: check_compiler(capability).err(),
    })
}

/// The lowest compute capability that is accepted: 7.5 (Turing), the oldest whose kernels are tested.
const OLDEST_CAPABILITY: i32 = 75;

/// Whether kernels can be compiled for a compute capability, such as 86.
fn check_compiler(capability: i32) -> std::result::Result<(), String> {
    if capability < OLDEST_CAPABILITY {
        return Err(format!(
            "sm_{capability} is older than sm_{OLDEST_CAPABILITY}, which CUDA kernels need; try Vulkan"
        ));
    }
    let lacks = |what: &str, advice: &str| {
        Err(format!("NVIDIA's driver is installed, but {what} of the CUDA toolkit cannot be found; {advice}"))
    };
    // SAFETY: this only tries to load the library, without which any other call would panic.
    if !unsafe { nvrtc::is_culib_present() } {
        return lacks("the NVRTC library", "install the toolkit, or put its libraries on the library path");
    }
    if !cubecl::cuda::install::cuda_path().is_some_and(|root| root.join("include/cuda_fp16.h").exists()) {
        return lacks("the headers", "install the toolkit, or set CUDA_PATH to its folder");
    }
    let mut count = 0;
    // SAFETY: the library is there, and the second call writes as many numbers as the first has counted.
    let known = unsafe {
        nvrtc::nvrtcGetNumSupportedArchs(&mut count);
        let mut known = vec![0; count as usize];
        nvrtc::nvrtcGetSupportedArchs(known.as_mut_ptr());
        known
    };
    if !known.contains(&capability) {
        return Err(format!("the installed CUDA toolkit cannot compile for sm_{capability}; install a newer one"));
    }
    Ok(())
}

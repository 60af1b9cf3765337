//! AMD GPUs through ROCm: which runtimes and targets are accepted, and what HIP says of each GPU.

use std::ffi::{CStr, c_char, c_int};
use std::io::ErrorKind;
use std::sync::{LazyLock, Once};

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use cubecl_hip_sys as hip;

use super::{kernel_cache, unified};
use crate::gpus::Driver;
use crate::{Api, Error, Gpu, GpuKind, GpuMemory, Result};

/// HIP 6.0 introduced `hipDeviceProp_tR0600`. Its name carries that version so that later releases keep its layout.
const OLDEST_HIP: c_int = 6;

/// The device file through which ROCm reaches Linux's driver.
const KERNEL_DRIVER: &str = "/dev/kfd";

pub struct Rocm;

/// Whether a HIP library is loaded whose structs are those of our bindings.
static RUNTIME: LazyLock<Result<()>> = LazyLock::new(|| {
    #[cfg(target_os = "linux")]
    super::hip_library::load().map_err(Error::Unavailable)?;
    if !hip::is_available() {
        return Err(Error::Unavailable(
            "ROCm's amdhip64 and hiprtc were not found; install ROCm, or set HIP_PATH".into(),
        ));
    }
    let mut version = 0;
    // SAFETY: the library is loaded, and every release has this function.
    unsafe { hip::hipRuntimeGetVersion(&mut version) };
    let (major, minor) = (version / 10_000_000, version / 100_000 % 100);
    let refusal = |why: &str| Err(Error::Unavailable(format!("the installed ROCm has HIP {major}.{minor}, {why}")));
    if major < OLDEST_HIP {
        return refusal(&format!("but {OLDEST_HIP}.0 or later is needed"));
    }
    #[cfg(target_os = "linux")]
    if !super::hip_library::has("hipGetDevicePropertiesR0600") {
        return refusal("which describes GPUs in a form that this build does not know; use ROCm 6 or 7, or Vulkan");
    }
    Ok(())
});

impl Driver for Rocm {
    fn gpus(&self) -> Result<Vec<Gpu>> {
        RUNTIME.clone()?;
        let mut count = 0;
        // SAFETY: the library is loaded.
        if unsafe { hip::hipGetDeviceCount(&mut count) } == hip::HIP_SUCCESS && count > 0 {
            return (0..count as usize).map(describe).collect();
        }
        match std::fs::File::options().read(true).write(true).open(KERNEL_DRIVER) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Error::Unavailable(format!(
                "no AMD GPU was found, because this user may not open {KERNEL_DRIVER}; join the groups render and \
                 video, and log in again"
            ))),
            _ => Err(Api::Rocm.no_gpu()),
        }
    }

    fn open(&self, index: usize) -> Result<Device> {
        kernel_cache::turn_on();
        let device = Device::rocm(index);
        if let DispatchDevice::Cube(device) = device.as_dispatch() {
            admit(device).map_err(Error::Unavailable)?;
        }
        Ok(device)
    }

    fn memory(&self, index: usize) -> Option<GpuMemory> {
        RUNTIME.as_ref().ok()?;
        let ask = || {
            let (mut free, mut total) = (0, 0);
            // SAFETY: the library is loaded.
            checked(unsafe { hip::hipMemGetInfo(&mut free, &mut total) }).map(|()| free as u64)
        };
        let free = on_device(index, ask).ok()?;
        let properties = properties(index).ok()?;
        if properties.integrated == 0 {
            return Some(GpuMemory { free, is_hosts: false });
        }
        let [domain, bus, slot] = [properties.pciDomainID, properties.pciBusID, properties.pciDeviceID];
        Some(unified::memory(free, unified::AmdPools::of(&format!("{domain:04x}:{bus:02x}:{slot:02x}.0"))))
    }

    unsafe fn pin(&self, index: usize, pages: &[u8]) -> Result<u64> {
        RUNTIME.clone()?;
        let pinned = on_device(index, || {
            let (start, mut address) = (pages.as_ptr().cast_mut().cast(), std::ptr::null_mut());
            // SAFETY: the library is loaded, the caller keeps the pages mapped, and HIP writes nothing to them.
            unsafe {
                checked(hip::hipHostRegister(start, pages.len(), hip::hipHostRegisterMapped))?;
                let found = checked(hip::hipHostGetDevicePointer(&mut address, start, 0));
                found.inspect_err(|_| _ = hip::hipHostUnregister(start))?;
            }
            Ok(address.addr() as u64)
        });
        pinned
            .map_err(|status| Error::Unavailable(format!("ROCm cannot pin {} bytes (HIP error {status})", pages.len())))
    }

    fn unpin(&self, index: usize, pages: &[u8]) {
        // SAFETY: `pin` has loaded the library, which refuses an address that it has not pinned.
        _ = on_device(index, || checked(unsafe { hip::hipHostUnregister(pages.as_ptr().cast_mut().cast()) }));
    }
}

type Status<T> = std::result::Result<T, hip::hipError_t>;

fn checked(status: hip::hipError_t) -> Status<()> {
    if status == hip::HIP_SUCCESS { Ok(()) } else { Err(status) }
}

/// Runs `work` with a GPU selected, on a thread of its own: the application may rely on its threads' current devices.
/// HIP must be loaded.
fn on_device<T: Send>(index: usize, work: impl FnOnce() -> Status<T> + Send) -> Status<T> {
    // SAFETY: the library is loaded.
    let selected = || checked(unsafe { hip::hipSetDevice(index as c_int) }).and_then(|()| work());
    std::thread::scope(|scope| scope.spawn(selected).join()).unwrap_or(Err(hip::hipError_t_hipErrorUnknown))
}

fn properties(index: usize) -> Result<hip::hipDeviceProp_tR0600> {
    // SAFETY: the struct is plain C data, for which zeros are valid, and `RUNTIME` has checked its version.
    let (status, properties) = unsafe {
        let mut properties: hip::hipDeviceProp_tR0600 = std::mem::zeroed();
        (hip::hipGetDevicePropertiesR0600(&mut properties, index as c_int), properties)
    };
    match status {
        hip::HIP_SUCCESS => Ok(properties),
        _ => Err(Error::Unavailable(format!("ROCm cannot describe GPU {index} (HIP error {status})"))),
    }
}

fn describe(index: usize) -> Result<Gpu> {
    let text = |field: &[c_char]| {
        CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default().to_string_lossy().into_owned()
    };
    let properties = properties(index)?;
    let target = without_features(&text(&properties.gcnArchName)).to_owned();
    Ok(Gpu {
        api: Api::Rocm,
        index,
        name: text(&properties.name),
        kind: if properties.integrated == 0 { GpuKind::Discrete } else { GpuKind::Integrated },
        native_api: Some(Api::Rocm),
        total_memory: properties.totalGlobalMem as u64,
        problem: check_target(&target).err(),
        target,
    })
}

/// `gfx942` from `gfx942:sramecc+:xnack-`.
fn without_features(target: &str) -> &str {
    target.split_once(':').map_or(target, |(name, _)| name)
}

/// Checks that a `gfx` target is supported: that it is of a family of which CI compiles a member.
fn check_target(target: &str) -> std::result::Result<(), String> {
    let number = target.strip_prefix("gfx").and_then(|digits| u32::from_str_radix(digits, 16).ok());
    match number {
        Some(0x90a | 0x942 | 0x1030..=0x1036 | 0x1100..=0x1103 | 0x1150..=0x1153 | 0x1200..=0x1201) => Ok(()),
        _ => Err(format!(
            "the target {target} is not supported on ROCm, only gfx90a, gfx942, gfx103x, gfx110x, gfx115x and \
             gfx120x; a Radeon can run through Vulkan"
        )),
    }
}

/// Whether kernels may be compiled for a device, which this starts. It comes before each op, since an application may
/// have made the device without [`Api::open`].
pub fn admit(device: &CubeDevice) -> std::result::Result<(), String> {
    let client = device.client();
    let target = without_features(client.properties().identity.fingerprint.trim_start_matches("hip-kernel_"));
    check_target(target)?;

    // CubeCL keeps one layout of WMMA operands for the whole process: that of the first AMD GPU that it starts.
    let rdna4_layout = client.target_properties().mma.register_duplication_a == 1;
    if (target.starts_with("gfx11") && rdna4_layout) || (target.starts_with("gfx12") && !rdna4_layout) {
        return Err(format!(
            "{target} cannot share a process with the AMD GPU that was started before it, since RDNA 4 (gfx120x) and \
             other generations lay out matrices differently; use one of them through Vulkan"
        ));
    }
    if target.starts_with("gfx11") {
        turn_off_dual_issue();
    }
    Ok(())
}

/// LLVM 23.1 can pair two vector instructions (VOPD) in a way that RDNA 3 computes wrongly: see llvm-project's 220348.
/// LLVM's options hold for the whole process, so this covers Burn's own kernels too.
fn turn_off_dual_issue() {
    unsafe extern "C" {
        /// LLVM's option parser, from the copy of LLVM that `cubecl-llvm` links.
        fn LLVMParseCommandLineOptions(count: c_int, arguments: *const *const c_char, overview: *const c_char);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let arguments = [c"burn-moe", c"-amdgpu-enable-vopd=0"].map(CStr::as_ptr);
        // SAFETY: all are C strings, and the option is set before this crate compiles anything for the target.
        unsafe { LLVMParseCommandLineOptions(arguments.len() as c_int, arguments.as_ptr(), c"".as_ptr()) };
    });
}

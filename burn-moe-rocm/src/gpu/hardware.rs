//! What a device offers the kernels.

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::DeviceProperties;

use super::cooperative::Matrices;
use super::cores::Cores;
use super::intrinsics::Dialect;
use super::launch::{CHUNK, element};
use super::sample::MAX_VOCABULARY;
use crate::Op;

/// The most experts in a layer. The sort keeps a counter for each expert in shared memory, and the router a logit in a
/// register.
const MAX_EXPERTS: usize = 4096;

/// The shared memory that every device must offer a workgroup. The largest tile in F32 takes nearly all of it.
pub const SHARED_BYTES: usize = 32 << 10;

/// Why `op` has no kernel on `device`, if it has none.
#[cfg_attr(not(feature = "vulkan"), expect(unused_variables, reason = "only Vulkan lacks a dtype"))]
pub fn supports(op: Op, dtype: DType, device: &CubeDevice) -> Result<(), String> {
    match device {
        #[cfg(feature = "rocm")]
        CubeDevice::Hip(_) => super::devices::rocm::admit(device)?,
        #[cfg(not(feature = "rocm"))]
        CubeDevice::Hip(_) => return Err("the kernels run on ROCm only with this crate's `rocm` feature".into()),
        CubeDevice::Cuda(_) => (),
        #[cfg(feature = "vulkan")]
        CubeDevice::Wgpu(_) => super::devices::vulkan::check(device, dtype)?,
        _ => return Err("the kernels run on ROCm, CUDA and, with the `vulkan` feature, Vulkan".into()),
    }
    match op {
        Op::Router(experts) | Op::GroupedGemm(experts) if experts > MAX_EXPERTS => {
            Err(format!("{experts} experts are more than {MAX_EXPERTS}"))
        }
        Op::Sample(vocabulary) if vocabulary > MAX_VOCABULARY => {
            Err(format!("{vocabulary} tokens are more than {MAX_VOCABULARY}"))
        }
        Op::Attention(width) if !width.is_multiple_of(CHUNK) || width > 512 => {
            Err(format!("the head width {width} is not a multiple of {CHUNK} up to 512"))
        }
        Op::LatentAttention(latent, rotated)
            if !(latent | rotated).is_multiple_of(CHUNK) || latent > 512 || rotated > latent =>
        {
            Err(format!("the widths {latent} and {rotated} are not multiples of {CHUNK}, falling, and up to 512"))
        }
        Op::DeltaRule(key, value)
            if !key.is_power_of_two() || !(8..=128).contains(&key) || !value.is_multiple_of(16) =>
        {
            Err(format!(
                "keys of {key} are not a power of two from 8 to 128, or values of {value} not a multiple of 16"
            ))
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Lanes in a plane: a wavefront or a warp. On Vulkan, a subgroup may be several planes.
    pub plane: usize,
    pub multiprocessors: usize,
    /// The most shared memory, and the most threads, that one workgroup may have.
    pub shared_bytes: usize,
    pub max_threads: usize,
    /// The matrix instructions for the tensor's dtype.
    pub cores: Cores,
    /// Vulkan's cooperative matrices, if the driver has any that the kernels can use.
    matrices: Option<Matrices>,
    /// Whether the device has NVIDIA's asynchronous copies (`cp.async`) to shared memory.
    pub copies: bool,
    /// Whether the device is a Hopper, which alone has `wgmma`.
    pub warpgroups: bool,
    pub dialect: Dialect,
}

impl Hardware {
    /// Whether the device has matrix cores, and shared memory for tiles of several stages.
    pub fn is_roomy(&self) -> bool {
        self.cores != Cores::Plain && self.shared_bytes >= 160 << 10
    }

    /// The cooperative matrices that may multiply activations of `dtype`. They round to F16, which only relaxed ops
    /// allow for F32.
    pub fn matrices_for(&self, dtype: DType, relaxed: bool) -> Option<Matrices> {
        self.matrices.filter(|_| dtype == DType::F16 || relaxed)
    }

    /// What the device of `activations` offers for their dtype.
    pub fn of(activations: &CubeTensor) -> Self {
        let properties = activations.client.properties();
        let hardware = &properties.hardware;
        let (input, sum) = (element(activations.dtype), element(DType::F32));
        let matmul = &properties.features.matmul;
        let has = |shape| {
            matmul.mma.iter().any(|mma| (mma.a_type, mma.cd_type, [mma.m, mma.n, mma.k]) == (input, sum, shape))
        };
        // CubeCL advertises no MFMA, so it is known by the target's name.
        let cdna = is_amd(activations, "gfx90a") || is_amd(activations, "gfx94");
        let dialect = dialect(activations);
        let cores = if activations.dtype == DType::F32 || is_vulkan(activations) {
            Cores::Plain
        } else if has([16, 8, 16]) && matmul.ldmatrix.contains(&input) && dialect == Dialect::Ptx {
            Cores::Mma
        } else if has([16, 16, 16]) {
            Cores::Wmma(if is_amd(activations, "gfx12") { 2 } else { 1 })
        } else if cdna {
            Cores::Mfma
        } else {
            Cores::Plain
        };
        Self {
            plane: hardware.plane_size_min.min(64) as usize,
            multiprocessors: hardware.num_streaming_multiprocessors.unwrap_or(32) as usize,
            shared_bytes: hardware.max_shared_memory_size,
            max_threads: hardware.max_units_per_cube as usize,
            cores,
            matrices: is_vulkan(activations).then(|| matrices(properties)).flatten(),
            copies: cores == Cores::Mma && properties.features.copy_async,
            warpgroups: properties.identity.fingerprint.ends_with("sm90"),
            dialect,
        }
    }
}

fn matrices(properties: &DeviceProperties) -> Option<Matrices> {
    let types = [DType::F16, DType::F16, DType::F32].map(element);
    let offered = |side: u32| {
        let mut all = properties.features.matmul.cmma.iter();
        all.any(|it| [it.a_type, it.b_type, it.cd_type] == types && [it.m, it.n, it.k] == [side; 3])
    };
    let widest = properties.hardware.plane_size_max as usize;
    // Lavapipe offers fragments of 8 whatever its subgroups are, but its compiler crashes unless they have 8 lanes.
    let side = if widest == 8 { 8 } else { 16 };
    (widest <= 64 && offered(side)).then_some(Matrices { side: side as usize, widest })
}

/// Whether the target's name, which ends the fingerprint, starts with `family`. CubeCL's own table of families is
/// absent from a build for Vulkan alone.
fn is_amd(tensor: &CubeTensor, family: &str) -> bool {
    let target = tensor.client.properties().identity.fingerprint.strip_prefix("hip-kernel_");
    target.is_some_and(|name| name.starts_with(family))
}

pub fn dialect(tensor: &CubeTensor) -> Dialect {
    match tensor.device {
        CubeDevice::Hip(_) => Dialect::Amd,
        // Only NVRTC offers asynchronous copies.
        CubeDevice::Cuda(_) if tensor.client.properties().features.copy_async => Dialect::Ptx,
        _ => Dialect::Portable,
    }
}

pub fn is_vulkan(tensor: &CubeTensor) -> bool {
    !matches!(tensor.device, CubeDevice::Hip(_) | CubeDevice::Cuda(_))
}

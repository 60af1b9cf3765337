//! The GPUs of this machine, as their drivers describe them.

use std::fmt;

use burn::tensor::Device;

#[cfg(feature = "gpu")]
use crate::gpu::devices;
use crate::{Error, Result};

/// A programming interface through which GPUs are reached. One card may be reached through two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// AMD's ROCm.
    Rocm,
    /// NVIDIA's CUDA.
    Cuda,
    /// Vulkan, for any maker's GPUs.
    Vulkan,
}

/// Where a GPU's processors and memory are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuKind {
    /// A card with memory of its own.
    Discrete,
    /// Part of the processor, sharing the host's memory.
    Integrated,
    /// A Vulkan driver that runs on the CPU, such as lavapipe.
    Software,
}

/// A GPU that a driver lists. Listing one does not start it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// The API that lists this GPU.
    pub api: Api,
    /// The GPU's index within that API: the `N` of `rocm:N`.
    pub index: usize,
    /// The product's name.
    pub name: String,
    /// What kernels are compiled for, such as `gfx1100` or `sm_86`. On Vulkan, the driver's name and version.
    pub target: String,
    /// Whether the GPU is discrete, integrated or a software driver.
    pub kind: GpuKind,
    /// The vendor's own API for this GPU, if this crate knows one: ROCm for AMD, and CUDA for NVIDIA.
    pub native_api: Option<Api>,
    /// The GPU's memory in bytes, by its driver's count. An integrated GPU can often use more.
    pub total_memory: u64,
    /// Why the GPU cannot be used, if that is known before it is started.
    pub problem: Option<String>,
}

/// The memory that a program can get on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuMemory {
    /// The bytes that are free now.
    pub free: u64,
    /// Whether `free` is all the memory that the host has free, so that offloading weights to the
    /// CPU would gain nothing.
    pub is_hosts: bool,
}

impl Api {
    /// Every API. ROCm and CUDA come first, since they are faster than Vulkan on the same card.
    pub const ALL: [Self; 3] = [Self::Rocm, Self::Cuda, Self::Vulkan];

    /// Whether the Cargo feature of this name is on.
    pub fn is_built(self) -> bool {
        match self {
            Self::Rocm => cfg!(feature = "rocm"),
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Vulkan => cfg!(feature = "vulkan"),
        }
    }

    /// Lists this API's GPUs in the order of their indices, or says why there are none.
    pub fn gpus(self) -> Result<Vec<Gpu>> {
        self.driver()?.gpus()
    }

    /// The GPU of that index as a Burn device, or what is missing. Burn itself hands out any device unchecked, and
    /// panics at its first use if it is absent.
    ///
    /// This also turns on the kernel cache, unless the application has configured or used CubeCL already.
    pub fn open(self, index: usize) -> Result<Device> {
        self.open_among(self.gpus()?, index)
    }

    pub(crate) fn open_among(self, gpus: Vec<Gpu>, index: usize) -> Result<Device> {
        let Some(last) = gpus.len().checked_sub(1) else { return Err(self.no_gpu()) };
        let absent = || Error::Unavailable(format!("the last {} GPU is number {last}", self.family()));
        if let Some(problem) = gpus.into_iter().nth(index).ok_or_else(absent)?.problem {
            return Err(Error::Unavailable(problem));
        }
        self.driver()?.open(index)
    }

    pub(crate) fn no_gpu(self) -> Error {
        Error::Unavailable(format!("no {} GPU was found; check that one is present and has its driver", self.family()))
    }

    fn family(self) -> &'static str {
        match self {
            Self::Rocm => "AMD",
            Self::Cuda => "NVIDIA",
            Self::Vulkan => "Vulkan",
        }
    }

    pub(crate) fn driver(self) -> Result<&'static dyn Driver> {
        match self {
            #[cfg(feature = "rocm")]
            Self::Rocm => Ok(&devices::rocm::Rocm),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(&devices::cuda::Cuda),
            #[cfg(feature = "vulkan")]
            Self::Vulkan => Ok(&devices::vulkan::Vulkan),
            #[allow(unreachable_patterns, reason = "every feature may be on")]
            _ => Err(Error::Unavailable(format!("this build does not support it; build with `--features {self}`"))),
        }
    }
}

/// Prints `rocm`, `cuda` or `vulkan`: the API's Cargo feature, and the prefix of its devices' names.
impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rocm => "rocm",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
        })
    }
}

impl Gpu {
    /// The GPU's free memory, or `None` if its driver cannot say. Asking may start the GPU.
    pub fn memory(&self) -> Option<GpuMemory> {
        self.api.driver().ok()?.memory(self.index)
    }
}

/// Prints the GPU's device name, such as `rocm:0`.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.api, self.index)
    }
}

/// Listing, opening and querying GPUs, implemented once for each [`Api`].
pub(crate) trait Driver {
    /// Lists at least one GPU, or says why there is none.
    fn gpus(&self) -> Result<Vec<Gpu>>;

    /// Starts a listed GPU that has no known problem.
    fn open(&self, index: usize) -> Result<Device>;

    /// The free memory of the GPU at `index`, or `None` if the driver cannot say.
    fn memory(&self, index: usize) -> Option<GpuMemory>;

    /// Pins whole pages of the host's memory, and returns the address at which kernels on that GPU read them.
    ///
    /// # Safety
    ///
    /// The pages must stay mapped until they are [unpinned](Self::unpin).
    unsafe fn pin(&self, _index: usize, _pages: &[u8]) -> Result<u64> {
        Err(Error::Unavailable("this driver cannot pin memory".into()))
    }

    /// Undoes [`pin`](Self::pin).
    fn unpin(&self, _index: usize, _pages: &[u8]) {}
}

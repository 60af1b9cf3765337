//! Choosing a device by name, without the panic that Burn gives for one that is absent.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;
use burn_moe_rocm::{Api, Gpu, GpuKind};

use crate::{Error, Result};

/// A device as users name it: `auto`, `cpu`, `rocm:N`, `cuda:N` or `vulkan:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The best GPU that works, or else the CPU. A discrete GPU comes before an integrated one, and then the one with
    /// the most memory. A card is reached through ROCm or CUDA if it can be, and otherwise through Vulkan.
    #[default]
    Auto,
    /// The CPU, through Burn's Flex backend.
    Cpu,
    /// An AMD GPU, by index.
    Rocm(usize),
    /// An NVIDIA GPU, by index.
    Cuda(usize),
    /// A Vulkan device, by index: discrete GPUs first, then integrated ones, then drivers that run on the CPU.
    Vulkan(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        match (kind, index.parse()) {
            _ if name == "auto" => Ok(Self::Auto),
            _ if name == "cpu" => Ok(Self::Cpu),
            ("rocm", Ok(index)) => Ok(Self::Rocm(index)),
            ("cuda", Ok(index)) => Ok(Self::Cuda(index)),
            ("vulkan", Ok(index)) => Ok(Self::Vulkan(index)),
            _ => Err(Error::Input(format!("unknown device {name:?}; use auto, cpu, rocm:N, cuda:N or vulkan:N"))),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Rocm(index) => write!(f, "rocm:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Vulkan(index) => write!(f, "vulkan:{index}"),
        }
    }
}

impl DeviceChoice {
    /// Opens the chosen device, or says what is missing. When `Auto` passes over a GPU that it would prefer, or finds
    /// none, it says why through `tracing`.
    pub fn open(self) -> Result<Device> {
        let (api, index) = match self {
            Self::Auto => return Ok(best_available()),
            Self::Cpu => return Ok(Device::flex()),
            Self::Rocm(index) => (Api::Rocm, index),
            Self::Cuda(index) => (Api::Cuda, index),
            Self::Vulkan(index) => (Api::Vulkan, index),
        };
        api.open(index).map_err(|reason| Error::Device(format!("cannot use {self}: {reason}")))
    }
}

fn best_available() -> Device {
    let (mut gpus, mut absent) = (Vec::new(), Vec::new());
    for api in Api::ALL.into_iter().filter(|api| api.is_built()) {
        match api.gpus() {
            Ok(listed) => gpus.extend(listed),
            Err(reason) => absent.push((api, reason.to_string())),
        }
    }
    let mut passed_over = Vec::new();
    for gpu in by_preference(&gpus) {
        match gpu.api.open(gpu.index) {
            Ok(device) => {
                // Vulkan is the slower way to a card, so its owner should know what keeps the faster one from it.
                let native = absent.iter().filter(|(api, _)| gpu.native_api == Some(*api));
                passed_over.extend(native.map(|(api, reason)| format!("cannot use {api}:0: {reason}")));
                if !passed_over.is_empty() {
                    tracing::warn!("running on {gpu} ({})", passed_over.join("; "));
                }
                return device;
            }
            Err(reason) => passed_over.push(format!("cannot use {gpu}: {reason}")),
        }
    }
    passed_over.extend(absent.iter().map(|(api, reason)| format!("cannot use {api}:0: {reason}")));
    let software = gpus.iter().filter(|gpu| gpu.kind == GpuKind::Software);
    passed_over.extend(software.map(|gpu| format!("{gpu} is no GPU, but a driver that runs on the CPU")));
    if !passed_over.is_empty() {
        tracing::warn!("running on the CPU ({})", passed_over.join("; "));
    }
    Device::flex()
}

/// The GPUs that `Auto` tries, in order. A Vulkan driver that runs on the CPU is slower than Flex, so it is left out.
fn by_preference(gpus: &[Gpu]) -> Vec<&Gpu> {
    let rank = |gpu: &Gpu| {
        // Two interfaces count a card's memory a little differently. So a card's Vulkan entry takes its rank from the
        // native one that it may be the same card as: that of its maker and kind with the nearest size.
        let twins = gpus.iter().filter(|other| Some(other.api) == gpu.native_api && other.kind == gpu.kind);
        let twin = twins.min_by_key(|other| other.total_memory.abs_diff(gpu.total_memory)).unwrap_or(gpu);
        (gpu.kind != GpuKind::Discrete, Reverse(twin.total_memory), gpu.api == Api::Vulkan)
    };
    let mut ranked: Vec<&Gpu> = gpus.iter().filter(|gpu| gpu.kind != GpuKind::Software).collect();
    ranked.sort_by_key(|gpu| rank(gpu));
    ranked
}

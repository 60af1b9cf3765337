//! Choosing a device by name, without the panic that Burn gives for one that is absent.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

use crate::{Error, Result};

/// A device as users name it: `auto`, `cpu`, `rocm:N`, `cuda:N` or `vulkan:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first AMD GPU, else the first NVIDIA GPU, else the first Vulkan GPU, else the CPU.
    #[default]
    Auto,
    /// Burn's Flex backend.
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
    /// The device, or what is missing. When `Auto` passes over GPUs that this build supports, it
    /// says why through `tracing`.
    pub fn open(self) -> Result<Device> {
        self.open_among(true)
    }

    /// A Vulkan driver that runs on the CPU is slower than Flex, so it counts only with `software`.
    #[cfg_attr(not(feature = "vulkan"), expect(unused_variables))]
    fn open_among(self, software: bool) -> Result<Device> {
        let opened = match self {
            Self::Auto => return Ok(first_available()),
            Self::Cpu => return Ok(Device::flex()),
            #[cfg(feature = "rocm")]
            Self::Rocm(index) => burn_moe_rocm::open_rocm(index),
            #[cfg(not(feature = "rocm"))]
            Self::Rocm(_) => not_built("rocm"),
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => burn_moe_rocm::open_cuda(index),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => not_built("cuda"),
            #[cfg(feature = "vulkan")]
            Self::Vulkan(index) => burn_moe_rocm::open_vulkan(index, software),
            #[cfg(not(feature = "vulkan"))]
            Self::Vulkan(_) => not_built("vulkan"),
        };
        opened.map_err(|reason| Error::Device(format!("cannot use {self}: {reason}")))
    }
}

#[cfg(not(all(feature = "rocm", feature = "cuda", feature = "vulkan")))]
fn not_built(feature: &str) -> burn_moe_rocm::Result<Device> {
    Err(burn_moe_rocm::Error::Unavailable(format!("this build does not support it; build with `--features {feature}`")))
}

fn first_available() -> Device {
    let gpus = [
        (cfg!(feature = "rocm"), DeviceChoice::Rocm(0)),
        (cfg!(feature = "cuda"), DeviceChoice::Cuda(0)),
        (cfg!(feature = "vulkan"), DeviceChoice::Vulkan(0)),
    ];
    let mut reasons = Vec::new();
    for (_, gpu) in gpus.into_iter().filter(|&(built, _)| built) {
        match gpu.open_among(false) {
            Ok(device) => return device,
            Err(error) => reasons.push(error.to_string()),
        }
    }
    if !reasons.is_empty() {
        tracing::warn!("running on the CPU ({})", reasons.join("; "));
    }
    Device::flex()
}

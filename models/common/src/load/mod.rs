//! Loading in two steps. Building a model through a [`Loader`] checks every tensor and records it in a
//! [`Plan`], but gives the model only lazy parameters. [`Plan::upload`] then fills them.

mod caching;
mod integers;
mod loader;
mod matrix;
mod memory;
mod origin;
mod placement;
mod plan;
mod pool;
mod quantised_tensors;
mod quantization_config;
mod share;
mod source;
mod tensors;
mod upload;

use std::path::PathBuf;

use burn::tensor::{DType, Device};
use burn_moe_rocm::{CacheType, Ops};

use crate::importance::Recorder;
use crate::{Drafts, Error};

pub use loader::Loader;
pub(crate) use matrix::Floats;
pub use memory::{DeviceMemory, Memory};
pub use origin::Stored;
pub(crate) use origin::{Form, Origin};
pub use placement::{CpuExperts, ExpertCacheSize};
pub use plan::{Plan, PlannedTensor, Residency, Role};
pub use pool::PoolOptions;
pub(crate) use quantization_config::Quantization;
pub use share::Share;
pub use upload::Upload;

/// Where and how to load a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The device, or the first of several.
    pub device: Device,
    /// More GPUs. The layers are divided among all of them, by their memory.
    pub more_devices: Vec<Device>,
    /// Workers on other machines, as `HOST:PORT`. Each takes a run of the last layers, by its memory.
    pub workers: Vec<String>,
    /// What this process holds of a model that workers share in.
    #[doc(hidden)]
    pub share: Option<Share>,
    /// The layers whose routed experts stay on the CPU.
    pub cpu_experts: CpuExperts,
    /// The cache of experts on each GPU, unless `cpu_experts` names a number of layers.
    pub expert_cache: ExpertCacheSize,
    /// The dtype of activations. `None` takes the device's fastest: F32 on the CPU, BF16 on a GPU that has it,
    /// with [`Ops::relaxed`].
    pub dtype: Option<DType>,
    /// The choice between native and composable code.
    pub ops: Ops,
    /// Whether weights stay in their stored form.
    pub residency: Residency,
    /// The most bytes that weights, state and scratch may take on each device. `None` is all of the host's
    /// memory, or what a GPU's driver says is free, less a little for other programs.
    pub memory_limit: Option<u64>,
    /// The sequences whose state must fit beside the weights; 1 by default. A session may ask for any other number.
    pub sequences: usize,
    /// Their length, if the model allows it; 4096 by default.
    pub context: usize,
    /// The pool of a scheduler or an engine, which must then fit in place of those sequences.
    pub pool: Option<PoolOptions>,
    /// How keys and values are held. `None` is the dtype of activations.
    pub cache_type: Option<CacheType>,
    /// How many tokens generation drafts at a time.
    pub drafts: Drafts,
    /// A PEFT folder with a LoRA adapter. It runs beside the weights, which stay as they are, and freezes them.
    pub lora: Option<PathBuf>,
    /// Where the layers report their inputs, while an importance matrix is made.
    #[doc(hidden)]
    pub recorder: Option<Recorder>,
}

impl LoadOptions {
    /// The defaults for `device`.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            more_devices: Vec::new(),
            workers: Vec::new(),
            share: None,
            cpu_experts: CpuExperts::AsNeeded,
            expert_cache: ExpertCacheSize::AsNeeded,
            dtype: None,
            ops: Ops::default(),
            residency: Residency::Keep,
            memory_limit: None,
            sequences: 1,
            context: 4096,
            pool: None,
            cache_type: None,
            drafts: Drafts::Auto,
            lora: None,
            recorder: None,
        }
    }

    /// Sets [`more_devices`](Self::more_devices).
    #[must_use]
    pub fn with_more_devices(self, devices: &[Device]) -> Self {
        Self { more_devices: devices.to_vec(), ..self }
    }

    /// Sets [`workers`](Self::workers).
    #[must_use]
    pub fn with_workers(self, addresses: &[&str]) -> Self {
        Self { workers: addresses.iter().map(|&address| address.into()).collect(), ..self }
    }

    /// Sets [`cpu_experts`](Self::cpu_experts).
    #[must_use]
    pub fn with_cpu_experts(self, cpu_experts: CpuExperts) -> Self {
        Self { cpu_experts, ..self }
    }

    /// Sets [`expert_cache`](Self::expert_cache).
    #[must_use]
    pub fn with_expert_cache(self, expert_cache: ExpertCacheSize) -> Self {
        Self { expert_cache, ..self }
    }

    /// The options to load with again, if `error` is an [`Error::Pinning`] and a cache was not insisted on. It logs why.
    pub fn without_cache(&self, error: &Error) -> Option<Self> {
        let (Error::Pinning(cause), ExpertCacheSize::AsNeeded) = (error, self.expert_cache) else { return None };
        tracing::warn!("{cause}; loading again without a cache of experts on the GPU");
        Some(self.clone().with_expert_cache(ExpertCacheSize::Off))
    }

    /// Sets [`dtype`](Self::dtype).
    #[must_use]
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets [`ops`](Self::ops).
    #[must_use]
    pub fn with_ops(self, ops: Ops) -> Self {
        Self { ops, ..self }
    }

    /// Sets [`residency`](Self::residency).
    #[must_use]
    pub fn with_residency(self, residency: Residency) -> Self {
        Self { residency, ..self }
    }

    /// Sets [`memory_limit`](Self::memory_limit).
    #[must_use]
    pub fn with_memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Sets [`sequences`](Self::sequences) and [`context`](Self::context).
    #[must_use]
    pub fn with_room_for(self, sequences: usize, context: usize) -> Self {
        Self { sequences, context, ..self }
    }

    /// Sets [`pool`](Self::pool).
    #[must_use]
    pub fn with_pool(self, pool: &PoolOptions) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// Sets [`drafts`](Self::drafts).
    #[must_use]
    pub fn with_drafts(self, drafts: Drafts) -> Self {
        Self { drafts, ..self }
    }

    /// Sets [`lora`](Self::lora).
    #[must_use]
    pub fn with_lora(self, folder: impl Into<PathBuf>) -> Self {
        Self { lora: Some(folder.into()), ..self }
    }

    /// Sets [`cache_type`](Self::cache_type).
    #[must_use]
    pub fn with_cache_type(self, cache_type: CacheType) -> Self {
        Self { cache_type: Some(cache_type), ..self }
    }
}

use std::collections::HashSet;

use burn::module::ParamId;
use burn::tensor::{DType, Device};
use burn_moe_rocm::{CacheType, DeviceInfo, Encoding, ExpertCache, GpuMemory, Implementation, Op, gpu_memory};

use super::placement::{Placement, Site};
use super::{LoadOptions, Memory, Origin};
use crate::Drafts;
use crate::edit::Labels;

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The embedding table, and the output layer if that is tied to it.
    Embedding,
    /// A dense matrix.
    Dense,
    /// A stack of expert matrices.
    Experts,
    /// A norm's weight or another small tensor, always held as F32.
    Small,
}

/// The form that a weight takes on its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// In its stored encoding.
    Keep,
    /// Converted at load to the dtype it is used in.
    Expand,
}

/// The decisions about one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// The names and shapes of the checkpoint's tensors that it is made from: one, unless experts are stored apart.
    pub stored: Vec<(String, Vec<usize>)>,
    /// The name of the encoding in the checkpoint, which may be one that no weight can have, such as `FP8_E4M3`.
    pub stored_as: String,
    /// What the model uses the tensor for.
    pub role: Role,
    /// The tensor's shape: `[out, in]` for a matrix, `[experts, out, in]` for a stack, and flat for a small tensor.
    pub shape: Vec<usize>,
    /// The encoding that the device holds the tensor in.
    pub encoding: Encoding,
    /// Whether the tensor keeps its stored encoding or is converted at load.
    pub residency: Residency,
    /// The device that the tensor goes to.
    pub device: Device,
    /// The code that will read the tensor.
    pub implementation: Implementation,
    /// The tensor's size on the device.
    pub bytes: u64,
    /// Whether the CPU reads the tensor from the mapped file, so that it takes no memory of its own.
    pub mapped: bool,
    /// Whether the tensor stays in pinned host memory, from which a GPU fetches experts into its cache.
    pub cached: bool,
    pub(crate) origin: Origin,
    pub(super) site: Site,
    /// Whether the tensor is whole, aligned and kept in its stored encoding, so that it could be mapped.
    pub(super) in_place: bool,
}

impl PlannedTensor {
    pub(crate) fn layer(&self) -> Option<usize> {
        self.site.layer
    }

    /// Notes that only these experts are left of a stack, or these rows of a router.
    pub(crate) fn keep(&mut self, kept: &[usize]) {
        self.origin.keep(kept);
        self.bytes = self.bytes / self.shape[0] as u64 * kept.len() as u64;
        (self.shape[0], self.mapped, self.in_place) = (kept.len(), false, false);
    }

    /// Whether the tensor stays mapped under `placement`. Quantised blocks are faster to read once repacked, so they
    /// stay mapped only where memory is short.
    pub(super) fn is_mapped_in(&self, placement: &Placement) -> bool {
        let plain_on_cpu = self.encoding.dtype().is_some() && DeviceInfo::of(&placement.device(self.site)).is_host;
        self.in_place && !placement.is_cached(self.site) && (plain_on_cpu || placement.is_hosted(self.site))
    }
}

/// Every decision about a model, made before any of it is uploaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The dtype of activations.
    pub dtype: DType,
    /// The type of the KV cache. `None` is the dtype of activations.
    pub cache_type: Option<CacheType>,
    /// How many tokens generation drafts at a time.
    pub drafts: Drafts,
    /// The tensors, in the order that they are used.
    pub tensors: Vec<PlannedTensor>,
    /// Each op that a forward pass runs, once.
    pub ops: Vec<Op>,
    /// What the user should know, such as weights that no kernel reads as they are stored.
    pub notes: Vec<String>,
    /// The memory that the model needs for the sequences or the pool that the options name.
    pub memory: Memory,
    pub(crate) labels: Labels,
    pub(super) placement: Placement,
    /// The cache of each of the placement's devices that has one.
    pub(super) caches: Vec<Option<ExpertCache>>,
    /// The parameters that stay empty: those of mapped weights, and those that other processes hold.
    pub(super) unfilled: HashSet<ParamId>,
    pub(super) memory_limit: Option<u64>,
    /// What each of the placement's GPUs had free before the model was put there.
    pub(super) free: Vec<Option<GpuMemory>>,
    pub(super) residency: Residency,
    /// The most activations for each token that a layer has declared.
    pub(super) widest_step: usize,
}

impl Plan {
    pub(super) fn new(dtype: DType, options: &LoadOptions, placement: Placement) -> Self {
        Self {
            dtype,
            cache_type: options.cache_type,
            drafts: options.drafts,
            tensors: Vec::new(),
            ops: Vec::new(),
            notes: Vec::new(),
            memory: Memory::default(),
            labels: Labels::default(),
            caches: Vec::new(),
            unfilled: HashSet::new(),
            memory_limit: options.memory_limit,
            free: placement.devices.iter().map(gpu_memory).collect(),
            placement,
            residency: options.residency,
            widest_step: 0,
        }
    }

    /// Records a step that holds this many activations for each token.
    pub(crate) fn note_activations(&mut self, count: usize) {
        self.widest_step = self.widest_step.max(count);
    }

    /// Whether this process holds one of its tensors.
    pub(crate) fn holds(&self, tensor: usize) -> bool {
        self.placement.holds(self.tensors[tensor].site)
    }

    /// Whether the GPUs can take all the memory that the host has free, so that none is gained on the CPU.
    pub(super) fn has_unified_memory(&self) -> bool {
        self.free.iter().all(|free| free.is_some_and(|free| free.is_hosts))
    }

    /// Whether a draft head that nobody insisted on takes memory that the model itself lacks.
    pub(crate) fn has_no_room_for_head(&self) -> bool {
        self.drafts == Drafts::Auto && (self.placement.hosts_experts() || self.memory.check().is_err())
    }

    /// The layers that have routed experts, in order.
    pub(super) fn sparse_layers(&self) -> Vec<usize> {
        let mut layers: Vec<_> =
            self.tensors.iter().filter(|it| it.site.routed.is_some()).filter_map(|it| it.site.layer).collect();
        layers.dedup();
        layers
    }

    /// The number of layers whose routed experts run on the CPU.
    pub fn cpu_expert_layers(&self) -> usize {
        let on_cpu = |&layer: &usize| self.placement.is_offloaded(Site { layer: Some(layer), routed: Some(0) });
        self.sparse_layers().into_iter().filter(on_cpu).count()
    }

    /// The caches of experts on the model's GPUs. There are none if its experts fit, or run on the CPU.
    pub fn expert_caches(&self) -> impl Iterator<Item = &ExpertCache> {
        self.caches.iter().flatten()
    }

    /// The size of all weights on their devices.
    pub fn weight_bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.bytes).fold(0, u64::saturating_add)
    }
}

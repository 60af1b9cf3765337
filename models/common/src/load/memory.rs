//! Whether a model fits its devices.

use burn::tensor::{DType, Device};
use burn_moe_rocm::{DeviceInfo, SlotPlan, device_name, gpu_memory};
use bytesize::ByteSize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::placement::Placement;
use super::{Plan, PlannedTensor, Residency, Role};
use crate::{Error, LanguageModel, Pass, Result, StateLayout, StateSize, stage};

/// What a model needs for some sequences.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Memory {
    /// The sequences.
    pub sequences: usize,
    /// The most tokens in each.
    pub context: usize,
    /// The caches that hold them.
    pub size: StateSize,
    /// The model's devices in order, and then the CPU if it holds experts for them.
    pub devices: Vec<DeviceMemory>,
}

/// What a model needs on one device, in bytes, and what it may take there.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The device.
    pub device: Device,
    /// The weights, as they are held.
    pub weights: u64,
    /// The slots of its cache of experts.
    pub expert_cache: u64,
    /// The number of those slots.
    pub expert_slots: usize,
    /// The caches and the rotary table.
    pub state: u64,
    /// An estimate of the activations of the largest pass and of the graphs, of any experts that are copied in for it, and of what a
    /// GPU's driver takes.
    pub scratch: u64,
    /// The caller's limit, or else the memory that the device has for the model, if that is known.
    pub limit: Option<u64>,
    /// Weights that do not count against the limit, since the system can page them in from their file.
    exempt: u64,
    /// The state and scratch that even one sequence of one token takes.
    least: u64,
    /// What would make its weights smaller.
    advice: &'static str,
    /// Why a weight or a cache cannot be allocated there at all, if one cannot.
    oversized: Option<String>,
}

/// Buffers of the widest step's size that a pass may hold at once, counting those that wait in a pool.
const LIVE_STEPS: u64 = 3;
/// The desktop and other programs are left a sixteenth of a GPU's free memory to grow into, up to this.
const RESERVED: u64 = 512 << 20;
/// What a GPU's driver takes for this process, with its kernels and graphs. A small model is charged a sixteenth of
/// its weights instead.
const DRIVER: u64 = 768 << 20;

impl Plan {
    /// What `model`, which this is the plan of, needs for `sequences` sequences of up to `context` tokens.
    pub fn memory_for(&self, model: &dyn LanguageModel, sequences: usize, context: usize) -> Memory {
        self.memory_for_size(model, StateSize::unpaged(sequences, context, self.cache_type))
    }

    /// The same, for caches of any size.
    pub fn memory_for_size(&self, model: &dyn LanguageModel, size: StateSize) -> Memory {
        Needs::new(self, model, size).memory(&self.placement_of(model))
    }

    /// The planned placement, unless `model` has been moved since.
    pub(super) fn placement_of(&self, model: &dyn LanguageModel) -> Placement {
        let first = model.vocabulary().device();
        let mut layers = model.state_layout().devices;
        layers.truncate(model.config().num_hidden_layers);
        let planned = (0..layers.len()).map(|layer| &self.placement.devices[self.placement.stage(Some(layer))]);
        if first == self.placement.devices[0] && planned.eq(&layers) {
            self.placement.clone()
        } else {
            Placement::on(first)
        }
    }
}

/// A model's sizes, wherever its parts go.
#[derive(Clone)]
pub(super) struct Needs<'a> {
    plan: &'a Plan,
    layout: StateLayout,
    /// The model's own layers. Any other in the layout is its draft head's, on the first device.
    layers: usize,
    dtype: DType,
    pub size: StateSize,
    /// Activations of a token at the widest step, and its logits.
    widest: usize,
    vocabulary: usize,
}

fn sum(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

fn is_host(device: &Device) -> bool {
    DeviceInfo::of(device).is_host
}

impl<'a> Needs<'a> {
    pub fn new(plan: &'a Plan, model: &dyn LanguageModel, size: StateSize) -> Self {
        let vocabulary = model.config().vocab_size;
        let dense = plan.tensors.iter().filter(|tensor| tensor.role == Role::Dense && tensor.shape[0] != vocabulary);
        let widest = dense.map(|tensor| tensor.shape.iter().sum()).fold(plan.widest_step, usize::max);
        Self {
            plan,
            layout: model.state_layout(),
            layers: model.config().num_hidden_layers,
            dtype: model.vocabulary().dtype(),
            size,
            widest,
            vocabulary,
        }
    }

    /// The tokens of the largest pass.
    fn tokens(&self) -> usize {
        self.size.tokens().min(Pass::MAX_TOKENS.max(self.size.sequences))
    }

    /// The rows of all graphs that decoding and drafting may capture on `device`. Each keeps its own activations and logits.
    fn graph_rows(&self, device: &Device) -> usize {
        let most = if is_host(device) { 0 } else { self.size.sequences };
        let sizes = std::iter::successors(Some(0), |&size| (size < most).then(|| stage::padded_batch(size + 1, most)));
        sizes.map(|size| size.saturating_add(self.plan.drafts.verified_tokens(size))).fold(0, usize::saturating_add)
    }

    /// The bytes of the largest tensor of the state.
    pub fn largest_cache(&self) -> u64 {
        self.layers().flat_map(|layer| self.cache_sizes(layer)).max().unwrap_or(0)
    }

    /// None, for a layer that another process holds.
    fn cache_sizes(&self, layer: usize) -> impl Iterator<Item = u64> {
        let is_held = self.plan.share().is_none_or(|share| share.layers.contains(&layer));
        self.layout.cache_sizes(layer, &self.size, self.dtype).filter(move |_| is_held)
    }

    fn weights(&self, which: impl Fn(&PlannedTensor) -> bool) -> u64 {
        sum(self.plan.tensors.iter().filter(|tensor| which(tensor)).map(|tensor| tensor.bytes))
    }

    fn layers(&self) -> std::ops::Range<usize> {
        0..self.layers
    }

    fn state(&self, layer: usize) -> u64 {
        sum(self.cache_sizes(layer))
    }

    /// The caches of a stage's layers, and its rotary table.
    fn state_of_stage(&self, placement: &Placement, stage: usize) -> u64 {
        let layers = self.layers().filter(|&layer| placement.stage(Some(layer)) == stage);
        sum(layers.map(|layer| self.state(layer)).chain([self.state_outside_layers(stage)]))
    }

    /// A stage's rotary table, and on the first the cache of any draft head.
    fn state_outside_layers(&self, stage: usize) -> u64 {
        let head = (self.layers..self.layout.devices.len()).filter(|_| stage == 0).map(|layer| self.state(layer));
        sum(head.chain([self.layout.rotary_bytes(self.size.context)]))
    }

    /// What each layer takes on its device.
    pub fn layer_sizes(&self, placement: &Placement) -> Vec<u64> {
        self.by_layer(self.layers().map(|layer| self.state(layer)).collect(), |it| !placement.is_hosted(it.site))
    }

    fn by_layer(&self, mut sizes: Vec<u64>, which: impl Fn(&PlannedTensor) -> bool) -> Vec<u64> {
        for tensor in self.plan.tensors.iter().filter(|tensor| which(tensor)) {
            if let Some(size) = tensor.site.layer.and_then(|layer| sizes.get_mut(layer)) {
                *size = size.saturating_add(tensor.bytes);
            }
        }
        sizes
    }

    /// What a device needs whichever layers it has, and its limit.
    pub fn room(&self, placement: &Placement, stage: usize) -> (u64, u64) {
        let fixed = self.fixed(placement, stage, self.has_vocabulary(stage));
        (fixed, self.limit(&placement.devices[stage]).unwrap_or(u64::MAX).max(1))
    }

    pub fn fixed(&self, placement: &Placement, stage: usize, has_vocabulary: bool) -> u64 {
        let outside = self.weights(|tensor| has_vocabulary && tensor.site.layer.is_none());
        sum([outside, self.state_outside_layers(stage), self.scratch(placement, stage, has_vocabulary)].into_iter())
    }

    fn has_vocabulary(&self, stage: usize) -> bool {
        stage == 0 && self.plan.share().is_none_or(|share| share.has_vocabulary)
    }

    fn scratch(&self, placement: &Placement, stage: usize, has_vocabulary: bool) -> u64 {
        let device = &placement.devices[stage];
        let streams = self.streams_to(device);
        let streamed = self.by_layer(vec![0; self.layers().len()], |it| streams && placement.is_offloaded(it.site));
        let bytes =
            |rows: usize, width: usize, dtype: DType| (rows as u64).saturating_mul((width * dtype.size()) as u64);
        let graph_rows = self.graph_rows(device);
        let activations = bytes(self.tokens().saturating_add(graph_rows), self.widest, self.dtype);
        let outputs = self.tokens().min(self.size.sequences.max(Pass::MAX_OUTPUTS));
        let vocabulary = if has_vocabulary { self.vocabulary } else { 0 };
        let logits = bytes(outputs.saturating_add(graph_rows), vocabulary, self.dtype);
        let sampler = bytes(self.size.sequences, vocabulary, DType::F32);
        sum([
            activations.saturating_mul(LIVE_STEPS),
            logits,
            sampler,
            self.driver(device),
            streamed.into_iter().max().unwrap_or(0),
        ]
        .into_iter())
    }

    /// Whether experts that stay on the CPU are copied to `device` for the largest pass.
    fn streams_to(&self, device: &Device) -> bool {
        !is_host(device) && self.tokens() >= Pass::STREAMING_TOKENS
    }

    /// Names the first weight or cache of a stage that is larger than its device's driver allows a buffer to be.
    fn oversized(&self, placement: &Placement, stage: usize) -> Option<String> {
        let device = &placement.devices[stage];
        let most = DeviceInfo::of(device).largest_buffer?;
        let refusal = |what: String, bytes: u64, advice: &str| {
            let (device, bytes, most) = (device_name(device), ByteSize(bytes), ByteSize(most));
            format!(
                "{what} takes {bytes}, but the driver of {device} allows at most {most} in one buffer; try {advice}"
            )
        };
        let goes_there = |tensor: &&PlannedTensor| {
            placement.stage(tensor.site.layer) == stage
                && (!placement.is_hosted(tensor.site) || self.streams_to(device))
        };
        if let Some(tensor) = self.plan.tensors.iter().filter(goes_there).find(|tensor| tensor.bytes > most) {
            let advice = "a smaller quantisation, or ROCm or CUDA";
            return Some(refusal(format!("the weight {}", tensor.stored[0].0), tensor.bytes, advice));
        }
        self.layers().filter(|&layer| placement.stage(Some(layer)) == stage).find_map(|layer| {
            let bytes = self.cache_sizes(layer).find(|&it| it > most)?;
            Some(refusal(format!("the cache of layer {layer}"), bytes, "a shorter context or fewer sequences"))
        })
    }

    fn driver(&self, device: &Device) -> u64 {
        if is_host(device) { 0 } else { DRIVER.min(self.weights(|_| true) / 16) }
    }

    fn limit(&self, device: &Device) -> Option<u64> {
        if self.plan.memory_limit.is_some() {
            return self.plan.memory_limit;
        } else if is_host(device) {
            return host_memory();
        }
        let free = match self.plan.placement.devices.iter().position(|planned| planned == device) {
            Some(stage) => self.plan.free[stage]?.free,
            // The model has been moved there, so its weights are no longer part of what is free.
            None => gpu_memory(device)?.free.saturating_add(self.plan.weight_bytes()),
        };
        Some(free - RESERVED.min(free / 16))
    }

    pub fn memory(&self, placement: &Placement) -> Memory {
        let host = Device::flex();
        let mapped = self.weights(|tensor| tensor.is_mapped_in(placement));
        let on = |device: &Device| self.weights(|tensor| placement.device(tensor.site) == *device);
        let movable = self.weights(|tensor| tensor.site.routed.is_some() && !is_host(&placement.device(tensor.site)))
            > 0
            && !self.plan.has_unified_memory();
        let advice = match self.plan.residency {
            Residency::Expand => "keeping the weights as stored, or a smaller quantisation",
            Residency::Keep if !placement.slots.is_empty() => "a smaller cache of experts",
            Residency::Keep if movable => "more layers' experts on the CPU, or a smaller quantisation",
            Residency::Keep => "a smaller quantisation, or a device with more memory",
        };
        let one_token = Self { size: StateSize::unpaged(1, 1, self.size.cache_type), ..self.clone() };
        let slots = |stage: usize| placement.slots.get(stage).and_then(Option::as_ref);
        let of_stage = |(stage, device): (usize, &Device)| DeviceMemory {
            device: device.clone(),
            weights: on(device),
            expert_cache: slots(stage).map_or(0, SlotPlan::bytes),
            expert_slots: slots(stage).map_or(0, SlotPlan::slots),
            state: self.state_of_stage(placement, stage),
            scratch: self.scratch(placement, stage, self.has_vocabulary(stage)),
            limit: self.limit(device),
            exempt: if is_host(device) && self.plan.memory_limit.is_none() { mapped } else { 0 },
            least: one_token.state_of_stage(placement, stage).saturating_add(one_token.scratch(
                placement,
                stage,
                self.has_vocabulary(stage),
            )),
            advice,
            oversized: self.oversized(placement, stage),
        };
        let mut devices: Vec<_> = placement.devices.iter().enumerate().map(of_stage).collect();
        if let (weights @ 1.., false) = (on(&host), is_host(&placement.devices[0])) {
            let limit = host_memory();
            devices.push(DeviceMemory {
                device: host,
                weights,
                expert_cache: 0,
                expert_slots: 0,
                state: 0,
                scratch: 0,
                limit,
                exempt: mapped,
                least: 0,
                advice,
                oversized: None,
            });
        }
        Memory { sequences: self.size.sequences, context: self.size.context, size: self.size, devices }
    }
}

/// The host's memory with its swap, or less if the process may not map that much.
fn host_memory() -> Option<u64> {
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then(|| mapping_limits().fold(memory + system.total_swap(), u64::min))
}

/// What `ulimit -v` and `ulimit -d` allow. They count a cache's pages before those are written.
pub(super) fn mapping_limits() -> impl Iterator<Item = u64> {
    #[cfg(unix)]
    return [rlimit::Resource::AS, rlimit::Resource::DATA].into_iter().filter_map(|resource| resource.get_soft().ok());
    #[cfg(not(unix))]
    std::iter::empty()
}

impl DeviceMemory {
    /// Weights, any cache of experts, state and scratch together.
    pub fn total(&self) -> u64 {
        sum([self.weights, self.expert_cache, self.state, self.scratch].into_iter())
    }
}

/// The sequences and their tokens, as in `2 × 4096 tokens`.
impl std::fmt::Display for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.size.page_size == self.context && self.size.pages == self.sequences {
            return write!(f, "{} × {} tokens", self.sequences, self.context);
        }
        write!(f, "{} sequences that share {} tokens", self.sequences, self.size.tokens())
    }
}

impl Memory {
    /// Weights, state and scratch together, on all devices.
    pub fn total(&self) -> u64 {
        sum(self.devices.iter().map(DeviceMemory::total))
    }

    /// Fails with [`Error::Memory`] if it does not fit.
    pub fn check(&self) -> Result<()> {
        for on in &self.devices {
            if let Some(problem) = &on.oversized {
                return Err(Error::Memory(problem.clone()));
            }
            let Some(limit) = on.limit.filter(|&limit| on.total() - on.exempt > limit) else { continue };
            let advice = if sum([on.weights - on.exempt, on.expert_cache, on.least].into_iter()) <= limit {
                "a shorter context or fewer sequences"
            } else {
                on.advice
            };
            let [total, weights, state, scratch, limit] =
                [on.total(), on.weights.saturating_add(on.expert_cache), on.state, on.scratch, limit].map(ByteSize);
            return Err(Error::Memory(format!(
                "the model does not fit on {}: it needs {total} ({weights} of weights, {state} of state for {self}, \
                 {scratch} of scratch), and the limit is {limit}; try {advice}",
                device_name(&on.device),
            )));
        }
        Ok(())
    }
}

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_moe_checkpoint::Checkpoint;
use burn_moe_rocm::{
    DeviceInfo, Encoding, ExpertCache, Experts, Implementation, Layout, Op, Ops, SlotPlan, Weight, device_name,
};
use bytesize::ByteSize;
use serde_json::Value;

use super::placement::{Placement, Site};
use super::source::{RowMap, Source};
use super::tensors::Tensors;
use super::upload::{floats, words};
use super::{CpuExperts, ExpertCacheSize, Form, LoadOptions, Origin, Plan, PlannedTensor, Residency, Role, Stored};
use crate::convert::{Change, Named, Values};
use crate::edit::{self, Labels};
use crate::gguf::{Alias, Metadata, Rows, candidates};
use crate::importance::{BlockTaps, Tap};
use crate::{Architecture, Drafts, Error, LanguageModel, Result};

/// Hands a model its tensors by their Hugging Face names, checking each and deciding how it is held.
#[derive(Debug)]
pub struct Loader<'a> {
    tensors: Option<Tensors<'a>>,
    adapter: Option<Arc<Checkpoint>>,
    aliases: Vec<Alias>,
    /// The name and shape of each tensor that the model has asked for.
    asked: Vec<(String, Vec<usize>)>,
    options: LoadOptions,
    plan: Plan,
    /// Where in the model the tensors that are now being asked for belong, which decides their device.
    site: Site,
    /// Whether a draft head is to be loaded, and whether the model has asked that.
    wants_head: bool,
    offered_head: bool,
    /// For each sparse block so far, the stage whose cache serves it, if one does.
    blocks: Vec<Option<usize>>,
    /// The size of the weights that cannot stay as they are stored, by the name of that encoding.
    expanded: BTreeMap<String, u64>,
}

impl<'a> Loader<'a> {
    /// A loader of `checkpoint`.
    pub fn new(checkpoint: &'a Checkpoint, options: &LoadOptions) -> Result<Self> {
        Ok(Self { tensors: Some(Tensors::new(checkpoint)?), ..Self::empty(options)? })
    }

    /// A loader with no checkpoint, whose every tensor is zeros.
    pub fn empty(options: &LoadOptions) -> Result<Self> {
        options.drafts.check()?;
        let adapter = options.lora.as_ref().map(Checkpoint::open_adapter).transpose()?.map(Arc::new);
        let mut options = options.clone();
        if adapter.as_deref().is_some_and(edit::has_experts) {
            if let ExpertCacheSize::Bytes(_) = options.expert_cache {
                return Err(Error::Request("experts that an adapter changes cannot go through a cache".into()));
            }
            options.expert_cache = ExpertCacheSize::Off;
        }
        let options = &options;
        let placement = Placement::unsplit(options)?;
        let lacking = |dtype: DType| placement.devices.iter().find(|it| !dtype.is_float() || !it.supports_dtype(dtype));
        // The CPU computes in F32 whatever the dtype, so a narrower one only adds rounding.
        let narrow = !DeviceInfo::of(&options.device).is_host && lacking(DType::BF16).is_none();
        let dtype = options.dtype.unwrap_or(if narrow { DType::BF16 } else { DType::F32 });
        if let Some(device) = lacking(dtype) {
            return Err(Error::Request(format!("{} cannot run a model in {}", device_name(device), dtype.name())));
        }
        if let Some(cache_type) = options.cache_type
            && let Some(device) = lacking(cache_type.dtype())
        {
            return Err(Error::Request(format!("{} cannot hold a cache in {cache_type}", device_name(device))));
        }
        let ops = if options.dtype.is_none() { options.ops.relaxed() } else { options.ops };
        let plan = Plan::new(dtype, options, placement);
        Ok(Self {
            tensors: None,
            adapter,
            aliases: Vec::new(),
            asked: Vec::new(),
            options: LoadOptions { ops, ..options.clone() },
            plan,
            site: Site::default(),
            wants_head: options.drafts != Drafts::Fixed(0) && options.recorder.is_none(),
            offered_head: false,
            blocks: Vec::new(),
            expanded: BTreeMap::new(),
        })
    }

    /// The ops that layers are to run on.
    pub fn ops(&self) -> Ops {
        self.options.ops
    }

    /// The device that tensors go to, if they are asked for now.
    pub fn device(&self) -> Device {
        self.plan.placement.device(self.site)
    }

    /// Loads a model's layers by their indices, each on the device that the plan gives it.
    pub fn layers<T>(&mut self, count: usize, layer: impl Fn(&mut Self, usize) -> Result<T>) -> Result<Vec<T>> {
        (0..count).map(|index| self.at(Site { layer: Some(index), routed: None }, |it| layer(it, index))).collect()
    }

    /// Loads the model's draft head, unless the options leave it out or the checkpoint lacks its tensor `name`.
    pub fn draft_head<T>(&mut self, name: &str, load: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.offered_head = self.wants_head && self.has(name);
        let first = self.plan.tensors.len();
        let head = self.offered_head.then(|| load(self)).transpose();
        self.plan.tensors[first..].iter_mut().for_each(|tensor| tensor.origin.param = None);
        head
    }

    /// Whether the model that was built has a draft head.
    pub fn has_draft_head(&self) -> bool {
        self.offered_head
    }

    /// Builds a model, with any adapter. It runs as well without its draft head, so if that cannot be built, it is left
    /// out with a note.
    pub(crate) fn build<A: Architecture>(&mut self, config: &Value) -> Result<A> {
        let mut model = match A::build(config, self) {
            Err(error) if self.offered_head => {
                *self = self.without_head()?;
                self.note(format!("the draft head is left out: {error}"));
                A::build(config, self)
            }
            built => built,
        }?;
        self.plan.labels = Labels::of(&mut model, &self.plan);
        match &self.adapter {
            Some(adapter) => edit::load_lora(model, &mut self.plan, adapter),
            None => Ok(model),
        }
    }

    /// A new loader, which leaves any draft head out.
    pub(crate) fn without_head(&self) -> Result<Self> {
        Ok(Self { wants_head: false, ..self.anew()? })
    }

    fn anew(&self) -> Result<Self> {
        let tensors = self.tensors.as_ref().map(|tensors| Tensors::new(tensors.checkpoint)).transpose()?;
        Ok(Self { tensors, wants_head: self.wants_head, ..Self::empty(&self.options)? })
    }

    /// Loads a layer's routed experts.
    pub(crate) fn routed(&mut self, load: impl FnOnce(&mut Self) -> Result<Experts>) -> Result<Experts> {
        let site = Site { routed: Some(self.blocks.len()), ..self.site };
        let experts = self.at(site, load)?;
        let stage = self.plan.placement.is_cached(site).then(|| self.plan.placement.stage(site.layer));
        let earlier = self.blocks.iter().filter(|&&other| other == stage).count();
        self.blocks.push(stage);
        Ok(match stage.and_then(|stage| self.plan.caches[stage].as_ref()) {
            Some(cache) => experts.cached(cache, earlier),
            None => experts,
        })
    }

    fn at<T>(&mut self, site: Site, load: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::replace(&mut self.site, site);
        let loaded = load(self);
        self.site = outer;
        loaded
    }

    /// Where to report the inputs of the weight `name`, for an importance matrix. The shared layers have their own.
    pub fn tap(&self, name: &str) -> Tap {
        Tap::new(self.options.recorder.as_ref(), name)
    }

    /// The taps of the routed experts of the layer that is being loaded.
    pub(crate) fn expert_taps(&self) -> BlockTaps {
        let tap = |which| match self.site.layer {
            Some(layer) => self.tap(&format!("model.layers.{layer}.mlp.experts.{which}")),
            None => Tap::default(),
        };
        BlockTaps { inputs: ["gate_proj", "up_proj", "gate_up_proj"].map(tap).into(), down: tap("down_proj") }
    }

    /// The settings of a GGUF file, if it is loading one.
    pub fn gguf(&self) -> Option<Metadata<'a>> {
        self.tensors.as_ref().map(|tensors| tensors.checkpoint).filter(|it| it.is_gguf()).map(Metadata::new)
    }

    /// The settings as a `config.json`: `config` itself, or what `adapt` makes of a GGUF file's.
    pub fn hub_config(
        &mut self,
        config: &Value,
        adapt: impl FnOnce(Metadata, &mut Self) -> Result<Value>,
    ) -> Result<Value> {
        self.gguf().map_or_else(|| Ok(config.clone()), |file| adapt(file, self))
    }

    /// Says where a GGUF file keeps tensors that the shared layers do not name, or keeps them otherwise.
    /// Of several aliases for a tensor, the first that the file has is used.
    pub fn alias(&mut self, aliases: &[Alias]) {
        self.aliases.extend(aliases);
    }

    /// Adds to what the user is told at load.
    pub fn note(&mut self, note: String) {
        self.plan.notes.push(note);
    }

    /// Whether the checkpoint has a tensor of this name, quantised or not.
    pub fn has(&self, name: &str) -> bool {
        self.is_quantised(name) || self.tensors.as_ref().is_some_and(|tensors| tensors.has(&self.resolve(name).0))
    }

    /// Whether the tensor `name` is stored quantised in safetensors.
    pub(crate) fn is_quantised(&self, name: &str) -> bool {
        self.tensors.as_ref().is_some_and(|tensors| tensors.quantised_module(name).is_some())
    }

    /// Marks the tensors whose names in the file start with `prefix`, if there are any, as left out on purpose.
    pub fn skip(&mut self, prefix: &str) {
        self.tensors.iter_mut().for_each(|tensors| tensors.skip(prefix));
    }

    /// Marks as left out on purpose the tensors within any module of one of these names, however deep it lies.
    pub fn skip_modules(&mut self, modules: &[&str]) {
        self.tensors.iter_mut().for_each(|tensors| tensors.skip_modules(modules));
    }

    /// Whether the checkpoint has `name` with other contents than `original`. A mere copy is left out.
    pub(crate) fn has_own(&mut self, name: &str, original: &str) -> bool {
        let is_quantised = self.is_quantised(name);
        let Some(tensors) = &mut self.tensors else { return false };
        let [copy, tied] =
            [name, original].map(|name| tensors.optional(name).map(|it| (&it.element, &it.shape, &it.bytes)));
        is_quantised || (copy.is_some() && copy != tied)
    }

    /// Records an op that has no weight of its own, and fails if the policy forbids how it would run.
    pub fn require(&mut self, op: Op) -> Result<()> {
        self.implementation(op, None).map(drop)
    }

    /// Records a step that holds this many activations for each token.
    pub fn activations(&mut self, count: usize) {
        self.plan.note_activations(count);
    }

    /// Loads a matrix of shape `[out, in]`.
    pub fn matrix(&mut self, name: &str, shape @ [out, depth]: [usize; 2], role: Role) -> Result<Weight> {
        let source = self.source(name, &shape, [1, out, depth])?;
        self.weight(source, role)
    }

    /// Loads a stack of shape `[experts, out, in]`, stored as one tensor.
    pub fn stack(&mut self, name: &str, shape: [usize; 3]) -> Result<Weight> {
        let source = self.source(name, &shape, shape)?;
        self.weight(source, Role::Experts)
    }

    /// Loads a stack of shape `[experts, out, in]`, stored as `N` tensors for each expert, each an equal share of its
    /// rows.
    pub(crate) fn stack_of<const N: usize>(
        &mut self,
        names: impl Fn(usize) -> [String; N],
        shape: [usize; 3],
    ) -> Result<Weight> {
        let mut pieces = (0..shape[0]).flat_map(names).map(|name| self.source(&name, &[shape[1] / N, shape[2]], shape));
        let mut stack = pieces.next().ok_or_else(|| Error::Config("a layer has no experts".into()))??;
        for piece in pieces {
            let piece = piece?;
            stack.origin.names.extend(piece.origin.names);
            stack.pieces.extend(piece.pieces);
            stack.stored.extend(piece.stored);
        }
        self.weight(stack, Role::Experts)
    }

    /// Loads a stack of shape `[experts, out, in]` from a matrix that has `period` rows for each expert. Those from
    /// `first` on hold its weight, in `layout`.
    pub fn stack_within(
        &mut self,
        name: &str,
        shape: [usize; 3],
        [first, period]: [usize; 2],
        layout: Layout,
    ) -> Result<Weight> {
        let transposed = layout == Layout::InOut;
        let [count, depth] = if transposed { [shape[2], shape[1]] } else { [shape[1], shape[2]] };
        if first + count > period {
            return Err(Error::Request(format!("{count} rows from {first} on do not fit in {period}")));
        }
        let source = self.source(name, &[shape[0] * period, depth], shape)?;
        let rows: RowMap = Box::new(move |row| row / count * period + first + row % count);
        let origin = Origin { form: Form::Within { first, period, transposed }, ..source.origin };
        self.weight(Source { rows: Some(rows), transposed, origin, ..source }, Role::Experts)
    }

    /// Loads a small tensor of `shape` as a flat F32 one.
    pub fn small(&mut self, name: &str, shape: &[usize], stored: Stored) -> Result<Param<Tensor<1>>> {
        let length = shape.iter().product();
        let mut source = self.source(name, shape, [1, 1, length])?;
        source.origin.form = Form::Small(stored);
        self.admit(&source, Role::Small)?;
        let param = floats([length], DType::F32, &self.device(), source, move |source| {
            TensorData::new(stored.convert(source.read(Encoding::F32).iter().collect(), true), [length])
        });
        self.label(param.id);
        Ok(param)
    }

    /// The plan for `model`, which this loader built. Nothing has been uploaded yet.
    pub(crate) fn finish(&mut self, model: &dyn LanguageModel) -> Result<Plan> {
        if let Some(tensors) = &self.tensors {
            tensors.check_all_used()?;
            if tensors.quantization.as_ref().is_some_and(|quantization| quantization.activations) {
                self.note("the checkpoint declares quantised activations; they run unquantised".into());
            }
        }
        for (name, bytes) in std::mem::take(&mut self.expanded) {
            let size = ByteSize(bytes);
            let dtype = self.plan.dtype.name();
            self.plan.notes.push(format!(
                "no kernel reads some {name} weights as they are stored, so they take {size} as {dtype}"
            ));
        }
        self.plan.keep_share(model)?;
        let context = self.options.context.min(model.config().max_position_embeddings);
        self.plan.memory = match &self.options.pool {
            Some(pool) => self.plan.memory_for_pool(model, pool)?,
            None => self.plan.memory_for(model, self.options.sequences, context),
        };
        self.plan.notes.extend(self.placement_note());
        Ok(self.plan.clone())
    }

    /// What the user should know about where the experts went, unless the options put them there.
    fn placement_note(&self) -> Option<String> {
        let Self { plan, options, .. } = self;
        let chosen =
            options.cpu_experts != CpuExperts::AsNeeded || matches!(options.expert_cache, ExpertCacheSize::Bytes(_));
        if chosen || !plan.placement.hosts_experts() {
            return None;
        }
        let size = ByteSize(plan.memory.devices.last()?.weights);
        if let layers @ 1.. = plan.cpu_expert_layers() {
            let all = plan.sparse_layers().len();
            let why = plan.placement.uncached.as_ref().map(|why| format!("; the GPU cannot cache them, since {why}"));
            let why = why.unwrap_or_default();
            return Some(format!(
                "to make room, the routed experts of {layers} of {all} layers ({size}) stay on the CPU{why}"
            ));
        }
        let [slots, experts] = [SlotPlan::slots, SlotPlan::experts]
            .map(|count| plan.expert_caches().map(|cache| count(cache.plan())).sum::<usize>());
        Some(format!(
            "the routed experts ({size}) stay in the host's memory, and the GPU caches {slots} of the {experts}"
        ))
    }

    /// A new loader, if the model that this one built belongs elsewhere than on its first device.
    pub(crate) fn placed(&self, plan: &Plan, model: &dyn LanguageModel) -> Result<Option<Self>> {
        let placement = Placement::choose(plan, model, &self.options)?;
        if placement == plan.placement {
            return Ok(None);
        }
        let cache =
            |(slots, device): (&Option<SlotPlan>, _)| slots.clone().map(|it| ExpertCache::new(it, device)).transpose();
        let caches = placement.slots.iter().zip(&placement.devices).map(cache).collect::<burn_moe_rocm::Result<_>>()?;
        // The placement was chosen for the memory that was free then.
        let plan = Plan { free: plan.free.clone(), caches, ..Plan::new(plan.dtype, &self.options, placement) };
        Ok(Some(Self { plan, ..self.anew()? }))
    }

    /// The tensors that the model has asked for, by the names that it used, and how many others were skipped.
    pub(crate) fn values(&mut self) -> Result<(Named, usize)> {
        let mut named = Named::new();
        for (name, shape) in std::mem::take(&mut self.asked) {
            let source = self.source(&name, &shape, [0; 3])?;
            named.insert(name, Values::stored(shape, move |row, wanted| source.row(row, wanted)));
        }
        Ok((named, self.tensors.as_ref().map_or(0, |tensors| tensors.skipped)))
    }

    /// The file's name for a tensor, which of its rows are meant, and how their values differ from the hub's.
    fn resolve(&self, name: &str) -> (String, Rows, Change) {
        let found = self.gguf().and_then(|gguf| {
            let names = candidates(name, &self.aliases);
            names.iter().find(|(name, _)| gguf.has(name)).or(names.first()).cloned()
        });
        found.map_or_else(
            || (name.to_owned(), Rows::All, Change::NONE),
            |(name, alias)| (name, alias.rows, alias.change),
        )
    }

    fn source(&mut self, name: &str, stored: &[usize], shape: [usize; 3]) -> Result<Source> {
        self.asked.push((name.to_owned(), stored.to_vec()));
        let (names, (name, rows, change)) = (vec![name.to_owned()], self.resolve(name));
        let origin =
            Origin { names, stored: stored.to_vec(), form: Form::Rows, shape, change, param: None, kept: None };
        let mut stored = stored.to_vec();
        let rows: Option<RowMap> = match rows {
            Rows::All => None,
            Rows::Part { first, total } => {
                stored[0] = total.max(first + stored[0]);
                Some(Box::new(move |row| first + row))
            }
            Rows::Interleaved { head_dim: width } => {
                Some(Box::new(move |row| row / width * width + row % (width / 2) * 2 + row % width / (width / 2)))
            }
        };
        let pieces = self.tensors.iter_mut().map(|tensors| tensors.matrix(&name, &stored)).collect::<Result<_>>()?;
        Ok(Source { pieces, stored: vec![(name, stored)], origin, shape, rows, transposed: false })
    }

    fn weight(&mut self, source: Source, role: Role) -> Result<Weight> {
        let held = self.admit(&source, role)?;
        let shape @ [_, out, depth] = source.shape;
        let dtype = self.plan.dtype;
        let read = move |source: &Source| source.read(held);
        let device = &self.device();
        let mapped = source.in_place().filter(|_| self.plan.tensors.last().is_some_and(|tensor| tensor.mapped));
        let weight = match held.dtype() {
            Some(stored) if role == Role::Experts => Weight::stack(floats(shape, stored, device, source, read), dtype),
            Some(stored) => Weight::dense(floats([out, depth], stored, device, source, read), Layout::OutIn, dtype),
            None if let Some(blocks) = mapped => {
                let weight = Weight::mapped(blocks, held, shape, dtype)?;
                self.plan.unfilled.extend(weight.unfilled());
                weight
            }
            None => Weight::packed(
                words(held.bytes(shape)? as usize / 4, device, move || read(&source)),
                held,
                shape,
                dtype,
            ),
        };
        self.label(weight.id());
        Ok(weight)
    }

    /// Notes the parameter of the tensor that was last admitted.
    fn label(&mut self, id: ParamId) {
        self.plan.tensors.last_mut().into_iter().for_each(|tensor| tensor.origin.param = Some(id));
    }

    /// Decides how a tensor is held and read, and adds it to the plan.
    fn admit(&mut self, source: &Source, role: Role) -> Result<Encoding> {
        let [experts, out, depth] = source.shape;
        let (op, shape) = match role {
            Role::Embedding => (Op::Embedding, vec![out, depth]),
            Role::Dense => (Op::Linear, vec![out, depth]),
            Role::Experts => (Op::GroupedGemm(experts), source.shape.to_vec()),
            Role::Small => (Op::RmsNorm, vec![depth]),
        };
        let used_as = Encoding::of(self.plan.dtype).filter(|_| role != Role::Small).unwrap_or(Encoding::F32);
        let stored = if source.pieces.is_empty() { Some(used_as) } else { source.encoding() };
        let implementation = self.implementation(op, Some(stored.unwrap_or(used_as)))?;

        let may_keep = role != Role::Small && self.options.residency == Residency::Keep;
        let worth_keeping = |stored: &Encoding| match stored.dtype() {
            // Keeping a weight that is wider than the model's dtype would only cost memory.
            Some(dtype) => used_as.dtype().is_some_and(|used_as| dtype.size() <= used_as.size()),
            None => implementation != Implementation::Composable,
        };
        let encoding = stored.filter(|stored| may_keep && worth_keeping(stored)).unwrap_or(used_as);
        let kept = stored == Some(encoding);
        let bytes = encoding.bytes(source.shape)?;
        let stored_as = stored.map_or_else(|| source.name(), |stored| stored.to_string());
        if may_keep && !kept && stored.and_then(Encoding::dtype).is_none() {
            *self.expanded.entry(stored_as.clone()).or_default() += bytes;
        }
        let tensor = self.plan.tensors.push_mut(PlannedTensor {
            stored: source.stored.clone(),
            origin: source.origin.clone(),
            stored_as,
            role,
            shape,
            encoding,
            residency: if kept { Residency::Keep } else { Residency::Expand },
            device: self.plan.placement.device(self.site),
            implementation,
            bytes,
            mapped: false,
            cached: self.plan.placement.is_cached(self.site),
            site: self.site,
            in_place: kept && role != Role::Small && source.in_place().is_some(),
        });
        tensor.mapped = tensor.is_mapped_in(&self.plan.placement);
        Ok(encoding)
    }

    fn implementation(&mut self, op: Op, encoding: Option<Encoding>) -> Result<Implementation> {
        if !self.plan.ops.contains(&op) {
            self.plan.ops.push(op);
        }
        let placement = &self.plan.placement;
        let runner = if placement.is_cached(self.site) { Site { routed: None, ..self.site } } else { self.site };
        Ok(self.options.ops.implementation(op, encoding, self.plan.dtype, &placement.device(runner))?)
    }
}

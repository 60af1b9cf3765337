//! What changes while a model runs.

mod layout;
mod scores;
mod tape;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor};
use burn_moe_rocm::{Cache, Rotary, Routes};
pub use layout::{CacheSpec, StateLayout, StateSize};
pub use scores::ExpertScores;
pub use tape::Tape;

use crate::model::check_context;
use crate::{Error, LanguageModel, Result};

/// The caches of several sequences, allocated ahead and updated in place. Each sequence has a slot.
///
/// It holds no lengths: a [`Pass`](crate::Pass) says where each token goes. A token at position 0 resets its
/// slot, and any other must come straight after what the slot holds. To go back, restore a
/// [`snapshot`](Self::snapshot). Cloning the state copies it.
#[derive(Clone, Debug)]
pub struct State {
    layers: Vec<Vec<Cache>>,
    specs: Vec<CacheSpec>,
    /// Each layer's device, and the table that the layers there share.
    homes: Vec<(Device, Rotary)>,
    /// The layers that it has caches for, if other processes run the rest.
    pub(crate) held: Option<Range<usize>>,
    /// What passes note besides their logits, while there is one. A replayed graph notes nothing.
    #[doc(hidden)]
    pub trace: Option<Trace>,
    /// What a pass leaves for drafting, while there is one.
    #[doc(hidden)]
    pub tape: Option<Tape>,
}

/// What a pass has computed on the way to its logits, each in the order of the layers.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Whether hidden states and router logits are noted, and not only routes.
    pub activations: bool,
    /// The input of each layer, and then the final hidden states.
    pub hidden_states: Vec<Tensor<2>>,
    /// Each sparse layer's index, and its `[tokens, experts]` router logits.
    pub router_logits: Vec<(usize, Tensor<2>)>,
    /// Each sparse layer's index, its number of experts, and the `[tokens, top_k]` ids that its router chose.
    pub routes: Vec<(usize, usize, Tensor<2, Int>)>,
    /// What each sparse layer adds its experts' scores to, if it is to.
    pub scores: Option<Vec<ExpertScores>>,
}

/// One sequence's state after some tokens, on the model's devices. It takes room only for those tokens.
#[derive(Clone, Debug)]
pub struct Snapshot {
    caches: Vec<Cache>,
    length: usize,
    /// What workers hold of it.
    #[doc(hidden)]
    pub elsewhere: Option<Arc<dyn Any + Send + Sync>>,
}

impl Snapshot {
    /// The number of tokens.
    pub fn length(&self) -> usize {
        self.length
    }
}

/// A request for more cache than this is a mistake on any machine.
const MAX_BYTES: u64 = 1 << 40;

impl State {
    /// Empty caches for `model`, or only for the layers that are `held`.
    #[doc(hidden)]
    pub fn new<M: LanguageModel + ?Sized>(model: &M, size: &StateSize, held: Option<Range<usize>>) -> Result<Self> {
        let StateSize { slots, context, .. } = *size;
        check_context(model.config(), context)?;
        let mut layout = model.state_layout();
        let dtype = model.vocabulary().dtype();
        let bytes = layout.bytes(size, dtype);
        if !(1..=MAX_BYTES).contains(&bytes) {
            return Err(Error::Request(format!("cannot cache {slots} sequences of {context} tokens ({bytes} bytes)")));
        }
        let is_elsewhere = |layer| held.as_ref().is_some_and(|held| !held.contains(&layer));
        layout.layers.iter_mut().enumerate().filter(|&(layer, _)| is_elsewhere(layer)).for_each(|(_, it)| it.clear());
        let (mut layers, mut homes) = (Vec::new(), Vec::<(Device, Rotary)>::new());
        for (specs, device) in layout.layers.iter().zip(&layout.devices) {
            let forms = specs.iter().map(|spec| spec.form(size, dtype));
            layers.push(forms.map(|(dims, held_as)| Cache::of_type(dims, held_as, device)).collect());
            let new = || (device.clone(), Rotary::new(&layout.frequencies, layout.rotary_factor, context, device));
            homes.push(homes.last().filter(|(last, _)| last == device).cloned().unwrap_or_else(new));
        }
        Ok(Self { layers, specs: layout.layers.concat(), homes, held, trace: None, tape: None })
    }

    /// The device of a layer, if there is such a layer.
    pub(crate) fn device(&self, layer: usize) -> Option<Device> {
        self.homes.get(layer).map(|(device, _)| device.clone())
    }

    /// The `N` caches of a layer, in the order that it asked for them, and the rotary table.
    pub fn layer<const N: usize>(&mut self, layer: usize) -> Result<(&mut [Cache; N], &Rotary)> {
        let caches = self.layers.get_mut(layer).and_then(|caches| caches.as_mut_slice().try_into().ok());
        Ok((caches.ok_or_else(another_model)?, &self.homes[layer].1))
    }

    pub(crate) fn trace_routes(&mut self, layer: usize, experts: usize, routes: &Routes) {
        if let Some(trace) = &mut self.trace {
            trace.routes.push((layer, experts, routes.ids()));
        }
    }

    pub(crate) fn trace_router_logits(
        &mut self,
        layer: usize,
        logits: impl FnOnce() -> Result<Tensor<2>>,
    ) -> Result<()> {
        if let Some(trace) = self.trace.as_mut().filter(|trace| trace.activations) {
            trace.router_logits.push((layer, logits()?));
        }
        Ok(())
    }

    pub(crate) fn trace_hidden(&mut self, hidden: impl FnOnce() -> Result<Tensor<2>>) -> Result<()> {
        if let Some(trace) = self.trace.as_mut().filter(|trace| trace.activations) {
            trace.hidden_states.push(hidden()?);
        }
        Ok(())
    }

    /// Copies the keys and values of a page's first `tokens` tokens to another page, in every layer.
    #[doc(hidden)]
    pub fn copy_page(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        let mut paged = self.layers.iter_mut().flatten().zip(&self.specs).filter(|(_, spec)| spec.is_per_token());
        Ok(paged.try_for_each(|(cache, _)| cache.copy_within(from, to, tokens))?)
    }

    /// Copies the recurrent state in one slot to another, in every layer.
    #[doc(hidden)]
    pub fn copy_slot(&mut self, from: usize, to: usize) -> Result<()> {
        let mut recurrent = self.layers.iter_mut().flatten().zip(&self.specs).filter(|(_, spec)| !spec.is_per_token());
        Ok(recurrent.try_for_each(|(cache, _)| cache.copy_within(from, to, cache.dims()[2]))?)
    }

    /// Copies out the sequence in `slot`, which has been fed `length` tokens.
    pub fn snapshot(&self, slot: usize, length: usize) -> Result<Snapshot> {
        let rows = |cache: &Cache, spec: &CacheSpec| if spec.is_per_token() { length } else { cache.dims()[2] };
        let caches = self.layers.iter().flatten().zip(&self.specs);
        let caches = caches.map(|(cache, spec)| cache.snapshot(slot, rows(cache, spec)));
        Ok(Snapshot { caches: caches.collect::<burn_moe_rocm::Result<_>>()?, length, elsewhere: None })
    }

    /// Writes a snapshot into any slot, in place, so captured graphs stay valid. An error changes nothing.
    pub fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<()> {
        if snapshot.caches.len() != self.specs.len() {
            return Err(another_model());
        }
        self.layers
            .iter()
            .flatten()
            .zip(&snapshot.caches)
            .try_for_each(|(cache, saved)| cache.can_restore(slot, saved))?;
        Ok(self
            .layers
            .iter_mut()
            .flatten()
            .zip(&snapshot.caches)
            .try_for_each(|(cache, saved)| cache.restore(slot, saved))?)
    }
}

fn another_model() -> Error {
    Error::Request("the state belongs to another model".into())
}

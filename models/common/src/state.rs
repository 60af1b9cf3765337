//! What changes while a model runs.

use burn::tensor::{DType, Device, Int, Tensor};
use burn_moe_rocm::{Cache, Rotary, Routes};

use crate::{Error, Result};

/// One thing that a layer keeps for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheSpec {
    /// `[heads, width]` for each token, in the model's dtype.
    PerToken([usize; 2]),
    /// `[heads, rows, width]` whatever the length, in the model's dtype.
    Window([usize; 3]),
    /// `[heads, rows, width]` whatever the length, in F32.
    Recurrent([usize; 3]),
}

impl CacheSpec {
    fn form(self, slots: usize, tokens: usize, dtype: DType) -> ([usize; 4], DType) {
        match self {
            Self::PerToken([heads, width]) => ([slots, heads, tokens, width], dtype),
            Self::Window([heads, rows, width]) => ([slots, heads, rows, width], dtype),
            Self::Recurrent([heads, rows, width]) => ([slots, heads, rows, width], DType::F32),
        }
    }
}

/// What a model's state consists of.
#[derive(Clone, Debug)]
pub struct StateLayout {
    layers: Vec<Vec<CacheSpec>>,
    /// That of each layer.
    pub(crate) devices: Vec<Device>,
    frequencies: Vec<f32>,
    rotary_factor: f32,
}

impl StateLayout {
    /// Each layer's device and caches, and the rotary frequencies.
    pub fn new(layers: impl IntoIterator<Item = (Device, Vec<CacheSpec>)>, frequencies: Vec<f32>) -> Self {
        let (devices, layers) = layers.into_iter().unzip();
        Self { layers, devices, frequencies, rotary_factor: 1.0 }
    }

    /// Multiplies the rotary cosines and sines by `factor`.
    #[must_use]
    pub fn with_rotary_factor(self, factor: f32) -> Self {
        Self { rotary_factor: factor, ..self }
    }

    /// The size of the rotary table.
    pub(crate) fn rotary_bytes(&self, context: usize) -> u64 {
        (8 * self.frequencies.len() as u64).saturating_mul(context as u64)
    }

    /// The size of the caches for `slots` sequences of up to `context` tokens, in a model of `dtype`.
    pub fn bytes(&self, slots: usize, context: usize, dtype: DType) -> u64 {
        (0..self.layers.len()).map(|layer| self.layer_bytes(layer, slots, context, dtype)).fold(0, u64::saturating_add)
    }

    pub(crate) fn layer_bytes(&self, layer: usize, slots: usize, context: usize, dtype: DType) -> u64 {
        self.cache_sizes(layer, slots, context, dtype).fold(0, u64::saturating_add)
    }

    /// The bytes of each of a layer's caches.
    pub(crate) fn cache_sizes(
        &self,
        layer: usize,
        slots: usize,
        context: usize,
        dtype: DType,
    ) -> impl Iterator<Item = u64> {
        self.layers[layer].iter().map(move |spec| {
            let (dims, dtype) = spec.form(slots, context, dtype);
            dims.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64))
        })
    }
}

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
    /// `None` unless they are being recorded.
    routes: Option<Vec<Routed>>,
}

/// A layer's index, its number of experts, and the `[tokens, top_k]` ids that its router chose.
type Routed = (usize, usize, Tensor<2, Int>);

/// One sequence's state after some tokens, on the model's devices. It takes room only for those tokens.
#[derive(Clone, Debug)]
pub struct Snapshot {
    caches: Vec<Cache>,
    length: usize,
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
    pub(crate) fn new(layout: &StateLayout, slots: usize, context: usize, dtype: DType) -> Result<Self> {
        let bytes = layout.bytes(slots, context, dtype);
        if !(1..=MAX_BYTES).contains(&bytes) {
            return Err(Error::Request(format!("cannot cache {slots} sequences of {context} tokens ({bytes} bytes)")));
        }
        let (mut layers, mut homes) = (Vec::new(), Vec::<(Device, Rotary)>::new());
        for (specs, device) in layout.layers.iter().zip(&layout.devices) {
            let forms = specs.iter().map(|spec| spec.form(slots, context, dtype));
            layers.push(forms.map(|(dims, dtype)| Cache::new(dims, dtype, device)).collect());
            let new = || (device.clone(), Rotary::new(&layout.frequencies, layout.rotary_factor, context, device));
            homes.push(homes.last().filter(|(last, _)| last == device).cloned().unwrap_or_else(new));
        }
        Ok(Self { layers, specs: layout.layers.concat(), homes, routes: None })
    }

    /// That of a layer, if there is such a layer.
    pub(crate) fn device(&self, layer: usize) -> Option<Device> {
        self.homes.get(layer).map(|(device, _)| device.clone())
    }

    /// The `N` caches of a layer, in the order that it asked for them, and the rotary table.
    pub fn layer<const N: usize>(&mut self, layer: usize) -> Result<(&mut [Cache; N], &Rotary)> {
        let caches = self.layers.get_mut(layer).and_then(|caches| caches.as_mut_slice().try_into().ok());
        Ok((caches.ok_or_else(another_model)?, &self.homes[layer].1))
    }

    /// Keeps the routers' choices until [`take_routes`](Self::take_routes). Not for a pass that is being
    /// captured: a replay records nothing.
    pub fn record_routes(&mut self) {
        self.routes.get_or_insert_default();
    }

    /// Ends the recording. For each sparse block that ran: its layer, its number of experts, and the
    /// `[tokens, top_k]` ids that were chosen.
    pub fn take_routes(&mut self) -> Vec<Routed> {
        self.routes.take().unwrap_or_default()
    }

    pub(crate) fn routed(&mut self, layer: usize, experts: usize, routes: &Routes) {
        if let Some(recorded) = &mut self.routes {
            recorded.push((layer, experts, routes.ids()));
        }
    }

    /// Copies out the sequence in `slot`, which has been fed `length` tokens.
    pub fn snapshot(&self, slot: usize, length: usize) -> Result<Snapshot> {
        let rows = self.specs.iter().map(|spec| spec.form(1, length, DType::F32).0[2]);
        let caches = self.layers.iter().flatten().zip(rows).map(|(cache, rows)| cache.snapshot(slot, rows));
        Ok(Snapshot { caches: caches.collect::<burn_moe_rocm::Result<_>>()?, length })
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

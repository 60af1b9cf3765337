//! What a model keeps between passes, and how large that is.

use burn::tensor::{DType, Device};
use burn_moe_rocm::CacheType;

/// One thing that a layer keeps for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheSpec {
    /// Keys and values: `[heads, width]` for each token, in the plan's cache type.
    PerToken([usize; 2]),
    /// `[heads, rows, width]` whatever the length, in the model's dtype.
    Window([usize; 3]),
    /// `[heads, rows, width]` whatever the length, in F32.
    Recurrent([usize; 3]),
}

impl CacheSpec {
    pub(super) fn is_per_token(self) -> bool {
        matches!(self, Self::PerToken(_))
    }

    /// The shape and type of its cache in a model of `dtype`.
    pub(super) fn form(self, size: &StateSize, dtype: DType) -> ([usize; 4], CacheType) {
        let own = CacheType::Float(dtype);
        match self {
            Self::PerToken([heads, width]) => {
                ([size.pages, heads, size.page_size, width], size.cache_type.unwrap_or(own))
            }
            Self::Window([heads, rows, width]) => ([size.slots, heads, rows, width], own),
            Self::Recurrent([heads, rows, width]) => ([size.slots, heads, rows, width], CacheType::Float(DType::F32)),
        }
    }

    fn bytes(self, size: &StateSize, dtype: DType) -> u64 {
        let ([count, heads, rows, width], held_as) = self.form(size, dtype);
        [count, heads, rows].iter().fold(held_as.row_bytes(width) as u64, |bytes, &n| bytes.saturating_mul(n as u64))
    }
}

/// How much a [`State`](crate::State) holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct StateSize {
    /// The sequences that can run at once.
    pub sequences: usize,
    /// The most tokens in one of them.
    pub context: usize,
    /// Recurrent states: one for each sequence, and those that are saved for reuse.
    pub slots: usize,
    /// Pages of keys and values.
    pub pages: usize,
    /// Tokens in a page.
    pub page_size: usize,
    /// How keys and values are held. `None` is the model's dtype.
    pub cache_type: Option<CacheType>,
}

impl StateSize {
    /// The size in which each sequence has a slot, and one page for all of its context.
    pub fn unpaged(sequences: usize, context: usize, cache_type: Option<CacheType>) -> Self {
        Self { sequences, context, slots: sequences, pages: sequences, page_size: context, cache_type }
    }

    /// The tokens that all pages hold together.
    pub fn tokens(&self) -> usize {
        self.pages.saturating_mul(self.page_size)
    }
}

/// What a model's state consists of.
#[derive(Clone, Debug)]
pub struct StateLayout {
    pub(super) layers: Vec<Vec<CacheSpec>>,
    /// The device of each layer.
    pub(crate) devices: Vec<Device>,
    pub(super) frequencies: Vec<f32>,
    pub(super) rotary_factor: f32,
}

impl StateLayout {
    /// Each layer's device and caches, followed by those of any draft head, and the rotary frequencies.
    pub fn new(layers: impl IntoIterator<Item = (Device, Vec<CacheSpec>)>, frequencies: Vec<f32>) -> Self {
        let (devices, layers) = layers.into_iter().unzip();
        Self { layers, devices, frequencies, rotary_factor: 1.0 }
    }

    /// Multiplies the rotary cosines and sines by `factor`.
    #[must_use]
    pub fn with_rotary_factor(self, factor: f32) -> Self {
        Self { rotary_factor: factor, ..self }
    }

    /// Whether a layer keeps recurrent state, which cannot be cut back to an earlier token as keys and values can.
    pub fn is_recurrent(&self) -> bool {
        !self.layers.iter().flatten().all(|spec| spec.is_per_token())
    }

    /// The size of the rotary table.
    pub(crate) fn rotary_bytes(&self, context: usize) -> u64 {
        (8 * self.frequencies.len() as u64).saturating_mul(context as u64)
    }

    /// The size of all caches, in a model of `dtype`.
    pub fn bytes(&self, size: &StateSize, dtype: DType) -> u64 {
        self.layers.iter().flatten().map(|spec| spec.bytes(size, dtype)).fold(0, u64::saturating_add)
    }

    /// The bytes of each of a layer's caches.
    pub(crate) fn cache_sizes(&self, layer: usize, size: &StateSize, dtype: DType) -> impl Iterator<Item = u64> {
        self.layers[layer].iter().map(move |spec| spec.bytes(size, dtype))
    }
}

//! Low-rank adapters.

use std::ops::Range;

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Distribution, Tensor};

use super::Weight;
use crate::{Error, Result};

/// A low-rank change to a [`Weight`], packed or not: ops add `scale · (x·Aᵀ)·Bᵀ` to its product, and never form `B·A`.
/// Each expert has its own `A` and `B`.
///
/// ```
/// use burn::module::{Module, Param};
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_moe_rocm::{Layout, Lora, Ops, Weight};
///
/// let device = Device::flex();
/// let frozen = Weight::dense(Param::from_tensor(Tensor::ones([6, 32], &device)), Layout::OutIn, DType::F32).no_grad();
/// let weight = frozen.with_lora(Lora::init([1, 6, 32], 2, 1.0, &device))?.train();
/// let gradients = Ops::default().linear(Tensor::ones([3, 32], &device), &weight)?.sum().backward();
/// assert!(weight.loras()[0].b().grad(&gradients).is_some());
/// # Ok::<(), burn_moe_rocm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Lora {
    pub(super) a: Param<Tensor<3>>,
    pub(super) b: Param<Tensor<3>>,
    scale: f32,
    first_row: usize,
}

impl Lora {
    /// An adapter from `a`, `[experts, rank, in]`, and `b`, `[experts, out, rank]`. A matrix is one expert.
    pub fn new(a: Param<Tensor<3>>, b: Param<Tensor<3>>, scale: f32) -> Self {
        Self { a, b, scale, first_row: 0 }
    }

    /// An F32 adapter for `[experts, out, in]` that changes nothing yet. As in PEFT, `A` is uniform within
    /// `±1/sqrt(in)`, and `B` is zeros.
    pub fn init([experts, out, depth]: [usize; 3], rank: usize, scale: f32, device: &Device) -> Self {
        let bound = (depth as f64).sqrt().recip();
        let a = Tensor::random([experts, rank, depth], Distribution::Uniform(-bound, bound), (device, DType::F32));
        let b = Tensor::zeros([experts, out, rank], (device, DType::F32));
        Self::new(Param::from_tensor(a), Param::from_tensor(b), scale)
    }

    /// Makes it change the weight's rows from `first` on, such as the second half of a fused gate and up.
    #[must_use]
    pub fn starting_at(self, first: usize) -> Self {
        Self { first_row: first, ..self }
    }

    /// `[experts, rank, in]`.
    pub fn a(&self) -> Tensor<3> {
        self.a.val()
    }

    /// `[experts, out, rank]`.
    pub fn b(&self) -> Tensor<3> {
        self.b.val()
    }

    /// What the change is multiplied by.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The rows of the weight that it changes.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.b.lazy_shape()[1]
    }

    pub(crate) fn weights(&self, dtype: DType) -> [Weight; 2] {
        [self.a(), self.b()].map(|values| Weight::stack(Param::initialized(self.a.id, values), dtype))
    }
}

impl Weight {
    /// Adds an adapter. The weight's own values go on being trained, unless they are packed or frozen.
    ///
    /// # Errors
    ///
    /// [`Error::Weight`] if their shapes or devices do not fit together.
    pub fn with_lora(mut self, lora: Lora) -> Result<Self> {
        let (own @ [experts, out, depth], [a, b]) = (self.dims(), [&lora.a, &lora.b].map(|it| it.lazy_shape().dims()));
        let (rank, rows) = (a[1].max(1), lora.rows());
        if [a, b] != [[experts, rank, depth], [experts, rows.len().max(1), rank]] || rows.end > out {
            return Err(Error::Weight(format!(
                "an adapter of {a:?} and {b:?} does not fit the rows {rows:?} of {own:?}"
            )));
        } else if [&lora.a, &lora.b].iter().any(|it| it.lazy_device() != self.device()) {
            return Err(Error::Weight("its adapter is on another device".into()));
        }
        self.lora.push(lora);
        Ok(self)
    }

    /// Its adapters.
    pub fn loras(&self) -> &[Lora] {
        &self.lora
    }
}

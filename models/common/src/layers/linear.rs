use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_rocm::{Ops, Weight};

use crate::{Loader, Result, Role};

/// A dense layer without bias.
#[derive(Module, Debug)]
pub struct Linear {
    weight: Weight,
    #[module(skip)]
    ops: Ops,
}

impl Linear {
    /// Loads `{name}.weight`, of shape `[out, in]`.
    pub fn load(loader: &mut Loader, name: &str, shape: [usize; 2]) -> Result<Self> {
        Ok(Self { weight: loader.matrix(&format!("{name}.weight"), shape, Role::Dense)?, ops: loader.ops() })
    }

    pub(super) fn weight(&self) -> &Weight {
        &self.weight
    }

    /// [`forward`](Self::forward) of several layers on one input, which a GPU launches together.
    pub fn forward_all<const N: usize>(layers: [&Self; N], x: Tensor<2>) -> Result<[Tensor<2>; N]> {
        let ops = layers.first().map(|layer| layer.ops).unwrap_or_default();
        Ok(ops.linears(x, layers.map(Self::weight))?)
    }

    /// `x·Wᵀ`, from `[tokens, in]` to `[tokens, out]`.
    pub fn forward(&self, x: Tensor<2>) -> Result<Tensor<2>> {
        Ok(self.ops.linear(x, &self.weight)?)
    }
}

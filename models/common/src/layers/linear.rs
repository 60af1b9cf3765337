use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_rocm::{Ops, Weight};

use crate::{Loader, Result, Role, Tap};

/// A dense layer without bias.
#[derive(Module, Debug)]
pub struct Linear {
    weight: Weight,
    #[module(skip)]
    ops: Ops,
    #[module(skip)]
    tap: Tap,
}

impl Linear {
    /// Loads `{name}.weight`, of shape `[out, in]`.
    pub fn load(loader: &mut Loader, name: &str, shape: [usize; 2]) -> Result<Self> {
        let name = format!("{name}.weight");
        Ok(Self { weight: loader.matrix(&name, shape, Role::Dense)?, ops: loader.ops(), tap: loader.tap(&name) })
    }

    pub(super) fn weight(&self) -> &Weight {
        &self.weight
    }

    /// [`forward`](Self::forward) of several layers on one input, which a GPU launches together.
    pub fn forward_all<const N: usize>(layers: [&Self; N], x: Tensor<2>) -> Result<[Tensor<2>; N]> {
        let ops = layers.first().map(|layer| layer.ops).unwrap_or_default();
        layers.iter().try_for_each(|layer| layer.tap.dense(&x))?;
        Ok(ops.linears(x, layers.map(Self::weight))?)
    }

    /// `x·Wᵀ`, from `[tokens, in]` to `[tokens, out]`.
    pub fn forward(&self, x: Tensor<2>) -> Result<Tensor<2>> {
        self.tap.dense(&x)?;
        Ok(self.ops.linear(x, &self.weight)?)
    }
}

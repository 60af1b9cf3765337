use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_rocm::{Ops, Weight};

use super::Input;
use crate::{Loader, Part, Result, Role, Tap};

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

    pub(super) fn weight_mut(&mut self) -> &mut Weight {
        &mut self.weight
    }

    /// Its weight, for [`Architecture::parts`](crate::Architecture::parts).
    pub fn part(&mut self) -> Part<'_> {
        self.weight_mut().into()
    }

    /// [`forward`](Self::forward) of several layers on one input, which a GPU launches together.
    pub fn forward_all<const N: usize>(layers: [&Self; N], x: impl Into<Input>) -> Result<[Tensor<2>; N]> {
        let x = x.into();
        let ops = layers.first().map(|layer| layer.ops).unwrap_or_default();
        for layer in layers.iter().filter(|layer| layer.tap.is_on()) {
            layer.tap.dense(&x.tensor()?)?;
        }
        let weights = layers.map(Self::weight);
        x.feed(|norm| ops.normed_linears(norm, weights), |x| ops.linears(x, weights))
    }

    /// `x·Wᵀ`, from `[tokens, in]` to `[tokens, out]`.
    pub fn forward(&self, x: impl Into<Input>) -> Result<Tensor<2>> {
        Self::forward_all([self], x).map(|[result]| result)
    }
}

use burn::module::{Module, Param};
use burn::tensor::{Int, Tensor};
use burn_moe_rocm::Ops;

use crate::{Loader, Result};

/// `x / sqrt(mean(x²) + epsilon) · weight`.
#[derive(Module, Debug)]
pub struct RmsNorm {
    weight: Param<Tensor<1>>,
    epsilon: f32,
    #[module(skip)]
    ops: Ops,
}

impl RmsNorm {
    /// From `{name}.weight`.
    pub fn load(loader: &mut Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: loader.small(&format!("{name}.weight"), &[width], |_| ())?, epsilon, ops: loader.ops() })
    }

    /// From a `{name}.weight` that is stored as its difference from 1.
    pub fn load_zero_centred(loader: &mut Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        let weight = loader
            .small(&format!("{name}.weight"), &[width], |gains| gains.iter_mut().for_each(|gain| *gain += 1.0))?;
        Ok(Self { weight, epsilon, ops: loader.ops() })
    }

    /// Normalises each head of `[tokens, heads, width]`.
    pub fn forward_heads(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let shape = x.dims();
        Ok(self.forward(x.flatten(0, 1))?.reshape(shape))
    }

    /// Normalises each head of `[tokens, heads · width]`, and multiplies by the SiLU of `gate`.
    pub fn forward_gated(&self, x: Tensor<2>, gate: Tensor<2>) -> Result<Tensor<2>> {
        let (gain, shape @ [tokens, all]) = (self.weight.val(), x.dims());
        let [x, gate] = [x, gate].map(|values| values.reshape([tokens * all / gain.dims()[0], gain.dims()[0]]));
        Ok(self.ops.gated_rms_norm(x, gate, gain, self.epsilon)?.reshape(shape))
    }

    /// Its gain and another's, and its epsilon.
    pub(super) fn paired(&self, other: &Self) -> ([Tensor<1>; 2], f32) {
        ([self.weight.val(), other.weight.val()], self.epsilon)
    }

    /// Normalises each row.
    pub fn forward(&self, x: Tensor<2>) -> Result<Tensor<2>> {
        Ok(self.ops.rms_norm(x, self.weight.val(), self.epsilon)?)
    }
}

/// The residual stream. An added branch waits for the next norm, so that both take one kernel.
#[derive(Clone, Debug)]
pub struct Residual {
    stream: Tensor<2>,
    waiting: Option<(Tensor<2>, f32)>,
}

impl Residual {
    /// A stream that starts as `x`.
    pub fn new(x: Tensor<2>) -> Self {
        Self { stream: x, waiting: None }
    }

    /// `x += scale · branch(norm(x))`.
    pub fn add(self, norm: &RmsNorm, scale: f32, branch: impl FnOnce(Tensor<2>) -> Result<Tensor<2>>) -> Result<Self> {
        let (stream, normed) = self.settle(norm)?;
        Ok(Self { stream, waiting: Some((branch(normed)?, scale)) })
    }

    /// `norm(x)`.
    pub fn normed(self, norm: &RmsNorm) -> Result<Tensor<2>> {
        Ok(self.settle(norm)?.1)
    }

    pub(crate) fn select(self, tokens: Tensor<1, Int>) -> Self {
        let waiting = self.waiting.map(|(branch, scale)| (branch.select(0, tokens.clone()), scale));
        Self { stream: self.stream.select(0, tokens), waiting }
    }

    /// The stream with any waiting branch added, and its norm.
    fn settle(self, norm: &RmsNorm) -> Result<(Tensor<2>, Tensor<2>)> {
        Ok(match self.waiting {
            Some((branch, scale)) => {
                norm.ops.add_rms_norm(self.stream, branch, scale, norm.weight.val(), norm.epsilon)?
            }
            None => (self.stream.clone(), norm.forward(self.stream)?),
        })
    }
}

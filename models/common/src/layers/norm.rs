use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use burn_moe_rocm::{Ops, PreNorm};

use super::Input;
use crate::{Loader, Result, Stored};

/// RMS norm: `x / sqrt(mean(x²) + epsilon) · weight`.
#[derive(Module, Debug)]
pub struct RmsNorm {
    weight: Param<Tensor<1>>,
    epsilon: f32,
    #[module(skip)]
    ops: Ops,
}

impl RmsNorm {
    /// Loads `{name}.weight`, of shape `[width]`, as F32.
    pub fn load(loader: &mut Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self {
            weight: loader.small(&format!("{name}.weight"), &[width], Stored::AsUsed)?,
            epsilon,
            ops: loader.ops(),
        })
    }

    /// Loads a `{name}.weight` that is stored as its difference from 1.
    pub fn load_zero_centred(loader: &mut Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        let stored = Stored::Mapped(|stored| stored + 1.0, |gain| gain - 1.0);
        let weight = loader.small(&format!("{name}.weight"), &[width], stored)?;
        Ok(Self { weight, epsilon, ops: loader.ops() })
    }

    /// Its F32 gain and its epsilon, for an op that has a norm inside.
    pub fn parts(&self) -> (Tensor<1>, f32) {
        (self.weight.val(), self.epsilon)
    }

    /// The gains of this norm and of `other`, and this norm's epsilon, as `Ops::normed_attention` takes them.
    pub(super) fn paired(&self, other: &Self) -> ([Tensor<1>; 2], f32) {
        ([self.weight.val(), other.weight.val()], self.epsilon)
    }

    /// The device of the norm's gain, which is that of its layer.
    pub fn device(&self) -> Device {
        self.weight.lazy_device()
    }

    /// The norm of `stream + scale · branch`, as a block's input.
    pub(super) fn of_stream(&self, stream: Tensor<2>, added: Option<(Tensor<2>, f32)>) -> Input {
        let norm = PreNorm::new(stream, self.weight.val(), self.epsilon);
        Input::normed(added.into_iter().fold(norm, |norm, (branch, scale)| norm.after(branch, scale)), self.ops)
    }

    /// Normalises each row.
    pub fn forward(&self, x: Tensor<2>) -> Result<Tensor<2>> {
        Ok(self.ops.rms_norm(x, self.weight.val(), self.epsilon)?)
    }
}

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Tensor};

use crate::error::require;
use crate::extension::{MoeOps, Prologue};
use crate::{Op, Ops, Result, composable};

/// The start of a pre-norm block: the RMS norm of a residual stream, to which the last block's branch may still have to
/// be added. For few tokens, a GPU computes it inside the first product that takes it.
#[derive(Clone, Debug)]
pub struct PreNorm {
    pub(super) stream: Tensor<2>,
    branch: Option<(Tensor<2>, f32)>,
    gain: Tensor<1>,
    epsilon: f32,
}

impl PreNorm {
    /// The [`rms_norm`](Ops::rms_norm) of `stream`.
    pub fn new(stream: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Self {
        Self { stream, branch: None, gain, epsilon }
    }

    /// Adds `scale · branch` to the stream first, as [`add_rms_norm`](Ops::add_rms_norm) does.
    #[must_use]
    pub fn after(self, branch: Tensor<2>, scale: f32) -> Self {
        Self { branch: Some((branch, scale)), ..self }
    }

    /// The stream, and this norm as an operand of a native op on it.
    pub(super) fn into_operands(self) -> (Tensor<2>, Prologue<Dispatch>) {
        let gain = self.gain.cast(DType::F32).into_dispatch();
        let prologue = match self.branch {
            Some((branch, scale)) => Prologue::AddNorm(gain, self.epsilon, branch.into_dispatch(), scale),
            None => Prologue::Norm(gain, self.epsilon),
        };
        (self.stream, prologue)
    }
}

impl Ops {
    /// Runs a [`PreNorm`] by itself. Returns the stream with any branch added, and its norm.
    ///
    /// # Errors
    ///
    /// Those of [`add_rms_norm`](Self::add_rms_norm).
    pub fn pre_norm(&self, PreNorm { stream, branch, gain, epsilon }: PreNorm) -> Result<(Tensor<2>, Tensor<2>)> {
        match branch {
            Some((branch, scale)) => self.add_rms_norm(stream, branch, scale, gain, epsilon),
            None => Ok((stream.clone(), self.rms_norm(stream, gain, epsilon)?)),
        }
    }

    /// Whether a native product can take `norm` as its prologue. If its arguments are wrong, it cannot.
    pub(super) fn is_prologue(&self, PreNorm { stream, branch, gain, .. }: &PreNorm) -> bool {
        let other = branch.as_ref().map_or(stream, |(branch, _)| branch);
        (other.dims(), other.dtype()) == (stream.dims(), stream.dtype())
            && matches!(self.norms_natively(stream, gain, other.device()), Ok(true))
    }

    /// Normalises each row of `x`: `r(x / sqrt(mean(x²) + epsilon) · gain)`.
    pub fn rms_norm(&self, x: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Result<Tensor<2>> {
        let native = self.norms_natively(&x, &gain, x.device())?;
        Ok(if x.dims().contains(&0) {
            x
        } else if native {
            Tensor::from_dispatch(Dispatch::rms_norm(x.into_dispatch(), gain.cast(DType::F32).into_dispatch(), epsilon))
        } else {
            composable::rms_norm(x, gain, epsilon)
        })
    }

    /// `r(rms_norm(x) · silu(gate))`, in one pass.
    pub fn gated_rms_norm(&self, x: Tensor<2>, gate: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Result<Tensor<2>> {
        let (input, gating) = ((x.dims(), x.dtype()), (gate.dims(), gate.dtype()));
        require!(Op::RmsNorm, input == gating, "the input is {input:?}, but the gate is {gating:?}");
        let native = self.norms_natively(&x, &gain, gate.device())?;
        Ok(if x.dims().contains(&0) {
            x
        } else if native {
            let (x, gate, gain) = (x.into_dispatch(), gate.into_dispatch(), gain.cast(DType::F32).into_dispatch());
            Tensor::from_dispatch(Dispatch::gated_rms_norm(x, gate, gain, epsilon))
        } else {
            composable::gated_rms_norm(x, gate, gain, epsilon)
        })
    }

    /// A residual connection and the norm after it, in one pass. Returns
    /// `sum = r(x + branch_scale · branch)` and the [`rms_norm`](Self::rms_norm) of `sum`.
    pub fn add_rms_norm(
        &self,
        x: Tensor<2>,
        branch: Tensor<2>,
        branch_scale: f32,
        gain: Tensor<1>,
        epsilon: f32,
    ) -> Result<(Tensor<2>, Tensor<2>)> {
        let (stream, added) = ((x.dims(), x.dtype()), (branch.dims(), branch.dtype()));
        require!(Op::RmsNorm, stream == added, "the input is {stream:?}, but the branch is {added:?}");
        let native = self.norms_natively(&x, &gain, branch.device())?;
        Ok(if x.dims().contains(&0) {
            (x.clone(), x)
        } else if native {
            let (x, branch, gain) = (x.into_dispatch(), branch.into_dispatch(), gain.cast(DType::F32).into_dispatch());
            let (sum, normed) = Dispatch::add_rms_norm(x, branch, gain, branch_scale, epsilon);
            (Tensor::from_dispatch(sum), Tensor::from_dispatch(normed))
        } else {
            composable::add_rms_norm(x, branch, branch_scale, gain, epsilon)
        })
    }

    fn norms_natively(&self, x: &Tensor<2>, gain: &Tensor<1>, other: Device) -> Result<bool> {
        let ([_, width], [gains]) = (x.dims(), gain.dims());
        require!(Op::RmsNorm, width == gains, "the input is {width} wide, but the gain has {gains} values");
        self.runs_native(Op::RmsNorm, None, x.dtype(), &[x.device(), gain.device(), other])
    }
}

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Tensor};

use crate::error::require;
use crate::extension::MoeOps;
use crate::{Op, Ops, Result, composable};

impl Ops {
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

use burn::backend::Dispatch;
use burn::tensor::{DType, Int, Tensor};

use crate::error::require;
use crate::extension::MoeOps;
use crate::{Op, Ops, Result, composable};

impl Ops {
    /// The first index of each row's largest value, as I32; −1 if the row holds NaN, or that value is not finite.
    pub fn argmax(&self, logits: Tensor<2>) -> Result<Tensor<1, Int>> {
        let [rows, width] = logits.dims();
        let device = logits.device();
        require!(Op::Argmax, (1..=i32::MAX as usize).contains(&width), "rows have {width} values");
        let native = self.runs_native(Op::Argmax, None, logits.dtype(), std::slice::from_ref(&device))?;
        Ok(if rows == 0 {
            Tensor::zeros([0], (&device, DType::I32))
        } else if native {
            Tensor::from_dispatch(Dispatch::argmax(logits.into_dispatch()))
        } else {
            composable::argmax(logits)
        })
    }
}

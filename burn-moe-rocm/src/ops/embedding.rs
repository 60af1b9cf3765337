use burn::backend::Dispatch;
use burn::tensor::{DType, Int, Tensor};

use super::narrow_ids;
use crate::error::require;
use crate::extension::MoeOps;
use crate::{Op, Ops, Result, Weight, composable};

impl Ops {
    /// Rows of `table` in its value dtype, from `[tokens]` to `[tokens, in]`.
    ///
    /// An id outside the table gives zeros. Pass the same weight to [`linear`](Self::linear) to tie
    /// a model's output to its embedding.
    pub fn embedding(&self, ids: Tensor<1, Int>, table: &Weight) -> Result<Tensor<2>> {
        let part = table.whole();
        let dtype = table.dtype();
        let [tokens] = ids.dims();
        let [experts, vocabulary, width] = part.dims();
        require!(Op::Embedding, experts == 1, "the table is a stack of {experts} matrices, not one");
        let native =
            self.runs_native(Op::Embedding, Some(table.encoding()?), dtype, &[ids.device(), table.device()])?;
        Ok(if [tokens, vocabulary, width].contains(&0) {
            Tensor::zeros([tokens, width], (&table.device(), dtype))
        } else if native {
            let ids = if ids.dtype() == DType::I64 { ids } else { narrow_ids(ids) };
            Tensor::from_dispatch(Dispatch::embedding(ids.into_dispatch(), part.operand(), width, dtype))
        } else {
            composable::embedding(narrow_ids(ids), part)
        })
    }
}

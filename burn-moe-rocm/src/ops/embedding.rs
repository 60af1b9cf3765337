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
        require!(Op::Embedding, table.loras().is_empty(), "a table takes no adapter");
        let native =
            self.runs_native(Op::Embedding, Some(table.encoding()?), dtype, &[ids.device(), table.device()])?;
        Ok(if [tokens, vocabulary, width].contains(&0) {
            Tensor::zeros([tokens, width], (&table.device(), dtype))
        } else if native && !table.is_tracked() {
            let is_autodiff = ids.is_autodiff() || table.device().is_autodiff();
            let (ids, table) = (ids.without_autodiff(), table.untracked());
            let ids = if ids.dtype() == DType::I64 { ids } else { narrow_ids(ids) };
            let rows = Dispatch::embedding(ids.into_dispatch(), table.whole().operand(), width, dtype);
            if is_autodiff { Tensor::from_dispatch(rows).autodiff() } else { Tensor::from_dispatch(rows) }
        } else {
            composable::embedding(narrow_ids(ids), part)
        })
    }
}

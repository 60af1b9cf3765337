use burn::backend::Dispatch;
use burn::tensor::Tensor;

use crate::error::require;
use crate::extension::MoeOps;
use crate::{Op, Ops, Result};

impl Ops {
    /// Cuts every head in two, as into a query and its gate: from `[tokens, heads·(first + second)]` to
    /// `[tokens, heads, first]` and `[tokens, heads, second]`.
    pub fn split_heads(&self, x: Tensor<2>, widths: [usize; 2]) -> Result<[Tensor<3>; 2]> {
        self.split(x, widths, |first| first).map(Into::into)
    }

    /// [`split_heads`](Self::split_heads), with the first part as `[tokens·heads, first]`. Flattening it afterwards would
    /// copy it.
    pub fn split_heads_flat(&self, x: Tensor<2>, widths: [usize; 2]) -> Result<(Tensor<2>, Tensor<3>)> {
        self.split(x, widths, |first| first.flatten(0, 1))
    }

    fn split<const D: usize>(
        &self,
        x: Tensor<2>,
        widths @ [first, second]: [usize; 2],
        shaped: fn(Tensor<3>) -> Tensor<D>,
    ) -> Result<(Tensor<D>, Tensor<3>)> {
        let [tokens, width] = x.dims();
        let fits = first * second * width > 0 && width.is_multiple_of(first + second);
        require!(Op::SplitHeads, fits, "a width of {width} is not heads of {first} and {second}");
        let heads = width / (first + second);
        let native = self.runs_native(Op::SplitHeads, None, x.dtype(), &[x.device()])?;
        let [left, right] = if tokens == 0 {
            widths.map(|width| Tensor::zeros([0, heads, width], (&x.device(), x.dtype())))
        } else if native {
            let (left, right) = Dispatch::split_heads(x.into_dispatch(), widths, D == 2);
            return Ok((Tensor::from_dispatch(left), Tensor::from_dispatch(right)));
        } else {
            let x = x.reshape([tokens, heads, first + second]);
            [x.clone().narrow(2, 0, first), x.narrow(2, first, second)]
        };
        Ok((shaped(left), right))
    }
}

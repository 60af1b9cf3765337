use std::array::from_fn;

use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::experts::block;
use super::{is_empty, zeros_like};
use crate::error::require;
use crate::extension::MoeOps;
use crate::{Experts, Op, Ops, Result, Weight, composable};

impl Ops {
    /// A dense layer: `r(x·Wᵀ)`, from `[tokens, in]` to `[tokens, out]`.
    pub fn linear(&self, x: Tensor<2>, weight: &Weight) -> Result<Tensor<2>> {
        let part = weight.whole();
        let [experts, out, _] = part.dims();
        require!(Op::Linear, experts == 1, "the weight is a stack of {experts} matrices, not one");
        let native = self.multiplies_natively(Op::Linear, &x, &[part], &[])?;
        Ok(if is_empty(&x, &[part]) {
            zeros_like(&x, [x.dims()[0], out])
        } else if native {
            Tensor::from_dispatch(Dispatch::linear(x.into_dispatch(), part.operand(), out, *self))
        } else {
            composable::linear(x, part)
        })
    }

    /// [`linear`](Self::linear) with each of several weights. For few tokens, a GPU takes up to four in one launch.
    pub fn linears<const N: usize>(&self, x: Tensor<2>, weights: [&Weight; N]) -> Result<[Tensor<2>; N]> {
        let mut results = Vec::with_capacity(N);
        for weights in weights.chunks(4) {
            let parts: Vec<_> = weights.iter().map(|weight| weight.whole()).collect();
            let mut together = parts.len() > 1 && !is_empty(&x, &parts);
            for &part in &parts {
                together &= part.dims()[0] == 1 && self.multiplies_natively(Op::Linear, &x, &[part], &[])?;
            }
            if !together {
                results
                    .extend(weights.iter().map(|weight| self.linear(x.clone(), weight)).collect::<Result<Vec<_>>>()?);
                continue;
            }
            let x = x.clone().into_dispatch();
            let at = |i: usize| parts[i].operand();
            let out = |i: usize| parts[i].rows.count;
            let products = match parts.len() {
                2 => Vec::from(<[_; 2]>::from(Dispatch::linear_pair(x, at(0), at(1), from_fn(out), *self))),
                3 => <[_; 3]>::from(Dispatch::linear_triple(x, at(0), at(1), at(2), from_fn(out), *self)).into(),
                _ => {
                    <[_; 4]>::from(Dispatch::linear_quartet(x, at(0), at(1), at(2), at(3), from_fn(out), *self)).into()
                }
            };
            results.extend(products.into_iter().map(Tensor::from_dispatch));
        }
        Ok(from_fn(|index| results[index].clone()))
    }

    /// A dense SwiGLU block: [`experts`](Self::experts) with one expert and a route weight of 1.
    pub fn mlp(&self, x: Tensor<2>, mlp: &Experts) -> Result<Tensor<2>> {
        let parts @ [_, _, down] = mlp.parts(Op::Linear)?;
        let [experts, out, _] = down.dims();
        require!(Op::Linear, experts == 1, "the block has {experts} experts, not one");
        let native = self.multiplies_natively(Op::Linear, &x, &parts, &[])?;
        Ok(if is_empty(&x, &parts) {
            zeros_like(&x, [x.dims()[0], out])
        } else if native {
            Tensor::from_dispatch(Dispatch::mlp(x.into_dispatch(), block(parts), out, *self))
        } else {
            composable::mlp(x, parts)
        })
    }
}

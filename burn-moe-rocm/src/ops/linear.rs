use std::array::from_fn;

use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::experts::block;
use super::stepwise::{self, Step};
use super::{is_empty, zeros_like};
use crate::error::require;
use crate::extension::{Further, MoeOps, Prologue};
use crate::{Experts, Op, Ops, PreNorm, Result, Weight};

impl Ops {
    /// A dense layer: `r(x·Wᵀ)`, from `[tokens, in]` to `[tokens, out]`.
    pub fn linear(&self, x: Tensor<2>, weight: &Weight) -> Result<Tensor<2>> {
        let part = weight.whole();
        let [experts, out, _] = part.dims();
        require!(Op::Linear, experts == 1, "the weight is a stack of {experts} matrices, not one");
        let native = self.multiplies_natively(Op::Linear, &x, &[part], &[])?;
        Ok(if is_empty(&x, &[part]) {
            zeros_like(&x, [x.dims()[0], out])
        } else if native && !stepwise::is_needed(&x, [weight]) {
            Tensor::from_dispatch(Dispatch::linear(x.into_dispatch(), part.operand(), out, *self))
        } else {
            Step::new(*self, native, None).run(x, weight)
        })
    }

    /// [`linear`](Self::linear) with each of several weights. For few tokens, a GPU takes up to four in one launch.
    pub fn linears<const N: usize>(&self, x: Tensor<2>, weights: [&Weight; N]) -> Result<[Tensor<2>; N]> {
        let mut results = Vec::with_capacity(N);
        for weights in weights.chunks(4) {
            if weights.len() > 1 && self.multiplies_together(&x, weights)? {
                results.extend(self.launch_together(x.clone(), Prologue::Absent, weights).1);
            } else {
                for weight in weights {
                    results.push(self.linear(x.clone(), weight)?);
                }
            }
        }
        Ok(from_fn(|index| results[index].clone()))
    }

    /// [`linears`](Self::linears) of a [`pre_norm`](Self::pre_norm). Returns its stream too.
    ///
    /// # Errors
    ///
    /// Those of the two.
    pub fn normed_linears<const N: usize>(
        &self,
        norm: PreNorm,
        weights: [&Weight; N],
    ) -> Result<(Tensor<2>, [Tensor<2>; N])> {
        if (1..=4).contains(&N) && self.is_prologue(&norm) && self.multiplies_together(&norm.stream, &weights)? {
            let (x, prologue) = norm.into_operands();
            let (stream, results) = self.launch_together(x, prologue, &weights);
            return Ok((stream, from_fn(|index| results[index].clone())));
        }
        let (stream, x) = self.pre_norm(norm)?;
        Ok((stream, self.linears(x, weights)?))
    }

    /// Whether one native op can multiply `x` by all of `weights`.
    fn multiplies_together(&self, x: &Tensor<2>, weights: &[&Weight]) -> Result<bool> {
        let mut together = !stepwise::is_needed(x, weights.iter().copied());
        for part in weights.iter().map(|weight| [weight.whole()]) {
            together &=
                part[0].dims()[0] == 1 && self.multiplies_natively(Op::Linear, x, &part, &[])? && !is_empty(x, &part);
        }
        Ok(together)
    }

    /// The prologue's sum, and the products with one to four weights.
    fn launch_together(
        &self,
        x: Tensor<2>,
        prologue: Prologue<Dispatch>,
        weights: &[&Weight],
    ) -> (Tensor<2>, Vec<Tensor<2>>) {
        let outs = from_fn(|at| weights.get(at).map_or(x.dims()[1], |weight| weight.dims()[1]));
        let further =
            |at: usize| weights.get(at).map_or(Further::Absent, |weight| Further::Present(weight.whole().operand()));
        let first = weights[0].whole().operand();
        let (sum, a, b, c, d) =
            Dispatch::linears(x.into_dispatch(), prologue, first, further(1), further(2), further(3), outs, *self);
        (Tensor::from_dispatch(sum), [a, b, c, d].into_iter().take(weights.len()).map(Tensor::from_dispatch).collect())
    }

    /// A dense SwiGLU block: [`experts`](Self::experts) with one expert and a route weight of 1.
    pub fn mlp(&self, x: Tensor<2>, mlp: &Experts) -> Result<Tensor<2>> {
        let parts @ [_, _, down] = mlp.parts(Op::Linear)?;
        let [experts, out, _] = down.dims();
        require!(Op::Linear, experts == 1, "the block has {experts} experts, not one");
        let native = self.multiplies_natively(Op::Linear, &x, &parts, &[])?;
        Ok(if is_empty(&x, &parts) {
            zeros_like(&x, [x.dims()[0], out])
        } else if native && !stepwise::is_needed(&x, mlp.stacks()) {
            Tensor::from_dispatch(Dispatch::mlp(x.into_dispatch(), block(parts), out, *self))
        } else {
            Step::new(*self, native, None).block(x, &mlp.stacks(), None)
        })
    }
}

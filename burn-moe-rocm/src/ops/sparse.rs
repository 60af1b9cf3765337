use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::experts::{block, with_routed};
use super::router::bias_operand;
use super::{is_empty, stepwise};
use crate::error::require;
use crate::extension::{MoeOps, Prologue, Shared};
use crate::{Experts, Op, Ops, PreNorm, Result, Router, Routes, Weight, composable};

/// The residual stream, a block's result, and its routes.
type Outputs = (Tensor<2>, Tensor<2>, Routes);

/// The weights and settings of [`Ops::sparse_block`].
#[derive(Clone, Copy, Debug)]
pub struct SparseBlock<'a> {
    scorer: &'a Weight,
    bias: Option<&'a Tensor<1>>,
    mask: Option<&'a Tensor<1>>,
    router: Router,
    experts: &'a Experts,
    shared: Option<(&'a Experts, Option<&'a Weight>)>,
}

impl<'a> SparseBlock<'a> {
    /// A block with no shared expert. `scorer` is `[experts, in]`, and gives the logits that `router` chooses by.
    pub fn new(scorer: &'a Weight, router: Router, experts: &'a Experts) -> Self {
        Self { scorer, bias: None, mask: None, router, experts, shared: None }
    }

    /// Gives a sigmoid router its [selection bias](Ops::biased_route).
    #[must_use]
    pub fn with_bias(self, bias: &'a Tensor<1>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds `mask`, `[experts]`, to each token's logits. Minus infinity takes an expert out of the choice.
    #[must_use]
    pub fn with_mask(self, mask: &'a Tensor<1>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Adds a shared expert: a dense block that every token goes to, and its gate of one output if it has one.
    #[must_use]
    pub fn with_shared(self, expert: &'a Experts, gate: Option<&'a Weight>) -> Self {
        Self { shared: Some((expert, gate)), ..self }
    }
}

impl Ops {
    /// A whole mixture-of-experts block: [`linear`](Self::linear), [`route`](Self::route) and
    /// [`experts`](Self::experts), plus `r(mlp(x) · sigmoid(linear(x, gate)))` for a shared expert. For few tokens,
    /// a GPU takes three launches for it, shared expert or not. Returns the result and the routes.
    pub fn sparse_block(&self, x: Tensor<2>, weights: SparseBlock) -> Result<(Tensor<2>, Routes)> {
        if let Some(block) = self.native_block(&x, weights)? {
            let (_, result, routes) = block(x, Prologue::Absent);
            return Ok((result, routes));
        }
        let routes = self.block_routes(x.clone(), weights)?;
        let mut result = self.experts(x.clone(), weights.experts, &routes)?;
        if let Some((mlp, gate)) = weights.shared {
            result = result + self.shared_expert(x, mlp, gate)?;
        }
        Ok((result, routes))
    }

    /// The routes of a [`sparse_block`](Self::sparse_block), for a caller that runs its experts elsewhere.
    ///
    /// # Errors
    ///
    /// Those of [`linear`](Self::linear) and [`route`](Self::route), and if a mask has another length than the logits.
    pub fn block_routes(&self, x: Tensor<2>, weights: SparseBlock) -> Result<Routes> {
        let mut logits = self.linear(x, weights.scorer)?;
        if let Some(mask) = weights.mask {
            let ([_, experts], [length]) = (logits.dims(), mask.dims());
            require!(Op::Router(experts), length == experts, "there are {experts} experts, but a mask for {length}");
            logits = logits.clone() + mask.clone().cast(logits.dtype()).unsqueeze();
        }
        self.route_with(logits, weights.bias.cloned(), weights.router)
    }

    /// [`sparse_block`](Self::sparse_block) of a [`pre_norm`](Self::pre_norm), in no more launches. Returns its stream
    /// first.
    ///
    /// # Errors
    ///
    /// Those of the two.
    pub fn normed_sparse_block(&self, norm: PreNorm, weights: SparseBlock) -> Result<Outputs> {
        if self.is_prologue(&norm)
            && let Some(block) = self.native_block(&norm.stream, weights)?
        {
            let (x, prologue) = norm.into_operands();
            return Ok(block(x, prologue));
        }
        let (stream, x) = self.pre_norm(norm)?;
        self.sparse_block(x, weights).map(|(result, routes)| (stream, result, routes))
    }

    /// Checks a block against an input like `x`. Returns the call that runs it as one native op, if it can.
    fn native_block<'a>(
        &self,
        x: &Tensor<2>,
        SparseBlock { scorer, bias, mask, router, experts, shared }: SparseBlock<'a>,
    ) -> Result<Option<impl FnOnce(Tensor<2>, Prologue<Dispatch>) -> Outputs + use<'a>>> {
        let count = experts.count();
        let (mlp, gate) = shared.map_or((None, None), |(mlp, gate)| (Some(mlp), gate));
        let op = Op::GroupedGemm(count);
        let routed = experts.parts(op)?;
        let dense = mlp.map(|mlp| mlp.parts(op)).transpose()?;
        let out = routed[2].rows.count;
        let cached = experts.through_cache(&routed, &x.device());
        let others: Vec<_> = bias.iter().map(|bias| bias.device()).collect();
        let mut native = self.routes_natively(op, x, &routed, cached.is_some(), &others)? && !is_empty(x, &routed);
        let others = [
            ("the router's weight", count, Some(vec![scorer.whole()])),
            ("the shared expert", out, dense.map(Vec::from)),
            ("the shared expert's gate", 1, gate.map(|gate| vec![gate.whole()])),
        ];
        for (name, rows, parts) in others {
            let Some(parts) = parts else { continue };
            let [stacked, found, _] = parts[parts.len() - 1].dims();
            require!(op, [stacked, found] == [1, rows], "{name} has {stacked} × {found} outputs, not 1 × {rows}");
            native &= self.multiplies_natively(Op::Linear, x, &parts, &[])? && !is_empty(x, &parts);
        }
        router.check(count, bias)?;
        let stacks = experts.stacks().into_iter().chain(mlp.into_iter().flat_map(Experts::stacks));
        native &= mask.is_none() && !stepwise::is_needed(x, stacks.chain(gate).chain([scorer]));

        let ops = *self;
        let run = move |x: Tensor<2>, prologue| {
            let shared = match (dense, gate) {
                (Some(parts), Some(gate)) => Shared::Gated(block(parts), gate.whole().operand()),
                (Some(parts), None) => Shared::Plain(block(parts)),
                _ => Shared::Absent,
            };
            let (x, scorer, bias) = (x.into_dispatch(), scorer.whole().operand(), bias_operand(bias.cloned()));
            let (stream, result, ids, weights) = with_routed(routed, cached, |experts| {
                Dispatch::sparse_block(x, prologue, scorer, bias, experts, shared, router, out, ops)
            });
            let routes = Routes::new(Tensor::from_dispatch(ids), Tensor::from_dispatch(weights));
            (Tensor::from_dispatch(stream), Tensor::from_dispatch(result), routes)
        };
        Ok((native && x.dims()[0] * router.top_k <= i32::MAX as usize).then_some(run))
    }

    /// The shared expert's part of a [`sparse_block`](Self::sparse_block), for a caller that runs the rest elsewhere.
    pub fn shared_expert(&self, x: Tensor<2>, expert: &Experts, gate: Option<&Weight>) -> Result<Tensor<2>> {
        let result = self.mlp(x.clone(), expert)?;
        let Some(gate) = gate else { return Ok(result) };
        require!(Op::Linear, gate.dims()[1] == 1, "the shared expert's gate has {} outputs, not 1", gate.dims()[1]);
        Ok(composable::gated(result, self.linear(x, gate)?))
    }
}

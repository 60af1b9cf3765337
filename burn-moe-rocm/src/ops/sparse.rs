use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::experts::{block, with_routed};
use super::is_empty;
use crate::error::require;
use crate::extension::{MoeOps, Shared};
use crate::{Experts, Op, Ops, Result, Router, Routes, Weight, composable};

/// The weights and settings of [`Ops::sparse_block`].
#[derive(Clone, Copy, Debug)]
pub struct SparseBlock<'a> {
    scorer: &'a Weight,
    router: Router,
    experts: &'a Experts,
    shared: Option<(&'a Experts, Option<&'a Weight>)>,
}

impl<'a> SparseBlock<'a> {
    /// A block with no shared expert. `scorer` is `[experts, in]`, and gives the logits that `router` chooses by.
    pub fn new(scorer: &'a Weight, router: Router, experts: &'a Experts) -> Self {
        Self { scorer, router, experts, shared: None }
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
    /// a GPU takes four launches for it, shared expert or not. Returns the result and the routes.
    pub fn sparse_block(&self, x: Tensor<2>, weights: SparseBlock) -> Result<(Tensor<2>, Routes)> {
        let SparseBlock { scorer, router, experts, shared } = weights;
        let count = experts.count();
        let (mlp, gate) = shared.map_or((None, None), |(mlp, gate)| (Some(mlp), gate));
        let op = Op::GroupedGemm(count);
        let routed = experts.parts(op)?;
        let dense = mlp.map(|mlp| mlp.parts(op)).transpose()?;
        let out = routed[2].rows.count;
        let cached = experts.through_cache(&routed, &x.device());
        let mut native = self.routes_natively(op, &x, &routed, cached.is_some(), &[])? && !is_empty(&x, &routed);
        let others = [
            ("the router's weight", count, Some(vec![scorer.whole()])),
            ("the shared expert", out, dense.map(Vec::from)),
            ("the shared expert's gate", 1, gate.map(|gate| vec![gate.whole()])),
        ];
        for (name, rows, parts) in others {
            let Some(parts) = parts else { continue };
            let [stacked, found, _] = parts[parts.len() - 1].dims();
            require!(op, [stacked, found] == [1, rows], "{name} has {stacked} × {found} outputs, not 1 × {rows}");
            native &= self.multiplies_natively(Op::Linear, &x, &parts, &[])? && !is_empty(&x, &parts);
        }
        router.check(count)?;

        if native && x.dims()[0] * router.top_k <= i32::MAX as usize {
            let shared = match (dense, gate) {
                (Some(parts), Some(gate)) => Shared::Gated(block(parts), gate.whole().operand()),
                (Some(parts), None) => Shared::Plain(block(parts)),
                _ => Shared::Absent,
            };
            let x = x.into_dispatch();
            let scorer = scorer.whole().operand();
            let (result, ids, weights) = with_routed(routed, cached, |experts| {
                Dispatch::sparse_block(x, scorer, experts, shared, router, out, *self)
            });
            return Ok((
                Tensor::from_dispatch(result),
                Routes::new(Tensor::from_dispatch(ids), Tensor::from_dispatch(weights)),
            ));
        }
        let routes = self.route(self.linear(x.clone(), scorer)?, router)?;
        let mut result = self.experts(x.clone(), experts, &routes)?;
        if let Some(mlp) = mlp {
            result = result + self.shared_expert(x, mlp, gate)?;
        }
        Ok((result, routes))
    }

    /// The shared expert's part of a [`sparse_block`](Self::sparse_block), for a caller that runs the rest elsewhere.
    pub fn shared_expert(&self, x: Tensor<2>, expert: &Experts, gate: Option<&Weight>) -> Result<Tensor<2>> {
        let result = self.mlp(x.clone(), expert)?;
        let Some(gate) = gate else { return Ok(result) };
        require!(Op::Linear, gate.dims()[1] == 1, "the shared expert's gate has {} outputs, not 1", gate.dims()[1]);
        Ok(composable::gated(result, self.linear(x, gate)?))
    }
}

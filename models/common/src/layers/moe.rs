use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_moe_rocm::{Experts, Op, Ops, Router, Weight};

use super::{Branch, Input, Linear, Mlp};
use crate::importance::BlockTaps;
use crate::stage::{Block, sparse_block};
use crate::{Error, ExpertScores, Loader, Part, Result, State};

/// A sparse block: each token goes to the few experts that a linear router ranks highest, and to a
/// shared one if there is one.
#[derive(Module, Debug)]
pub struct Moe {
    gate: Linear,
    experts: Experts,
    shared_expert: Option<Mlp>,
    shared_expert_gate: Option<Linear>,
    /// The experts that the router may choose if not all, and what is added to its logits for that.
    #[module(skip)]
    allowed: Option<Vec<usize>>,
    mask: Option<Tensor<1>>,
    #[module(skip)]
    router: Router,
    #[module(skip)]
    ops: Ops,
    #[module(skip)]
    taps: BlockTaps,
}

impl Moe {
    /// Loads the router's `{gate}.weight`, of shape `[experts, hidden]`, and the routed experts through `experts`. The
    /// plan may leave those on the CPU.
    pub fn load(
        loader: &mut Loader,
        gate: &str,
        shape: [usize; 2],
        router: Router,
        experts: impl FnOnce(&mut Loader) -> Result<Experts>,
    ) -> Result<Self> {
        let experts = loader.routed(experts)?;
        loader.require(Op::Router(shape[0]))?;
        loader.activations(activations(router, shape[1]));
        let gate = Linear::load(loader, gate, shape)?;
        let (ops, taps) = (loader.ops(), loader.expert_taps());
        Ok(Self {
            gate,
            experts,
            shared_expert: None,
            shared_expert_gate: None,
            allowed: None,
            mask: None,
            router,
            ops,
            taps,
        })
    }

    /// Adds `expert(x)` for every token, times `sigmoid(gate(x))` if there is a gate, which has one output.
    #[must_use]
    pub fn with_shared(self, expert: Mlp, gate: Option<Linear>) -> Self {
        Self { shared_expert: Some(expert), shared_expert_gate: gate, ..self }
    }

    /// Itself, for [`Architecture::parts`](crate::Architecture::parts).
    pub fn parts(&mut self) -> Vec<Part<'_>> {
        vec![self.into()]
    }

    /// The weighted sum of each token's experts. If `state` keeps a trace, the routing is noted as that of `layer`.
    pub fn forward(&self, x: impl Into<Input>, layer: usize, state: &mut State) -> Result<Branch> {
        let x = x.into();
        state.trace_router_logits(layer, || self.gate.forward(x.clone()))?;
        let shared_gate = self.shared_expert_gate.as_ref().map(Linear::weight);
        let shared = self.shared_expert.as_ref().map(|mlp| (&mlp.weights, shared_gate));
        let (scorer, mask) = (self.gate.weight(), self.mask.as_ref());
        let block = Block { scorer, mask, router: self.router, experts: &self.experts, shared };
        self.shared_expert.iter().try_for_each(|mlp| mlp.taps.report(self.ops, &x, &mlp.weights, None))?;
        let (branch, routes) = sparse_block(self.ops, &x, &block)?;
        self.taps.report(self.ops, &x, &self.experts, Some(routes.ids()))?;
        state.trace_routes(layer, self.gate.weight().dims()[1], &routes);
        if let Some(scores) = state.trace.as_mut().and_then(|trace| trace.scores.as_mut()) {
            let at = scores.iter().position(|it| it.layer == layer).unwrap_or(scores.len());
            if at == scores.len() {
                scores.push(ExpertScores::new(layer, self.router.groups(), self.expert_count()));
            }
            scores[at].add(self.ops, &x.tensor()?, &self.experts, &routes)?;
        }
        Ok(branch)
    }
}

/// What changes to a loaded model need.
impl Moe {
    /// The router's, the routed stacks, and then the shared expert's.
    pub(crate) fn weights_mut(&mut self) -> Vec<&mut Weight> {
        let shared = self.shared_expert.iter_mut().flat_map(|mlp| mlp.weights.stacks_mut());
        let routed = [self.gate.weight_mut()].into_iter().chain(self.experts.stacks_mut());
        routed.chain(shared).chain(self.shared_expert_gate.as_mut().map(Linear::weight_mut)).collect()
    }

    pub(crate) fn is_fused(&self) -> bool {
        self.experts.stacks().len() == 2
    }

    pub(crate) fn expert_count(&self) -> usize {
        self.experts.count()
    }

    pub(crate) fn router(&self) -> Router {
        self.router
    }

    pub(crate) fn is_masked(&self) -> bool {
        self.allowed.is_some()
    }

    /// Returns the activations that a token then takes.
    pub(crate) fn set_top_k(&mut self, top_k: usize) -> Result<usize> {
        self.router.with_top_k(top_k).fits(self.expert_count())?;
        if let Some(count) = self.allowed.as_ref().map(Vec::len).filter(|&count| count < top_k) {
            return Err(Error::Request(format!("cannot choose {top_k} of the {count} experts that are not masked")));
        }
        self.router = self.router.with_top_k(top_k);
        Ok(activations(self.router, self.gate.weight().dims()[2]))
    }

    pub(crate) fn set_mask(&mut self, allowed: Option<&[usize]>) {
        self.allowed = allowed.map(Vec::from);
        self.mask = allowed.map(|allowed| {
            let mut mask = vec![f32::NEG_INFINITY; self.expert_count()];
            allowed.iter().for_each(|&expert| mask[expert] = 0.0);
            Tensor::from_data(mask.as_slice(), (&self.gate.weight().device(), DType::F32))
        });
    }

    /// Keeps only some experts. Returns how many of its [weights](Self::weights_mut) that has changed.
    pub(crate) fn keep(&mut self, kept: &[usize]) -> Result<usize> {
        self.router.fits(kept.len())?;
        *self.gate.weight_mut() = self.gate.weight().select_rows(kept)?;
        for stack in self.experts.stacks_mut() {
            *stack = stack.select_experts(kept)?;
        }
        let still = |allowed: &Vec<usize>| (0..kept.len()).filter(|&at| allowed.contains(&kept[at])).collect();
        let allowed: Option<Vec<usize>> = self.allowed.as_ref().map(still);
        self.set_mask(allowed.as_deref().filter(|allowed| allowed.len() < kept.len()));
        self.set_top_k(self.router.top_k())?;
        Ok(1 + self.experts.stacks().len())
    }
}

/// Each route has a result as wide as the input, and an inner value that is seldom wider.
fn activations(router: Router, hidden: usize) -> usize {
    2 * router.top_k() * hidden
}

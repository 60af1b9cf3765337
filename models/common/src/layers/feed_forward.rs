use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_rocm::{Experts, Op, Ops, Router};

use super::{Branch, Input, Linear};
use crate::importance::BlockTaps;
use crate::stage::{Block, sparse_block};
use crate::{Loader, Result, Role, State};

/// A dense SwiGLU block: `down(silu(gate(x)) · up(x))`.
#[derive(Module, Debug)]
pub struct Mlp {
    weights: Experts,
    #[module(skip)]
    ops: Ops,
    #[module(skip)]
    taps: BlockTaps,
}

impl Mlp {
    /// Loads `{name}.gate_proj`, `{name}.up_proj` and `{name}.down_proj`.
    pub fn load(loader: &mut Loader, name: &str, hidden: usize, width: usize) -> Result<Self> {
        let tap = |which| loader.tap(&format!("{name}.{which}.weight"));
        let taps = BlockTaps { inputs: vec![tap("gate_proj"), tap("up_proj")], down: tap("down_proj") };
        let mut matrix = |which, shape| loader.matrix(&format!("{name}.{which}.weight"), shape, Role::Dense);
        let (gate, up) = (matrix("gate_proj", [width, hidden])?, matrix("up_proj", [width, hidden])?);
        Ok(Self { weights: Experts::new(gate, up, matrix("down_proj", [hidden, width])?), ops: loader.ops(), taps })
    }

    /// Runs the block on each token of `[tokens, hidden]`.
    pub fn forward(&self, x: impl Into<Input>) -> Result<Tensor<2>> {
        let x = x.into();
        self.taps.report(self.ops, &x, &self.weights, None)?;
        Ok(self.ops.mlp(x.tensor()?, &self.weights)?)
    }
}

/// How a checkpoint stores a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExpertLayout {
    /// `gate_up_proj` and `down_proj`, each a stack.
    Fused,
    /// `{expert}.gate_proj.weight` and its siblings.
    Apart,
}

impl ExpertLayout {
    /// Loads `[experts, width, hidden]` experts from under `name`, in whichever layout they are there, and
    /// else in this one. Plain gate and up from safetensors become one stack either way, so that their records
    /// have one form. Others stay two, since each may have its own encoding or order of groups.
    pub fn load(self, loader: &mut Loader, name: &str, [count, width, hidden]: [usize; 3]) -> Result<Experts> {
        let (gate_up, down) = ([count, 2 * width, hidden], [count, hidden, width]);
        let fused = |which| format!("{name}.{which}");
        let half = [count, width, hidden];
        if loader.gguf().is_some() && !loader.has(&fused("gate_up_proj")) {
            let (gate, up) = (loader.stack(&fused("gate_proj"), half)?, loader.stack(&fused("up_proj"), half)?);
            return Ok(Experts::new(gate, up, loader.stack(&fused("down_proj"), down)?));
        } else if loader.has(&fused("gate_up_proj"))
            || self == Self::Fused && !loader.has(&format!("{name}.0.gate_proj.weight"))
        {
            let gate_up = loader.stack(&fused("gate_up_proj"), gate_up)?;
            return Ok(Experts::fused(gate_up, loader.stack(&fused("down_proj"), down)?));
        }
        Self::load_apart(loader, name, ["gate_proj", "up_proj", "down_proj"], half)
    }

    /// Loads `[experts, width, hidden]` experts that are stored one by one, as `{name}.{expert}.{gate}.weight` and the
    /// same for `up` and `down`. Mixtral calls those three `w1`, `w3` and `w2`.
    pub fn load_apart(
        loader: &mut Loader,
        name: &str,
        [gate, up, down]: [&str; 3],
        half @ [count, width, hidden]: [usize; 3],
    ) -> Result<Experts> {
        let apart = |expert, which| format!("{name}.{expert}.{which}.weight");
        if [gate, up].iter().any(|&which| loader.is_quantised(&apart(0, which))) {
            let mut stack = |which, shape| loader.stack_of(|expert| [apart(expert, which)], shape);
            return Ok(Experts::new(stack(gate, half)?, stack(up, half)?, stack(down, [count, hidden, width])?));
        }
        let gate_up = loader.stack_of(|expert| [apart(expert, gate), apart(expert, up)], [count, 2 * width, hidden])?;
        Ok(Experts::fused(gate_up, loader.stack_of(|expert| [apart(expert, down)], [count, hidden, width])?))
    }
}

/// A sparse block: each token goes to the few experts that a linear router ranks highest, and to a
/// shared one if there is one.
#[derive(Module, Debug)]
pub struct Moe {
    gate: Linear,
    experts: Experts,
    shared_expert: Option<Mlp>,
    shared_expert_gate: Option<Linear>,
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
        // Each route has a result as wide as the input, and an inner value that is seldom wider.
        loader.activations(2 * router.top_k() * shape[1]);
        let gate = Linear::load(loader, gate, shape)?;
        let (ops, taps) = (loader.ops(), loader.expert_taps());
        Ok(Self { gate, experts, shared_expert: None, shared_expert_gate: None, router, ops, taps })
    }

    /// Adds `expert(x)` for every token, times `sigmoid(gate(x))` if there is a gate, which has one output.
    #[must_use]
    pub fn with_shared(self, expert: Mlp, gate: Option<Linear>) -> Self {
        Self { shared_expert: Some(expert), shared_expert_gate: gate, ..self }
    }

    /// The weighted sum of each token's experts. If `state` keeps a trace, the routing is noted as that of `layer`.
    pub fn forward(&self, x: impl Into<Input>, layer: usize, state: &mut State) -> Result<Branch> {
        let x = x.into();
        state.trace_router_logits(layer, || self.gate.forward(x.clone()))?;
        let shared_gate = self.shared_expert_gate.as_ref().map(Linear::weight);
        let shared = self.shared_expert.as_ref().map(|mlp| (&mlp.weights, shared_gate));
        let block = Block { scorer: self.gate.weight(), router: self.router, experts: &self.experts, shared };
        self.shared_expert.iter().try_for_each(|mlp| mlp.taps.report(self.ops, &x, &mlp.weights, None))?;
        let (branch, routes) = sparse_block(self.ops, &x, &block)?;
        self.taps.report(self.ops, &x, &self.experts, Some(routes.ids()))?;
        state.trace_routes(layer, self.gate.weight().dims()[1], &routes);
        Ok(branch)
    }
}

/// The second half of a layer, in a model where only some layers have experts.
#[derive(Module, Debug)]
#[expect(clippy::large_enum_variant, reason = "Burn has no module for a box, and a model has few layers")]
#[non_exhaustive]
pub enum FeedForward {
    /// One MLP for all tokens.
    Dense(Mlp),
    /// A mixture of experts.
    Sparse(Moe),
}

impl FeedForward {
    /// Runs the dense or the sparse block on `[tokens, hidden]`.
    pub fn forward(&self, x: impl Into<Input>, layer: usize, state: &mut State) -> Result<Branch> {
        match self {
            Self::Dense(mlp) => mlp.forward(x).map(Branch::from),
            Self::Sparse(moe) => moe.forward(x, layer, state),
        }
    }
}

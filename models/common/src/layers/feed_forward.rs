use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_rocm::{Experts, Ops};

use super::{Branch, Input, Moe};
use crate::importance::BlockTaps;
use crate::{Loader, Part, Result, Role, State};

/// A dense SwiGLU block: `down(silu(gate(x)) · up(x))`.
#[derive(Module, Debug)]
pub struct Mlp {
    pub(super) weights: Experts,
    #[module(skip)]
    ops: Ops,
    #[module(skip)]
    pub(super) taps: BlockTaps,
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

    /// Its weights, for [`Architecture::parts`](crate::Architecture::parts).
    pub fn parts(&mut self) -> Vec<Part<'_>> {
        self.weights.stacks_mut().into_iter().map(Part::from).collect()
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
    /// Those of the dense or the sparse block, for [`Architecture::parts`](crate::Architecture::parts).
    pub fn parts(&mut self) -> Vec<Part<'_>> {
        match self {
            Self::Dense(mlp) => mlp.parts(),
            Self::Sparse(moe) => moe.parts(),
        }
    }

    /// Runs the dense or the sparse block on `[tokens, hidden]`.
    pub fn forward(&self, x: impl Into<Input>, layer: usize, state: &mut State) -> Result<Branch> {
        match self {
            Self::Dense(mlp) => mlp.forward(x).map(Branch::from),
            Self::Sparse(moe) => moe.forward(x, layer, state),
        }
    }
}

//! Changing a model that has been built: adapters, the choice of experts, and writing the result back.
//!
//! An architecture lists its [`Part`]s. The plan knows the tensor behind each, and so its name and layer.

mod experts;
mod export;
mod lora;
mod peft;

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use burn_moe_rocm::Weight;
pub use experts::{ExpertSet, mask, prune, set_top_k};
pub use export::Changes;
pub use lora::{LoraConfig, apply_lora};
pub use peft::save_lora;
pub(crate) use peft::{has_experts, load_lora};

use crate::layers::Moe;
use crate::{Architecture, Error, Plan, Result};

/// A weight or a sparse block of a model, lent out to be changed. Each layer has a method that lists its own.
#[derive(Debug)]
pub struct Part<'a>(Kind<'a>);

#[derive(Debug)]
enum Kind<'a> {
    Weight(&'a mut Weight),
    Sparse(&'a mut Moe),
}

impl<'a> From<&'a mut Weight> for Part<'a> {
    fn from(weight: &'a mut Weight) -> Self {
        Self(Kind::Weight(weight))
    }
}

impl<'a> From<&'a mut Moe> for Part<'a> {
    fn from(block: &'a mut Moe) -> Self {
        Self(Kind::Sparse(block))
    }
}

/// Where each of a model's parameters is among its plan's tensors. Records change their ids, but not their order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Labels {
    /// For the weights of each part. Those of a sparse block start with its router's and its routed stacks.
    parts: Vec<Vec<Option<usize>>>,
    /// For each float parameter of one dimension.
    small: Vec<Option<usize>>,
}

impl<'a> Part<'a> {
    fn into_weights(self) -> Vec<&'a mut Weight> {
        match self.0 {
            Kind::Weight(weight) => vec![weight],
            Kind::Sparse(block) => block.weights_mut(),
        }
    }
}

/// Calls a function with each float parameter of one dimension.
struct Small<F>(F);

impl<F: FnMut(ParamId, &dyn Fn() -> Tensor<1>)> ModuleVisitor for Small<F> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if D == 1 {
            (self.0)(param.id, &|| param.transform_for_save().val().reshape([-1]));
        }
    }
}

impl Labels {
    /// Labels a model that has just been built with `plan`.
    pub fn of(model: &mut impl Architecture, plan: &Plan) -> Self {
        let known: std::collections::HashMap<_, _> =
            plan.tensors.iter().enumerate().filter_map(|(index, it)| Some((it.origin.param?, index))).collect();
        let mut small = Vec::new();
        model.visit(&mut Small(|id, _: &dyn Fn() -> Tensor<1>| small.push(known.get(&id).copied())));
        let label = |part: Part| part.into_weights().iter().map(|weight| known.get(&weight.id()).copied()).collect();
        Self { parts: model.parts().into_iter().map(label).collect(), small }
    }
}

/// The model's parts with their labels, unless it has left one out.
fn parts<'a>(model: &'a mut impl Architecture, plan: &Plan) -> Result<Vec<(Part<'a>, Vec<Option<usize>>)>> {
    let Labels { parts, small } = &plan.labels;
    let listed: std::collections::HashSet<usize> = parts.iter().flatten().chain(small).flatten().copied().collect();
    let mut tensors = plan.tensors.iter().enumerate();
    if let Some((_, tensor)) = tensors.find(|(index, it)| it.origin.param.is_some() && !listed.contains(index)) {
        let name = &tensor.origin.names[0];
        return Err(Error::Request(format!(
            "the model cannot be changed, since `Architecture::parts` leaves out {name}"
        )));
    }
    Ok(model.parts().into_iter().zip(parts.iter().cloned()).collect())
}

/// One of a model's weights.
struct Labelled<'a> {
    weight: &'a mut Weight,
    /// Its index among the plan's tensors.
    tensor: usize,
    /// For a router, nothing; for a stack of routed experts, the projections that it holds. `None` for all others.
    in_block: Option<&'static [&'static str]>,
}

fn weights<'a>(model: &'a mut impl Architecture, plan: &Plan) -> Result<Vec<Labelled<'a>>> {
    let mut all = Vec::new();
    for (part, labels) in parts(model, plan)? {
        let roles: &[&[&str]] = match &part.0 {
            Kind::Weight(_) => &[],
            Kind::Sparse(block) if block.is_fused() => &[&[], &["gate_proj", "up_proj"], &["down_proj"]],
            Kind::Sparse(_) => &[&[], &["gate_proj"], &["up_proj"], &["down_proj"]],
        };
        for (nth, (weight, label)) in part.into_weights().into_iter().zip(labels).enumerate() {
            all.extend(label.map(|tensor| Labelled { weight, tensor, in_block: roles.get(nth).copied() }));
        }
    }
    Ok(all)
}

/// A sparse block, its layer, and the labels of its weights.
struct Sparse<'a> {
    block: &'a mut Moe,
    layer: usize,
    tensors: Vec<Option<usize>>,
}

fn sparse_blocks<'a>(model: &'a mut impl Architecture, plan: &Plan) -> Result<Vec<Sparse<'a>>> {
    let sparse = |(part, tensors): (Part<'a>, Vec<Option<usize>>)| match part.0 {
        Kind::Sparse(block) => Some(Sparse { block, layer: plan.tensors[tensors[0]?].layer()?, tensors }),
        Kind::Weight(_) => None,
    };
    Ok(parts(model, plan)?.into_iter().filter_map(sparse).collect())
}

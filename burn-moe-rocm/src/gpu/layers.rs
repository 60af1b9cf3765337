//! Layers of several products, in as few launches as their dependencies allow.

use burn::backend::TensorMetadata;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;

use super::gemm::{self, Addend, Epilogue, FEW_TOKENS, Product, Routing, multiply, multiply_choosing, multiply_normed};
use super::launch::empty;
use super::router::Choice;
use super::store;
use super::stored::Stored;
use crate::extension::{Block, Operand, Prologue, Routed, Shared};
use crate::{Ops, Router};

type Weight = Operand<CubeBackend>;

/// The product `x·Wᵀ` for each route, not yet launched.
pub fn plain<'a>(routing: &'a Routing, x: &CubeTensor, weight: Weight, ops: Ops) -> Product<'a> {
    routing.product(x.clone(), vec![Stored::weight(weight, ops.relaxed)], Epilogue::Plain)
}

fn swiglu<'a>(routing: &'a Routing, x: &CubeTensor, gate_up: [Weight; 2], ops: Ops) -> Product<'a> {
    routing.product(x.clone(), gate_up.map(|weight| Stored::weight(weight, ops.relaxed)).into(), Epilogue::SwiGlu)
}

/// The routing of `ids`, and the gate, up and down that it reads. Cached experts are first brought into slots.
fn routed(x: &CubeTensor, ids: CubeTensor, experts: Routed<CubeBackend>, ops: Ops) -> (Routing, [Stored; 3]) {
    match experts {
        Routed::Resident(Block { gate, up, down }) => {
            let weights = [gate, up, down].map(|weight| Stored::weight(weight, ops.relaxed));
            (Routing::routed(x, ids, weights[0].experts, ops), weights)
        }
        Routed::Cached(block) => {
            let (weights, slots) = store::admit(&block, ids, ops.relaxed);
            (Routing::routed(x, slots, block.cache.plan().layers[block.tenant.layer].experts(), ops), weights)
        }
    }
}

/// Some products of a normalised input.
struct Normed {
    /// The input with any branch added.
    stream: CubeTensor,
    /// The norm, if it was asked for or had a launch of its own.
    x: Option<CubeTensor>,
    results: Vec<CubeTensor>,
}

/// Launches the `products` of an input's norm, with the norm inside their launch if it can be.
fn after_norm<'a>(
    x: CubeTensor,
    prologue: Prologue<CubeBackend>,
    keeps_norm: bool,
    products: impl Fn(&CubeTensor) -> Vec<Product<'a>>,
) -> Normed {
    let (gain, epsilon, branch) = match &prologue {
        Prologue::Absent => return Normed { results: multiply(&products(&x)), stream: x.clone(), x: Some(x) },
        Prologue::Norm(gain, epsilon) => (gain, *epsilon, None),
        Prologue::AddNorm(gain, epsilon, branch, scale) => (gain, *epsilon, Some((branch, *scale))),
    };
    if x.shape()[0] <= FEW_TOKENS {
        let new = || empty(&x, x.shape(), x.dtype);
        let added = branch.map(|(branch, scale)| (into_contiguous(branch.clone()), scale, new()));
        let fused =
            gemm::Prologue { added, gain: into_contiguous(gain.clone()), epsilon, normed: keeps_norm.then(new) };
        if let Some(results) = multiply_normed(&products(&x), &fused) {
            return Normed { stream: fused.added.map_or(x, |(.., sum)| sum), x: fused.normed, results };
        }
    }
    let (stream, x) = prologue.run(x);
    Normed { stream, results: multiply(&products(&x)), x: Some(x) }
}

/// The prologue's sum, and its norm times each weight.
pub fn linears(
    x: CubeTensor,
    prologue: Prologue<CubeBackend>,
    weights: impl Iterator<Item = Weight>,
    ops: Ops,
) -> (CubeTensor, Vec<CubeTensor>) {
    let routing = Routing::dense(&x, ops);
    let weights: Vec<_> = weights.map(|weight| Stored::weight(weight, ops.relaxed)).collect();
    let Normed { stream, results, .. } = after_norm(x, prologue, false, |x| {
        weights.iter().map(|weight| routing.product(x.clone(), vec![weight.clone()], Epilogue::Plain)).collect()
    });
    (stream, results)
}

pub fn mlp(x: CubeTensor, Block { gate, up, down }: Block<CubeBackend>, ops: Ops) -> CubeTensor {
    let routing = Routing::dense(&x, ops);
    plain(&routing, &swiglu(&routing, &x, [gate, up], ops).launch(), down, ops).launch()
}

/// A layer of SwiGLU experts. Route weights scale the gate and up products if `on_input`, otherwise the down product.
pub fn experts(
    x: CubeTensor,
    experts: Routed<CubeBackend>,
    [ids, route_weights]: [CubeTensor; 2],
    on_input: bool,
    ops: Ops,
) -> CubeTensor {
    let (first, second) = if on_input { (Some(route_weights), None) } else { (None, Some(route_weights)) };
    let (routing, [gate, up, down]) = routed(&x, ids, experts, ops);
    let inner = routing.product(x, vec![gate, up], Epilogue::SwiGlu).weighted(first).launch();
    routing.product(inner, vec![down], Epilogue::Combine).weighted(second).launch()
}

/// A whole MoE block: router, routed experts and any shared expert. The shared expert runs one step ahead of the routed
/// ones, beside the router and then beside their gate and up. So with few tokens it adds no launch. Returns the
/// prologue's sum, the result, the ids and the route weights.
pub fn sparse_block(
    x: CubeTensor,
    prologue: Prologue<CubeBackend>,
    (scorer, bias, router): (Weight, Option<CubeTensor>, Router),
    experts: Routed<CubeBackend>,
    shared: Shared<CubeBackend>,
    ops: Ops,
) -> (CubeTensor, CubeTensor, CubeTensor, CubeTensor) {
    let dense = Routing::dense(&x, ops);
    let stored = |weight| Stored::weight(weight, ops.relaxed);
    let (shared, shared_gate) = shared.into_parts();
    let (gate_up, shared_down) = shared.map(|block| ([block.gate, block.up], block.down)).unzip();

    let mut firsts = vec![(vec![stored(scorer)], Epilogue::Plain)];
    firsts.extend(gate_up.map(|weights| (weights.map(stored).into(), Epilogue::SwiGlu)));
    firsts.extend(shared_gate.map(|weight| (vec![stored(weight)], Epilogue::Plain)));
    let Normed { stream, x, results: early } = after_norm(x, prologue, true, |x| {
        firsts.iter().map(|(weights, epilogue)| dense.product(x.clone(), weights.clone(), *epilogue)).collect()
    });
    let x = x.expect("the norm was asked for");

    // A cache needs the ids before any expert is read.
    let choice = Choice::new(early[0].clone(), bias, router);
    let is_cached = matches!(experts, Routed::Cached(_));
    if is_cached {
        choice.launch();
    }
    let (routed, [gate, up, down]) = routed(&x, choice.ids.clone(), experts, ops);
    let mut products = vec![routed.product(x, vec![gate, up], Epilogue::SwiGlu)];
    products.extend(shared_down.map(|weight| plain(&dense, &early[1], weight, ops)));
    let late = if is_cached { multiply(&products) } else { multiply_choosing(&products, &choice) };

    let addend = late.get(1).map(|values| Addend { values: values.clone(), gate: early.get(2).cloned() });
    let combined = routed.product(late[0].clone(), vec![down], Epilogue::Combine);
    let out = combined.weighted(Some(choice.weights.clone())).plus(addend).launch();
    (stream, out, choice.ids, choice.weights)
}

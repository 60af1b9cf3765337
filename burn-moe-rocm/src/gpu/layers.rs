//! Layers of several products, in as few launches as their dependencies allow.

use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use super::gemm::{Addend, Epilogue, Product, Routing, multiply};
use super::stored::Stored;
use super::{router, store};
use crate::extension::{Block, Operand, Routed, Shared};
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

pub fn linears<const N: usize>(x: CubeTensor, weights: [Weight; N], ops: Ops) -> [CubeTensor; N] {
    let routing = Routing::dense(&x, ops);
    let results = multiply(&weights.map(|weight| plain(&routing, &x, weight, ops)));
    std::array::from_fn(|index| results[index].clone())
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
/// ones, beside the router and then beside their gate and up. So with few tokens it adds no launch. Returns the result,
/// the ids and the route weights.
pub fn sparse_block(
    x: CubeTensor,
    scorer: Weight,
    experts: Routed<CubeBackend>,
    shared: Shared<CubeBackend>,
    router: Router,
    ops: Ops,
) -> (CubeTensor, CubeTensor, CubeTensor) {
    let dense = Routing::dense(&x, ops);
    let (shared, shared_gate) = shared.into_parts();
    let (gate_up, shared_down) = shared.map(|block| ([block.gate, block.up], block.down)).unzip();

    let mut products = vec![plain(&dense, &x, scorer, ops)];
    products.extend(gate_up.map(|weights| swiglu(&dense, &x, weights, ops)));
    products.extend(shared_gate.map(|weight| plain(&dense, &x, weight, ops)));
    let early = multiply(&products);
    let (ids, route_weights) = router::launch(early[0].clone(), router);

    let (routed, [gate, up, down]) = routed(&x, ids.clone(), experts, ops);
    let mut products = vec![routed.product(x, vec![gate, up], Epilogue::SwiGlu)];
    products.extend(shared_down.map(|weight| plain(&dense, &early[1], weight, ops)));
    let late = multiply(&products);

    let addend = late.get(1).map(|values| Addend { values: values.clone(), gate: early.get(2).cloned() });
    let out = routed
        .product(late[0].clone(), vec![down], Epilogue::Combine)
        .weighted(Some(route_weights.clone()))
        .plus(addend)
        .launch();
    (out, ids, route_weights)
}

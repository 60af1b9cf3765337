use burn::tensor::activation::silu;
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};

use super::widen;
use crate::Routes;
use crate::weight::Part;

/// `r((x·Wᵀ)·scale)` for one expert, with one scale for each row of `x`.
fn project(x: Tensor<2>, part: Part, expert: usize, scale: Option<Tensor<2>>) -> Tensor<2> {
    let dtype = x.dtype();
    let product = widen(x).matmul(widen(part.matrix(expert).cast(dtype)).transpose());
    match scale {
        Some(scale) => product.clone() * scale.cast(product.dtype()),
        None => product,
    }
    .cast(dtype)
}

fn swiglu_block(x: Tensor<2>, [gate, up, down]: [Part; 3], expert: usize, scales: [Option<Tensor<2>>; 2]) -> Tensor<2> {
    let dtype = x.dtype();
    let [on_input, on_output] = scales;
    let g = project(x.clone(), gate, expert, on_input.clone());
    let u = project(x, up, expert, on_input);
    let a = (widen(silu(widen(g)).cast(dtype)) * widen(u)).cast(dtype);
    project(a, down, expert, on_output)
}

/// Calls `run(expert, its tokens, its routes)` for every expert that has any, and gathers the
/// results as `[tokens, top_k, out]`. Routes that name no expert stay zero.
fn by_expert(
    x: Tensor<2>,
    ids: Tensor<2, Int>,
    [experts, out, _]: [usize; 3],
    run: impl Fn(usize, Tensor<2>, Tensor<1, Int>) -> Tensor<2>,
) -> Tensor<3> {
    let [tokens, top_k] = ids.dims();
    let device = x.device();
    let dtype = x.dtype();
    let mut groups = vec![Vec::new(); experts];
    for (route, id) in ids.into_data().iter::<i64>().enumerate() {
        if let Some(group) = usize::try_from(id).ok().and_then(|id| groups.get_mut(id)) {
            group.push(route as i32);
        }
    }
    let mut results = widen(Tensor::<2>::zeros([tokens * top_k, out], (&device, dtype)));
    for (expert, routes) in groups.iter().enumerate().filter(|(_, routes)| !routes.is_empty()) {
        let upload = |indices: &[i32]| Tensor::<1, Int>::from_data(indices, (&device, DType::I32));
        let rows: Vec<i32> = routes.iter().map(|route| route / top_k as i32).collect();
        let result = run(expert, x.clone().select(0, upload(&rows)), upload(routes));
        results = results.select_assign(0, upload(routes), widen(result), IndexingUpdateOp::Add);
    }
    results.reshape([tokens, top_k, out])
}

pub fn linear(x: Tensor<2>, weight: Part) -> Tensor<2> {
    project(x, weight, 0, None)
}

pub fn mlp(x: Tensor<2>, parts: [Part; 3]) -> Tensor<2> {
    swiglu_block(x, parts, 0, [None, None])
}

pub fn grouped_gemm(x: Tensor<2>, weight: Part, ids: Tensor<2, Int>) -> Tensor<3> {
    let dtype = x.dtype();
    by_expert(x, ids, weight.dims(), |expert, x, _| project(x, weight, expert, None)).cast(dtype)
}

pub fn experts(x: Tensor<2>, parts: [Part; 3], routes: &Routes) -> Tensor<2> {
    let dtype = x.dtype();
    let [tokens, top_k] = routes.ids.dims();
    let weights = routes.weights().reshape([tokens * top_k, 1]);
    let results = by_expert(x, routes.ids(), parts[2].dims(), |expert, x, chosen| {
        let weights = Some(weights.clone().select(0, chosen));
        swiglu_block(x, parts, expert, if routes.on_input { [weights, None] } else { [None, weights] })
    });
    let of_rank = |rank| results.clone().narrow(1, rank, 1);
    (1..top_k).fold(of_rank(0), |sum, next| sum + of_rank(next)).squeeze_dim(1).cast(dtype)
}

pub fn embedding(ids: Tensor<1, Int>, table: Part) -> Tensor<2> {
    let known = ids.clone().clamp(0, table.rows.count as i64 - 1);
    let rows = table.matrix(0).select(0, known.clone()).cast(table.weight.dtype());
    let unknown = known.not_equal(ids).unsqueeze_dim::<2>(1).expand(rows.dims());
    rows.mask_fill(unknown, 0)
}

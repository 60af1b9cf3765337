use burn::tensor::activation::silu;
use burn::tensor::{DType, Int, Tensor};

use super::widen;
use crate::Routes;
use crate::weight::Part;

/// The most weights that one batched product widens.
const BATCH: usize = 1 << 26;

pub fn linear(x: Tensor<2>, weight: Part) -> Tensor<2> {
    let dtype = x.dtype();
    widen(x).matmul(widen(weight.matrix().cast(dtype)).transpose()).cast(dtype)
}

/// Each row times its weight, not rounded.
pub fn weighted(rows: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
    let rows = widen(rows);
    let weights = weights.reshape([rows.dims()[0], 1]).cast(rows.dtype());
    rows * weights
}

/// `r((x·Wᵀ)·weight)` as `[routes, out]`, where `x` has a row for each token or for each route. Routes that name no
/// expert give zeros.
///
/// Each expert's routes are cut into tiles of the mean number, and the tiles are multiplied as a batch. So the work,
/// and that of the gradient, grows only with the routes and with the experts that they name.
pub fn grouped(x: Tensor<2>, part: Part, ids: Tensor<2, Int>, weights: Option<Tensor<2>>) -> Tensor<2> {
    let ([experts, out, depth], device, dtype) = (part.dims(), x.device(), x.dtype());
    let routes = ids.shape().num_elements();
    let mut by_expert = vec![Vec::new(); experts];
    for (route, id) in ids.into_data().iter::<i64>().enumerate() {
        if let Some(own) = usize::try_from(id).ok().and_then(|id| by_expert.get_mut(id)) {
            own.push(route);
        }
    }
    let size = routes.div_ceil(by_expert.iter().filter(|own| !own.is_empty()).count().max(1));
    let tiles: Vec<(usize, &[usize])> = by_expert
        .iter()
        .enumerate()
        .flat_map(|(expert, own)| own.chunks(size).map(move |tile| (expert, tile)))
        .collect();

    let upload = |indices: Vec<usize>| {
        let indices: Vec<i32> = indices.into_iter().map(|index| index as i32).collect();
        Tensor::<1, Int>::from_data(indices.as_slice(), (&device, DType::I32))
    };
    let (routes_per_row, x, matrices) = (routes / x.dims()[0], widen(x), part.matrices());
    let weights = weights.map(|weights| weights.reshape([routes, 1]));
    // Row 0 is for the routes that have no expert.
    let mut results = vec![Tensor::zeros([1, out], (&device, x.dtype()))];
    for batch in tiles.chunks((BATCH / (out * depth)).max(1)) {
        let padded: Vec<usize> = batch.iter().flat_map(|(_, tile)| tile.iter().copied().cycle().take(size)).collect();
        let rows = x.clone().select(0, upload(padded.iter().map(|route| route / routes_per_row).collect()));
        let stack = widen(matrices(&batch.iter().map(|&(expert, _)| expert).collect::<Vec<_>>()).cast(dtype));
        let products = rows.reshape([batch.len(), size, depth]).matmul(stack.swap_dims(1, 2)).flatten(0, 1);
        results.push(match &weights {
            Some(weights) => weighted(products, weights.clone().select(0, upload(padded))),
            None => products,
        });
    }
    let mut places = vec![0; routes];
    for (index, (_, tile)) in tiles.iter().enumerate() {
        tile.iter().zip(1 + index * size..).for_each(|(&route, place)| places[route] = place);
    }
    Tensor::cat(results, 0).select(0, upload(places)).cast(dtype)
}

/// `r(r(silu(gate))·up)`, where each row is a gate and then an up.
pub fn swiglu(x: Tensor<2>) -> Tensor<2> {
    let (dtype, width) = (x.dtype(), x.dims()[1] / 2);
    let [gate, up] = [0, width].map(|first| widen(x.clone().narrow(1, first, width)));
    (widen(silu(gate).cast(dtype)) * up).cast(dtype)
}

/// Adds up each token's `top_k` rows, in their order.
pub fn combine(rows: Tensor<2>, top_k: usize) -> Tensor<2> {
    let ([routes, width], dtype) = (rows.dims(), rows.dtype());
    let rows = widen(rows).reshape([routes / top_k, top_k, width]);
    let of_rank = |rank| rows.clone().narrow(1, rank, 1);
    (1..top_k).fold(of_rank(0), |sum, next| sum + of_rank(next)).squeeze_dim(1).cast(dtype)
}

pub fn experts(x: Tensor<2>, [gate, up, down]: [Part; 3], routes: &Routes) -> Tensor<2> {
    let [on_input, on_output] = [true, false].map(|side| (routes.on_input == side).then(|| routes.weights()));
    let halves = [gate, up].map(|part| grouped(x.clone(), part, routes.ids(), on_input.clone()));
    combine(grouped(swiglu(Tensor::cat(halves.into(), 1)), down, routes.ids(), on_output), routes.ids.dims()[1])
}

pub fn embedding(ids: Tensor<1, Int>, table: Part) -> Tensor<2> {
    let known = ids.clone().clamp(0, table.rows.count as i64 - 1);
    let rows = table.matrix().select(0, known.clone()).cast(table.weight.dtype());
    let unknown = known.not_equal(ids).unsqueeze_dim::<2>(1).expand(rows.dims());
    rows.mask_fill(unknown, 0)
}

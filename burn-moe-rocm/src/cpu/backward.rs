//! The products and the activation of a backward pass.

use rayon::prelude::*;

use super::gemm::Routing;
use super::matrix::Matrix;
use super::product::product;
use super::simd;
use super::stack::Stack;
use super::threads::share;
use crate::pages;

/// The rows that a task writes, and those that it sums over at a time: few enough to stay in the L2 cache.
const ROWS: usize = 128;

/// The row of `values` that each route reads. There is one for each token or for each route.
fn rows_of<'a>(values: &'a [f32], width: usize, routing: &Routing) -> impl Fn(usize) -> &'a [f32] + use<'a> {
    let routes_per_row = routing.routes / (values.len() / width);
    move |route| &values[route / routes_per_row * width..][..width]
}

/// Adds `left · rows` to `out`, or sets it to that if `is_first`.
fn accumulate(left: &[&[f32]], rows: Matrix, out: &mut [&mut [f32]], is_first: bool) {
    if is_first {
        return product(left, rows.transposed(), out);
    }
    let mut part = vec![0.0; out.len() * rows.depth];
    product(left, rows.transposed(), &mut part.chunks_mut(rows.depth).collect::<Vec<_>>());
    out.iter_mut().zip(part.chunks(rows.depth)).for_each(|(out, part)| simd::add_scaled(out, part, 1.0));
}

/// `upstream · W` for every route.
pub fn input_gradient(upstream: &[f32], weight: &Stack, routing: &Routing) -> Vec<f32> {
    let (rows, depth) = (weight.rows.count, weight.depth);
    let upstream = rows_of(upstream, rows, routing);
    let mut out = pages::zeroed(routing.routes * depth);
    let mut unassigned: Vec<_> = out.chunks_mut(depth).collect();
    let size = routing.routes.div_ceil(rayon::current_num_threads()).min(ROWS);
    let mut tasks = Vec::new();
    for (expert, routes) in routing.by_expert.iter().enumerate() {
        for routes in routes.chunks(size) {
            let out: Vec<_> = routes.iter().map(|&route| std::mem::take(&mut unassigned[route])).collect();
            tasks.push((expert, routes, out));
        }
    }
    share(tasks, |(expert, routes, mut out)| {
        let mut panel = Vec::new();
        for first in (0..rows).step_by(ROWS) {
            let count = ROWS.min(rows - first);
            let left: Vec<_> = routes.iter().map(|&route| &upstream(route)[first..][..count]).collect();
            accumulate(&left, weight.plain_rows(expert, first, count, &mut panel), &mut out, first == 0);
        }
    });
    out
}

/// `upstreamᵀ · x` over each expert's routes, in their order, as `[experts, rows, depth]`.
pub fn weight_gradient(upstream: &[f32], x: &[f32], [rows, depth]: [usize; 2], routing: &Routing) -> Vec<f32> {
    let (upstream, x) = (rows_of(upstream, rows, routing), rows_of(x, depth, routing));
    let mut out = pages::zeroed(routing.by_expert.len() * rows * depth);
    let experts = out.chunks_mut(rows * depth).zip(&routing.by_expert);
    let tasks = experts
        .flat_map(|(out, routes)| out.chunks_mut(ROWS * depth).zip((0..).step_by(ROWS)).map(move |it| (it, routes)));
    share(tasks.collect(), |((out, first), routes)| {
        let mut out: Vec<_> = out.chunks_mut(depth).collect();
        for (nth, routes) in routes.chunks(ROWS).enumerate() {
            let inputs = routes.iter().map(|&route| x(route)).collect::<Vec<_>>().concat();
            let mut columns = vec![0.0; out.len() * routes.len()];
            for (at, &route) in routes.iter().enumerate() {
                let values = upstream(route)[first..].iter();
                columns[at..].iter_mut().step_by(routes.len()).zip(values).for_each(|(to, &value)| *to = value);
            }
            let left: Vec<_> = columns.chunks(routes.len()).collect();
            accumulate(&left, Matrix::of_values(&inputs, depth), &mut out, nth == 0);
        }
    });
    out
}

/// See [`MoeOps::swiglu_backward`](crate::extension::MoeOps::swiglu_backward).
pub fn swiglu(x: &[f32], upstream: &[f32], weights: &[f32]) -> [Vec<f32>; 3] {
    let width = upstream.len() / weights.len();
    let (mut of_x, mut weighted) = (pages::zeroed(x.len()), pages::zeroed(upstream.len()));
    let inputs = (x.par_chunks(2 * width), upstream.par_chunks(width), weights);
    let rows = (inputs, of_x.par_chunks_mut(2 * width), weighted.par_chunks_mut(width)).into_par_iter();
    let of_weights = rows.with_min_len(64).map(|((x, upstream, &weight), of_x, weighted)| {
        let ((gate, up), (of_gate, of_up)) = (x.split_at(width), of_x.split_at_mut(width));
        of_gate.copy_from_slice(gate);
        simd::sigmoid(of_gate);
        for at in 0..width {
            let (sigmoid, scaled) = (of_gate[at], weight * upstream[at]);
            let silu = gate[at] * sigmoid;
            of_gate[at] = scaled * up[at] * (sigmoid + silu * (1.0 - sigmoid));
            of_up[at] = scaled * silu;
            weighted[at] = silu * up[at];
        }
        let mut of_weight = [0.0];
        product(&[upstream], Matrix::of_values(weighted, width), &mut [&mut of_weight]);
        weighted.iter_mut().for_each(|value| *value *= weight);
        of_weight[0]
    });
    let of_weights = of_weights.collect();
    [of_x, weighted, of_weights]
}

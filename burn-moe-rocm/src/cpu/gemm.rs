//! Grouped GEMM on the CPU: routes are sorted by expert, and blocks of each expert's rows dealt out to threads.

use rayon::prelude::*;

use super::simd;
use super::stack::{Activations, Stack};
use super::threads::share;
use crate::pages;

/// Weight rows in one task: few enough to stay in the L2 cache while all its inputs pass over them.
const ROWS: usize = 64;
/// Where a row takes fewer multiplications, a task gets more rows. Else threads would queue for their next task.
const ROW_WORK: usize = 2048;
/// Where memory sets the pace, tasks grow until each thread has this many. Every task starts with nothing prefetched.
const TASKS_PER_THREAD: usize = 12;
/// The same for packed rows with many inputs. Such rows are read once, so they need not stay in the cache, but the
/// tasks are long, and a thread may have to wait for another's last.
const PACKED_TASKS_PER_THREAD: usize = 64;
const MOST_PACKED_ROWS: usize = 256;

/// The routes that each expert serves. A route is a token's index times `top_k`, plus its top-k rank.
pub struct Routing {
    pub routes: usize,
    pub by_expert: Vec<Vec<usize>>,
}

impl Routing {
    pub fn dense(tokens: usize) -> Self {
        Self { routes: tokens, by_expert: vec![(0..tokens).collect()] }
    }

    pub fn sorted(ids: &[i32], experts: usize) -> Self {
        let mut by_expert = vec![Vec::new(); experts];
        for (route, &id) in ids.iter().enumerate() {
            if let Some(routes) = usize::try_from(id).ok().and_then(|id| by_expert.get_mut(id)) {
                routes.push(route);
            }
        }
        Self { routes: ids.len(), by_expert }
    }

    fn rows_per_task(&self, weight: &Stack) -> usize {
        let most_routes = self.by_expert.iter().map(Vec::len).fold(1, usize::max);
        let experts = self.by_expert.iter().filter(|routes| !routes.is_empty()).count();
        let blocks_per_thread = experts * weight.rows.count / ROWS / rayon::current_num_threads();
        let grown = match most_routes {
            1 => blocks_per_thread / TASKS_PER_THREAD,
            _ if weight.is_packed() => (blocks_per_thread / PACKED_TASKS_PER_THREAD).min(MOST_PACKED_ROWS / ROWS),
            _ => 0,
        };
        ROWS * (ROW_WORK / (weight.depth * most_routes)).max(grown).max(1)
    }

    /// Fills `[routes, rows]` by running `work` on every task. Routes without an expert stay zero.
    ///
    /// `x` has a row for each token or for each route; its length tells which.
    fn run(&self, x: &[f32], weight: &Stack, work: impl Fn(Task) + Sync) -> Vec<f32> {
        let (rows, depth) = (weight.rows.count, weight.depth);
        let routes_per_row = self.routes / (x.len() / depth);
        let inputs: Vec<Vec<usize>> =
            self.by_expert.iter().map(|routes| routes.iter().map(|route| route / routes_per_row).collect()).collect();
        let step = self.rows_per_task(weight);

        let mut out = pages::zeroed(self.routes * rows);
        let mut blocks: Vec<_> = out.chunks_mut(rows).map(|row| row.chunks_mut(step)).collect();
        let mut tasks = Vec::new();
        for (expert, routes) in self.by_expert.iter().enumerate().filter(|(_, routes)| !routes.is_empty()) {
            for first_row in (0..rows).step_by(step) {
                let out = routes.iter().filter_map(|&route| blocks[route].next()).collect();
                tasks.push(Task { expert, first_row, routes, x: &inputs[expert], out });
            }
        }
        share(tasks, work);
        out
    }
}

/// One block of an expert's rows, against all of that expert's routes.
struct Task<'a> {
    expert: usize,
    first_row: usize,
    routes: &'a [usize],
    /// The row of the input that each route reads.
    x: &'a [usize],
    out: Vec<&'a mut [f32]>,
}

/// `r((x·Wᵀ)·scale)` for every route.
pub fn project(x: &Activations, weight: &Stack, routing: &Routing, scales: Option<&[f32]>) -> Vec<f32> {
    let inputs = x.for_weight(weight);
    routing.run(x.values, weight, |mut task| {
        inputs.multiply(task.x, task.expert, task.first_row, &mut task.out);
        for (out, &route) in task.out.into_iter().zip(task.routes) {
            simd::scale(out, scales.map_or(1.0, |scales| scales[route]), weight.dtype);
        }
    })
}

/// Gate, up and SwiGLU for every route, with `scales` applied to both products.
pub fn swiglu(x: &Activations, gate: &Stack, up: &Stack, routing: &Routing, scales: Option<&[f32]>) -> Vec<f32> {
    let [for_gate, for_up] = [gate, up].map(|weight| x.for_weight(weight));
    routing.run(x.values, gate, |mut task| {
        let mut ups = vec![0.0; task.out.len() * task.out[0].len()];
        let mut ups: Vec<_> = ups.chunks_mut(task.out[0].len()).collect();
        for_up.multiply(task.x, task.expert, task.first_row, &mut ups);
        for_gate.multiply(task.x, task.expert, task.first_row, &mut task.out);
        for ((out, up), &route) in task.out.into_iter().zip(ups).zip(task.routes) {
            simd::swiglu(out, up, scales.map_or(1.0, |scales| scales[route]), gate.dtype);
        }
    })
}

/// Adds up each token's `top_k` rows of `width` values, in rank order.
pub fn combine(results: &[f32], top_k: usize, width: usize) -> Vec<f32> {
    let mut out = pages::zeroed(results.len() / top_k);
    out.par_chunks_mut(width).zip(results.par_chunks(top_k * width)).with_min_len(16).for_each(|(out, rows)| {
        rows.chunks(width).for_each(|row| simd::add_scaled(out, row, 1.0));
    });
    out
}

//! Grouped GEMM. A *route* is one token at one of its experts, numbered `token · top_k + rank`, where the *rank* is
//! that expert's place in the token's top k. A dense layer is the case of one expert and one route a token.

pub mod backward;
mod combine;
mod direct;
mod sort;
mod tiled;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::slice::from_ref;

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::cooperative::{Matrices, ScaledRows};
use super::hardware::Hardware;
use super::launch::element;
use super::rounding::round;
use super::router::Choice;
use super::stored::{Stored, View};
use crate::{Ops, Schedule, size_class};
pub use combine::Addend;
pub use direct::Prologue;
use direct::{Job, Plan};
use sort::Sorted;

/// What becomes of a route's dot products. Each is first multiplied by the route's weight, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    /// Rounds the dot products. The output has a row for each route.
    Plain,
    /// Joins the dot products of gate and up by [`swiglu`]. The output has a row for each route.
    SwiGlu,
    /// Rounds the dot products, then adds up each token's routes in rank order. The output has a row for each token.
    Combine,
}

/// What a product's kernel is compiled for, on either schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    x: View,
    weight: View,
    /// SwiGLU's up projection, whose gate is `weight`. With any other epilogue, a copy of `weight`.
    up: View,
    epilogue: Epilogue,
    experts: usize,
    top_k: usize,
    /// `top_k` if `x` has a row for each token, 1 if for each route.
    routes_per_row: usize,
    plane: usize,
}

impl Problem {
    fn gated(&self) -> bool {
        self.epilogue == Epilogue::SwiGlu
    }

    /// Weights that the kernel multiplies `x` by: 2 for gate and up, otherwise 1.
    fn operands(&self) -> usize {
        if self.gated() { 2 } else { 1 }
    }
}

/// A pass's routes, which all of its products share.
pub struct Routing {
    hardware: Hardware,
    /// The cooperative matrices that tiles multiply on, if they do.
    matrices: Option<Matrices>,
    schedule: Option<Schedule>,
    routes: usize,
    top_k: usize,
    /// The expert ids, unless the layer is dense.
    ids: Option<CubeTensor>,
    /// The layer's experts, from which schedules and tiles are chosen. Through a cache, ids are slots and go higher.
    experts: usize,
    /// The routes sorted by expert, cached for each tile size (in routes) that a product has asked for.
    sorted: RefCell<BTreeMap<usize, Sorted>>,
    scaled: LastCopy<ScaledRows>,
    interleaved: LastCopy<CubeTensor>,
}

/// The direct schedule reads a dense weight once for this many tokens. It reads an expert once for each route, but routes
/// that share one read it at the same time, so all but the first find it in the cache.
pub const FEW_TOKENS: usize = 4;
/// A dense product also takes the direct schedule if it reads at most this many bytes of weights for each
/// multiprocessor.
const DIRECT_BYTES: usize = 512 << 10;
/// A dense weight of at most this many rows takes the direct schedule, since a tile would be mostly empty.
const FEW_ROWS: usize = 32;

impl Routing {
    /// The routing of a dense layer: one route for each row of `x`.
    pub fn dense(x: &CubeTensor, ops: Ops) -> Self {
        let hardware = Hardware::of(x);
        Self {
            hardware,
            matrices: hardware.matrices_for(x.dtype, ops.relaxed),
            schedule: ops.schedule,
            routes: x.shape()[0],
            top_k: 1,
            ids: None,
            experts: 1,
            sorted: RefCell::default(),
            scaled: LastCopy(RefCell::default()),
            interleaved: LastCopy(RefCell::default()),
        }
    }

    /// The routing of an expert layer, from I32 expert `ids` of shape `[tokens, top_k]`.
    pub fn routed(x: &CubeTensor, ids: CubeTensor, experts: usize, ops: Ops) -> Self {
        let [tokens, top_k] = ids.shape().dims();
        Self { routes: tokens * top_k, top_k, ids: Some(into_contiguous(ids)), experts, ..Self::dense(x, ops) }
    }

    /// `x`, which has a row for each token or for each route, times one weight, or gate and up.
    pub fn product(&self, x: CubeTensor, weights: Vec<Stored>, epilogue: Epilogue) -> Product<'_> {
        Product { routing: self, x: Stored::activations(x), weights, epilogue, route_weights: None, addend: None }
    }

    pub fn tokens(&self) -> usize {
        self.routes / self.top_k
    }

    /// `x` in the order that `wgmma` multiplies packed weights in, reused if the last product had the same `x`.
    fn interleaved(&self, x: &Stored) -> CubeTensor {
        self.interleaved.of(x, || tiled::warpgroups_dequant::interleave(x))
    }

    /// `x` as scaled F16 rows for cooperative matrices, reused if the last product had the same `x`.
    fn scaled(&self, x: &Stored) -> ScaledRows {
        self.scaled.of(x, || ScaledRows::new(x, 0, self.hardware.plane))
    }
}

/// The last activations that were copied to another form, and that copy. Most layers multiply them again.
struct LastCopy<T>(RefCell<Option<(CubeTensor, T)>>);

impl<T: Clone> LastCopy<T> {
    fn of(&self, x: &Stored, copy: impl FnOnce() -> T) -> T {
        let mut last = self.0.borrow_mut();
        // A routing's products take either the layer's input or a new tensor, so the buffer tells them apart.
        last.take_if(|(last, _)| last.handle.memory.descriptor() != x.tensor.handle.memory.descriptor());
        last.get_or_insert_with(|| (x.tensor.clone(), copy())).1.clone()
    }
}

/// A product that has not been launched.
pub struct Product<'a> {
    routing: &'a Routing,
    x: Stored,
    weights: Vec<Stored>,
    epilogue: Epilogue,
    route_weights: Option<CubeTensor>,
    addend: Option<Addend>,
}

/// Launches products that do not depend on each other, the direct ones together.
pub fn multiply(products: &[Product]) -> Vec<CubeTensor> {
    launch(products, products.iter().map(|product| product.direct_plan(false)).collect(), None, None)
}

/// [`multiply`], for dense products of an input that each launch first normalises. If some cannot, nothing is launched.
pub fn multiply_normed(products: &[Product], prologue: &Prologue) -> Option<Vec<CubeTensor>> {
    let plans = products.iter().map(|product| product.direct_plan(true).map(Some)).collect::<Option<_>>()?;
    Some(launch(products, plans, Some(prologue), None))
}

/// [`multiply`], where the ids of the first product are still to be chosen. For few tokens its workgroups do that.
pub fn multiply_choosing(products: &[Product], choice: &Choice) -> Vec<CubeTensor> {
    let mut plans: Vec<_> = products.iter().map(|product| product.direct_plan(false)).collect();
    if let Some(plan) = plans[0].as_mut().filter(|_| products[0].routing.tokens() <= FEW_TOKENS) {
        plan.routing = Some(choice.rule);
        return launch(products, plans, None, Some(choice));
    }
    choice.launch();
    // In one kernel, the dense products' registers would leave room for fewer of the routed one's workgroups.
    products.iter().zip(plans).flat_map(|(product, plan)| launch(from_ref(product), vec![plan], None, None)).collect()
}

fn launch(
    products: &[Product],
    plans: Vec<Option<Plan>>,
    prologue: Option<&Prologue>,
    choice: Option<&Choice>,
) -> Vec<CubeTensor> {
    let mut jobs = Vec::new();
    let results = products.iter().zip(plans).map(|(product, plan)| match plan {
        Some(plan) => jobs.push_mut(Job::new(product, plan)).out.clone(),
        None => product.in_tiles(),
    });
    let results = results.collect();
    direct::launch(&jobs, prologue, choice);
    results
}

impl Product<'_> {
    /// Scales each route's dot products by its F32 weight, `[tokens, top_k]`.
    pub fn weighted(self, route_weights: Option<CubeTensor>) -> Self {
        Self { route_weights: route_weights.map(into_contiguous), ..self }
    }

    /// Adds a shared expert's result to each token. Only [`Epilogue::Combine`] reads it.
    pub fn plus(self, addend: Option<Addend>) -> Self {
        Self { addend, ..self }
    }

    pub fn launch(self) -> CubeTensor {
        multiply(&[self]).remove(0)
    }

    fn up(&self) -> &Stored {
        &self.weights[self.weights.len() - 1]
    }

    /// The tensors of `x`, the weight and up. Without SwiGLU, up is the weight again.
    fn tensors(&self) -> [&CubeTensor; 3] {
        [&self.x.tensor, &self.weights[0].tensor, &self.up().tensor]
    }

    /// The element types that a kernel declares for `x`, the weight and up.
    fn elements(&self, problem: &Problem) -> [ElemType; 3] {
        let [x, weight, up] = self.tensors();
        [x.dtype, problem.weight.declared(weight), problem.up.declared(up)].map(element)
    }

    fn problem(&self, view: fn(&Stored) -> View) -> Problem {
        Problem {
            x: self.x.view,
            weight: view(&self.weights[0]),
            up: view(self.up()),
            epilogue: self.epilogue,
            experts: self.weights[0].experts,
            top_k: self.routing.top_k,
            routes_per_row: self.routing.routes / self.x.tensor.shape()[0],
            plane: self.routing.hardware.plane,
        }
    }

    /// The plan for the direct schedule (GEMV), or `None` if this product takes the tiled one (GEMM). With
    /// `normed`, also if it cannot have a prologue.
    fn direct_plan(&self, normed: bool) -> Option<Plan> {
        let Routing { hardware, schedule, top_k, ids, .. } = self.routing;
        let problem = self.problem(Stored::in_words);
        let tokens = size_class(self.routing.tokens());
        let bytes = self.weights.iter().map(Stored::bytes).sum::<usize>();
        // The direct schedule beats sorting while few experts are chosen twice.
        let few = tokens * top_k <= self.routing.experts.max(FEW_TOKENS);
        let small = ids.is_none()
            && (problem.weight.rows <= FEW_ROWS || tokens * bytes <= hardware.multiprocessors * DIRECT_BYTES);
        // Plans know only whether there is one token, a few or many, so that few kernels serve every number.
        let about = match tokens {
            2..=FEW_TOKENS if ids.is_some() => FEW_TOKENS,
            ..=FEW_TOKENS => 1,
            _ => 8,
        };
        let items = about * if self.epilogue == Epilogue::Combine { 1 } else { *top_k };
        let direct = schedule.map_or(few || small, |schedule| schedule == Schedule::Direct);
        if !direct || normed && tokens > FEW_TOKENS {
            return None;
        }
        let together = if ids.is_none() { tokens.next_power_of_two().min(FEW_TOKENS) } else { 1 };
        // A prologue takes all the tokens at once.
        let fewest = if normed { together } else { 1 };
        [together, fewest].into_iter().find_map(|together| Plan::new(problem, items, together, normed, hardware))
    }

    /// Launches this product on the tiled schedule, with the sort before it and the combine after it if it needs them.
    fn in_tiles(&self) -> CubeTensor {
        let Routing { hardware, top_k, ids, experts, sorted, .. } = self.routing;
        let problem = self.problem(|it| it.view);
        let mean_routes = (size_class(self.routing.tokens()) * top_k).div_ceil(*experts);
        let tokens = tiled::tile::tokens(hardware, mean_routes, &problem);
        let mut known = sorted.borrow_mut();
        let sorted = ids.as_ref().map(|ids| {
            &*known.entry(tokens).or_insert_with(|| sort::launch(ids, problem.experts, *experts, tokens, hardware))
        });
        let rows = match self.routing.matrices {
            Some(matrices) => tiled::cooperative::launch(self, sorted, tokens, problem, matrices),
            None => tiled::launch(self, sorted, tokens, problem),
        };
        // A token's routes are in different workgroups, and atomics would add them in any order.
        if self.epilogue == Epilogue::Combine { combine::launch(rows, *top_k, self.addend.as_ref()) } else { rows }
    }
}

/// SwiGLU: `r(silu(r(gate)))·r(up)`, where `r` rounds to `F`. The caller rounds the result as it stores.
#[cube]
pub fn swiglu<F: Float>(gate: f32, up: f32) -> f32 {
    let g = round::<F>(gate);
    round::<F>(g / (1.0 + (-g).exp())) * round::<F>(up)
}

/// A route's weight, or 1 if there are none. Zero for a route with no expert, whose weight may be NaN.
#[cube]
fn route_weight(weights: &ComptimeOption<Box<[f32]>>, route: usize, has_expert: bool) -> f32 {
    #[comptime]
    match weights {
        ComptimeOption::Some(weights) => select(has_expert, weights[route], 0.0f32),
        ComptimeOption::None => 1.0f32.runtime(),
    }
}

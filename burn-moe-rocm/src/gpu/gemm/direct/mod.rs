//! The direct schedule: a GEMV for each route, for decode and other passes of few tokens. Every route streams its
//! expert's rows, with no sort.
//!
//! Such a product takes a few microseconds, about as long as a launch does. So one launch takes several
//! independent products, each on its own range of workgroups.

mod inputs;
mod plan;
mod product;
mod sweep;
mod weights;

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Product;
use crate::gpu::launch::{THREADS, Words, addresses, buffer, client, empty, grid};
use crate::gpu::router::{self, Choice};
use inputs::Norm;
pub use inputs::Prologue;
pub use plan::Plan;

/// One product of a direct launch, with its plan and its `[items, weight rows]` output.
pub struct Job<'a> {
    product: &'a Product<'a>,
    plan: Plan,
    /// Rows of the output: routes, or tokens when combining.
    items: usize,
    pub out: CubeTensor,
}

impl<'a> Job<'a> {
    pub fn new(product: &'a Product<'a>, plan: Plan) -> Self {
        let x = &product.x.tensor;
        let items = product.routing.routes / plan.ranks();
        Self { product, plan, items, out: empty(x, [items, plan.problem.weight.rows], x.dtype) }
    }

    fn workgroups(&self) -> usize {
        self.items.div_ceil(self.plan.tokens) * self.plan.workgroups()
    }

    /// The element types and vector widths of `x`, the weight and up. The jobs of one launch must agree on them.
    fn signature(&self) -> ([ElemType; 3], [usize; 3]) {
        let Plan { problem, rows, .. } = self.plan;
        (self.product.elements(&problem), [problem.x.width(1), problem.weight.width(rows), problem.up.width(rows)])
    }
}

/// The kernel's arguments for one [`Job`].
#[derive(CubeLaunch, CubeType)]
pub struct Buffers<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size> {
    x: Box<[Vector<F, NX>]>,
    weight: Box<[Vector<W, NW>]>,
    up: Box<[Vector<U, NU>]>,
    ids: ComptimeOption<Box<[i32]>>,
    route_weights: ComptimeOption<Box<[f32]>>,
    addend: ComptimeOption<Box<[F]>>,
    addend_gate: ComptimeOption<Box<[F]>>,
    out: Box<[F]>,
    items: usize,
}

/// Runs `jobs`, in one launch for each run of neighbours that have the same signature. `prologue` and `choice` are
/// for the jobs whose plans norm and route.
pub fn launch(jobs: &[Job], prologue: Option<&Prologue>, choice: Option<&Choice>) {
    for jobs in jobs.chunk_by(|a, b| a.signature() == b.signature()) {
        let (elements, [x_width, weight_width, up_width]) = jobs[0].signature();
        let tensors = jobs.iter().flat_map(|job| job.product.tensors().into_iter().chain([&job.out]));
        let buffers = jobs.iter().map(|Job { product, plan, items, out }| {
            let [x, weight, up] = product.tensors().map(buffer);
            let addend = product.addend.as_ref();
            BuffersLaunch::new(
                x,
                weight,
                up,
                product.routing.ids.as_ref().filter(|_| plan.routing.is_none()).map(buffer).into(),
                product.route_weights.as_ref().map(buffer).into(),
                addend.map(|addend| buffer(&addend.values)).into(),
                addend.and_then(|addend| addend.gate.as_ref()).map(buffer).into(),
                buffer(out),
                *items,
            )
        });
        // SAFETY: workgroups and output rows are checked against their counts, expert ids against the stack,
        // and pieces against the depth; the decoder clamps weight rows.
        unsafe {
            direct_early::launch_unchecked(
                &client(&jobs[0].out),
                grid(jobs.iter().map(Job::workgroups).sum()),
                CubeDim::new_1d(THREADS as u32),
                addresses(tensors),
                x_width,
                weight_width,
                up_width,
                buffers.collect(),
                prologue.map(Prologue::arguments).into(),
                choice.filter(|_| jobs.iter().any(|job| job.plan.routing.is_some())).map(Choice::arguments).into(),
                jobs.iter().map(|job| job.plan).collect(),
                elements,
            );
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn direct_early<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    jobs: &mut Sequence<Buffers<F, W, U, NX, NW, NU>>,
    mut norm: ComptimeOption<Norm<F>>,
    mut choice: ComptimeOption<router::Buffers<F>>,
    #[comptime] plans: Vec<Plan>,
    #[define(F, W, U)] _dtypes: [ElemType; 3],
) {
    let mut staged = Shared::<[Words]>::new_slice(comptime!(plans.iter().map(Plan::staged).fold(1, usize::max)));
    let mut terms = Shared::<[f32]>::new_slice(comptime!(plans.iter().map(Plan::terms).fold(1, usize::max)));
    let mut squares = Shared::<[f32]>::new_slice(comptime!(plans.iter().map(Plan::squares).fold(1, usize::max)));
    let mut first = 0usize;
    #[unroll]
    for index in 0..comptime!(plans.len()) {
        let (job, plan) = (jobs.index_mut(index), comptime!(plans[index]));
        let end = first + job.items.div_ceil(plan.tokens) * comptime!(plan.workgroups());
        if CUBE_POS >= first && CUBE_POS < end {
            let (workgroup, norm, choice) = (CUBE_POS - first, &mut norm, &mut choice);
            product::run::<F, W, U, NX, NW, NU>(
                job,
                workgroup,
                norm,
                choice,
                &mut staged,
                &mut terms,
                &mut squares,
                plan,
            );
        }
        first = end;
    }
}

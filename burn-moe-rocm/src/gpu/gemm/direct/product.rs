//! One workgroup's share of a GEMV on the direct schedule.
//!
//! A *team* of lanes takes a few rows, with its lanes side by side along the depth. An output is a sum of
//! *terms*, each from one team: parts of the depth, for each of a token's ranks when combining. They meet in
//! shared memory and are added in order.

use cubecl::prelude::*;

use super::sweep::{Place, Sweep};
use super::{Buffers, Plan};
use crate::gpu::decode::{fetch_row, row_start};
use crate::gpu::gemm::combine::with_addend;
use crate::gpu::gemm::{Epilogue, route_weight, swiglu};
use crate::gpu::launch::{Chunk, THREADS, Words};
use crate::gpu::rounding::round;
use crate::gpu::stored::View;
use crate::gpu::sums::team_sum;
use crate::gpu::unpack::int16;

#[cube]
pub fn run<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    job: &mut Buffers<F, W, U, NX, NW, NU>,
    workgroup: usize,
    staged: &mut Shared<[Words]>,
    terms: &mut Shared<[f32]>,
    #[comptime] plan: Plan,
) {
    let (problem, operands) = (comptime!(plan.problem), comptime!(plan.problem.operands()));
    let (ranks, parts, outputs) = (comptime!(plan.ranks()), comptime!(plan.parts()), comptime!(plan.outputs()));
    let scales = comptime!(plan.terms() - ranks);

    // Items vary fastest, so routes that share an expert read the same rows at the same time.
    let (item, first_row) = (workgroup % job.items, workgroup / job.items * outputs);
    let (team, lane) = (UNIT_POS as usize / plan.team, UNIT_POS as usize % plan.team);
    let (group, part) = (team / parts, team % parts);
    let route = item * ranks + part / plan.splits;
    let place = Place {
        x_start: route / problem.routes_per_row * problem.x.row_stride,
        expert: expert_of(&job.ids, route),
        row: first_row + group * plan.rows,
        piece: part % plan.splits * plan.team + lane,
        rank: part / plan.splits,
        staged_row: team / plan.splits * plan.rows,
    };
    let (busy, has_expert) = (group < comptime!(plan.groups()), place.expert < problem.experts);
    let live = busy && has_expert && place.row < problem.weight.rows;

    // The first loads are in flight while the workgroup stages.
    let mut sweep = Sweep::<F, W, U>::new(plan);
    if live {
        sweep.load::<NX, NW, NU>(&*job, &place, 0usize);
        stage_tails::<W, NW>(&job.weight, &place, staged, comptime!(plan.tails(0)), problem.weight, plan);
        if comptime!(problem.gated()) {
            stage_tails::<U, NU>(&job.up, &place, staged, comptime!(plan.tails(1)), problem.up, plan);
        }
    }
    let scale = route_weight(&job.route_weights, route, has_expert);
    if comptime!(plan.int16) {
        stage_int16::<F, NX>(&job.x, item, staged, plan);
    }
    if comptime!(plan.staged() > 0) {
        sync_cube();
    }
    if live {
        sweep.finish::<NX, NW, NU>(&*job, &place, &*staged);
    }

    #[unroll]
    for i in 0..comptime!(operands * plan.rows) {
        let sum = team_sum(sweep.sums[i], plan.team);
        if busy && lane == 0 {
            let (operand, row) = (comptime!(i / plan.rows), comptime!(i % plan.rows));
            terms[(part * operands + operand) * outputs + group * plan.rows + row] = sum;
        }
    }
    if group == 0 && place.piece == 0 {
        terms[scales + place.rank] = scale;
    }
    sync_cube();

    let output = UNIT_POS as usize;
    if output < outputs && first_row + output < problem.weight.rows {
        let at = item * problem.weight.rows + first_row + output;
        let mut value = 0.0f32;
        if comptime!(problem.epilogue == Epilogue::Combine) {
            #[unroll]
            for rank in 0..ranks {
                value += round::<F>(total(&*terms, rank, 0usize, plan));
            }
            value = with_addend::<F>(value, &job.addend, &job.addend_gate, at, item);
        } else if comptime!(problem.gated()) {
            value = swiglu::<F>(total(&*terms, 0usize, 0usize, plan), total(&*terms, 0usize, 1usize, plan));
        } else {
            value = total(&*terms, 0usize, 0usize, plan);
        }
        job.out[at] = F::cast_from(value);
    }
}

/// This thread's output for one rank and operand, times the route's weight.
#[cube]
fn total(terms: &Shared<[f32]>, #[comptime] rank: usize, #[comptime] operand: usize, #[comptime] plan: Plan) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for part in comptime!(rank * plan.splits)..comptime!((rank + 1) * plan.splits) {
        sum += terms[comptime!((part * plan.problem.operands() + operand) * plan.outputs()) + UNIT_POS as usize];
    }
    sum * terms[comptime!(plan.terms() - plan.ranks() + rank)]
}

/// The expert of `route`, or 0 in a dense layer. A negative id comes out past the end of every stack.
#[cube]
fn expert_of(ids: &ComptimeOption<Box<[i32]>>, route: usize) -> usize {
    #[comptime]
    match ids {
        ComptimeOption::Some(ids) => u32::reinterpret(ids[route]) as usize,
        ComptimeOption::None => 0usize.runtime(),
    }
}

/// The lanes that share some packed rows copy their tails to `staged[first..]`. Each lane needs a few scattered
/// bytes of them, but this way they too are loaded once, and 128 bits at a time.
#[cube]
fn stage_tails<W: Float, N: Size>(
    values: &[Vector<W, N>],
    place: &Place,
    staged: &mut Shared<[Words]>,
    #[comptime] first: usize,
    #[comptime] view: View,
    #[comptime] plan: Plan,
) {
    let (vectors, stride) = (comptime!(view.tail_vectors()), comptime!(plan.stride()));
    let count = comptime!(plan.rows * vectors);
    #[unroll]
    for round in 0..comptime!(count.div_ceil(stride)) {
        let index = place.piece + comptime!(round * stride);
        if comptime!((round + 1) * stride <= count) || index < count {
            let end = row_start(place.expert, place.row + index / vectors, view) + view.row_stride;
            staged[first + place.staged_row * vectors + index] =
                Words::reinterpret(values[end / 4 - vectors + index % vectors]);
        }
    }
}

/// The workgroup quantises the inputs of all its ranks to int16, a thread for each half of a sub-block.
#[cube]
fn stage_int16<F: Float, N: Size>(
    x: &[Vector<F, N>],
    item: usize,
    staged: &mut Shared<[Words]>,
    #[comptime] plan: Plan,
) {
    let (problem, in_row) = (comptime!(plan.problem), comptime!(plan.problem.x.chunks() / 2));
    let halves = comptime!(plan.ranks() * in_row);
    // Whole planes go round together, since lanes exchange values.
    let lane = UNIT_POS as usize % problem.plane;
    for first in range_stepped(UNIT_POS as usize - lane, halves, THREADS) {
        let half = min(first + lane, halves - 1);
        let start = (item * comptime!(plan.ranks()) + half / in_row) / problem.routes_per_row * problem.x.row_stride;
        let mut values = Array::<Chunk<f32>>::new(2usize);
        #[unroll]
        for i in 0..2usize {
            values[i] = Chunk::<f32>::cast_from(fetch_row::<F, N>(x, start, half % in_row * 2 + i, problem.x));
        }
        int16::stage(&values, half, first + lane < halves, staged, comptime!(problem.weight.reader().unwrap().dialect));
    }
}

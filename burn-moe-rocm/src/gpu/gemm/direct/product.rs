//! One workgroup's share of a GEMV on the direct schedule.
//!
//! A *team* of lanes takes a few rows, with its lanes side by side along the depth. An output is a sum of
//! *terms*, each from one team: parts of the depth, for each of a token's ranks when combining. They meet in
//! shared memory and are added in order.

use cubecl::prelude::*;

use super::inputs::{Norm, prefetch_gain, stage_int16, stage_normed};
use super::sweep::{Place, Sweep};
use super::{Buffers, Plan};
use crate::gpu::decode::row_start;
use crate::gpu::early::{await_inputs, knob, peek, prefetch, start_next, wait};
use crate::gpu::gemm::combine::with_addend;
use crate::gpu::gemm::{Epilogue, route_weight, swiglu};
use crate::gpu::launch::Words;
use crate::gpu::rounding::round;
use crate::gpu::router;
use crate::gpu::stored::View;
use crate::gpu::sums::team_sum;

#[cube]
pub fn run<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    job: &mut Buffers<F, W, U, NX, NW, NU>,
    workgroup: usize,
    norm: &mut ComptimeOption<Norm<F>>,
    choice: &mut ComptimeOption<router::Buffers<F>>,
    staged: &mut Shared<[Words]>,
    terms: &mut Shared<[f32]>,
    squares: &mut Shared<[f32]>,
    #[comptime] plan: Plan,
) {
    let (problem, operands) = (comptime!(plan.problem), comptime!(plan.problem.operands()));
    let (ranks, parts, outputs) = (comptime!(plan.ranks()), comptime!(plan.parts()), comptime!(plan.outputs()));
    let scales = comptime!(plan.terms() - ranks);

    // Items vary fastest, so routes that share an expert read the same rows at the same time.
    let batches = job.items.div_ceil(plan.tokens);
    let (item, first_row) = (workgroup % batches * plan.tokens, workgroup / batches * outputs);
    let (team, lane) = (UNIT_POS as usize / plan.team, UNIT_POS as usize % plan.team);
    let (group, part) = (team / parts, team % parts);
    let route = item * ranks + part / plan.splits;
    let (row, busy) = (first_row + group * plan.rows, group < comptime!(plan.groups()));
    // Which weights a route reads is one of the inputs.
    let is_routed = comptime!(job.ids.is_some() || plan.routing.is_some());
    #[comptime]
    if let ComptimeOption::Some(ids) = &job.ids {
        let likely = peek(ids, route) as usize;
        if comptime!(knob("NOPEEK") == 0) && busy && likely < problem.experts {
            let piece = part % plan.splits * plan.team + lane;
            prefetch_rows::<W, NW>(&job.weight, likely, row, piece, problem.weight, plan);
            if comptime!(problem.gated()) {
                prefetch_rows::<U, NU>(&job.up, likely, row, piece, problem.up, plan);
            }
        }
        await_inputs();
    }
    let mut expert = expert_of(&job.ids, route);
    if comptime!(plan.routing.is_some()) {
        wait();
        #[comptime]
        if let ComptimeOption::Some(choice) = choice {
            let (token, rank) = (route / problem.top_k, route % problem.top_k);
            let stores = first_row == 0 && rank == 0 && (UNIT_POS as usize) < problem.plane;
            expert = router::choose::<F>(choice, token, rank, stores, comptime!(plan.routing.unwrap()));
        }
    }
    let place = Place {
        x_start: route / problem.routes_per_row * problem.x.row_stride,
        later_tokens: job.items - 1 - item,
        expert,
        row,
        piece: part % plan.splits * plan.team + lane,
        rank: part / plan.splits,
        staged_row: team / plan.splits * plan.rows,
    };
    let has_expert = place.expert < problem.experts;
    let live = busy && has_expert && place.row < problem.weight.rows;

    // The first loads are in flight while the workgroup stages.
    let mut sweep = Sweep::<F, W, U>::new(plan);
    if live {
        sweep.load_weights::<NX, NW, NU>(&*job, &place, 0usize);
        if is_routed {
            sweep.load_inputs::<NX, NW, NU>(&*job, &place, 0usize);
        }
        stage_tails::<W, NW>(&job.weight, &place, staged, comptime!(plan.tails(0)), problem.weight, plan);
        if comptime!(problem.gated()) {
            stage_tails::<U, NU>(&job.up, &place, staged, comptime!(plan.tails(1)), problem.up, plan);
        }
    }
    if comptime!(!is_routed) {
        #[comptime]
        if let ComptimeOption::Some(norm) = norm {
            prefetch_gain::<F>(&*norm, plan);
        }
        await_inputs();
        if live {
            sweep.load_inputs::<NX, NW, NU>(&*job, &place, 0usize);
        }
    }
    let scale = route_weight(&job.route_weights, route, has_expert);
    #[comptime]
    if let ComptimeOption::Some(norm) = norm {
        stage_normed::<F, NX>(&job.x, norm, job.items, CUBE_POS == 0, staged, squares, plan);
    }
    if comptime!(plan.int16 && !plan.normed) {
        stage_int16::<F, NX>(&job.x, item, job.items, staged, plan);
    }
    if comptime!(plan.staged() > 0) {
        sync_cube();
    }
    if comptime!(plan.routing.is_some()) {
        // By now the ids are stored, for the next kernel to peek at.
        start_next();
    }
    if live {
        sweep.finish::<NX, NW, NU>(&*job, &place, &*staged);
    }

    #[unroll]
    for i in 0..comptime!(plan.tokens * operands * plan.rows) {
        let sum = team_sum(sweep.sums[i], plan.team);
        if busy && lane == 0 {
            let (operand, row) = (comptime!(i / plan.rows % operands), comptime!(i % plan.rows));
            let token = comptime!(i / plan.rows / operands);
            terms[((comptime!(token * parts) + part) * operands + operand) * outputs + group * plan.rows + row] = sum;
        }
    }
    if group == 0 && place.piece == 0 {
        terms[scales + place.rank] = scale;
    }
    sync_cube();

    let output = UNIT_POS as usize;
    #[unroll]
    for token in 0..plan.tokens {
        if output < outputs && first_row + output < problem.weight.rows && item + token < job.items {
            let at = (item + token) * problem.weight.rows + first_row + output;
            let mut value = 0.0f32;
            if comptime!(problem.epilogue == Epilogue::Combine) {
                #[unroll]
                for rank in 0..ranks {
                    value += round::<F>(total(&*terms, token, rank, 0usize, plan));
                }
                value = with_addend::<F>(value, &job.addend, &job.addend_gate, at, item);
            } else {
                value = total(&*terms, token, 0usize, 0usize, plan);
                if comptime!(problem.gated()) {
                    value = swiglu::<F>(value, total(&*terms, token, 0usize, 1usize, plan));
                }
            }
            job.out[at] = F::cast_from(value);
        }
    }
}

/// Prefetches the rows from `row` on of a team, or of those that split their depth. `piece` is this lane's first.
#[cube]
fn prefetch_rows<W: Float, N: Size>(
    values: &[Vector<W, N>],
    expert: usize,
    row: usize,
    piece: usize,
    #[comptime] view: View,
    #[comptime] plan: Plan,
) {
    if comptime!(view.row_vectors().is_some()) {
        let (vectors, width) = comptime!(view.row_vectors().unwrap());
        let (first, count) = (row_start(expert, row, view) / width, min(view.rows - min(row, view.rows), plan.rows));
        // A cache line holds eight vectors.
        for vector in range_stepped(8 * piece, count * vectors, comptime!(8 * plan.stride())) {
            prefetch(values, first + vector);
        }
    }
}

/// This thread's output for one token, rank and operand, times the route's weight.
#[cube]
fn total(
    terms: &Shared<[f32]>,
    #[comptime] token: usize,
    #[comptime] rank: usize,
    #[comptime] operand: usize,
    #[comptime] plan: Plan,
) -> f32 {
    let first = comptime!(token * plan.parts() + rank * plan.splits);
    let mut sum = 0.0f32;
    #[unroll]
    for part in first..comptime!(first + plan.splits) {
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

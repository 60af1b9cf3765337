//! One workgroup's share of a GEMV on the direct schedule.
//!
//! A *team* of lanes takes a few rows, with its lanes side by side along the depth. An output is a sum of
//! *terms*, each from one team: parts of the depth, for each of a token's ranks when combining. They meet in
//! shared memory and are added in order.

use cubecl::prelude::*;

use super::inputs::{Norm, prefetch_gain, stage_int16, stage_normed};
use super::sweep::{Place, Sweep};
use super::weights::{await_tails, start_weights};
use super::{Buffers, Plan};
use crate::gpu::early::{await_inputs, is_early, peek, start_next, wait};
use crate::gpu::gemm::combine::addend_term;
use crate::gpu::gemm::{Epilogue, route_weight, swiglu};
use crate::gpu::launch::{THREADS, Words};
use crate::gpu::places::entry;
use crate::gpu::rounding::round;
use crate::gpu::router;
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

    // Items vary fastest, so routes that share an expert read the same rows at the same time.
    let batches = job.items.div_ceil(plan.tokens);
    let (item, first_row) = (workgroup % batches * plan.tokens, workgroup / batches * outputs);
    let (team, lane) = (UNIT_POS as usize / plan.team, UNIT_POS as usize % plan.team);
    let (group, part) = (team / parts, team % parts);
    let route = item * ranks + part / plan.splits;
    let mut place = Place {
        x_start: route / problem.routes_per_row * problem.x.row_stride,
        later_tokens: job.items - 1 - item,
        expert: 0usize.runtime(),
        first_row,
        row: first_row + group * plan.rows,
        piece: part % plan.splits * plan.team + lane,
        rank: part / plan.splits,
        staged_row: team / plan.splits * plan.rows,
    };
    let (output, busy) = (UNIT_POS as usize, group < comptime!(plan.groups()));
    let has_rows = busy && place.row < problem.weight.rows;
    let mut sweep = Sweep::<F, W, U>::new(plan);

    // Weights are asked for as soon as it is known which, or can be guessed, and arrive while the workgroup stages.
    let early = is_early();
    let guesses = comptime!(early && job.ids.is_some() && !problem.gated());
    #[comptime]
    if let ComptimeOption::Some(ids) = &job.ids {
        if comptime!(!guesses) {
            await_inputs();
        }
        place.expert = if guesses { peek(ids, route) } else { entry(ids, route) };
    }
    if comptime!(plan.routing.is_none()) {
        if has_rows && place.expert < problem.experts {
            start_weights::<F, W, U, NX, NW, NU>(&mut sweep, &*job, &place, staged, plan);
        }
        #[comptime]
        if let ComptimeOption::Some(norm) = norm {
            prefetch_gain::<F>(&*norm, plan);
        }
        await_inputs();
    } else {
        wait();
    }

    let guessed = place.expert;
    #[comptime]
    if let ComptimeOption::Some(ids) = &job.ids {
        if guesses {
            place.expert = entry(ids, route);
        }
    }
    if has_rows {
        sweep.load_inputs::<NX, NW, NU>(&*job, &place, 0usize);
    }
    let scale = route_weight(&job.route_weights, route, place.expert < problem.experts);
    let mut addend = 0.0f32;
    #[comptime]
    if let ComptimeOption::Some(values) = &job.addend {
        let at = item * problem.weight.rows + min(first_row + output % outputs, problem.weight.rows - 1);
        addend = addend_term::<F>(values, &job.addend_gate, at, item);
    }
    #[comptime]
    if let ComptimeOption::Some(norm) = norm {
        stage_normed::<F, NX>(&job.x, norm, job.items, CUBE_POS == 0, staged, squares, plan);
    }
    if comptime!(plan.int16 && !plan.normed) {
        stage_int16::<F, NX>(&job.x, item, job.items, staged, plan);
    }

    if comptime!(plan.routing.is_some()) {
        #[comptime]
        if let ComptimeOption::Some(choice) = choice {
            // The last plane has the least to stage.
            let (rule, chooses) = (comptime!(plan.routing.unwrap()), output >= comptime!(THREADS - problem.plane));
            let (token, rank) = (route / problem.top_k, route % problem.top_k);
            let stores = first_row == 0 && rank == 0;
            let mut chosen = Shared::<[usize]>::new_slice(1usize);
            if chooses {
                chosen[0] = router::choose::<F>(choice, token, rank, false, rule);
            }
            sync_cube();
            place.expert = chosen[0];
            if has_rows {
                start_weights::<F, W, U, NX, NW, NU>(&mut sweep, &*job, &place, staged, plan);
            }
            // The next kernel guesses from the stored ids, so it starts after them.
            if stores && chooses {
                router::choose::<F>(choice, token, rank, true, rule);
            }
            if chooses || !stores {
                start_next();
            }
        }
    }
    let live = has_rows && place.expert < problem.experts;
    if guesses {
        if live && place.expert != guessed {
            await_tails(plan);
            start_weights::<F, W, U, NX, NW, NU>(&mut sweep, &*job, &place, staged, plan);
        }
    }
    if group == 0 && place.piece == 0 {
        terms[comptime!(plan.scales()) + place.rank] = scale;
    }
    if comptime!(job.addend.is_some()) && output < outputs {
        terms[comptime!(plan.addends()) + output] = addend;
    }
    if comptime!(plan.staged() > 0) {
        await_tails(plan);
        sync_cube();
    }
    if comptime!(plan.routing.is_some()) {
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
    sync_cube();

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
                if comptime!(job.addend.is_some()) {
                    value = round::<F>(value) + terms[comptime!(plan.addends()) + output];
                }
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
    sum * terms[comptime!(plan.scales() + rank)]
}

//! Asking for a workgroup's first weights, all at once.

use cubecl::prelude::*;

use super::sweep::{Place, Sweep};
use super::{Buffers, Plan};
use crate::gpu::decode::row_start;
use crate::gpu::early::prefetch_bytes;
use crate::gpu::launch::Words;
use crate::gpu::staging::{commit, copy_alone, wait};
use crate::gpu::stored::{Access, View};

/// Later workgroups start as others end, whose loads keep the memory busy meanwhile.
const PREFETCHING_WORKGROUPS: usize = 512;

/// Starts the loads of this lane's first batch and of its tails, and prefetches the later batches.
#[cube]
pub fn start_weights<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    sweep: &mut Sweep<F, W, U>,
    job: &Buffers<F, W, U, NX, NW, NU>,
    place: &Place,
    staged: &mut Shared<[Words]>,
    #[comptime] plan: Plan,
) {
    let problem = comptime!(plan.problem);
    sweep.load_weights::<NX, NW, NU>(job, place, 0usize);
    stage_tails::<W, NW>(&job.weight, place, staged, comptime!(plan.tails(0)), problem.weight, plan);
    if comptime!(problem.gated()) {
        stage_tails::<U, NU>(&job.up, place, staged, comptime!(plan.tails(1)), problem.up, plan);
    }
    let is_first = place.piece == 0 && place.row == place.first_row;
    if comptime!(plan.steps() > plan.batch()) && is_first && CUBE_POS < PREFETCHING_WORKGROUPS {
        prefetch_rows::<W, NW>(&job.weight, place.expert, place.first_row, comptime!(plan.outputs()), problem.weight);
        if comptime!(problem.gated()) {
            prefetch_rows::<U, NU>(&job.up, place.expert, place.first_row, comptime!(plan.outputs()), problem.up);
        }
    }
}

/// Waits for this lane's tails. Those of other lanes need a barrier after it.
#[cube]
pub fn await_tails(#[comptime] plan: Plan) {
    if comptime!(plan.copies) {
        commit();
        wait(0usize);
    }
}

/// Prefetches `count` rows of an expert from `first` on, if they lie side by side.
#[cube]
fn prefetch_rows<W: Float, N: Size>(
    values: &[Vector<W, N>],
    expert: usize,
    first: usize,
    #[comptime] count: usize,
    #[comptime] view: View,
) {
    // The bytes in a unit of the strides.
    let unit = comptime!(match view.access {
        Access::Packed(_) => 4,
        Access::InWords(stored) if view.row_stride == view.depth => stored.size(),
        _ => 0,
    });
    if comptime!(unit > 0) {
        let bytes = min(view.rows - first, count) * comptime!(view.row_stride * unit);
        prefetch_bytes(values, row_start(expert, first, view) / comptime!(16 / unit), bytes);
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
            let (from, to) = (end / 4 - vectors + index % vectors, first + place.staged_row * vectors + index);
            if comptime!(plan.copies) {
                copy_alone::<f32, Const<4>>(values.downcast::<Words>(), from, staged, to);
            } else {
                staged[to] = Words::reinterpret(values[from]);
            }
        }
    }
}

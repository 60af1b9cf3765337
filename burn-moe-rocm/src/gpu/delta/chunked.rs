//! The chunked gated delta rule, for prefill. It takes a *span* of [`SPAN`] tokens at a time.
//!
//! Within a span that starts from the state `S`, let `D(t, s)` be the decay from after token `s` to after
//! token `t`, and `D(t)` that from the span's start. The updates `δ` then solve a triangular system:
//!
//! ```text
//! δ(t) + β(t) Σ_{s<t} D(t, s) (k(t)·k(s)) δ(s) = β(t) (v(t) − D(t) S·k(t))
//! out(t) = D(t) S·q(t) + Σ_{s≤t} D(t, s) (q(t)·k(s)) δ(s)
//! S ← D(last) S + Σ_s D(last, s) δ(s) k(s)ᵀ
//! ```
//!
//! The system's inverse does not depend on `S`, so [one kernel](super::spans) finds it for all spans at once. Only what is
//! left, a few small matrix products for each span, runs in sequence.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::spans::{self, FACTORS, RECORD, Staged, WEIGHTS};
use super::{Heads, Operands, scan_matrix, value_at};
use crate::extension::{DELTA_CHUNK as SPAN, Delta};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{Chunk, addresses, buffer, client, element, grid};
use crate::gpu::places::{entry, place};
use crate::gpu::sums::dot;

pub fn launch(operands: &Operands, call: Delta, sizes: Heads) {
    let Operands { qkv, state, places, out, .. } = operands;
    let records = spans::launch(operands, call, sizes);
    let cube_dim = CubeDim::new_2d(SPAN as u32, SPAN as u32);
    let address = addresses([qkv, *state, &records]);
    let blocks = call.pass.runs * sizes.heads * sizes.width / SPAN;
    let may_round = call.relaxed && qkv.dtype == DType::BF16;
    if let Some(plan) = scan_matrix::Plan::new(sizes, &Hardware::of(qkv)).filter(|_| may_round) {
        return scan_matrix::launch(operands, &records, call, plan);
    }
    // SAFETY: each workgroup is checked against its count and each slot against the state. Tokens past
    // the end of a run are clamped for reading and skipped for writing.
    unsafe {
        delta_scan::launch_unchecked(
            &client(qkv),
            grid(blocks),
            cube_dim,
            address,
            buffer(qkv),
            buffer(qkv),
            buffer(&records),
            buffer(places),
            buffer(state),
            buffer(out),
            call.pass.first_run(),
            blocks,
            call.state[0],
            sizes,
            element(qkv.dtype),
        );
    }
}

/// Carries the state through a run's spans and writes the outputs. There is one workgroup for each run, head and block
/// of [`SPAN`] rows of the state, which it keeps in shared memory. A thread is a token `t` and a row `j`; while it
/// updates the state, `t` counts chunks instead.
#[cube(launch_unchecked, address_type = "dynamic")]
fn delta_scan<F: Float>(
    chunks: &[Chunk<F>],
    elements: &[F],
    records: &[f32],
    places: &[i32],
    state: &mut [Chunk<f32>],
    out: &mut [F],
    first_run: usize,
    workgroups: usize,
    slots: usize,
    #[comptime] sizes: Heads,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let (t, j, rows) = (UNIT_POS_Y as usize, UNIT_POS_X as usize, comptime!(sizes.heads * sizes.width));
    let row = CUBE_POS * SPAN % rows + j;
    let (head, element) = (row / sizes.width, row % sizes.width);
    let start = entry(places, first_run + CUBE_POS / comptime!(rows / SPAN));
    let run = place(places, start);
    let (placed, own) = (run.slot < slots, (run.slot * rows + row) * sizes.chunks + t);

    let mut staged = Staged::<F>::new(sizes);
    let mut s = Shared::<[Chunk<f32>]>::new_slice(comptime!(SPAN * sizes.chunks));
    let mut residuals = Shared::<[f32]>::new_slice(comptime!(SPAN * SPAN));
    let mut deltas = Shared::<[f32]>::new_slice(comptime!(SPAN * SPAN));
    let mut faded = Shared::<[f32]>::new_slice(comptime!(SPAN * SPAN));
    let mut held = Chunk::<f32>::new(0.0);
    if t < sizes.chunks && placed && run.position > 0 {
        held = state[own];
    }

    for done in range_stepped(0usize, run.length, SPAN) {
        let (first, count) = (start + done, min(run.length - done, SPAN));
        let token = first + min(t, count - 1);
        let record = (token * sizes.heads + head) * RECORD;
        staged.load(chunks, first, count, head, sizes);
        if t < sizes.chunks {
            s[t * SPAN + j] = held;
        }
        sync_cube();

        let mut sk = 0.0f32;
        let mut sq = 0.0f32;
        for chunk in 0..sizes.chunks {
            sk = dot(s[chunk * SPAN + j], staged.key(t, chunk, sizes), sk);
            sq = dot(s[chunk * SPAN + j], staged.query(t, chunk, sizes), sq);
        }
        residuals[t * SPAN + j] =
            f32::cast_from(elements[value_at(token, head, element, sizes)]) - records[record + FACTORS] * sk;
        sync_cube();

        let delta = weighted(records, record, &residuals, j);
        deltas[t * SPAN + j] = delta;
        faded[t * SPAN + j] = select(t < count, delta * records[record + FACTORS + 2], 0.0f32);
        sync_cube();

        if t < count {
            let result = records[record + FACTORS + 1] * sq + weighted(records, record + WEIGHTS, &deltas, j);
            out[token * rows + row] = F::cast_from(select(placed, result, 0.0f32));
        }
        if t < sizes.chunks {
            held *= Chunk::<f32>::new(records[record + FACTORS + 3]);
            for earlier in 0..SPAN {
                held = fma(Chunk::<f32>::new(faded[earlier * SPAN + j]), staged.key(earlier, t, sizes), held);
            }
        }
        sync_cube();
    }
    if t < sizes.chunks && placed {
        state[own] = held;
    }
}

/// A record's row of weights times column `j` of `values`. Later tokens have weight zero.
#[cube]
fn weighted(records: &[f32], row: usize, values: &Shared<[f32]>, j: usize) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for s in 0..SPAN {
        sum = fma(records[row + s], values[s * SPAN + j], sum);
    }
    sum
}

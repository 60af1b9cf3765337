//! The recurrent gated delta rule, one token at a time, for decode. A team of lanes holds one row of the state in
//! registers, so a plane must be as wide as a row has chunks.

use cubecl::prelude::*;

use super::{Heads, Operands, gates_of, key_scale, query_at, query_scale, value_at};
use crate::extension::Delta;
use crate::gpu::launch::{Chunk, THREADS, addresses, buffer, client, element, grid};
use crate::gpu::places::{entry, place};
use crate::gpu::sums::{dot, team_sum};

pub fn launch(operands: &Operands, call: Delta, sizes: Heads) {
    let Operands { qkv, gates: [a, b, rate, bias], state, places, out } = operands;
    // SAFETY: each team is checked against the number of runs and each slot against the state, and a
    // run's tokens are all in the pass.
    unsafe {
        delta_recurrent::launch_unchecked(
            &client(qkv),
            grid((call.pass.runs * sizes.heads * sizes.width * sizes.chunks).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([qkv, *state]),
            buffer(qkv),
            buffer(qkv),
            buffer(a),
            buffer(b),
            buffer(rate),
            buffer(bias),
            buffer(places),
            buffer(state),
            buffer(out),
            call.pass.first_run(),
            call.pass.runs,
            call.state[0],
            sizes,
            element(qkv.dtype),
        );
    }
}

/// `chunks` and `elements` are the same queries, keys and values, read at two widths.
#[cube(launch_unchecked, address_type = "dynamic")]
fn delta_recurrent<F: Float>(
    chunks: &[Chunk<F>],
    elements: &[F],
    a: &[F],
    b: &[F],
    rate: &[f32],
    bias: &[f32],
    places: &[i32],
    state: &mut [Chunk<f32>],
    out: &mut [F],
    first_run: usize,
    runs: usize,
    slots: usize,
    #[comptime] sizes: Heads,
    #[define(F)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let per_run = comptime!(sizes.heads * sizes.width * sizes.chunks);
    if index / per_run >= runs {
        terminate!();
    }
    let (chunk, row) = (index % sizes.chunks, index % per_run / sizes.chunks);
    let (head, element) = (row / sizes.width, row % sizes.width);
    let first = entry(places, first_run + index / per_run);
    let run = place(places, first);
    let (placed, own) = (run.slot < slots, run.slot * per_run + index % per_run);

    let mut s = Chunk::<f32>::new(0.0);
    if placed && run.position > 0 {
        s = state[own];
    }
    for token in first..first + run.length {
        let at = query_at(token, head, sizes) + chunk;
        let q = Chunk::<f32>::cast_from(chunks[at]);
        let k = Chunk::<f32>::cast_from(chunks[at + comptime!(sizes.key_heads * sizes.chunks)]);
        let v = f32::cast_from(elements[value_at(token, head, element, sizes)]);
        let (log_decay, beta) = gates_of::<F>(a, b, rate, bias, token, head, sizes);

        let k_scale = key_scale(team_sum(dot(k, k, 0.0f32), sizes.chunks));
        s *= Chunk::<f32>::new(log_decay.exp());
        let delta = beta * (v - k_scale * team_sum(dot(s, k, 0.0f32), sizes.chunks));
        s = fma(Chunk::<f32>::new(delta * k_scale), k, s);
        let result =
            team_sum(dot(s, q, 0.0f32), sizes.chunks) * query_scale(team_sum(dot(q, q, 0.0f32), sizes.chunks), sizes);
        if chunk == 0 {
            out[token * comptime!(sizes.heads * sizes.width) + row] = F::cast_from(select(placed, result, 0.0f32));
        }
    }
    if placed {
        state[own] = s;
    }
}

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
//! The system's inverse does not depend on `S`, so one kernel finds it for all spans at once. Only what is
//! left, a few small matrix products for each span, runs in sequence.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::{Heads, Operands, gates_of, key_scale, query_at, query_scale, scan_matrix, value_at};
use crate::extension::{DELTA_CHUNK as SPAN, Delta};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{Chunk, addresses, buffer, client, element, empty, grid};
use crate::gpu::places::{entry, place};
use crate::gpu::sums::dot;

/// F32 values that `delta_spans` leaves for each token and head: its row of the inverse (times β), its row of weights
/// for the output, and the factors of `S·k`, of `S·q`, of its key in the new state, and of the old state.
pub const RECORD: usize = 2 * SPAN + 4;
pub const WEIGHTS: usize = SPAN;
pub const FACTORS: usize = 2 * SPAN;

pub fn launch(operands: &Operands, call: Delta, sizes: Heads) {
    let Operands { qkv, gates: [a, b, rate, bias], state, places, out } = operands;
    let records = empty(qkv, [call.pass.tokens, sizes.heads, RECORD], DType::F32);
    let cube_dim = CubeDim::new_2d(SPAN as u32, SPAN as u32);
    let address = addresses([qkv, *state, &records]);
    let spans = call.pass.chunks * sizes.heads;
    let blocks = call.pass.runs * sizes.heads * sizes.width / SPAN;
    // SAFETY: each workgroup is checked against its count and each slot against the state. Tokens past
    // the end of a run are clamped for reading and skipped for writing.
    unsafe {
        delta_spans::launch_unchecked(
            &client(qkv),
            grid(spans),
            cube_dim,
            address,
            buffer(qkv),
            buffer(a),
            buffer(b),
            buffer(rate),
            buffer(bias),
            buffer(places),
            buffer(&records),
            call.pass.first_chunk(),
            spans,
            sizes.chunks,
            sizes,
            element(qkv.dtype),
        );
    }
    let may_round = call.relaxed && qkv.dtype == DType::BF16;
    if let Some(plan) = scan_matrix::Plan::new(sizes, &Hardware::of(qkv)).filter(|_| may_round) {
        return scan_matrix::launch(operands, &records, call, plan);
    }
    // SAFETY: as above.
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

/// A span's queries and keys in shared memory, a padded row for each token.
#[derive(CubeType)]
struct Staged<F: Float> {
    q: Shared<[Chunk<F>]>,
    k: Shared<[Chunk<F>]>,
}

#[cube]
impl<F: Float> Staged<F> {
    fn new(#[comptime] sizes: Heads) -> Staged<F> {
        let length = comptime!(SPAN * (sizes.chunks + 1));
        Staged::<F> { q: Shared::new_slice(length), k: Shared::new_slice(length) }
    }

    /// Stages the queries and keys of `count` tokens from `first` on. Later rows repeat the last token.
    fn load(&mut self, qkv: &[Chunk<F>], first: usize, count: usize, head: usize, #[comptime] sizes: Heads) {
        let (t, chunk) = (UNIT_POS_Y as usize, UNIT_POS_X as usize);
        if chunk < sizes.chunks {
            let from = query_at(first + min(t, count - 1), head, sizes) + chunk;
            self.q[t * (sizes.chunks + 1) + chunk] = qkv[from];
            self.k[t * (sizes.chunks + 1) + chunk] = qkv[from + comptime!(sizes.key_heads * sizes.chunks)];
        }
    }

    fn query(&self, t: usize, chunk: usize, #[comptime] sizes: Heads) -> Chunk<f32> {
        Chunk::<f32>::cast_from(self.q[t * (sizes.chunks + 1) + chunk])
    }

    fn key(&self, t: usize, chunk: usize, #[comptime] sizes: Heads) -> Chunk<f32> {
        Chunk::<f32>::cast_from(self.k[t * (sizes.chunks + 1) + chunk])
    }
}

/// Inverts each span's triangular system and writes its records. There is one workgroup for each span and head, with a
/// thread for each pair of tokens `(t, s)`.
#[cube(launch_unchecked, address_type = "dynamic")]
fn delta_spans<F: Float>(
    qkv: &[Chunk<F>],
    a: &[F],
    b: &[F],
    rate: &[f32],
    bias: &[f32],
    places: &[i32],
    records: &mut [f32],
    first_span: usize,
    workgroups: usize,
    key_chunks: usize,
    #[comptime] sizes: Heads,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let (t, s, head) = (UNIT_POS_Y as usize, UNIT_POS_X as usize, CUBE_POS % sizes.heads);
    let first = entry(places, first_span + CUBE_POS / sizes.heads);
    let start = place(places, first);
    let count = min(start.length - start.offset, SPAN);
    let mut staged = Staged::<F>::new(sizes);
    staged.load(qkv, first, count, head, sizes);
    sync_cube();

    let mut kk = 0.0f32;
    let mut qk = 0.0f32;
    let mut qq = 0.0f32;
    // A bound that the compiler cannot see. It would unroll the loop, load everything first, and spill.
    for chunk in 0..key_chunks {
        let (query, key) = (staged.query(t, chunk, sizes), staged.key(s, chunk, sizes));
        kk = dot(staged.key(t, chunk, sizes), key, kk);
        qk = dot(query, key, qk);
        qq = dot(query, query, qq);
    }
    let mut log_decays = Shared::<[f32]>::new_slice(SPAN);
    let mut betas = Shared::<[f32]>::new_slice(SPAN);
    let mut k_scales = Shared::<[f32]>::new_slice(SPAN);
    if t == s {
        let (log_decay, beta) = gates_of::<F>(a, b, rate, bias, first + min(t, count - 1), head, sizes);
        log_decays[t] = select(t < count, log_decay, 0.0f32);
        betas[t] = beta;
        k_scales[t] = key_scale(kk);
    }
    sync_cube();

    // Summed term by term: a difference of running totals would lose small decays after a large one.
    let mut between = 0.0f32;
    let mut before = 0.0f32;
    let mut after = 0.0f32;
    #[unroll]
    for i in 0..SPAN {
        between += select(s < i && t >= i, log_decays[i], 0.0f32);
        before += select(t >= i, log_decays[i], 0.0f32);
        after += select(t < i, log_decays[i], 0.0f32);
    }
    let (reach, q_scale) = (between.exp() * k_scales[s], query_scale(qq, sizes));
    let mut system = Shared::<[f32]>::new_slice(comptime!(SPAN * SPAN));
    system[t * SPAN + s] = betas[t] * k_scales[t] * kk * reach;
    let record = ((first + t) * sizes.heads + head) * RECORD;
    if t < count {
        records[record + WEIGHTS + s] = select(s <= t, q_scale * qk * reach, 0.0f32);
        if s == 0 {
            records[record + FACTORS] = before.exp() * k_scales[t];
            records[record + FACTORS + 1] = before.exp() * q_scale;
            records[record + FACTORS + 2] = after.exp() * k_scales[t];
            records[record + FACTORS + 3] = (before + after).exp();
        }
    }
    sync_cube();

    // Forward substitution, a thread for each column of the inverse.
    if t == 0 {
        let mut column = Array::<f32>::new(SPAN);
        #[unroll]
        for row in 0..SPAN {
            let mut value = select(s == row, 1.0f32, 0.0f32);
            #[unroll]
            for earlier in 0..row {
                value -= system[comptime!(row * SPAN + earlier)] * column[earlier];
            }
            column[row] = value;
            if count > row {
                records[((first + row) * sizes.heads + head) * RECORD + s] = value * betas[s];
            }
        }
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

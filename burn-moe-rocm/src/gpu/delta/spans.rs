//! The part of the [chunked](super::chunked) delta rule that does not depend on the state, for all spans at once.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{Heads, Operands, gates_of, key_scale, query_at, query_scale};
use crate::extension::{DELTA_CHUNK as SPAN, Delta};
use crate::gpu::cores::{Cores, fragment};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{Chunk, addresses, buffer, client, element, empty, grid, planes};
use crate::gpu::places::{entry, place};
use crate::gpu::sums::dot;

/// F32 values that are left for each token and head: its row of the inverse (times β), its row of weights for the
/// output, and the factors of `S·k`, of `S·q`, of its key in the new state, and of the old state.
pub const RECORD: usize = 2 * SPAN + 4;
pub const WEIGHTS: usize = SPAN;
pub const FACTORS: usize = 2 * SPAN;

/// Where the products of each pair of a span's tokens start in shared memory: `k·k`, `q·k` and `q·q`.
const KK: usize = 0;
const QK: usize = SPAN * SPAN;
const QQ: usize = 2 * SPAN * SPAN;

/// Returns the records, `[tokens, heads, RECORD]`.
pub fn launch(operands: &Operands, call: Delta, sizes: Heads) -> CubeTensor {
    let Operands { qkv, gates: [a, b, rate, bias], places, .. } = operands;
    let records = empty(qkv, [call.pass.tokens, sizes.heads, RECORD], DType::F32);
    let (spans, hardware) = (call.pass.chunks * sizes.heads, Hardware::of(qkv));
    // SAFETY: each workgroup is checked against their number. Tokens past the end of a run are clamped for reading and
    // skipped for writing.
    unsafe {
        delta_spans::launch_unchecked(
            &client(qkv),
            grid(spans),
            planes(hardware.plane, SPAN * SPAN / hardware.plane),
            addresses([qkv, &records]),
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
            if sizes.chunks.is_multiple_of(2) { hardware.cores } else { Cores::Plain },
            element(qkv.dtype),
        );
    }
    records
}

/// A span's queries and keys in shared memory, a padded row for each token.
#[derive(CubeType)]
pub struct Staged<F: Float> {
    q: Shared<[Chunk<F>]>,
    k: Shared<[Chunk<F>]>,
}

#[cube]
impl<F: Float> Staged<F> {
    pub fn new(#[comptime] sizes: Heads) -> Staged<F> {
        let length = comptime!(SPAN * (sizes.chunks + 1));
        Staged::<F> { q: Shared::new_slice(length), k: Shared::new_slice(length) }
    }

    /// Stages the queries and keys of `count` tokens from `first` on. Later rows repeat the last token.
    pub fn load(&mut self, qkv: &[Chunk<F>], first: usize, count: usize, head: usize, #[comptime] sizes: Heads) {
        let (t, chunk) = (UNIT_POS as usize / SPAN, UNIT_POS as usize % SPAN);
        if chunk < sizes.chunks {
            let from = query_at(first + min(t, count - 1), head, sizes) + chunk;
            self.q[t * (sizes.chunks + 1) + chunk] = qkv[from];
            self.k[t * (sizes.chunks + 1) + chunk] = qkv[from + comptime!(sizes.key_heads * sizes.chunks)];
        }
    }

    /// The 16 values from `16 · step` on of all queries, or else of all keys.
    fn fragment(
        &self,
        step: usize,
        #[comptime] queries: bool,
        #[comptime] sizes: Heads,
        #[comptime] cores: Cores,
    ) -> Array<u32> {
        let pitch = comptime!(sizes.chunks + 1);
        if queries {
            fragment::read::<F>(&self.q, 2 * step, pitch, false, cores)
        } else {
            fragment::read::<F>(&self.k, 2 * step, pitch, false, cores)
        }
    }

    pub fn query(&self, t: usize, chunk: usize, #[comptime] sizes: Heads) -> Chunk<f32> {
        Chunk::<f32>::cast_from(self.q[t * (sizes.chunks + 1) + chunk])
    }

    pub fn key(&self, t: usize, chunk: usize, #[comptime] sizes: Heads) -> Chunk<f32> {
        Chunk::<f32>::cast_from(self.k[t * (sizes.chunks + 1) + chunk])
    }
}

/// The products of a span's tokens on matrix cores, a plane for each kind. Those of 16-bit values are exact.
#[cube]
fn multiply<F: Float>(
    staged: &Staged<F>,
    products: &mut Shared<[f32]>,
    #[comptime] sizes: Heads,
    #[comptime] cores: Cores,
) {
    #[unroll]
    for kind in 0..3usize {
        if UNIT_POS_Y as usize == kind {
            let mut sums = Array::<f32>::new(comptime!(cores.sums()));
            #[unroll]
            for nth in 0..comptime!(cores.sums()) {
                sums[nth] = 0.0;
            }
            for step in 0..comptime!(sizes.chunks / 2) {
                let own = staged.fragment(step, comptime!(kind > 0), sizes, cores);
                let other = staged.fragment(step, comptime!(kind > 1), sizes, cores);
                fragment::multiply::<F>(&own, &other, &mut sums, comptime!([0; 3]), cores);
            }
            #[unroll]
            for nth in 0..comptime!(cores.sums()) {
                let (t, s) = fragment::position::<F>(nth, cores);
                products[comptime!([KK, QK, QQ][kind]) + t * SPAN + s] = sums[nth];
            }
        }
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
    #[comptime] cores: Cores,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let (pair, head) = (UNIT_POS as usize, CUBE_POS % sizes.heads);
    let (t, s) = (pair / SPAN, pair % SPAN);
    let first = entry(places, first_span + CUBE_POS / sizes.heads);
    let start = place(places, first);
    let count = min(start.length - start.offset, SPAN);
    let mut staged = Staged::<F>::new(sizes);
    staged.load(qkv, first, count, head, sizes);
    // What there is only one of for each token is left to one row of threads, so that the other planes skip it.
    let mut log_decays = Shared::<[f32]>::new_slice(SPAN);
    let mut betas = Shared::<[f32]>::new_slice(SPAN);
    if t == 0 {
        let (log_decay, beta) = gates_of::<F>(a, b, rate, bias, first + min(s, count - 1), head, sizes);
        log_decays[s] = select(s < count, log_decay, 0.0f32);
        betas[s] = beta;
    }
    sync_cube();

    let mut products = Shared::<[f32]>::new_slice(comptime!(3 * SPAN * SPAN));
    if comptime!(cores == Cores::Plain) {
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
        products[KK + pair] = kk;
        products[QK + pair] = qk;
        // Only the diagonal is read.
        products[QQ + pair] = qq;
    } else {
        multiply::<F>(&staged, &mut products, sizes, cores);
    }
    sync_cube();

    // Summed term by term: a difference of running totals would lose small decays after a large one.
    let mut k_scales = Shared::<[f32]>::new_slice(SPAN);
    let mut q_scales = Shared::<[f32]>::new_slice(SPAN);
    if t == 0 {
        let (k_scale, q_scale) =
            (key_scale(products[KK + s * (SPAN + 1)]), query_scale(products[QQ + s * (SPAN + 1)], sizes));
        k_scales[s] = k_scale;
        q_scales[s] = q_scale;
        let mut before = 0.0f32;
        let mut after = 0.0f32;
        #[unroll]
        for i in 0..SPAN {
            before += select(s >= i, log_decays[i], 0.0f32);
            after += select(s < i, log_decays[i], 0.0f32);
        }
        if s < count {
            let factors = ((first + s) * sizes.heads + head) * RECORD + FACTORS;
            records[factors] = before.exp() * k_scale;
            records[factors + 1] = before.exp() * q_scale;
            records[factors + 2] = after.exp() * k_scale;
            records[factors + 3] = (before + after).exp();
        }
    }
    let mut between = 0.0f32;
    #[unroll]
    for i in 1..SPAN {
        between += select(s < i && t >= i, log_decays[i], 0.0f32);
    }
    sync_cube();

    let reach = between.exp() * k_scales[s];
    let mut system = Shared::<[f32]>::new_slice(comptime!(SPAN * SPAN));
    system[pair] = betas[t] * k_scales[t] * products[KK + pair] * reach;
    if t < count {
        let weight = select(s <= t, q_scales[t] * products[QK + pair] * reach, 0.0f32);
        records[((first + t) * sizes.heads + head) * RECORD + WEIGHTS + s] = weight;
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

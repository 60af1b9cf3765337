//! Prefill attention on Vulkan's cooperative matrices.
//!
//! A workgroup serves one chunk of the pass and a few query heads that share a key head. Flash attention would rescale
//! each query's sums whenever its largest score grows, but the rows of a cooperative matrix cannot be told apart. So
//! the keys are read twice: first for each query's largest score, then for the exponentials below it, which weigh the
//! values. No score matrix is kept beyond a stage.

mod exponents;
mod plan;

use burn::backend::TensorMetadata;
use burn_cubecl::ops::reshape;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cmma::{self, Matrix};
use cubecl::prelude::*;
use half::f16;

use super::Past;
use super::attend::{Parts, normalizer};
use super::rows::load;
use crate::extension::DELTA_CHUNK;
use crate::gpu::cooperative::{ScaledRows, left, right, scaling, store, zero_sums};
use crate::gpu::launch::{CHUNK, Chunk, THREADS, addresses, buffer, client, element, grid};
use crate::gpu::places::{Pages, Pool, entry, place, pool, visible};
use crate::gpu::stored::Stored;
pub use plan::Plan;

/// Exponentials are at most 1. They are multiplied by this before they are rounded, so that F16 keeps small ones.
const WEIGHT_SCALE: f32 = 16384.0;

/// Launches attention on cooperative matrices. `parts` allocates the outputs, given the workgroups in one split.
pub fn launch(q: &CubeTensor, past: &Past, plan: Plan, plane: usize, parts: impl Fn(usize) -> Parts) -> Parts {
    let [tokens, heads, width] = q.shape().dims();
    let pass = past.call.pass;
    // A fragment has a row for each of a whole chunk's tokens, even in the last chunk.
    let rows = Stored::activations(reshape(q.clone(), [tokens * heads, width].into()));
    let queries = ScaledRows::new(&rows, DELTA_CHUNK * heads, plane);
    let exponents = exponents::launch(past, plan.heads.held);
    let workgroups = pass.chunks * heads / plan.together;
    let parts = parts(workgroups);
    // SAFETY: each workgroup is checked against the number of chunks and each place against the cache. Positions are
    // clamped to the chunk's own, and queries past its end are read from spare rows and not stored.
    unsafe {
        flash_attention_cooperative::launch_unchecked(
            &client(q),
            grid(workgroups * parts.splits),
            CubeDim::new_1d(THREADS as u32),
            addresses([&queries.values, &parts.results, &past.cache]),
            plan.heads.held.vector(),
            buffer(&queries.values),
            buffer(&queries.scales),
            buffer(&past.cache),
            buffer(&exponents),
            buffer(&past.places),
            buffer(&parts.results),
            parts.stats.as_ref().map(buffer).into(),
            pass.first_chunk(),
            pass.chunks,
            pool(past.call.cache),
            parts.splits,
            past.call.scale,
            plan,
            [parts.results.dtype, past.cache.dtype].map(element),
        );
    }
    parts
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn flash_attention_cooperative<O: Float, C: Float, N: Size>(
    q: &[Chunk<f16>],
    q_scales: &[f32],
    cache: &[Vector<C, N>],
    exponents: &[u32],
    places: &[i32],
    out: &mut [O],
    mut stats: ComptimeOption<&mut [f32]>,
    first_chunk: usize,
    chunks: usize,
    pool: &Pool,
    splits: usize,
    scale: f32,
    #[comptime] plan: Plan,
    #[define(O, C)] _dtypes: [ElemType; 2],
) {
    let heads = comptime!(plan.heads);
    let blocks = comptime!(heads.queries / plan.together);
    let split = CUBE_POS % splits;
    let first_head = CUBE_POS / splits % blocks * plan.together;
    let chunk = CUBE_POS / splits / blocks;
    if chunk >= chunks {
        terminate!();
    }
    // Later tokens have more to do, so they start first.
    let first_token = entry(places, first_chunk + chunks - 1 - chunk);
    let start = place(places, first_token);
    let count = min(start.length - start.offset, DELTA_CHUNK);
    let before = visible(places, first_token, pool);
    let length = select(before > 0, min(before + count - 1, pool.context), 0usize);
    // The row of `q` for the chunk's first token and this workgroup's first head.
    let first_row = first_token * heads.queries + first_head;

    let key_head = first_head / comptime!(heads.sharing());
    let value_head = key_head + comptime!(heads.cached - heads.keys);
    let run = first_token - start.offset;
    let keys = Head::new(exponents, places, pool, run, key_head, length, heads.cached);
    let values = Head::new(exponents, places, pool, run, value_head, length, heads.cached);

    let mut staged = Shared::<[Chunk<f16>]>::new_aligned_slice(comptime!(plan.positions * plan.stage_pitch()), 32usize);
    let mut scores = Shared::<[f32]>::new_aligned_slice(comptime!(plan.scores()), 32usize);
    let mut weights = Shared::<[f16]>::new_aligned_slice(comptime!(plan.queries() * plan.weight_pitch()), 32usize);
    let mut partial = Shared::<[f32]>::new_slice(THREADS);

    // This thread's part in the softmax: every `team`th position of one query.
    let team = comptime!(plan.team());
    let query = UNIT_POS as usize / team;
    let member = UNIT_POS as usize % team;
    let token = min(query % DELTA_CHUNK, count - 1);
    let row = first_row + token * heads.queries + query / DELTA_CHUNK;
    let seen = select(query % DELTA_CHUNK < count, visible(places, first_token + token, pool), 0usize);
    let score_scale = q_scales[row] * keys.inverse * scale;
    let own_scores = query * comptime!(plan.score_pitch()) + member;

    let begin = split * plan.positions;
    let stride = splits * plan.positions;
    let mut peak = f32::MIN.runtime();
    for first in range_stepped(begin, length, stride) {
        score::<C, N>(q, first_row, cache, places, &keys, first, &mut staged, &mut scores, plan);
        #[unroll]
        for i in 0..comptime!(plan.positions / team) {
            let own = scores[own_scores + comptime!(i * team)] * score_scale;
            peak = select(first + member + comptime!(i * team) < seen, max(peak, own), peak);
        }
    }
    partial[UNIT_POS as usize] = peak;
    sync_cube();
    #[unroll]
    for other in 0..team {
        peak = max(peak, partial[query * team + other]);
    }

    let mut mixed = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime!(plan.result_fragments().div_ceil(plan.workers)) {
        mixed.push(zero_sums(plan.side));
    }
    let mut total = 0.0f32;
    for first in range_stepped(begin, length, stride) {
        score::<C, N>(q, first_row, cache, places, &keys, first, &mut staged, &mut scores, plan);
        #[unroll]
        for i in 0..comptime!(plan.positions / team) {
            let own = scores[own_scores + comptime!(i * team)] * score_scale;
            let weight = select(first + member + comptime!(i * team) < seen, (own - peak).exp(), 0.0f32);
            total += weight;
            weights[query * comptime!(plan.weight_pitch()) + member + comptime!(i * team)] =
                f16::cast_from(weight * WEIGHT_SCALE);
        }
        if comptime!(plan.values_apart()) {
            stage::<C, N>(cache, places, &values, first, &mut staged, plan);
        }
        sync_cube();
        mix(&weights, &staged, &mut mixed, plan);
    }

    // The first of a team's elements of `partial` becomes the factor of its query's result.
    sync_cube();
    partial[UNIT_POS as usize] = total;
    sync_cube();
    if member == 0 {
        #[unroll]
        for other in 1..team {
            total += partial[query * team + other];
        }
        partial[UNIT_POS as usize] = normalizer(total) / WEIGHT_SCALE;
        #[comptime]
        if let ComptimeOption::Some(stats) = &mut stats {
            let at = 2 * (row * splits + split);
            if query % DELTA_CHUNK < count {
                stats[at] = peak;
                stats[at + 1] = total;
            }
        }
    }

    let area = comptime!(plan.side * plan.side);
    #[unroll]
    for round in 0..comptime!(plan.result_fragments().div_ceil(plan.workers)) {
        if (PLANE_POS as usize) < plan.workers {
            store(scores.as_mut_slice(), PLANE_POS as usize * area, &mixed[round], plan.side);
        }
        sync_cube();
        for index in range_stepped(UNIT_POS as usize, comptime!(plan.workers * area), THREADS) {
            let fragment = comptime!(round * plan.workers) + index / area;
            let query = fragment / comptime!(plan.result_columns()) * plan.side + index % area / plan.side;
            let column = fragment % comptime!(plan.result_columns()) * plan.side + index % plan.side;
            if fragment < comptime!(plan.result_fragments()) && query % DELTA_CHUNK < count {
                let row = first_row + query % DELTA_CHUNK * heads.queries + query / DELTA_CHUNK;
                out[(row * splits + split) * comptime!(heads.value_chunks * CHUNK) + column] =
                    O::cast_from(scores[index] * partial[query * team] * values.inverse);
            }
        }
        sync_cube();
    }
}

/// The keys or the values that a workgroup attends to.
#[derive(CubeType)]
struct Head {
    pages: Pages,
    /// The index of the KV cache's head, and the number of positions.
    head: usize,
    length: usize,
    /// The scale that fits the keys or values to F16 as they are staged, and its inverse.
    factor: f32,
    inverse: f32,
}

#[cube]
impl Head {
    /// One of the cache's `heads`, for the run that starts at the token `run`.
    fn new(
        exponents: &[u32],
        places: &[i32],
        pool: &Pool,
        run: usize,
        head: usize,
        length: usize,
        #[comptime] heads: usize,
    ) -> Head {
        let (factor, inverse) = scaling(exponents::of_head(exponents, run * heads + head));
        Head { pages: Pages::of(places, run, pool, heads), head, length, factor, inverse }
    }
}

/// Fills the stage with the positions from `first` on. Those past the end repeat the last.
#[cube]
fn stage<C: Float, N: Size>(
    cache: &[Vector<C, N>],
    places: &[i32],
    head: &Head,
    first: usize,
    staged: &mut Shared<[Chunk<f16>]>,
    #[comptime] plan: Plan,
) {
    let chunks = comptime!(plan.heads.key_chunks);
    #[unroll]
    for round in 0..comptime!((plan.positions * chunks).div_ceil(THREADS)) {
        let index = comptime!(round * THREADS) + UNIT_POS as usize;
        if comptime!((round + 1) * THREADS <= plan.positions * chunks) || index < comptime!(plan.positions * chunks) {
            let (position, chunk) = (index / chunks, index % chunks);
            let row = head.pages.row(places, head.head, min(first + position, head.length - 1));
            let stored = load::<f32, C, N>(cache, row, chunk, chunks, plan.heads.held);
            staged[position * comptime!(plan.stage_pitch()) + chunk] =
                Chunk::<f16>::cast_from(stored * Chunk::<f32>::new(head.factor));
        }
    }
}

/// Stages the keys from `first` on, and writes their unscaled products with the queries to `scores`.
/// It has a barrier at each end.
#[cube]
fn score<C: Float, N: Size>(
    q: &[Chunk<f16>],
    first_row: usize,
    cache: &[Vector<C, N>],
    places: &[i32],
    keys: &Head,
    first: usize,
    staged: &mut Shared<[Chunk<f16>]>,
    scores: &mut Shared<[f32]>,
    #[comptime] plan: Plan,
) {
    sync_cube();
    stage::<C, N>(cache, places, keys, first, staged, plan);
    sync_cube();
    let (side, chunks) = (comptime!(plan.side), comptime!(plan.heads.key_chunks));
    let columns = comptime!(plan.positions / side);
    if (PLANE_POS as usize) < plan.workers {
        for fragment in range_stepped(PLANE_POS as usize, comptime!(plan.queries() / side * columns), plan.workers) {
            let query = fragment / columns * side;
            let position = fragment % columns * side;
            // The rows of a fragment are one head's, a token apart.
            let queries = (first_row + query % DELTA_CHUNK * plan.heads.queries + query / DELTA_CHUNK) * chunks;
            let sums = zero_sums(side);
            for step in 0..comptime!(chunks * CHUNK / side) {
                let chunk = step * comptime!(side / CHUNK);
                let own = left(q, queries + chunk, comptime!(plan.heads.queries * chunks * CHUNK), side);
                let at = position * comptime!(plan.stage_pitch()) + chunk;
                let key = right(staged.as_slice(), at, comptime!(plan.stage_pitch() * CHUNK), true, side);
                cmma::execute(&own, &key, &sums, &sums);
            }
            let pitch = comptime!(plan.score_pitch());
            store(scores.as_mut_slice(), query * pitch + position, &sums, pitch);
        }
    }
    sync_cube();
}

/// Adds the staged values, each times its weight, to this worker's fragments of the result.
#[cube]
fn mix(
    weights: &Shared<[f16]>,
    staged: &Shared<[Chunk<f16>]>,
    mixed: &mut Sequence<Matrix<f32>>,
    #[comptime] plan: Plan,
) {
    let side = comptime!(plan.side);
    if (PLANE_POS as usize) < plan.workers {
        for step in 0..comptime!(plan.positions / side) {
            #[unroll]
            for round in 0..comptime!(plan.result_fragments().div_ceil(plan.workers)) {
                // A worker with no fragment left repeats the last, which is not stored twice.
                let fragment =
                    min(comptime!(round * plan.workers) + PLANE_POS as usize, comptime!(plan.result_fragments() - 1));
                let query = fragment / comptime!(plan.result_columns()) * side;
                let chunk = fragment % comptime!(plan.result_columns()) * comptime!(side / CHUNK);
                let pitch = comptime!(plan.weight_pitch());
                let own = left(weights.as_slice(), query * pitch + step * side, pitch, side);
                let at = step * comptime!(side * plan.stage_pitch()) + chunk;
                let value = right(staged.as_slice(), at, comptime!(plan.stage_pitch() * CHUNK), false, side);
                cmma::execute(&own, &value, &mixed[round], &mixed[round]);
            }
        }
    }
}

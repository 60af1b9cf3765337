//! Attention on matrix cores.
//!
//! A workgroup serves one key head and one chunk of the pass, whose *queries* are its tokens times the heads that
//! share that key head. A plane keeps 16 of them in registers, with their results, while keys and values pass
//! through shared memory. The exponentials are rounded to the activations' dtype before they weigh the values.

mod plan;
mod softmax;

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use super::attend::{Parts, normalizer};
use crate::extension::DELTA_CHUNK;
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, element, grid, planes};
use crate::gpu::places::{entry, locate, place};
use crate::gpu::staging::{commit, copy, wait};
pub use plan::Plan;
use softmax::Softmax;

/// `parts` takes the number of workgroups for each split.
pub fn launch(q: &CubeTensor, past: &Past, plan: Plan, parts: impl Fn(usize) -> Parts) -> Parts {
    let (pass, [slots, _, context, _]) = (past.call.pass, past.call.cache);
    let workgroups = pass.chunks * plan.heads.keys * plan.blocks;
    let parts = parts(workgroups);
    // SAFETY: each workgroup is checked against the number of chunks, each place against the cache, and queries
    // and positions are clamped to the chunk's own.
    unsafe {
        flash_attention_matrix::launch_unchecked(
            &client(q),
            grid(workgroups * parts.splits),
            planes(plan.plane, plan.groups * plan.shares),
            addresses([q, &parts.results, &past.cache]),
            buffer(q),
            buffer(&past.cache),
            buffer(&past.places),
            buffer(&parts.results),
            parts.stats.as_ref().map(buffer).into(),
            pass.first_chunk(),
            pass.chunks,
            slots,
            context,
            parts.splits,
            past.call.scale,
            plan,
            [q.dtype, parts.results.dtype].map(element),
        );
    }
    parts
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn flash_attention_matrix<F: Float, O: Float>(
    q: &[Vector<F, Const<2>>],
    cache: &[Chunk<F>],
    places: &[i32],
    out: &mut [O],
    mut stats: ComptimeOption<&mut [f32]>,
    first_chunk: usize,
    chunks: usize,
    slots: usize,
    context: usize,
    splits: usize,
    scale: f32,
    #[comptime] plan: Plan,
    #[define(F, O)] _dtypes: [ElemType; 2],
) {
    let (heads, cores, sharing) = (comptime!(plan.heads), comptime!(plan.cores), comptime!(plan.heads.sharing()));
    let (split, work) = (CUBE_POS % splits, CUBE_POS / splits);
    let (block, key_head, chunk) =
        (work % plan.blocks, work / plan.blocks % heads.keys, work / plan.blocks / heads.keys);
    if chunk >= chunks {
        terminate!();
    }
    // Later tokens have more to do, so they start first.
    let first_token = entry(places, first_chunk + chunks - 1 - chunk);
    let start = place(places, first_token);
    let count = min(start.length - start.offset, DELTA_CHUNK);
    let first_query = (block * plan.groups + UNIT_POS_Y as usize / plan.shares) * SIDE;
    let share = UNIT_POS_Y as usize % plan.shares;
    let (_, before) = locate(places, first_token, slots, context);
    let past = Keys {
        first: (start.slot * heads.cached + key_head) * context,
        to_values: heads.keys * context,
        length: select(before > 0, min(before + count - 1, context), 0usize),
    };

    let mut shared = Shared::<[Chunk<F>]>::new_slice(comptime!(plan.staged()));
    let mut exchange = Shared::<[f32]>::new_slice(comptime!(plan.exchanged()));
    let (begin, stride) = (split * comptime!(plan.positions()), splits * comptime!(plan.positions()));
    if comptime!(plan.copies) {
        stage::<F>(cache, &past, begin, &mut shared, 0usize, plan);
    }

    let mut softmax = Softmax::new(plan);
    let mut rows = Array::<usize>::new(comptime!(cores.rows()));
    let mut queries = Array::<u32>::new(comptime!(plan.key_squares() * cores.words()));
    #[unroll]
    for row in 0..comptime!(cores.rows()) {
        let query = min(first_query + fragment::row(row, cores), count * sharing - 1);
        let token = first_token + query / sharing;
        let (_, seen) = locate(places, token, slots, context);
        softmax.seen[row] = seen;
        rows[row] = token * heads.queries + key_head * sharing + query % sharing;
        let own = rows[row] * comptime!(heads.key_chunks * CHUNK) + share * comptime!(plan.key_squares() * SIDE);
        #[unroll]
        for i in 0..comptime!(plan.key_squares() * cores.run()) {
            let (square, word) = (comptime!(i / cores.run()), comptime!(i % cores.run()));
            queries[comptime!(square * cores.words() + row * cores.run() + word)] =
                u32::reinterpret(q[(own + fragment::column(word, cores)) / 2 + comptime!(square * SIDE / 2)]);
        }
    }
    let mut mixed = zeros(comptime!(plan.value_squares() * cores.sums()));

    let mut current = 0usize;
    for first in range_stepped(begin, past.length, stride) {
        if comptime!(plan.copies) {
            wait(0usize);
            sync_cube();
            stage::<F>(cache, &past, first + stride, &mut shared, comptime!(plan.stage()) - current, plan);
        } else {
            sync_cube();
            stage::<F>(cache, &past, first, &mut shared, 0usize, plan);
            sync_cube();
        }
        let mut scores = score::<F>(&queries, &shared, current + share * comptime!(2 * plan.key_squares()), plan);
        if comptime!(plan.shares > 1) {
            add_shares(&mut scores, &mut exchange, plan);
        }
        softmax.absorb::<F>(&mut scores, &mut mixed, first, scale);
        let values = current + comptime!(plan.values()) + share * comptime!(2 * plan.value_squares());
        mix::<F>(&scores, &shared, values, &mut mixed, plan);
        if comptime!(plan.copies) {
            current = comptime!(plan.stage()) - current;
        }
    }

    #[unroll]
    for row in 0..comptime!(cores.rows()) {
        let (total, part) = (softmax.total(row), rows[row] * splits + split);
        let factor = normalizer(total);
        if first_query + fragment::row(row, cores) < count * sharing {
            let own = part * comptime!(heads.value_chunks * CHUNK) + share * comptime!(plan.value_squares() * SIDE);
            #[unroll]
            for nth in 0..comptime!(plan.value_squares() * cores.sums()) {
                if comptime!(cores.row_of(nth) == row) {
                    let (_, column) = fragment::position::<F>(comptime!(nth % cores.sums()), cores);
                    out[own + column + comptime!(nth / cores.sums() * SIDE)] = O::cast_from(mixed[nth] * factor);
                }
            }
            // Every lane that holds this query writes the same.
            #[comptime]
            if let ComptimeOption::Some(stats) = &mut stats {
                stats[2 * part] = softmax.peaks[row];
                stats[2 * part + 1] = total;
            }
        }
    }
}

/// A head's positions in the cache.
#[derive(CubeType)]
struct Keys {
    first: usize,
    /// From a key to its value, where those are apart.
    to_values: usize,
    length: usize,
}

#[cube]
fn zeros(#[comptime] count: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        values[i] = 0.0;
    }
    values
}

/// Fills the stage at `to` with the positions from `first` on, if there are any. Those past the end repeat the last.
#[cube]
fn stage<F: Float>(
    cache: &[Chunk<F>],
    keys: &Keys,
    first: usize,
    shared: &mut Shared<[Chunk<F>]>,
    to: usize,
    #[comptime] plan: Plan,
) {
    // Eight lanes take a cache line of one position.
    let (chunks, loaders) = (comptime!(plan.heads.key_chunks), comptime!(plan.threads() / 8));
    let own = UNIT_POS as usize % 8;
    if first < keys.length {
        for position in range_stepped(UNIT_POS as usize / 8, comptime!(plan.positions()), loaders) {
            let key = keys.first + min(first + position, keys.length - 1);
            #[unroll]
            for line in 0..comptime!(chunks.div_ceil(8)) {
                let chunk = own + comptime!(8 * line);
                let at = to + position * comptime!(plan.pitch()) + chunk;
                if comptime!(8 * line + 8 <= chunks) || chunk < chunks {
                    copy::<F, Const<CHUNK>>(cache, key * chunks + chunk, shared, at, plan.copies);
                    if comptime!(plan.values() > 0) {
                        let value = (key + keys.to_values) * chunks + chunk;
                        copy::<F, Const<CHUNK>>(cache, value, shared, at + comptime!(plan.values()), plan.copies);
                    }
                }
            }
        }
    }
    if comptime!(plan.copies) {
        commit();
    }
}

/// This plane's share of the scores, for the keys at `shared[keys..]`.
#[cube]
fn score<F: Float>(
    queries: &Array<u32>,
    shared: &Shared<[Chunk<F>]>,
    keys: usize,
    #[comptime] plan: Plan,
) -> Array<f32> {
    let (cores, pitch) = (comptime!(plan.cores), comptime!(plan.pitch()));
    let mut scores = zeros(comptime!(plan.scores()));
    #[unroll]
    for square in 0..comptime!(plan.key_squares()) {
        #[unroll]
        for i in 0..plan.span {
            let key = fragment::read::<F>(shared, keys + comptime!(i * SIDE * pitch + 2 * square), pitch, false, cores);
            fragment::multiply::<F>(
                queries,
                &key,
                &mut scores,
                comptime!([square * cores.words(), 0, i * cores.sums()]),
                cores,
            );
        }
    }
    scores
}

/// Gives every plane of a group the sum of their shares. The next stage's barrier guards the next call.
#[cube]
fn add_shares(scores: &mut Array<f32>, exchange: &mut Shared<[f32]>, #[comptime] plan: Plan) {
    let threads = comptime!(plan.threads());
    #[unroll]
    for i in 0..comptime!(plan.scores()) {
        exchange[comptime!(i * threads) + UNIT_POS as usize] = scores[i];
    }
    sync_cube();
    let first = UNIT_POS_Y as usize / plan.shares * comptime!(plan.shares * plan.plane) + UNIT_POS_X as usize;
    #[unroll]
    for i in 0..comptime!(plan.scores()) {
        scores[i] = exchange[comptime!(i * threads) + first];
        #[unroll]
        for share in 1..plan.shares {
            scores[i] += exchange[comptime!(i * threads + share * plan.plane) + first];
        }
    }
}

/// Adds the values at `shared[values..]` to `mixed`, each times its weight.
#[cube]
fn mix<F: Float>(
    weights: &Array<f32>,
    shared: &Shared<[Chunk<F>]>,
    values: usize,
    mixed: &mut Array<f32>,
    #[comptime] plan: Plan,
) {
    let (cores, pitch) = (comptime!(plan.cores), comptime!(plan.pitch()));
    #[unroll]
    for i in 0..plan.span {
        let own = fragment::of_sums::<F>(weights, comptime!(i * cores.sums()), cores);
        #[unroll]
        for square in 0..comptime!(plan.value_squares()) {
            let value =
                fragment::read::<F>(shared, values + comptime!(i * SIDE * pitch + 2 * square), pitch, true, cores);
            fragment::multiply::<F>(&own, &value, mixed, comptime!([0, 0, square * cores.sums()]), cores);
        }
    }
}

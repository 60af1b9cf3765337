//! Flash attention on matrix cores.
//!
//! A workgroup serves one key head and one chunk of the pass, whose *queries* are its tokens times the heads that
//! share that key head. A plane keeps 16 of them in registers, with their results, while keys and values pass
//! through shared memory. The exponentials are rounded to the activations' dtype before they weigh the values.

mod plan;
mod queries;
mod softmax;
mod warpgroups;

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use super::attend::{Parts, normalizer};
use super::rows::load;
use crate::extension::DELTA_CHUNK;
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::early::{await_inputs, is_early};
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, element, grid, planes};
use crate::gpu::places::{Pages, Pool, entry, place, pool, visible};
use crate::gpu::staging::{commit, copy_async, wait};
use crate::gpu::warpgroups::{PERIOD, publish_copies, read_sums};
use plan::LINE;
pub use plan::Plan;
use queries::{Queries, load_queries};
use softmax::Softmax;

/// Launches flash attention on matrix cores. `parts` allocates the outputs, given the workgroups in one split.
pub fn launch(q: &CubeTensor, past: &Past, plan: Plan, parts: impl Fn(usize) -> Parts) -> Parts {
    let pass = past.call.pass;
    let workgroups = pass.chunks * plan.heads.keys * plan.blocks;
    let parts = parts(workgroups);
    // SAFETY: each workgroup is checked against the number of chunks, each place against the cache, and queries
    // and positions are clamped to the chunk's own.
    unsafe {
        flash_attention_matrix_early::launch_unchecked(
            &client(q),
            grid(workgroups * parts.splits),
            planes(plan.plane, plan.groups * plan.shares),
            addresses([q, &parts.results, &past.cache]),
            plan.heads.held.vector(),
            buffer(q),
            buffer(&past.cache),
            buffer(&past.places),
            buffer(&parts.results),
            parts.stats.as_ref().map(buffer).into(),
            pass.first_chunk(),
            pass.chunks,
            pool(past.call.cache),
            parts.splits,
            past.call.scale,
            plan,
            [q.dtype, parts.results.dtype, past.cache.dtype].map(element),
        );
    }
    parts
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn flash_attention_matrix_early<F: Float, O: Float, C: Float, N: Size>(
    q: &[Vector<F, Const<2>>],
    cache: &[Vector<C, N>],
    places: &[i32],
    out: &mut [O],
    mut stats: ComptimeOption<&mut [f32]>,
    first_chunk: usize,
    chunks: usize,
    pool: &Pool,
    splits: usize,
    scale: f32,
    #[comptime] plan: Plan,
    #[define(F, O, C)] _dtypes: [ElemType; 3],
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
    let first_query = (block * plan.groups + UNIT_POS_Y as usize % plan.groups) * SIDE;
    let share = UNIT_POS_Y as usize / plan.groups;
    let before = visible(places, first_token, pool);
    let past = Keys {
        pages: Pages::of(places, first_token, pool, heads.cached),
        head: key_head,
        length: select(before > 0, min(before + count - 1, pool.context), 0usize),
    };

    let mut shared = Shared::<[Chunk<F>]>::new_aligned_slice(
        comptime!(plan.staged()),
        comptime!(if plan.warpgroups { PERIOD } else { 16 }),
    );
    let mut exchange = Shared::<[f32]>::new_slice(comptime!(plan.exchanged()));
    let (begin, stride) = (split * comptime!(plan.positions()), splits * comptime!(plan.positions()));
    let owned = Queries { first_token, count, key_head, heads };
    let mut softmax = Softmax::new(plan);
    #[unroll]
    for row in 0..comptime!(cores.rows()) {
        softmax.seen[row] = visible(places, owned.token(first_query + fragment::row(row, cores)), pool);
    }

    // Positions from before this pass are in the cache already. A stage that has others is filled again, by then from L2.
    let early = is_early();
    let stages_early = comptime!(early && plan.copies && !plan.warpgroups);
    if stages_early {
        stage::<F, C, N>(cache, places, &past, begin, &mut shared, 0usize, plan);
    }
    await_inputs();
    let mut queries = Array::<u32>::new(comptime!(plan.key_fragments() * cores.words()));
    let mut warpgroup = 0usize;
    if comptime!(plan.warpgroups) {
        warpgroup = crate::gpu::warpgroups::warpgroup();
        warpgroups::declare(plan);
        warpgroups::stage_queries::<F>(q, &owned, block * comptime!(plan.groups * SIDE), &mut shared, plan);
    } else {
        load_queries::<F>(q, &owned, first_query, share, &mut queries, plan);
    }
    if comptime!(plan.copies) {
        if comptime!(!stages_early) || begin + comptime!(plan.positions()) + start.offset > start.position {
            if stages_early {
                wait(0usize);
            }
            stage::<F, C, N>(cache, places, &past, begin, &mut shared, 0usize, plan);
        }
    }
    let mut mixed = zeros(comptime!(plan.results()));

    let mut current = 0usize;
    for first in range_stepped(begin, past.length, stride) {
        if comptime!(plan.copies) {
            wait(0usize);
            if comptime!(plan.warpgroups) {
                publish_copies();
            }
            sync_cube();
            if comptime!(plan.warpgroups) {
                warpgroups::start_scores::<F>(&shared, current, warpgroup, plan);
            }
            let next = comptime!(plan.stage()) - current;
            stage::<F, C, N>(cache, places, &past, first + stride, &mut shared, next, plan);
        } else {
            sync_cube();
            stage::<F, C, N>(cache, places, &past, first, &mut shared, 0usize, plan);
            sync_cube();
        }
        let mut scores = if comptime!(plan.warpgroups) {
            warpgroups::await_scores(plan)
        } else {
            score::<F>(&queries, &shared, current + 2 * share, plan)
        };
        if comptime!(plan.shares > 1) {
            add_shares(&mut scores, &mut exchange, plan);
        }
        let fades = softmax.absorb::<F>(&mut scores, first, scale);
        if comptime!(plan.warpgroups) {
            warpgroups::mix::<F>(&scores, &fades, &shared, current, warpgroup, plan);
        } else {
            let values = current + comptime!(plan.values()) + share * comptime!(2 * plan.value_fragments());
            mix::<F>(&scores, &fades, &shared, values, &mut mixed, plan);
        }
        if comptime!(plan.copies) {
            current = comptime!(plan.stage()) - current;
        }
    }
    if comptime!(plan.warpgroups) {
        read_sums(&mut mixed, comptime!(plan.results()));
    }

    #[unroll]
    for row in 0..comptime!(cores.rows()) {
        let (total, part) = (softmax.total(row), owned.row(first_query + fragment::row(row, cores)) * splits + split);
        let factor = normalizer(total);
        if first_query + fragment::row(row, cores) < count * sharing {
            let own = part * comptime!(heads.value_chunks * CHUNK) + share * comptime!(plan.value_fragments() * SIDE);
            #[unroll]
            for nth in 0..comptime!(plan.results()) {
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

/// A head's positions in the KV cache.
#[derive(CubeType)]
struct Keys {
    pages: Pages,
    head: usize,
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
fn stage<F: Float, C: Float, N: Size>(
    cache: &[Vector<C, N>],
    places: &[i32],
    keys: &Keys,
    first: usize,
    shared: &mut Shared<[Chunk<F>]>,
    to: usize,
    #[comptime] plan: Plan,
) {
    // Eight lanes take a cache line of one position.
    let (chunks, loaders) = (comptime!(plan.heads.key_chunks), comptime!(plan.threads() / LINE));
    let own = UNIT_POS as usize % LINE;
    if first < keys.length {
        for position in range_stepped(UNIT_POS as usize / LINE, comptime!(plan.positions()), loaders) {
            let key = keys.pages.row(places, keys.head, min(first + position, keys.length - 1));
            let start = if comptime!(plan.warpgroups) {
                position * LINE + (own ^ (position % 8))
            } else {
                position * comptime!(plan.pitch()) + own
            };
            #[unroll]
            for line in 0..comptime!(chunks.div_ceil(LINE)) {
                let (chunk, at) = (own + comptime!(LINE * line), to + start + comptime!(line * plan.line_stride()));
                if comptime!(LINE * (line + 1) <= chunks) || chunk < chunks {
                    stage_chunk::<F, C, N>(cache, key, own, comptime!(LINE * line), shared, at, plan);
                    if comptime!(plan.values() > 0) {
                        let value = key + plan.heads.keys * keys.pages.rows;
                        stage_chunk::<F, C, N>(
                            cache,
                            value,
                            own,
                            comptime!(LINE * line),
                            shared,
                            at + comptime!(plan.values()),
                            plan,
                        );
                    }
                }
            }
        }
    }
    if comptime!(plan.copies) {
        commit();
    }
}

/// Copies the chunk `own + further` of a row of the cache to `shared[to]`.
#[cube]
fn stage_chunk<F: Float, C: Float, N: Size>(
    cache: &[Vector<C, N>],
    row: usize,
    own: usize,
    #[comptime] further: usize,
    shared: &mut Shared<[Chunk<F>]>,
    to: usize,
    #[comptime] plan: Plan,
) {
    if comptime!(plan.copies) {
        copy_async::<C, N, F, Const<CHUNK>>(cache, row * plan.heads.key_chunks + own, further, shared, to);
    } else {
        shared[to] = load::<F, C, N>(cache, row, own + further, plan.heads.key_chunks, plan.heads.held);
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
    for nth_fragment in 0..comptime!(plan.key_fragments()) {
        #[unroll]
        for i in 0..plan.span {
            let key = fragment::read::<F>(
                shared,
                keys + comptime!(i * SIDE * pitch + 2 * nth_fragment * plan.shares),
                pitch,
                false,
                cores,
            );
            fragment::multiply::<F>(
                queries,
                &key,
                &mut scores,
                comptime!([nth_fragment * cores.words(), 0, i * cores.sums()]),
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
    let first = UNIT_POS as usize % comptime!(plan.groups * plan.plane);
    #[unroll]
    for i in 0..comptime!(plan.scores()) {
        scores[i] = exchange[comptime!(i * threads) + first];
        #[unroll]
        for share in 1..plan.shares {
            scores[i] += exchange[comptime!(i * threads + share * plan.groups * plan.plane) + first];
        }
    }
}

/// Multiplies `mixed` by `fades`, and adds the values at `shared[values..]`, each times its weight.
#[cube]
fn mix<F: Float>(
    weights: &Array<f32>,
    fades: &Array<f32>,
    shared: &Shared<[Chunk<F>]>,
    values: usize,
    mixed: &mut Array<f32>,
    #[comptime] plan: Plan,
) {
    let (cores, pitch) = (comptime!(plan.cores), comptime!(plan.pitch()));
    #[unroll]
    for i in 0..comptime!(plan.results()) {
        mixed[i] *= fades[comptime!(cores.row_of(i))];
    }
    #[unroll]
    for i in 0..plan.span {
        let own = fragment::of_sums::<F>(weights, comptime!(i * cores.sums()), cores);
        #[unroll]
        for nth_fragment in 0..comptime!(plan.value_fragments()) {
            let value = fragment::read::<F>(
                shared,
                values + comptime!(i * SIDE * pitch + 2 * nth_fragment),
                pitch,
                true,
                cores,
            );
            fragment::multiply::<F>(&own, &value, mixed, comptime!([0, 0, nth_fragment * cores.sums()]), cores);
        }
    }
}

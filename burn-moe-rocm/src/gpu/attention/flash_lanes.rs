//! Flash attention without matrix instructions, which F32 always takes.
//!
//! A plane serves one token and a few query heads that share a key head. Its lanes form *teams* that
//! span a row, and each team takes every so-manyth position.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use super::attend::{Heads, Parts, normalizer};
use super::rows::load;
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, element, grid, planes};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::gpu::sums::{dot, team_max, team_sum};

const PLANES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    heads: Heads,
    /// Lanes in a team.
    team: usize,
    /// Query heads that a plane serves.
    together: usize,
    /// Positions that a team loads at once.
    batch: usize,
    plane: usize,
}

impl Plan {
    pub fn new(heads: Heads, hardware: &Hardware) -> Self {
        let team = heads.value_chunks.next_power_of_two().min(hardware.plane);
        // Query heads served together and positions in a batch both cost registers for every chunk that a lane holds.
        let most = if heads.key_chunks > team { 2 } else { 4 };
        let together = (1..=most).rfind(|&count| heads.sharing().is_multiple_of(count)).unwrap_or(1);
        Self { heads, team, together, batch: most, plane: hardware.plane }
    }
}

/// Launches flash attention on plain lanes. `parts` allocates the outputs, given the workgroups in one split.
pub fn launch(q: &CubeTensor, past: &Past, plan: Plan, parts: impl Fn(usize) -> Parts) -> Parts {
    let tokens = past.call.pass.tokens;
    let work = tokens * plan.heads.queries / plan.together;
    let parts = parts(work.div_ceil(PLANES));
    // SAFETY: each plane is checked against the amount of work, each place against the cache, and each
    // position and chunk is clamped to the token's own.
    unsafe {
        flash_attention_lanes::launch_unchecked(
            &client(q),
            grid((work * parts.splits).div_ceil(PLANES)),
            planes(plan.plane, PLANES),
            addresses([q, &parts.results, &past.cache]),
            plan.heads.held.vector(),
            buffer(q),
            buffer(&past.cache),
            buffer(&past.places),
            buffer(&parts.results),
            parts.stats.as_ref().map(buffer).into(),
            tokens,
            pool(past.call.cache),
            parts.splits,
            past.call.scale,
            plan,
            [q.dtype, parts.results.dtype, past.cache.dtype].map(element),
        );
    }
    parts
}

/// One query head's share in one lane.
#[derive(CubeType)]
struct Head {
    query: Array<Chunk<f32>>,
    mixed: Array<Chunk<f32>>,
    /// The largest score so far, and the sum of the exponentials below it.
    running: Array<f32>,
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn flash_attention_lanes<F: Float, O: Float, C: Float, N: Size>(
    q: &[Chunk<F>],
    cache: &[Vector<C, N>],
    places: &[i32],
    out: &mut [Chunk<O>],
    mut stats: ComptimeOption<&mut [f32]>,
    tokens: usize,
    pool: &Pool,
    splits: usize,
    scale: f32,
    #[comptime] plan: Plan,
    #[define(F, O, C)] _dtypes: [ElemType; 3],
) {
    // Tokens vary fastest, so the planes of a prefill workgroup share their keys in the cache.
    let work = CUBE_POS * PLANES + UNIT_POS_Y as usize;
    let (token, split) = (work % tokens, work / tokens % splits);
    let first_head = work / tokens / splits * plan.together;
    if first_head >= plan.heads.queries {
        terminate!();
    }
    let teams = comptime!(plan.plane / plan.team);
    let (team, member) = (UNIT_POS_X as usize / plan.team, UNIT_POS_X as usize % plan.team);
    // The chunks of a key and of a value that a lane holds.
    let (held, mixing) =
        (comptime!(plan.heads.key_chunks.div_ceil(plan.team)), comptime!(plan.heads.value_chunks.div_ceil(plan.team)));
    let length = visible(places, token, pool);
    let pages = Pages::of(places, token, pool, plan.heads.cached);
    let key_head = first_head / comptime!(plan.heads.sharing());

    let mut heads = Sequence::<Head>::new();
    #[unroll]
    for h in 0..plan.together {
        let mut head = Head { query: Array::new(held), mixed: Array::new(mixing), running: Array::new(2usize) };
        #[unroll]
        for c in 0..held {
            let chunk = member + c * plan.team;
            let query = q[(token * plan.heads.queries + first_head + h) * plan.heads.key_chunks
                + min(chunk, plan.heads.key_chunks - 1)];
            head.query[c] =
                select(chunk < plan.heads.key_chunks, Chunk::<f32>::cast_from(query), Chunk::<f32>::new(0.0));
        }
        #[unroll]
        for c in 0..mixing {
            head.mixed[c] = Chunk::<f32>::new(0.0);
        }
        head.running[0] = f32::MIN;
        head.running[1] = 0.0;
        heads.push(head);
    }

    let span = comptime!(teams * plan.batch);
    for first in range_stepped(split * span, length, splits * span) {
        let mut k = Array::<Chunk<F>>::new(comptime!(plan.batch * held));
        let mut v = Array::<Chunk<F>>::new(comptime!(plan.batch * held));
        #[unroll]
        for nth in 0..plan.batch {
            let row = pages.row(places, key_head, min(first + comptime!(nth * teams) + team, length - 1));
            #[unroll]
            for c in 0..held {
                let i = comptime!(nth * held + c);
                let chunk = min(member + comptime!(c * plan.team), plan.heads.key_chunks - 1);
                k[i] = load::<F, C, N>(cache, row, chunk, plan.heads.key_chunks, plan.heads.held);
                v[i] = if comptime!(plan.heads.cached > plan.heads.keys) {
                    let row = row + plan.heads.keys * pages.rows;
                    load::<F, C, N>(cache, row, chunk, plan.heads.key_chunks, plan.heads.held)
                } else {
                    k[i]
                };
            }
        }
        #[unroll]
        for h in 0..plan.together {
            absorb::<F>(&mut heads[h], &k, &v, length - first, scale, plan);
        }
    }

    #[unroll]
    for h in 0..plan.together {
        let head = &heads[h];
        let peak = team_max::<f32>(head.running[0], plan.plane);
        let fade = (head.running[0] - peak).exp();
        let total = across_teams(head.running[1] * fade, plan);
        let row = (token * plan.heads.queries + first_head + h) * splits + split;
        #[unroll]
        for c in 0..mixing {
            let mut mixed = head.mixed[c] * Chunk::<f32>::new(fade);
            #[unroll]
            for i in 0..CHUNK {
                mixed.insert(i, across_teams(mixed.extract(i), plan));
            }
            let chunk = member + c * plan.team;
            if team == 0 && chunk < plan.heads.value_chunks {
                out[row * plan.heads.value_chunks + chunk] =
                    Chunk::<O>::cast_from(mixed * Chunk::<f32>::new(normalizer(total)));
            }
        }
        if UNIT_POS_X == 0 {
            #[comptime]
            if let ComptimeOption::Some(stats) = &mut stats {
                stats[2 * row] = peak;
                stats[2 * row + 1] = total;
            }
        }
    }
}

/// One step of the online softmax: takes a batch of keys and values into a head's running sums. Only the plane's first
/// `left` positions are real.
#[cube]
fn absorb<F: Float>(
    head: &mut Head,
    k: &Array<Chunk<F>>,
    v: &Array<Chunk<F>>,
    left: usize,
    scale: f32,
    #[comptime] plan: Plan,
) {
    let (held, mixing) =
        (comptime!(plan.heads.key_chunks.div_ceil(plan.team)), comptime!(plan.heads.value_chunks.div_ceil(plan.team)));
    let mut scores = Array::<f32>::new(plan.batch);
    let mut peak = head.running[0];
    #[unroll]
    for i in 0..plan.batch {
        let mut score = 0.0f32;
        #[unroll]
        for c in 0..held {
            score = dot(head.query[c], Chunk::<f32>::cast_from(k[comptime!(i * held + c)]), score);
        }
        let real = comptime!(i * (plan.plane / plan.team)) + UNIT_POS_X as usize / plan.team < left;
        scores[i] = select(real, team_sum(score, plan.team) * scale, f32::NEG_INFINITY);
        peak = max(peak, scores[i]);
    }
    let fade = (head.running[0] - peak).exp();
    head.running[0] = peak;
    head.running[1] *= fade;
    #[unroll]
    for i in 0..plan.batch {
        scores[i] = (scores[i] - peak).exp();
        head.running[1] += scores[i];
    }
    #[unroll]
    for c in 0..mixing {
        let mut mixed = head.mixed[c] * Chunk::<f32>::new(fade);
        #[unroll]
        for i in 0..plan.batch {
            mixed = fma(Chunk::<f32>::new(scores[i]), Chunk::<f32>::cast_from(v[comptime!(i * held + c)]), mixed);
        }
        head.mixed[c] = mixed;
    }
}

/// The sum over the same member of every team.
#[cube]
fn across_teams(value: f32, #[comptime] plan: Plan) -> f32 {
    let mut sum = value;
    #[unroll]
    for level in 0..comptime!((plan.plane / plan.team).ilog2()) {
        sum += plane_shuffle_xor(sum, comptime!((plan.team as u32) << level));
    }
    sum
}

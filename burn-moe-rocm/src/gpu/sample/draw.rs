//! From scores to a token: top-k and top-p by radix select, then min-p and the draw. A workgroup takes one row.

use cubecl::prelude::*;

use super::{Plan, field};
use crate::gpu::launch::THREADS;
use crate::gpu::sums::{team_scan, team_sum};
use crate::sampling::table::{HEADER, MIN_P, POSITION, ROOM, SEED_HIGH, SEED_LOW, TEMPERATURE, TOP_K, TOP_P};
use crate::sampling::{BELOW_ONE, MIX, NEGLIGIBLE, TO_UNIT};

/// Top-p adds probabilities up as integers, in any order. This is a probability of 1.
const WHOLE_MASS: f32 = 2_147_483_648.0;

/// The tokens that are still kept: those in some blocks whose key is at least the floor.
///
/// A token's *key* is its score's bits in rising order, then the complement of its id, so no two are equal.
#[derive(CubeType)]
struct Kept {
    /// The row's first score.
    start: usize,
    blocks: Shared<[u32]>,
    /// Tokens in those blocks.
    length: usize,
    floor_high: u32,
    floor_low: u32,
    largest: f32,
    temperature: f32,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Kept {
    /// The id of one of the blocks' `length` tokens.
    fn id(&self, index: usize) -> u32 {
        let block = comptime!(self.plan.block);
        (self.blocks[index / block] as usize * block + index % block) as u32
    }

    fn has(&self, score: f32, id: u32) -> bool {
        let high = high_key(score);
        high > self.floor_high || (high == self.floor_high && low_key(id) >= self.floor_low)
    }

    /// The likeliest token's is 1.
    fn weight(&self, score: f32) -> f32 {
        ((score - self.largest) / self.temperature).exp()
    }
}

#[cube]
fn high_key(score: f32) -> u32 {
    let bits = u32::reinterpret(score);
    // Both zeros come out the same.
    select(bits >= 0x8000_0000u32, (bits ^ 0xffff_ffffu32) + 1, bits | 0x8000_0000u32)
}

#[cube]
fn low_key(id: u32) -> u32 {
    (id ^ 0x00ff_ffffu32) << 8
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn draw_token<F: Float>(
    scores: &[f32],
    peaks: &[F],
    table: &mut [i32],
    ids: &mut [i32],
    rows: usize,
    step: usize,
    #[comptime] plan: Plan,
    #[define(F)] _dtype: ElemType,
) {
    let row = CUBE_POS;
    if row >= rows {
        terminate!();
    }
    let thread = UNIT_POS as usize;
    let blocks = comptime!(plan.blocks());
    let temperature = f32::reinterpret(field(&*table, row, TEMPERATURE));
    let top_k = select(temperature == 0.0, 1u32, field(&*table, row, TOP_K));
    let temperature = select(temperature == 0.0, 1.0f32, temperature);
    let mut floats = Shared::<[f32]>::new_slice(comptime!(THREADS + 1));
    let mut words = Shared::<[u32]>::new_slice(THREADS);

    // Each thread's peak is another token's score, so the k-th largest of them is a floor for the top k.
    let mut own_peak = f32::NEG_INFINITY.runtime();
    for block in range_stepped(thread, blocks, THREADS) {
        own_peak = max(own_peak, f32::cast_from(peaks[row * blocks + block]));
    }
    floats[thread] = own_peak;
    if thread == 0 && (top_k == 0 || top_k as usize > THREADS) {
        floats[THREADS] = f32::MIN;
    }
    sync_cube();
    let mut largest = own_peak;
    let mut rank = 1u32;
    for other in 0..THREADS {
        let peak = floats[other];
        largest = max(largest, peak);
        rank += select(peak > own_peak || (peak == own_peak && other < thread), 1u32, 0u32);
    }
    if rank == top_k {
        floats[THREADS] = own_peak;
    }
    sync_cube();
    let floor = max(max(floats[THREADS], largest - NEGLIGIBLE * temperature), f32::MIN);

    let mut own_blocks = 0u32;
    for block in range_stepped(thread, blocks, THREADS) {
        own_blocks += select(f32::cast_from(peaks[row * blocks + block]) >= floor, 1u32, 0u32);
    }
    let (before, count) = scan(own_blocks, &mut words, plan.plane);
    let mut kept = Kept {
        start: row * plan.padded,
        blocks: Shared::<[u32]>::new_slice(blocks),
        length: select(largest.abs() < f32::INFINITY, count as usize * plan.block, 0usize),
        floor_high: high_key(floor),
        floor_low: 0u32.runtime(),
        largest,
        temperature,
        plan,
    };
    let mut next = before as usize;
    for block in range_stepped(thread, blocks, THREADS) {
        if f32::cast_from(peaks[row * blocks + block]) >= floor {
            kept.blocks[next] = block as u32;
            next += 1;
        }
    }
    sync_cube();

    let bins = Shared::<[Atomic<u32>]>::new_slice(THREADS);
    let mut found = Shared::<[u32]>::new_slice(3usize);
    if top_k > 0 && kept.length > 0 {
        raise_floor(scores, &mut kept, top_k, 0.0, 0.0, &bins, &mut words, &mut found);
    }
    let top_p = f32::reinterpret(field(&*table, row, TOP_P));
    if top_p < 1.0 && kept.length > 0 {
        let mass = WHOLE_MASS / total_weight(scores, &kept, &mut floats);
        raise_floor(scores, &mut kept, 0u32, top_p, mass, &bins, &mut words, &mut found);
    }

    let min_p = f32::reinterpret(field(&*table, row, MIN_P));
    let position = field(&*table, row, POSITION) + step as u32;
    let low = field(&*table, row, SEED_LOW);
    let high = field(&*table, row, SEED_HIGH);
    let first_key = mix(mix(mix(low ^ comptime!(MIX[0])) ^ high) ^ position);
    let second_key = mix(mix(mix(position ^ comptime!(MIX[1])) ^ high) ^ low);
    let mut best = 0.0f32;
    let mut winner = u32::MAX.runtime();
    for index in range_stepped(thread, kept.length, THREADS) {
        let id = kept.id(index);
        let score = scores[kept.start + id as usize];
        if kept.has(score, id) {
            let weight = kept.weight(score);
            let ratio = select(weight >= min_p, weight / exponential(mix(mix(id ^ first_key) ^ second_key)), 0.0f32);
            winner = select(ratio > best, id, winner);
            best = max(best, ratio);
        }
    }
    sync_cube();
    floats[thread] = best;
    words[thread] = winner;
    sync_cube();
    if thread == 0 {
        for other in 1..THREADS {
            winner = select(floats[other] > best, words[other], winner);
            best = max(best, floats[other]);
        }
        ids[row] = i32::reinterpret(winner);
        let room = u32::reinterpret(table[row * HEADER + ROOM]) as usize;
        table[room + step] = i32::reinterpret(winner);
    }
}

/// Raises the floor until only `count` tokens are kept or, if that is 0, the fewest whose masses are `share` of all. A
/// token's mass is its weight times `mass`.
///
/// The new floor is found a byte at a time from the top, with a histogram of the tokens that match it so far.
#[cube]
fn raise_floor(
    scores: &[f32],
    kept: &mut Kept,
    count: u32,
    share: f32,
    mass: f32,
    bins: &Shared<[Atomic<u32>]>,
    words: &mut Shared<[u32]>,
    found: &mut Shared<[u32]>,
) {
    let thread = UNIT_POS as usize;
    let mut high = 0u32;
    let mut low = 0u32;
    let mut high_mask = 0u32;
    let mut low_mask = 0u32;
    let mut needed = 0u32;
    let mut byte = 0u32;
    while byte < 7 {
        let shift = 24 - 8 * (byte % 4);
        bins[thread].store(0u32);
        sync_cube();
        for index in range_stepped(thread, kept.length, THREADS) {
            let id = kept.id(index);
            let score = scores[kept.start + id as usize];
            if kept.has(score, id) && high_key(score) & high_mask == high && low_key(id) & low_mask == low {
                let digit = (select(byte < 4, high_key(score), low_key(id)) >> shift) & 255;
                bins[255 - digit as usize].fetch_add(select(count > 0, 1u32, (kept.weight(score) * mass + 0.5) as u32));
            }
        }
        sync_cube();
        let own = bins[thread].load();
        let (before, all) = scan(own, words, comptime!(kept.plan.plane));
        if byte == 0 {
            needed = max(min(select(count > 0, count, (share * all as f32).ceil() as u32), all), 1u32);
        }
        if before < needed && needed <= before + own {
            found[0] = 255 - thread as u32;
            found[1] = needed - before;
            found[2] = own;
        }
        sync_cube();
        high |= select(byte < 4, found[0] << shift, 0u32);
        low |= select(byte < 4, 0u32, found[0] << shift);
        high_mask |= select(byte < 4, 255u32 << shift, 0u32);
        low_mask |= select(byte < 4, 0u32, 255u32 << shift);
        needed = found[1];
        // If the whole bin is needed, the floor's other bytes can stay zero.
        byte = select(needed == found[2], 7u32, byte + 1);
    }
    if high > kept.floor_high || (high == kept.floor_high && low > kept.floor_low) {
        kept.floor_high = high;
        kept.floor_low = low;
    }
}

/// The sum of the kept tokens' weights, added in a fixed order.
#[cube]
fn total_weight(scores: &[f32], kept: &Kept, sums: &mut Shared<[f32]>) -> f32 {
    let plane = comptime!(kept.plan.plane);
    let thread = UNIT_POS as usize;
    let mut own = 0.0f32;
    for index in range_stepped(thread, kept.length, THREADS) {
        let id = kept.id(index);
        let score = scores[kept.start + id as usize];
        own += select(kept.has(score, id), kept.weight(score), 0.0f32);
    }
    own = team_sum(own, plane);
    if thread % plane == 0 {
        sums[thread / plane] = own;
    }
    sync_cube();
    let mut total = 0.0f32;
    for team in 0..comptime!(THREADS / plane) {
        total += sums[team];
    }
    total
}

/// The sum of `value` over the threads before this one, and over all. A barrier must come before `sums` is used again.
#[cube]
fn scan(value: u32, sums: &mut Shared<[u32]>, #[comptime] plane: usize) -> (u32, u32) {
    let thread = UNIT_POS as usize;
    let (in_team, of_team) = team_scan(value, plane);
    if thread % plane == 0 {
        sums[thread / plane] = of_team;
    }
    sync_cube();
    let mut before = in_team;
    let mut all = 0u32;
    for team in 0..comptime!(THREADS / plane) {
        before += select(team < thread / plane, sums[team], 0u32);
        all += sums[team];
    }
    (before, all)
}

/// The host's hash of 32 bits.
#[cube]
fn mix(bits: u32) -> u32 {
    let once = (bits ^ (bits >> 16)) * comptime!(MIX[0]);
    let twice = (once ^ (once >> 15)) * comptime!(MIX[1]);
    twice ^ (twice >> 16)
}

/// `−ln(1 − u)` for the uniform number `u` of these random bits. Small ones win, so they come from the series.
#[cube]
fn exponential(bits: u32) -> f32 {
    let u = min((bits as f32 + 0.5) * TO_UNIT, BELOW_ONE);
    select(u < 0.015625, u * (1.0 + u * (0.5 + u * comptime!(1.0f32 / 3.0))), -(1.0 - u).ln())
}

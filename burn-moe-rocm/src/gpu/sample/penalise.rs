//! From logits to F32 scores: biases, penalties, bans, and the largest score of each block.

use cubecl::prelude::*;

use super::{Plan, RANGE, field};
use crate::gpu::launch::THREADS;
use crate::gpu::sums::team_max;
use crate::sampling::table::{
    BIASES, DRAWN, FREQUENCY_PENALTY, HISTORY, MASK, NGRAM_SIZE, PRESENCE_PENALTY, REPETITION_PENALTY, ROOM, SUPPRESSED,
};

// A token's mark has these two bits, and below them the number of times that it has been drawn.
const BANNED: u32 = 1 << 31;
const SEEN: u32 = 1 << 30;

/// A workgroup takes one range of one row. It reads the row's whole history, and marks the tokens of its own range.
/// NaN becomes infinity, which fails the row.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn penalise_logits<F: Float>(
    logits: &[F],
    table: &[i32],
    scores: &mut [f32],
    peaks: &mut [f32],
    rows: usize,
    step: usize,
    #[comptime] plan: Plan,
    #[define(F)] _dtype: ElemType,
) {
    let ranges = comptime!(plan.padded / RANGE);
    let row = CUBE_POS / ranges;
    if row >= rows {
        terminate!();
    }
    let first = CUBE_POS % ranges * RANGE;
    let thread = UNIT_POS as usize;

    let marks = Shared::<[Atomic<u32>]>::new_slice(RANGE);
    let mut biases = Shared::<[f32]>::new_slice(RANGE);
    let mask = field(table, row, MASK) as usize;
    let mask_end = field(table, row, BIASES) as usize;
    for own in range_stepped(thread, RANGE, THREADS) {
        let at = mask + (first + own) / 32;
        let mut word = select(mask == mask_end, u32::MAX, 0u32);
        if at < mask_end {
            word = u32::reinterpret(table[at]);
        }
        marks[own].store(select((word >> (own % 32) as u32) & 1 == 0, BANNED, 0u32));
        biases[own] = 0.0f32;
    }
    sync_cube();
    let suppressed = field(table, row, SUPPRESSED) as usize;
    for at in range_stepped(mask_end + 2 * thread, suppressed, comptime!(2 * THREADS)) {
        let own = (u32::reinterpret(table[at]) - first as u32) as usize;
        if own < RANGE {
            biases[own] = f32::reinterpret(table[at + 1]);
        }
    }
    let history = field(table, row, HISTORY) as usize;
    let drawn = field(table, row, DRAWN) as usize;
    let end = field(table, row, ROOM) as usize + step;
    let ngram_size = field(table, row, NGRAM_SIZE) as usize;
    for at in range_stepped(suppressed + thread, end, THREADS) {
        let own = (u32::reinterpret(table[at]) - first as u32) as usize;
        if own < RANGE {
            let mut mark = select(at < history, BANNED, SEEN);
            if ngram_size > 0 && at + 1 >= history + ngram_size {
                // The token is banned if those before it are the ones that the history ends with.
                let mut same = 1usize;
                while same < ngram_size && table[at - same] == table[end - same] {
                    same += 1;
                }
                mark |= select(same == ngram_size, BANNED, 0u32);
            }
            marks[own].fetch_or(mark);
            marks[own].fetch_add(select(at >= drawn, 1u32, 0u32));
        }
    }
    sync_cube();

    let repetition = f32::reinterpret(field(table, row, REPETITION_PENALTY));
    let presence = f32::reinterpret(field(table, row, PRESENCE_PENALTY));
    let frequency = f32::reinterpret(field(table, row, FREQUENCY_PENALTY));
    for block in range_stepped(thread / plan.plane, comptime!(RANGE / plan.block), comptime!(THREADS / plan.plane)) {
        let mut peak = f32::NEG_INFINITY.runtime();
        for i in 0..comptime!(plan.block / plan.plane) {
            let own = block * plan.block + i * plan.plane + thread % plan.plane;
            let id = first + own;
            let mark = marks[own].load();
            let count = mark & comptime!(SEEN - 1);
            let mut score = f32::cast_from(logits[row * plan.vocabulary + min(id, plan.vocabulary - 1)]) + biases[own];
            if mark & SEEN != 0 {
                score = select(score > 0.0, score / repetition, score * repetition);
                score -= select(count > 0, presence + frequency * count as f32, 0.0f32);
            }
            score = select(score < f32::INFINITY, score, f32::INFINITY);
            score = select(mark >= BANNED || id >= plan.vocabulary, f32::NEG_INFINITY, score);
            scores[row * plan.padded + id] = score;
            peak = max(peak, score);
        }
        peak = team_max::<f32>(peak, plan.plane);
        if thread % plan.plane == 0 {
            peaks[(row * plan.padded + first) / plan.block + block] = peak;
        }
    }
}

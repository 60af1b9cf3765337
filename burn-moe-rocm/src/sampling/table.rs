//! The I32 table that holds several rows' [`Draw`]s for some steps.
//!
//! It starts with a header for each row, whose fields are named here. After the headers come each row's lists: its
//! mask, its biases as pairs of an id and a value's bits, its suppressed tokens, as much of its history as its settings read, and room for a token from each step.

use std::collections::BTreeMap;

use bytemuck::cast_slice;
use rayon::prelude::*;

use super::Draw;

// The bits of F32 values.
pub const TEMPERATURE: usize = 0;
pub const TOP_P: usize = 1;
pub const MIN_P: usize = 2;
pub const REPETITION_PENALTY: usize = 3;
pub const PRESENCE_PENALTY: usize = 4;
pub const FREQUENCY_PENALTY: usize = 5;
// Unsigned integers.
pub const TOP_K: usize = 6;
pub const NGRAM_SIZE: usize = 7;
pub const SEED_LOW: usize = 8;
pub const SEED_HIGH: usize = 9;
/// The position of the first step's token.
pub const POSITION: usize = 10;
// Where in the table each list starts. `DRAWN` is the part of the history after the prompt.
pub const MASK: usize = 11;
pub const BIASES: usize = 12;
pub const SUPPRESSED: usize = 13;
pub const HISTORY: usize = 14;
pub const DRAWN: usize = 15;
pub const ROOM: usize = 16;
/// Entries in a header.
pub const HEADER: usize = 17;

pub fn encode(draws: &[Draw], steps: usize) -> Vec<i32> {
    let mut table = vec![0u32; draws.len() * HEADER];
    for (row, draw) in draws.iter().enumerate() {
        let (prompt, drawn) = draw.history.split_at(draw.prompt_length.min(draw.history.len()));
        let mut header = [0; HEADER];
        // With each id once, no two threads write the same bias.
        let biases: BTreeMap<u32, f32> = draw.logit_bias.iter().copied().collect();
        let biases: Vec<u32> = biases.into_iter().flat_map(|(id, bias)| [id, bias.to_bits()]).collect();
        let lists = [
            (MASK, draw.mask),
            (BIASES, &biases),
            (SUPPRESSED, draw.suppress_tokens),
            (HISTORY, if draw.reads_prompt() { prompt } else { &[] }),
            (DRAWN, if draw.reads_history() { drawn } else { &[] }),
            (ROOM, &vec![u32::MAX; steps]),
        ];
        for (field, list) in lists {
            header[field] = table.len() as u32;
            table.extend(list);
        }
        let floats = [
            (TEMPERATURE, if draw.is_greedy() { 0.0 } else { draw.temperature }),
            (TOP_P, draw.top_p),
            (MIN_P, draw.min_p),
            (REPETITION_PENALTY, draw.repetition_penalty),
            (PRESENCE_PENALTY, draw.presence_penalty),
            (FREQUENCY_PENALTY, draw.frequency_penalty),
        ];
        floats.into_iter().for_each(|(field, value)| header[field] = value.to_bits());
        header[TOP_K] = draw.top_k.min(i32::MAX as usize) as u32;
        header[NGRAM_SIZE] = draw.no_repeat_ngram_size.min(i32::MAX as usize) as u32;
        header[SEED_LOW] = draw.seed as u32;
        header[SEED_HIGH] = (draw.seed >> 32) as u32;
        header[POSITION] = draw.position;
        table[row * HEADER..][..HEADER].copy_from_slice(&header);
    }
    cast_slice(&table).to_vec()
}

fn sample_row(table: &[u32], row: usize, step: usize, logits: &[f32]) -> Option<u32> {
    let header = &table[row * HEADER..][..HEADER];
    let float = |field: usize| f32::from_bits(header[field]);
    let size = |field: usize| header[field] as usize;
    let biases = table[size(BIASES)..size(SUPPRESSED)].as_chunks().0.iter();
    let draw = Draw {
        temperature: float(TEMPERATURE),
        top_k: size(TOP_K),
        top_p: float(TOP_P),
        min_p: float(MIN_P),
        repetition_penalty: float(REPETITION_PENALTY),
        presence_penalty: float(PRESENCE_PENALTY),
        frequency_penalty: float(FREQUENCY_PENALTY),
        logit_bias: &biases.map(|&[id, bits]| (id, f32::from_bits(bits))).collect::<Vec<_>>(),
        mask: &table[size(MASK)..size(BIASES)],
        suppress_tokens: &table[size(SUPPRESSED)..size(HISTORY)],
        no_repeat_ngram_size: size(NGRAM_SIZE),
        history: &table[size(HISTORY)..size(ROOM) + step],
        prompt_length: size(DRAWN) - size(HISTORY),
        seed: u64::from(header[SEED_HIGH]) << 32 | u64::from(header[SEED_LOW]),
        position: header[POSITION].wrapping_add(step as u32),
    };
    draw.sample(logits)
}

/// Draws a token from each row of `logits` on the host, and adds it to that row's history. A failed row gives −1.
pub fn sample(logits: &[f32], width: usize, table: &mut [i32], step: usize) -> Vec<i32> {
    let entries = cast_slice(table);
    let of_row = |(row, logits)| sample_row(entries, row, step, logits).map_or(-1, u32::cast_signed);
    let ids: Vec<i32> = logits.par_chunks(width).enumerate().map(of_row).collect();
    for (row, &id) in ids.iter().enumerate() {
        table[table[row * HEADER + ROOM] as usize + step] = id;
    }
    ids
}

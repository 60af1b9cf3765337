//! What goes into one pass: a token of every decoding sequence, and pieces of prompts.

use std::ops::Range;

use burn_moe_common::Pass;
use burn_moe_rocm::Draw;
use rayon::prelude::*;

use super::Sequence;
use crate::session::{Pace, Token};

/// The most tokens of a prompt that the CPU reads between two looks at a [`Cancel`](crate::Cancel).
const CANCELLABLE_TOKENS: usize = 256;

/// One running sequence's part in a pass.
pub struct Part {
    /// The tokens that it is fed, which may be none.
    pub tokens: usize,
    /// Its rows of logits: any that score its prompt, then any that its next token is drawn from.
    pub rows: Range<usize>,
    pub draws: bool,
}

#[derive(Default)]
pub struct Batch {
    /// For each running sequence.
    pub parts: Vec<Part>,
    pub tokens: Vec<Token>,
    /// The token of each row of logits.
    pub outputs: Vec<usize>,
    /// The rows that the host needs.
    pub read: Vec<usize>,
    /// The tokens of sequences that are not just decoding.
    pub prompt_tokens: usize,
}

pub fn is_decoding(sequence: &Sequence) -> bool {
    sequence.unfed() == 1 && sequence.remaining > 0
}

impl Batch {
    /// The next pass of `running`, which are oldest first.
    pub fn new(running: &[Sequence], pace: &Pace, is_host: bool) -> Self {
        let mut batch = Self::default();
        for (sequence, tokens) in running.iter().zip(divide(running, pace, is_host)) {
            let first_row = batch.outputs.len();
            let draws = tokens == sequence.unfed() && sequence.remaining > 0;
            for position in sequence.fed..sequence.fed + tokens {
                let is_drawn_from = draws && position + 1 == sequence.ids.len();
                if sequence.scores(position) || (is_drawn_from && sequence.reads_logits()) {
                    batch.read.push(batch.outputs.len());
                }
                if sequence.scores(position) || is_drawn_from {
                    batch.outputs.push(batch.tokens.len());
                }
                batch.tokens.push(Token { id: sequence.ids[position], slot: sequence.slot, position });
            }
            batch.prompt_tokens += if is_decoding(sequence) { 0 } else { tokens };
            batch.parts.push(Part { tokens, rows: first_row..batch.outputs.len(), draws });
        }
        batch
    }

    /// Feeds a sequence's tokens up to `length` to another slot as well.
    pub fn feed_again(&mut self, sequence: &Sequence, slot: usize, length: usize) {
        let positions = sequence.fed..length;
        self.prompt_tokens += positions.len();
        self.tokens.extend(positions.map(|position| Token { id: sequence.ids[position], slot, position }));
    }

    /// Whether more steps can be queued behind it: every sequence decodes, and none needs its logits on the host.
    pub fn can_run_ahead(&self) -> bool {
        self.prompt_tokens == 0 && self.read.is_empty() && self.parts.iter().all(|part| part.draws)
    }

    /// A draw for each row of logits. Rows that the device need not sample take their argmax.
    pub fn draws<'a>(&self, running: &'a [Sequence]) -> Vec<Draw<'a>> {
        let mut draws = vec![Draw::default(); self.outputs.len()];
        self.sampled(running).for_each(|(row, sequence)| draws[row] = sequence.draw());
        draws
    }

    /// The rows of logits that a constraint bears on, with their masks.
    pub fn masks(&self, running: &[Sequence]) -> Vec<(usize, Vec<u32>)> {
        let constrained: Vec<_> = self.sampled(running).filter(|(_, it)| it.options.constraint.is_some()).collect();
        constrained.into_par_iter().map(|(row, sequence)| (row, sequence.mask())).collect()
    }

    /// The sequences whose next token the device draws, each with its row of logits.
    fn sampled<'a>(&self, running: &'a [Sequence]) -> impl Iterator<Item = (usize, &'a Sequence)> {
        let all = self.parts.iter().zip(running);
        all.filter(|(part, it)| part.draws && it.options.processor.is_none()).map(|(part, it)| (part.rows.end - 1, it))
    }
}

/// The tokens that each sequence is fed. The oldest prompt gets half of the piece, so that it cannot starve. The rest
/// goes first to those that are nearest their end or a mark, so that a long prompt does not hold others up.
fn divide(running: &[Sequence], pace: &Pace, is_host: bool) -> Vec<usize> {
    let mut counts: Vec<usize> = running.iter().map(|sequence| usize::from(is_decoding(sequence))).collect();
    let decoding: usize = counts.iter().sum();
    let mut tokens = match decoding {
        0 if is_host && running.iter().any(|sequence| sequence.options.cancel.is_some()) => CANCELLABLE_TOKENS,
        0 => pace.most_tokens,
        _ => pace.piece().min(Pass::MAX_TOKENS.saturating_sub(decoding)).max(1),
    };
    let mut scored_rows = Pass::MAX_OUTPUTS;

    let mut prompts: Vec<usize> = (0..running.len()).filter(|&at| counts[at] == 0).collect();
    let oldest = prompts.first().map(|&at| (at, tokens / 2));
    prompts.sort_by_key(|&at| running[at].until_mark());
    for (at, most) in oldest.into_iter().chain(prompts.into_iter().map(|at| (at, usize::MAX))) {
        let sequence = &running[at];
        let mut more = (sequence.until_mark() - counts[at]).min(tokens).min(most);
        if sequence.is_scoring() {
            more = more.min(scored_rows);
            scored_rows -= more;
        }
        counts[at] += more;
        tokens -= more;
    }
    counts
}

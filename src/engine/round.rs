//! Judging a round's drafts. One is accepted only if it equals the token that is drawn at its position anyway, so
//! drafts change no text.

use burn_moe_rocm::Draw;
use rayon::prelude::*;

use super::{Sequence, SequenceId, Step};
use crate::Result;
use crate::session::{CacheCopy, Executor, Kind, Round, Token, Work};

/// What has become of a sequence in a round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// All its drafts so far were accepted.
    Accepting,
    /// It has chosen a token that was not drafted, and goes on in the next pass.
    Parted,
    Ended,
    Failed,
}

/// Runs a round for `running`, which are all decoding, and hands each its tokens. An error is the device's.
pub fn run(
    executor: &mut Executor,
    running: &mut [Sequence],
    round: Round,
    (copies, pages): (&[CacheCopy], &burn_moe_rocm::PageTable),
    steps: &mut Vec<(SequenceId, Result<Step>)>,
) -> Result<Vec<Fate>> {
    let tokens: Vec<Token> =
        running.iter().map(|it| Token { id: it.ids[it.fed], slot: it.slot, position: it.fed }).collect();
    let outputs: Vec<usize> = (0..running.len()).collect();
    let width = executor.model.vocab_size();
    let (mut fates, mut drafts, mut step) = (vec![Fate::Accepting; running.len()], Vec::new(), 0);
    running.iter_mut().for_each(|sequence| sequence.usage.drafted_tokens += round.count);

    // All positions are drawn at once, unless the host must see each token before the next.
    while fates.contains(&Fate::Accepting) {
        let accepting = || running.iter().enumerate().filter(|&(row, _)| fates[row] == Fate::Accepting);
        let sampled = || accepting().filter(|(_, it)| it.options.processor.is_none());
        let read: Vec<usize> = accepting().filter(|(_, it)| it.reads_logits()).map(|(row, _)| row).collect();
        let left = round.count - step;
        let unattended =
            read.is_empty() && accepting().all(|(_, it)| it.unattended_draws() >= it.remaining.min(left + 1));
        let mut draws = vec![Draw::default(); running.len()];
        sampled().for_each(|(row, sequence)| draws[row] = sequence.draw());
        let masks = || {
            let constrained: Vec<_> = sampled().filter(|(_, it)| it.options.constraint.is_some()).collect();
            constrained.into_par_iter().map(|(row, sequence)| (row, sequence.mask())).collect()
        };
        let outcome = executor.run(Work {
            kind: if step == 0 { Kind::Round(round) } else { Kind::RoundStep(step) },
            copies: if step == 0 { copies } else { &[] },
            tokens: &tokens,
            pages: Some(pages),
            outputs: &outputs,
            draws: &draws,
            masks: Some(&masks),
            more_steps: if unattended { left } else { 0 },
            read: &read,
            trace: None,
        })?;
        drafts.extend(outcome.verified);

        for drawn in &outcome.drawn {
            for (row, (sequence, fate)) in running.iter_mut().zip(&mut fates).enumerate() {
                if *fate != Fate::Accepting {
                    continue;
                }
                let logits = read.binary_search(&row).map_or(&[][..], |at| &outcome.logits[at * width..][..width]);
                sequence.fed += 1;
                let draft = (step < round.count).then(|| drafts[row * (round.count + 1) + step + 1]).flatten();
                let chosen = sequence.choose(drawn[row], logits).map(|chosen| {
                    let is_accepted = sequence.ids.last().copied() == draft;
                    sequence.usage.accepted_tokens += usize::from(is_accepted);
                    if !is_accepted {
                        sequence.acceptance.record(step, round.count);
                        *fate = Fate::Parted;
                    }
                    Step { usage: sequence.usage, ..chosen }
                });
                match &chosen {
                    Ok(chosen) if chosen.finish.is_some() => *fate = Fate::Ended,
                    Ok(_) => (),
                    Err(_) => *fate = Fate::Failed,
                }
                steps.push((sequence.id, chosen));
            }
            step += 1;
        }
    }
    Ok(fates)
}

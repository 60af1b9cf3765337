//! Multiple choice, by log-likelihood.

use std::ops::ControlFlow;

use burn_moe_common::Pass;
use rayon::prelude::*;

use super::estimate::Mean;
use super::row::{Row, not_finite};
use super::{Estimate, EvalOptions, ExpertUse, Item, Progress};
use crate::architecture::Architecture;
use crate::logprobs::check_ids;
use crate::model::ModelRef;
use crate::{Error, Logits, Model, Result, Session};

/// What [`choice`] measured.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The share of items whose answer has the highest log-likelihood. A tie goes to the earlier choice.
    pub accuracy: Estimate,
    /// The accuracy with each log-likelihood divided by the number of characters in its choice, without the delimiter.
    pub normalized_accuracy: Estimate,
    /// For each item, the log-likelihood of each choice, in nats.
    pub log_likelihoods: Vec<Vec<f64>>,
    /// If asked for, the routers' choices for each context, once, and each token of a choice but its last.
    pub experts: Option<ExpertUse>,
}

/// How often `model` finds the right choice the likeliest. Progress is in items.
///
/// [`sequences`](EvalOptions::sequences) items run together. Each context is computed once, and restored from a
/// snapshot for its other choices; the snapshots take up to as much memory again as the sequences do.
pub fn choice<A: Architecture>(
    model: &Model<A>,
    items: &[Item],
    options: &EvalOptions,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Accuracy> {
    let sequences = options.sequences;
    let most = Pass::MAX_OUTPUTS;
    let limit = options.limit(&[model.erased()]);
    if !(1..=most).contains(&sequences) {
        return Err(Error::Input(format!("the number of sequences is {sequences}, but must be from 1 to {most}")));
    }
    for (index, item) in items.iter().enumerate() {
        check(model.erased(), item, limit).map_err(|error| Error::Input(format!("{}: {error}", item.name(index))))?;
    }
    let longest = items.iter().map(Item::length).max().ok_or_else(|| Error::Input("there are no items".into()))?;
    let mut session = Session::new(model, sequences.min(items.len()), longest)?;
    session.count_experts(options.experts);

    let mut log_likelihoods: Vec<Vec<f64>> = Vec::new();
    Progress { done: 0, total: items.len() }.report(&mut progress)?;
    for batch in items.chunks(sequences) {
        let batch = Batch { items: batch, first: log_likelihoods.len(), vocabulary: model.vocab_size() };
        log_likelihoods.extend(batch.score(&mut session)?);
        Progress { done: log_likelihoods.len(), total: items.len() }.report(&mut progress)?;
    }

    let (mut plain, mut normalized) = (Mean::default(), Mean::default());
    for (item, scores) in items.iter().zip(&log_likelihoods) {
        let per_character =
            scores.iter().zip(item.choices.iter()).map(|(score, choice)| score / choice.characters as f64);
        plain.push(f64::from(best(scores.iter().copied()) == item.answer));
        normalized.push(f64::from(best(per_character) == item.answer));
    }
    let experts = options.experts.then(|| session.expert_use().clone());
    let [accuracy, normalized_accuracy] = [plain, normalized].map(|mean| mean.estimate().share_of(items.len()));
    Ok(Accuracy { accuracy, normalized_accuracy, log_likelihoods, experts })
}

fn check(model: ModelRef, item: &Item, limit: usize) -> Result<()> {
    let length = item.length();
    if length > limit {
        return Err(Error::Input(format!("the item has {length} tokens, more than the context of {limit}")));
    }
    check_ids(item.ids(), model.vocab_size())
}

/// The index of the largest score. A tie goes to the first.
fn best(scores: impl Iterator<Item = f64>) -> usize {
    scores.enumerate().reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |best| best.0)
}

/// Items that run together, each in the sequence of its own index.
struct Batch<'a> {
    items: &'a [Item],
    /// The index of the batch's first item among all the items.
    first: usize,
    vocabulary: usize,
}

/// A token of a choice, to be fed so that the next can be scored.
struct Step {
    sequence: usize,
    choice: usize,
    id: u32,
    next: u32,
}

impl Batch<'_> {
    /// The log-likelihood of each item's choices.
    fn score(&self, session: &mut Session) -> Result<Vec<Vec<f64>>> {
        let mut scores = self.first_tokens(session)?;

        // A choice of one token is now done. The others take turns in their item's sequence.
        let longer = |item: &Item| -> Vec<usize> {
            (0..item.choices.len()).filter(|&at| item.choice_ids(at).len() > 1).collect()
        };
        let turns: Vec<Vec<usize>> = self.items.iter().map(longer).collect();
        let mut snapshots = Vec::new();
        for (sequence, choices) in turns.iter().enumerate() {
            snapshots.push(if choices.len() > 1 { Some(session.snapshot(sequence)?) } else { None });
        }
        for turn in 0..turns.iter().map(Vec::len).max().unwrap_or(0) {
            let mut steps = Vec::new();
            for (sequence, item) in self.items.iter().enumerate() {
                let Some(&choice) = turns[sequence].get(turn) else { continue };
                if let Some(snapshot) = snapshots[sequence].as_ref().filter(|_| turn > 0) {
                    session.restore(sequence, snapshot)?;
                }
                let pairs = item.choice_ids(choice).windows(2);
                steps.extend(pairs.map(|pair| Step { sequence, choice, id: pair[0], next: pair[1] }));
            }
            for steps in steps.chunks(Pass::MAX_OUTPUTS) {
                for (step, score) in steps.iter().zip(self.next_tokens(session, steps)?) {
                    scores[step.sequence][step.choice] += score;
                }
            }
        }
        Ok(scores)
    }

    /// Prefills the contexts, and scores the first token of every choice.
    fn first_tokens(&self, session: &mut Session) -> Result<Vec<Vec<f64>>> {
        (0..self.items.len()).try_for_each(|sequence| session.reset(sequence))?;
        let feeds: Vec<_> = self.items.iter().map(Item::context_ids).enumerate().collect();
        let logits = session.feed(&feeds, Logits::Last)?;
        let reduce = |(sequence, logits): (usize, &[f32])| -> Result<Vec<f64>> {
            let row = self.row(sequence, logits)?;
            let item = &self.items[sequence];
            Ok((0..item.choices.len()).map(|at| row.log_probability(item.choice_ids(at)[0])).collect())
        };
        logits.par_chunks(self.vocabulary).enumerate().map(reduce).collect()
    }

    /// Feeds the steps, and scores the token after each.
    fn next_tokens(&self, session: &mut Session, steps: &[Step]) -> Result<Vec<f64>> {
        let runs = steps.chunk_by(|a, b| a.sequence == b.sequence);
        let runs: Vec<(usize, Vec<u32>)> =
            runs.map(|run| (run[0].sequence, run.iter().map(|step| step.id).collect())).collect();
        let feeds: Vec<_> = runs.iter().map(|(sequence, ids)| (*sequence, ids.as_slice())).collect();
        let logits = session.feed(&feeds, Logits::All)?;
        let rows = logits.par_chunks(self.vocabulary).zip(steps);
        rows.map(|(logits, step)| self.row(step.sequence, logits).map(|row| row.log_probability(step.next))).collect()
    }

    fn row<'l>(&self, sequence: usize, logits: &'l [f32]) -> Result<Row<'l>> {
        Row::new(logits).ok_or_else(|| not_finite("the model", self.items[sequence].name(self.first + sequence)))
    }
}

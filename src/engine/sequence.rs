//! One prompt, from the queue to its last token.

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn_moe_rocm::Draw;

use super::SequenceId;
use super::drafting::Acceptance;
use super::prefixes::Keep;
use crate::constraint::Guide;
use crate::contain::contain;
use crate::logprobs::{check_ids, not_finite};
use crate::{Cancel, Error, FinishReason, GenerateOptions, Logprobs, Result};

/// A sequence's tokens so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// Those of the prompt's tokens that came from a reused prefix, and were not computed.
    pub cached_tokens: usize,
    /// The tokens that were chosen, counting an end token.
    pub completion_tokens: usize,
    /// The tokens that were [drafted](crate::Drafts).
    pub drafted_tokens: usize,
    /// Those drafts that were then chosen.
    pub accepted_tokens: usize,
}

/// What a sequence has added since its last step: a token, its end, or both.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// The token that was chosen, unless it is an end token.
    pub id: Option<u32>,
    /// If they were asked for, those of the chosen token, even an end token. In the first step they follow the prompt's.
    pub logprobs: Vec<Logprobs>,
    /// Why the sequence ended, in its last step.
    pub finish: Option<FinishReason>,
    /// The sequence's tokens so far.
    pub usage: Usage,
}

pub struct Sequence {
    pub(super) id: SequenceId,
    /// The first of the sequences that were submitted with it.
    pub(super) group: SequenceId,
    /// The prompt, then the tokens chosen.
    pub(super) ids: Vec<u32>,
    /// How many tokens the caches hold. Queued steps can take that past the end of `ids`.
    pub(super) fed: usize,
    /// Its slot, while it runs.
    pub(super) slot: usize,
    /// The lengths at which a pass must end, so that a prefix can be saved there.
    pub(super) marks: Vec<(usize, Keep)>,
    pub(super) options: GenerateOptions,
    pub(super) usage: Usage,
    /// The tokens that it may still choose.
    pub(super) remaining: usize,
    /// Whether it has been admitted before, so that a prefix that it finds now may be its own.
    pub(super) has_run: bool,
    pub(super) acceptance: Acceptance,
    seed: u64,
    /// Masks are computed while the pass borrows the sequence, and for several sequences side by side.
    guide: Option<Mutex<Guide>>,
    /// The tokens that are suppressed until it has `min_tokens`.
    suppressed_at_first: Vec<u32>,
    /// Log-probabilities that no step has given out yet.
    logprobs: Vec<Logprobs>,
    /// The positions of the prompt whose logits are still to score the token that follows.
    unscored: std::ops::Range<usize>,
}

impl Sequence {
    /// Checks everything that would fail a pass, since other sequences share it. `limit` is the longest context.
    pub fn new(prompt: Vec<u32>, options: GenerateOptions, vocab_size: usize, limit: usize) -> Result<Self> {
        let length = prompt.len();
        let context = options.context.unwrap_or(limit);
        if length == 0 {
            return Err(Error::Input("the prompt is empty".into()));
        } else if context > limit {
            return Err(Error::Input(format!("a context of {context} tokens is longer than the model's {limit}")));
        } else if length > context {
            return Err(Error::Input(format!("the prompt has {length} tokens, more than the context of {context}")));
        }
        check_ids(&prompt, vocab_size)?;
        options.sampling.check()?;
        check_ids(&options.sampling.logit_bias.iter().map(|&(id, _)| id).collect::<Vec<u32>>(), vocab_size)?;
        Ok(Self {
            id: SequenceId::default(),
            group: SequenceId::default(),
            ids: prompt,
            fed: 0,
            slot: 0,
            marks: Vec::new(),
            usage: Usage { prompt_tokens: length, ..Usage::default() },
            remaining: options.max_tokens.min(context - length),
            has_run: false,
            acceptance: Acceptance::default(),
            seed: options.sampling.seed(),
            guide: options.constraint.as_ref().map(|constraint| Mutex::new(Guide::new(constraint))),
            suppressed_at_first: [&options.sampling.suppress_tokens[..], &options.end_tokens].concat(),
            logprobs: Vec::new(),
            unscored: 0..if options.prompt_logprobs { length - 1 } else { 0 },
            options,
        })
    }

    /// The length that it can reach.
    pub fn longest(&self) -> usize {
        self.ids.len() + self.remaining
    }

    /// The tokens that the caches do not hold yet.
    pub(super) fn unfed(&self) -> usize {
        self.ids.len() - self.fed
    }

    /// The tokens that it can be fed before it reaches a mark or its end.
    pub(super) fn until_mark(&self) -> usize {
        let marks = self.marks.iter().map(|&(length, _)| length);
        marks.filter(|&length| length > self.fed).fold(self.ids.len(), usize::min) - self.fed
    }

    /// The start of its tokens that a cached prefix may stand in for. It needs the logits of the rest.
    pub(super) fn reusable(&self) -> &[u32] {
        &self.ids[..if self.is_scoring() { self.unscored.start } else { self.ids.len() - 1 }]
    }

    pub(super) fn is_scoring(&self) -> bool {
        !self.unscored.is_empty()
    }

    /// Whether the logits at `position` score a token of the prompt.
    pub(super) fn scores(&self, position: usize) -> bool {
        self.unscored.contains(&position)
    }

    /// Whether choosing a token needs the logits on the host.
    pub(super) fn reads_logits(&self) -> bool {
        self.options.logprobs.is_some() || self.options.processor.is_some()
    }

    /// Why it ends without another pass, if it does.
    pub(super) fn early_end(&self) -> Option<FinishReason> {
        if self.remaining == 0 && !self.is_scoring() {
            return Some(FinishReason::Length);
        }
        self.options.cancel.as_ref().is_some_and(Cancel::is_cancelled).then_some(FinishReason::Cancelled)
    }

    /// The tokens that it must still choose before an end token.
    fn owed(&self) -> usize {
        self.options.min_tokens.saturating_sub(self.usage.completion_tokens)
    }

    /// How many tokens in a row can be drawn with the same settings, without the host's seeing any.
    pub(super) fn unattended_draws(&self) -> usize {
        match self.owed() {
            _ if self.guide.is_some() => 1,
            0 => self.remaining,
            owed => owed.min(self.remaining),
        }
    }

    /// How its next token is drawn, but for the [`mask`](Self::mask).
    pub(super) fn draw(&self) -> Draw<'_> {
        let mut draw = self.options.sampling.draw(&self.ids, self.usage.prompt_tokens, self.seed);
        if self.owed() > 0 && self.guide.is_none() {
            draw.suppress_tokens = &self.suppressed_at_first;
        }
        draw
    }

    /// The tokens that its constraint allows next, for [`Draw::mask`].
    pub(super) fn mask(&self) -> Vec<u32> {
        self.guide().map_or_else(Vec::new, |mut guide| guide.mask(self.owed() == 0))
    }

    fn guide(&self) -> Option<MutexGuard<'_, Guide>> {
        self.guide.as_ref().map(|guide| guide.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes the logits at the first position that is still to be scored.
    pub(super) fn score(&mut self, logits: &[f32]) -> Result<()> {
        self.unscored.start += 1;
        let scored = Logprobs::of(logits, self.ids[self.unscored.start], self.options.logprobs.unwrap_or(0))?;
        self.logprobs.push(scored);
        Ok(())
    }

    /// Takes the token that the device has `drawn`, and its logits if it [reads them](Self::reads_logits).
    pub(super) fn choose(&mut self, drawn: Option<u32>, logits: &[f32]) -> Result<Step> {
        let id = match &self.options.processor {
            None if self.guide.is_some() => drawn.ok_or_else(|| {
                Error::Constraint("every token that the constraint allows is banned, or has no finite logit".into())
            })?,
            None => drawn.ok_or_else(not_finite)?,
            Some(processor) => {
                let mut logits = logits.to_vec();
                let processed = contain(|| (processor.0)(&self.ids, &mut logits));
                processed.map_err(|cause| Error::Input(format!("the logits processor failed: {cause}")))?;
                let none_left =
                    || Error::Input("the logits processor left no token, or logits that are not finite".into());
                let mask = self.mask();
                let mut draw = self.draw();
                draw.mask = &mask;
                draw.sample(&logits).ok_or_else(none_left)?
            }
        };
        if let Some(alternatives) = self.options.logprobs {
            self.logprobs.push(Logprobs::of(logits, id, alternatives)?);
        }
        let mut is_end = self.options.end_tokens.contains(&id);
        let mut is_complete = false;
        if let Some(mut guide) = self.guide() {
            is_complete = guide.advance(id)?;
            is_end |= is_complete && guide.is_end_token(id);
        }
        self.ids.push(id);
        self.remaining -= 1;
        self.usage.completion_tokens += 1;
        let at_limit = (self.remaining == 0).then_some(FinishReason::Length);
        let finish = if is_end || is_complete { Some(FinishReason::Stop) } else { at_limit };
        Ok(Step { id: (!is_end).then_some(id), ..self.step(finish) })
    }

    /// A step with no token.
    pub(super) fn step(&mut self, finish: Option<FinishReason>) -> Step {
        Step { id: None, logprobs: std::mem::take(&mut self.logprobs), finish, usage: self.usage }
    }
}

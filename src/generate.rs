use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn_moe_common::Architecture;

use crate::engine::{Inline, Sequence, Usage};
use crate::{Constraint, LogitsProcessor, Model, Result, Sampling};

/// How to continue a prompt. Stop strings belong to the text: see [`TextStream::until`](crate::TextStream::until).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// No end token is chosen before this many others have been.
    pub min_tokens: usize,
    /// How each is chosen.
    pub sampling: Sampling,
    /// Tokens that end the text, and are not part of it.
    pub end_tokens: Vec<u32>,
    /// The most tokens of prompt and continuation together. `None` is the model's own limit.
    pub context: Option<usize>,
    /// Ends it from another thread.
    pub cancel: Option<Cancel>,
    /// Holds the text to a grammar, and ends it when that is complete. No decode steps are then queued ahead.
    pub constraint: Option<Constraint>,
    /// Changes the logits before each token is chosen.
    pub processor: Option<LogitsProcessor>,
    /// Has a [`Scheduler`](crate::engine::Scheduler) report each chosen token's log-probability, with this many of
    /// the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Has it report those of the prompt's tokens too, from the second on. No prefix is then reused.
    pub prompt_logprobs: bool,
    /// A scheduler's sequences reuse each other's prefixes only if they have the same salt.
    pub cache_salt: String,
}

impl GenerateOptions {
    /// Greedy generation of `max_tokens` tokens.
    pub fn new(max_tokens: usize) -> Self {
        Self {
            max_tokens,
            min_tokens: 0,
            sampling: Sampling::default(),
            end_tokens: Vec::new(),
            context: None,
            cancel: None,
            constraint: None,
            processor: None,
            logprobs: None,
            prompt_logprobs: false,
            cache_salt: String::new(),
        }
    }

    /// Sets [`end_tokens`](Self::end_tokens).
    #[must_use]
    pub fn with_end_tokens(self, end_tokens: &[u32]) -> Self {
        Self { end_tokens: end_tokens.to_vec(), ..self }
    }

    /// Sets [`sampling`](Self::sampling).
    #[must_use]
    pub fn with_sampling(self, sampling: &Sampling) -> Self {
        Self { sampling: sampling.clone(), ..self }
    }
}

/// A switch that ends a generation before its next token, or its next part of the prompt. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Turns it on.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Turns it off, for the next generation.
    pub fn reset(&self) {
        self.0.store(false, Ordering::Relaxed);
    }

    /// Whether it is on.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose an end token, wrote a stop string, or completed its constraint.
    Stop,
    /// The token limit or the context was reached.
    Length,
    /// Its [`Cancel`] was turned on.
    Cancelled,
}

/// The tokens that continue a prompt, computed as they are asked for: a few at a time on a GPU.
pub struct Generation<'m>(Inline<'m>);

impl<A: Architecture> Model<A> {
    /// Continues `prompt`.
    pub fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'_>> {
        let sequence = Sequence::new(prompt.to_vec(), options.clone(), self.vocab_size(), self.max_context())?;
        let mut inline = Inline::new(self.erased(), sequence.longest(), false)?;
        inline.start(sequence);
        Ok(Generation(inline))
    }
}

impl Generation<'_> {
    /// Why it ended; `None` while there may be more tokens, and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.0.finish_reason()
    }

    /// The tokens of the prompt, and those generated so far.
    pub fn usage(&self) -> Usage {
        self.0.usage()
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.0.next_step()?.map(|step| step.id).transpose()
    }
}

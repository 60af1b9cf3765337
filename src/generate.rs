use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::tensor::Device;
use burn_moe_common::Pass;

use crate::{Error, Logits, Model, Result, Sampler, Sampling, Session};

/// The most tokens of a prompt that the CPU reads between two looks at a [`Cancel`].
const CPU_CHUNK: usize = 256;

/// How to continue a prompt. Stop strings belong to the text: see [`TextStream::until`](crate::TextStream::until).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// How each is chosen.
    pub sampling: Sampling,
    /// Tokens that end the text, and are not part of it.
    pub end_tokens: Vec<u32>,
    /// The most tokens of prompt and continuation together. `None` is the model's own limit.
    pub context: Option<usize>,
    /// Ends it from another thread.
    pub cancel: Option<Cancel>,
}

impl GenerateOptions {
    /// Greedy generation of `max_tokens` tokens.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens, sampling: Sampling::default(), end_tokens: Vec::new(), context: None, cancel: None }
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
    /// The model chose an end token, or wrote a stop string.
    Stop,
    /// The token limit or the context was reached.
    Length,
    /// Its [`Cancel`] was turned on.
    Cancelled,
}

/// A prompt and what has been chosen after it. Sequence 0 of the session that it is given holds the start of these.
pub(crate) struct Continuation {
    ids: Vec<u32>,
    sampler: Sampler,
    /// Whether the device can choose for it.
    greedy: bool,
    /// Whether the session may be fed tokens that come after the end, and those that are chosen but not yet given out.
    runs_ahead: bool,
    ahead: VecDeque<Result<u32>>,
    end_tokens: Vec<u32>,
    cancel: Option<Cancel>,
    /// The most tokens in a feed.
    chunk: usize,
    remaining: usize,
    pub finish: Option<FinishReason>,
}

impl Continuation {
    pub fn new(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        let (length, limit) = (prompt.len(), model.max_context());
        let context = options.context.unwrap_or(limit);
        if length == 0 {
            return Err(Error::Input("the prompt is empty".into()));
        } else if context > limit {
            return Err(Error::Input(format!("a context of {context} tokens is longer than the model's {limit}")));
        } else if length > context {
            return Err(Error::Input(format!("the prompt has {length} tokens, more than the context of {context}")));
        }
        let remaining = options.max_tokens.min(context - length);
        Ok(Self {
            ids: prompt.to_vec(),
            sampler: Sampler::new(&options.sampling, prompt)?,
            greedy: options.sampling.is_argmax(),
            runs_ahead: false,
            ahead: VecDeque::new(),
            end_tokens: options.end_tokens.clone(),
            cancel: options.cancel.clone(),
            chunk: if options.cancel.is_some() && model.device() == Device::flex() {
                CPU_CHUNK
            } else {
                Pass::MAX_TOKENS
            },
            remaining,
            finish: (remaining == 0).then_some(FinishReason::Length),
        })
    }

    /// Brings the session up to `length` tokens, and gives what `feed` does for the last. `None` if it has finished.
    pub fn feed<T>(
        &mut self,
        session: &mut Session,
        length: usize,
        feed: impl Fn(&mut Session, &[(usize, &[u32])]) -> Result<Vec<T>>,
    ) -> Result<Option<Vec<T>>> {
        if self.finish.is_some() {
            return Ok(None);
        }
        let mut last = Vec::new();
        for ids in self.ids[session.length(0)?..length].chunks(self.chunk) {
            if self.cancel.as_ref().is_some_and(Cancel::is_cancelled) {
                self.finish = Some(FinishReason::Cancelled);
                return Ok(None);
            }
            last = feed(session, &[(0, ids)])?;
        }
        Ok(Some(last))
    }

    /// The next token, unless it has finished.
    pub fn step(&mut self, session: &mut Session) -> Result<Option<u32>> {
        let cancelled = self.cancel.as_ref().is_some_and(Cancel::is_cancelled);
        if self.finish.is_some() || cancelled {
            self.finish = self.finish.or(Some(FinishReason::Cancelled));
            return Ok(None);
        } else if self.ahead.is_empty() {
            let (length, most) = (self.ids.len(), if self.runs_ahead { self.remaining } else { 1 });
            let chosen = if self.greedy {
                self.feed(session, length, |session, feeds| Ok(session.feed_greedy(feeds, most)?.remove(0)))?
            } else {
                let logits = self.feed(session, length, |session, feeds| session.feed(feeds, Logits::Last))?;
                logits.map(|logits| vec![self.sampler.sample(&logits)])
            };
            self.ahead = chosen.unwrap_or_default().into();
        }
        let Some(id) = self.ahead.pop_front().transpose()? else { return Ok(None) };
        if self.end_tokens.contains(&id) {
            self.finish = Some(FinishReason::Stop);
            return Ok(None);
        }
        self.ids.push(id);
        self.remaining -= 1;
        self.finish = (self.remaining == 0).then_some(FinishReason::Length);
        Ok(Some(id))
    }
}

/// The tokens that continue a prompt, computed as they are asked for: a few at a time, in greedy decoding on a GPU.
pub struct Generation<'m> {
    session: Session<'m>,
    continuation: Continuation,
    failed: bool,
}

impl Model {
    /// Continues `prompt`.
    pub fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'_>> {
        let continuation = Continuation { runs_ahead: true, ..Continuation::new(self, prompt, options)? };
        let session = Session::new(self, 1, prompt.len() + continuation.remaining)?;
        Ok(Generation { session, continuation, failed: false })
    }
}

impl Generation<'_> {
    /// Why it ended; `None` while there may be more tokens, and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.continuation.finish
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        if self.failed {
            return None;
        }
        self.continuation.step(&mut self.session).inspect_err(|_| self.failed = true).transpose()
    }
}

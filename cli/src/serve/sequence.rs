//! One prompt, from the queue to its last token.

use burn_moe::{FinishReason, Logprobs, Sampler, TextStream, Tokenizer};
use tokio::sync::mpsc::UnboundedSender;

use super::Server;
use super::error::{ApiError, Result};
use super::parameters::Settings;

/// What a sequence has added since its last step.
#[derive(Default)]
pub struct Step {
    /// Which of the request's prompts it continues.
    pub choice: usize,
    pub text: String,
    /// The tokens that were chosen, counting an end token.
    pub tokens: usize,
    /// For those tokens; in the first step, after any for the prompt's from its second on.
    pub logprobs: Vec<Logprobs>,
    pub finish: Option<FinishReason>,
}

/// What a feed gives a sequence.
#[derive(Clone, Copy)]
pub enum Fed<'a> {
    /// A row for each token if it is scoring, or else the last.
    Logits(&'a [f32]),
    Likeliest(u32),
}

pub struct Sequence {
    /// The prompt, then the tokens chosen.
    ids: Vec<u32>,
    prompt_length: usize,
    /// How many of them the session has.
    fed: usize,
    remaining: usize,
    sampler: Sampler,
    greedy: bool,
    tokenizer: &'static Tokenizer,
    /// `None` once it has ended.
    text: Option<TextStream<'static>>,
    alternatives: Option<usize>,
    score_prompt: bool,
    choice: usize,
    logprobs: Vec<Logprobs>,
    client: UnboundedSender<Result<Step>>,
}

impl Sequence {
    /// Checks everything that would fail a feed, since other requests share it. `name` is the prompt's parameter.
    pub(super) fn new(
        server: &'static Server,
        (name, choice): (&str, usize),
        prompt: Vec<u32>,
        settings: &Settings,
        client: UnboundedSender<Result<Step>>,
    ) -> Result<Self> {
        let (length, context, vocabulary) = (prompt.len(), server.context, server.vocab_size);
        if length == 0 {
            return Err(ApiError::invalid(name, "the prompt is empty"));
        } else if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(ApiError::invalid(
                name,
                format!("the token id {id} is outside the vocabulary of {vocabulary}"),
            ));
        } else if length + settings.max_tokens.min(1) > context {
            let problem = format!("the prompt has {length} tokens, which leave no room in the context of {context}");
            return Err(ApiError::invalid(name, problem).with_code("context_length_exceeded"));
        }
        let tokenizer = &server.tokenizer;
        let text = if settings.is_reply { tokenizer.reply_stream(&prompt)? } else { tokenizer.stream() };
        let stop = [tokenizer.stop_strings(), settings.stop.as_slice()].concat();
        Ok(Self {
            sampler: Sampler::new(&settings.sampling, &prompt)?,
            greedy: settings.sampling.is_argmax() && settings.alternatives.is_none() && !settings.score_prompt,
            ids: prompt,
            prompt_length: length,
            fed: 0,
            remaining: settings.max_tokens.min(context - length),
            tokenizer,
            text: Some(text.until(stop.as_slice())),
            alternatives: settings.alternatives,
            score_prompt: settings.score_prompt,
            choice,
            logprobs: Vec::new(),
            client,
        })
    }

    /// Whether it has not ended, and its client is still there.
    pub fn is_live(&self) -> bool {
        self.text.is_some() && !self.client.is_closed()
    }

    pub fn shares_request(&self, other: &Self) -> bool {
        self.client.same_channel(&other.client)
    }

    pub fn is_reading_prompt(&self) -> bool {
        self.fed < self.prompt_length
    }

    /// Whether it needs the logits of every token that it is fed next.
    pub fn is_scoring(&self) -> bool {
        self.score_prompt && self.is_reading_prompt()
    }

    pub fn unfed(&self) -> &[u32] {
        &self.ids[self.fed..]
    }

    /// The tokens that may follow what it is fed next without a look at them: none before its prompt is read.
    pub fn remaining(&self) -> usize {
        if self.is_reading_prompt() { 0 } else { self.remaining }
    }

    /// Whether it needs only the likeliest token, and not the logits.
    pub fn is_greedy(&self) -> bool {
        self.greedy
    }

    /// Takes what feeding `count` tokens gave.
    pub fn accept(&mut self, count: usize, result: Fed) {
        if self.is_live()
            && let Err(error) = self.advance(count, result)
        {
            self.fail(&error);
        }
    }

    pub fn fail(&mut self, error: &burn_moe::Error) {
        self.text = None;
        self.send(Err(ApiError::internal(error)));
    }

    fn advance(&mut self, count: usize, mut result: Fed) -> burn_moe::Result<()> {
        if let Fed::Logits(logits) = result
            && self.is_scoring()
        {
            let width = logits.len() / count;
            result = Fed::Logits(&logits[logits.len() - width..]);
            for (row, &next) in logits.chunks(width).zip(&self.ids[self.fed + 1..]) {
                self.logprobs.push(Logprobs::of(row, next, self.alternatives.unwrap_or(0))?);
            }
        }
        self.fed += count;
        if self.is_reading_prompt() {
            return Ok(());
        }
        let step = self.choose(result)?;
        self.send(Ok(step));
        Ok(())
    }

    fn choose(&mut self, result: Fed) -> burn_moe::Result<Step> {
        let mut step = Step { choice: self.choice, logprobs: std::mem::take(&mut self.logprobs), ..Step::default() };
        let Some(mut text) = self.text.take() else { return Ok(step) };
        let mut ended = false;
        if self.remaining > 0 {
            let id = match result {
                Fed::Likeliest(id) => id,
                Fed::Logits(logits) => {
                    let id = self.sampler.sample(logits)?;
                    step.logprobs.extend(self.alternatives.map(|count| Logprobs::of(logits, id, count)).transpose()?);
                    id
                }
            };
            self.ids.push(id);
            self.remaining -= 1;
            step.tokens = 1;
            ended = self.tokenizer.end_tokens().contains(&id);
            if !ended {
                step.text = text.push(id)?;
            }
        }
        step.finish = if ended || text.stopped() {
            Some(FinishReason::Stop)
        } else {
            (self.remaining == 0).then_some(FinishReason::Length)
        };
        if step.finish.is_some() {
            step.text.push_str(&text.finish()?);
        } else {
            self.text = Some(text);
        }
        Ok(step)
    }

    fn send(&self, step: Result<Step>) {
        // A client that has left is noticed after this pass or burst of steps.
        let _ = self.client.send(step);
    }
}

//! From requests to checked jobs, on the thread that submits them.

use super::prefixes::Keep;
use super::scheduler::Limits;
use super::worker::Job;
use super::{Engine, Prompt, Reply, Request, Sequence};
use crate::chat::ReplyRules;
use crate::{Constraint, Error, GenerateOptions, Result};

/// Prepares the requests of one group. What a request has in common with the one before is not worked out again.
pub struct Intake<'e> {
    engine: &'e Engine,
    limits: Limits,
    last: Option<Prepared>,
}

struct Prepared {
    prompt: Prompt,
    rules: ReplyRules,
    ids: Vec<u32>,
    marks: Vec<(usize, Keep)>,
    constraint: Option<Constraint>,
}

impl<'e> Intake<'e> {
    pub fn new(engine: &'e Engine, limits: Limits) -> Self {
        Self { engine, limits, last: None }
    }

    pub fn prepare(&mut self, request: Request) -> Result<(Job, Reply)> {
        let Limits { vocab_size, context, saves_states } = self.limits;
        let tokenizer = self.engine.tokenizer();
        let Request { prompt, rules, max_tokens, .. } = request;
        let last = self.last.take().filter(|last| last.rules == rules);
        let repeated = last.as_ref().filter(|last| last.prompt == prompt);
        let ids = repeated.map_or_else(|| self.encode(&prompt), |last| Ok(last.ids.clone()))?;
        if ids.len() + max_tokens.min(1) > context {
            return Err(Error::ContextFull { tokens: ids.len(), context });
        }
        let constraint = match (&prompt, &last) {
            (_, Some(last)) if repeated.is_some() => last.constraint.clone(),
            (Prompt::Messages(_, options), _) => {
                rules.compile(&ids, &options.tools, self.engine.template()?, tokenizer)?
            }
            (_, Some(last)) if !matches!(last.prompt, Prompt::Messages(..)) => last.constraint.clone(),
            _ => rules.format.as_ref().map(|format| Constraint::new(format, tokenizer)).transpose()?,
        };

        let is_chat = matches!(prompt, Prompt::Messages(..));
        let defaults = if is_chat { tokenizer.chat_sampling() } else { tokenizer.sampling() };
        let options = GenerateOptions {
            min_tokens: request.min_tokens,
            sampling: request.sampling.unwrap_or_else(|| defaults.clone()),
            end_tokens: if request.ignore_end_tokens { Vec::new() } else { tokenizer.end_tokens().to_vec() },
            constraint: constraint.clone(),
            processor: request.processor,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            cache_salt: request.cache_salt,
            ..GenerateOptions::new(max_tokens)
        };
        let mut sequence = Sequence::new(ids.clone(), options, vocab_size, context)?;
        let mut tools = None;
        if let Prompt::Messages(messages, options) = &prompt {
            match repeated {
                Some(last) => sequence.marks = last.marks.clone(),
                None if saves_states => sequence.mark_turns(self.engine.template()?, messages, options, tokenizer),
                None => (),
            }
            tools = Some(options.tools.clone());
        }
        self.last = Some(Prepared { prompt, rules, ids, marks: sequence.marks.clone(), constraint });

        let (events, received) = async_channel::unbounded();
        let stop = [tokenizer.stop_strings(), &request.stop].concat();
        Ok((Job { sequence, stop, tools, events }, Reply::new(received, self.engine.clone())))
    }

    fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let tokenizer = self.engine.tokenizer();
        match prompt {
            Prompt::Tokens(ids) => Ok(ids.clone()),
            Prompt::Text(text) => tokenizer.encode(text, true),
            Prompt::Messages(messages, options) => self.engine.template()?.render_ids(messages, options, tokenizer),
        }
    }
}

use crate::chat::{Message, ReplyRules, TemplateOptions};
use crate::{Format, LogitsProcessor, Sampling};

/// What a model is to continue or answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// Token ids, as they stand.
    Tokens(Vec<u32>),
    /// Raw text, in which control tokens count as such.
    Text(String),
    /// A conversation, and what the chat template is told besides. Its reply is split into reasoning, answer and calls.
    Messages(Vec<Message>, TemplateOptions),
}

/// One prompt for an [`Engine`](super::Engine), and how to continue it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The prompt.
    pub prompt: Prompt,
    /// The most tokens to generate: at first, as many as the context holds.
    pub max_tokens: usize,
    /// Neither an end token nor a stop string ends the reply before it has this many tokens.
    pub min_tokens: usize,
    /// Whether end tokens count as text, so that the reply goes on after them.
    pub ignore_end_tokens: bool,
    /// A format for the answer, and whether it must call tools. After a raw prompt, only the format counts.
    pub rules: ReplyRules,
    /// How each token is chosen. `None` takes the model's defaults for this kind of prompt.
    pub sampling: Option<Sampling>,
    /// Strings that end the reply and are not part of it, besides the model's own. They do not end reasoning.
    pub stop: Vec<String>,
    /// Changes the logits before each token is chosen.
    pub processor: Option<LogitsProcessor>,
    /// Reports each chosen token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Reports those of the prompt's tokens too, from the second on. No prefix is then reused.
    pub prompt_logprobs: bool,
    /// Requests reuse each other's prefixes only if they have the same salt. Give users who must not learn of each
    /// other's prompts different secret ones.
    pub cache_salt: String,
}

impl Request {
    /// A request with the model's defaults.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            max_tokens: usize::MAX,
            min_tokens: 0,
            ignore_end_tokens: false,
            rules: ReplyRules::default(),
            sampling: None,
            stop: Vec::new(),
            processor: None,
            logprobs: None,
            prompt_logprobs: false,
            cache_salt: String::new(),
        }
    }

    /// Continues token ids.
    pub fn tokens(ids: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Tokens(ids.into()))
    }

    /// Continues raw text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    /// Answers a conversation that has no tools.
    pub fn chat(messages: impl Into<Vec<Message>>) -> Self {
        Self::new(Prompt::Messages(messages.into(), TemplateOptions::default()))
    }

    /// Sets [`max_tokens`](Self::max_tokens).
    #[must_use]
    pub fn with_max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Sets [`sampling`](Self::sampling).
    #[must_use]
    pub fn with_sampling(self, sampling: &Sampling) -> Self {
        Self { sampling: Some(sampling.clone()), ..self }
    }

    /// Sets the [`format`](ReplyRules::format) of the answer.
    #[must_use]
    pub fn with_format(mut self, format: Format) -> Self {
        self.rules.format = Some(format);
        self
    }

    /// Sets [`processor`](Self::processor): see [`LogitsProcessor::new`].
    #[must_use]
    pub fn with_processor(self, process: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Self {
        Self { processor: Some(LogitsProcessor::new(process)), ..self }
    }
}

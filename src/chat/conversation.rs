use std::collections::VecDeque;

use burn_moe_common::Architecture;

use super::{ChatTemplate, Message, Piece, ReplyRules, TemplateOptions};
use crate::engine::{Inline, ReplyReader, Sequence, Usage};
use crate::{Cancel, FinishReason, GenerateOptions, Model, Result, Sampling, Tokenizer};

/// A conversation with a model, which keeps its state between turns and so reads only what is new.
///
/// Any field may change between turns, earlier messages included. Like a [`Session`](crate::Session), it stays on its thread.
pub struct Chat<'m> {
    /// What has been said. A system message goes first.
    pub messages: Vec<Message>,
    /// Tools, thinking, and the template's other variables.
    pub options: TemplateOptions,
    /// A format for the answer, and whether it must call tools.
    pub rules: ReplyRules,
    /// How tokens are chosen: at first, [`Tokenizer::chat_sampling`].
    pub sampling: Sampling,
    /// The most tokens in a reply: at first, as many as the context holds.
    pub max_tokens: usize,
    /// Strings that end a reply once its reasoning is over, and are not part of it: at first, the model's own.
    pub stop: Vec<String>,
    /// Ends a reply from another thread.
    pub cancel: Option<Cancel>,
    tokenizer: &'m Tokenizer,
    template: ChatTemplate,
    scheduler: Inline<'m>,
}

impl<'m> Chat<'m> {
    /// An empty conversation with room for `context` tokens, in the model's own template.
    pub fn new<A: Architecture>(model: &'m Model<A>, tokenizer: &'m Tokenizer, context: usize) -> Result<Self> {
        Self::with_template(model, tokenizer, ChatTemplate::of(tokenizer)?, context)
    }

    /// An empty conversation with room for `context` tokens, in any template.
    pub fn with_template<A: Architecture>(
        model: &'m Model<A>,
        tokenizer: &'m Tokenizer,
        template: ChatTemplate,
        context: usize,
    ) -> Result<Self> {
        Ok(Self {
            messages: Vec::new(),
            options: TemplateOptions::default(),
            rules: ReplyRules::default(),
            sampling: tokenizer.chat_sampling().clone(),
            max_tokens: usize::MAX,
            stop: tokenizer.stop_strings().to_vec(),
            cancel: None,
            tokenizer,
            template,
            scheduler: Inline::new(model.erased(), context, true)?,
        })
    }

    /// Adds a message of the user's, and starts the reply. If that is refused, the message is not added.
    pub fn say(&mut self, text: &str) -> Result<Reply<'_, 'm>> {
        self.messages.push(Message::new("user", text));
        let reader = Some(self.start().inspect_err(|_| drop(self.messages.pop()))?);
        Ok(Reply { chat: self, reader, pieces: VecDeque::new() })
    }

    /// Starts the reply to the messages as they stand, such as after a tool's result has been added.
    pub fn reply(&mut self) -> Result<Reply<'_, 'm>> {
        let reader = Some(self.start()?);
        Ok(Reply { chat: self, reader, pieces: VecDeque::new() })
    }

    fn start(&mut self) -> Result<ReplyReader<'m>> {
        let tokenizer = self.tokenizer;
        let ids = self.template.render_ids(&self.messages, &self.options, tokenizer)?;
        let mut options =
            GenerateOptions::new(self.max_tokens).with_sampling(&self.sampling).with_end_tokens(tokenizer.end_tokens());
        options.cancel = self.cancel.clone();
        options.constraint = self.rules.compile(&ids, &self.options.tools, &self.template, tokenizer)?;
        let reader = ReplyReader::new(tokenizer, &ids, &self.stop, 0, Some(&self.options.tools))?;
        let limits = self.scheduler.limits();
        let mut sequence = Sequence::new(ids, options, limits.vocab_size, limits.context)?;
        if limits.saves_states {
            sequence.mark_turns(&self.template, &self.messages, &self.options, tokenizer);
        }
        self.scheduler.start(sequence);
        if !self.options.continue_final_message {
            self.messages.push(Message::new("assistant", ""));
        }
        Ok(reader)
    }
}

/// The pieces of a reply, computed as they are asked for and each added to the conversation's last message.
///
/// It can be dropped or cancelled at any point. The conversation keeps what had been said, and goes on.
pub struct Reply<'c, 'm> {
    chat: &'c mut Chat<'m>,
    /// `None` once the reply has ended.
    reader: Option<ReplyReader<'m>>,
    pieces: VecDeque<Piece>,
}

impl Reply<'_, '_> {
    /// Why it ended; `None` while there may be more tokens, and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.chat.scheduler.finish_reason()
    }

    /// The tokens of the prompt that earlier turns had already computed.
    pub fn reused_tokens(&self) -> usize {
        self.usage().cached_tokens
    }

    /// The tokens of the prompt, and of the reply so far.
    pub fn usage(&self) -> Usage {
        self.chat.scheduler.usage()
    }
}

impl Iterator for Reply<'_, '_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        while self.pieces.is_empty() {
            let reader = self.reader.as_mut()?;
            let event = match self.chat.scheduler.next_step()?.and_then(|step| reader.read(step)) {
                Ok(event) => event,
                Err(error) => {
                    self.reader = None;
                    return Some(Err(error));
                }
            };
            self.pieces.extend(event.pieces);
            if let Some(reason) = event.finish {
                self.chat.scheduler.end(reason);
                self.reader = None;
            }
        }
        let piece = self.pieces.pop_front()?;
        self.chat.messages.last_mut()?.push(piece.clone());
        Some(Ok(piece))
    }
}

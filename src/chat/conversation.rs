use std::collections::VecDeque;

use super::{ChatTemplate, Message, Piece, ReplyParser, TemplateOptions};
use crate::generate::Continuation;
use crate::{
    Cancel, FinishReason, GenerateOptions, Logits, Model, Result, Sampling, Session, Snapshot, TextStream, Tokenizer,
};

/// A conversation with a model, which keeps its state between turns and so reads only what is new.
///
/// Any field may change between turns, earlier messages included. Like a [`Session`], it stays on its thread.
pub struct Chat<'m> {
    /// What has been said. A system message goes first.
    pub messages: Vec<Message>,
    /// Tools, thinking, and the template's other variables.
    pub options: TemplateOptions,
    /// How tokens are chosen: at first, [`Tokenizer::chat_sampling`].
    pub sampling: Sampling,
    /// The most tokens in a reply: at first, as many as the context holds.
    pub max_tokens: usize,
    /// Strings that end a reply once its reasoning is over, and are not part of it: at first, the model's own.
    pub stop: Vec<String>,
    /// Ends a reply from another thread.
    pub cancel: Option<Cancel>,
    model: &'m Model,
    tokenizer: &'m Tokenizer,
    template: ChatTemplate,
    context: usize,
    session: Session<'m>,
    /// The last prompt and its reply. The session and the snapshot each hold a start of these.
    ids: Vec<u32>,
    /// The state after the user's last message. Templates rewrite what follows it, by dropping the reasoning, and
    /// recurrent state cannot be cut back.
    snapshot: Option<Snapshot>,
}

impl<'m> Chat<'m> {
    /// An empty conversation with room for `context` tokens, in the model's own template.
    pub fn new(model: &'m Model, tokenizer: &'m Tokenizer, context: usize) -> Result<Self> {
        Self::with_template(model, tokenizer, ChatTemplate::of(tokenizer)?, context)
    }

    /// The same, in any template.
    pub fn with_template(
        model: &'m Model,
        tokenizer: &'m Tokenizer,
        template: ChatTemplate,
        context: usize,
    ) -> Result<Self> {
        Ok(Self {
            messages: Vec::new(),
            options: TemplateOptions::default(),
            sampling: tokenizer.chat_sampling().clone(),
            max_tokens: usize::MAX,
            stop: tokenizer.stop_strings().to_vec(),
            cancel: None,
            model,
            tokenizer,
            template,
            context,
            session: Session::new(model, 1, context)?,
            ids: Vec::new(),
            snapshot: None,
        })
    }

    /// Adds a message of the user's, and starts the reply. If that is refused, the message is not added.
    pub fn say(&mut self, text: &str) -> Result<Reply<'_, 'm>> {
        self.messages.push(Message::new("user", text));
        let turn = self.start().inspect_err(|_| drop(self.messages.pop()))?;
        Ok(Reply { chat: self, turn, pieces: VecDeque::new() })
    }

    /// Starts the reply to the messages as they stand, such as after a tool's result has been added.
    pub fn reply(&mut self) -> Result<Reply<'_, 'm>> {
        let turn = self.start()?;
        Ok(Reply { chat: self, turn, pieces: VecDeque::new() })
    }

    fn start(&mut self) -> Result<Turn<'m>> {
        let tokenizer = self.tokenizer;
        let ids = self.template.render_ids(&self.messages, &self.options, tokenizer)?;
        let mut options =
            GenerateOptions::new(self.max_tokens).with_sampling(&self.sampling).with_end_tokens(tokenizer.end_tokens());
        (options.context, options.cancel) = (Some(self.context), self.cancel.clone());
        let continuation = Continuation::new(self.model, &ids, &options)?;
        let text = tokenizer.reply_stream(&ids)?.until(self.stop.as_slice());
        let parser = ReplyParser::new(&tokenizer.decode(&ids)?, &self.options.tools);

        // The last token is always fed, for its logits.
        let reusable = &ids[..ids.len() - 1];
        let mark = self.end_of_question(reusable);
        let reused = self.go_back_to(shared_length(&self.ids, reusable))?;
        self.ids = ids;
        self.messages.push(Message::new("assistant", ""));
        Ok(Turn { continuation, reused, mark: mark.filter(|&mark| mark > reused), readers: Some((text, parser)) })
    }

    /// How many of a prompt's tokens come before the assistant's turn, if the user spoke last.
    fn end_of_question(&self, prompt: &[u32]) -> Option<usize> {
        if self.messages.last()?.role != "user" {
            return None;
        }
        let closed = TemplateOptions { generation_prompt: false, ..self.options.clone() };
        let ids = self.template.render_ids(&self.messages, &closed, self.tokenizer).ok()?;
        Some(shared_length(&ids, prompt))
    }

    /// Leaves at most `length` tokens in the session, and returns how many.
    fn go_back_to(&mut self, length: usize) -> Result<usize> {
        self.snapshot = self.snapshot.take().filter(|snapshot| snapshot.length() <= length);
        if self.session.length(0)? > length {
            match &self.snapshot {
                Some(snapshot) => self.session.restore(0, snapshot)?,
                None => self.session.reset(0)?,
            }
        }
        self.session.length(0)
    }
}

fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

struct Turn<'m> {
    continuation: Continuation,
    reused: usize,
    /// The length at which a snapshot is still to be taken.
    mark: Option<usize>,
    /// `None` once it has ended.
    readers: Option<(TextStream<'m>, ReplyParser)>,
}

/// The pieces of a reply, each computed when it is asked for and added to the conversation's last message.
///
/// It can be dropped or cancelled at any point. The conversation keeps what had been said, and goes on.
pub struct Reply<'c, 'm> {
    chat: &'c mut Chat<'m>,
    turn: Turn<'m>,
    pieces: VecDeque<Piece>,
}

impl Reply<'_, '_> {
    /// Why it ended; `None` while there may be more tokens, and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.turn.continuation.finish
    }

    /// The tokens of the prompt that earlier turns had already computed.
    pub fn reused_tokens(&self) -> usize {
        self.turn.reused
    }

    /// Computes one token.
    fn advance(&mut self) -> Result<()> {
        let (chat, turn) = (&mut *self.chat, &mut self.turn);
        let Some((mut text, mut parser)) = turn.readers.take() else { return Ok(()) };
        if let Some(mark) = turn.mark.take()
            && turn
                .continuation
                .feed(&mut chat.session, mark, |session, feeds| session.feed(feeds, Logits::Last))?
                .is_some()
        {
            // The device holds one copy at a time.
            drop(chat.snapshot.take());
            chat.snapshot = Some(chat.session.snapshot(0)?);
        }
        if let Some(id) = turn.continuation.step(&mut chat.session)? {
            chat.ids.push(id);
            self.pieces.extend(parser.push(&text.push(id)?));
        }
        if text.stopped() {
            turn.continuation.finish = Some(FinishReason::Stop);
        }
        if turn.continuation.finish.is_none() {
            turn.readers = Some((text, parser));
        } else {
            self.pieces.extend(parser.push(&text.finish()?));
            self.pieces.extend(parser.finish());
        }
        Ok(())
    }
}

impl Iterator for Reply<'_, '_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        while self.pieces.is_empty() && self.turn.readers.is_some() {
            if let Err(error) = self.advance() {
                // A pass that failed may have written half of the state, so the next turn starts from nothing.
                return Some(self.chat.go_back_to(0).and(Err(error)));
            }
        }
        let piece = self.pieces.pop_front()?;
        self.chat.messages.last_mut()?.push(piece.clone());
        Some(Ok(piece))
    }
}

//! From a sequence's tokens to text, reasoning and tool calls.

use super::{Step, Usage};
use crate::chat::{Json, Message, Piece, ReplyParser};
use crate::{FinishReason, Logprobs, Result, TextStream, Tokenizer};

/// What a reply has added since its last event. There is one for each token.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Event {
    /// The tokens that were chosen, without an end token.
    pub ids: Vec<u32>,
    /// The text, reasoning and calls that they complete. The continuation of a raw prompt is all answer.
    pub pieces: Vec<Piece>,
    /// If they were asked for, those of the chosen tokens, even an end token. In the first event they follow the prompt's.
    pub logprobs: Vec<Logprobs>,
    /// Why the reply ended, in its last event.
    pub finish: Option<FinishReason>,
    /// The request's tokens so far.
    pub usage: Usage,
}

impl Event {
    /// The answer in its pieces.
    pub fn text(&self) -> String {
        self.message().content
    }

    /// Its pieces as a message of the assistant's.
    pub fn message(&self) -> Message {
        let mut message = Message::new("assistant", "");
        self.pieces.iter().for_each(|piece| message.push(piece.clone()));
        message
    }

    /// Adds the event that follows it.
    pub fn append(&mut self, next: Self) {
        self.ids.extend(next.ids);
        self.pieces.extend(next.pieces);
        self.logprobs.extend(next.logprobs);
        self.finish = next.finish;
        self.usage = next.usage;
    }
}

pub struct ReplyReader<'t> {
    /// `None` once the reply has ended.
    text: Option<TextStream<'t>>,
    parser: Option<ReplyParser>,
    /// The stop strings, until the reply has the number of tokens after which they count.
    stop: Option<(Vec<String>, usize)>,
}

impl<'t> ReplyReader<'t> {
    /// Stop strings count after `min_tokens`. `tools` are those of a conversation, whose reply is split into pieces. They are `None` after a raw prompt.
    pub fn new(
        tokenizer: &'t Tokenizer,
        prompt: &[u32],
        stop: &[String],
        min_tokens: usize,
        tools: Option<&[Json]>,
    ) -> Result<Self> {
        let stop = Some((stop.to_vec(), min_tokens));
        let Some(tools) = tools else { return Ok(Self { text: Some(tokenizer.stream()), parser: None, stop }) };
        let ending = tokenizer.ending(prompt)?;
        let parser = Some(ReplyParser::new(&ending, tools));
        Ok(Self { text: Some(tokenizer.stream_after(&ending)), parser, stop })
    }

    /// The event of a step. It has a reason if the step does, or if a stop string has come.
    pub fn read(&mut self, Step { id, logprobs, mut finish, usage }: Step) -> Result<Event> {
        let mut text = String::new();
        if let Some(mut stream) = self.text.take() {
            if let Some((stop, _)) = self.stop.take_if(|(_, min_tokens)| usage.completion_tokens > *min_tokens) {
                stream = stream.until(&stop);
            }
            text.extend(id.map(|id| stream.push(id)).transpose()?);
            finish = if stream.stopped() { Some(FinishReason::Stop) } else { finish };
            match finish {
                Some(_) => text.push_str(&stream.finish()?),
                None => self.text = Some(stream),
            }
        }
        let mut pieces = match &mut self.parser {
            Some(parser) => parser.push(&text),
            None => (!text.is_empty()).then_some(Piece::Answer(text)).into_iter().collect(),
        };
        pieces.extend(self.parser.take_if(|_| finish.is_some()).into_iter().flat_map(ReplyParser::finish));
        Ok(Event { ids: id.into_iter().collect(), pieces, logprobs, finish, usage })
    }
}

use super::Tokenizer;
use crate::Result;
use crate::reasoning::{Stage, opens_reasoning};

/// After this many tokens that all end in U+FFFD, only the last character is still held back. Holding all would decode
/// a long run of them again for every token.
const HELD_TOKENS: usize = 16;
/// Far more than `<think>` and the white space that a template puts after it.
const ENDING_TOKENS: usize = 64;

/// Decodes tokens as they arrive, holding back a character until it is whole. Its pieces add up to
/// what [`Tokenizer::decode`] gives for all the tokens, up to any stop string.
pub struct TextStream<'t> {
    tokenizer: &'t Tokenizer,
    /// The tokens of the last piece, which a decoder may need to space the next, then those held back.
    ids: Vec<u32>,
    /// How many of those tokens are the last piece's, and how many of their characters have been given out.
    context: usize,
    shown: usize,
    stop: Vec<String>,
    /// Stop strings count only in the answer, which is all of a text that is no reply.
    stage: Stage,
    /// Text that may be the start of a stop string, or of a marker of the reasoning.
    held: String,
    stopped: bool,
}

impl Tokenizer {
    /// A decoder for tokens that arrive one at a time.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            ids: Vec::new(),
            context: 0,
            shown: 0,
            stop: Vec::new(),
            stage: Stage::Answer,
            held: String::new(),
            stopped: false,
        }
    }

    /// A decoder for the reply to `prompt`, the ids of a rendered conversation. It gives the same text as
    /// [`stream`](Self::stream), but looks for stop strings only after the reasoning.
    pub fn reply_stream(&self, prompt: &[u32]) -> Result<TextStream<'_>> {
        Ok(self.stream_after(&self.ending(prompt)?))
    }

    /// The text of a prompt's last tokens, which tells whether the reply starts inside the reasoning.
    pub(crate) fn ending(&self, prompt: &[u32]) -> Result<String> {
        self.decode(&prompt[prompt.len().saturating_sub(ENDING_TOKENS)..])
    }

    /// [`reply_stream`](Self::reply_stream), for a prompt with this [`ending`](Self::ending).
    pub(crate) fn stream_after(&self, ending: &str) -> TextStream<'_> {
        let stage = if opens_reasoning(ending) { Stage::Reasoning } else { Stage::Start };
        TextStream { stage, ..self.stream() }
    }
}

impl TextStream<'_> {
    /// Ends the text before the first of these strings, no part of which is ever given out. Empty ones are ignored.
    #[must_use]
    pub fn until(self, stop: &[impl AsRef<str>]) -> Self {
        let stop = stop.iter().map(|text| text.as_ref().to_owned()).filter(|text| !text.is_empty()).collect();
        Self { stop, ..self }
    }

    /// The text that `id` completes, which may be empty.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let mut text = self.unshown()?;
        let may_be_partial = text.ends_with(char::REPLACEMENT_CHARACTER);
        if may_be_partial {
            text.pop();
        }
        if text.is_empty() || (may_be_partial && self.ids.len() - self.context < HELD_TOKENS) {
            return Ok(String::new());
        }
        self.ids.drain(..self.context);
        self.context = self.ids.len();
        self.shown = self.tokenizer.decode(&self.ids)?.chars().count() - usize::from(may_be_partial);
        Ok(self.release(&text))
    }

    /// Whether a stop string has come, after which there is no more text.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Whatever is still held back.
    pub fn finish(mut self) -> Result<String> {
        let text = self.unshown()?;
        if self.stage == Stage::Start {
            self.stage = Stage::Answer;
        }
        let mut text = self.release(&text);
        text.push_str(&self.held);
        Ok(text)
    }

    fn unshown(&self) -> Result<String> {
        Ok(self.tokenizer.decode(&self.ids)?.chars().skip(self.shown).collect())
    }

    /// Adds `text` to what is held, and takes out what cannot be part of a stop string.
    fn release(&mut self, text: &str) -> String {
        if self.stopped {
            return String::new();
        }
        self.held.push_str(text);
        let before_answer = self.stage.skip_to_answer(&self.held);
        if self.stage != Stage::Answer {
            return self.held.drain(..before_answer).collect();
        }
        let answer = &self.held[before_answer..];
        if let Some(start) = self.stop.iter().filter_map(|stop| answer.find(stop.as_str())).min() {
            self.stopped = true;
            self.held.truncate(before_answer + start);
            return std::mem::take(&mut self.held);
        }
        let end = before_answer + settled_length(answer, self.stop.iter().map(String::as_str));
        self.held.drain(..end).collect()
    }
}

/// The length of `text` without its longest end that one of `markers` starts with.
pub fn settled_length<'a>(text: &str, markers: impl Iterator<Item = &'a str> + Clone) -> usize {
    let mut starts = text.char_indices().map(|(start, _)| start);
    starts.find(|&start| markers.clone().any(|marker| marker.starts_with(&text[start..]))).unwrap_or(text.len())
}

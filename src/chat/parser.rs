use super::calls::{self, Read};
use super::{Json, ToolCall};
use crate::reasoning::{END_THINK, THINK, opens_reasoning};
use crate::tokenizer::settled_length;

/// A part of a reply, as it arrives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Piece {
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer.
    Answer(String),
    /// A whole tool call.
    ToolCall(ToolCall),
}

#[derive(Clone, Copy, Debug)]
enum Part {
    /// Reasoning may still open.
    Start,
    Reasoning,
    Answer,
}

/// Splits a reply into reasoning, answer and tool calls as its text arrives. How the text is cut makes no difference.
///
/// Markers, and the white space around them, are dropped. A call that is malformed or cut short stays in the text.
/// Calls inside the reasoning are drafts, unless the reply ends with them and the reasoning was never closed.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    part: Part,
    /// Text whose part is not yet known.
    held: String,
    /// Whether nothing but white space has come since a marker.
    after_marker: bool,
    tools: Vec<Json>,
    /// The texts that a call may start with.
    openers: Vec<String>,
}

impl ReplyParser {
    /// A parser for the reply to `prompt`, which may have opened the reasoning. Without `tools`, it looks for no calls.
    pub fn new(prompt: &str, tools: &[Json]) -> Self {
        let thinking = opens_reasoning(prompt);
        Self {
            part: if thinking { Part::Reasoning } else { Part::Start },
            held: String::new(),
            after_marker: thinking,
            tools: tools.to_vec(),
            openers: calls::openers(tools),
        }
    }

    /// Takes the reply's next `text`, and returns the pieces that it completes.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.held.push_str(text);
        self.pieces(false)
    }

    /// Ends the reply, and returns the pieces that were still held back, which may include the last calls.
    pub fn finish(mut self) -> Vec<Piece> {
        let mut pieces = self.pieces(true);
        match self.part {
            Part::Start | Part::Answer => pieces.extend(piece(Piece::Answer, &self.held)),
            Part::Reasoning => {
                let last_calls = self.call_starts().find_map(|start| Some((start, self.only_calls(start)?)));
                let (end, calls) = last_calls.unwrap_or((self.held.len(), Vec::new()));
                pieces.extend(piece(Piece::Reasoning, self.held[..end].trim_end()));
                pieces.extend(calls.into_iter().map(Piece::ToolCall));
            }
        }
        pieces
    }

    /// Takes out of the held text all whose part is known. `ended` says that no more text will come.
    fn pieces(&mut self, ended: bool) -> Vec<Piece> {
        let mut pieces = Vec::new();
        loop {
            if self.after_marker {
                self.held = self.held.trim_start().to_owned();
                self.after_marker = self.held.is_empty();
            }
            let next = match self.part {
                Part::Start => self.read_start(),
                Part::Reasoning => self.read_reasoning(&mut pieces),
                Part::Answer => self.read_answer(ended, &mut pieces),
            };
            let Some(next) = next else { return pieces };
            self.part = next;
        }
    }

    /// The part that the reply starts with, once that is known.
    fn read_start(&mut self) -> Option<Part> {
        let text = self.held.trim_start();
        let Some(rest) = text.strip_prefix(THINK) else {
            return (!THINK.starts_with(text)).then_some(Part::Answer);
        };
        self.held = rest.to_owned();
        self.after_marker = true;
        Some(Part::Reasoning)
    }

    /// Gives out what is surely reasoning. Returns the next part if the reasoning has closed.
    fn read_reasoning(&mut self, pieces: &mut Vec<Piece>) -> Option<Part> {
        if let Some((reasoning, rest)) = self.held.split_once(END_THINK) {
            pieces.extend(piece(Piece::Reasoning, reasoning.trim_end()));
            self.held = rest.to_owned();
            self.after_marker = true;
            return Some(Part::Answer);
        }
        // Only the end of the reasoning or of the reply tells a draft from a call.
        let may_be_call =
            |&start: &usize| !matches!(calls::read(&self.held[start..], &self.tools, false), Read::NoCall);
        let call = self.call_starts().find(may_be_call);
        let markers = self.openers.iter().map(String::as_str).chain([END_THINK]);
        let end = call.unwrap_or_else(|| settled_length(&self.held, markers));
        pieces.extend(self.take(Piece::Reasoning, end));
        None
    }

    /// Gives out the answer up to the next call, and that call if it is whole. Returns a part if there is more to read.
    fn read_answer(&mut self, ended: bool, pieces: &mut Vec<Piece>) -> Option<Part> {
        if self.tools.is_empty() {
            pieces.extend(piece(Piece::Answer, &self.held));
            self.held.clear();
            return None;
        }
        let start = self.call_starts().next();
        let Some(start) = start else {
            let end = settled_length(&self.held, self.openers.iter().map(String::as_str));
            pieces.extend(self.take(Piece::Answer, end));
            return None;
        };
        match calls::read(&self.held[start..], &self.tools, ended) {
            Read::Calls(calls, rest) => {
                pieces.extend(piece(Piece::Answer, self.held[..start].trim_end()));
                pieces.extend(calls.into_iter().map(Piece::ToolCall));
                self.held = rest.to_owned();
                self.after_marker = true;
            }
            Read::NoCall => pieces.extend(self.take(Piece::Answer, start + 1)),
            Read::Unfinished => {
                pieces.extend(self.take(Piece::Answer, start));
                return None;
            }
        }
        Some(Part::Answer)
    }

    /// Takes out the held text before `end`, but for white space at its end, which a marker may still follow.
    fn take(&mut self, kind: fn(String) -> Piece, end: usize) -> Option<Piece> {
        let end = self.held[..end].trim_end().len();
        piece(kind, self.held.drain(..end).as_str())
    }

    /// The places in the held text at which a call may start.
    fn call_starts(&self) -> impl Iterator<Item = usize> {
        let starts = self.held.match_indices(['<', '{']).map(|(start, _)| start);
        starts.filter(move |&start| self.openers.iter().any(|opener| self.held[start..].starts_with(opener.as_str())))
    }

    /// The calls from `start` to the end of the reply, if there is nothing else.
    fn only_calls(&self, start: usize) -> Option<Vec<ToolCall>> {
        let mut text = &self.held[start..];
        let mut all = Vec::new();
        while self.openers.iter().any(|opener| text.starts_with(opener.as_str())) {
            let Read::Calls(calls, rest) = calls::read(text, &self.tools, true) else { return None };
            all.extend(calls);
            text = rest.trim_start();
        }
        text.is_empty().then_some(all)
    }
}

fn piece(kind: fn(String) -> Piece, text: &str) -> Option<Piece> {
    (!text.is_empty()).then(|| kind(text.to_owned()))
}

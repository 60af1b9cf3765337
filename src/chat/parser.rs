use super::{Json, ToolCall, calls};
use crate::tokenizer::settled_length;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
/// Granite opens a call with either of these, and ends it with the reply.
const CALLS: &[&str] = &["<tool_call>", "<|tool_call|>"];
const END_CALL: &str = "</tool_call>";

/// A part of a reply, as it arrives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Piece {
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer.
    Answer(String),
    /// A whole call.
    ToolCall(ToolCall),
}

#[derive(Clone, Copy, Debug)]
enum Part {
    /// Reasoning may still open.
    Start,
    Reasoning,
    Answer,
    Call,
}

/// Splits a reply into reasoning, answer and tool calls as its text arrives. How the text is cut makes no difference.
///
/// Markers, and the white space around them, are dropped. A call that is malformed or cut short stays in the answer.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    part: Part,
    /// Text whose part is not yet known.
    held: String,
    /// Whether nothing but white space has come since a marker.
    after_marker: bool,
    /// The last marker and the white space before it, for a call that turns out to be none.
    marker: String,
    tools: Vec<Json>,
}

impl ReplyParser {
    /// A parser for the reply to `prompt`, which may have opened the reasoning. Without `tools`, it looks for no calls.
    pub fn new(prompt: &str, tools: &[Json]) -> Self {
        let thinking = prompt.trim_end().ends_with(THINK);
        let part = if thinking { Part::Reasoning } else { Part::Start };
        Self { part, held: String::new(), after_marker: thinking, marker: String::new(), tools: tools.to_vec() }
    }

    /// The pieces that `text` completes.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.held.push_str(text);
        let mut pieces = Vec::new();
        while let Some(next) = self.advance(&mut pieces) {
            self.part = next;
        }
        pieces
    }

    /// Whatever is still held back.
    pub fn finish(self) -> Vec<Piece> {
        match self.part {
            Part::Start | Part::Answer => piece(Piece::Answer, &self.held).into_iter().collect(),
            Part::Reasoning => piece(Piece::Reasoning, self.held.trim_end()).into_iter().collect(),
            Part::Call => self.calls(&self.held).unwrap_or_else(|| vec![self.as_answer(&self.held)]),
        }
    }

    /// Gives out what it can of the current part. Returns the next part, if this one is over.
    fn advance(&mut self, pieces: &mut Vec<Piece>) -> Option<Part> {
        if self.after_marker {
            self.held = self.held.trim_start().to_owned();
            self.after_marker = self.held.is_empty();
        }
        match self.part {
            Part::Start => {
                let text = self.held.trim_start();
                let Some(rest) = text.strip_prefix(THINK) else {
                    return (!THINK.starts_with(text)).then_some(Part::Answer);
                };
                self.held = rest.to_owned();
                self.after_marker = true;
                Some(Part::Reasoning)
            }
            Part::Reasoning => {
                let ended = self.text_before(&[END_THINK], Piece::Reasoning, pieces);
                self.after_marker |= ended;
                ended.then_some(Part::Answer)
            }
            Part::Answer if self.tools.is_empty() => {
                pieces.extend(piece(Piece::Answer, &self.held));
                self.held.clear();
                None
            }
            Part::Answer => self.text_before(CALLS, Piece::Answer, pieces).then_some(Part::Call),
            Part::Call => {
                let start = self.held.find(END_CALL)?;
                let text: String = self.held.drain(..start + END_CALL.len()).collect();
                let calls = self.calls(&text[..start]);
                self.after_marker = calls.is_some();
                pieces.extend(calls.unwrap_or_else(|| vec![self.as_answer(&text)]));
                Some(Part::Answer)
            }
        }
    }

    /// Gives out the text that surely stands before any of `markers`. Returns whether one has come.
    fn text_before(&mut self, markers: &[&str], kind: fn(String) -> Piece, pieces: &mut Vec<Piece>) -> bool {
        let found =
            markers.iter().filter_map(|&marker| self.held.find(marker).map(|start| (start, marker.len()))).min();
        let (start, length) = found.unwrap_or_else(|| (settled_length(&self.held, markers.iter().copied()), 0));
        let end = self.held[..start].trim_end().len();
        pieces.extend(piece(kind, &self.held[..end]));
        if found.is_some() {
            self.marker = self.held[end..start + length].to_owned();
        }
        self.held.drain(..if found.is_some() { start + length } else { end });
        found.is_some()
    }

    fn calls(&self, text: &str) -> Option<Vec<Piece>> {
        calls::parse(text, &self.tools).map(|calls| calls.into_iter().map(Piece::ToolCall).collect())
    }

    fn as_answer(&self, call: &str) -> Piece {
        Piece::Answer(format!("{}{call}", self.marker))
    }
}

fn piece(kind: fn(String) -> Piece, text: &str) -> Option<Piece> {
    (!text.is_empty()).then(|| kind(text.to_owned()))
}

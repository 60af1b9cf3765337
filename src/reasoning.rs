//! Where the reasoning of a reply starts and ends.

use crate::tokenizer::settled_length;

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";

/// Whether the reply to `prompt` starts inside the reasoning.
pub fn opens_reasoning(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THINK)
}

/// How far a reply has come on its way to the answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Reasoning may still open.
    Start,
    Reasoning,
    /// The white space between the reasoning and the answer.
    Gap,
    Answer,
}

impl Stage {
    /// Moves over the start of `text` that surely comes before the answer, and returns its length. The next call's
    /// text must start with the rest.
    pub fn skip_to_answer(&mut self, text: &str) -> usize {
        let mut rest = text;
        if *self == Self::Start {
            let start = rest.trim_start();
            if start.starts_with(THINK) {
                *self = Self::Reasoning;
            } else if !THINK.starts_with(start) {
                *self = Self::Answer;
            }
        }
        if *self == Self::Reasoning {
            let Some((_, after)) = rest.split_once(END_THINK) else {
                return settled_length(text, std::iter::once(END_THINK));
            };
            rest = after;
            *self = Self::Gap;
        }
        if *self == Self::Gap {
            rest = rest.trim_start();
            if !rest.is_empty() {
                *self = Self::Answer;
            }
        }
        text.len() - rest.len()
    }
}

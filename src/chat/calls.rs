//! Reading tool calls from a reply that may still be growing.
//!
//! A verdict other than [`Read::Unfinished`] holds for every continuation of the text. That is what makes a reply
//! the same however it is cut into pieces.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::json::{field, items};
use super::message::function_of;
use super::tagged::{self, FUNCTION};
use super::{Json, ToolCall};
use crate::reasoning::{END_THINK, THINK};

pub const CALL: &str = "<tool_call>";
pub const END_CALL: &str = "</tool_call>";
pub const LIST_CALL: &str = "<|tool_call|>";
/// Granite opens its calls with either of these, and ends them with the reply.
const OPENING_TAGS: [&str; 2] = [CALL, LIST_CALL];
/// The tags that divide a reply, each of which a tokenizer may have a token for.
pub const MARKERS: [&str; 5] = [THINK, END_THINK, CALL, END_CALL, LIST_CALL];

/// The result of reading tool calls from the start of a text.
pub enum Read<'t> {
    /// Whole calls, and the text after them.
    Calls(Vec<ToolCall>, &'t str),
    /// The start of a call, whose end has not come.
    Unfinished,
    NoCall,
}

/// The texts that a call starts with: an opening tag or, where the model left that out, the name of one of `tools`.
pub fn openers(tools: &[Json]) -> Vec<String> {
    if tools.is_empty() {
        return Vec::new();
    }
    let names = tools.iter().filter_map(|tool| field(&function_of(&tool.0), "name").as_str().map(str::to_owned));
    let bare = names.flat_map(|name| {
        [format!("{FUNCTION}{name}>"), format!(r#"{{"name": "{name}""#), format!(r#"{{"name":"{name}""#)]
    });
    OPENING_TAGS.into_iter().map(str::to_owned).chain(bare).collect()
}

/// Reads `text`, which starts with one of the [`openers`], as one JSON object (Qwen3), a list of them (Granite), or
/// tags (Qwen3.5). `ended` says that the reply ends where `text` does.
pub fn read<'t>(text: &'t str, tools: &[Json], ended: bool) -> Read<'t> {
    let opened = OPENING_TAGS.into_iter().find_map(|tag| text.strip_prefix(tag));
    let body = opened.unwrap_or(text).trim_start();
    if body.starts_with(['{', '[']) {
        read_json(body, opened.is_some(), ended)
    } else if body.starts_with(FUNCTION) {
        tagged::read(body, tools, ended)
    } else if FUNCTION.starts_with(body) {
        Read::Unfinished
    } else {
        Read::NoCall
    }
}

/// Reads tool calls written as JSON, which counts as a call if it has its opening tag, its closing tag, or both.
fn read_json(text: &str, opened: bool, ended: bool) -> Read<'_> {
    let Some(length) = json_length(text) else { return Read::Unfinished };
    let (json, rest) = text.split_at(length);
    let Some(calls) = calls_in(json) else { return Read::NoCall };
    let next = rest.trim_start();
    let ends_unclosed = opened && (next.starts_with(CALL) || (ended && next.is_empty()));
    if let Some(rest) = next.strip_prefix(END_CALL).or(ends_unclosed.then_some(rest)) {
        Read::Calls(calls, rest)
    } else if END_CALL.starts_with(next) || CALL.starts_with(next) {
        Read::Unfinished
    } else {
        Read::NoCall
    }
}

/// The length of the object or list that `text` starts with, or of as much as shows that it is no JSON.
/// serde_json cannot give this, since it takes a text that is cut inside a number for a malformed one.
pub fn json_length(text: &str) -> Option<usize> {
    let mut depth = 0usize;
    let mut in_string = false;
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        match (in_string, character) {
            (_, '"') => in_string = !in_string,
            (true, '\\') => {
                characters.next();
            }
            (true, '\n') | (false, '<') => return Some(at),
            (false, '{' | '[') => depth += 1,
            (false, '}' | ']') if depth == 1 => return Some(at + 1),
            (false, '}' | ']') => depth -= 1,
            _ => {}
        }
    }
    None
}

fn calls_in(json: &str) -> Option<Vec<ToolCall>> {
    let Json(value) = json.parse::<Json>().ok()?;
    let calls: Vec<Value> = if value.kind() == ValueKind::Seq { items(&value).collect() } else { vec![value] };
    calls.iter().map(ToolCall::of).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

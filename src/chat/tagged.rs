//! Qwen3.5's form of call: `<function=NAME>`, any number of `<parameter=KEY>\nVALUE\n</parameter>`, `</function>`.
//!
//! Values are not escaped, so they may hold any of these tags, and models drop closing tags. A tag therefore counts
//! only if what follows it can follow it in a call.

use minijinja::Value;

use super::calls::{CALL, END_CALL, Read, json_length};
use super::schema::Parameters;
use super::{Json, ToolCall};

pub const FUNCTION: &str = "<function=";
pub const END_FUNCTION: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const END_PARAMETER: &str = "</parameter>";

/// The ways to read a call, in the order in which they are tried. All but the first wait for the end of the reply,
/// since more text could still complete a stricter reading.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// Tags inside a value come in pairs, the last value is closed, and another call or nothing follows the call.
    Strict,
    /// Any closing tag may be missing, and text may follow the call.
    Lenient,
    /// As `Strict`, for a value that opens a tag and never closes it.
    Unpaired,
}

/// Reads `text`, which starts with `<function=`. `ended` says that the reply ends where `text` does.
pub fn read<'t>(text: &'t str, tools: &[Json], ended: bool) -> Read<'t> {
    let Some((name, body)) = opening_tag(text, FUNCTION) else {
        return if text[FUNCTION.len()..].contains(['<', '\n']) { Read::NoCall } else { Read::Unfinished };
    };
    let next = body.trim_start();
    if ![PARAMETER, END_FUNCTION, END_CALL].into_iter().any(|tag| next.starts_with(tag) || tag.starts_with(next)) {
        return Read::NoCall;
    }
    let parameters = Parameters::of(name, tools);
    let readings: &[Reading] =
        if ended { &[Reading::Strict, Reading::Lenient, Reading::Unpaired] } else { &[Reading::Strict] };
    let found = readings.iter().find_map(|&reading| Reader { parameters: &parameters, reading, ended }.arguments(body));
    found.map_or(Read::Unfinished, |(arguments, rest)| Read::Calls(vec![ToolCall::new(name, arguments)], rest))
}

/// The text after `tag`, if only white space comes before it.
fn after<'t>(text: &'t str, tag: &str) -> Option<&'t str> {
    text.trim_start().strip_prefix(tag)
}

/// The name in an opening tag such as `<parameter=KEY>`, and the text after the tag.
fn opening_tag<'t>(text: &'t str, start: &str) -> Option<(&'t str, &'t str)> {
    let text = after(text, start)?;
    let (name, rest) = text.split_at(text.find(['>', '<', '\n'])?);
    Some((name, rest.strip_prefix('>')?))
}

/// Whether the `<function=NAME>` that `text` starts with is followed by a parameter. A value that it stands in must not
/// end at that parameter's closing tag, or two calls would be read as one.
fn has_arguments(text: &str) -> bool {
    opening_tag(text, FUNCTION).is_some_and(|(_, body)| after(body, PARAMETER).is_some())
}

struct Reader<'p> {
    parameters: &'p Parameters,
    reading: Reading,
    ended: bool,
}

impl Reader<'_> {
    /// The arguments that follow `<function=NAME>`, and the text after the call.
    fn arguments<'t>(&self, mut text: &'t str) -> Option<(Json, &'t str)> {
        let mut keys = Vec::new();
        let mut values = Vec::new();
        while let Some((key, rest)) = opening_tag(text, PARAMETER) {
            keys.push(key);
            let (value, rest) = self.value(rest, &keys)?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            values.push(value.strip_suffix('\n').unwrap_or(value));
            text = rest;
        }
        let rest = self.after_call(text)?;
        let pairs = keys.into_iter().zip(values).map(|(key, value)| (key, self.parameters.typed(key, value)));
        Some((Json(Value::from_pairs(pairs)), rest))
    }

    /// The value that `text` starts with, and the text after its closing tag. `given` has the keys so far.
    fn value<'t>(&self, text: &'t str, given: &[&str]) -> Option<(&'t str, &'t str)> {
        let lenient = self.reading == Reading::Lenient;
        let is_expected = |key: &str| !given.contains(&key) && (lenient || self.parameters.declares(key));
        // Tags that the value itself has opened, as a text about calls does.
        let mut open_functions = 0usize;
        let mut open_parameters = 0usize;
        let json = self.json_length(text, given.last()?)?;
        for (at, _) in text.match_indices('<').skip_while(|&(at, _)| at < json) {
            let (value, rest) = text.split_at(at);
            if rest.starts_with(FUNCTION) && (self.reading != Reading::Unpaired || has_arguments(rest)) {
                open_functions += 1;
            } else if open_functions > 0 {
                open_functions -= usize::from(rest.starts_with(END_FUNCTION));
            } else if let Some(next) = rest.strip_prefix(END_PARAMETER) {
                let may_close = match opening_tag(next, PARAMETER) {
                    // The tag that seemed part of the value has no pair, so it may have opened an argument.
                    Some((key, _)) if open_parameters > 0 && is_expected(key) => return None,
                    Some(_) => true,
                    None => self.after_call(next).is_some(),
                };
                if may_close && open_parameters == 0 {
                    return Some((value, next));
                }
                open_parameters = open_parameters.saturating_sub(1);
            } else if let Some((key, next)) = opening_tag(rest, PARAMETER) {
                // Where a call's tags have lines of their own, one in the middle of a line is text.
                let is_inline = text.starts_with('\n') && !value.ends_with('\n') && !next.starts_with('\n');
                if !is_inline && is_expected(key) {
                    return Some((value, rest));
                }
                open_parameters += usize::from(self.reading == Reading::Strict);
            } else if lenient && rest.starts_with("</") && self.after_call(rest).is_some() {
                let stands_alone = value.ends_with('\n') && !value.trim_end().ends_with(END_FUNCTION);
                if rest.starts_with(END_FUNCTION) || stands_alone {
                    return Some((value, rest));
                }
            }
        }
        None
    }

    /// The length of the JSON list or object that the value of `key` starts with, in which a tag is text, or else 0.
    /// `None` until that can be told.
    fn json_length(&self, text: &str, key: &str) -> Option<usize> {
        if !text.trim_start().starts_with(['[', '{'])
            || !self.parameters.declares(key)
            || self.parameters.reads_as_text(key)
        {
            return Some(0);
        }
        let length = json_length(text).or(self.ended.then_some(0))?;
        Some(if text[..length].parse::<Json>().is_ok() { length } else { 0 })
    }

    /// The text after the call, if it ends at the start of `text`: with `</function>`, `</tool_call>` or both, or with
    /// neither because the next call begins.
    fn after_call<'t>(&self, text: &'t str) -> Option<&'t str> {
        let after_function = after(text, END_FUNCTION);
        let after_block = after(after_function.unwrap_or(text), END_CALL);
        let Some(rest) = after_block.or(after_function) else {
            return after(after(text, CALL).unwrap_or(text), FUNCTION).map(|_| text);
        };
        let next = rest.trim_start();
        let no_text_follows = next.starts_with(CALL) || next.starts_with(FUNCTION) || (self.ended && next.is_empty());
        let has_both_tags = after_function.is_some() && after_block.is_some();
        (no_text_follows || (has_both_tags && self.reading == Reading::Lenient)).then_some(rest)
    }
}

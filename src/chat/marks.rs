//! Telling the control tokens that a template wrote from the same text in a request.
//!
//! A mark goes before each control token in the template's literals, and travels with it through the render. It holds a
//! secret that is drawn for that render, so no request can write one, however its strings are cut and joined.

use std::ops::Range;

use minijinja::Value;
use minijinja::value::{Kwargs, Tuple, ValueKind};

use super::json::{entries, items};

/// The roles whose control token a template may spell from a message's role, as in `'<|' + role + '|>'`.
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// The marks of one render. Each is the secret, the length of the token after it or 0 for a role's token, and `;`.
pub struct Marks<'t> {
    /// A random number in decimal digits, which JSON and changes of case leave alone.
    secret: String,
    /// The control tokens, longest first.
    tokens: Vec<&'t str>,
    /// For each byte, whether any control token starts with it.
    first_bytes: [bool; 256],
    /// The control tokens that name a role, as pairs of the text before the role and the whole token.
    role_tokens: Vec<(&'t str, &'t str)>,
}

impl<'t> Marks<'t> {
    pub fn new(mut tokens: Vec<&'t str>) -> Self {
        tokens.sort_unstable_by_key(|token| std::cmp::Reverse(token.len()));
        let mut first_bytes = [false; 256];
        for byte in tokens.iter().filter_map(|token| token.bytes().next()) {
            first_bytes[usize::from(byte)] = true;
        }
        let role_tokens = tokens.iter().filter_map(|&token| Some((before_role(token)?, token))).collect();
        Self { secret: format!("{:039}", rand::random::<u128>()), tokens, first_bytes, role_tokens }
    }

    /// Puts a mark before each control token in `text`, which is one of the template's literals.
    pub fn on_text(&self, mut text: &str) -> String {
        let mut marked = String::new();
        while let Some(character) = text.chars().next() {
            let length = self.token_length(text);
            if let Some(length) = length {
                marked.push_str(&format!("{}{length};", self.secret));
            }
            let (passed, rest) = text.split_at(length.unwrap_or(0).max(character.len_utf8()));
            marked.push_str(passed);
            text = rest;
        }
        marked
    }

    /// The length of the token that `text` starts with, or 0 if all of `text` is the part of one before a role.
    fn token_length(&self, text: &str) -> Option<usize> {
        if !self.first_bytes[usize::from(text.bytes().next()?)] {
            return None;
        }
        let whole = self.tokens.iter().find(|&&token| text.starts_with(token)).map(|token| token.len());
        whole.or_else(|| self.role_tokens.iter().any(|&(start, _)| start == text).then_some(0))
    }

    /// Marks the control tokens in every string of `value`, which is one of the template's constants.
    pub fn on_value(&self, value: &Value) -> Value {
        let marked_items = || items(value).map(|item| self.on_value(&item)).collect::<Vec<Value>>();
        match value.kind() {
            ValueKind::String => Value::from(self.on_text(value.as_str().unwrap_or_default())),
            ValueKind::Map if value.is_kwargs() => {
                let arguments = entries(value).map(|(name, item)| (name.to_string(), self.on_value(&item)));
                Value::from(arguments.collect::<Kwargs>())
            }
            ValueKind::Map => {
                Value::from_pairs(entries(value).map(|(key, item)| (self.on_value(&key), self.on_value(&item))))
            }
            ValueKind::Seq if value.is_tuple() => Value::from(Tuple::from(marked_items())),
            ValueKind::Seq | ValueKind::Iterable => Value::from(marked_items()),
            _ => value.clone(),
        }
    }

    /// `marked` without its marks, and the bytes of the template's control tokens in that text, in order.
    pub fn remove(&self, marked: &str) -> (String, Vec<Range<usize>>) {
        let mut parts = marked.split(self.secret.as_str());
        let mut text = parts.next().unwrap_or_default().to_owned();
        let mut controls = Vec::new();
        for part in parts {
            let (length, rest) = part.split_once(';').unwrap_or(("", part));
            let token = match length.parse::<usize>() {
                Ok(0) => self.role_tokens.iter().map(|&(_, token)| token).find(|&token| rest.starts_with(token)),
                Ok(length) => self.tokens.iter().copied().find(|&token| rest.get(..length) == Some(token)),
                Err(_) => None,
            };
            controls.extend(token.map(|token| text.len()..text.len() + token.len()));
            text.push_str(rest);
        }
        (text, controls)
    }
}

/// The `<|` of `<|user|>`. `None` unless `token` is one of the [`ROLES`] between delimiters.
fn before_role(token: &str) -> Option<&str> {
    let is_delimiter = |character: char| !character.is_alphanumeric();
    let rest = token.trim_start_matches(is_delimiter);
    let name = rest.trim_end_matches(is_delimiter);
    ROLES.iter().any(|role| name.eq_ignore_ascii_case(role)).then(|| &token[..token.len() - rest.len()])
}

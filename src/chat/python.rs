//! What templates expect of Python and transformers, where minijinja lacks it or differs.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::fuel;
use super::json::{entries, items};

/// The longest output of `tojson`. Lists that share their items can stand for far more text than they cost to build.
const MAX_JSON_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 256;
const MAX_SPACING: usize = 64;

pub fn install(environment: &mut Environment<'static>) {
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
}

fn invalid(problem: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem)
}

fn raise_exception(state: &State, message: &Value) -> Result<Value, Error> {
    fuel::read(state, message)?;
    Err(invalid(message.to_string()))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| invalid(error.to_string()))
}

/// Jinja's `iterable` and `sequence` tests. In Python, strings and objects are sequences too, and
/// `none` is not iterable.
fn is_iterable(value: &Value) -> bool {
    matches!(
        value.kind(),
        ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable
    )
}

fn string(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_number() { Ok(Value::from(number(value))) } else { minijinja::filters::string(state, value) }
}

/// Prints a number as Python does. Rust's `{:?}` turns to exponents where Python does, but writes `1e-7` for `1e-07`.
fn number(value: &Value) -> String {
    let text = match f64::try_from(value.clone()) {
        Ok(float) if !value.is_integer() => format!("{float:?}"),
        _ => return value.to_string(),
    };
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// The arguments of `json.dumps`.
struct Style {
    indent: Option<usize>,
    /// The separator between items, and that between a key and its value.
    separators: [String; 2],
    ensure_ascii: bool,
    sort_keys: bool,
    max_bytes: usize,
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn dumps(value: &Value) -> Result<String, Error> {
    let separators = [", ", ": "].map(String::from);
    Style { indent: None, separators, ensure_ascii: false, sort_keys: false, max_bytes: usize::MAX }.text(value)
}

fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    if separators.iter().map(String::len).chain(indent).any(|length| length > MAX_SPACING) {
        return Err(invalid(format!("tojson takes an indent and separators of up to {MAX_SPACING} bytes")));
    }
    let text = Style { indent, separators, ensure_ascii, sort_keys, max_bytes: MAX_JSON_BYTES }.text(value)?;
    // The rate of minijinja's own filter.
    state.consume_fuel(text.len() as u64 / 4)?;
    Ok(text)
}

impl Style {
    fn text(&self, value: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.write(value, 0, &mut out)?;
        Ok(out)
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        if depth > MAX_DEPTH || out.len().saturating_add(value.as_str().map_or(0, str::len)) > self.max_bytes {
            return Err(invalid("a value is too large or too deep for JSON".into()));
        }
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => out.push_str(&number(value)),
            ValueKind::String => self.quote(value.as_str().unwrap_or_default(), out),
            ValueKind::Seq | ValueKind::Iterable => {
                self.members(['[', ']'], items(value).map(|item| (None, item)), depth, out)?;
            }
            ValueKind::Map => {
                let mut members: Vec<_> = entries(value).map(|(key, item)| (Some(key), item)).collect();
                if self.sort_keys {
                    members.sort_by_key(|(key, _)| key.clone());
                }
                self.members(['{', '}'], members.into_iter(), depth, out)?;
            }
            kind => return Err(invalid(format!("a value of the kind {kind} has no JSON"))),
        }
        Ok(())
    }

    fn members(
        &self,
        [open, close]: [char; 2],
        members: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
        out: &mut String,
    ) -> Result<(), Error> {
        out.push(open);
        let mut empty = true;
        for (key, item) in members {
            if !std::mem::take(&mut empty) {
                out.push_str(&self.separators[0]);
            }
            self.new_line(depth + 1, out);
            if let Some(key) = key {
                // A key that is no string is its JSON, in quotes.
                let key = if key.kind() == ValueKind::String { key } else { self.text_of_key(&key)? };
                self.write(&key, depth, out)?;
                out.push_str(&self.separators[1]);
            }
            self.write(&item, depth + 1, out)?;
        }
        if !empty {
            self.new_line(depth, out);
        }
        out.push(close);
        Ok(())
    }

    fn text_of_key(&self, key: &Value) -> Result<Value, Error> {
        if key.as_object().is_some() {
            return Err(invalid(format!("a {} cannot be a key in JSON", key.kind())));
        }
        self.text(key).map(Value::from)
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn quote(&self, text: &str, out: &mut String) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if !self.ensure_ascii || character <= '~' {
                out.push(character);
            } else {
                out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
    }
}

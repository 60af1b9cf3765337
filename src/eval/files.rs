//! Reading the files that are evaluated.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use burn_moe_checkpoint::{one_line, strip_bom};
use serde::Deserializer as _;
use serde::de::{SeqAccess, Visitor};
use serde_json::Value;

use super::Item;
use super::question::{Question, SHAPE};
use crate::{Error, Result, Tokenizer};

/// Reads a UTF-8 file, without any byte-order mark, blank lines at its start or white space at its end, and with
/// CRLF as LF. Other blank lines stay, since a model predicts them like any other text. No text is an error.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let text = read_whole(path.as_ref())?;
    let blank = &text[..text.len() - text.trim_start().len()];
    Ok(text[blank.rfind('\n').map_or(0, |at| at + 1)..].trim_end().replace("\r\n", "\n"))
}

/// The file's text, with every line in its place.
fn read_whole(path: &Path) -> Result<String> {
    let failed = |problem: String| Error::Input(format!("{}: {problem}", path.display()));
    let bytes = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        failed(format!("line {line} is not UTF-8"))
    })?;
    let text = strip_bom(text);
    if text.trim().is_empty() { Err(failed("the file is empty".into())) } else { Ok(text.to_owned()) }
}

/// Where an item is in its file.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    path: Arc<Path>,
    place: Place,
}

/// A line of JSON Lines or an element of an array, counting from 1.
#[derive(Clone, Copy, Debug)]
enum Place {
    Line(usize),
    Element(usize),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place {
            Place::Line(number) => write!(f, "{}, line {number}", self.path.display()),
            Place::Element(number) => write!(f, "{}, item {number}", self.path.display()),
        }
    }
}

/// Multiple-choice items, as JSON Lines or one JSON array. A byte-order mark, CRLF and blank lines are ignored.
///
/// An item is `{"context", "choices", "answer"}`, the arguments of [`Item::new`], or a row of HellaSwag, ARC or MMLU,
/// which gets lm-evaluation-harness's zero-shot prompt. Other keys are ignored.
#[derive(Clone, Debug)]
pub struct ItemFile {
    path: Arc<Path>,
    text: String,
    delimiter: Option<String>,
}

impl ItemFile {
    /// Reads the file at `path`. It is read only once, so it may be a pipe.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: Arc::from(path), text: read_whole(path)?, delimiter: None })
    }

    /// Puts exactly `delimiter` between each context and its choices, as [`Item::delimited`] does.
    #[must_use]
    pub fn with_delimiter(self, delimiter: impl Into<String>) -> Self {
        Self { delimiter: Some(delimiter.into()), ..self }
    }

    /// Parses and tokenises the file's items. An error names the item's line, or its place in the
    /// array, counting from 1.
    pub fn items(&self, tokenizer: &Tokenizer) -> Result<Vec<Item>> {
        if self.text.trim_start().starts_with('[') {
            return self.elements(tokenizer);
        }
        let lines = self.text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        lines.map(|(line, number)| self.item(parse_line(line), Place::Line(number), tokenizer)).collect()
    }

    fn elements(&self, tokenizer: &Tokenizer) -> Result<Vec<Item>> {
        let not_an_array = |error: serde_json::Error| {
            Error::Input(format!("{}: {}; expected an array of {SHAPE}", self.path.display(), one_line(&error)))
        };
        let mut parser = serde_json::Deserializer::from_str(&self.text);
        let items = parser.deserialize_seq(Elements { file: self, tokenizer }).map_err(not_an_array)?;
        parser.end().map_err(not_an_array)?;
        items
    }

    fn item(&self, question: Result<Question>, place: Place, tokenizer: &Tokenizer) -> Result<Item> {
        let origin = Origin { path: Arc::clone(&self.path), place };
        let item = question.and_then(|Question { context, delimiter, choices, answer }| {
            Item::build(tokenizer, &context, self.delimiter.as_deref().or(delimiter), &choices, answer)
        });
        let mut item = item.map_err(|error| Error::Input(format!("{origin}: {}", one_line(&error))))?;
        item.origin = Some(origin);
        Ok(item)
    }
}

fn parse_line(line: &str) -> Result<Question> {
    let row: Value = serde_json::from_str(line).map_err(|error| {
        // The parser sees one line at a time, so its own line number would mislead.
        let problem = error.to_string().replace(" at line 1 column ", " at column ");
        Error::Input(format!("{problem}; expected {SHAPE} on each line, or one array of them"))
    })?;
    Question::from_json(&row)
}

/// Tokenises an array's elements as they are parsed. Parsed whole, it would take many times the file's size.
struct Elements<'a> {
    file: &'a ItemFile,
    tokenizer: &'a Tokenizer,
}

impl<'de> Visitor<'de> for Elements<'_> {
    type Value = Result<Vec<Item>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of items")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> std::result::Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(row) = elements.next_element::<Value>()? {
            match self.file.item(Question::from_json(&row), Place::Element(items.len() + 1), self.tokenizer) {
                Ok(item) => items.push(item),
                Err(error) => {
                    // The parser would report an array that is left unread in place of this error.
                    while elements.next_element::<serde::de::IgnoredAny>()?.is_some() {}
                    return Ok(Err(error));
                }
            }
        }
        if items.is_empty() {
            return Err(serde::de::Error::invalid_length(0, &"at least one item"));
        }
        Ok(Ok(items))
    }
}

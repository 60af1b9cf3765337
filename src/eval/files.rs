use std::path::{Path, PathBuf};

use burn_moe_checkpoint::one_line;
use serde::Deserialize;
use serde_json::Value;

use super::Item;
use crate::{Error, Result, Tokenizer};

/// Reads a UTF-8 file, without any byte-order mark, blank lines at its start or white space at its end, and with
/// CRLF as LF. Other blank lines stay, since a model predicts them like any other text. No text is an error.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let text = read_whole(path.as_ref())?;
    let blank = &text[..text.len() - text.trim_start().len()];
    Ok(text[blank.rfind('\n').map_or(0, |at| at + 1)..].trim_end().to_owned())
}

/// With every line in its place.
fn read_whole(path: &Path) -> Result<String> {
    let failed = |problem: String| Error::Input(format!("{}: {problem}", path.display()));
    let bytes = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
    let text = std::str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        failed(format!("line {line} is not UTF-8"))
    })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if text.trim().is_empty() {
        return Err(failed("the file is empty".into()));
    }
    Ok(text.replace("\r\n", "\n"))
}

#[derive(Deserialize)]
#[serde(expecting = "an object with context, choices and answer")]
struct Line {
    context: String,
    choices: Vec<String>,
    answer: Value,
}

/// JSON Lines of `{"context", "choices", "answer"}`, the arguments of [`Item::new`]. A byte-order mark, CRLF, blank
/// lines and other keys are ignored.
#[derive(Clone, Debug)]
pub struct ItemFile {
    path: PathBuf,
    text: String,
}

impl ItemFile {
    /// Reads it once, so it may be a pipe.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { path: path.as_ref().to_owned(), text: read_whole(path.as_ref())? })
    }

    /// Its items, tokenised. An error names its line, counting from 1.
    pub fn items(&self, tokenizer: &Tokenizer) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for (index, line) in self.text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
            let origin = format!("{}, line {}", self.path.display(), index + 1);
            let item = parse(line, tokenizer).map_err(|error| Error::Input(format!("{origin}: {error}")))?;
            items.push(Item { origin: Some(origin), ..item });
        }
        Ok(items)
    }
}

fn parse(line: &str, tokenizer: &Tokenizer) -> Result<Item> {
    // The parser sees one line at a time, so its own line number would mislead.
    let Line { context, choices, answer } = serde_json::from_str(line)
        .map_err(|error| Error::Input(one_line(&error).replace(" at line 1 column ", " at column ")))?;
    let index = answer.as_u64().and_then(|index| usize::try_from(index).ok());
    let index = index.ok_or_else(|| Error::Input(format!("`answer` is {answer}, but must be an integer from 0")))?;
    Item::new(tokenizer, &context, &choices, index)
}

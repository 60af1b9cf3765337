use std::path::Path;

use burn_moe_checkpoint::one_line;
use serde::Deserialize;

use super::Item;
use crate::{Error, Result, Tokenizer};

/// Reads a UTF-8 file, without any byte-order mark and with CRLF as LF. Blank lines stay, since a model
/// predicts them like any other text, but a file with nothing else is an error.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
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
    answer: usize,
}

/// Reads JSON Lines of `{"context", "choices", "answer"}`, the arguments of [`Item::new`]. A byte-order mark,
/// CRLF, blank lines and other keys are ignored. An error names its line, counting from 1.
pub fn read_items(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Vec<Item>> {
    let (path, mut items) = (path.as_ref(), Vec::new());
    for (index, line) in read_text(path)?.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let origin = format!("{}, line {}", path.display(), index + 1);
        let item = parse(line, tokenizer).map_err(|error| Error::Input(format!("{origin}: {error}")))?;
        items.push(Item { origin: Some(origin), ..item });
    }
    Ok(items)
}

fn parse(line: &str, tokenizer: &Tokenizer) -> Result<Item> {
    // The parser sees one line at a time, so its own line number would mislead.
    let Line { context, choices, answer } = serde_json::from_str(line)
        .map_err(|error| Error::Input(one_line(&error).replace(" at line 1 column ", " at column ")))?;
    Item::new(tokenizer, &context, &choices, answer)
}

//! Text files, within limits that bound the time and memory of parsing them.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::files::map;
use crate::{Error, Result};

// Both are about twice the largest published tokenizer's.
const MAX_BYTES: usize = 64 << 20;
const MAX_ITEMS: usize = 1 << 22;

/// Reads a UTF-8 file of up to 64 MiB, without its byte-order mark if it has one.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    check_length(&bytes).map_err(|problem| Error::invalid(path, problem))?;
    let text = str::from_utf8(&bytes).map_err(|error| Error::invalid(path, format_args!("not UTF-8: {error}")))?;
    Ok(strip_bom(text).to_owned())
}

/// `text` without the byte-order mark that some editors put at the start of a UTF-8 file.
pub fn strip_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Reads a UTF-8 file of up to 64 MiB as JSON, of up to four million values.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    check_size(text.as_bytes()).map_err(|problem| Error::invalid(path, problem))?;
    serde_json::from_str(&text).map_err(|error| Error::invalid(path, format_args!("unreadable JSON: {error}")))
}

fn check_length(text: &[u8]) -> std::result::Result<(), String> {
    if text.len() > MAX_BYTES { Err(format!("its text is longer than {} MiB", MAX_BYTES >> 20)) } else { Ok(()) }
}

/// Counts what parsing would allocate, without parsing. An object takes the memory of several values.
pub(crate) fn check_size(json: &[u8]) -> std::result::Result<(), String> {
    check_length(json)?;
    let cost = |byte: &u8| match byte {
        b',' | b'[' => 1,
        b'{' => 6,
        _ => 0,
    };
    if json.iter().map(cost).sum::<usize>() > MAX_ITEMS {
        Err(format!("its JSON has more than {MAX_ITEMS} values"))
    } else {
        Ok(())
    }
}

//! Validates a GGUF header's lengths and type ids, before gguf-rs sees it. That crate allocates whatever a length asks
//! for, panics on a type that it does not know, and lets a repeated key replace the first.

use std::collections::BTreeSet;

use super::types::{FIRST_UNKNOWN, describe};

// All far above any published model.
const MAX_HEADER_BYTES: usize = 128 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_RANK: u64 = 8;
/// The most items in all of the metadata's arrays together.
const MAX_ITEMS: u64 = 3_000_000;

const STRING: u64 = 8;
const ARRAY: u64 = 9;

type Result<T> = std::result::Result<T, String>;

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(length).ok().and_then(|length| self.0.split_off(..length));
        taken.ok_or_else(|| format!("the header is cut short, or longer than {} MiB", MAX_HEADER_BYTES >> 20))
    }

    fn number(&mut self, bytes: u64) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = self.number(8)?;
        if count <= most { Ok(count) } else { Err(format!("the header counts {count} {what}, which is too many")) }
    }

    fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.number(8)?;
        self.take(length)
    }

    fn values(&mut self, kind: u64, count: u64) -> Result<()> {
        let size = match kind {
            STRING => return (0..count).try_for_each(|_| self.text().map(drop)),
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            ARRAY => return Err("the metadata has an array of arrays".into()),
            _ => return Err(format!("the metadata has a value of the unknown type {kind}")),
        };
        self.take(size * count).map(drop)
    }
}

/// Checks the header at the start of a file, or says what is wrong with it.
pub fn check(file: &[u8]) -> Result<()> {
    let header = file[..file.len().min(MAX_HEADER_BYTES)].strip_prefix(b"GGUF");
    let mut cursor = Cursor(header.ok_or("not a GGUF file (for safetensors, give the folder)")?);
    match cursor.number(4)? {
        2 | 3 => {}
        version => return Err(format!("GGUF version {version} is not supported; 2 and 3 are, in little-endian")),
    }
    let tensors = cursor.count("tensors", MAX_TENSORS)?;
    let keys = cursor.count("keys", MAX_KEYS)?;

    let mut seen = BTreeSet::new();
    let mut items = 0;
    for _ in 0..keys {
        let key = cursor.text()?;
        if !seen.insert(key) {
            return Err(format!("the key {:?} is repeated", String::from_utf8_lossy(key)));
        }
        let mut kind = cursor.number(4)?;
        let mut count = 1;
        if kind == ARRAY {
            (kind, count) = (cursor.number(4)?, cursor.count("items in an array", MAX_ITEMS - items)?);
            items += count;
        }
        cursor.values(kind, count)?;
    }
    for _ in 0..tensors {
        let name = cursor.text()?;
        let rank = cursor.number(4)?;
        if rank > MAX_RANK {
            return Err(format!("the tensor {:?} has {rank} dimensions", String::from_utf8_lossy(name)));
        }
        cursor.take(8 * rank)?;
        let id = cursor.number(4)? as u32;
        if id >= FIRST_UNKNOWN {
            return Err(format!(
                "the tensor {:?} is {}, which is not supported",
                String::from_utf8_lossy(name),
                describe(id).0
            ));
        }
        cursor.take(8)?;
    }
    Ok(())
}

//! Parses a GGUF header. Every length is checked against the file and a limit before anything is allocated for it.

use serde_json::{Map, Value};

// All far above any published model.
const MAX_HEADER_BYTES: usize = 128 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_RANK: u64 = 8;
/// The most items in all of the metadata's arrays together.
const MAX_ITEMS: u64 = 3_000_000;

/// The alignment of tensors in bytes, in a file with no `general.alignment`.
pub const DEFAULT_ALIGNMENT: u64 = 32;

/// GGUF's type ids for metadata values.
pub mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

type Result<T> = std::result::Result<T, String>;

pub struct Header {
    pub metadata: Value,
    pub tensors: Vec<TensorInfo>,
    pub alignment: u64,
    /// Where the tensors' data starts in the file.
    pub data_offset: u64,
}

pub struct TensorInfo {
    pub name: String,
    /// From the innermost out.
    pub dimensions: Vec<u64>,
    /// GGML's type id.
    pub kind: u32,
    /// From the start of the data.
    pub offset: u64,
}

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

    fn text(&mut self) -> Result<String> {
        let length = self.number(8)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            kind::U8 => self.number(1)?.into(),
            kind::I8 => (self.number(1)? as i8).into(),
            kind::U16 => self.number(2)?.into(),
            kind::I16 => (self.number(2)? as i16).into(),
            kind::U32 => self.number(4)?.into(),
            kind::I32 => (self.number(4)? as i32).into(),
            kind::U64 => self.number(8)?.into(),
            kind::I64 => (self.number(8)? as i64).into(),
            // By way of its shortest decimal, so that 1e-6 stays that in a `config.json`.
            kind::F32 => format!("{:e}", f32::from_bits(self.number(4)? as u32)).parse::<f64>().ok().into(),
            kind::F64 => f64::from_bits(self.number(8)?).into(),
            kind::BOOL => (self.number(1)? != 0).into(),
            kind::STRING => self.text()?.into(),
            kind::ARRAY => return Err("the metadata has an array of arrays".into()),
            _ => return Err(format!("the metadata has a value of the unknown type {kind}")),
        })
    }

    fn metadata(&mut self, keys: u64) -> Result<Value> {
        let mut metadata = Map::new();
        let mut items = 0;
        for _ in 0..keys {
            let key = self.text()?;
            if metadata.contains_key(&key) {
                return Err(format!("the key {key:?} is repeated"));
            }
            let kind = self.number(4)? as u32;
            let value = if kind == kind::ARRAY {
                let kind = self.number(4)? as u32;
                let count = self.count("items in an array", MAX_ITEMS - items)?;
                items += count;
                (0..count).map(|_| self.value(kind)).collect()
            } else {
                self.value(kind)
            };
            metadata.insert(key, value?);
        }
        Ok(Value::Object(metadata))
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let name = self.text()?;
        let rank = self.number(4)?;
        if rank > MAX_RANK {
            return Err(format!("the tensor {name:?} has {rank} dimensions"));
        }
        let dimensions = (0..rank).map(|_| self.number(8)).collect::<Result<_>>()?;
        Ok(TensorInfo { name, dimensions, kind: self.number(4)? as u32, offset: self.number(8)? })
    }
}

impl Header {
    /// The header at the start of a file, or what is wrong with it.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let start = &file[..file.len().min(MAX_HEADER_BYTES)];
        let mut cursor =
            Cursor(start.strip_prefix(b"GGUF").ok_or("not a GGUF file (for safetensors, give the folder)")?);
        match cursor.number(4)? {
            2 | 3 => {}
            version => return Err(format!("GGUF version {version} is not supported; 2 and 3 are, in little-endian")),
        }
        let tensors = cursor.count("tensors", MAX_TENSORS)?;
        let keys = cursor.count("keys", MAX_KEYS)?;
        let metadata = cursor.metadata(keys)?;
        let tensors = (0..tensors).map(|_| cursor.tensor()).collect::<Result<_>>()?;

        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let is_usable = |alignment: &u64| (8..=u32::MAX.into()).contains(alignment) && alignment.is_multiple_of(8);
        let alignment = alignment.filter(is_usable).ok_or("general.alignment is not a multiple of 8")?;
        let data_offset = ((start.len() - cursor.0.len()) as u64).next_multiple_of(alignment);
        Ok(Self { metadata, tensors, alignment, data_offset })
    }
}

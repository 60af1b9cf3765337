//! A GGUF header, in version 3. gguf-rs's writer is not used: it has the wrong sizes for BF16 and MXFP4, takes each
//! tensor whole, and first fills the file with zeros a byte at a time.

use std::io::Cursor;

use gguf_rs::{ByteOrder, GGUFContainer};

use super::{Entry, Layout, Setting};
use crate::gguf::header::DEFAULT_ALIGNMENT as ALIGNMENT;
use crate::gguf::header::kind::{ARRAY, BOOL, F32, I32, STRING, U32};
use crate::gguf::types::identify;

const VERSION: u32 = 3;
/// The first GGML type id that gguf-rs does not know, and panics on.
const FIRST_UNKNOWN: u32 = 40;

struct Header(Vec<u8>);

impl Header {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn word(&mut self, word: u32) -> &mut Self {
        self.bytes(&word.to_le_bytes())
    }

    fn count(&mut self, count: usize) -> &mut Self {
        self.bytes(&(count as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.count(text.len()).bytes(text.as_bytes())
    }

    fn array(&mut self, kind: u32, length: usize) -> &mut Self {
        self.word(ARRAY).word(kind).count(length)
    }

    fn setting(&mut self, setting: &Setting) -> &mut Self {
        match setting {
            Setting::Count(count) => self.word(U32).word(*count),
            Setting::Integer(integer) => self.word(I32).bytes(&integer.to_le_bytes()),
            Setting::Number(number) => self.word(F32).word(number.to_bits()),
            Setting::Flag(flag) => self.word(BOOL).bytes(&[u8::from(*flag)]),
            Setting::Text(text) => self.word(STRING).text(text),
            Setting::Integers(items) => self.array(I32, items.len()).bytes(bytemuck::cast_slice(items)),
            Setting::Flags(items) => self.array(BOOL, items.len()).bytes(bytemuck::cast_slice(items)),
            Setting::Texts(items) => items.iter().fold(self.array(STRING, items.len()), |out, item| out.text(item)),
        }
    }
}

pub(super) fn layout(metadata: &[(String, Setting)], entries: &[Entry]) -> Result<Layout, String> {
    let mut header = Header(b"GGUF".to_vec());
    header.word(VERSION).count(entries.len()).count(metadata.len());
    for (key, setting) in metadata {
        header.text(key).setting(setting);
    }

    let mut sizes = Vec::new();
    let mut offset = 0u64;
    for Entry { name, element, shape } in entries {
        let fits = |(_, [elements, _]): &(u32, [usize; 2])| shape.last().unwrap_or(&1).is_multiple_of(*elements);
        let Some((id, [elements, bytes])) = identify(element).filter(fits) else {
            return Err(format!("the tensor {name:?} is {element} of shape {shape:?}, which GGUF cannot hold"));
        };
        header.text(name).word(shape.len() as u32);
        // Files list dimensions from the innermost out.
        for &size in shape.iter().rev() {
            header.count(size);
        }
        header.word(id).bytes(&offset.to_le_bytes());
        let size = (shape.iter().product::<usize>() / elements * bytes) as u64;
        sizes.push(size);
        offset += size.next_multiple_of(ALIGNMENT);
    }
    let Header(mut header) = header;
    header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
    if entries.iter().all(|entry| identify(&entry.element).is_some_and(|(id, _)| id < FIRST_UNKNOWN)) {
        read_back(&header, metadata.len(), entries)?;
    }
    Ok(Layout { header, sizes, alignment: ALIGNMENT })
}

/// Has gguf-rs read the header, so that no file is written that only our own reader understands.
fn read_back(header: &[u8], keys: usize, entries: &[Entry]) -> Result<(), String> {
    // It starts after the magic number.
    let read = GGUFContainer::new(ByteOrder::LE, Box::new(Cursor::new(header[4..].to_vec())), 1).decode();
    let read = read.map_err(|error| format!("the header cannot be read back: {error}"))?;
    let has_tensors = read.tensors().iter().map(|tensor| &tensor.name).eq(entries.iter().map(|entry| &entry.name));
    if has_tensors && read.metadata().len() == keys && read.data_offset() == header.len() as u64 {
        return Ok(());
    }
    Err("the header reads back with other keys or tensors".into())
}

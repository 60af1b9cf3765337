//! A safetensors header. That crate's own writer wants each tensor whole, and cannot fail or stop between them.

use serde_json::json;

use super::{Entry, Layout};
use crate::Element;

pub(super) fn layout(entries: &[Entry]) -> Result<Layout, String> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut sizes = Vec::new();
    let mut offset = 0;
    for Entry { name, element, shape } in entries {
        let width: u64 = match element {
            Element::F32 | Element::I32 => 4,
            Element::F16 | Element::Bf16 => 2,
            Element::F8E4M3 | Element::U8 => 1,
            _ => return Err(format!("the tensor {name:?} is {element}, which safetensors cannot hold")),
        };
        let size = width * shape.iter().product::<usize>() as u64;
        header[name] = json!({ "dtype": element.to_string(), "shape": shape, "data_offsets": [offset, offset + size] });
        sizes.push(size);
        offset += size;
    }
    // Spaces after the text align the first tensor.
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok(Layout { header: [&(text.len() as u64).to_le_bytes()[..], &text[..]].concat(), sizes, alignment: 1 })
}

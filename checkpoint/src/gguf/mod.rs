//! GGUF files, whole or split.

pub mod header;
pub mod types;

use std::path::Path;

use bytes::Bytes;
use header::{Header, TensorInfo};
use serde_json::Value;

use crate::files::{Tensors, insert, split_name};
use crate::{Error, MappedFiles, Result, StoredTensor};

/// The metadata and tensors of the model that `path` is, or is any shard of.
pub fn read(path: &Path, mapped: &mut MappedFiles) -> Result<(Value, Tensors)> {
    let mut tensors = Tensors::new();
    let mut metadata = read_file(path, &mut tensors, mapped)?;
    if metadata["general.type"] == "adapter" {
        return Err(Error::invalid(path, "this is a LoRA adapter, not a whole model"));
    }
    let count = metadata["split.count"].as_u64().unwrap_or(1);
    if count <= 1 {
        return Ok((metadata, tensors));
    }

    let Some((stem, own, _)) = split_name(path).filter(|&(_, _, named)| named == count) else {
        return Err(Error::invalid(path, format_args!("one of {count} shards, but not named *-N-of-{count:05}.gguf")));
    };
    for number in (1..=count).filter(|&number| number != own) {
        let extension = path.extension().unwrap_or_default().display();
        let shard = path.with_file_name(format!("{stem}-{number:05}-of-{count:05}.{extension}"));
        let more = read_file(&shard, &mut tensors, mapped)?;
        if number == 1 {
            metadata = more;
        }
    }
    match metadata["split.tensors.count"].as_u64() {
        Some(stated) if stated != tensors.len() as u64 => {
            Err(Error::invalid(path, format_args!("the shards hold {} tensors, not {stated}", tensors.len())))
        }
        _ => Ok((metadata, tensors)),
    }
}

fn read_file(path: &Path, tensors: &mut Tensors, mapped: &mut MappedFiles) -> Result<Value> {
    let bytes = mapped.map(path)?;
    let header = Header::parse(&bytes).map_err(|problem| Error::invalid(path, problem))?;
    let Header { metadata, tensors: mut entries, alignment, data_offset } = header;
    let data = bytes.slice(data_offset.min(bytes.len() as u64) as usize..);
    let mut end = 0;
    entries.sort_by_key(|entry| entry.offset);
    for entry in entries {
        let tensor = if entry.offset < end || !entry.offset.is_multiple_of(alignment) {
            Err("is misaligned, or overlaps another".into())
        } else {
            locate(&entry, &data, path)
        };
        let tensor =
            tensor.map_err(|problem| Error::invalid(path, format_args!("the tensor {:?} {problem}", entry.name)))?;
        end = entry.offset + tensor.bytes.len() as u64;
        insert(tensors, entry.name, tensor)?;
    }
    Ok(metadata)
}

fn locate(entry: &TensorInfo, data: &Bytes, path: &Path) -> std::result::Result<StoredTensor, String> {
    // Files list dimensions from the innermost out.
    let shape: Vec<usize> = entry.dimensions.iter().rev().map(|&size| size as usize).collect();
    let (element, block) = types::describe(entry.kind);
    let mut bytes = Bytes::new();
    if let Some([elements, size]) = block {
        if !shape.last().unwrap_or(&1).is_multiple_of(elements) {
            return Err(format!("has shape {shape:?}, whose rows are not whole blocks of {element}"));
        }
        let count = entry.dimensions.iter().fold(1u64, |count, &size| count.saturating_mul(size));
        let end = (count / elements as u64).saturating_mul(size as u64).saturating_add(entry.offset);
        if end > data.len() as u64 {
            return Err("lies past the end of the file, which may be cut short".into());
        }
        bytes = data.slice(entry.offset as usize..end as usize);
    }
    Ok(StoredTensor { element, shape, bytes, file: path.to_owned() })
}

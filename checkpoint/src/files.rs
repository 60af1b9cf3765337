//! Finding and memory-mapping safetensors and GGUF files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use memmap2::Mmap;

use crate::{Error, Result, StoredTensor};

pub type Tensors = BTreeMap<String, StoredTensor>;

/// The most tensors in all shards together. Quantised models that store each expert apart reach about a tenth of it.
const MAX_TENSORS: usize = 1 << 20;

/// Maps a file that is read at once. Tensors outlive the call, so their files go through `MappedFiles`.
pub fn map(path: &Path) -> Result<Bytes> {
    map_open(&open(path)?, path).map(Bytes::from_owner)
}

pub fn open(path: &Path) -> Result<File> {
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::invalid(path, "not a regular file"));
    }
    File::open(path).map_err(Error::io(path))
}

/// Maps `file`, which was opened at `path`. Refuses a Git LFS pointer or an HTML page in place of the real file.
pub fn map_open(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: the map is read-only, and `Checkpoint::open` requires that nobody changes the file meanwhile. That
    // cannot be enforced, so `MappedFiles` tells when it happened.
    let bytes = unsafe { Mmap::map(file) }.map_err(Error::io(path))?;
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::invalid(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    } else if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") {
        return Err(Error::invalid(path, "this is an HTML page, not the file itself; download it again"));
    }
    Ok(bytes)
}

pub fn insert(tensors: &mut Tensors, name: String, tensor: StoredTensor) -> Result<()> {
    if let Some(first) = tensors.get(&name) {
        return Err(Error::invalid(
            &tensor.file,
            format_args!("the tensor {name:?} is also in {}", first.file.display()),
        ));
    }
    if tensors.len() >= MAX_TENSORS {
        return Err(Error::invalid(&tensor.file, format_args!("the checkpoint has more than {MAX_TENSORS} tensors")));
    }
    tensors.insert(name, tensor);
    Ok(())
}

/// Fails if `folder` holds an adapter's settings in place of a model's.
pub fn refuse_adapter(folder: &Path) -> Result<()> {
    if folder.join("adapter_config.json").exists() && !folder.join(crate::CONFIG_FILE).exists() {
        return Err(Error::invalid(
            folder,
            "this is a PEFT adapter, not a whole model; give it with --lora, beside its base model",
        ));
    }
    Ok(())
}

/// The stem, shard number and shard count in a name like `stem-00002-of-00003.gguf`.
pub fn split_name(path: &Path) -> Option<(&str, u64, u64)> {
    let (rest, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    Some((stem, number.parse().ok()?, count.parse().ok()?))
}

/// The GGUF file that `path` stands for, if any: itself unless it is a folder, or else the one model in a
/// folder that has no weights in safetensors.
pub fn gguf_file(path: &Path) -> Result<Option<PathBuf>> {
    if !path.metadata().map_err(Error::io(path))?.is_dir() {
        return Ok(Some(path.to_owned()));
    }
    let files: BTreeSet<_> = path.read_dir().map_err(Error::io(path))?.flatten().map(|entry| entry.path()).collect();
    let is = |file: &Path, kind| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(kind));
    if files.iter().any(|file| is(file, "safetensors")) {
        return Ok(None);
    }
    // A vision projector often lies beside its model.
    let is_projector = |file: &Path| file.file_name().is_some_and(|name| name.to_string_lossy().contains("mmproj"));
    let mut models: Vec<_> = files.iter().filter(|file| is(file, "gguf") && !is_projector(file)).collect();
    models.dedup_by(|a, b| split_name(a).zip(split_name(b)).is_some_and(|(a, b)| a.0 == b.0));
    match models[..] {
        [first, second, ..] => {
            let problem =
                format!("holds several models; name one, such as {} or {}", first.display(), second.display());
            Err(Error::invalid(path, problem))
        }
        _ => Ok(models.pop().cloned()),
    }
}

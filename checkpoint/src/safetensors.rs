use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::files::{Tensors, insert};
use crate::json::check_size;
use crate::{ADAPTER_CONFIG_FILE, ADAPTER_FILE, Element, Error, MappedFiles, Result, StoredTensor, read_json};

/// The file that holds a checkpoint's weights, unless they are sharded.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The file that lists a sharded checkpoint's shards.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The shards that an index names. Each is a plain file name, so it cannot leave the index's folder.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => {
            Err(Error::invalid(index, format_args!("the shard {name:?} is not a file in the model's folder")))
        }
        None => Ok(names),
    }
}

pub(crate) fn read_folder(folder: &Path, mapped: &mut MappedFiles) -> Result<Tensors> {
    // The single file comes first, as it does in transformers.
    let sharded = !folder.join(WEIGHTS_FILE).exists() && folder.join(INDEX_FILE).exists();
    let files = if sharded { shard_names(&folder.join(INDEX_FILE))? } else { [WEIGHTS_FILE.to_owned()].into() };
    let mut tensors = BTreeMap::new();
    for path in files.iter().map(|file| folder.join(file)) {
        for (name, tensor) in read_file(&path, mapped)? {
            insert(&mut tensors, name, tensor)?;
        }
    }
    Ok(tensors)
}

pub(crate) fn read_file(path: &Path, mapped: &mut MappedFiles) -> Result<Vec<(String, StoredTensor)>> {
    let bytes = mapped.map(path)?;
    let header =
        bytes.split_first_chunk().and_then(|(&length, rest)| rest.get(..u64::from_le_bytes(length).try_into().ok()?));
    check_size(header.unwrap_or_default()).map_err(|problem| Error::invalid(path, problem))?;
    let parsed = SafeTensors::deserialize(&bytes)
        .map_err(|error| Error::invalid(path, format_args!("not a whole safetensors file: {error}")))?;
    let stored = |view: TensorView| StoredTensor {
        element: match view.dtype() {
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::F8_E4M3 => Element::F8E4M3,
            Dtype::U8 => Element::U8,
            Dtype::I32 => Element::I32,
            other => Element::Other(other.to_string()),
        },
        shape: view.shape().to_vec(),
        bytes: bytes.slice_ref(view.data()),
        file: path.to_owned(),
    };
    Ok(parsed.iter().map(|(name, view)| (name.to_owned(), stored(view))).collect())
}

/// Writes a PEFT adapter's settings, and its F32 tensors by name and shape, in place of any that the folder has.
pub fn write_adapter(
    folder: &Path,
    config: &serde_json::Value,
    tensors: &[(String, Vec<usize>, Vec<f32>)],
) -> Result<()> {
    let (weights, settings) = (folder.join(ADAPTER_FILE), folder.join(ADAPTER_CONFIG_FILE));
    let views = tensors.iter().map(|(name, shape, values)| {
        TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).map(|view| (name, view))
    });
    let bytes = views.collect::<std::result::Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None));
    let bytes = bytes.map_err(|error| Error::invalid(&weights, error))?;
    std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
    // Neither file is replaced until both are whole.
    let staging = tempfile::tempdir_in(folder).map_err(Error::io(folder))?;
    let files = [(weights, bytes), (settings, format!("{config:#}\n").into_bytes())];
    let staged = |path: &Path| staging.path().join(path.file_name().unwrap_or_default());
    files.iter().try_for_each(|(path, bytes)| std::fs::write(staged(path), bytes).map_err(Error::io(path)))?;
    files.iter().try_for_each(|(path, _)| std::fs::rename(staged(path), path).map_err(Error::io(path)))
}

/// Writes a safetensors file that holds one F32 tensor.
pub fn write_f32(path: &Path, name: &str, shape: &[usize], values: &[f32]) -> Result<()> {
    let file = TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values))
        .and_then(|view| safetensors::serialize([(name, view)], None));
    std::fs::write(path, file.map_err(|error| Error::invalid(path, error))?).map_err(Error::io(path))
}

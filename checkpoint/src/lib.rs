//! Model checkpoints on disk: a folder in Hugging Face layout, with its weights in one safetensors
//! file or in shards, or a GGUF file.
//! Files are memory-mapped, so opening a checkpoint reads only its headers. A [`Destination`] writes one.
//!
//! This crate knows no model and no device.

#[cfg(target_endian = "big")]
compile_error!("tensors are used in place, and files hold them little-endian");

mod bus_error;
mod error;
mod files;
mod gguf;
mod inputs;
mod json;
mod mapping;
mod safetensors;
mod write;

use std::fmt;
use std::path::{Path, PathBuf};

pub use bus_error::catch_bus_errors;
use bytes::Bytes;
pub use error::{Error, Result, one_line};
pub use files::{gguf_file, refuse_adapter, split_name};
pub use inputs::is_same_file;
pub use json::{read_json, read_text, strip_bom};
pub use mapping::MappedFiles;
pub use safetensors::{INDEX_FILE, WEIGHTS_FILE, shard_names, write_adapter, write_f32};
pub use write::{Destination, Entry, Setting, TensorWriter};

const CONFIG_FILE: &str = "config.json";
const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
const ADAPTER_FILE: &str = "adapter_model.safetensors";
/// The folder of a model's named chat templates.
const TEMPLATES_FOLDER: &str = "additional_chat_templates";

/// The type of a stored tensor's elements.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16: the exponent of an F32, and seven bits of mantissa.
    Bf16,
    /// FP8 E4M3: four bits of exponent, three of mantissa, and no infinity.
    F8E4M3,
    /// A byte.
    U8,
    /// A 32-bit integer.
    I32,
    /// Quantised blocks of the GGML type of this name, such as `Q4_K`. The tensor's shape counts values, not blocks.
    Blocks(&'static str),
    /// An unsupported type, under the file's name for it. In a GGUF file, such a tensor has no bytes.
    Other(String),
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::F8E4M3 => "F8_E4M3",
            Self::U8 => "U8",
            Self::I32 => "I32",
            Self::Blocks(name) => name,
            Self::Other(name) => name,
        })
    }
}

/// A tensor in a file. Cloning it copies no data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredTensor {
    /// The tensor's dtype, or its GGML block type.
    pub element: Element,
    /// The tensor's shape, row-major.
    pub shape: Vec<usize>,
    /// The tensor's little-endian data, which keeps the file mapped. It need not be aligned.
    pub bytes: Bytes,
    /// The file that holds the tensor.
    pub file: PathBuf,
}

/// A model's configuration and tensors.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    is_gguf: bool,
    config_file: PathBuf,
    config: serde_json::Value,
    tensors: files::Tensors,
    files: MappedFiles,
}

impl Checkpoint {
    /// Opens a folder, a GGUF file, or any shard of a split one; [`gguf_file`] tells which `path` is.
    /// The files must not be changed while any of their tensors is alive; [`files`](Self::files) tells if one was.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let gguf = gguf_file(path.as_ref())?;
        let is_gguf = gguf.is_some();
        let path = gguf.unwrap_or_else(|| path.as_ref().to_owned());
        let mut files = MappedFiles::default();
        let read = Self::read(&path, is_gguf, &mut files);
        files.check()?;
        let (config, tensors) = read?;
        let config_file = if is_gguf { path.clone() } else { path.join(CONFIG_FILE) };
        Ok(Self { path, is_gguf, config_file, config, tensors, files })
    }

    /// Opens the settings and the tensors of a PEFT adapter's folder.
    pub fn open_adapter(folder: impl AsRef<Path>) -> Result<Self> {
        let (path, mut files) = (folder.as_ref().to_owned(), MappedFiles::default());
        let config_file = path.join(ADAPTER_CONFIG_FILE);
        let config = read_json(&config_file)?;
        let tensors = safetensors::read_file(&path.join(ADAPTER_FILE), &mut files)?.into_iter().collect();
        Ok(Self { path, is_gguf: false, config_file, config, tensors, files })
    }

    fn read(path: &Path, is_gguf: bool, mapped: &mut MappedFiles) -> Result<(serde_json::Value, files::Tensors)> {
        if is_gguf {
            return gguf::read(path, mapped);
        }
        refuse_adapter(path)?;
        Ok((read_json(&path.join(CONFIG_FILE))?, safetensors::read_folder(path, mapped)?))
    }

    /// The memory-mapped files that hold the checkpoint's tensors.
    pub fn files(&self) -> &MappedFiles {
        &self.files
    }

    /// The checkpoint's folder, or its GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the checkpoint is a GGUF file, and not a folder of safetensors.
    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    /// The file that holds the checkpoint's [`config`](Self::config): `config.json`, or the GGUF file.
    pub fn config_file(&self) -> PathBuf {
        self.config_file.clone()
    }

    /// The contents of `config.json`, or a GGUF file's metadata as one flat object.
    pub fn config(&self) -> &serde_json::Value {
        &self.config
    }

    /// The tensor called `name`, if the checkpoint has one.
    pub fn tensor(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(name)
    }

    /// The names of all tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names_with("")
    }

    /// The names of the tensors that start with `prefix`, sorted.
    pub fn names_with(&self, prefix: &str) -> impl Iterator<Item = &str> {
        let names = self.tensors.range(prefix.to_owned()..).map(|(name, _)| name.as_str());
        names.take_while(move |name| name.starts_with(prefix))
    }
}

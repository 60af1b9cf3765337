//! Writing a checkpoint: each file's header first, then its tensors' bytes as they are made.

mod destination;
#[cfg(feature = "gguf")]
mod gguf;
mod old_model;
mod safetensors;
mod setting;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

pub use destination::Destination;
pub use setting::Setting;

use crate::{Element, Error, Result};

/// A tensor that is to be written.
#[derive(Clone, Debug)]
pub struct Entry {
    name: String,
    element: Element,
    shape: Vec<usize>,
}

impl Entry {
    /// Describes a tensor for a file's header. `shape` is row-major, and counts values even if they are
    /// in quantised blocks.
    pub fn new(name: &str, element: Element, shape: &[usize]) -> Self {
        Self { name: name.to_owned(), element, shape: shape.to_vec() }
    }
}

/// A file's header, and the size of each tensor after it.
struct Layout {
    header: Vec<u8>,
    sizes: Vec<u64>,
    /// Each tensor is padded to a multiple of this.
    alignment: u64,
}

/// Takes the bytes of a file's tensors, in the order of their entries.
#[derive(Debug)]
pub struct TensorWriter {
    file: BufWriter<File>,
    /// The file's final name.
    path: PathBuf,
    /// The bytes that each tensor still lacks, and the padding after them.
    pending: VecDeque<[u64; 2]>,
}

impl TensorWriter {
    fn new(file: File, path: PathBuf, Layout { header, sizes, alignment }: Layout) -> Result<Self> {
        let mut file = BufWriter::new(file);
        file.write_all(&header).map_err(Error::io(&path))?;
        let sizes = sizes.into_iter().filter(|&size| size > 0);
        Ok(Self { file, path, pending: sizes.map(|size| [size, size.next_multiple_of(alignment) - size]).collect() })
    }

    /// The bytes of tensor data that are still to be written, without padding.
    pub fn remaining(&self) -> u64 {
        self.pending.iter().map(|[lacking, _]| lacking).sum()
    }

    /// Appends `bytes` to the current tensor. The next tensor starts when this one is complete.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u64;
        let Some([lacking, padding]) = self.pending.front_mut().filter(|tensor| tensor[0] >= length) else {
            return Err(Error::invalid(&self.path, "a tensor was given more bytes than its entry calls for"));
        };
        self.file.write_all(bytes).map_err(Error::io(&self.path))?;
        *lacking -= length;
        if *lacking == 0 {
            self.file.write_all(&vec![0; *padding as usize]).map_err(Error::io(&self.path))?;
            self.pending.pop_front();
        }
        Ok(())
    }

    /// Waits until the file is on the disk, since some file systems report a full one only then.
    pub fn finish(self) -> Result<()> {
        if !self.pending.is_empty() {
            return Err(Error::invalid(&self.path, format_args!("{} tensors were not written", self.pending.len())));
        }
        let file = self.file.into_inner().map_err(io::IntoInnerError::into_error);
        file.and_then(|file| file.sync_all()).map_err(Error::io(&self.path))
    }
}

//! The files that a checkpoint is read from, which no output may replace.

use std::path::{Path, PathBuf};

use crate::{CONFIG_FILE, Checkpoint, Destination, Error, INDEX_FILE, Result, TEMPLATES_FOLDER, WEIGHTS_FILE};

impl Checkpoint {
    /// Fails if writing a file at `path` would change this checkpoint, its tokenizer or its settings, or would destroy
    /// another model.
    pub fn check_output(&self, path: &Path) -> Result<()> {
        if self.reads(path) {
            return Err(Error::invalid(path, "belongs to the model that is being read, so it cannot be written to"));
        }
        if path.is_file() && belongs_to_a_model(path) {
            return Err(Error::invalid(path, "belongs to a model, so it cannot be written to"));
        }
        Ok(())
    }

    fn reads(&self, path: &Path) -> bool {
        self.inputs().iter().any(|input| is_same_file(input, path))
    }

    /// The files that are read with this checkpoint, or that would be if they existed.
    pub(crate) fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs: Vec<_> = self.files.paths().map(Path::to_path_buf).collect();
        if !self.is_gguf {
            let names = Destination::COMPANIONS.iter().copied().chain([CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE]);
            inputs.extend(names.map(|name| self.path.join(name)));
            let templates = self.path.join(TEMPLATES_FOLDER).read_dir();
            inputs.extend(templates.into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        inputs
    }
}

/// Whether `file` is a GGUF file, or is read with the checkpoint in its folder.
fn belongs_to_a_model(file: &Path) -> bool {
    let neighbour = || Checkpoint::open(std::path::absolute(file).ok()?.parent()?).ok();
    file.extension().is_some_and(|extension| extension == "gguf") || neighbour().is_some_and(|it| it.reads(file))
}

/// Whether two paths name one file, through any links. If neither exists, whether they would.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let folder = |path: &Path| identity(std::path::absolute(path).ok()?.parent()?);
    match (identity(a), identity(b)) {
        (None, None) => a.file_name() == b.file_name() && folder(a).is_some() && folder(a) == folder(b),
        (a, b) => a == b,
    }
}

/// A file's device and inode numbers, which all of its names share.
#[cfg(unix)]
fn identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok()
}

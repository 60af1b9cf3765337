//! Files are written in a temporary folder on the destination's own file system, and renamed once all are whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Entry, TensorWriter, old_model};
use crate::{CONFIG_FILE, Checkpoint, Error, Result, TEMPLATES_FOLDER, WEIGHTS_FILE, is_same_file};

/// The prefix and suffix of a temporary folder's name.
const TEMPORARY: [&str; 2] = ["burn-moe-", ".partial"];

/// Where a checkpoint is being written. Nothing has its final name until [`commit`](Self::commit), and dropping it
/// removes what was written.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    force: bool,
    /// The source checkpoint's files, which must never be replaced.
    protected: Vec<PathBuf>,
    /// The old model's files that were found at `path` when writing began, and are to be replaced.
    old: Vec<PathBuf>,
    temporary: TempDir,
}

impl Destination {
    /// The files of a model's folder besides its weights and `config.json`.
    pub const COMPANIONS: &[&str] = &[
        "added_tokens.json",
        "additional_chat_templates/tool_use.jinja",
        "chat_template.jinja",
        "generation_config.json",
        "merges.txt",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.json",
    ];

    /// Whether `path` is written as a GGUF file, and not as a folder.
    pub fn is_gguf(path: &Path) -> bool {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
    }

    /// Prepares to write a checkpoint at `path`, which must be absent or an empty folder, unless `force` is set. Even
    /// then only a model's own files are replaced, and never those of `source`.
    pub fn new(path: &Path, force: bool, source: &Checkpoint) -> Result<Self> {
        let path = final_name(path)?;
        let path = path.as_path();
        let protected = source.inputs();
        let old = replaced(path, force, &protected)?;

        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let within = if path.is_dir() { path } else { parent };
        within.metadata().map_err(Error::io(within))?;
        let temporary = tempfile::Builder::new().prefix(TEMPORARY[0]).suffix(TEMPORARY[1]).tempdir_in(within);
        let destination =
            Self { path: path.to_owned(), force, protected, old, temporary: temporary.map_err(Error::io(path))? };
        if !Self::is_gguf(path) {
            fs::create_dir(destination.staged()).map_err(Error::io(path))?;
        }
        Ok(destination)
    }

    /// The file or folder that takes the final name.
    fn staged(&self) -> PathBuf {
        self.temporary.path().join("model")
    }

    /// Writes a GGUF file's header, and returns the writer for its tensors.
    #[cfg(feature = "gguf")]
    pub fn gguf(&self, metadata: &[(String, super::Setting)], entries: &[Entry]) -> Result<TensorWriter> {
        let layout = super::gguf::layout(metadata, entries).map_err(|problem| Error::invalid(&self.path, problem))?;
        TensorWriter::new(File::create(self.staged()).map_err(Error::io(&self.path))?, self.path.clone(), layout)
    }

    /// Writes the header of a folder's `model.safetensors`, and returns the writer for its tensors. They are aligned if
    /// the widest elements come first.
    pub fn safetensors(&self, entries: &[Entry]) -> Result<TensorWriter> {
        let path = self.path.join(WEIGHTS_FILE);
        let layout = super::safetensors::layout(entries).map_err(|problem| Error::invalid(&path, problem))?;
        let file = File::create(self.staged().join(WEIGHTS_FILE)).map_err(Error::io(&path))?;
        TensorWriter::new(file, path, layout)
    }

    /// Writes a file other than the weights, such as `config.json`, into the output folder.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        // `commit` would refuse this too, but only after all the weights.
        check_free(&self.path.join(name), &self.old)?;
        let staged = self.staged().join(name);
        let file = create_parent(&staged).and_then(|()| File::create(&staged));
        let written = file.and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_all()));
        written.map_err(Error::io(&self.path.join(name)))
    }

    /// Gives what was written its final name.
    pub fn commit(self) -> Result<()> {
        // Something else may have taken the name meanwhile.
        let staged = self.staged();
        let mut old = replaced(&self.path, self.force, &self.protected)?;
        if !self.path.is_dir() {
            return fs::rename(staged, &self.path).map_err(Error::io(&self.path));
        }
        // `config.json` goes first and comes last, so that a folder with parts of two models never loads.
        old.sort_by_key(|file| !file.ends_with(CONFIG_FILE));
        let mut new = names_in(&staged)?;
        new.sort_by_key(|name| name.ends_with(CONFIG_FILE));
        for name in &new {
            check_free(&self.path.join(name), &old)?;
        }
        for file in &old {
            fs::remove_file(file).map_err(Error::io(file))?;
        }
        for name in new {
            let file = self.path.join(&name);
            create_parent(&file).and_then(|()| fs::rename(staged.join(&name), &file)).map_err(Error::io(&file))?;
        }
        Ok(())
    }
}

/// `path` without a last `/` or `/.`, which a rename would refuse, unless it is misleading.
fn final_name(path: &Path) -> Result<PathBuf> {
    let name = path.file_name().unwrap_or_default();
    if Destination::is_gguf(path) && !path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes()) {
        return Err(Error::invalid(path, "ends as a folder does, but its name calls for a GGUF file"));
    }
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) && !path.is_dir() {
        return Err(Error::invalid(path, "the output is a folder, with model.safetensors in it, so name a folder"));
    }
    Ok(path.components().collect())
}

fn create_parent(file: &Path) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The entries of a model's folder, with its named chat templates in place of the folder that holds them.
fn names_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = entries_of(folder)?;
    let templates = folder.join(TEMPLATES_FOLDER);
    if templates.is_dir() && !templates.is_symlink() {
        names.retain(|name| name != Path::new(TEMPLATES_FOLDER));
        names.extend(entries_of(&templates)?.iter().map(|name| Path::new(TEMPLATES_FOLDER).join(name)));
    }
    Ok(names)
}

fn entries_of(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(Error::io(folder))?;
    entries.map(|entry| entry.map(|entry| PathBuf::from(entry.file_name())).map_err(Error::io(folder))).collect()
}

fn is_temporary(name: &Path) -> bool {
    name.to_str().is_some_and(|name| name.starts_with(TEMPORARY[0]) && name.ends_with(TEMPORARY[1]))
}

/// Fails if `file` exists, unless it is one of the `old` model's.
fn check_free(file: &Path, old: &[PathBuf]) -> Result<()> {
    let is_free = file.symlink_metadata().is_err() || old.iter().any(|old| old == file);
    if is_free { Ok(()) } else { Err(old_model::in_the_way(file)) }
}

/// The files that writing to `path` replaces, if it may.
fn replaced(path: &Path, force: bool, protected: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if path.symlink_metadata().is_err() {
        return Ok(Vec::new());
    }
    let (taken, files) = match (Destination::is_gguf(path), path.is_dir()) {
        (true, true) => return Err(Error::invalid(path, "is a folder, but its name calls for a GGUF file")),
        (false, false) => return Err(Error::invalid(path, "is a file, but a name without .gguf calls for a folder")),
        (true, false) => (true, vec![path.to_owned()]),
        (false, true) => {
            let names = names_in(path)?;
            (!names.iter().all(|name| is_temporary(name)), old_model::files(path, &names)?)
        }
    };
    if files.iter().any(|file| protected.iter().any(|input| is_same_file(input, file))) {
        return Err(Error::invalid(path, "holds the model that is being read, so it cannot be written to"));
    }
    if taken && !force {
        return Err(Error::invalid(path, "already exists; use --force to replace it"));
    }
    Ok(files)
}

//! Models from the Hugging Face hub, kept in the cache that its other clients use.
//!
//! | Name | Model |
//! |---|---|
//! | `owner/model` | The repository's safetensors, or else its only GGUF model |
//! | `owner/model:Q4_K_M` | Its GGUF model of that type, in any letter case |
//! | `owner/model/path/file.gguf` | That GGUF file, with any other shards |
//!
//! Each may start with `hf.co/`, and end with `@REVISION`.
//!
//! `HF_HOME`, `XDG_CACHE_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_TOKEN_PATH` and `HF_HUB_OFFLINE` have
//! their usual meanings.

mod cache;
mod download;
mod environment;
mod gguf;
mod hash;
mod holding;
mod listing;
mod name;
mod remote;
mod retry;
mod safetensors;

use std::io;
use std::path::{Path, PathBuf};

use crate::{Error, LoadOptions, Model, Result, Tokenizer};
use cache::Cache;
use name::{Choice, Name};
use remote::{Lacks, Remote};

const CONFIG_FILE: &str = "config.json";
const TOKENIZER_FILE: &str = "tokenizer.json";
/// The files that change what a model does if it has them.
const OPTIONAL_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];

type Cause = Box<dyn std::error::Error + Send + Sync>;
type Fallible<T> = std::result::Result<T, Cause>;
type Report<'a> = &'a mut (dyn FnMut(Progress<'_>) + Send);

/// Which of a model's files to download.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// The configuration and the tokenizer.
    Tokenizer,
    /// The configuration, the tokenizer and the weights.
    All,
}

/// The progress of downloading or checking one file.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes downloaded or checked so far.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
    /// Whether the file is being read back to check its hash, and not downloaded.
    pub checking: bool,
}

/// Whether `name` has one of the [forms of a hub name](self).
pub fn is_model_name(name: &str) -> bool {
    Name::parse(name).is_some()
}

/// Whether `name` is safe as one component of a path or of a URL.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|next| next.is_ascii_alphanumeric() || "-_.".contains(next))
}

/// Downloads the model `name` unless it is cached, and loads it with its tokenizer. See [`fetch`].
///
/// ```no_run
/// use burn_moe::{DeviceChoice, LoadOptions, hub};
///
/// let options = LoadOptions::new(&DeviceChoice::Auto.open()?);
/// let (model, tokenizer) = hub::load("ibm-granite/granite-3.1-1b-a400m-instruct", &options)?;
/// # Ok::<(), burn_moe::Error>(())
/// ```
pub fn load(name: &str, options: &LoadOptions) -> Result<(Model, Tokenizer)> {
    let path = fetch(name, Files::All, |_| ())?;
    let tokenizer = Tokenizer::load(&path)?;
    Ok((Model::load(path, options)?, tokenizer))
}

/// The folder or GGUF file of the model `name`, downloading what the cache lacks. Every file is checked against the
/// hub's hash. A cached model needs no network, and an interrupted download goes on where it stopped. Failures that may
/// pass, such as a rate limit or a dropped connection, are tried again after a wait.
///
/// With [`Files::All`], a folder whose configuration is not supported is refused before its weights are downloaded.
/// A GGUF model always comes whole. Warnings are said through `tracing`.
pub fn fetch(name: &str, files: Files, mut progress: impl FnMut(Progress) + Send) -> Result<PathBuf> {
    on_own_thread(name, files, false, &mut progress)
}

/// [`fetch`]es the newest commit of the model's revision, even if another is cached. Files that have not changed are
/// not downloaded again, and the cached model stays in use until the new one is whole.
pub fn pull(name: &str, mut progress: impl FnMut(Progress) + Send) -> Result<PathBuf> {
    on_own_thread(name, Files::All, true, &mut progress)
}

/// A runtime cannot start inside a caller's.
fn on_own_thread(name: &str, files: Files, update: bool, progress: Report<'_>) -> Result<PathBuf> {
    let Some(parsed) = Name::parse(name) else {
        let forms = "owner/model, owner/model:TYPE or owner/model/FILE.gguf";
        return Err(Error::Hub(format!("{name:?} is not a model's name, which has the form {forms}")));
    };
    let run = || find_or_download(&parsed, files, update, progress);
    let result =
        std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    result.map_err(|error| Error::Hub(format!("cannot download {name}: {}", with_causes(&*error))))
}

fn find_or_download(name: &Name, files: Files, update: bool, progress: Report<'_>) -> Fallible<PathBuf> {
    let cache = Cache::new(environment::cache_folder()?, name);
    let listing = cache.current().and_then(|snapshot| snapshot.listing());
    if name.choice != Choice::Any || listing.is_some_and(|listing| listing.has_only_gguf()) {
        return gguf::find_or_download(name, &cache, update, progress);
    }
    let error = match safetensors::find_or_download(name, &cache, files, update, progress) {
        Err(error) if error.is::<Lacks>() => error,
        found => return found,
    };
    // The repository's other files may tell what it is instead.
    match tokio::runtime::Runtime::new()?.block_on(Remote::new(name)?.choose_listing(None)) {
        Ok(listing) if listing.has_only_gguf() => gguf::find_or_download(name, &cache, update, progress),
        Ok(listing) if listing.files.iter().any(|file| file.path == "adapter_config.json") => {
            Err("it is a PEFT adapter, not a whole model".into())
        }
        _ => Err(error),
    }
}

fn offline(cache: &Cache) -> Cause {
    format!("HF_HUB_OFFLINE is set, and {} lacks files", cache.root().display()).into()
}

/// Puts a file's name before the system's error.
fn at(path: &Path) -> impl FnOnce(io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}

/// An error and its sources, on one line.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

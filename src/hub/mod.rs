//! Models from the Hugging Face hub, kept in the cache that its other clients use.
//!
//! `HF_HOME`, `XDG_CACHE_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_TOKEN_PATH` and `HF_HUB_OFFLINE` have
//! their usual meanings.

mod cache;
mod download;
mod environment;
mod hash;
mod holding;
mod remote;
mod retry;

use std::io;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use burn_moe_checkpoint::{INDEX_FILE, WEIGHTS_FILE, shard_names};

use crate::{Error, LoadOptions, Model, Result};
use cache::{Cache, Snapshot};
use download::Download;
use holding::Holding;
use remote::Remote;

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

/// Whether `name` has the form `owner/model`.
pub fn is_model_name(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, model)| is_plain_name(owner) && is_plain_name(model))
}

/// Whether `name` is safe as one component of a path or of a URL.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|next| next.is_ascii_alphanumeric() || "-_.".contains(next))
}

/// The folder of the model `name`, downloading what the cache lacks. Every file is checked against the hub's hash.
/// A cached model needs no network, and an interrupted download goes on where it stopped. Failures that may pass,
/// such as a rate limit or a dropped connection, are tried again after a wait.
///
/// With [`Files::All`], a model whose configuration is not supported is refused before its weights are downloaded.
/// Warnings are said through `tracing`.
pub fn fetch(name: &str, files: Files, mut progress: impl FnMut(Progress) + Send) -> Result<PathBuf> {
    if !is_model_name(name) {
        return Err(Error::Hub(format!("{name:?} is not a model's name, which has the form owner/model")));
    }
    let run = || find_or_download(name, files, &mut progress);
    // On a thread of its own, since a runtime cannot start inside a caller's.
    let result =
        std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    result.map_err(|error| Error::Hub(format!("cannot download {name}: {}", with_causes(&*error))))
}

fn find_or_download(name: &str, files: Files, progress: Report<'_>) -> Fallible<PathBuf> {
    let cache = Cache::new(environment::cache_folder()?, name);
    let cached = cache.current();
    let holding = match &cached {
        Some(snapshot) => Holding::of(snapshot, files, progress)?,
        None => Holding::Incomplete,
    };
    if let Holding::Usable { folder, unasked } = &holding
        && unasked.is_empty()
    {
        return Ok(folder.clone());
    }
    if environment::is_offline() {
        return holding
            .without_hub(format!("HF_HUB_OFFLINE is set, and {} lacks files", cache.root().display()).into());
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut remote = Remote::new(name)?;
        let cached_commit = cached.as_ref().map(Snapshot::commit);
        match remote.choose_commit(cached_commit).await {
            // Files of two commits must not be mixed, and a model that loads is never exchanged for a newer one.
            Ok(commit) if matches!(holding, Holding::Usable { .. }) && cached_commit != Some(commit.as_str()) => {
                holding.without_hub("the hub no longer has the cached commit".into())
            }
            Ok(commit) => download_model(Download::new(remote, cache.snapshot(commit), progress), files).await,
            Err(cause) => holding.without_hub(cause),
        }
    })
}

async fn download_model(mut download: Download<'_>, files: Files) -> Fallible<PathBuf> {
    let config = download.required(CONFIG_FILE).await?;
    if files == Files::All {
        // This makes every check of the settings that loading makes, and allocates no weights.
        Model::empty(config, &LoadOptions::new(&Device::flex()))?;
    }
    for file in OPTIONAL_FILES {
        download.optional(file).await?;
    }
    download.required(TOKENIZER_FILE).await?;
    // The single file comes first, as it does in loading, unless the cache has begun on shards.
    if files == Files::All && (download.snapshot().is_sharded() || download.optional(WEIGHTS_FILE).await?.is_none()) {
        let index = download.optional(INDEX_FILE).await?.ok_or_else(|| remote::lacks(WEIGHTS_FILE))?;
        for shard in shard_names(&index)? {
            download.required(&shard).await?;
        }
    }
    download.finish()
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

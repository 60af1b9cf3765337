//! Fetching a model in Hugging Face layout: its settings, its tokenizer and its safetensors.

use std::path::PathBuf;

use burn::tensor::Device;
use burn_moe_checkpoint::{INDEX_FILE, WEIGHTS_FILE, shard_names};

use super::cache::{Cache, Snapshot};
use super::download::Download;
use super::holding::Holding;
use super::name::Name;
use super::remote::{Lacks, Remote};
use super::{CONFIG_FILE, Fallible, Files, OPTIONAL_FILES, Report, TOKENIZER_FILE, environment, offline};
use crate::{LoadOptions, Model};

/// The model's folder. Unless it is to `update`, the cached commit is kept while the hub has it.
pub fn find_or_download(
    name: &Name,
    cache: &Cache,
    files: Files,
    update: bool,
    progress: Report<'_>,
) -> Fallible<PathBuf> {
    let cached = cache.current().filter(|_| !update);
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
        return holding.without_hub(offline(cache));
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
        let index = download.optional(INDEX_FILE).await?.ok_or_else(|| Lacks(WEIGHTS_FILE.into()))?;
        for shard in shard_names(&index)? {
            download.required(&shard).await?;
        }
    }
    download.finish()
}

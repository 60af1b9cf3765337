//! Fetching one GGUF model, with all its shards and nothing else.

use std::path::PathBuf;

use super::cache::{Cache, Snapshot};
use super::download::Download;
use super::name::Name;
use super::remote::Remote;
use super::{Fallible, Report, environment, offline, with_causes};

/// The model's first shard. Unless it is to `update`, the cached commit is kept while the hub has it.
pub fn find_or_download(name: &Name, cache: &Cache, update: bool, progress: Report<'_>) -> Fallible<PathBuf> {
    let cached = cache.current().filter(|_| !update);
    if let Some(snapshot) = &cached
        && let Some(listing) = snapshot.listing()
        && let Ok(shards) = listing.choose(name.choice)
        && let Some(first) = intact(snapshot, &shards, progress)?
    {
        return Ok(first);
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let mut remote = Remote::new(name)?;
    let listed = match environment::is_offline() {
        true => Err(offline(cache)),
        false => runtime.block_on(remote.choose_listing(cached.as_ref().map(Snapshot::commit))),
    };
    let listing = match (listed, cached) {
        (Ok(listing), _) => listing,
        // Other clients keep no listing, so the files that they have cached must stand in for it.
        (Err(cause), Some(snapshot)) if snapshot.listing().is_none() => {
            let listing = snapshot.present();
            let Ok(shards) = listing.choose(name.choice) else { return Err(cause) };
            let Some(first) = intact(&snapshot, &shards, progress)? else { return Err(cause) };
            tracing::warn!("going on with the cached {}: {}", shards[0], with_causes(&*cause));
            return Ok(first);
        }
        (Err(cause), _) => return Err(cause),
    };
    let shards = listing.choose(name.choice)?;
    let snapshot = cache.snapshot(listing.commit.clone());
    snapshot.keep_listing(&listing);
    let mut download = Download::new(remote, snapshot, progress);
    for shard in &shards {
        runtime.block_on(download.required(shard))?;
    }
    Ok(download.finish()?.join(shards[0]))
}

/// The path of the first shard, if all are there with their hashes.
fn intact(snapshot: &Snapshot, shards: &[&str], progress: Report<'_>) -> Fallible<Option<PathBuf>> {
    for shard in shards {
        if !snapshot.is_intact(shard, progress)? {
            return Ok(None);
        }
    }
    Ok(Some(snapshot.folder().join(shards[0])))
}

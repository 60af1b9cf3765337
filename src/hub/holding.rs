//! Whether a model can be loaded from the cache as it is.

use std::path::PathBuf;

use burn_moe_checkpoint::{INDEX_FILE, WEIGHTS_FILE, shard_names};

use super::cache::Snapshot;
use super::{CONFIG_FILE, Cause, Fallible, Files, OPTIONAL_FILES, Report, TOKENIZER_FILE, with_causes};

/// How much of a model the cache holds.
pub(super) enum Holding {
    /// Enough to load the model. The `unasked` files are neither there nor known to be absent from the hub: other
    /// clients download only what they need.
    Usable { folder: PathBuf, unasked: Vec<&'static str> },
    /// A file that does not have the hub's hash.
    Damaged(PathBuf),
    /// Too little to load the model.
    Incomplete,
}

impl Holding {
    pub(super) fn of(snapshot: &Snapshot, files: Files, progress: Report<'_>) -> Fallible<Self> {
        let folder = snapshot.folder();
        let has = |file: &str| folder.join(file).exists();
        let mut needed = vec![CONFIG_FILE, TOKENIZER_FILE];
        needed.extend(OPTIONAL_FILES.into_iter().filter(|file| has(file)));
        let is_sharded = files == Files::All && snapshot.is_sharded();
        if files == Files::All {
            needed.push(if is_sharded { INDEX_FILE } else { WEIGHTS_FILE });
        }
        // An index that cannot be read is found to be missing or damaged below, or else fails to load.
        let shards = is_sharded.then(|| shard_names(&folder.join(INDEX_FILE)).ok()).flatten().unwrap_or_default();
        needed.extend(shards.iter().map(String::as_str));

        if !needed.iter().all(|file| has(file)) {
            return Ok(Self::Incomplete);
        }
        for file in needed {
            if !snapshot.is_intact(file, progress)? {
                return Ok(Self::Damaged(folder.join(file)));
            }
        }
        let unasked = OPTIONAL_FILES.into_iter().filter(|file| !has(file) && !snapshot.is_absent(file)).collect();
        Ok(Self::Usable { folder, unasked })
    }

    /// The model's folder, if it can be used although the hub cannot be asked, because of `cause`.
    pub(super) fn without_hub(self, cause: Cause) -> Fallible<PathBuf> {
        match self {
            Self::Usable { folder, unasked } => {
                let files = unasked.join(", ");
                tracing::warn!("going on without {files}, which the hub may have: {}", with_causes(&*cause));
                Ok(folder)
            }
            Self::Damaged(file) => {
                Err(format!("{} does not have the hub's hash: {}", file.display(), with_causes(&*cause)).into())
            }
            Self::Incomplete => Err(cause),
        }
    }
}

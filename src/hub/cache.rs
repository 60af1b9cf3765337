//! One model in the cache that Hugging Face clients share.
//!
//! | Path in `models--OWNER--MODEL` | Holds |
//! |---|---|
//! | `refs/REVISION` | The commit that was last downloaded for a branch or tag |
//! | `blobs/ETAG` | A file's contents |
//! | `snapshots/COMMIT/FILE` | A link to its blob |
//! | `.no_exist/COMMIT/FILE` | Nothing: the hub has no such file |
//! | `.verified/ETAG` | The blob's size and modification time when its hash was checked. Only burn-moe uses this. |
//! | `.listings/COMMIT` | The names and sizes of all files, if a GGUF model was chosen from them. Likewise. |
//!
//! Locks lie beside that folder, in `.locks/models--OWNER--MODEL/ETAG.lock`.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use burn_moe_checkpoint::{INDEX_FILE, WEIGHTS_FILE};
use hf_hub::{Repo, RepoType};

use super::listing::{self, Listing};
use super::name::Name;
use super::{Fallible, Report, at, hash, is_plain_name};

#[derive(Clone)]
pub struct Cache {
    root: PathBuf,
    repo: Repo,
}

impl Cache {
    /// The model `name` in the cache at `root`.
    pub fn new(root: PathBuf, name: &Name) -> Self {
        Self { root, repo: Repo::with_revision(name.repository.into(), RepoType::Model, name.revision.into()) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The snapshot that was last downloaded, by any client.
    pub fn current(&self) -> Option<Snapshot> {
        let revision = self.repo.revision();
        let is_commit = revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit());
        let commit =
            if is_commit { revision.to_owned() } else { fs::read_to_string(self.path("refs", revision)).ok()? };
        let commit = commit.trim().to_owned();
        is_plain_name(&commit).then(|| self.snapshot(commit))
    }

    pub fn snapshot(&self, commit: String) -> Snapshot {
        Snapshot { cache: self.clone(), commit }
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.path("blobs", etag)
    }

    fn path(&self, folder: &str, name: &str) -> PathBuf {
        self.root.join(self.repo.folder_name()).join(folder).join(name)
    }

    /// Takes the lock that the Python client holds while it downloads this blob, until the result is dropped.
    pub fn lock(&self, etag: &str, file: &str) -> Fallible<File> {
        let path = self.root.join(".locks").join(self.repo.folder_name()).join(format!("{etag}.lock"));
        create_parent(&path)?;
        let lock = File::options().create(true).append(true).open(&path).map_err(at(&path))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                tracing::warn!("waiting for another program that is downloading {file}");
                lock.lock().map_err(at(&path))?;
            }
            // Some clusters' file systems have no locks.
            Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
                return Err(at(&path)(error).into());
            }
            _ => (),
        }
        Ok(lock)
    }

    /// Whether the blob is there, with the hash that is its name. It is read only if it has changed since it was
    /// last checked.
    pub fn has_intact(&self, etag: &str, file: &str, progress: Report<'_>) -> Fallible<bool> {
        let blob = self.blob(etag);
        let Some(stamp) = stamp_of(&blob) else { return Ok(false) };
        if fs::read_to_string(self.path(".verified", etag)).is_ok_and(|verified| verified == stamp) {
            return Ok(true);
        }
        let intact = hash::agrees(&blob, etag, file, progress).map_err(at(&blob))?;
        if intact {
            remember(&self.path(".verified", etag), &stamp);
        }
        Ok(intact)
    }

    /// Makes `verified`, whose hash has been checked, the blob. One that is already there is damaged, or somebody
    /// edited it, so it is set aside and not deleted.
    pub fn insert(&self, verified: &Path, etag: &str, file: &str) -> Fallible<()> {
        let blob = self.blob(etag);
        if blob.exists() {
            let mut aside = blob.with_added_extension("mismatched");
            while aside.exists() {
                aside = aside.with_added_extension("again");
            }
            fs::rename(&blob, &aside).map_err(at(&blob))?;
            tracing::warn!("the cached {file} did not have the hub's hash, and was moved to {}", aside.display());
        }
        fs::rename(verified, &blob).map_err(at(&blob))?;
        remember(&self.path(".verified", etag), &stamp_of(&blob).unwrap_or_default());
        Ok(())
    }
}

/// The files of one commit.
pub struct Snapshot {
    cache: Cache,
    commit: String,
}

impl Snapshot {
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.path("snapshots", &self.commit)
    }

    /// Whether the snapshot's weights are read from shards.
    pub fn is_sharded(&self) -> bool {
        !self.folder().join(WEIGHTS_FILE).exists() && self.folder().join(INDEX_FILE).exists()
    }

    /// Whether `file` is there with the hash that its link names. A file that is no link to a blob has no known
    /// hash, and is taken as it is.
    pub fn is_intact(&self, file: &str, progress: Report<'_>) -> Fallible<bool> {
        let link = self.folder().join(file);
        let target = fs::read_link(&link).unwrap_or_default();
        match target.file_name().and_then(|name| name.to_str()).filter(|name| self.cache.blob(name).exists()) {
            Some(etag) => Ok(link.exists() && self.cache.has_intact(etag, file, progress)?),
            None => Ok(link.exists()),
        }
    }

    /// Whether the hub is known to have no such file in this commit.
    pub fn is_absent(&self, file: &str) -> bool {
        self.cache.path(".no_exist", &self.commit).join(file).exists()
    }

    /// Records that the hub has no such file in this commit, so that no client needs to ask again.
    pub fn mark_absent(&self, file: &str) {
        remember(&self.cache.path(".no_exist", &self.commit).join(file), "");
    }

    /// The commit's files on the hub, if they have been [kept](Self::keep_listing).
    pub fn listing(&self) -> Option<Listing> {
        serde_json::from_slice(&fs::read(self.cache.path(".listings", &self.commit)).ok()?).ok()
    }

    pub fn keep_listing(&self, listing: &Listing) {
        remember(&self.cache.path(".listings", &self.commit), &serde_json::to_string(listing).unwrap_or_default());
    }

    /// The files that are here, without their sizes.
    pub fn present(&self) -> Listing {
        let mut files = Vec::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for entry in self.folder().join(&folder).read_dir().into_iter().flatten().flatten() {
                let path = format!("{folder}{}", entry.file_name().display());
                match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    true => folders.push(path + "/"),
                    false => files.push(listing::File { path, size: 0 }),
                }
            }
        }
        Listing { commit: self.commit.clone(), files }
    }

    /// Gives a blob its name in this snapshot.
    pub fn link(&self, file: &str, etag: &str) -> Fallible<()> {
        let link = self.folder().join(file);
        create_parent(&link)?;
        Ok(link_to(&self.cache.blob(etag), &link, file, etag).map_err(at(&link))?)
    }

    /// Makes this the cache's [current](Cache::current) snapshot.
    pub fn make_current(&self) -> Fallible<()> {
        if self.cache.current().is_none_or(|current| current.commit != self.commit) {
            let cached = hf_hub::Cache::new(self.cache.root.clone()).repo(self.cache.repo.clone());
            cached.create_ref(&self.commit).map_err(at(&self.cache.path("refs", self.cache.repo.revision())))?;
        }
        Ok(())
    }
}

pub fn create_parent(path: &Path) -> Fallible<()> {
    let Some(folder) = path.parent() else { return Ok(()) };
    Ok(fs::create_dir_all(folder).map_err(at(folder))?)
}

/// Writes a file that only saves work later, so a read-only cache does without it.
fn remember(path: &Path, contents: &str) {
    if create_parent(path).is_ok() {
        fs::write(path, contents).ok();
    }
}

/// A file's size and modification time, if it exists.
fn stamp_of(path: &Path) -> Option<String> {
    let metadata = path.metadata().ok()?;
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    Some(format!("{} {}", metadata.len(), modified.as_nanos()))
}

/// Links a snapshot's file to its blob. The symbolic link is relative, so that the cache can be moved.
#[cfg(unix)]
fn link_to(_: &Path, link: &Path, file: &str, etag: &str) -> io::Result<()> {
    let up = "../".repeat(2 + file.matches('/').count());
    let target = PathBuf::from(format!("{up}blobs/{etag}"));
    if fs::read_link(link).is_ok_and(|old| old == target) {
        return Ok(());
    }
    // What is there can only be a link to a blob that is deleted or damaged.
    fs::remove_file(link).ok();
    std::os::unix::fs::symlink(target, link)
}

/// Moves the blob into the snapshot, since Windows gives symbolic links only to privileged users.
#[cfg(not(unix))]
fn link_to(blob: &Path, link: &Path, _: &str, _: &str) -> io::Result<()> {
    fs::rename(blob, link)
}

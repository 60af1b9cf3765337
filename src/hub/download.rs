//! Files from the hub into the cache. Each grows as a partial file, and enters the cache once it has the hub's hash.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use reqwest::StatusCode;

use super::cache::{Snapshot, create_parent};
use super::remote::{Lacks, Metadata, Remote};
use super::retry::{Backoff, Failure};
use super::{Fallible, Progress, Report, at, hash};

pub struct Download<'a> {
    remote: Remote,
    snapshot: Snapshot,
    progress: Report<'a>,
}

impl<'a> Download<'a> {
    /// Fills `snapshot`, which is of the commit that `remote` has chosen.
    pub fn new(remote: Remote, snapshot: Snapshot, progress: Report<'a>) -> Self {
        Self { remote, snapshot, progress }
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The file's path in the cache. It is an error if the hub has no such file.
    pub async fn required(&mut self, file: &str) -> Fallible<PathBuf> {
        Ok(self.optional(file).await?.ok_or_else(|| Lacks(file.into()))?)
    }

    /// The file's path in the cache, or `None` if the hub has no such file.
    pub async fn optional(&mut self, file: &str) -> Fallible<Option<PathBuf>> {
        let path = self.snapshot.folder().join(file);
        if self.snapshot.is_intact(file, self.progress)? {
            return Ok(Some(path));
        }
        let Some(metadata) = self.remote.metadata(file).await? else {
            self.snapshot.mark_absent(file);
            return Ok(None);
        };
        // Another program that wants the same file waits here, and then finds it whole.
        let _lock = self.snapshot.cache().lock(&metadata.etag, file)?;
        if !self.snapshot.cache().has_intact(&metadata.etag, file, self.progress)? {
            self.fetch(file, &metadata).await?;
        }
        self.snapshot.link(file, &metadata.etag)?;
        Ok(Some(path))
    }

    /// Makes these files the cache's current revision, and returns their folder.
    pub fn finish(self) -> Fallible<PathBuf> {
        self.snapshot.make_current()?;
        Ok(self.snapshot.folder())
    }

    /// Puts a file's contents into the cache, going on from what an earlier run left.
    async fn fetch(&mut self, file: &str, metadata: &Metadata) -> Fallible<()> {
        let etag = metadata.etag.as_str();
        let partial = self.snapshot.cache().blob(etag).with_added_extension("partial");
        create_parent(&partial)?;
        if !hash::is_hash(etag) {
            tracing::warn!("the hub gave no hash for {file}, so only its size is checked");
            // Nothing would tell whether what an earlier run left is right.
            File::create(&partial).map_err(at(&partial))?;
        }
        // The first try may have gone on from wrong bytes. The second starts from none.
        for is_first in [true, false] {
            self.complete(file, metadata.size, &partial).await?;
            if hash::agrees(&partial, etag, file, self.progress).map_err(at(&partial))? {
                return self.snapshot.cache().insert(&partial, etag, file);
            }
            fs::remove_file(&partial).map_err(at(&partial))?;
            if is_first {
                tracing::warn!("{file} does not have the hub's hash; downloading it again");
            }
        }
        Err(format!("{file} was downloaded twice, and does not have the hub's hash, {etag}").into())
    }

    /// Grows the partial file at `path` to `total` bytes. Only tries that get no further count against the retries.
    async fn complete(&mut self, file: &str, total: u64, path: &Path) -> Fallible<()> {
        let mut partial = File::options().create(true).append(true).open(path).map_err(at(path))?;
        let mut backoff = Backoff::default();
        let mut furthest = 0;
        while let Err(failure) = self.transfer(file, total, &mut partial, path).await {
            let length = partial.metadata().map_err(at(path))?.len();
            if length > furthest {
                furthest = length;
                backoff = Backoff::default();
            }
            backoff.wait(failure)?;
        }
        // A crash must not leave a blob that counts as checked, but never reached the disk.
        Ok(partial.sync_all().map_err(at(path))?)
    }

    /// One request for what `partial`, which is open for appending at `path`, still lacks.
    async fn transfer(&mut self, file: &str, total: u64, partial: &mut File, path: &Path) -> Result<(), Failure> {
        let empty = || File::create(path).map(drop).map_err(at(path));
        let wrong_size = |size: u64| {
            Failure::Transient(format!("the hub sent {size} bytes for {file}, which has {total}").into(), None)
        };
        let mut done = partial.metadata().map_err(at(path))?.len();
        if done == total {
            return Ok(());
        }
        let mut response = self.remote.get(file, if done < total { done } else { 0 }).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            // Proxies send error pages with the status 200.
            if let Some(size) = response.content_length().filter(|&size| size != total) {
                return Err(wrong_size(size));
            }
            done = 0;
            empty()?;
        }
        while done <= total
            && let Some(bytes) = response.chunk().await?
        {
            partial.write_all(&bytes).map_err(at(path))?;
            done += bytes.len() as u64;
            (self.progress)(Progress { file, done, total, checking: false });
        }
        if done != total {
            // An answer that ends in good order at the wrong length was not this file.
            empty()?;
            return Err(wrong_size(done));
        }
        Ok(())
    }
}

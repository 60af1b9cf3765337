//! Noticing that a mapped file was written to. Its map would show the new bytes, or fault where there are none.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::Mmap;

use crate::bus_error::Region;
use crate::files::{map_open, open};
use crate::{Error, Result};

/// The files that hold a checkpoint's tensors. This keeps none of them mapped.
///
/// A file counts as changed if its size or modification time changes while any of its tensors is alive. Deleting it,
/// or renaming another file over it, is no change, since the map keeps the old file.
#[derive(Clone, Debug, Default)]
pub struct MappedFiles(Vec<Arc<Watched>>);

impl MappedFiles {
    /// Maps a file, and watches it for as long as the bytes are alive.
    pub(crate) fn map(&mut self, path: &Path) -> Result<Bytes> {
        let file = open(path)?;
        let stamp = stamp_of(&file).map_err(Error::io(path))?;
        let map = Arc::new(map_open(&file, path)?);
        let changed = Arc::new(AtomicBool::new(false));
        let region = Region::new(&map, changed.clone());
        let file = Mutex::new(Some(file));
        let watched = Arc::new(Watched { path: path.to_owned(), stamp, file, changed, map: Arc::downgrade(&map) });
        self.0.push(watched.clone());
        Ok(Bytes::from_owner(Mapping { _region: region, map, watched }))
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|watched| watched.path.as_path())
    }

    /// Takes the pages that have been read out of the process's resident memory. One small tensor keeps a whole file
    /// mapped, with the pages of all those that were copied. What is used again comes back from the system's cache.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        for map in self.0.iter().filter_map(|watched| watched.map.upgrade()) {
            // SAFETY: the map is of a file and read-only, so its contents stay the same. A failure only keeps the pages.
            drop(unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) });
        }
    }

    /// Fails with the name of a file that has changed. It costs one system call for each file that is still mapped.
    pub fn check(&self) -> Result<()> {
        let Some(changed) = self.0.iter().find(|watched| watched.has_changed()) else { return Ok(()) };
        Err(Error::invalid(&changed.path, "the file changed while it was in use; load the model again"))
    }

    /// Runs `work`, which reads the files, between two [checks](Self::check). A change is reported in place of any
    /// error of `work`, which it may have caused.
    pub fn while_unchanged<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        self.check()?;
        let result = work();
        self.check()?;
        result
    }
}

/// A file's size and modification time. Its status-change time would not do, since a rename or `chmod` sets it too.
type Stamp = (u64, Option<SystemTime>);

fn stamp_of(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

#[derive(Debug)]
struct Watched {
    path: PathBuf,
    /// The file's size and modification time from before it was mapped.
    stamp: Stamp,
    /// The mapped file, whatever `path` names by now. `None` once it is unmapped.
    file: Mutex<Option<File>>,
    /// Whether the file has changed. It stays set, since copies and caches may have been made from the wrong bytes.
    changed: Arc<AtomicBool>,
    #[cfg_attr(not(unix), expect(dead_code, reason = "only Unix releases pages"))]
    map: Weak<Mmap>,
}

impl Watched {
    fn file(&self) -> MutexGuard<'_, Option<File>> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_changed(&self) -> bool {
        if self.file().as_ref().is_some_and(|file| stamp_of(file).ok() != Some(self.stamp)) {
            self.changed.store(true, Ordering::SeqCst);
        }
        self.changed.load(Ordering::SeqCst)
    }
}

/// The owner of a file's bytes.
struct Mapping {
    /// Declared before `map`, so that it is dropped before those addresses can be used for something else.
    _region: Region,
    map: Arc<Mmap>,
    watched: Arc<Watched>,
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

/// A change until now may be in what was copied from the map, so it is recorded. A later one does no harm.
impl Drop for Mapping {
    fn drop(&mut self) {
        self.watched.has_changed();
        *self.watched.file() = None;
    }
}

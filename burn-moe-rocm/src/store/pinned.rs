//! Host memory that a GPU's kernels can read by its address.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use burn::tensor::{AllocationProperty, Bytes};
use memmap2::MmapMut;
use rayon::prelude::*;

use crate::{Api, Error, Result};

/// Every pinned range, by its address on the host. A tensor knows only its bytes, so this is how it is recognised.
fn ranges() -> MutexGuard<'static, BTreeMap<usize, Weak<Pinned>>> {
    static ALL: Mutex<BTreeMap<usize, Weak<Pinned>>> = Mutex::new(BTreeMap::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Pages of their own, which the driver keeps in memory and maps for one GPU.
pub struct Pinned {
    /// `None` only while it is dropped.
    range: Option<Range>,
    pub gpu: (Api, usize),
    /// Where that GPU's kernels find the first byte.
    pub address: u64,
}

struct Range {
    pages: MmapMut,
    /// Waits for the kernels that may still read the pages.
    wait: Box<dyn Fn() + Send + Sync>,
}

struct Owner(Arc<Pinned>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        self.0.pages()
    }
}

impl Pinned {
    /// A pinned copy of `source`, as the bytes of a tensor.
    pub fn copy(source: &[u8], gpu: (Api, usize), wait: impl Fn() + Send + Sync + 'static) -> Result<Bytes> {
        const HUGE_PAGE: usize = 2 << 20;
        let mut pages = MmapMut::map_anon(source.len())
            .map_err(|error| Error::Unavailable(format!("cannot allocate {} bytes: {error}", source.len())))?;
        // Only advice. Huge pages are pinned sooner, and the GPU translates fewer addresses.
        #[cfg(target_os = "linux")]
        drop(pages.advise(memmap2::Advice::HugePage));
        pages
            .par_chunks_mut(HUGE_PAGE)
            .zip(source.par_chunks(HUGE_PAGE))
            .for_each(|(to, from)| to.copy_from_slice(from));
        // SAFETY: the pages are mapped until `drop` has unpinned them.
        let address = unsafe { gpu.0.driver()?.pin(gpu.1, &pages) }?;
        let pinned = Arc::new(Self { range: Some(Range { pages, wait: Box::new(wait) }), gpu, address });
        ranges().insert(pinned.pages().as_ptr().addr(), Arc::downgrade(&pinned));
        Ok(Bytes::from_shared(bytes::Bytes::from_owner(Owner(pinned)), AllocationProperty::Other))
    }

    fn pages(&self) -> &[u8] {
        self.range.as_ref().map_or(&[], |range| &range.pages)
    }

    /// The pinned range that is exactly `bytes`, if there is one.
    pub fn find(bytes: &[u8]) -> Option<Arc<Self>> {
        let found = ranges().get(&bytes.as_ptr().addr())?.clone();
        found.upgrade().filter(|pinned| pinned.pages().len() == bytes.len())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        ranges().remove(&self.pages().as_ptr().addr());
        let (Some(Range { pages, wait }), (api, index)) = (self.range.take(), self.gpu) else { return };
        let release = move || {
            wait();
            api.driver().iter().for_each(|driver| driver.unpin(index, &pages));
        };
        // An upload may hold the last reference, on one of CubeCL's device service threads. Those cannot wait for
        // themselves.
        if std::thread::current().name().is_some_and(|name| name.starts_with("DS")) {
            std::thread::spawn(release);
        } else {
            release();
        }
    }
}

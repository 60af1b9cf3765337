//! Surviving a read past the end of a mapped file that has shrunk, which raises SIGBUS.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The live memory maps by start address: each one's length, and the flag to set if reading it faults.
type Regions = BTreeMap<usize, (usize, Arc<AtomicBool>)>;

/// Locks the table of live maps. The signal handler takes this lock too. That cannot deadlock: the signal goes to the
/// thread that read a map, and no thread reads one while it holds the lock.
fn regions() -> MutexGuard<'static, Regions> {
    static REGIONS: Mutex<Regions> = Mutex::new(BTreeMap::new());
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The addresses of one map, which the signal handler knows until this is dropped.
pub(crate) struct Region {
    start: usize,
}

impl Region {
    pub(crate) fn new(map: &memmap2::Mmap, faulted: Arc<AtomicBool>) -> Self {
        let start = map.as_ptr().expose_provenance();
        regions().insert(start, (map.len(), faulted));
        Self { start }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        regions().remove(&self.start);
    }
}

/// Makes it an error, and not the end of the process, if a checkpoint's file shrinks in the middle of a read. The file
/// then reads as zeros, and [`MappedFiles::check`](crate::MappedFiles::check) fails.
///
/// This installs a SIGBUS handler for the whole process, so it is for a program to call, not a library. A fault
/// anywhere else goes to the handler that was there before. It does nothing on Windows, where a mapped file cannot
/// shrink.
pub fn catch_bus_errors() {
    #[cfg(unix)]
    handler::install();
}

#[cfg(unix)]
mod handler {
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering;
    use std::{mem, ptr};

    use libc::{c_int, c_void, siginfo_t};

    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    pub(super) fn install() {
        PREVIOUS.get_or_init(|| {
            // SAFETY: all zeros is a valid `sigaction`, and `handle` has the signature that SA_SIGINFO calls for.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                let mut previous: libc::sigaction = mem::zeroed();
                action.sa_sigaction = handle as *const () as libc::sighandler_t;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
                libc::sigaction(libc::SIGBUS, &action, &mut previous);
                previous
            }
        });
    }

    /// The SIGBUS handler. Returning from it runs the faulting instruction again: on zeros, or under
    /// the previous handler.
    extern "C" fn handle(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
        // SAFETY: with SA_SIGINFO, the system passes a valid `siginfo_t`.
        let address = unsafe { (*info).si_addr() }.addr();
        if !replace_with_zeros(address)
            && let Some(previous) = PREVIOUS.get()
        {
            // SAFETY: this is the action that the system returned.
            unsafe { libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()) };
        }
    }

    /// Replaces the whole map that `address` lies in, if it is a checkpoint's.
    fn replace_with_zeros(address: usize) -> bool {
        let regions = super::regions();
        let Some((&start, (length, faulted))) = regions.range(..=address).next_back() else { return false };
        if address - start >= *length {
            return false;
        }
        faulted.store(true, Ordering::SeqCst);
        let start: *mut c_void = ptr::with_exposed_provenance_mut(start);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
        // SAFETY: these pages are one read-only map of a file, which is not unmapped while its region is listed.
        let zeros = unsafe { libc::mmap(start, *length, libc::PROT_READ, flags, -1, 0) };
        zeros != libc::MAP_FAILED
    }
}

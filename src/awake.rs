//! Keeps rayon's threads from sleeping between short pieces of work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::Yield;

/// Far more than a GPU takes between two layers' experts. A thread may start to wait in the middle of a job that
/// the holder of the guard needs, so it must give up by itself too.
const PATIENCE: Duration = Duration::from_millis(3);

/// Until the guard is dropped, idle threads keep looking for jobs. Waking them one after another takes longer than
/// one token's experts do.
#[must_use]
pub fn keep_pool_awake() -> Arc<()> {
    let guard = Arc::new(());
    let held = Arc::downgrade(&guard);
    rayon::spawn_broadcast(move |_| {
        let mut idle_since = Instant::now();
        while held.strong_count() > 0 && idle_since.elapsed() < PATIENCE {
            if rayon::yield_now() == Some(Yield::Executed) {
                idle_since = Instant::now();
            } else {
                std::thread::yield_now();
            }
        }
    });
    guard
}

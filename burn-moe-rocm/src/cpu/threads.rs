//! Dealing short tasks out to rayon's threads. Waking a thread takes as long as one of a token's tasks does.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// About two such tasks.
const PATIENCE: Duration = Duration::from_micros(200);

/// The caller and its helpers each take the next task until none is left. In a parallel iterator's tree of joins,
/// they would fall asleep waiting for each other.
pub fn share<T: Send>(tasks: Vec<T>, work: impl Fn(T) + Sync) {
    let helpers = rayon::current_num_threads().min(tasks.len()).saturating_sub(1);
    let (tasks, busy) = (Mutex::new(tasks.into_iter()), AtomicUsize::new(helpers));
    let drain = || std::iter::from_fn(|| tasks.lock().ok()?.next()).for_each(&work);
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|_| {
                drain();
                busy.fetch_sub(1, Ordering::Relaxed);
            });
        }
        drain();
        // The scope would put a thread from outside the pool to sleep at once.
        let idle = Instant::now();
        while rayon::current_thread_index().is_none() && busy.load(Ordering::Relaxed) > 0 && idle.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    });
}

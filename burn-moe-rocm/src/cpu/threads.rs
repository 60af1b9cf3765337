//! Dealing short tasks out to rayon's threads. Waking a thread takes as long as one of a token's tasks does.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rayon::Yield;
use rayon::prelude::*;

/// How long a thread stays awake for more. A GPU takes less between two layers' experts.
const PATIENCE: Duration = Duration::from_micros(1500);
/// A thread may start to linger while another job of its own waits, so it must end even if calls go on.
const LONGEST_LINGER: Duration = Duration::from_millis(50);

/// Counts the calls from outside the pool, which lingering threads watch for.
static CALLS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LINGERING: Cell<bool> = const { Cell::new(false) };
}

/// A caller from outside the pool has other work between its calls, in which the pool would fall asleep. It and its
/// helpers each take the next task until none is left, and the helpers then [`linger`].
pub fn share<T: Send>(tasks: Vec<T>, work: impl Fn(T) + Sync) {
    if rayon::current_thread_index().is_some() {
        return tasks.into_par_iter().for_each(&work);
    }
    let helpers = rayon::current_num_threads().min(tasks.len()).saturating_sub(1);
    let (tasks, busy) = (Mutex::new(tasks.into_iter()), AtomicUsize::new(helpers));
    let drain = || std::iter::from_fn(|| tasks.lock().ok()?.next()).for_each(&work);
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|_| {
                drain();
                if !LINGERING.get() {
                    rayon::spawn(linger);
                }
                busy.fetch_sub(1, SeqCst);
            });
        }
        CALLS.fetch_add(1, SeqCst);
        drain();
        // The scope would put this thread to sleep at once.
        wait_until(|| busy.load(SeqCst) == 0);
    });
}

/// Keeps one of the pool's threads awake while calls follow each other closely.
fn linger() {
    if LINGERING.replace(true) {
        return;
    }
    let start = Instant::now();
    while start.elapsed() < LONGEST_LINGER {
        let seen = CALLS.load(SeqCst);
        while rayon::yield_now() == Some(Yield::Executed) {}
        if !wait_until(|| CALLS.load(SeqCst) != seen) {
            break;
        }
    }
    LINGERING.set(false);
}

/// Whether that came about in time. Other threads may have the core meanwhile.
fn wait_until(holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        (0..32).for_each(|_| std::hint::spin_loop());
        std::thread::yield_now();
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_from_inside_the_pool_or_outside() {
        let check = |count: usize| {
            let mut runs = vec![0; count];
            share(runs.iter_mut().collect(), |runs| *runs += 1);
            assert_eq!(runs, vec![1; count]);
        };
        for count in (0..300).map(|round| round % 40) {
            check(count);
            rayon::join(|| check(count), || check(count + 1));
        }
    }
}

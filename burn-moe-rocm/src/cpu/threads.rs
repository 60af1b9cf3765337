//! Dealing short tasks out to rayon's threads. Waking a thread takes as long as one of a token's tasks does.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rayon::Yield;

/// How long an idle thread spins for more work before it may sleep. A GPU takes less between two layers' experts.
const PATIENCE: Duration = Duration::from_micros(1500);
/// The limit on one [`linger`]. A thread may start to linger while another job of its own waits, so it must end even if
/// jobs go on.
const LONGEST_LINGER: Duration = Duration::from_millis(50);

thread_local! {
    static LINGERING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` on every task in parallel. The caller and its helpers each take the next task until none is left. The
/// caller has other work between its calls, in which the pool would fall asleep, so the helpers then [`linger`].
pub fn share<T: Send>(tasks: Vec<T>, work: impl Fn(T) + Sync) {
    let caller = rayon::current_thread_index();
    let helpers = rayon::current_num_threads().min(tasks.len()).saturating_sub(1);
    let tasks = Mutex::new(tasks.into_iter());
    let busy = AtomicUsize::new(helpers);
    let drain = || std::iter::from_fn(|| tasks.lock().ok()?.next()).for_each(&work);
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|_| {
                drain();
                if !LINGERING.get() && rayon::current_thread_index() != caller {
                    rayon::spawn(move || linger(caller));
                }
                busy.fetch_sub(1, SeqCst);
            });
        }
        drain();
        // The scope would put this thread to sleep. Inside the pool, it takes back the jobs that nobody has started.
        wait_until(|| {
            rayon::yield_local();
            busy.load(SeqCst) == 0
        });
    });
}

/// Keeps one of the pool's threads awake while jobs follow each other closely, unless they come from that thread.
fn linger(caller: Option<usize>) {
    if rayon::current_thread_index() == caller || LINGERING.replace(true) {
        return;
    }
    let start = Instant::now();
    while start.elapsed() < LONGEST_LINGER && wait_until(|| rayon::yield_now() == Some(Yield::Executed)) {}
    LINGERING.set(false);
}

/// Spins until `holds` is true or [`PATIENCE`] runs out, and says whether it held. It yields the core as it spins.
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

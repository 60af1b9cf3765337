//! A limit on the wait for work that cannot be stopped.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::contain::contain;

#[derive(Debug)]
pub struct Deadline {
    limit: Duration,
    /// Work that was given up on. No more starts until it has ended, so that such threads cannot pile up.
    overdue: Mutex<Vec<JoinHandle<()>>>,
}

impl Deadline {
    pub fn new(limit: Duration) -> Self {
        Self { limit, overdue: Mutex::default() }
    }

    /// The result of `work`, which runs on a thread of its own, or why there is none.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, String> {
        let overdue = || self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        overdue().retain(|thread| !thread.is_finished());
        if !overdue().is_empty() {
            return Err("an earlier run of it has not ended".into());
        }
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || drop(sender.send(contain(work))));
        let thread = thread.map_err(|error| format!("it got no thread: {error}"))?;
        receiver.recv_timeout(self.limit).map_err(|error| match error {
            RecvTimeoutError::Disconnected => "its thread ended".into(),
            RecvTimeoutError::Timeout => {
                overdue().push(thread);
                format!("it did not end within {:?}", self.limit)
            }
        })?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overdue_work_holds_back_more_until_it_ends() {
        let (mut deadline, (release, held)) = (Deadline::new(Duration::from_millis(1)), mpsc::channel::<()>());
        assert_eq!(deadline.run(move || held.recv()).unwrap_err(), "it did not end within 1ms");
        deadline.limit = Duration::from_secs(60);
        assert_eq!(deadline.run(|| 7).unwrap_err(), "an earlier run of it has not ended");
        drop(release);
        while !deadline.overdue.lock().unwrap()[0].is_finished() {
            thread::yield_now();
        }
        assert_eq!(deadline.run(|| 7), Ok(7));
    }

    #[test]
    fn a_panic_keeps_its_message() {
        assert_eq!(Deadline::new(Duration::from_secs(60)).run(|| panic!("no room")), Err::<(), _>("no room".into()));
    }
}

//! The memory that all open requests may hold together.
//!
//! A request is charged an estimate before it takes memory. It is admitted only if it leaves as much free as it holds,
//! so large requests are refused while small ones are still served.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use bytesize::ByteSize;

use super::error::{ApiError, Result};

/// What a byte of JSON can take once it is parsed and tokenised. A list of empty objects comes nearest.
pub const PARSED_BYTE: usize = 100;
/// What a list takes besides, however short its text.
const PARSED_LIST: usize = 300;

const TRIM_PERIOD: Duration = Duration::from_millis(250);
const WORTH_TRIMMING: usize = 64 << 20;

/// What some JSON can take once it is parsed and tokenised.
pub fn parsed_size(json: &[u8]) -> usize {
    PARSED_BYTE * json.len() + PARSED_LIST * json.iter().filter(|&&byte| byte == b'[').count()
}

pub struct Budget {
    limit: usize,
    used: Mutex<usize>,
    /// The most that has been used since the allocator last gave memory back.
    peak: AtomicUsize,
}

/// What one request holds.
#[derive(Clone)]
pub struct Account {
    budget: Arc<Budget>,
    held: Arc<Mutex<usize>>,
}

/// Bytes of an account, which are given back when this is dropped.
pub struct Charge {
    account: Account,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: Mutex::new(0), peak: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        *self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the allocator give back what large requests have freed, for as long as it is polled. glibc would keep that
    /// for the thread that freed it, while the next request takes as much again on another.
    pub async fn keep_trimming(&self) {
        loop {
            tokio::time::sleep(TRIM_PERIOD).await;
            if self.peak.load(Ordering::Relaxed) > self.used() + WORTH_TRIMMING {
                self.peak.store(0, Ordering::Relaxed);
                // SAFETY: it has no preconditions.
                #[cfg(all(target_os = "linux", target_env = "gnu"))]
                drop(tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await);
            }
        }
    }

    pub fn account(self: &Arc<Self>) -> Account {
        Account { budget: self.clone(), held: Arc::default() }
    }
}

impl Account {
    /// A charge of nothing yet.
    pub fn charge(&self) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds what a running request has produced. Its work would be lost, so it may take all but an eighth of the budget.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.change(self.bytes.saturating_add(bytes), self.account.budget.limit / 8)
    }

    /// Lowering it never fails.
    pub fn set(&mut self, bytes: usize) -> Result<()> {
        self.change(bytes, usize::MAX)
    }

    /// The account must leave as much free as it holds, or else `enough`.
    fn change(&mut self, bytes: usize, enough: usize) -> Result<()> {
        let Account { budget, held } = &self.account;
        let mut used = budget.used.lock().unwrap_or_else(PoisonError::into_inner);
        let mut held = held.lock().unwrap_or_else(PoisonError::into_inner);
        let own = (*held - self.bytes).saturating_add(bytes);
        let others = *used - *held;
        if bytes > self.bytes && own > budget.limit / 2 {
            let [own, most] = [own, budget.limit / 2].map(|bytes| ByteSize(bytes as u64));
            let message = format!(
                "the request needs about {own} of memory, and one may hold {most}; \
                 send fewer prompts at once, or ask for fewer tokens or log-probabilities"
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("request_too_large"));
        } else if bytes > self.bytes && others + own + own.min(enough) > budget.limit {
            let message = "other requests hold the memory that this one needs; try again later";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("memory_full"));
        }
        *held = own;
        *used = others + own;
        budget.peak.fetch_max(*used, Ordering::Relaxed);
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let _ = self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_requests_leave_room_for_small_ones_and_give_theirs_back() {
        let budget = Budget::new(1000);
        let charge = |account: &Account, bytes| {
            let mut charge = account.charge();
            charge.set(bytes).map(|()| charge)
        };
        let code = |bytes| charge(&budget.account(), bytes).err().map(|error| error.json()["error"]["code"].clone());
        assert_eq!(code(501).unwrap(), "request_too_large");
        let large: Vec<Charge> = (0..9).filter_map(|_| charge(&budget.account(), 200).ok()).collect();
        assert_eq!((large.len(), code(200).unwrap(), code(100)), (4, "memory_full".into(), None));
        drop(large);

        // The charges of one account count together.
        let account = budget.account();
        let mut running = charge(&account, 400).unwrap();
        assert!(charge(&account, 101).is_err() && budget.used() == 400);

        // A newcomer does not end a request that is running.
        let _newcomer = charge(&budget.account(), 300).unwrap();
        assert!(running.grow(100).is_ok() && running.grow(1).is_err());
    }
}

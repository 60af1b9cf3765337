//! The memory that all open requests may hold together.
//!
//! A request is charged an estimate before it takes memory. It may never hold more than it leaves free, so large
//! requests are refused while small ones are still served.

use std::sync::{Arc, Mutex, PoisonError};

use axum::http::StatusCode;
use bytesize::ByteSize;

use super::error::{ApiError, Result};

/// What a byte of JSON can take once it is parsed and tokenised. A list of empty objects comes nearest.
pub const PARSED_BYTE: usize = 100;

pub struct Budget {
    limit: usize,
    used: Mutex<usize>,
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
        Arc::new(Self { limit, used: Mutex::new(0) })
    }

    pub fn used(&self) -> usize {
        *self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn account(self: &Arc<Self>) -> Account {
        Account { budget: self.clone(), held: Arc::default() }
    }
}

impl Account {
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        let mut charge = Charge { account: self.clone(), bytes: 0 };
        charge.add(bytes).map(|()| charge)
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.set(self.bytes.saturating_add(bytes))
    }

    /// Lowering it never fails.
    pub fn set(&mut self, bytes: usize) -> Result<()> {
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
        } else if bytes > self.bytes && others + 2 * own > budget.limit {
            let message = "other requests hold the memory that this one needs; try again later";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("memory_full"));
        }
        *held = own;
        *used = others + own;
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
        let code = |bytes| budget.account().charge(bytes).err().map(|error| error.json()["error"]["code"].clone());
        assert_eq!(code(501).unwrap(), "request_too_large");
        let large: Vec<Charge> = (0..9).filter_map(|_| budget.account().charge(200).ok()).collect();
        assert_eq!((large.len(), code(200).unwrap(), code(100)), (4, "memory_full".into(), None));
        drop(large);

        // The charges of one account count together.
        let account = budget.account();
        let _first = account.charge(300).unwrap();
        assert!(account.charge(201).is_err() && budget.used() == 300);
    }
}

//! Dependencies that panic where they could have failed.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// The result of `work`, or the message of its panic. The caller must not trust what `work` was changing.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        burn_moe_checkpoint::one_line(message.unwrap_or("it panicked"))
    })
}

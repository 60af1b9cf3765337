//! The library turns some panics of its dependencies into errors. Those must not be printed twice.

use std::cell::RefCell;
use std::panic::{self, UnwindSafe};

use anyhow::{Result, anyhow};

thread_local! {
    static LAST: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `work` on the main thread, where a panic is shown only if nothing catches it, or under `RUST_BACKTRACE`.
pub fn as_errors(work: impl FnOnce() -> Result<()> + UnwindSafe) -> Result<()> {
    let usual = panic::take_hook();
    let main = std::thread::current().id();
    let shown = std::env::var_os("RUST_BACKTRACE").is_some_and(|level| level != "0");
    panic::set_hook(Box::new(move |info| {
        LAST.set(burn_moe_checkpoint::one_line(info));
        if shown || std::thread::current().id() != main {
            usual(info);
        }
    }));
    panic::catch_unwind(work).unwrap_or_else(|_| Err(anyhow!("this is a bug, please report it: {}", LAST.take())))
}

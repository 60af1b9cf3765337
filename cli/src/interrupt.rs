//! Ending between two writes when a signal comes, so that temporary files are removed.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

/// Set by a signal that asks the program to end.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Catches Ctrl-C, SIGTERM and SIGHUP. ctrlc's `termination` feature would also catch the last two in `chat`, where
/// the handler only ends a reply, and would undo `nohup`.
pub fn catch_signals() -> Result<()> {
    extern "C" fn interrupt(_: std::ffi::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }

    #[cfg(unix)]
    for signal in [libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            if libc::signal(signal, libc::SIG_IGN) != libc::SIG_IGN {
                libc::signal(signal, interrupt as *const () as libc::sighandler_t);
            }
        }
    }
    ctrlc::set_handler(|| interrupt(0)).context("cannot catch Ctrl-C")
}

/// Breaks once a signal has been caught.
pub fn go_on() -> ControlFlow<()> {
    if INTERRUPTED.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

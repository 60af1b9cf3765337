//! Threads take turns on a GPU.

use std::sync::{Mutex, PoisonError};

use burn::tensor::{Device, StreamId};

/// Runs `work` on `stream`, while no other thread uses a GPU through this crate. The CPU needs no turns.
///
/// During a capture, the driver fails an allocation or a wait from any thread of the process, and the capture
/// with it. Reading weights that another stream uploaded is such a wait, so a model's work all goes on its own.
pub fn in_turn<T>(devices: &[Device], stream: StreamId, work: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    if devices == [Device::flex()] {
        return work();
    }
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    stream.executes(|| {
        let result = work();
        // What is still queued would run in the next thread's turn. A failure shows at the next read.
        devices.iter().for_each(|device| drop(device.sync()));
        result
    })
}

//! Threads take turns on a GPU.

use std::sync::{Mutex, PoisonError, RwLock};

use burn::tensor::{Device, StreamId};
use burn_moe_rocm::DeviceInfo;

/// What a thread needs to itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// The GPUs that it names.
    Devices,
    /// Every GPU. While a graph is captured, the driver fails an allocation or a wait from any thread of the process,
    /// and the capture with it.
    Capture,
}

/// Runs `work` on `stream`, while no other thread uses `devices` through this crate. The CPU needs no turns.
///
/// Reading weights that another stream uploaded is a wait, which would fail a capture, so all of a model's work goes
/// on one stream.
pub fn in_turn<T>(turn: Turn, devices: &[Device], stream: StreamId, work: impl FnOnce() -> T) -> T {
    static CAPTURE: RwLock<()> = RwLock::new(());
    if devices.iter().all(|device| DeviceInfo::of(device).is_host) {
        return work();
    }
    // A thread that waits for its devices holds nothing that a capture on another device needs.
    let locks = locks_of(devices).into_iter();
    let _devices: Vec<_> = locks.map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner)).collect();
    let _alone = (turn == Turn::Capture).then(|| CAPTURE.write().unwrap_or_else(PoisonError::into_inner));
    let _beside = (turn == Turn::Devices).then(|| CAPTURE.read().unwrap_or_else(PoisonError::into_inner));
    stream.executes(|| {
        let result = work();
        // What is still queued would run in the next thread's turn. A failure shows at the next read.
        devices.iter().for_each(|device| drop(device.sync()));
        result
    })
}

/// Each device's lock, in an order that is the same for every thread.
fn locks_of(devices: &[Device]) -> Vec<&'static Mutex<()>> {
    static LOCKS: Mutex<Vec<(Device, &Mutex<()>)>> = Mutex::new(Vec::new());
    let mut locks = LOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    for device in devices {
        if locks.iter().all(|(known, _)| known != device) {
            locks.push((device.clone(), Box::leak(Box::default())));
        }
    }
    locks.iter().filter(|(device, _)| devices.contains(device)).map(|&(_, lock)| lock).collect()
}

//! Host memory that the program has registered, which kernels may read by an address that they are given as a number.

use std::{collections::BTreeMap, sync::RwLock};

use crate::settings::SETTINGS;

/// What is added to a host address to give a kernel's. No window of a buffer argument comes near it, so a kernel that
/// is given the host's own address faults.
const BASE: u64 = 0x7fff << 48;

/// Lengths by start address.
static RANGES: RwLock<BTreeMap<usize, usize>> = RwLock::new(BTreeMap::new());

pub enum Refusal {
    Overlap,
    OverLimit,
}

pub fn register(start: usize, bytes: usize) -> Result<(), Refusal> {
    let mut ranges = RANGES.write().unwrap();
    if ranges.range(..start + bytes).next_back().is_some_and(|(other, length)| other + length > start) {
        return Err(Refusal::Overlap);
    } else if ranges.values().sum::<usize>() + bytes > SETTINGS.pinnable {
        return Err(Refusal::OverLimit);
    }
    ranges.insert(start, bytes);
    Ok(())
}

/// Returns whether a range started at `start`.
pub fn unregister(start: usize) -> bool {
    RANGES.write().unwrap().remove(&start).is_some()
}

fn holds(start: usize, bytes: usize) -> bool {
    RANGES.read().unwrap().range(..=start).next_back().is_some_and(|(first, length)| start + bytes <= first + length)
}

/// The address at which kernels see a registered byte.
pub fn device_address(host: usize) -> Option<u64> {
    holds(host, 1).then_some(BASE + host as u64)
}

/// The host address of `bytes` bytes at a kernel's `address`, if all are in one registered range.
pub fn host_address(address: u64, bytes: usize) -> Option<usize> {
    address.checked_sub(BASE).map(|host| host as usize).filter(|&host| holds(host, bytes))
}

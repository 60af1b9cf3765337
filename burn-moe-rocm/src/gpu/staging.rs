//! Copying chunks to shared memory, for loops that work on one stage while the next is on its way.
//!
//! NVIDIA's asynchronous copies pass no register, so they overlap with the work. Without them there is one stage,
//! and other workgroups fill the wait.

use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;

use super::launch::{CHUNK, Chunk};

#[cube]
pub fn copy<F: Float>(
    source: &[Chunk<F>],
    from: usize,
    shared: &mut Shared<[Chunk<F>]>,
    to: usize,
    #[comptime] asynchronous: bool,
) {
    if asynchronous {
        copy_async(&source[from..from + 1], &mut shared[to..to + 1], comptime!(CHUNK as u32));
    } else {
        shared[to] = source[from];
    }
}

/// Makes one group of the copies that this thread has started.
#[cube]
pub fn commit() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until all but the last `pending` groups of every thread have landed, and all have finished with the
/// stage before.
#[cube]
pub fn wait(#[comptime] pending: usize) {
    gpu_asm!("cp.async.wait_group {pending};");
    sync_cube();
}

//! Copying chunks to shared memory, for loops that work on one stage while the next is on its way.
//!
//! NVIDIA's asynchronous copies pass no register, so they overlap with the work. Without them there is one stage,
//! and other workgroups fill the wait.

use cubecl::prelude::*;

#[cube]
pub fn copy<E: Float, N: Size>(
    source: &[Vector<E, N>],
    from: usize,
    shared: &mut Shared<[Vector<E, N>]>,
    to: usize,
    #[comptime] asynchronous: bool,
) {
    if asynchronous {
        copy_async::<E, N, E, N>(source, from, 0usize, shared, to);
    } else {
        shared[to] = source[from];
    }
}

/// Starts an asynchronous copy of 16 bytes, whatever types the two sides give them, from `source[from + further]`. Copies
/// that differ only in `further` share their address arithmetic.
#[cube]
pub fn copy_async<S: Float, M: Size, E: Float, N: Size>(
    source: &[Vector<S, M>],
    from: usize,
    #[comptime] further: usize,
    shared: &mut Shared<[Vector<E, N>]>,
    to: usize,
) {
    // Loops take a row 128 bytes at a time, and the memory is faster when it is asked for 256.
    let (target, first) = (address::<E, N>(&*shared, to), source[from..from + 1].as_ptr());
    let bytes = comptime!(16 * further);
    gpu_asm!("cp.async.cg.shared.global.L2::256B [{}], [{} + {bytes}], 16;", in(_) target, in(_) first);
}

/// An asynchronous [`copy`] that asks the memory for no more, where the neighbours would be evicted before their turn.
#[cube]
pub fn copy_alone<E: Float, N: Size>(
    source: &[Vector<E, N>],
    from: usize,
    shared: &mut Shared<[Vector<E, N>]>,
    to: usize,
) {
    let (target, first) = (address::<E, N>(&*shared, to), source[from..from + 1].as_ptr());
    gpu_asm!("cp.async.cg.shared.global [{}], [{}], 16;", in(_) target, in(_) first);
}

/// `cp.async.commit_group`: makes one group of the copies that this thread has started.
#[cube]
pub fn commit() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until all but this thread's last `pending` groups have landed. Other threads' copies need a barrier after it.
#[cube]
pub fn wait(#[comptime] pending: usize) {
    gpu_asm!("cp.async.wait_group {pending};");
}

/// The address of `shared[index]`, a vector of 16 bytes, within NVIDIA's shared memory.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn address<E: Float, N: Size>(shared: &Shared<[Vector<E, N>]>, index: usize) -> u32 {
    let generic = shared[0usize..1usize].as_ptr();
    let mut address = 0u64;
    gpu_asm!("cvta.to.shared.u64 {}, {};", out(_) address, in(_) generic, options(pure, nomem));
    // The sum is left outside the assembly, so that the compiler can fold its constant part into an instruction.
    address as u32 + 16 * index as u32
}

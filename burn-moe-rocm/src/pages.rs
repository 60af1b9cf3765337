//! Large buffers on the host.

use bytemuck::Zeroable;

/// Allocates `count` zeros, in huge pages where the system has them. Far fewer are then faulted in while the buffer is
/// written, which threads cannot do side by side, and looked up while it is read.
pub fn zeroed<T: Zeroable>(count: usize) -> Vec<T> {
    let values = bytemuck::zeroed_vec::<T>(count);
    #[cfg(target_os = "linux")]
    {
        const HUGE: usize = 2 << 20;
        let start = values.as_ptr().cast::<u8>();
        let length = size_of_val(values.as_slice());
        let skipped = start.align_offset(HUGE);
        if let whole @ 1.. = length.saturating_sub(skipped) / HUGE * HUGE {
            // SAFETY: the range is within the buffer, and this advice changes no contents. It may be ignored.
            unsafe { libc::madvise(start.add(skipped).cast_mut().cast(), whole, libc::MADV_HUGEPAGE) };
        }
    }
    values
}

/// Prefetches `count` values from `start` on, which may be past the end. It does nothing except on x86-64.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch<T>(values: &[T], start: usize, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..(count * size_of::<T>()).div_ceil(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_add(start).wrapping_byte_add(64 * line).cast()) };
    }
}

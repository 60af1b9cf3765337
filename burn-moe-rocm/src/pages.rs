//! Large buffers on the host.

use bytemuck::Zeroable;

/// Zeros, in huge pages where the system has them. Far fewer are then faulted in while the buffer is written, which
/// threads cannot do side by side, and looked up while it is read.
pub fn zeroed<T: Zeroable>(count: usize) -> Vec<T> {
    let values = bytemuck::zeroed_vec::<T>(count);
    #[cfg(target_os = "linux")]
    {
        const HUGE: usize = 2 << 20;
        let (start, length) = (values.as_ptr().cast::<u8>(), size_of_val(values.as_slice()));
        let skipped = start.align_offset(HUGE);
        if let whole @ 1.. = length.saturating_sub(skipped) / HUGE * HUGE {
            // SAFETY: the range is within the buffer, and this advice changes no contents. It may be ignored.
            unsafe { libc::madvise(start.add(skipped).cast_mut().cast(), whole, libc::MADV_HUGEPAGE) };
        }
    }
    values
}

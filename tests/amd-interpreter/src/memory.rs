//! Device and pinned host allocations. Both are host memory that starts as 0xFF bytes: a NaN in F32, F16 and BF16.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, FromRawFd},
    ptr,
    sync::{Arc, LazyLock, Mutex},
};

use crate::settings::{Device, SETTINGS};

/// Large enough that hundreds of gigabytes stay under Linux's default limit of 65,530 mappings.
const PATTERN_BYTES: usize = 16 << 20;

/// CubeCL's pool pages run to gigabytes, most of it never touched. Private mappings of this one file read as 0xFF and
/// cost nothing until they are written.
static PATTERN: LazyLock<File> = LazyLock::new(|| {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"amd-interpreter".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "memfd_create: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&vec![0xff; PATTERN_BYTES]).expect("the fill pattern fits in memory");
    file
});

/// By start address. A running launch or copy holds its own reference, so freeing cannot unmap memory under it.
static ALLOCATIONS: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

struct Allocation {
    start: usize,
    bytes: usize,
    /// `None` for pinned host memory.
    device: Option<i32>,
}

impl Allocation {
    fn map(bytes: usize, device: Option<i32>) -> Option<Self> {
        let private = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
        // SAFETY: this reserves new addresses and changes no existing mapping.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, private | libc::MAP_ANONYMOUS, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        let allocation = Self { start: start as usize, bytes, device };
        let (protection, file) = (libc::PROT_READ | libc::PROT_WRITE, PATTERN.as_raw_fd());
        for offset in (0..bytes).step_by(PATTERN_BYTES) {
            let (at, length) = (start.wrapping_byte_add(offset), PATTERN_BYTES.min(bytes - offset));
            // SAFETY: this replaces part of the range reserved above, which nothing uses yet.
            let mapped = unsafe { libc::mmap(at, length, protection, private | libc::MAP_FIXED, file, 0) };
            if mapped == libc::MAP_FAILED {
                return None;
            }
        }
        Some(allocation)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `map` mapped this range, and the last reference to it is gone.
        unsafe { libc::munmap(self.start as *mut libc::c_void, self.bytes) };
    }
}

/// Device memory from some address to the end of its allocation, which stays mapped while this lives.
#[derive(Clone)]
pub struct Span {
    start: usize,
    allocation: Arc<Allocation>,
}

impl Span {
    /// `None` unless `address` is in a live device allocation.
    pub fn at(address: usize) -> Option<Self> {
        let allocation = Arc::clone(ALLOCATIONS.lock().unwrap().range(..=address).next_back()?.1);
        let inside = allocation.device.is_some() && address - allocation.start < allocation.bytes;
        inside.then_some(Self { start: address, allocation })
    }

    pub fn start(&self) -> usize {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.allocation.bytes - (self.start - self.allocation.start)
    }
}

/// Allocates on a device, or on the host for `None`. Returns the address, or `None` when out of memory.
pub fn allocate(bytes: usize, device: Option<i32>) -> Option<usize> {
    let mut allocations = ALLOCATIONS.lock().unwrap();
    // An integrated GPU borrows the host's memory, past what it claims to have.
    let is_bounded = |&device: &i32| !SETTINGS.devices[device as usize].target.integrated;
    if device.filter(is_bounded).is_some_and(|device| bytes > unused(&allocations, device)) {
        return None;
    }
    let allocation = Allocation::map(bytes.max(1), device)?;
    let start = allocation.start;
    allocations.insert(start, Arc::new(allocation));
    Some(start)
}

/// Returns whether an allocation started at `address`.
pub fn free(address: usize) -> bool {
    ALLOCATIONS.lock().unwrap().remove(&address).is_some()
}

pub fn available(device: i32) -> usize {
    unused(&ALLOCATIONS.lock().unwrap(), device)
}

fn unused(allocations: &BTreeMap<usize, Arc<Allocation>>, device: i32) -> usize {
    let on_device = allocations.values().filter(|allocation| allocation.device == Some(device));
    let Device { memory, taken, .. } = SETTINGS.devices[device as usize];
    memory.saturating_sub(taken + on_device.map(|allocation| allocation.bytes).sum::<usize>())
}

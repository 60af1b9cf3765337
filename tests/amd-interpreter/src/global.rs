//! Global memory as a kernel sees it.
//!
//! A kernel is never given a real address. Each thing that it may touch gets a window of 2⁴⁸ addresses, so the top bits
//! of any address it computes say which argument that address came from. The check of an access is then one table
//! look-up, traffic is counted against the right argument even where several share one of CubeCL's pool pages, and an
//! index that strays cannot land in another allocation.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    },
};

use crate::{memory::Span, pinned};

// The windows. The image comes first, because RDNA4 code keeps only 48 bits of its program counter.
pub const IMAGE: usize = 0;
pub const ARGUMENTS: usize = 1;
pub const DISPATCH_PACKET: usize = 2;
pub const FIRST_BUFFER: usize = 3;

const WINDOW_BITS: u32 = 48;
/// Where in its window the memory starts, so that a negative offset stays in the window.
const ORIGIN: u64 = 1 << 46;

/// The address at which a kernel sees the start of a window's memory.
pub fn address(window: usize) -> u64 {
    ((window as u64) << WINDOW_BITS) + ORIGIN
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

impl fmt::Display for Access {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Atomic => "atomic update",
        })
    }
}

#[derive(Clone)]
pub enum Backing {
    Constant(Arc<[u8]>),
    /// `None` for an argument outside any allocation, which is harmless until it is used.
    Buffer(Option<Span>),
}

/// Bytes moved, summed over active lanes.
#[derive(Clone, Default)]
pub struct Traffic {
    /// By vector loads, indexed by the width of the load in bytes.
    pub loaded: [u64; 17],
    pub scalar_loaded: u64,
    /// By stores and atomics.
    pub stored: u64,
    /// One past the highest offset touched.
    pub extent: u64,
}

impl Traffic {
    pub fn merge(&mut self, other: &Self) {
        for (total, bytes) in self.loaded.iter_mut().zip(other.loaded) {
            *total += bytes;
        }
        self.scalar_loaded += other.scalar_loaded;
        self.stored += other.stored;
        self.extent = self.extent.max(other.extent);
    }
}

struct Window {
    /// The host address and size of the memory, which `backing` keeps alive.
    start: usize,
    bytes: u64,
    backing: Backing,
    traffic: Traffic,
}

/// Each thread has its own, so that counting needs no atomics.
///
/// Plain loads and stores are plain on the host too. Workgroups that race with each other on the device race here.
pub struct Global {
    windows: Vec<Window>,
    /// Reads of registered host memory, which belong to no argument.
    pinned: Traffic,
}

impl Global {
    pub fn new(backings: &[Backing]) -> Self {
        let window = |backing: &Backing| {
            let (start, bytes) = match backing {
                Backing::Constant(bytes) => (bytes.as_ptr() as usize, bytes.len()),
                Backing::Buffer(Some(span)) => (span.start(), span.bytes()),
                Backing::Buffer(None) => (0, 0),
            };
            Window { start, bytes: bytes as u64, backing: backing.clone(), traffic: Traffic::default() }
        };
        Self { windows: backings.iter().map(window).collect(), pinned: Traffic::default() }
    }

    /// For each buffer argument.
    pub fn into_traffic(self) -> Vec<Traffic> {
        self.windows.into_iter().skip(FIRST_BUFFER).map(|window| window.traffic).collect()
    }

    /// The host address of `bytes` bytes that are live and allow this access.
    #[inline(always)]
    fn locate(&mut self, address: u64, bytes: usize, access: Access) -> Result<(usize, &mut Traffic), String> {
        let index = (address >> WINDOW_BITS) as usize;
        let offset = address.wrapping_sub(self::address(index));
        let Some(window) = self.windows.get_mut(index) else {
            let host = pinned::host_address(address, bytes).filter(|_| access == Access::Read);
            return host.map(|host| (host, &mut self.pinned)).ok_or_else(|| stray(address, bytes, access));
        };
        let end = offset.saturating_add(bytes as u64);
        if end > window.bytes || (access != Access::Read && matches!(window.backing, Backing::Constant(_))) {
            return Err(match index.checked_sub(FIRST_BUFFER) {
                Some(buffer) => outside(buffer, window.bytes, offset, bytes, access),
                None => stray(address, bytes, access),
            });
        }
        window.traffic.extent = window.traffic.extent.max(end);
        Ok((window.start + offset as usize, &mut window.traffic))
    }

    #[inline(always)]
    pub fn load<const BYTES: usize>(&mut self, address: u64) -> Result<[u8; BYTES], String> {
        let (host, traffic) = self.locate(address, BYTES, Access::Read)?;
        traffic.loaded[BYTES] += BYTES as u64;
        // SAFETY: `locate` checked the range, and bytes need no alignment.
        Ok(unsafe { (host as *const [u8; BYTES]).read() })
    }

    #[inline(always)]
    pub fn store<const BYTES: usize>(&mut self, address: u64, data: [u8; BYTES]) -> Result<(), String> {
        let (host, traffic) = self.locate(address, BYTES, Access::Write)?;
        traffic.stored += BYTES as u64;
        // SAFETY: `locate` checked that the range is writable, and bytes need no alignment.
        unsafe { (host as *mut [u8; BYTES]).write(data) };
        Ok(())
    }

    pub fn scalar_load(&mut self, address: u64, data: &mut [u8]) -> Result<(), String> {
        let (host, traffic) = self.locate(address, data.len(), Access::Read)?;
        traffic.scalar_loaded += data.len() as u64;
        // SAFETY: `locate` checked the range, and `data` is the interpreter's own memory.
        unsafe { (host as *const u8).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    /// Atomically replaces a value of 4 or 8 bytes, and returns the old one.
    pub fn update(&mut self, address: u64, wide: bool, change: impl Fn(u64) -> u64) -> Result<u64, String> {
        let bytes = if wide { 8 } else { 4 };
        let (host, traffic) = self.locate(address, bytes, Access::Atomic)?;
        if !host.is_multiple_of(bytes) {
            return Err(format!("misaligned atomic update of {bytes} bytes"));
        }
        traffic.stored += bytes as u64;
        if wide {
            // SAFETY: the range is checked to be writable and aligned.
            let atomic = unsafe { AtomicU64::from_ptr(host as *mut u64) };
            return Ok(atomic.update(SeqCst, SeqCst, change));
        }
        // SAFETY: the range is checked to be writable and aligned.
        let atomic = unsafe { AtomicU32::from_ptr(host as *mut u32) };
        Ok(u64::from(atomic.update(SeqCst, SeqCst, |old| change(u64::from(old)) as u32)))
    }
}

#[cold]
fn outside(buffer: usize, available: u64, offset: u64, bytes: usize, access: Access) -> String {
    format!(
        "global {access} outside its allocation: {bytes} bytes at offset {} of buffer argument {buffer}, \
         whose allocation ends at offset {available}",
        offset as i64
    )
}

#[cold]
fn stray(address: u64, bytes: usize, access: Access) -> String {
    format!("global {access} outside any allocation: {bytes} bytes at {address:#x}, which is in no buffer argument")
}

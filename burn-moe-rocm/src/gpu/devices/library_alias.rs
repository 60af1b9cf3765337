//! Making a loaded shared library answer to another name.
//!
//! The dynamic loader satisfies `dlopen(name)` with any loaded object whose `SONAME` is `name`, and `dlsym` on that
//! object also searches the libraries that it needs. So an alias is an ELF object with no code and no symbols: only a
//! `SONAME` and one `NEEDED` entry. It lives in an anonymous file. A folder of links would do the same, but the loader
//! would have to be told of it through the environment, which a library cannot change safely once there are threads.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;

use libloading::Library;

/// From now on, `dlopen(name)` gives the symbols of `library`, which is a path or a name that the loader finds.
pub fn alias(name: &str, library: &OsStr) -> io::Result<()> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"library-alias".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&object(name.as_bytes(), library.as_bytes()))?;
    // A debugger opens the path too, and to it `self` would be another process.
    let path = std::fs::canonicalize("/proc/self")?.join("fd").join(descriptor.to_string());
    // SAFETY: the object has no code, and the caller has loaded the library that it needs.
    let loaded = unsafe { Library::new(path) }.map_err(io::Error::other)?;
    // The loader knows the object by its path, so the descriptor's number must never be used for another.
    std::mem::forget((file, loaded));
    Ok(())
}

/// A 64-bit little-endian shared object that is mapped whole, so that its addresses are its file offsets.
fn object(soname: &[u8], needed: &[u8]) -> Vec<u8> {
    const HEADER: u64 = 64;
    const SEGMENT: u64 = 56;
    const SYMBOL: u64 = 24;
    const DYNAMIC_AT: u64 = HEADER + 3 * SEGMENT;
    const DYNAMIC_BYTES: u64 = 8 * 16;
    const SYMBOLS_AT: u64 = DYNAMIC_AT + DYNAMIC_BYTES;
    const HASH_AT: u64 = SYMBOLS_AT + SYMBOL;
    const STRINGS_AT: u64 = HASH_AT + 16;

    let strings = [b"\0", soname, b"\0", needed, b"\0"].concat();
    let machine = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    bytes.extend([libc::ET_DYN, machine].map(u16::to_le_bytes).concat());
    bytes.extend(libc::EV_CURRENT.to_le_bytes());
    bytes.extend([0, HEADER, 0].map(u64::to_le_bytes).concat()); // The entry point, the segments, the sections.
    bytes.extend(0u32.to_le_bytes()); // Flags.
    bytes.extend([HEADER as u16, SEGMENT as u16, 3, 0, 0, 0].map(u16::to_le_bytes).concat());

    // Without the last segment, the loader would take the object to need an executable stack.
    let segments = [
        (libc::PT_LOAD, 0, STRINGS_AT + strings.len() as u64, 1 << 16),
        (libc::PT_DYNAMIC, DYNAMIC_AT, DYNAMIC_BYTES, 8),
        (libc::PT_GNU_STACK, 0, 0, 16),
    ];
    for (kind, start, size, alignment) in segments {
        bytes.extend([kind, libc::PF_R | libc::PF_W].map(u32::to_le_bytes).concat());
        bytes.extend([start, start, start, size, size, alignment].map(u64::to_le_bytes).concat());
    }

    let dynamic: [[u64; 2]; 8] = [
        [1, soname.len() as u64 + 2], // DT_NEEDED
        [14, 1],                      // DT_SONAME
        [4, HASH_AT],                 // DT_HASH
        [5, STRINGS_AT],              // DT_STRTAB
        [10, strings.len() as u64],   // DT_STRSZ
        [6, SYMBOLS_AT],              // DT_SYMTAB
        [11, SYMBOL],                 // DT_SYMENT
        [0, 0],                       // DT_NULL
    ];
    bytes.extend(dynamic.into_iter().flatten().flat_map(u64::to_le_bytes));
    bytes.extend([0; SYMBOL as usize]); // The null symbol.
    bytes.extend([1u32, 1, 0, 0].map(u32::to_le_bytes).concat()); // A hash table with one empty bucket.
    bytes.extend(strings);
    bytes
}

//! Who may use a worker.
//!
//! Any web page can open a WebSocket to a port on loopback. So a worker without a key makes one, in a file that only its
//! user can read, and that user's clients on the same machine present it.

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;

use etcetera::BaseStrategy;

use super::KEY_VARIABLE;

fn chosen() -> Option<String> {
    std::env::var(KEY_VARIABLE).ok().filter(|key| !key.is_empty())
}

fn file() -> Result<PathBuf, String> {
    let folders = etcetera::choose_base_strategy().map_err(|error| format!("{error}; set {KEY_VARIABLE}"))?;
    Ok(folders.cache_dir().join("burn-moe").join("worker-key"))
}

/// A digest of the key of a worker that listens on `address`.
pub fn of_worker(address: IpAddr) -> Result<blake3::Hash, String> {
    if let Some(key) = chosen() {
        return Ok(blake3::hash(key.as_bytes()));
    } else if !address.is_loopback() {
        return Err(format!("a worker on {address} needs a key; set {KEY_VARIABLE} here and for its clients"));
    }
    let path = file()?;
    let make = || -> std::io::Result<Vec<u8>> {
        let folder = path.parent().expect("it is in a folder");
        std::fs::create_dir_all(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        write!(new, "{:032x}", rand::random::<u128>())?;
        // Another worker's is as good.
        drop(new.persist_noclobber(&path));
        std::fs::read(&path)
    };
    match make() {
        Ok(key) if key.len() >= 32 => Ok(blake3::hash(&key)),
        Ok(_) => Err(format!("{} holds no key; delete it", path.display())),
        Err(error) => Err(format!("{}: {error}; set {KEY_VARIABLE} to need no such file", path.display())),
    }
}

/// What a client presents to a worker at `address`: a new number, and the key. Burn opens a new session only for a
/// credential that it has not seen.
pub fn credential(address: IpAddr) -> Result<Vec<u8>, String> {
    let local = || file().ok().filter(|_| address.is_loopback()).and_then(|path| std::fs::read_to_string(path).ok());
    let key = chosen().or_else(local).ok_or_else(|| format!("there is no key for it; set {KEY_VARIABLE}"))?;
    Ok([&rand::random::<u64>().to_le_bytes(), key.as_bytes()].concat())
}

/// The comparison takes the same time wherever they differ.
pub fn admits(key: &blake3::Hash, credential: &[u8]) -> bool {
    credential.get(size_of::<u64>()..).is_some_and(|given| blake3::hash(given) == *key)
}

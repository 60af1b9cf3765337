//! The hub's ETags, which are hashes of the files: SHA-256 for a large file, and Git's object id for a small one.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::{Progress, Report};

/// Whether `etag` is a hash. A mirror may make up ETags of its own.
pub fn is_hash(etag: &str) -> bool {
    matches!(etag.len(), 40 | 64) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the contents at `path` have the hash `etag`, if that is one. Progress is reported under the name `file`.
pub fn agrees(path: &Path, etag: &str, file: &str, progress: Report<'_>) -> io::Result<bool> {
    if !is_hash(etag) {
        return Ok(true);
    }
    let total = path.metadata()?.len();
    let mut has_hash = |algorithm: &'static Algorithm, prefix: &str| -> io::Result<bool> {
        let found = digest(path, algorithm, prefix, |done| progress(Progress { file, done, total, checking: true }))?;
        Ok(found.eq_ignore_ascii_case(etag))
    };
    // Git hashes this before the contents, with SHA-1 or, in newer repositories, SHA-256. A mirror may use plain SHA-1.
    let git_header = format!("blob {total}\0");
    if etag.len() == 40 {
        Ok(has_hash(&SHA1_FOR_LEGACY_USE_ONLY, &git_header)? || has_hash(&SHA1_FOR_LEGACY_USE_ONLY, "")?)
    } else {
        Ok(has_hash(&SHA256, "")? || has_hash(&SHA256, &git_header)?)
    }
}

/// The hash of `prefix` and then the file, in hexadecimal. `report` is told the bytes read so far.
fn digest(path: &Path, algorithm: &'static Algorithm, prefix: &str, mut report: impl FnMut(u64)) -> io::Result<String> {
    let mut context = Context::new(algorithm);
    context.update(prefix.as_bytes());
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut done = 0;
    loop {
        let bytes = reader.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        context.update(bytes);
        reader.consume(length);
        done += length as u64;
        report(done);
    }
}

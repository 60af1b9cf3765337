use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// The result of reading or writing a file.
pub type Result<T> = std::result::Result<T, Error>;

/// An error in reading or writing a checkpoint, with the file that it concerns.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened, read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The file's contents are not what they should be.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong with the file, on one line.
        problem: String,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn invalid(path: &Path, problem: impl Display) -> Self {
        Self::Invalid { path: path.to_owned(), problem: one_line(&problem) }
    }
}

/// A message that may quote a file or a driver, on one line, and without its middle if it is long. For burn-moe's own
/// crates.
#[doc(hidden)]
pub fn one_line(message: &(impl ToString + ?Sized)) -> String {
    const KEPT: usize = 500;
    let mut message = message.to_string();
    if message.len() > 3 * KEPT {
        let middle = message.floor_char_boundary(KEPT)..message.floor_char_boundary(message.len() - KEPT);
        message.replace_range(middle, " … ");
    }
    message.split(char::is_control).map(str::trim).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}

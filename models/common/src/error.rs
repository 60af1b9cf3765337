use std::path::{Path, PathBuf};

use burn_moe_checkpoint::one_line;

/// The result of loading or running a model.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model did not load or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read.
    #[error(transparent)]
    Checkpoint(#[from] burn_moe_checkpoint::Error),
    /// An op refused its arguments, or has no kernel that the policy allows.
    #[error(transparent)]
    Op(#[from] burn_moe_rocm::Error),
    /// A setting is missing, out of range or not supported.
    #[error("{0}")]
    Config(String),
    /// A tensor is missing, or is not what the configuration calls for.
    #[error("{}: the tensor {name} {problem}", path.display())]
    #[non_exhaustive]
    Tensor {
        /// The file that holds it, or the checkpoint that should.
        path: PathBuf,
        /// Its name.
        name: String,
        /// What was expected and what was found.
        problem: String,
    },
    /// The model does not fit its device, with the sizes and what to try.
    #[error("{0}")]
    Memory(String),
    /// The driver would not pin the experts for a cache. [`LoadOptions::without_cache`](crate::LoadOptions::without_cache)
    /// gives options that do not need it to.
    #[error("{0}")]
    Pinning(String),
    /// A device failed while it ran the model.
    #[error("{0}")]
    Device(String),
    /// The model cannot do what was asked.
    #[error("{0}")]
    Request(String),
}

impl Error {
    /// Names the file that the settings came from, if this is an error in them.
    #[must_use]
    pub fn in_file(self, path: &Path) -> Self {
        let Self::Config(problem) = self else { return self };
        Self::Config(format!("{}: {}", path.display(), one_line(&problem)))
    }
}

use burn::tensor::DType;

use crate::{Encoding, Op};

/// The result of an op.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an op did not run. Every check of arguments happens before anything is launched.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Native code was required, and there is none for this case.
    #[error(
        "no native kernel for {op} with {}{} activations on {device}: {reason}",
        encoding.as_ref().map(|encoding| format!("{encoding} weights and ")).unwrap_or_default(),
        dtype.name()
    )]
    #[non_exhaustive]
    MissingKernel {
        /// The op that did not run.
        op: Op,
        /// The encoding of the op's weight, if it has one.
        encoding: Option<Box<Encoding>>,
        /// The dtype of the op's activations.
        dtype: DType,
        /// The device, in words.
        device: String,
        /// What the kernels lack.
        reason: String,
    },
    /// The arguments do not fit together.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Argument {
        /// The op that did not run.
        op: Op,
        /// What was expected and what was found.
        problem: String,
    },
    /// A weight is stored in a form that this version cannot read.
    #[error("unsupported weight: {0}")]
    Weight(String),
    /// A GPU cannot be used, for the reason given.
    #[error("{0}")]
    Unavailable(String),
    /// A device failed, which shows when its results are read.
    #[error("{0}")]
    Device(String),
}

/// Returns [`Error::Argument`] with a formatted message unless the condition holds.
macro_rules! require {
    ($op:expr, $holds:expr, $($problem:tt)+) => {
        if !$holds {
            return Err($crate::Error::Argument { op: $op, problem: format!($($problem)+) });
        }
    };
}
pub(crate) use require;

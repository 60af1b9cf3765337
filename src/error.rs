/// The result of loading or running a model.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong. Its message is one line that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read.
    #[error(transparent)]
    File(#[from] burn_moe_checkpoint::Error),
    /// The model could not be built or run.
    #[error(transparent)]
    Model(#[from] burn_moe_common::Error),
    /// The tokenizer could not be built or run.
    #[error("{0}")]
    Tokenizer(String),
    /// The chat template is absent or broken, or refused the messages.
    #[error("{0}")]
    Template(String),
    /// The device is absent, or failed.
    #[error("{0}")]
    Device(String),
    /// A [worker](crate::remote) cannot be reached, has another model, or failed.
    #[error("{0}")]
    Worker(String),
    /// A download failed.
    #[error("{0}")]
    Hub(String),
    /// The tokens or the options do not suit the model.
    #[error("{0}")]
    Input(String),
    /// A prompt leaves no room in an [`Engine`](crate::engine::Engine)'s context.
    #[error("the prompt has {tokens} tokens, which leave no room in the context of {context}")]
    #[non_exhaustive]
    ContextFull {
        /// The length of the prompt.
        tokens: usize,
        /// The most tokens in a sequence.
        context: usize,
    },
    /// A format, a tool's schema or the choice of tool cannot be enforced.
    #[error("{0}")]
    Constraint(String),
    /// The model could not be converted.
    #[error("{0}")]
    Convert(String),
    /// The caller's progress callback asked to stop.
    #[error("cancelled")]
    Cancelled,
}

//! Running many requests together.
//!
//! An [`Engine`] is a handle that threads and async tasks share. It takes [`Request`]s, and gives each a [`Reply`]
//! that can be iterated or awaited.
//!
//! ```
//! use burn_moe::engine::{Engine, EngineOptions, Request};
//! use burn_moe::{DeviceChoice, LoadOptions, Model, Tokenizer};
//!
//! # let folder = "tests/fixtures/granite_moe";
//! let options = EngineOptions::default();
//! let model = Model::load(folder, &LoadOptions::new(&DeviceChoice::Cpu.open()?).with_pool(&options.pool))?;
//! let engine = Engine::new(model, Tokenizer::load(folder)?, &options)?;
//! for event in engine.submit(Request::text("The three primary colors").with_max_tokens(8))? {
//!     print!("{}", event?.text());
//! }
//! # Ok::<(), burn_moe::Error>(())
//! ```
//!
//! Beneath it, a [`Scheduler`] works on token ids and needs no thread. [`Model::generate`](crate::Model::generate) and
//! [`Chat`](crate::chat::Chat) drive one too.

mod batch;
mod drafting;
mod handle;
mod inline;
mod intake;
mod marks;
mod pool;
mod prefixes;
mod reader;
mod reply;
mod request;
mod round;
mod scheduler;
mod sequence;
mod worker;

use std::time::Duration;

use burn_moe_common::PoolOptions;
pub use handle::{Engine, Load};
pub(crate) use inline::Inline;
pub use reader::Event;
pub(crate) use reader::ReplyReader;
pub use reply::{Reply, ReplyStream};
pub use request::{Prompt, Request};
pub use scheduler::{Scheduler, SequenceId};
pub(crate) use sequence::Sequence;
pub use sequence::{Step, Usage};

use crate::session::STEP_TIME;

/// How an [`Engine`] or a [`Scheduler`] shares memory and time among its sequences.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The caches. Give them to [`LoadOptions::with_pool`](crate::LoadOptions::with_pool) too, so that the model is
    /// placed with room for them.
    pub pool: PoolOptions,
    /// How long a decoding sequence should wait for its next tokens; 40 ms by default. It sizes the pieces that prompts
    /// are read in, and the number of queued steps. On a slow device, a piece may take six decode steps' time instead.
    pub step_time: Duration,
    /// The most decode steps that are queued before the host waits for their tokens. `None` is 16 on a GPU, and 1 on
    /// the CPU.
    pub queued_steps: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { pool: PoolOptions::default(), step_time: STEP_TIME, queued_steps: None }
    }
}

impl EngineOptions {
    /// Sets the most [`sequences`](PoolOptions::sequences) that run at once.
    #[must_use]
    pub fn with_sequences(mut self, sequences: usize) -> Self {
        self.pool.sequences = sequences;
        self
    }

    /// Sets the most tokens in a sequence: its [`context`](PoolOptions::context).
    #[must_use]
    pub fn with_context(mut self, context: usize) -> Self {
        self.pool.context = Some(context);
        self
    }
}

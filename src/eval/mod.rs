//! Measuring a model: its [`perplexity()`] on a text, its [`kl`] divergence from another model, and its accuracy on
//! multiple-[`choice`] items. Each can also count how the experts were used, and [`rank_experts`] finds those to keep.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use burn_moe::eval::{self, EvalOptions};
//! use burn_moe::{DeviceChoice, LoadOptions, Model, Tokenizer};
//!
//! # let (folder, file) = ("tests/fixtures/granite_moe", "tests/fixtures/granite_moe/prompt.txt");
//! let model = Model::load(folder, &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
//! let ids = Tokenizer::load(folder)?.encode(&eval::read_text(file)?, true)?;
//!
//! let report = eval::perplexity(&model, &ids, &EvalOptions::default(), |_| ControlFlow::Continue(()))?;
//! println!("{:.2} over {} tokens", report.perplexity, report.windows.tokens);
//! # Ok::<(), burn_moe::Error>(())
//! ```
//!
//! Each calls `progress` as it goes, and ends with [`Error::Cancelled`] if that returns [`ControlFlow::Break`].
//! None holds more than 256 rows of logits. One that is NaN or infinite is an error.

mod accuracy;
mod divergence;
mod estimate;
mod experts;
mod files;
mod heat_map;
mod item;
mod perplexity;
mod question;
mod ranking;
mod reference;
mod row;
#[cfg(feature = "gguf")]
mod saving;
mod windows;

use std::ops::ControlFlow;

pub use accuracy::{Accuracy, choice};
pub use burn_moe_common::ExpertScores;
pub use divergence::{Divergence, encode_for_both, kl, kl_saved};
pub use estimate::Estimate;
pub use experts::{ExpertUse, LayerUse};
pub use files::{ItemFile, read_text};
pub use item::Item;
pub use perplexity::{Perplexity, perplexity};
pub use ranking::{RankBy, Ranking, rank_experts};
pub use reference::Reference;
#[cfg(feature = "gguf")]
pub use saving::{Saving, save_imatrix, save_reference};
pub use windows::Windows;

use crate::model::ModelRef;
use crate::{Error, Result};

/// How to run a measurement.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct EvalOptions {
    /// The tokens in each window of a text. `None` is [`DEFAULT_WINDOW`](Self::DEFAULT_WINDOW), or the context if
    /// that is shorter.
    pub window: Option<usize>,
    /// The tokens from the start of one window to the start of the next. `None` is half a window.
    pub stride: Option<usize>,
    /// The most multiple-choice items that share forward passes, from 1 to 256; 16 by default.
    pub sequences: usize,
    /// The most tokens in a window or an item. `None` is the model's own limit.
    pub context: Option<usize>,
    /// Whether to count the routers' choices.
    pub experts: bool,
}

impl Default for EvalOptions {
    fn default() -> Self {
        Self { window: None, stride: None, sequences: 16, context: None, experts: false }
    }
}

impl EvalOptions {
    /// The window when none is given.
    pub const DEFAULT_WINDOW: usize = 512;

    /// Sets [`window`](Self::window) and [`stride`](Self::stride).
    #[must_use]
    pub fn with_windows(self, window: usize, stride: usize) -> Self {
        Self { window: Some(window), stride: Some(stride), ..self }
    }

    /// Sets [`sequences`](Self::sequences).
    #[must_use]
    pub fn with_sequences(self, sequences: usize) -> Self {
        Self { sequences, ..self }
    }

    /// Turns on [`experts`](Self::experts).
    #[must_use]
    pub fn with_experts(self) -> Self {
        Self { experts: true, ..self }
    }

    /// The most tokens in a sequence that both these options and all of `models` allow.
    fn limit(&self, models: &[ModelRef]) -> usize {
        models.iter().map(|model| model.max_context()).fold(self.context.unwrap_or(usize::MAX), usize::min)
    }
}

/// How far a measurement has come, in scored tokens or in items.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The tokens or items scored so far.
    pub done: usize,
    /// The tokens or items that the whole measurement scores.
    pub total: usize,
}

impl Progress {
    fn report(self, to: &mut impl FnMut(Self) -> ControlFlow<()>) -> Result<()> {
        if to(self).is_break() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

//! How well a model predicts a text.

use std::ops::ControlFlow;

use super::estimate::Mean;
use super::row::Row;
use super::windows::{divide, slide};
use super::{Estimate, EvalOptions, ExpertUse, Progress, Windows};
use crate::architecture::Architecture;
use crate::{Model, Result};

/// What [`perplexity()`] measured.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// `e` to the mean negative log-likelihood of the scored tokens.
    pub perplexity: Estimate,
    /// How the text was divided into windows, and how many tokens were scored.
    pub windows: Windows,
    /// If asked for, the routers' choices at each position that predicts a scored token.
    pub experts: Option<ExpertUse>,
}

/// How well `model` predicts the tokens of a text, in [`Windows`]. Progress is in scored tokens.
pub fn perplexity<A: Architecture>(
    model: &Model<A>,
    ids: &[u32],
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Perplexity> {
    let models = [model.erased()];
    let windows = divide(ids.len(), options.limit(&models), options)?;
    let mut loss = Mean::default();
    let score = |rows: &[Row], _, id| Ok(-rows[0].log_probability(id));
    let experts = slide(&models, ids, windows, options, progress, score, |value| {
        loss.push(value);
        Ok(())
    })?;
    Ok(Perplexity { perplexity: loss.estimate().exp(), windows, experts })
}

//! Which experts matter most on a text.

use std::ops::ControlFlow;

use burn_moe_common::{Architecture, ExpertScores, ExpertSet};
use serde::{Deserialize, Serialize};

use super::windows::divide;
use super::{EvalOptions, Progress};
use crate::{Error, Model, Result, Session};

/// What each routed expert did on a text, from [`rank_experts`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ranking {
    /// The layers that have a router, in order.
    pub layers: Vec<ExpertScores>,
}

/// What makes one expert rank above another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RankBy {
    /// More tokens went to it.
    Use,
    /// Its output, times its route weight, had a larger mean norm over those tokens, as in REAP.
    #[default]
    Norm,
}

impl Ranking {
    /// The best `count` experts of each layer. Where a router has groups, each group gets an equal share.
    ///
    /// # Errors
    ///
    /// If a layer has fewer experts, or its groups cannot share them equally.
    pub fn top(&self, count: usize, by: RankBy) -> Result<ExpertSet> {
        let of_layer = |ExpertScores { layer, groups, counts, norms, .. }: &ExpertScores| {
            if !(1..=counts.len().min(norms.len())).contains(&count) || !count.is_multiple_of(*groups) {
                let grouped = if *groups > 1 { format!(" in {groups} equal groups") } else { String::new() };
                return Err(Error::Input(format!("cannot keep {count} of {} experts{grouped}", counts.len())));
            }
            let score = |&expert: &usize| match by {
                RankBy::Use => counts[expert] as f64,
                RankBy::Norm => norms[expert] / counts[expert].max(1) as f64,
            };
            let mut experts: Vec<usize> = (0..counts.len().min(norms.len())).collect();
            let mut kept = Vec::new();
            for group in experts.chunks_mut(counts.len() / groups) {
                group.sort_by(|a, b| score(b).total_cmp(&score(a)));
                kept.extend(group.iter().take(count / groups));
            }
            kept.sort_unstable();
            Ok((*layer, kept))
        };
        self.layers.iter().map(of_layer).collect::<Result<_>>().map(ExpertSet)
    }
}

/// Runs a text in windows that do not overlap, and notes each expert's use and the norms of its weighted outputs.
///
/// ```
/// use std::ops::ControlFlow;
///
/// use burn_moe::eval::{self, EvalOptions, RankBy};
/// # use burn_moe::{DeviceChoice, LoadOptions, Model};
///
/// # let model = Model::load("tests/fixtures/granite_moe", &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
/// # let ids = [17, 4, 9, 31, 2];
/// let ranking = eval::rank_experts(&model, &ids, &EvalOptions::default(), |_| ControlFlow::Continue(()))?;
/// let smaller = model.pruned(&ranking.top(3, RankBy::Norm)?)?;
/// # Ok::<(), burn_moe::Error>(())
/// ```
///
/// # Errors
///
/// Those of [`perplexity`](super::perplexity()), and if the model has no experts.
pub fn rank_experts<A: Architecture>(
    model: &Model<A>,
    ids: &[u32],
    options: &EvalOptions,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Ranking> {
    let window = divide(ids.len(), options.limit(&[model.erased()]), options)?.window.min(ids.len());
    let (mut session, mut layers) = (Session::new(model, 1, window)?, Vec::new());
    for (nth, part) in ids.chunks(window).enumerate() {
        session.reset(0)?;
        layers = session.score_experts(part, layers)?;
        if layers.is_empty() {
            return Err(Error::Input("the model has no experts".into()));
        }
        Progress { done: nth * window + part.len(), total: ids.len() }.report(&mut progress)?;
    }
    if layers.iter().flat_map(|layer| &layer.norms).any(|norm| !norm.is_finite()) {
        return Err(Error::Input("an expert's output is not finite".into()));
    }
    Ok(Ranking { layers })
}

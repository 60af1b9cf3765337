//! How far a model's predictions are from a reference's.

use std::ops::ControlFlow;

use super::estimate::Mean;
use super::row::Row;
use super::windows::{divide, slide};
use super::{Estimate, EvalOptions, ExpertUse, Progress, Reference, Windows};
use crate::architecture::Architecture;
use crate::model::ModelRef;
use crate::{Error, Model, Result, Tokenizer};

/// What [`kl`] measured.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Divergence {
    /// The mean over the scored tokens of `KL(reference ‖ model) = Σ p·ln(p / q)`, in nats, where `p` is the
    /// reference's distribution and `q` is the model's.
    pub kl: Estimate,
    /// The median of the tokens' divergences.
    pub median: f64,
    /// Their 99th percentile, interpolated between the two nearest ranks.
    pub percentile_99: f64,
    /// The share of scored tokens for which the model and the reference have the same likeliest token.
    pub top1_agreement: Estimate,
    /// The model's perplexity on the scored tokens.
    pub perplexity: Estimate,
    /// The reference's perplexity on the scored tokens.
    pub reference_perplexity: Estimate,
    /// How the text was divided into windows, and how many tokens were scored.
    pub windows: Windows,
    /// As in [`Perplexity::experts`](super::Perplexity::experts), for the model and not the reference.
    pub experts: Option<ExpertUse>,
}

/// How far the predictions of `model` are from those of `reference`, such as the model that it was quantised
/// from, on ids from [`encode_for_both`]. Progress is in scored tokens.
pub fn kl<A: Architecture, R: Architecture>(
    model: &Model<A>,
    reference: &Model<R>,
    ids: &[u32],
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Divergence> {
    check_vocabularies(model.vocab_size(), reference.vocab_size())?;
    let models = [model.erased(), reference.erased()];
    let windows = divide(ids.len(), options.limit(&models), options)?;
    measure(&models, ids, windows, options, progress, |rows, _, id| Ok(compare(&rows[0], &rows[1], id)))
}

/// [`kl`] against predictions that were saved for the same `ids`. The windows are the reference's.
pub fn kl_saved<A: Architecture>(
    model: &Model<A>,
    reference: &Reference,
    ids: &[u32],
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Divergence> {
    check_vocabularies(model.vocab_size(), reference.vocab_size())?;
    let models = [model.erased()];
    let windows = reference.check(ids, options)?;
    divide(ids.len(), options.limit(&models), &options.clone().with_windows(windows.window, windows.stride))?;
    measure(&models, ids, windows, options, progress, |rows, index, id| {
        reference.with_row(index, |saved| compare(&rows[0], saved, id))
    })
}

fn check_vocabularies(found: usize, expected: usize) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Input(format!(
        "the vocabularies differ: the model has {found} tokens, and the reference has {expected}"
    )))
}

/// One token's divergence and agreement, and its loss in the model and in the reference.
fn compare(model: &Row, reference: &Row, id: u32) -> [f64; 4] {
    let agreement = f64::from(reference.top == model.top);
    [reference.divergence(model), agreement, -model.log_probability(id), -reference.log_probability(id)]
}

fn measure(
    models: &[ModelRef],
    ids: &[u32],
    windows: Windows,
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
    score: impl Fn(&[Row], usize, u32) -> Result<[f64; 4]> + Sync,
) -> Result<Divergence> {
    let (mut means, mut each) = ([Mean::default(); 4], Vec::new());
    let experts = slide(models, ids, windows, options, progress, score, |values| {
        means.iter_mut().zip(values).for_each(|(mean, value)| mean.push(value));
        each.push(values[0] as f32);
        Ok(())
    })?;
    each.sort_unstable_by(f32::total_cmp);
    let [kl, agreement, loss, reference_loss] = means.map(Mean::estimate);
    Ok(Divergence {
        kl,
        median: quantile(&each, 0.5),
        percentile_99: quantile(&each, 0.99),
        top1_agreement: agreement.share_of(windows.tokens),
        perplexity: loss.exp(),
        reference_perplexity: reference_loss.exp(),
        windows,
        experts,
    })
}

fn quantile(sorted: &[f32], share: f64) -> f64 {
    let rank = share * (sorted.len() - 1) as f64;
    let [below, above] = [rank.floor(), rank.ceil()].map(|rank| f64::from(sorted[rank as usize]));
    below + (above - below) * rank.fract()
}

/// The ids of `text`, special tokens included, unless the two tokenizers disagree on them.
pub fn encode_for_both(text: &str, model: &Tokenizer, reference: &Tokenizer) -> Result<Vec<u32>> {
    let ids = model.encode(text, true)?;
    // The reference's ids are compared as they come, since a second list would double the memory.
    let mut count = 0_usize;
    let mut agreed = 0_usize;
    reference.encode_chunks(text, true, |chunk| {
        if agreed == count {
            agreed += ids[agreed..].iter().zip(chunk).take_while(|(found, expected)| found == expected).count();
        }
        count += chunk.len();
    })?;
    if agreed < count.max(ids.len()) {
        let at = agreed + 1;
        return Err(Error::Input(format!(
            "the model and the reference tokenise the text differently, from token {at}"
        )));
    }
    Ok(ids)
}

#[cfg(test)]
mod tests {
    /// As NumPy's `percentile` gives them.
    #[test]
    fn quantiles_lie_between_the_nearest_ranks() {
        let sorted = [1.0, 2.0, 4.0, 104.0];
        assert_eq!(super::quantile(&sorted, 0.5), 3.0);
        assert!((super::quantile(&sorted, 0.99) - 101.0).abs() < 1e-9);
        assert_eq!(super::quantile(&[7.0], 0.99), 7.0);
    }
}

//! The measurements that take a text.

use std::ops::ControlFlow;

use super::windows::slide;
use super::{Estimate, EvalOptions, ExpertUse, Progress, Windows};
use crate::architecture::Architecture;
use crate::{Error, Model, Result, Tokenizer};

/// What [`perplexity`] measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Perplexity {
    /// `e` to the mean negative log-likelihood of the scored tokens.
    pub perplexity: Estimate,
    /// How the text was divided into windows, and how many tokens were scored.
    pub windows: Windows,
    /// If asked for, the routers' choices at each position that predicts a scored token.
    pub experts: Option<ExpertUse>,
}

/// What [`kl`] measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The mean over the scored tokens of `KL(reference ‖ model) = Σ p·ln(p / q)`, in nats, where `p` is the
    /// reference's distribution and `q` is the model's.
    pub kl: Estimate,
    /// The share of scored tokens for which the model and the reference have the same likeliest token.
    pub top1_agreement: Estimate,
    /// The model's perplexity on the scored tokens.
    pub perplexity: Estimate,
    /// The reference's perplexity on the scored tokens.
    pub reference_perplexity: Estimate,
    /// How the text was divided into windows, and how many tokens were scored.
    pub windows: Windows,
    /// As in [`Perplexity::experts`], for the model and not the reference.
    pub experts: Option<ExpertUse>,
}

/// How well `model` predicts the tokens of a text, in [`Windows`]. Progress is in scored tokens.
pub fn perplexity<A: Architecture>(
    model: &Model<A>,
    ids: &[u32],
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Perplexity> {
    let ([loss], windows, experts) =
        slide(&[model.erased()], ids, options, progress, |rows, id| [-rows[0].log_probability(id)])?;
    Ok(Perplexity { perplexity: loss.exp(), windows, experts })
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
    let (found, expected) = (model.vocab_size(), reference.vocab_size());
    if found != expected {
        return Err(Error::Input(format!(
            "the vocabularies differ: the model has {found} tokens, and the reference has {expected}"
        )));
    }
    let ([kl, top1_agreement, loss, reference_loss], windows, experts) =
        slide(&[model.erased(), reference.erased()], ids, options, progress, |rows, id| {
            let (q, p) = (&rows[0], &rows[1]);
            [p.divergence(q), f64::from(p.top == q.top), -q.log_probability(id), -p.log_probability(id)]
        })?;
    let (perplexity, reference_perplexity) = (loss.exp(), reference_loss.exp());
    let top1_agreement = top1_agreement.share_of(windows.tokens);
    Ok(Divergence { kl, top1_agreement, perplexity, reference_perplexity, windows, experts })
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

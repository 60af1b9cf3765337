//! Log-probabilities from a row of logits.

use burn_moe_rocm::top_logits;

use crate::{Error, Result};

pub(crate) fn not_finite() -> Error {
    Error::Input("the logits are not finite: the weights hold NaN, or overflow this dtype".into())
}

/// Refuses an id that has no logit.
pub fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(Error::Input(format!("the token id {id} is outside the vocabulary of {vocabulary}"))),
        None => Ok(()),
    }
}

/// How likely the model found a token, before any temperature or penalty. Logarithms are natural.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token.
    pub id: u32,
    /// Its log-probability.
    pub logprob: f32,
    /// The likeliest tokens in its place, with their log-probabilities, in falling order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Reduces one row of logits to the token `id` and the `alternatives` likeliest.
    pub fn of(logits: &[f32], id: u32, alternatives: usize) -> Result<Self> {
        check_ids(&[id], logits.len())?;
        let top = top_logits(logits, alternatives.max(1));
        let &(_, largest) = top.first().ok_or_else(not_finite)?;
        let log_sum = logits.iter().map(|&logit| f64::from((logit - largest).exp())).sum::<f64>().ln() as f32;
        if !log_sum.is_finite() {
            return Err(not_finite());
        }
        let logprob = |logit: f32| logit - largest - log_sum;
        let top = top.into_iter().take(alternatives).map(|(id, logit)| (id, logprob(logit))).collect();
        Ok(Self { id, logprob: logprob(logits[id as usize]), top })
    }
}

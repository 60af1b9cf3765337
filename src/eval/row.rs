use std::fmt::Display;

use crate::Error;

/// One token's logits, as a distribution. Each exponential is F32, like the logits; sums are F64.
pub(super) struct Row<'a> {
    logits: &'a [f32],
    /// The log-sum-exp of the logits, `ln Σ exp(logit)`.
    normaliser: f64,
    /// The argmax: the likeliest token, or the first of equals.
    pub top: usize,
}

impl<'a> Row<'a> {
    /// The softmax distribution of `logits`, `[vocabulary]`. `None` if a logit is NaN or infinite.
    pub fn new(logits: &'a [f32]) -> Option<Self> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return None;
        }
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f64 = logits.iter().map(|&logit| f64::from((logit - largest).exp())).sum();
        let top = logits.iter().position(|&logit| logit == largest)?;
        Some(Self { logits, normaliser: f64::from(largest) + sum.ln(), top })
    }

    pub fn log_probability(&self, id: u32) -> f64 {
        f64::from(self.logits[id as usize]) - self.normaliser
    }

    /// Each logit less the largest.
    #[cfg(feature = "gguf")]
    pub fn below_top(&self) -> impl Iterator<Item = f32> {
        self.logits.iter().map(|logit| logit - self.logits[self.top])
    }

    /// The Kullback-Leibler divergence `KL(self ‖ other)`, in nats.
    pub fn divergence(&self, other: &Row) -> f64 {
        let terms = self.logits.iter().zip(other.logits).map(|(&p, &q)| {
            let (p, q) = (f64::from(p) - self.normaliser, f64::from(q) - other.normaliser);
            f64::from((p as f32).exp()) * (p - q)
        });
        // Rounding can take two near copies just below zero.
        terms.sum::<f64>().max(0.0)
    }
}

/// The error for a row that [`Row::new`] refuses.
pub(super) fn not_finite(model: &str, place: impl Display) -> Error {
    let advice = "its weights are damaged, or overflow the dtype";
    burn_moe_common::Error::Request(format!("{model} gave NaN or infinite logits for {place}: {advice}")).into()
}

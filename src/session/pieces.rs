//! A long pass through several GPUs of this process. It is cut into pieces, which are on different GPUs at once.

use burn::tensor::Tensor;
use burn_moe_common::{Pass, State, Tape, stage};

use super::executor::{Work, placed};
use crate::Result;
use crate::model::ModelRef;

/// On a fast GPU, smaller pieces lose more by reading every expert again than they gain by overlapping.
const FEWEST_TOKENS: usize = 1024;

pub struct Pieces {
    passes: Vec<Pass>,
    /// Whether each one's logits are wanted. A pass computes at least one row.
    are_wanted: Vec<bool>,
}

impl Pieces {
    /// `None` unless pieces would be faster. `outputs` are the tokens whose logits are wanted.
    pub fn of(model: ModelRef, work: &Work, outputs: &[usize]) -> Result<Option<Self>> {
        if work.tokens.len() < 2 * FEWEST_TOKENS {
            return Ok(None);
        }
        let (plan, devices) = (&model.runtime.plan, stage::devices(model.network).len());
        let count = (work.tokens.len() / FEWEST_TOKENS).min(2 * devices);
        // Each piece would bring the absent experts over again.
        let is_resident = plan.cpu_expert_layers() == 0 && !model.has_expert_cache();
        let is_plain = work.trace.is_none() && work.more_steps == 0 && plan.share().is_none() && outputs.is_sorted();
        if devices == 1 || !is_resident || !is_plain {
            return Ok(None);
        }
        let length = work.tokens.len().div_ceil(count);
        let mut pieces = Self { passes: Vec::new(), are_wanted: Vec::new() };
        for (nth, tokens) in work.tokens.chunks(length).enumerate() {
            let own = outputs.iter().filter(|&token| token / length == nth).map(|token| token % length);
            let own: Vec<usize> = own.collect();
            let selected = if own.is_empty() { &[0][..] } else { &own };
            pieces.passes.push(model.pass(&placed(tokens, 0, 0), work.pages, None)?.with_outputs(selected)?);
            pieces.are_wanted.push(!own.is_empty());
        }
        Ok(Some(pieces))
    }

    /// The first piece, for a dry run.
    pub fn first(&self) -> &Pass {
        &self.passes[0]
    }

    /// [`ModelRef::forward`], for the pass that was cut.
    pub fn forward(&self, model: ModelRef, state: &mut State, taped: bool) -> Result<(Tensor<2>, Tape)> {
        state.tape = taped.then(Tape::default);
        let ends = stage::overlapped(model.network, &self.passes, state);
        let mut tape = state.tape.take().unwrap_or_default();
        let (logits, hidden): (Vec<_>, Vec<_>) = ends?.into_iter().unzip();
        tape.hidden = hidden.into_iter().collect::<Option<_>>().map(|hidden| Tensor::cat(hidden, 0));
        let wanted =
            logits.into_iter().zip(&self.are_wanted).filter_map(|(rows, &is_wanted)| is_wanted.then_some(rows));
        Ok((Tensor::cat(wanted.collect(), 0), tape))
    }
}

//! A model's results as Burn tensors.

use burn::tensor::Tensor;
use burn_moe_common::{Architecture, Trace};

use super::{Session, Work};
use crate::{Error, Model, Result};

/// What a model computes for some tokens, on its devices and in its dtype. Each tensor has a row for each token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `[tokens, vocab_size]`.
    pub logits: Tensor<2>,
    /// `[tokens, hidden_size]` each, as in transformers: the embeddings, then the result of each layer. The last has
    /// been through the final norm.
    pub hidden_states: Vec<Tensor<2>>,
    /// Each sparse layer's index, and its router's `[tokens, experts]` logits before the softmax.
    pub router_logits: Vec<(usize, Tensor<2>)>,
}

impl<A: Architecture> Model<A> {
    /// Runs one sequence from its start, and keeps no cache. [`Session::forward`] continues sequences.
    pub fn forward(&self, ids: &[u32]) -> Result<Output> {
        Session::new(self, 1, ids.len().max(1))?.forward(&[(0, ids)])
    }
}

impl Session<'_> {
    /// [`feed`](Self::feed), for tensors in place of a list of logits. All tokens go in one pass, which is never
    /// replayed as a graph. The fit check counts neither the results nor a pass of over 4096 tokens.
    pub fn forward(&mut self, feeds: &[(usize, &[u32])]) -> Result<Output> {
        let placed = self.place(feeds)?;
        let nothing = || Error::Input("there are no tokens to feed".into());
        if placed.tokens.is_empty() {
            return Err(nothing());
        }
        let outputs: Vec<usize> = (0..placed.tokens.len()).collect();
        let trace = Some(Trace { activations: true, ..Trace::default() });
        let outcome = self.run(Work { tokens: &placed.tokens, outputs: &outputs, trace, ..Work::default() })?;
        self.lengths = placed.lengths;
        let (logits, Trace { hidden_states, router_logits, .. }) = outcome.tensors.ok_or_else(nothing)?;
        Ok(Output { logits, hidden_states, router_logits })
    }
}

//! A model's results as Burn tensors.

use burn::tensor::Tensor;
use burn_moe_common::{Architecture, ExpertScores, Pass, Trace};
use burn_moe_rocm::Place;

use super::rounds::attend;
use super::{Session, Work};
use crate::logprobs::check_ids;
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
    /// Runs one sequence from its start, and keeps no cache. [`Session::forward`] continues sequences. After
    /// [`train`](burn::module::Module::train), gradients flow through the results.
    ///
    /// # Errors
    ///
    /// Those of [`forward_batch`](Self::forward_batch), and if the sequence does not fit the device's memory.
    pub fn forward(&self, ids: &[u32]) -> Result<Output> {
        if self.device().is_autodiff() {
            return self.forward_batch(&[ids]);
        }
        Session::new(self, 1, ids.len().max(1))?.forward(&[(0, ids)])
    }

    /// The `[tokens − 1, vocab_size]` logits of its draft head for one sequence. Row `t` predicts token `t + 2`.
    ///
    /// # Errors
    ///
    /// If it [has no head](Self::has_draft_head), or there are fewer than two tokens.
    pub fn draft_logits(&self, ids: &[u32]) -> Result<Tensor<2>> {
        let model = self.erased();
        let head = model.network.draft_head().ok_or_else(|| Error::Input("the model has no draft head".into()))?;
        let following = ids.get(1..).unwrap_or_default();
        check_ids(following, self.vocab_size())?;
        let mut session = Session::new(self, 1, ids.len().max(1))?;
        let hidden = session.forward(&[(0, &ids[..following.len()])])?.hidden_states.pop().expect("a final norm");
        let placed: Vec<_> = following.iter().zip(0..).map(|(&id, position)| (id, Place::new(0, position))).collect();
        Ok(session.executor.with_state(|state| {
            let pass = Pass::new(&placed, &model.device())?;
            let stream = attend(model, head, hidden, pass.ids(), &pass, state)?;
            model.network.logits(head.finish(stream, state)?)
        })?)
    }
}

impl Session<'_> {
    /// Feeds `ids` to the first sequence, and adds what the experts did to `scores`.
    pub(crate) fn score_experts(&mut self, ids: &[u32], mut scores: Vec<ExpertScores>) -> Result<Vec<ExpertScores>> {
        let placed = self.place(&[(0, ids)])?;
        for tokens in placed.tokens.chunks(self.pace.most_tokens) {
            let trace = Some(Trace { scores: Some(scores), ..Trace::default() });
            scores = self.run(Work { tokens, trace, ..Work::default() })?.scores;
        }
        self.lengths = placed.lengths;
        Ok(scores)
    }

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

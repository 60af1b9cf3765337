//! What a pass leaves behind for work that can be done only once its tokens have been chosen.

use burn::tensor::Tensor;
use burn_moe_rocm::{DeltaNetWeights, Ops, Places};

use super::State;
use crate::{Pass, Result};

/// The final hidden states of a pass, for a draft head; and if it was tentative, the inputs of its recurrent layers.
#[derive(Clone, Debug, Default)]
pub struct Tape {
    /// `[tokens, hidden_size]`, once the pass has ended.
    pub hidden: Option<Tensor<2>>,
    recurrent: Vec<Tried>,
}

#[derive(Clone, Debug)]
struct Tried {
    layer: usize,
    ops: Ops,
    inputs: [Tensor<2>; 4],
    weights: DeltaNetWeights,
}

impl Tape {
    /// Adds the tape of the pass's next stage.
    #[must_use]
    pub fn then(mut self, later: Self) -> Self {
        self.recurrent.extend(later.recurrent);
        Self { hidden: later.hidden, ..self }
    }

    /// Runs the recurrent layers again on the same inputs, so that `state` keeps as many tokens as `pass` says.
    pub fn commit(&self, pass: &Pass, state: &mut State) -> Result<()> {
        for Tried { layer, ops, inputs, weights } in self.recurrent.iter().cloned() {
            pass.with_places(&inputs[0].device(), |places| {
                Ok(ops.gated_delta_net(inputs, weights, state.layer(layer)?.0, places)?)
            })?;
        }
        Ok(())
    }
}

impl State {
    /// [`Ops::gated_delta_net`] on the two caches of `layer`. Drafts can be verified through it, since it notes the
    /// inputs of a tentative pass.
    pub fn gated_delta_net(
        &mut self,
        layer: usize,
        ops: Ops,
        inputs: [Tensor<2>; 4],
        weights: DeltaNetWeights,
        places: &Places,
    ) -> Result<Tensor<2>> {
        if let Some(tape) = self.tape.as_mut().filter(|_| places.is_tentative()) {
            tape.recurrent.push(Tried { layer, ops, inputs: inputs.clone(), weights: weights.clone() });
        }
        Ok(ops.gated_delta_net(inputs, weights, self.layer(layer)?.0, places)?)
    }
}

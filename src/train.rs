//! Passes that gradients flow through.

use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Int, Tensor};
use burn_moe_common::{Architecture, Pass, Trace, stage};
use burn_moe_rocm::Place;

use crate::logprobs::check_ids;
use crate::turn::Turn;
use crate::{Error, Model, Output, Result};

impl<A: Architecture> Model<A> {
    /// Runs sequences of any lengths from their starts, in one pass, and keeps no cache. The rows of the results are
    /// those of each sequence in turn. After [`train`](burn::module::Module::train), gradients flow through them.
    ///
    /// ```
    /// # use burn_moe::{DeviceChoice, LoadOptions, Model};
    /// # let model = Model::load("tests/fixtures/granite_moe", &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
    /// let output = model.forward_batch(&[&[17, 4, 9], &[31, 2]])?;
    /// assert_eq!(output.logits.dims(), [5, model.vocab_size()]);
    /// # Ok::<(), burn_moe::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a sequence is empty, too long or has an unknown id; or if a model that trains is not wholly on one device.
    pub fn forward_batch(&self, sequences: &[&[u32]]) -> Result<Output> {
        self.require_whole("a pass without a session")?;
        let (model, device) = (self.erased(), self.device());
        if sequences.is_empty() || sequences.iter().any(|ids| ids.is_empty()) {
            return Err(Error::Input("there are no tokens to feed".into()));
        } else if device.is_autodiff() && stage::devices(model.network).len() > 1 {
            return Err(Error::Input("training needs the whole model on one device".into()));
        }
        let mut tokens = Vec::new();
        for (slot, ids) in sequences.iter().enumerate() {
            check_ids(ids, self.vocab_size())?;
            tokens.extend(ids.iter().enumerate().map(|(position, &id)| (id, Place::new(slot, position))));
        }
        model.with_weights(Turn::Devices, || {
            let longest = sequences.iter().map(|ids| ids.len()).fold(1, usize::max);
            let mut state = model.network.new_state(sequences.len(), longest)?;
            state.trace = Some(Trace { activations: true, ..Trace::default() });
            let (logits, _) = model.forward(&Pass::new(&tokens, &device)?, &mut state, false)?;
            let Trace { hidden_states, router_logits, .. } = state.trace.take().unwrap_or_default();
            Ok(Output { logits, hidden_states, router_logits })
        })
    }

    /// The mean cross-entropy of every token after the first of its sequence, in nats, as one F32 value.
    /// [`apply_lora`](Self::apply_lora) has an example.
    ///
    /// # Errors
    ///
    /// Those of [`forward_batch`](Self::forward_batch), and if a sequence has fewer than two tokens.
    pub fn loss(&self, sequences: &[&[u32]]) -> Result<Tensor<1>> {
        if let Some(ids) = sequences.iter().find(|ids| ids.len() < 2) {
            return Err(Error::Input(format!("a sequence needs at least 2 tokens to be scored, not {}", ids.len())));
        }
        sequences.iter().try_for_each(|ids| check_ids(ids, self.vocab_size()))?;
        let inputs: Vec<&[u32]> = sequences.iter().map(|ids| &ids[..ids.len() - 1]).collect();
        let logits = self.forward_batch(&inputs)?.logits;
        let targets: Vec<i32> = sequences.iter().flat_map(|ids| &ids[1..]).map(|id| id.cast_signed()).collect();
        let targets = Tensor::<1, Int>::from_data(targets.as_slice(), (&logits.device(), DType::I32));
        Ok(-log_softmax(logits.cast(DType::F32), 1).gather(1, targets.unsqueeze_dim(1)).mean())
    }
}

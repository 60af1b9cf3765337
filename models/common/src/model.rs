use burn::module::Module;
use burn::tensor::{Int, Tensor};
use burn_moe_rocm::Places;
use serde_json::Value;

use crate::config::DecoderConfig;
use crate::layers::{Residual, Vocabulary};
use crate::load::Quantization;
use crate::{
    Checkpoint, DraftHead, Error, LoadOptions, Loader, Part, Pass, Plan, Result, State, StateLayout, StateSize, stage,
};

/// A decoder-only model, in parts, so that a caller can run or capture any run of layers.
///
/// Activations are `[tokens, width]`, with the tokens of all sequences flattened together. A GPU captures a decode step
/// as a graph, so nothing here may read a tensor back to the host or upload one.
pub trait LanguageModel: Send + Sync {
    /// The sizes that every decoder has.
    fn config(&self) -> &DecoderConfig;

    /// The embedding and the output layer, which also tell the model's dtype, and the device of its ids and logits.
    fn vocabulary(&self) -> &Vocabulary;

    /// What the layers keep between passes.
    fn state_layout(&self) -> StateLayout;

    /// From `[tokens]` ids to the residual stream.
    fn embed(&self, ids: Tensor<1, Int>) -> Result<Residual> {
        self.vocabulary().embed(ids).map(Residual::new)
    }

    /// Runs one layer, writing its caches. `index` is below [`DecoderConfig::num_hidden_layers`].
    fn layer(&self, index: usize, x: Residual, places: &Places, state: &mut State) -> Result<Residual>;

    /// From the residual stream after the last layer to the `[tokens, hidden_size]` final hidden states.
    fn final_norm(&self, x: Residual) -> Result<Tensor<2>>;

    /// From the final hidden states to `[tokens, vocab_size]` logits, in the model's dtype.
    fn logits(&self, hidden: Tensor<2>) -> Result<Tensor<2>> {
        self.vocabulary().project(hidden)
    }

    /// The head that drafts for it, if it has one.
    fn draft_head(&self) -> Option<&dyn DraftHead> {
        None
    }

    /// Whether a pass can be tried and then kept in part, as verifying drafts takes. Recurrent state must for that go
    /// through [`State::gated_delta_net`].
    fn can_verify_drafts(&self) -> bool {
        !self.state_layout().is_recurrent()
    }

    /// Empty caches for `slots` sequences of up to `context` tokens each.
    fn new_state(&self, slots: usize, context: usize) -> Result<State> {
        State::new(self, &StateSize::unpaged(slots, context, None), None)
    }

    /// The whole model: the logits that `pass` asks for.
    fn forward(&self, pass: &Pass, state: &mut State) -> Result<Tensor<2>> {
        stage::forward(self, pass, state)
    }
}

pub(crate) fn check_context(config: &DecoderConfig, context: usize) -> Result<()> {
    let limit = config.max_position_embeddings;
    if !(1..=limit).contains(&context) {
        return Err(Error::Request(format!(
            "a context of {context} tokens is outside the model's range, 1 to {limit}"
        )));
    }
    Ok(())
}

/// A model that can be built from settings and named tensors.
pub trait Architecture: LanguageModel + Module {
    /// Builds the model from a [`Checkpoint::config`]. Nothing is read or uploaded until
    /// [`Plan::upload`](crate::Plan::upload), or until it is used.
    fn build(config: &Value, loader: &mut Loader) -> Result<Self>;

    /// Every weight and sparse block but those of a draft head, in a fixed order. A model that does not list them
    /// runs and trains, but takes no adapter and cannot be pruned.
    fn parts(&mut self) -> Vec<Part<'_>> {
        Vec::new()
    }

    /// Builds the model on the devices that the loader's options call for, and gives its plan.
    fn plan(config: &Value, mut loader: Loader) -> Result<(Self, Plan)> {
        // A loader of zeros has not read these settings, and must refuse the same ones as a loader of a checkpoint.
        Quantization::from_json(config)?;
        let mut model: Self = loader.build(config)?;
        // Only now are the sizes known. Building reads no weight, so it can be done again.
        let mut plan = loader.finish(&model)?;
        if let Some(mut placed) = loader.placed(&plan, &model)? {
            model = placed.build(config)?;
            plan = placed.finish(&model)?;
        }
        if model.draft_head().is_some() && plan.has_no_room_for_head() {
            return Self::plan(config, loader.without_head()?);
        }
        Ok((model, plan))
    }

    /// Loads a checkpoint. Weights may stay mapped, so check [`Checkpoint::files`] around each pass if its files can
    /// change.
    fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let planned = Self::plan(checkpoint.config(), Loader::new(checkpoint, options)?);
        let (model, plan) = planned.map_err(|error| error.in_file(&checkpoint.config_file()))?;
        let Err(error) = checkpoint.files().while_unchanged(|| plan.upload(&model)) else { return Ok(model) };
        drop((model, plan));
        options.without_cache(&error).map_or(Err(error), |options| Self::load(checkpoint, &options))
    }

    /// A model whose weights are zeros that take no memory until used, to load a Burn record into.
    fn empty(config: &Value, options: &LoadOptions) -> Result<Self> {
        Ok(Self::plan(config, Loader::empty(options)?)?.0)
    }
}

use std::ops::Range;

use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};
use burn_moe_rocm::Places;
use serde_json::Value;

use crate::config::DecoderConfig;
use crate::layers::{Residual, Vocabulary};
use crate::load::Quantization;
use crate::{Checkpoint, Error, LoadOptions, Loader, Pass, Plan, Result, State, StateLayout};

/// How far a [`stage`](LanguageModel::stage) has taken a pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "it is only ever returned")]
pub enum Reached {
    /// To its end.
    Logits(Tensor<2>),
    /// To where the stream must [leave its device](Residual::leave).
    Boundary(Boundary),
}

/// Where a pass goes on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Boundary {
    /// The stream so far.
    pub stream: Residual,
    /// The next layer. After the last come the logits.
    pub layer: usize,
    /// Its device.
    pub device: Device,
}

/// A decoder-only model, in three parts, so that a caller can run or capture any run of layers.
pub trait LanguageModel: Send + Sync {
    /// Its sizes.
    fn config(&self) -> &DecoderConfig;

    /// Its embedding and output layer, which also tell its dtype, and the device of its ids and logits.
    fn vocabulary(&self) -> &Vocabulary;

    /// What its layers keep between passes.
    fn state_layout(&self) -> StateLayout;

    /// From `[tokens]` ids to the residual stream.
    fn embed(&self, ids: Tensor<1, Int>) -> Result<Residual>;

    /// Runs those of its layers that are in `range`, writing their caches.
    fn layers(&self, range: Range<usize>, x: Residual, places: &Places, state: &mut State) -> Result<Residual>;

    /// From the residual stream to `[tokens, vocab_size]` logits, in the model's dtype.
    fn logits(&self, x: Residual) -> Result<Tensor<2>>;

    /// Empty caches for `slots` sequences of up to `context` tokens each.
    fn new_state(&self, slots: usize, context: usize) -> Result<State> {
        let limit = self.config().max_position_embeddings;
        if !(1..=limit).contains(&context) {
            return Err(Error::Request(format!(
                "a context of {context} tokens is outside the model's range, 1 to {limit}"
            )));
        }
        State::new(&self.state_layout(), slots, context, self.vocabulary().dtype())
    }

    /// The devices that its layers and its vocabulary are on, the vocabulary's first.
    fn stage_devices(&self) -> Vec<Device> {
        let mut devices = [vec![self.vocabulary().device()], self.state_layout().devices].concat();
        devices.dedup();
        devices
    }

    /// Runs a pass for as long as it can stay on one device, which one graph can hold: from its ids, or from
    /// a layer with the stream that was handed over to it.
    fn stage(&self, from: Option<(usize, Tensor<2>)>, pass: &Pass, state: &mut State) -> Result<Reached> {
        let (mut layer, mut x) = match from {
            Some((layer, x)) => (layer, Residual::new(x)),
            None => (0, self.embed(pass.ids.tensor())?),
        };
        loop {
            let device = state.device(layer).unwrap_or_else(|| self.vocabulary().device());
            if !x.is_at(&device) {
                return Ok(Reached::Boundary(Boundary { stream: x.summed(), layer, device }));
            } else if layer >= self.config().num_hidden_layers {
                let wanted = if let Some(tokens) = &pass.outputs { x.select(tokens.tensor())? } else { x };
                return self.logits(wanted).map(Reached::Logits);
            }
            x = pass.with_places(&device, |places| self.layers(layer..layer + 1, x, places, state))?;
            layer += 1;
        }
    }

    /// The whole model: the logits that `pass` asks for.
    fn forward(&self, pass: &Pass, state: &mut State) -> Result<Tensor<2>> {
        let mut from = None;
        loop {
            from = match self.stage(from, pass, state)? {
                Reached::Logits(logits) => return Ok(logits),
                Reached::Boundary(Boundary { stream, layer, device }) => Some((layer, stream.leave().arrive(&device)?)),
            };
        }
    }
}

/// A model that can be built from settings and named tensors.
pub trait Architecture: LanguageModel + Module {
    /// Builds the model from a [`Checkpoint::config`]. Nothing is read or uploaded until
    /// [`Plan::upload`](crate::Plan::upload), or until it is used.
    fn build(config: &Value, loader: &mut Loader) -> Result<Self>;

    /// Builds the model on the devices that the loader's options call for, and gives its plan.
    fn plan(config: &Value, mut loader: Loader) -> Result<(Self, Plan)> {
        // A loader of zeros has not read these settings, and must refuse the same ones as a loader of a checkpoint.
        Quantization::from_json(config)?;
        let model = Self::build(config, &mut loader)?;
        // Only now are the sizes known. Building reads no weight, so it can be done again.
        let plan = loader.finish(&model)?;
        let Some(mut loader) = loader.placed(&plan, &model)? else { return Ok((model, plan)) };
        let model = Self::build(config, &mut loader)?;
        let plan = loader.finish(&model)?;
        Ok((model, plan))
    }

    /// Loads a checkpoint. Weights may stay mapped, so check [`Checkpoint::files`] around each pass if its files can
    /// change.
    fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let planned = Self::plan(checkpoint.config(), Loader::new(checkpoint, options)?);
        let (model, plan) = planned.map_err(|error| error.in_file(&checkpoint.config_file()))?;
        checkpoint.files().while_unchanged(|| plan.upload(&model))?;
        Ok(model)
    }

    /// A model whose weights are zeros that take no memory until used, to load a Burn record into.
    fn empty(config: &Value, options: &LoadOptions) -> Result<Self> {
        Ok(Self::plan(config, Loader::empty(options)?)?.0)
    }
}

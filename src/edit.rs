//! Adapting a loaded model, and changing its choice of experts.

use std::path::Path;

use burn_moe_common::{Architecture, ExpertSet, LoraConfig, Plan, edit};

use crate::turn::Turn;
use crate::{Model, Result};

impl<A: Architecture> Model<A> {
    /// Freezes the model and adds LoRA adapters, which change nothing until they are trained. Unlike Burn's method of
    /// this name, it reaches quantised weights and experts, and never forms a weight's full change.
    ///
    /// ```
    /// use burn_moe::burn::module::Module;
    /// use burn_moe::burn::optim::{AdamConfig, GradientsParams};
    /// use burn_moe::{DeviceChoice, LoadOptions, LoraConfig, Model};
    ///
    /// # let (folder, out) = ("tests/fixtures/granite_moe", tempfile::tempdir().unwrap());
    /// let model = Model::load(folder, &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
    /// let mut model = model.apply_lora(&LoraConfig::new(4).with_experts())?.train();
    /// let mut optimiser = AdamConfig::new().init();
    ///
    /// let gradients = model.loss(&[&[17, 4, 9, 31, 2]])?.backward();
    /// let gradients = GradientsParams::from_grads(gradients, &model);
    /// model = optimiser.step(1e-3, model, gradients);
    /// model.save_lora(&out)?;
    /// # Ok::<(), burn_moe::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If it has an adapter already, the rank is not from 1 to 1024, or a target names no projection that can take one.
    pub fn apply_lora(self, config: &LoraConfig) -> Result<Self> {
        self.changed(|network, plan| edit::apply_lora(network, plan, config))
    }

    /// Writes its adapters as a PEFT folder, which [`LoadOptions::with_lora`](crate::LoadOptions::with_lora) loads. It
    /// replaces an adapter that is there. [`apply_lora`](Self::apply_lora) has an example.
    ///
    /// # Errors
    ///
    /// If it has no adapter, or the folder cannot be written.
    pub fn save_lora(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.require_whole("saving an adapter")?;
        let save = || Ok(edit::save_lora(&mut self.network().clone(), self.plan(), folder.as_ref())?);
        self.erased().with_weights(Turn::Devices, save)
    }

    /// A model with the same weights, whose routers choose `top_k` experts.
    ///
    /// ```
    /// # use burn_moe::{DeviceChoice, LoadOptions, Model};
    /// # let model = Model::load("tests/fixtures/granite_moe", &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
    /// let logits = model.with_top_k(1)?.forward(&[17, 4, 9])?.logits;
    /// # Ok::<(), burn_moe::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If it has no experts, or a router has fewer than `top_k` to choose from.
    pub fn with_top_k(&self, top_k: usize) -> Result<Self> {
        self.changed(|mut network, plan| edit::set_top_k(&mut network, plan, top_k).map(|()| network))
    }

    /// A model with the same weights, whose routers choose only among `kept`, as if the others had been
    /// [pruned](Self::pruned). This replaces any earlier mask.
    ///
    /// ```
    /// # use burn_moe::{DeviceChoice, ExpertSet, LoadOptions, Model};
    /// # let model = Model::load("tests/fixtures/granite_moe", &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
    /// let in_first_layer = ExpertSet([(0, vec![0, 2, 3])].into());
    /// let logits = model.masked(&in_first_layer)?.forward(&[17, 4, 9])?.logits;
    /// # Ok::<(), burn_moe::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `kept` names a layer or an expert that the model lacks, an expert twice, or fewer than a router chooses.
    pub fn masked(&self, kept: &ExpertSet) -> Result<Self> {
        self.changed(|mut network, plan| edit::mask(&mut network, plan, kept).map(|()| network))
    }

    /// A model that has only the `kept` experts, numbered anew in their old order. Quantised ones stay as they are. It
    /// shares all other weights with this one. [`eval::rank_experts`](crate::eval::rank_experts) has an example.
    ///
    /// # Errors
    ///
    /// Those of [`masked`](Self::masked); and if a router has groups of experts that would not stay equal.
    pub fn pruned(&self, kept: &ExpertSet) -> Result<Self> {
        self.changed(|mut network, plan| edit::prune(&mut network, plan, kept).map(|()| network))
    }

    fn changed(&self, change: impl FnOnce(A, &mut Plan) -> burn_moe_common::Result<A>) -> Result<Self> {
        self.require_whole("a change")?;
        let mut plan = self.plan().clone();
        let network = self.erased().with_weights(Turn::Devices, || Ok(change(self.network().clone(), &mut plan)?))?;
        Ok(self.with_network(network, plan))
    }
}

use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_common::config::DecoderConfig;
use burn_moe_common::layers::{FeedForward, Residual, RmsNorm, Vocabulary};
use burn_moe_common::{LanguageModel, Result, State, StateLayout};
use burn_moe_rocm::Places;

use crate::attention::LatentAttention;
use crate::config::Config;

/// DeepSeek-V2: pre-norm layers of latent attention, then a dense block in the first few layers, and routed
/// and shared experts in the rest.
#[derive(Module, Debug)]
pub struct DeepSeekV2 {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: RmsNorm,
    #[module(skip)]
    pub(crate) config: Config,
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    pub input_layernorm: RmsNorm,
    pub self_attn: LatentAttention,
    pub post_attention_layernorm: RmsNorm,
    pub mlp: FeedForward,
}

impl LanguageModel for DeepSeekV2 {
    fn config(&self) -> &DecoderConfig {
        &self.config.decoder
    }

    fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    fn state_layout(&self) -> StateLayout {
        let layers = self.layers.iter().map(|layer| (layer.input_layernorm.device(), layer.self_attn.caches()));
        let layout = StateLayout::new(layers, self.config.frequencies());
        layout.with_rotary_factor(self.config.yarn.map_or(1.0, |yarn| yarn.rotary_factor()))
    }

    fn layer(&self, index: usize, x: Residual, places: &Places, state: &mut State) -> Result<Residual> {
        let layer = &self.layers[index];
        let x = x.add(&layer.input_layernorm, 1.0, |x| layer.self_attn.forward(x, places, state))?;
        x.add(&layer.post_attention_layernorm, 1.0, |x| layer.mlp.forward(x, index, state))
    }

    fn final_norm(&self, x: Residual) -> Result<Tensor<2>> {
        x.normed(&self.norm)
    }
}

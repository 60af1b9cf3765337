use burn::module::Module;
use burn::tensor::{DType, Int, Tensor};
use burn_moe_common::config::{AttentionConfig, DecoderConfig};
use burn_moe_common::layers::{Attention, Moe, Residual, RmsNorm, Vocabulary};
use burn_moe_common::{LanguageModel, Result, State, StateLayout};
use burn_moe_rocm::Places;

use crate::config::Config;

/// Granite MoE: pre-norm layers of attention and experts, with constant multipliers on the embedding,
/// the attention scores, the branches and the logits.
#[derive(Module, Debug)]
pub struct GraniteMoe {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: RmsNorm,
    #[module(skip)]
    pub(crate) decoder: DecoderConfig,
    #[module(skip)]
    pub(crate) attention: AttentionConfig,
    #[module(skip)]
    pub(crate) config: Config,
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    pub input_layernorm: RmsNorm,
    pub self_attn: Attention,
    pub post_attention_layernorm: RmsNorm,
    pub block_sparse_moe: Moe,
}

/// `x · factor`, in F32 if `x` is narrower, since Burn would round the factor itself to a half-precision tensor's
/// dtype.
fn scaled(x: Tensor<2>, factor: f32) -> Tensor<2> {
    match x.dtype() {
        dtype @ (DType::BF16 | DType::F16) => (x.cast(DType::F32) * factor).cast(dtype),
        _ => x * factor,
    }
}

impl LanguageModel for GraniteMoe {
    fn config(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    fn state_layout(&self) -> StateLayout {
        let layers = self.layers.iter().map(|layer| (layer.input_layernorm.device(), layer.self_attn.caches()));
        StateLayout::new(layers, self.attention.frequencies())
    }

    fn embed(&self, ids: Tensor<1, Int>) -> Result<Residual> {
        Ok(Residual::new(scaled(self.vocabulary.embed(ids)?, self.config.embedding_multiplier)))
    }

    fn layer(&self, index: usize, x: Residual, places: &Places, state: &mut State) -> Result<Residual> {
        let layer = &self.layers[index];
        let scale = self.config.residual_multiplier;
        let x = x.add(&layer.input_layernorm, scale, |x| layer.self_attn.forward(x, places, state))?;
        x.add(&layer.post_attention_layernorm, scale, |x| layer.block_sparse_moe.forward(x, index, state))
    }

    fn final_norm(&self, x: Residual) -> Result<Tensor<2>> {
        x.normed(&self.norm)
    }

    fn logits(&self, hidden: Tensor<2>) -> Result<Tensor<2>> {
        Ok(scaled(self.vocabulary.project(hidden)?, self.config.logits_scaling.recip()))
    }
}

use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_common::config::DecoderConfig;
use burn_moe_common::layers::{Attention, FeedForward, Residual, RmsNorm, Vocabulary};
use burn_moe_common::{DraftHead, LanguageModel, Result, State, StateLayout, Unsaved};
use burn_moe_rocm::{KeySharing, Places};

use crate::config::Config;
use crate::delta_net::DeltaNet;
use crate::draft::Head;

/// The Qwen3 family: pre-norm layers of a token mixer, then a dense or a sparse block.
///
/// In Qwen3 every mixer is attention with normalised heads. In Qwen3.5 most are Gated DeltaNet, the rest
/// are attention with a gate, and the experts have a shared one beside them.
#[derive(Module, Debug)]
pub struct Qwen3 {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: RmsNorm,
    pub(crate) draft_head: Unsaved<Option<Head>>,
    #[module(skip)]
    pub(crate) config: Config,
}

impl Qwen3 {
    /// The values of `model_type` that [`Qwen3`] loads.
    pub const MODEL_TYPES: &[&str] =
        &["qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"];
    /// The values of a GGUF file's `general.architecture` that [`Qwen3`] loads.
    pub const GGUF_ARCHITECTURES: &[&str] = &["qwen3", "qwen3moe", "qwen35", "qwen35moe"];
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    pub input_layernorm: RmsNorm,
    pub mixer: Mixer,
    pub post_attention_layernorm: RmsNorm,
    pub mlp: FeedForward,
}

#[derive(Module, Debug)]
pub(crate) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// Gated DeltaNet with its heads in a GGUF file's order. The variant is in a record's paths, so neither loads as
    /// the other.
    CycledDeltaNet(DeltaNet),
}

impl LanguageModel for Qwen3 {
    fn config(&self) -> &DecoderConfig {
        &self.config.decoder
    }

    fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    fn state_layout(&self) -> StateLayout {
        let caches = |layer: &Layer| match &layer.mixer {
            Mixer::Attention(attention) => attention.caches(),
            Mixer::DeltaNet(delta_net) | Mixer::CycledDeltaNet(delta_net) => delta_net.caches(),
        };
        let layers = self.layers.iter().map(|layer| (layer.input_layernorm.device(), caches(layer)));
        let head = self.draft_head.0.iter().map(|head| (head.norm.device(), head.self_attn.caches()));
        // Qwen3.5 deals its RoPE frequencies out among three position axes, which for text are all equal.
        StateLayout::new(layers.chain(head), self.config.attention.frequencies())
            .with_rotary_factor(self.config.attention.rotary_factor())
    }

    fn layer(&self, index: usize, x: Residual, places: &Places, state: &mut State) -> Result<Residual> {
        let layer = &self.layers[index];
        let x = x.add(&layer.input_layernorm, 1.0, |x| match &layer.mixer {
            Mixer::Attention(attention) => attention.forward(x, places, state),
            Mixer::DeltaNet(delta_net) => delta_net.forward(x, KeySharing::Grouped, places, state),
            Mixer::CycledDeltaNet(delta_net) => delta_net.forward(x, KeySharing::Cycled, places, state),
        })?;
        x.add(&layer.post_attention_layernorm, 1.0, |x| layer.mlp.forward(x, index, state))
    }

    fn final_norm(&self, x: Residual) -> Result<Tensor<2>> {
        x.normed(&self.norm)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        self.draft_head.0.as_ref().map(|head| head as &dyn DraftHead)
    }

    fn can_verify_drafts(&self) -> bool {
        true
    }
}

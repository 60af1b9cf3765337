//! Where each of Granite's weights is in a checkpoint.

use burn_moe_common::config::{AttentionConfig, DecoderConfig};
use burn_moe_common::layers::{Attention, ExpertLayout, Moe, RmsNorm, Vocabulary};
use burn_moe_common::{Architecture, Loader, Part, Result};
use burn_moe_rocm::{Experts, Router};
use serde_json::Value;

use crate::config::Config;
use crate::gguf;
use crate::model::{GraniteMoe, Layer};

/// The router and the two stacks of experts: as IBM published them, and as newer versions of transformers can save them.
pub const NAMES: [(&str, &str); 3] = [
    ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
];

impl Architecture for GraniteMoe {
    fn build(config: &Value, loader: &mut Loader) -> Result<Self> {
        let config = &loader.hub_config(config, gguf::adapt)?;
        let decoder = DecoderConfig::from_json(config)?;
        let attention = AttentionConfig::from_json(config, None)?;
        let config = Config::from_json(config)?;
        let vocabulary = Vocabulary::load(loader, "model", &decoder)?;
        let layers =
            loader.layers(decoder.num_hidden_layers, |loader, at| layer(loader, &decoder, &attention, &config, at))?;
        let norm = RmsNorm::load(loader, "model.norm", decoder.hidden_size, decoder.rms_norm_eps)?;
        Ok(Self { vocabulary, layers, norm, decoder, attention, config })
    }

    fn parts(&mut self) -> Vec<Part<'_>> {
        let layers = self.layers.iter_mut().flat_map(|layer| [layer.self_attn.parts(), layer.block_sparse_moe.parts()]);
        self.vocabulary.parts().into_iter().chain(layers.flatten()).collect()
    }
}

fn layer(
    loader: &mut Loader,
    decoder: &DecoderConfig,
    attention: &AttentionConfig,
    config: &Config,
    index: usize,
) -> Result<Layer> {
    let at = |name| format!("model.layers.{index}.{name}");
    let hidden = decoder.hidden_size;
    let epsilon = decoder.rms_norm_eps;
    let (count, width) = (config.num_local_experts, config.intermediate_size);
    let [scorer, gate_up, down] = NAMES.map(|(old, new)| at(if loader.has(&at(new)) { new } else { old }));
    let experts = |loader: &mut Loader| {
        if loader.gguf().is_some() {
            return ExpertLayout::Fused.load(loader, &at("mlp.experts"), [count, width, hidden]);
        }
        Ok(Experts::fused(
            loader.stack(&gate_up, [count, 2 * width, hidden])?,
            loader.stack(&down, [count, hidden, width])?,
        ))
    };
    // Granite takes the softmax after the top k, which is the same as renormalising.
    let router = Router::top(config.num_experts_per_tok).renormalized(true);
    Ok(Layer {
        input_layernorm: RmsNorm::load(loader, &at("input_layernorm"), hidden, epsilon)?,
        self_attn: Attention::load(loader, &at("self_attn"), attention, index, false)?
            .with_scale(config.attention_multiplier),
        post_attention_layernorm: RmsNorm::load(loader, &at("post_attention_layernorm"), hidden, epsilon)?,
        block_sparse_moe: Moe::load(loader, scorer.trim_end_matches(".weight"), [count, hidden], router, experts)?,
    })
}

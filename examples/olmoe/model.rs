//! OLMoE, as an outside crate would write it: with `burn-moe` as its only dependency.

use burn_moe::architecture::config::{self, AttentionConfig, DecoderConfig};
use burn_moe::architecture::layers::{Attention, ExpertLayout, Moe, Residual, RmsNorm, Vocabulary};
use burn_moe::architecture::{Architecture, Error, LanguageModel, Loader, Part, Places, Result, Router};
use burn_moe::architecture::{State, StateLayout, Value};
use burn_moe::burn::{self, module::Module, tensor::Tensor};

/// Pre-norm layers of attention and experts. Queries and keys are normalised over all their heads together.
#[derive(Module, Debug)]
pub struct Olmoe {
    vocabulary: Vocabulary,
    layers: Vec<Layer>,
    norm: RmsNorm,
    #[module(skip)]
    decoder: DecoderConfig,
    #[module(skip)]
    attention: AttentionConfig,
}

#[derive(Module, Debug)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Moe,
}

impl LanguageModel for Olmoe {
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

    fn layer(&self, index: usize, x: Residual, places: &Places, state: &mut State) -> Result<Residual> {
        let layer = &self.layers[index];
        let x = x.add(&layer.input_layernorm, 1.0, |x| layer.self_attn.forward(x, places, state))?;
        x.add(&layer.post_attention_layernorm, 1.0, |x| layer.mlp.forward(x, index, state))
    }

    fn final_norm(&self, x: Residual) -> Result<Tensor<2>> {
        x.normed(&self.norm)
    }
}

/// A size that `config.json` must have.
fn size(settings: &Value, key: &str) -> Result<usize> {
    let size = config::read(settings, key)?.ok_or_else(|| Error::Config(format!("{key} is missing")))?;
    config::check_size(key, size).map(|()| size)
}

impl Architecture for Olmoe {
    fn build(settings: &Value, loader: &mut Loader) -> Result<Self> {
        config::require(settings, "model_type", "olmoe")?;
        config::require(settings, "clip_qkv", Value::Null)?;
        config::require_whole_rotation(settings)?;
        let decoder = DecoderConfig::from_json(settings)?;
        let attention = AttentionConfig::from_json(settings, None)?;
        let hidden = decoder.hidden_size;
        let experts = size(settings, "num_experts")?;
        let width = size(settings, "intermediate_size")?;
        let renormalise = config::read(settings, "norm_topk_prob")?.unwrap_or(false);
        let router = Router::top(size(settings, "num_experts_per_tok")?).renormalized(renormalise);
        let norm = |loader: &mut Loader, name: &str, width| RmsNorm::load(loader, name, width, decoder.rms_norm_eps);

        let vocabulary = Vocabulary::load(loader, "model", &decoder)?;
        let layers = loader.layers(decoder.num_hidden_layers, |loader, index| {
            let at = |name| format!("model.layers.{index}.{name}");
            let q_norm = norm(loader, &at("self_attn.q_norm"), attention.num_attention_heads * attention.head_dim)?;
            let k_norm = norm(loader, &at("self_attn.k_norm"), attention.num_key_value_heads * attention.head_dim)?;
            Ok(Layer {
                input_layernorm: norm(loader, &at("input_layernorm"), hidden)?,
                self_attn: Attention::load(loader, &at("self_attn"), &attention, index, false)?
                    .with_projection_norms(q_norm, k_norm),
                post_attention_layernorm: norm(loader, &at("post_attention_layernorm"), hidden)?,
                mlp: Moe::load(loader, &at("mlp.gate"), [experts, hidden], router, |loader| {
                    ExpertLayout::Apart.load(loader, &at("mlp.experts"), [experts, width, hidden])
                })?,
            })
        })?;
        let norm = norm(loader, "model.norm", hidden)?;
        Ok(Self { vocabulary, layers, norm, decoder, attention })
    }

    fn parts(&mut self) -> Vec<Part<'_>> {
        let layers = self.layers.iter_mut().flat_map(|layer| [layer.self_attn.parts(), layer.mlp.parts()]);
        self.vocabulary.parts().into_iter().chain(layers.flatten()).collect()
    }
}

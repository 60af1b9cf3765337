//! Granite in a GGUF file.

use burn_moe_common::config::{AttentionConfig, DecoderConfig};
use burn_moe_common::convert::{Convertible, Format, Mapping, Named, Settings};
use burn_moe_common::gguf::{Alias, Metadata};
use burn_moe_common::{Loader, Result};
use serde_json::{Value, json};

use crate::GraniteMoe;
use crate::config::Config;
use crate::weights::NAMES;

const FACTORS: [(&str, &str); 4] = [
    ("embedding_multiplier", "embedding_scale"),
    ("attention_multiplier", "attention.scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];

/// Granite's own GGUF tensor names. llama.cpp's RoPE is interleaved (it rotates neighbours), so its converter permutes
/// the rows of the query and key projections.
fn aliases(head_dim: usize) -> [Alias; 3] {
    [
        Alias::new("self_attn.q_proj", "attn_q").interleaved(head_dim),
        Alias::new("self_attn.k_proj", "attn_k").interleaved(head_dim),
        Alias::new("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ]
}

/// Tells the loader the file's names, and returns its settings as a `config.json`.
pub fn adapt(gguf: Metadata, loader: &mut Loader) -> Result<Value> {
    gguf.architecture(&["granitemoe"])?;
    gguf.require("rope.scaling.finetuned", &[json!(true)])?;
    let mut config = gguf.config("granitemoe")?;
    let head_dim = gguf.add_attention(&mut config)?;
    config["num_local_experts"] = gguf.size("expert_count")?.into();
    gguf.copy(&mut config, &FACTORS);
    loader.alias(&aliases(head_dim));
    Ok(config)
}

impl Convertible for GraniteMoe {
    fn mapping(config: &Value, loader: &mut Loader) -> Result<Mapping> {
        let mut config = loader.hub_config(config, adapt)?;
        config["architectures"] = json!(["GraniteMoeForCausalLM"]);
        let aliases = aliases(AttentionConfig::from_json(&config, None)?.head_dim);
        let [_, (gate_up, _), (down, _)] = NAMES;
        Ok(Mapping::new(config, aliases.into(), Some([gate_up, down])))
    }

    fn arrange(_: &Value, tensors: Named, _: Format) -> Result<Named> {
        let published = |name: String| NAMES.iter().fold(name, |name, (old, new)| name.replace(new, old));
        Ok(tensors.into_iter().map(|(name, values)| (published(name), values)).collect())
    }

    fn settings(config: &Value) -> Result<Settings> {
        let mut settings = Settings::new("granitemoe", &DecoderConfig::from_json(config)?);
        let own = Config::from_json(config)?;
        settings.add_attention(&AttentionConfig::from_json(config, None)?);
        settings.set("feed_forward_length", own.intermediate_size);
        settings.set("expert_count", own.num_local_experts);
        settings.set("expert_used_count", own.num_experts_per_tok);
        for (hub, file) in FACTORS {
            settings.set(file, config[hub].as_f64().unwrap_or(1.0) as f32);
        }
        Ok(settings)
    }
}

use burn_moe_common::Result;
use burn_moe_common::config::{check, check_range, check_size, parse, require, require_whole_rotation};
use serde::Deserialize;
use serde_json::Value;

/// What `granitemoe` adds to a decoder's settings.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub num_local_experts: usize,
    pub num_experts_per_tok: usize,
    /// The width of an expert.
    pub intermediate_size: usize,
    #[serde(default = "one")]
    pub embedding_multiplier: f32,
    /// The scale of attention scores before the softmax.
    #[serde(default = "one")]
    pub attention_multiplier: f32,
    #[serde(default = "one")]
    pub residual_multiplier: f32,
    /// The divisor of the LM head's logits.
    #[serde(default = "one")]
    pub logits_scaling: f32,
}

fn one() -> f32 {
    1.0
}

impl Config {
    pub fn from_json(config: &Value) -> Result<Self> {
        require(config, "model_type", "granitemoe")?;
        require_whole_rotation(config)?;
        let config: Self = parse(config)?;
        check_size("num_local_experts", config.num_local_experts)?;
        check_size("intermediate_size", config.intermediate_size)?;
        check_range("num_experts_per_tok", config.num_experts_per_tok, config.num_local_experts)?;
        let factors = [
            ("embedding_multiplier", config.embedding_multiplier),
            ("attention_multiplier", config.attention_multiplier),
            ("residual_multiplier", config.residual_multiplier),
            ("logits_scaling", config.logits_scaling),
        ];
        for (key, factor) in factors {
            check(factor.is_normal(), || format!("{key} is {factor}, but must be finite and not zero"))?;
        }
        Ok(config)
    }
}

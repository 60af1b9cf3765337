use burn_moe_common::config::{
    AttentionConfig, DecoderConfig, check, check_range, check_size, parse, require, require_whole_rotation,
    rope_setting_or, setting,
};
use burn_moe_common::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::Qwen3;

/// The settings of a Qwen3 or Qwen3.5 model, dense or MoE.
#[derive(Clone, Debug)]
pub struct Config {
    pub decoder: DecoderConfig,
    pub attention: AttentionConfig,
    /// The sizes of the Gated DeltaNet (linear attention) layers. Only Qwen3.5 has them, and with them gated attention
    /// and zero-centred norms.
    pub delta_net: Option<DeltaNetConfig>,
    /// Whether the settings sit under `text_config`, as they do beside a vision model.
    pub nested: bool,
    layer_types: Vec<LayerType>,
    intermediate_size: Option<usize>,
    sparse: Option<Sparse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    LinearAttention,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct DeltaNetConfig {
    pub linear_num_key_heads: usize,
    pub linear_num_value_heads: usize,
    pub linear_key_head_dim: usize,
    pub linear_value_head_dim: usize,
    pub linear_conv_kernel_dim: usize,
}

/// The settings that the MoE models add. The defaults are transformers'.
#[derive(Clone, Debug, Deserialize)]
pub struct Sparse {
    #[serde(alias = "num_local_experts")]
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub shared_expert_intermediate_size: Option<usize>,
    #[serde(default)]
    pub norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

pub enum Block<'a> {
    Dense(usize),
    Sparse(&'a Sparse),
}

#[derive(Deserialize)]
struct Layers {
    layer_types: Option<Vec<LayerType>>,
    full_attention_interval: Option<usize>,
    intermediate_size: Option<usize>,
}

impl Config {
    pub fn from_json(outer: &Value) -> Result<Self> {
        let model_type = outer["model_type"].as_str().filter(|name| Qwen3::MODEL_TYPES.contains(name));
        let model_type = model_type
            .ok_or_else(|| Error::Config(format!("model_type is {}, not a Qwen3 one", outer["model_type"])))?;
        let (hybrid, moe) = (model_type.starts_with("qwen3_5"), model_type.contains("moe"));

        let nested = setting(outer, "text_config").filter(|text| text.is_object());
        let mut config = nested.unwrap_or(outer).clone();
        // These describe the whole checkpoint, and may stand only at the top.
        for key in ["tie_word_embeddings", "quantization_config"] {
            if let Some(value) = setting(outer, key) {
                config[key] = value.clone();
            }
        }
        if hybrid {
            require(&config, "attn_output_gate", true)?;
            require(&config, "mamba_ssm_dtype", "float32")?;
            let rotated_share = rope_setting_or(&config, "partial_rotary_factor", 0.25)?;
            config["partial_rotary_factor"] = rotated_share.into();
        } else {
            require_whole_rotation(&config)?;
        }

        let mut decoder = DecoderConfig::from_json(&config)?;
        let default_head_dim = if hybrid { Some(256) } else { (!moe).then_some(128) };
        let layers = parse::<Layers>(&config)?;
        layers.intermediate_size.map(|width| check_size("intermediate_size", width)).transpose()?;
        Ok(Self {
            attention: AttentionConfig::with_yarn(&config, default_head_dim, &mut decoder)?,
            delta_net: hybrid.then(|| DeltaNetConfig::from_json(&config)).transpose()?,
            nested: nested.is_some(),
            intermediate_size: layers.intermediate_size,
            layer_types: layers.types(decoder.num_hidden_layers, hybrid)?,
            sparse: moe.then(|| Sparse::from_json(&config, hybrid)).transpose()?,
            decoder,
        })
    }

    /// The Gated DeltaNet settings if `layer` has linear attention, and `None` if it has full attention.
    pub fn delta_net_at(&self, layer: usize) -> Option<DeltaNetConfig> {
        self.delta_net.filter(|_| self.layer_types[layer] == LayerType::LinearAttention)
    }

    pub fn block_at(&self, layer: usize) -> Result<Block<'_>> {
        let sparse = self.sparse.as_ref().filter(|sparse| {
            (layer + 1).is_multiple_of(sparse.decoder_sparse_step.unwrap_or(1))
                && !sparse.mlp_only_layers.iter().flatten().any(|&dense| dense == layer)
        });
        let block = sparse.map(Block::Sparse).or(self.intermediate_size.map(Block::Dense));
        block.ok_or_else(|| Error::Config("missing field `intermediate_size`".into()))
    }
}

impl Layers {
    fn types(self, count: usize, hybrid: bool) -> Result<Vec<LayerType>> {
        let interval = if hybrid { self.full_attention_interval.unwrap_or(4) } else { 1 };
        check_size("full_attention_interval", interval)?;
        let by_interval = |layer: usize| {
            if layer.is_multiple_of(interval) { LayerType::FullAttention } else { LayerType::LinearAttention }
        };
        let types = self.layer_types.unwrap_or_else(|| (1..=count).map(by_interval).collect());
        check(types.len() == count, || format!("layer_types has {} entries for {count} layers", types.len()))?;
        check(hybrid || !types.contains(&LayerType::LinearAttention), || {
            "layer_types has linear_attention, which only Qwen3.5 supports".into()
        })?;
        Ok(types)
    }
}

impl DeltaNetConfig {
    pub fn from_json(config: &Value) -> Result<Self> {
        let sizes: Self = parse(config)?;
        let keys = sizes.linear_num_key_heads;
        let values = sizes.linear_num_value_heads;
        let taps = sizes.linear_conv_kernel_dim;
        check_size("linear_num_value_heads", values)?;
        check_size("linear_key_head_dim", sizes.linear_key_head_dim)?;
        check_size("linear_value_head_dim", sizes.linear_value_head_dim)?;
        check((2..=16).contains(&taps), || format!("linear_conv_kernel_dim is {taps}, but must be from 2 to 16"))?;
        check(values.is_multiple_of(keys), || {
            format!("linear_num_value_heads ({values}) is not a multiple of linear_num_key_heads ({keys})")
        })?;
        Ok(sizes)
    }

    /// The width of all value heads together.
    pub fn values(&self) -> usize {
        self.linear_num_value_heads * self.linear_value_head_dim
    }

    /// The width of all queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.linear_num_key_heads * self.linear_key_head_dim + self.values()
    }
}

impl Sparse {
    fn from_json(config: &Value, hybrid: bool) -> Result<Self> {
        let mut sparse: Self = parse(config)?;
        check_size("num_experts", sparse.num_experts)?;
        check_size("moe_intermediate_size", sparse.moe_intermediate_size)?;
        check_size("decoder_sparse_step", sparse.decoder_sparse_step.unwrap_or(1))?;
        check_range("num_experts_per_tok", sparse.num_experts_per_tok, sparse.num_experts)?;
        if hybrid {
            // Qwen3.5 always renormalises, and has a shared expert in every layer.
            require(config, "norm_topk_prob", true)?;
            require(config, "decoder_sparse_step", 1)?;
            require(config, "mlp_only_layers", Value::Array(Vec::new()))?;
            check_size("shared_expert_intermediate_size", sparse.shared_expert_intermediate_size.unwrap_or(0))?;
            sparse.norm_topk_prob = true;
        } else {
            require(config, "shared_expert_intermediate_size", 0)?;
            sparse.shared_expert_intermediate_size = None;
        }
        Ok(sparse)
    }
}

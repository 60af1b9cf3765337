use burn_moe_common::Result;
use burn_moe_common::config::{
    DecoderConfig, Yarn, check, check_range, check_size, parse, refuse_null, require, require_whole_rotation,
    rope_theta, rotary_frequencies,
};
use burn_moe_rocm::Router;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Config {
    pub decoder: DecoderConfig,
    pub attention: Latent,
    pub blocks: Blocks,
    pub yarn: Option<Yarn>,
    rope_theta: f32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Latent {
    pub num_attention_heads: usize,
    /// The rank of the compressed queries. `None` where they are not compressed, as in V2-Lite.
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Blocks {
    pub intermediate_size: usize,
    #[serde(default)]
    pub first_k_dense_replace: usize,
    pub n_routed_experts: usize,
    pub n_shared_experts: Option<usize>,
    pub moe_intermediate_size: usize,
    num_experts_per_tok: usize,
    routed_scaling_factor: Option<f32>,
    topk_method: Option<TopKMethod>,
    n_group: Option<usize>,
    topk_group: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TopKMethod {
    Greedy,
    GroupLimitedGreedy,
}

impl Config {
    pub fn from_json(config: &Value) -> Result<Self> {
        require(config, "model_type", "deepseek_v2")?;
        require(config, "scoring_func", "softmax")?;
        // DeepSeek's code and transformers disagree on what other values of these two mean.
        require(config, "norm_topk_prob", false)?;
        require(config, "moe_layer_freq", 1)?;
        require_whole_rotation(config)?;
        refuse_null(config, "routed_scaling_factor")?;
        refuse_null(config, "topk_method")?;

        let (attention, blocks): (Latent, Blocks) = (parse(config)?, parse(config)?);
        require(config, "num_key_value_heads", attention.num_attention_heads)?;
        let sizes = [
            ("num_attention_heads", attention.num_attention_heads),
            ("q_lora_rank", attention.q_lora_rank.unwrap_or(1)),
            ("kv_lora_rank", attention.kv_lora_rank),
            ("qk_nope_head_dim", attention.qk_nope_head_dim),
            ("qk_rope_head_dim", attention.qk_rope_head_dim),
            ("v_head_dim", attention.v_head_dim),
            ("intermediate_size", blocks.intermediate_size),
            ("n_routed_experts", blocks.n_routed_experts),
            ("n_shared_experts", blocks.n_shared_experts.unwrap_or(1).max(1)),
            ("moe_intermediate_size", blocks.moe_intermediate_size),
        ];
        sizes.into_iter().try_for_each(|(key, size)| check_size(key, size))?;
        check(attention.qk_rope_head_dim.is_multiple_of(2), || {
            format!("qk_rope_head_dim ({}) is odd", attention.qk_rope_head_dim)
        })?;

        let experts = blocks.n_routed_experts;
        let [groups, kept] = blocks.groups();
        check(experts.is_multiple_of(groups), || {
            format!("n_routed_experts ({experts}) is not a multiple of n_group ({groups})")
        })?;
        check_range("topk_group", kept, groups)?;
        check_range("num_experts_per_tok", blocks.num_experts_per_tok, experts / groups * kept)?;

        Ok(Self {
            decoder: DecoderConfig::from_json(config)?,
            attention,
            blocks,
            yarn: Yarn::from_json(config)?,
            rope_theta: rope_theta(config)?,
        })
    }

    pub fn frequencies(&self) -> Vec<f32> {
        let theta = self.rope_theta;
        let rotated = self.attention.qk_rope_head_dim;
        self.yarn.map_or_else(|| rotary_frequencies(theta, rotated), |yarn| yarn.frequencies(theta, rotated))
    }

    /// The scale of attention scores: `1 / sqrt(width)` times YaRN's factor. The width is that of a head as it was
    /// trained, not that of the latent KV cache.
    pub fn softmax_scale(&self) -> f32 {
        let width = self.attention.qk_nope_head_dim + self.attention.qk_rope_head_dim;
        self.yarn.map_or(1.0, |yarn| yarn.score_factor()) / (width as f32).sqrt()
    }
}

impl Blocks {
    /// `[n_group, topk_group]`: the groups of experts, and how many of them a token may use.
    fn groups(&self) -> [usize; 2] {
        match self.topk_method {
            Some(TopKMethod::GroupLimitedGreedy) => [self.n_group, self.topk_group].map(|count| count.unwrap_or(0)),
            _ => [1, 1],
        }
    }

    pub fn router(&self) -> Router {
        let [groups, kept] = self.groups();
        Router::top(self.num_experts_per_tok).grouped(groups, kept).scaled(self.routed_scaling_factor.unwrap_or(1.0))
    }
}

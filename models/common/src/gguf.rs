//! Reading a GGUF file as the Hugging Face checkpoint that it was converted from: its metadata as a
//! `config.json`, and its tensors under their old names. Each architecture adds its own part of both.
//! [Conversion](crate::convert) reads the same tables in the other direction.

use serde_json::{Value, json};

use crate::config::{check, parse};
use crate::convert::Change;
use crate::{Checkpoint, Error, Result};

/// Where a GGUF file keeps one of a layer's tensors.
#[derive(Clone, Copy, Debug)]
pub struct Alias {
    hub: &'static str,
    file: &'static str,
    /// The block that the file keeps the hub's `mtp` in, if that is what this alias says.
    draft_block: Option<usize>,
    pub(crate) rows: Rows,
    pub(crate) change: Change,
}

/// Which of a stored tensor's rows an [`Alias`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rows {
    All,
    Part { first: usize, total: usize },
    Interleaved { head_dim: usize },
}

impl Alias {
    /// Maps the hub's `model.layers.N.{hub}` to GGUF's `blk.N.{file}`, with `.weight` after both or neither.
    pub const fn new(hub: &'static str, file: &'static str) -> Self {
        Self { hub, file, draft_block: None, rows: Rows::All, change: Change::NONE }
    }

    /// Maps the hub's draft head to `blk.{block}`: `mtp.layers.0.{name}` as a layer's `name`, and its other tensors by
    /// aliases of their whole names.
    pub const fn draft_head(block: usize) -> Self {
        Self { draft_block: Some(block), ..Self::new("", "") }
    }

    /// Marks the hub's tensor as a slice of a fused GGUF tensor: it starts at row `first` of that one's `total` rows.
    #[must_use]
    pub fn part(self, first: usize, total: usize) -> Self {
        Self { rows: Rows::Part { first, total }, ..self }
    }

    /// Marks a projection as permuted for interleaved RoPE: the GGUF file alternates the rows of
    /// each head's two halves.
    #[must_use]
    pub fn interleaved(self, head_dim: usize) -> Self {
        Self { rows: Rows::Interleaved { head_dim }, ..self }
    }

    /// Records how the GGUF file's values differ from the hub's. The loader hands them to the model as they are.
    #[must_use]
    pub fn changed(self, change: Change) -> Self {
        Self { change, ..self }
    }
}

const OUTSIDE_LAYERS: [Alias; 3] = [
    Alias::new("model.embed_tokens", "token_embd"),
    Alias::new("model.norm", "output_norm"),
    Alias::new("lm_head", "output"),
];

/// The aliases within a layer that all architectures share. Unlike any hub checkpoint, a file may hold gate
/// and up as two stacks.
const SHARED: [Alias; 14] = [
    Alias::new("input_layernorm", "attn_norm"),
    Alias::new("post_attention_layernorm", "ffn_norm"),
    Alias::new("self_attn.q_proj", "attn_q"),
    Alias::new("self_attn.k_proj", "attn_k"),
    Alias::new("self_attn.v_proj", "attn_v"),
    Alias::new("self_attn.o_proj", "attn_output"),
    Alias::new("mlp.gate_proj", "ffn_gate"),
    Alias::new("mlp.up_proj", "ffn_up"),
    Alias::new("mlp.down_proj", "ffn_down"),
    Alias::new("mlp.gate", "ffn_gate_inp"),
    Alias::new("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    Alias::new("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    Alias::new("mlp.experts.up_proj", "ffn_up_exps.weight"),
    Alias::new("mlp.experts.down_proj", "ffn_down_exps.weight"),
];

/// YaRN's settings, as pairs of a key in `rope_scaling` and the file's.
pub const YARN_KEYS: [(&str, &str); 4] = [
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
];

/// The names that a GGUF file may have for the hub's tensor `name`, with the architecture's `own` aliases first.
pub(crate) fn candidates(name: &str, own: &[Alias]) -> Vec<(String, Alias)> {
    let (stem, suffix) = name.strip_suffix(".weight").map_or((name, ""), |stem| (stem, ".weight"));
    let (prefix, stem, tables) = match stem.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, stem)) => (format!("blk.{layer}."), stem, [own, &SHARED]),
        None if let Some(block) =
            own.iter().find_map(|alias| alias.draft_block).filter(|_| stem.starts_with("mtp.")) =>
        {
            (format!("blk.{block}."), stem.trim_start_matches("mtp.layers.0."), [own, &SHARED])
        }
        None => (String::new(), stem, [own, &OUTSIDE_LAYERS]),
    };
    let aliases = tables.into_iter().flatten().filter(|alias| alias.hub == stem);
    aliases.map(|alias| (format!("{prefix}{}{suffix}", alias.file), *alias)).collect()
}

/// A GGUF file's settings. Keys are given without the architecture's prefix.
#[derive(Clone, Copy, Debug)]
pub struct Metadata<'a> {
    checkpoint: &'a Checkpoint,
    architecture: &'a str,
}

impl<'a> Metadata<'a> {
    pub(crate) fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, architecture: checkpoint.config()["general.architecture"].as_str().unwrap_or_default() }
    }

    /// `general.architecture`, which must be one of `known`.
    pub fn architecture(&self, known: &[&str]) -> Result<&'a str> {
        let found = self.architecture;
        check(known.contains(&found), || format!("general.architecture is {found:?}, not {}", known.join(" or ")))?;
        Ok(found)
    }

    /// The value of `{architecture}.{key}`, or null if the file has none.
    pub fn get(&self, key: &str) -> &'a Value {
        &self.checkpoint.config()[format!("{}.{key}", self.architecture)]
    }

    /// Reads `key` as a count. It is an error if the file lacks it.
    pub fn size(&self, key: &str) -> Result<usize> {
        let missing = |_| Error::Config(format!("{}.{key} is {}, not a count", self.architecture, self.get(key)));
        parse::<u32>(self.get(key)).map(|size| size as usize).map_err(missing)
    }

    /// Reads `key` as a count, or returns `absent` if the file lacks it.
    pub fn size_or(&self, key: &str, absent: usize) -> Result<usize> {
        if self.get(key).is_null() { Ok(absent) } else { self.size(key) }
    }

    /// Refuses a setting by name, unless it is absent or one of `supported`.
    pub fn require(&self, key: &str, supported: &[Value]) -> Result<()> {
        let found = self.get(key);
        let same = |other: &Value| other == found || other.is_number() && other.as_f64() == found.as_f64();
        check(found.is_null() || supported.iter().any(same), || {
            format!("{}.{key} = {found} is not supported", self.architecture)
        })
    }

    /// Whether the file has a tensor with this GGUF name, such as `output.weight`.
    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensor(name).is_some()
    }

    /// Adds the settings that the file has to `config`, from pairs of a hub key and the file's.
    pub fn copy(&self, config: &mut Value, keys: &[(&str, &str)]) {
        for (hub, file) in keys.iter().filter(|(_, file)| !self.get(file).is_null()) {
            config[hub] = self.get(file).clone();
        }
    }

    /// The settings that every decoder has, under their hub names. Multi-token prediction (draft) layers are left out
    /// of `num_hidden_layers`.
    pub fn config(&self, model_type: &str) -> Result<Value> {
        self.require("attention.causal", &[json!(true)])?;
        self.require("attention.sliding_window", &[json!(0)])?;
        self.require("expert_gating_func", &[json!(0), json!(1)])?;
        self.require("rope.scaling.attn_factor", &[json!(1)])?;
        self.require("rope.scaling.yarn_attn_factor", &[])?;
        // A factor with no type means linear scaling.
        if self.get("rope.scaling.type").is_null() {
            self.require("rope.scaling.factor", &[json!(0), json!(1)])?;
        }
        let table = self.checkpoint.tensor("token_embd.weight").and_then(|table| table.shape.first());
        let mut config = json!({
            "model_type": model_type,
            "vocab_size": table.ok_or_else(|| Error::Config("the tensor token_embd.weight is missing".into()))?,
            "tie_word_embeddings": !self.has("output.weight"),
            "hidden_size": self.size("embedding_length")?,
            "num_hidden_layers": self.size("block_count")?.saturating_sub(self.size_or("nextn_predict_layers", 0)?),
            "max_position_embeddings": self.size("context_length")?,
            "num_attention_heads": self.size("attention.head_count")?,
        });
        let keys = [
            ("intermediate_size", "feed_forward_length"),
            ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
            ("rope_theta", "rope.freq_base"),
            ("num_experts_per_tok", "expert_used_count"),
            ("moe_intermediate_size", "expert_feed_forward_length"),
        ];
        self.copy(&mut config, &keys);
        // Ollama's way to say that no layer is dense.
        if config["intermediate_size"] == 0 {
            config.as_object_mut().map(|settings| settings.remove("intermediate_size"));
        }
        Ok(config)
    }

    /// Adds the settings of grouped-query attention to `config`, and returns the width of a head.
    pub fn add_attention(&self, config: &mut Value) -> Result<usize> {
        self.require("rope.scaling.type", &[json!("none"), json!("yarn")])?;
        if self.get("rope.scaling.type") == "yarn" {
            self.require("rope.scaling.yarn_log_multiplier", &[json!(0)])?;
            config["rope_scaling"] = json!({ "rope_type": "yarn" });
            self.copy(&mut config["rope_scaling"], &YARN_KEYS);
        }
        let heads = self.size("attention.head_count")?;
        let head_dim = self.size_or("attention.key_length", self.size("embedding_length")? / heads.max(1))?;
        self.require("attention.value_length", &[json!(head_dim)])?;
        config["head_dim"] = head_dim.into();
        config["num_key_value_heads"] = self.kv_heads()?.unwrap_or(heads).into();
        config["partial_rotary_factor"] =
            (self.size_or("rope.dimension_count", head_dim)? as f64 / head_dim as f64).into();
        Ok(head_dim)
    }

    /// Ollama lists them by layer, with 0 for a layer that has no attention.
    fn kv_heads(&self) -> Result<Option<usize>> {
        const KEY: &str = "attention.head_count_kv";
        let Some(layers) = self.get(KEY).as_array() else {
            return (!self.get(KEY).is_null()).then(|| self.size(KEY)).transpose();
        };
        let mut counts: Vec<Option<u64>> = layers.iter().map(Value::as_u64).filter(|&count| count != Some(0)).collect();
        counts.dedup();
        match counts[..] {
            [Some(count)] => Ok(Some(count as usize)),
            _ => Err(Error::Config(format!("{}.{KEY} must be one count for all attention layers", self.architecture))),
        }
    }
}

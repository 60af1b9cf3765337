//! Writing an architecture's GGUF metadata, which [`Metadata`](crate::gguf::Metadata) reads.

use burn_moe_checkpoint::Setting;

use crate::config::{AttentionConfig, DecoderConfig};

/// A GGUF file's settings for one architecture. Keys are given without its prefix.
#[derive(Clone, Debug)]
pub struct Settings {
    architecture: String,
    pub(super) entries: Vec<(String, Setting)>,
    pub(super) notes: Vec<String>,
    pub(super) misread: Vec<String>,
}

impl Settings {
    /// Starts the metadata of `architecture` with the settings that every decoder has.
    pub fn new(architecture: &str, decoder: &DecoderConfig) -> Self {
        let entries = vec![("general.architecture".to_owned(), Setting::from(architecture))];
        let mut settings =
            Self { architecture: architecture.to_owned(), entries, notes: Vec::new(), misread: Vec::new() };
        settings.set("vocab_size", decoder.vocab_size);
        settings.set("embedding_length", decoder.hidden_size);
        settings.set("block_count", decoder.num_hidden_layers);
        settings.set("context_length", decoder.max_position_embeddings);
        settings.set("attention.layer_norm_rms_epsilon", decoder.rms_norm_eps);
        settings
    }

    /// Sets `{architecture}.{key}`.
    pub fn set(&mut self, key: &str, value: impl Into<Setting>) {
        let key = format!("{}.{key}", self.architecture);
        self.entries.retain(|(other, _)| *other != key);
        self.entries.push((key, value.into()));
    }

    /// Adds the head counts, head widths and RoPE settings of grouped-query attention.
    pub fn add_attention(&mut self, attention: &AttentionConfig) {
        self.set("attention.head_count", attention.num_attention_heads);
        self.set("attention.head_count_kv", attention.num_key_value_heads);
        self.set("attention.key_length", attention.head_dim);
        self.set("attention.value_length", attention.head_dim);
        self.set("rope.dimension_count", 2 * attention.frequencies().len());
        self.set("rope.freq_base", attention.rope_theta);
        let Some(yarn) = attention.yarn else { return };
        self.set("rope.scaling.type", "yarn");
        self.set("rope.scaling.factor", yarn.factor as f32);
        self.set("rope.scaling.original_context_length", yarn.original_max_position_embeddings.unwrap_or(0.0) as usize);
        for (key, stated, usual) in [("beta_fast", yarn.beta_fast, 32.0), ("beta_slow", yarn.beta_slow, 1.0)] {
            if let Some(beta) = stated.filter(|&beta| beta != usual) {
                self.set(&format!("rope.scaling.yarn_{key}"), beta as f32);
                self.misread_by_llama_cpp(&format!("YaRN's {key} = {beta}"));
            }
        }
    }

    /// Warns of something that llama.cpp refuses to load, or computes in its own way whoever wrote the file.
    pub fn beyond_llama_cpp(&mut self, what: &str) {
        self.notes.push(format!("llama.cpp does not support {what}, so only burn-moe runs this file as it should"));
    }

    /// Names a setting that llama.cpp ignores, so that it would run another model without complaint. The file is then
    /// written only for a user who asks for one that only burn-moe reads rightly.
    pub fn misread_by_llama_cpp(&mut self, setting: &str) {
        self.misread.push(setting.to_owned());
    }
}

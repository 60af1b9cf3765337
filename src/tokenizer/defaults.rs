//! What a model's files say about generating: how to sample, and where a text ends.

use std::path::Path;

use burn_moe_checkpoint::one_line;
use burn_moe_common::Result;
use burn_moe_common::config::{check, read};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Tokenizer;
use crate::Sampling;

/// The settings of transformers that change its output and are not applied here, each with the number that turns it
/// off, if one does. Those that only tune another of these, such as `length_penalty` for beams, are left out.
const NOT_APPLIED: &[(&str, Option<f64>)] = &[
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    // Older versions of transformers wrote their default of 20 into every file.
    ("max_length", Some(20.0)),
    ("max_new_tokens", None),
    ("max_time", None),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("num_beams", Some(1.0)),
    ("num_return_sequences", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("sequence_bias", None),
    ("token_healing", None),
    ("top_h", None),
    ("typical_p", Some(1.0)),
    ("watermarking_config", None),
];

/// The settings of llama.cpp that a GGUF file may hold and that are not applied here, each with the number that turns
/// it off, if one does.
const NOT_APPLIED_IN_GGUF: &[(&str, Option<f64>)] = &[
    ("general.sampling.mirostat", Some(0.0)),
    ("general.sampling.penalty_last_n", Some(-1.0)),
    ("general.sampling.sequence", None),
    ("general.sampling.xtc_probability", Some(0.0)),
];

/// A model's own settings for generation.
#[derive(Clone)]
pub struct Defaults {
    sampling: Sampling,
    chat_sampling: Sampling,
    stop_strings: Vec<String>,
}

impl Tokenizer {
    /// The sampling that `generation_config.json` or a GGUF file's `general.sampling` asks for, or else greedy.
    pub fn sampling(&self) -> &Sampling {
        &self.defaults.sampling
    }

    /// The sampling for replies in a chat. It is [`sampling`](Self::sampling), except that a Qwen GGUF file that names
    /// no temperature or filter gets its family's published settings: greedy decoding makes these models repeat
    /// themselves without end.
    pub fn chat_sampling(&self) -> &Sampling {
        &self.defaults.chat_sampling
    }

    /// The `stop_strings` of `generation_config.json`, for [`TextStream::until`](crate::TextStream::until).
    pub fn stop_strings(&self) -> &[String] {
        &self.defaults.stop_strings
    }
}

impl Defaults {
    /// The defaults and the end tokens of `folder`, from its `config.json` and its `generation_config.json`, each of
    /// which is null if it is absent.
    pub fn of_folder(folder: &Path, model: &Value, generation: &Value) -> Result<(Self, Vec<u32>)> {
        let files = [(folder.join("config.json"), model), (folder.join("generation_config.json"), generation)];
        // The files often disagree, and text must end at any token that one of them names.
        let mut ends = Vec::new();
        for (file, config) in &files {
            ends.extend(end_tokens(config).map_err(|error| error.in_file(file))?);
        }
        // As in transformers, config.json stands in for a generation_config.json that is absent.
        let (file, config) = &files[usize::from(!generation.is_null())];
        let defaults = Self::of_generation_config(config).map_err(|error| error.in_file(file))?;
        warn_of(NOT_APPLIED, config, file);
        Ok((defaults, ends))
    }

    /// The defaults in a `generation_config.json`. As in transformers, decoding is greedy unless it says `do_sample`.
    fn of_generation_config(config: &Value) -> Result<Self> {
        let off = Sampling::default();
        let temperature = read::<f32>(config, "temperature")?.unwrap_or(1.0);
        let sampling = Sampling {
            temperature: if read::<bool>(config, "do_sample")? == Some(true) { temperature } else { 0.0 },
            top_k: top_k(config, "top_k")?.unwrap_or(off.top_k),
            top_p: read(config, "top_p")?.unwrap_or(off.top_p),
            min_p: read(config, "min_p")?.unwrap_or(off.min_p),
            repetition_penalty: read(config, "repetition_penalty")?.unwrap_or(off.repetition_penalty),
            presence_penalty: read(config, "presence_penalty")?.unwrap_or(off.presence_penalty),
            frequency_penalty: read(config, "frequency_penalty")?.unwrap_or(off.frequency_penalty),
            suppress_tokens: one_or_many(config, "suppress_tokens")?,
            no_repeat_ngram_size: read(config, "no_repeat_ngram_size")?.unwrap_or(off.no_repeat_ngram_size),
            logit_bias: Vec::new(),
            seed: None,
        };
        Ok(Self { chat_sampling: sampling.clone(), sampling, stop_strings: one_or_many(config, "stop_strings")? })
    }

    /// The defaults in the metadata of the GGUF file `file`. It has no `do_sample`, and samples if it names a
    /// temperature or a filter.
    pub fn of_gguf(metadata: &Value, file: &Path) -> Result<Self> {
        let off = Sampling::default();
        let temperature = read::<f32>(metadata, "general.sampling.temp")?;
        let top_k = top_k(metadata, "general.sampling.top_k")?;
        let top_p = read::<f32>(metadata, "general.sampling.top_p")?;
        let min_p = read::<f32>(metadata, "general.sampling.min_p")?;
        let stated = temperature.is_some() || top_k.is_some() || top_p.is_some() || min_p.is_some();
        let sampling = Sampling {
            temperature: temperature.unwrap_or(if stated { 1.0 } else { 0.0 }),
            top_k: top_k.unwrap_or(off.top_k),
            top_p: top_p.unwrap_or(off.top_p),
            min_p: min_p.unwrap_or(off.min_p),
            repetition_penalty: read(metadata, "general.sampling.penalty_repeat")?.unwrap_or(off.repetition_penalty),
            // GGUF has no keys for three of these, so only files that burn-moe wrote hold them.
            presence_penalty: read(metadata, "burn_moe.presence_penalty")?.unwrap_or(off.presence_penalty),
            frequency_penalty: read(metadata, "burn_moe.frequency_penalty")?.unwrap_or(off.frequency_penalty),
            suppress_tokens: one_or_many(metadata, "tokenizer.ggml.suppress_tokens")?,
            no_repeat_ngram_size: read(metadata, "burn_moe.no_repeat_ngram_size")?.unwrap_or(off.no_repeat_ngram_size),
            logit_bias: Vec::new(),
            seed: None,
        };
        // From Qwen's model cards, for thinking mode.
        let published = |temperature: f32| Sampling { temperature, top_k: 20, top_p: 0.95, ..sampling.clone() };
        let chat_sampling = match metadata["general.architecture"].as_str() {
            Some("qwen3" | "qwen3moe") if !stated => published(0.6),
            Some("qwen35" | "qwen35moe") if !stated => published(1.0),
            _ => sampling.clone(),
        };
        warn_of(NOT_APPLIED_IN_GGUF, metadata, file);
        Ok(Self { sampling, chat_sampling, stop_strings: one_or_many(metadata, "burn_moe.stop_strings")? })
    }
}

/// The ids in `eos_token_id`, at the top and under `text_config`. Some files write -1 for none.
fn end_tokens(config: &Value) -> Result<Vec<u32>> {
    check(config.is_object() || config.is_null(), || "the file is not a JSON object".into())?;
    let mut ids = one_or_many::<i32>(config, "eos_token_id")?;
    ids.extend(one_or_many::<i32>(&config["text_config"], "eos_token_id")?);
    Ok(ids.into_iter().filter_map(|id| u32::try_from(id).ok()).collect())
}

/// Reads a top-k setting. Files that were written for vLLM or llama.cpp turn it off with -1, which becomes 0.
fn top_k(config: &Value, key: &str) -> Result<Option<usize>> {
    Ok(read::<i64>(config, key)?.map(|count| count.max(0) as usize))
}

/// A setting that is one value or a list of them.
pub fn one_or_many<T: DeserializeOwned>(config: &Value, key: &str) -> Result<Vec<T>> {
    if config[key].is_array() {
        Ok(read::<Vec<T>>(config, key)?.unwrap_or_default())
    } else {
        Ok(read::<T>(config, key)?.into_iter().collect())
    }
}

/// Names each of `settings` that `config` turns on.
fn warn_of(settings: &[(&str, Option<f64>)], config: &Value, file: &Path) {
    for &(key, off) in settings {
        let is_on = match &config[key] {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Number(number) => number.as_f64() != off,
            _ => true,
        };
        if is_on {
            let value = one_line(&config[key]);
            tracing::warn!("{}: {key} = {value} is not supported, so text is generated without it", file.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of_gguf(metadata: &Value) -> Defaults {
        Defaults::of_gguf(metadata, Path::new("model.gguf")).unwrap()
    }

    #[test]
    fn both_kinds_of_file_give_the_same_sampling() {
        let expected = Sampling { temperature: 0.6, top_k: 20, top_p: 0.95, ..Sampling::default() };
        let config = json!({ "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95 });
        let metadata =
            json!({ "general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95 });
        assert_eq!(Defaults::of_generation_config(&config).unwrap().sampling, expected);
        assert_eq!(of_gguf(&metadata).sampling, expected);
        assert!(Defaults::of_generation_config(&json!({ "temperature": 0.6 })).unwrap().sampling.is_argmax());
        assert!(of_gguf(&json!({})).sampling.is_argmax());
    }

    #[test]
    fn a_qwen_file_chats_as_its_model_card_says_unless_it_has_settings_of_its_own() {
        for (architecture, temperature) in [("qwen3", 0.6), ("qwen3moe", 0.6), ("qwen35", 1.0), ("qwen35moe", 1.0)] {
            let mut metadata = json!({ "general.architecture": architecture });
            let published = Sampling { temperature, top_k: 20, top_p: 0.95, ..Sampling::default() };
            assert_eq!(of_gguf(&metadata).chat_sampling, published);
            metadata["general.sampling.temp"] = json!(0.0);
            assert!(of_gguf(&metadata).chat_sampling.is_argmax());
        }
    }
}

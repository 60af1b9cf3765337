//! A model's defaults for generation, between `generation_config.json` and GGUF metadata.

use burn_moe_checkpoint::{Checkpoint, Setting};
use burn_moe_common::config::read;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::metadata::{Metadata, OWN_PREFIX};
use crate::Result;
use crate::tokenizer::{one_or_many, optional_json};

const TEMPERATURE: &str = "general.sampling.temp";

/// The sampling settings, as pairs of the key in `generation_config.json` and the GGUF key. A GGUF file has no
/// `do_sample`, and samples if it has one of these.
const SAMPLING: [(&str, &str); 4] = [
    ("temperature", TEMPERATURE),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
];

/// The settings that apply to greedy decoding too, as pairs of the key in `generation_config.json` and the GGUF key.
const ALWAYS: [(&str, &str); 6] = [
    ("repetition_penalty", "general.sampling.penalty_repeat"),
    ("suppress_tokens", "tokenizer.ggml.suppress_tokens"),
    ("presence_penalty", "burn_moe.presence_penalty"),
    ("frequency_penalty", "burn_moe.frequency_penalty"),
    ("no_repeat_ngram_size", "burn_moe.no_repeat_ngram_size"),
    ("stop_strings", "burn_moe.stop_strings"),
];

/// Adds the defaults of the folder `source` to `metadata`.
pub fn add(metadata: &mut Metadata, source: &Checkpoint, notes: &mut Vec<String>) -> Result<()> {
    const NAME: &str = "generation_config.json";
    let generation = optional_json(source.path(), NAME)?;
    // As in transformers, config.json stands in for a generation_config.json that is absent.
    let (config, name) = if generation.is_null() { (source.config(), "config.json") } else { (&generation, NAME) };
    Ok(add_config(metadata, config, notes).map_err(|error| error.in_file(&source.path().join(name)))?)
}

fn add_config(metadata: &mut Metadata, config: &Value, notes: &mut Vec<String>) -> burn_moe_common::Result<()> {
    for (hub, file) in SAMPLING.into_iter().chain(ALWAYS) {
        let Some(setting) = setting(config, hub)? else { continue };
        if file.starts_with(OWN_PREFIX) {
            notes.push(format!("GGUF has no key for {hub}, so only burn-moe will apply the model's default"));
        }
        metadata.insert(file.into(), setting);
    }
    // The temperature stands for `do_sample`.
    let do_sample = read::<bool>(config, "do_sample")?;
    if do_sample == Some(true) {
        metadata.entry(TEMPERATURE.into()).or_insert(Setting::Number(1.0));
    } else if do_sample.is_some() || SAMPLING.iter().any(|&(_, file)| metadata.contains_key(file)) {
        metadata.insert(TEMPERATURE.into(), Setting::Number(0.0));
    }
    Ok(())
}

/// The setting `key` in the type that a GGUF file gives it. `None` if it is absent, or is off as readers assume.
fn setting(config: &Value, key: &str) -> burn_moe_common::Result<Option<Setting>> {
    Ok(match key {
        "top_k" => read::<i64>(config, key)?.map(|count| Setting::Integer(count.clamp(0, i32::MAX.into()) as i32)),
        "no_repeat_ngram_size" => read::<usize>(config, key)?.filter(|&size| size > 0).map(Setting::from),
        "presence_penalty" | "frequency_penalty" => {
            read::<f32>(config, key)?.filter(|&penalty| penalty != 0.0).map(Setting::Number)
        }
        "suppress_tokens" => list::<i32>(config, key)?.map(Setting::Integers),
        "stop_strings" => list::<String>(config, key)?.map(Setting::Texts),
        _ => read::<f32>(config, key)?.map(Setting::Number),
    })
}

/// The values of a setting, unless there are none.
fn list<T: DeserializeOwned>(config: &Value, key: &str) -> burn_moe_common::Result<Option<Vec<T>>> {
    Ok(Some(one_or_many(config, key)?).filter(|items| !items.is_empty()))
}

/// The defaults in a GGUF file's `metadata`, as a `generation_config.json` without token ids.
pub fn config(metadata: &Value) -> Value {
    let mut config = json!({});
    for (hub, file) in SAMPLING.into_iter().chain(ALWAYS).filter(|&(_, file)| !metadata[file].is_null()) {
        config[hub] = metadata[file].clone();
    }
    if metadata[TEMPERATURE].as_f64() == Some(0.0) {
        // transformers takes no temperature of 0.
        config["temperature"] = json!(1.0);
        config["do_sample"] = false.into();
    } else if SAMPLING.iter().any(|&(_, file)| !metadata[file].is_null()) {
        config["do_sample"] = true.into();
    }
    config
}

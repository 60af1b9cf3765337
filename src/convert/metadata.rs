//! A GGUF file's metadata, besides its architecture's settings.

use std::collections::BTreeMap;

use burn_moe_checkpoint::{Checkpoint, Setting};
use serde_json::Value;

use super::{WeightType, vocabulary};
use crate::Result;
use crate::tokenizer::optional_json;

/// The sampling defaults, in `generation_config.json` and in a GGUF file.
pub const SAMPLING: [(&str, &str); 5] = [
    ("temperature", TEMPERATURE),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
];
pub const TEMPERATURE: &str = "general.sampling.temp";

/// The keys that describe a file, and not its model.
const OF_THE_FILE: [&str; 2] = ["general.architecture", "general.alignment"];

pub type Metadata = BTreeMap<String, Setting>;

/// `config` is the model's `config.json`.
pub fn describe(source: &Checkpoint, config: &Value, kind: WeightType, notes: &mut Vec<String>) -> Result<Metadata> {
    let mut metadata = Metadata::from([("tokenizer.ggml.model".to_owned(), Setting::from("none"))]);
    if source.is_gguf() {
        for (key, value) in source.config().as_object().into_iter().flatten() {
            if key.starts_with("tokenizer.") || (key.starts_with("general.") && !OF_THE_FILE.contains(&key.as_str())) {
                metadata.extend(Setting::from_json(value).map(|setting| (key.clone(), setting)));
            }
        }
    } else {
        add_sampling(&mut metadata, &optional_json(source.path(), "generation_config.json")?, notes);
        if source.path().join("tokenizer.json").exists() {
            vocabulary::add(&mut metadata, source.path(), config, notes)?;
        } else {
            notes.push("the model has no tokenizer.json, so the file takes only token ids".into());
        }
    }
    metadata.insert("general.type".into(), "model".into());
    metadata.insert("general.file_type".into(), kind.file_type().into());
    metadata.insert("general.quantization_version".into(), Setting::Count(2));
    Ok(metadata)
}

fn add_sampling(metadata: &mut Metadata, generation: &Value, notes: &mut Vec<String>) {
    for key in ["presence_penalty", "frequency_penalty"] {
        if let Some(penalty) = generation[key].as_f64().filter(|&penalty| penalty != 0.0) {
            notes.push(format!("GGUF has no key for {key}, so its default of {penalty} is left out"));
        }
    }
    for (hub, file) in SAMPLING {
        if let Some(number) = generation[hub].as_f64() {
            let setting = if hub == "top_k" { Setting::Integer(number as i32) } else { Setting::Number(number as f32) };
            metadata.insert(file.into(), setting);
        }
    }
    // A file has no `do_sample`, so the temperature stands for it.
    if generation["do_sample"] == true {
        metadata.entry(TEMPERATURE.into()).or_insert(Setting::Number(1.0));
    } else if SAMPLING.iter().any(|&(_, file)| metadata.contains_key(file)) {
        metadata.insert(TEMPERATURE.into(), Setting::Number(0.0));
    }
}

//! A GGUF file's metadata, besides its architecture's settings.

use std::collections::BTreeMap;

use burn_moe_checkpoint::{Checkpoint, Setting};
use serde_json::Value;

use super::templates::Templates;
use super::{WeightType, generation, vocabulary};
use crate::Result;

/// The key prefix for settings that GGUF has no key for. Only burn-moe reads them.
pub const OWN_PREFIX: &str = "burn_moe.";

/// The keys that describe a file, and not its model.
const OF_THE_FILE: [&str; 2] = ["general.architecture", "general.alignment"];

pub type Metadata = BTreeMap<String, Setting>;

/// The general, tokenizer and sampling metadata for a GGUF file converted from `source`. `config` is the
/// model's `config.json`.
pub fn describe(source: &Checkpoint, config: &Value, kind: WeightType, notes: &mut Vec<String>) -> Result<Metadata> {
    let mut metadata = Metadata::from([("tokenizer.ggml.model".to_owned(), Setting::from("none"))]);
    if source.is_gguf() {
        for (key, value) in source.config().as_object().into_iter().flatten() {
            let is_copied = ["tokenizer.", "general.", OWN_PREFIX].iter().any(|&prefix| key.starts_with(prefix));
            if is_copied && !OF_THE_FILE.contains(&key.as_str()) {
                metadata.extend(Setting::from_json(value).map(|setting| (key.clone(), setting)));
            }
        }
    } else {
        generation::add(&mut metadata, source, notes)?;
        Templates::of_folder(source.path())?.add_to(&mut metadata);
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

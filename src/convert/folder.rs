//! Writing the files of a Hugging Face folder other than its weights.

use burn_moe_checkpoint::{Checkpoint, Destination, read_text};
use serde_json::{Value, json};

use super::templates::Templates;
use super::{WeightType, generation};
use crate::{Error, Result, Tokenizer};

/// The keys that are dropped from `config.json`: they describe the source's storage, or files that
/// are not carried over.
const STALE: [&str; 5] = ["quantization_config", "auto_map", "torch_dtype", "transformers_version", "_name_or_path"];

fn write_json(destination: &Destination, name: &str, json: &Value) -> Result<()> {
    Ok(destination.write(name, format!("{json:#}\n").as_bytes())?)
}

/// Writes `config` and the files of the tokenizer and of generation.
pub fn write(destination: &Destination, source: &Checkpoint, mut config: Value, kind: WeightType) -> Result<()> {
    if source.is_gguf() {
        from_metadata(destination, source, &mut config)?;
    } else {
        for name in Destination::COMPANIONS {
            let file = source.path().join(name);
            if file.exists() {
                destination.write(name, read_text(&file)?.as_bytes())?;
            }
        }
        Templates::of_files(source.path())?.write(destination)?;
    }
    if let Some(settings) = config.as_object_mut() {
        settings.retain(|key, _| !STALE.contains(&key.as_str()));
    }
    config["dtype"] = Value::from(match kind {
        WeightType::F16 => "float16",
        WeightType::Bf16 => "bfloat16",
        _ => "float32",
    });
    write_json(destination, "config.json", &config)
}

fn from_metadata(destination: &Destination, source: &Checkpoint, config: &mut Value) -> Result<()> {
    let metadata = source.config();
    let mut generation = generation::config(metadata);
    if !matches!(metadata["tokenizer.ggml.model"].as_str(), None | Some("none" | "no_vocab")) {
        let tokenizer = Tokenizer::load(source.path())?;
        let text = tokenizer.inner.to_string(false).map_err(|error| Error::Tokenizer(error.to_string()))?;
        destination.write("tokenizer.json", text.as_bytes())?;
        if let Some(template) = tokenizer.chat_template() {
            destination.write("chat_template.jinja", template.as_bytes())?;
        }
        Templates::of_gguf(metadata).write(destination)?;

        let mut settings =
            json!({ "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false });
        for (hub, file) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            let id = &metadata[format!("tokenizer.ggml.{file}_token_id")];
            if let Some(token) = id.as_u64().and_then(|id| metadata["tokenizer.ggml.tokens"].get(id as usize)) {
                settings[format!("{hub}_token")] = token.clone();
                if hub != "unk" {
                    config[format!("{hub}_token_id")] = id.clone();
                    generation[format!("{hub}_token_id")] = id.clone();
                }
            }
        }
        if !tokenizer.end_tokens().is_empty() {
            generation["eos_token_id"] = json!(tokenizer.end_tokens());
        }
        write_json(destination, "tokenizer_config.json", &settings)?;
    }
    write_json(destination, "generation_config.json", &generation)
}

//! The chat templates that a model has besides its default one, such as `tool_use`.

use std::collections::BTreeMap;
use std::path::Path;

use burn_moe_checkpoint::{Destination, Setting, read_text};
use serde_json::Value;

use super::metadata::Metadata;
use crate::tokenizer::optional_json;
use crate::{Error, Result};

/// The subfolder in which transformers saves named chat templates, each as `NAME.jinja`.
const FOLDER: &str = "additional_chat_templates";
/// What precedes a template's name in its GGUF key.
const PREFIX: &str = "tokenizer.chat_template.";

/// Templates by name.
pub struct Templates(BTreeMap<String, String>);

impl Templates {
    /// Reads the named templates of a model's folder. A file takes the place of an entry in `tokenizer_config.json`.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let mut templates = BTreeMap::new();
        let config = optional_json(folder, "tokenizer_config.json")?;
        for entry in config["chat_template"].as_array().into_iter().flatten() {
            if let Some((name, text)) = entry["name"].as_str().zip(entry["template"].as_str()) {
                templates.insert(name.to_owned(), text.to_owned());
            }
        }
        templates.extend(Self::of_files(folder)?.0);
        templates.remove("default");
        Ok(Self(templates))
    }

    /// Reads the named templates that a model's folder has as `.jinja` files.
    pub fn of_files(folder: &Path) -> Result<Self> {
        let mut templates = BTreeMap::new();
        let files = folder.join(FOLDER);
        if files.is_dir() {
            let failed = |error: std::io::Error| Error::Convert(format!("{}: {error}", files.display()));
            for entry in files.read_dir().map_err(failed)? {
                let file = entry.map_err(failed)?.path();
                if let Some(name) = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja")) {
                    templates.insert(name.to_owned(), read_text(&file)?);
                }
            }
        }
        Ok(Self(templates))
    }

    /// Reads the named templates in a GGUF file's metadata.
    pub fn of_gguf(metadata: &Value) -> Self {
        let entries = metadata.as_object().into_iter().flatten();
        let named = entries.filter_map(|(key, text)| key.strip_prefix(PREFIX).zip(text.as_str()));
        Self(named.map(|(name, text)| (name.to_owned(), text.to_owned())).collect())
    }

    /// Adds the templates to a GGUF file's metadata, with the list of their names.
    pub fn add_to(self, metadata: &mut Metadata) {
        if !self.0.is_empty() {
            metadata.insert("tokenizer.chat_templates".into(), Setting::Texts(self.0.keys().cloned().collect()));
        }
        metadata.extend(self.0.into_iter().map(|(name, text)| (format!("{PREFIX}{name}"), Setting::Text(text))));
    }

    /// Writes each template to `additional_chat_templates/NAME.jinja` in the output folder.
    pub fn write(&self, destination: &Destination) -> Result<()> {
        for (name, text) in &self.0 {
            // A name from a GGUF file could lead out of the folder.
            if name.contains(['/', '\\', ':']) {
                return Err(Error::Convert(format!("the chat template {name:?} has a name that no file can have")));
            }
            destination.write(&format!("{FOLDER}/{name}.jinja"), text.as_bytes())?;
        }
        Ok(())
    }
}

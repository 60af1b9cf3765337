mod chunks;
mod control;
mod defaults;
pub(crate) mod gguf;
mod settings;
pub(crate) mod splits;
mod stream;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use burn_moe_checkpoint::{Checkpoint, gguf_file, one_line, read_json, read_text, refuse_adapter};
use serde_json::Value;

use crate::constraint::Vocabulary;
use crate::contain::contain;
use crate::{Error, Result};
use defaults::Defaults;
#[cfg(feature = "gguf")]
pub(crate) use defaults::one_or_many;
use settings::Settings;
pub use stream::TextStream;
pub(crate) use stream::settled_length;

const CONFIG_FILE: &str = "tokenizer_config.json";

/// A model's tokenizer, and what else its files say about text: end tokens, a chat template and how to sample.
#[derive(Clone)]
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    /// A copy of this tokenizer that spells control tokens out, made when a message first holds one.
    without_controls: OnceLock<Box<Tokenizer>>,
    /// Made for the first constraint, which takes about a second for a large vocabulary.
    vocabulary: OnceLock<std::result::Result<Arc<Vocabulary>, String>>,
    /// The file that `inner` came from.
    file: PathBuf,
    end_tokens: Vec<u32>,
    /// The default chat template's Jinja source, with the file that it came from.
    pub(crate) chat_template: Option<(String, PathBuf)>,
    /// The template named `tool_use`, with its file.
    pub(crate) tool_template: Option<(String, PathBuf)>,
    /// The texts of `bos`, `eos`, `pad` and `unk`, where the files name them.
    named_tokens: Vec<(&'static str, String)>,
    defaults: Defaults,
}

/// Runs `work`, and turns its error or panic into an error that names `file`. `tokenizers` trusts its files, and panics
/// on some that contradict themselves.
fn guarded<T>(file: &Path, work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let result = contain(work).unwrap_or_else(|cause| Err(format!("the tokenizer is inconsistent: {cause}").into()));
    result.map_err(|error| Error::Tokenizer(format!("{}: {}", file.display(), one_line(&error))))
}

/// A JSON file of a folder, or null.
pub(crate) fn optional_json(folder: &Path, name: &str) -> Result<Value> {
    let file = folder.join(name);
    Ok(if file.exists() { read_json(&file)? } else { Value::Null })
}

/// The template called `name` and its file: `own_file`, or else `tokenizer_config.json`, whose contents are `config`.
fn template(folder: &Path, config: &Value, name: &str, own_file: &str) -> Result<Option<(String, PathBuf)>> {
    let file = folder.join(own_file);
    if file.exists() {
        return Ok(Some((read_text(&file)?, file)));
    }
    // The setting is the default template, or a list of named ones.
    let source = match &config["chat_template"] {
        Value::Array(all) => all.iter().find(|entry| entry["name"] == name).and_then(|it| it["template"].as_str()),
        setting => setting.as_str().filter(|_| name == "default"),
    };
    Ok(source.map(|source| (source.to_owned(), folder.join(CONFIG_FILE))))
}

impl Tokenizer {
    /// Loads `tokenizer.json` from a model's folder, or builds it from a GGUF file's metadata. It reads no weights.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut tokenizer = match gguf_file(path.as_ref())? {
            Some(file) => {
                let checkpoint = Checkpoint::open(&file)?;
                guarded(&file, || gguf::tokenizer(checkpoint.config(), &file))?
            }
            None => Self::from_folder(path.as_ref())?,
        };
        tokenizer.end_tokens.sort_unstable();
        tokenizer.end_tokens.dedup();
        Ok(tokenizer)
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let file = folder.join("tokenizer.json");
        if !file.exists() {
            refuse_adapter(folder)?;
        }
        let mut inner: tokenizers::Tokenizer = guarded(&file, || Ok(read_json(&file)))??;
        // Some files carry the settings of a training run, which would cut or pad a prompt in silence.
        guarded(&file, || inner.with_padding(None).with_truncation(None).map(drop))?;

        let optional = |name| optional_json(folder, name);
        let (defaults, mut end_tokens) =
            Defaults::of_folder(folder, &optional("config.json")?, &optional("generation_config.json")?)?;
        let settings = Settings { config: optional(CONFIG_FILE)?, older: optional("special_tokens_map.json")? };
        guarded(&folder.join(CONFIG_FILE), || settings.apply(&mut inner))?;
        end_tokens.extend(settings.named_token("eos").and_then(|token| inner.token_to_id(token)));
        Ok(Self {
            inner,
            without_controls: OnceLock::new(),
            vocabulary: OnceLock::new(),
            file,
            end_tokens,
            chat_template: template(folder, &settings.config, "default", "chat_template.jinja")?,
            tool_template: template(folder, &settings.config, "tool_use", "additional_chat_templates/tool_use.jinja")?,
            named_tokens: settings.named_tokens(),
            defaults,
        })
    }

    /// The ids of `text`. With `add_special`, also those that the model expects around a text, if any.
    ///
    /// The text of a control token becomes that token. For a conversation, use
    /// [`ChatTemplate::render_ids`](crate::chat::ChatTemplate::render_ids).
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode_chunks(text, add_special, |chunk| ids.extend_from_slice(chunk))?;
        Ok(ids)
    }

    /// The text of `ids`, special tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        // An added token is plain text. A byte-level decoder would read DeepSeek's `ü` as one stray byte.
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let literal = |id: &u32| added.get(id).map(|token| &token.content).filter(|text| !text.is_ascii());
        let runs = ids.chunk_by(|a, b| literal(a).is_none() && literal(b).is_none());
        let text = |run: &[u32]| literal(&run[0]).cloned().map_or_else(|| self.inner.decode(run, false), Ok);
        guarded(&self.file, || runs.map(text).collect())
    }

    /// Every token that the model's files name as an end of text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The model's Jinja template for conversations, if it has one.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_ref().map(|(source, _)| source.as_str())
    }

    pub(crate) fn vocabulary(&self) -> Result<Arc<Vocabulary>> {
        let made = self.vocabulary.get_or_init(|| contain(|| Vocabulary::new(self)).flatten().map(Arc::new));
        made.clone().map_err(|cause| Error::Constraint(format!("this tokenizer's text cannot be constrained: {cause}")))
    }

    pub(crate) fn named_tokens(&self) -> &[(&'static str, String)] {
        &self.named_tokens
    }
}

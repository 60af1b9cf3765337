mod defaults;
pub(crate) mod gguf;
pub(crate) mod splits;
mod stream;

use std::path::Path;

use burn_moe_checkpoint::{Checkpoint, gguf_file, one_line, read_json};
use serde_json::Value;

use crate::{Error, Result, Sampling};
pub use stream::TextStream;
pub(crate) use stream::settled_length;

/// A model's tokenizer, and what else its files say about text: end tokens, a chat template and how to sample.
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    end_tokens: Vec<u32>,
    chat_template: Option<String>,
    /// The texts of `bos`, `eos`, `pad` and `unk`, where the files name them.
    named_tokens: Vec<(&'static str, String)>,
    sampling: Sampling,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(format!("the tokenizer failed: {error}"))
}

/// The setting is one template, or a list of named ones.
fn default_template(setting: &Value) -> Option<&str> {
    match setting.as_array() {
        Some(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => setting.as_str(),
    }
}

impl Tokenizer {
    /// Loads `tokenizer.json` from a model's folder, or builds it from a GGUF file's metadata. It reads no weights.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut tokenizer = match gguf_file(path.as_ref())? {
            Some(file) => gguf::tokenizer(Checkpoint::open(&file)?.config())
                .map_err(|error| Error::Tokenizer(format!("{}: {}", file.display(), one_line(&error))))?,
            None => Self::from_folder(path.as_ref())?,
        };
        tokenizer.end_tokens.sort_unstable();
        tokenizer.end_tokens.dedup();
        Ok(tokenizer)
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let mut inner: tokenizers::Tokenizer = read_json(&folder.join("tokenizer.json"))?;
        // Some files carry the settings of a training run, which would cut or pad a prompt in silence.
        inner.with_truncation(None).map_err(failed)?.with_padding(None);

        // These files often disagree, and text must end at any token that one of them names.
        let optional = |name| if folder.join(name).exists() { read_json(&folder.join(name)) } else { Ok(Value::Null) };
        let mut end_tokens = Vec::new();
        let (model, generation) = (optional("config.json")?, optional("generation_config.json")?);
        for config in [&model, &generation] {
            for named in [&config["eos_token_id"], &config["text_config"]["eos_token_id"]] {
                let ids = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
                end_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
            }
        }
        let (config, older) = (optional("tokenizer_config.json")?, optional("special_tokens_map.json")?);
        let text_of = |name: &str| {
            let key = format!("{name}_token");
            let token = config.get(&key).or(older.get(&key))?;
            token.as_str().or(token["content"].as_str()).map(str::to_owned)
        };
        end_tokens.extend(text_of("eos").and_then(|token| inner.token_to_id(&token)));
        let named_tokens = ["bos", "eos", "pad", "unk"]
            .into_iter()
            .filter_map(|name| text_of(name).map(|text| (name, text)))
            .collect();

        let file = folder.join("chat_template.jinja");
        let unreadable = |error| Error::Tokenizer(format!("{}: {error}", file.display()));
        let apart = file.exists().then(|| std::fs::read_to_string(&file)).transpose().map_err(unreadable)?;
        let apart = apart.as_deref().map(|text| text.trim_start_matches('\u{feff}'));
        let chat_template = apart.or(default_template(&config["chat_template"])).map(str::to_owned);
        Ok(Self {
            inner,
            end_tokens,
            chat_template,
            named_tokens,
            sampling: defaults::of_generation_config(&generation),
        })
    }

    /// The ids of `text`. With `add_special`, also those that the model expects around a text, if any.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of `ids`, special tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        // An added token is plain text. A byte-level decoder would read DeepSeek's `ü` as one stray byte.
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let literal = |id: &u32| added.get(id).map(|token| &token.content).filter(|text| !text.is_ascii());
        let runs = ids.chunk_by(|a, b| literal(a).is_none() && literal(b).is_none());
        runs.map(|run| literal(&run[0]).cloned().map_or_else(|| self.inner.decode(run, false).map_err(failed), Ok))
            .collect()
    }

    /// Every token that the model's files name as an end of text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The model's Jinja template for conversations, if it has one.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_deref()
    }

    /// The sampling that `generation_config.json` or a GGUF file's `general.sampling` asks for, or else greedy.
    pub fn sampling(&self) -> &Sampling {
        &self.sampling
    }

    pub(crate) fn named_tokens(&self) -> &[(&'static str, String)] {
        &self.named_tokens
    }
}

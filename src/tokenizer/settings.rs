//! What `tokenizer_config.json` adds to `tokenizer.json`: tokens, their roles, and which go around a text.

use std::collections::BTreeMap;

use burn_moe_common::config::read;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, Encoding, Result, Token};

/// The classes of transformers that rebuild the post-processor from the settings, so that `false` removes a token.
const REBUILDING_CLASSES: [&str; 5] = ["CodeLlama", "Cohere", "GPTNeoX", "Gemma", "Llama"];

/// The contents of a folder's two files of tokenizer settings, each null if it is absent.
pub struct Settings {
    /// `tokenizer_config.json`.
    pub config: Value,
    /// `special_tokens_map.json`, where older models name their tokens.
    pub older: Value,
}

/// An entry of `added_tokens_decoder`.
#[derive(Deserialize)]
struct Entry {
    content: String,
    special: Option<bool>,
    lstrip: Option<bool>,
    rstrip: Option<bool>,
    single_word: Option<bool>,
    normalized: Option<bool>,
}

impl Settings {
    /// The texts of `bos`, `eos`, `unk` and `pad`, where the files name them.
    pub fn named_tokens(&self) -> Vec<(&'static str, String)> {
        let named = |name: &'static str| Some((name, self.named_token(name)?.to_owned()));
        ["bos", "eos", "unk", "pad"].into_iter().filter_map(named).collect()
    }

    pub fn named_token(&self, name: &str) -> Option<&str> {
        text_of(self.setting(&format!("{name}_token")))
    }

    fn setting(&self, key: &str) -> &Value {
        self.config.get(key).unwrap_or(&self.older[key])
    }

    pub fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        self.add_numbered_tokens(tokenizer)?;
        self.add_control_tokens(tokenizer)?;
        self.set_ends(tokenizer)
    }

    /// Adds the tokens of `added_tokens_decoder`. As in transformers, its flags replace those of `tokenizer.json`.
    fn add_numbered_tokens(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        const KEY: &str = "added_tokens_decoder";
        let mut tokens = BTreeMap::new();
        for (id, entry) in read::<BTreeMap<String, Entry>>(&self.config, KEY)?.unwrap_or_default() {
            let id: u32 = id.parse().map_err(|_| format!("{KEY}: {id:?} is not a token id"))?;
            let was_special = tokenizer.get_added_vocabulary().is_special_token(&entry.content);
            let special = was_special || entry.special == Some(true);
            let token = AddedToken::from(entry.content, special)
                .lstrip(entry.lstrip == Some(true))
                .rstrip(entry.rstrip == Some(true))
                .single_word(entry.single_word == Some(true))
                .normalized(entry.normalized.unwrap_or(!special));
            tokens.insert(id, token);
        }
        let is_new = |token: &AddedToken| !token.content.is_empty() && tokenizer.token_to_id(&token.content).is_none();
        let new: Vec<(&u32, &AddedToken)> = tokens.iter().filter(|&(_, token)| is_new(token)).collect();
        tokenizer.add_tokens(tokens.values().cloned())?;
        // A new token can only take the next free id, and under any other it would mean something else to the model.
        match new.into_iter().find(|&(&id, token)| tokenizer.token_to_id(&token.content) != Some(id)) {
            Some((id, AddedToken { content, .. })) => {
                Err(format!("{KEY}: {content:?} has the id {id}, which is not the next free one").into())
            }
            None => Ok(()),
        }
    }

    /// Makes control tokens of the tokens that have a role, such as `eos`, or are listed as special.
    fn add_control_tokens(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        let mut texts: Vec<String> = self.named_tokens().into_iter().map(|(_, text)| text).collect();
        for key in ["additional_special_tokens", "extra_special_tokens"] {
            let setting = self.setting(key);
            let listed = setting.as_array().into_iter().flatten();
            let named = setting.as_object().into_iter().flat_map(|tokens| tokens.values());
            texts.extend(listed.chain(named).filter_map(text_of).map(str::to_owned));
        }
        let added = tokenizer.get_added_vocabulary();
        let mut tokens = Vec::new();
        for text in texts {
            let id = tokenizer.token_to_id(&text);
            if let Some(token) = id.and_then(|id| added.get_added_tokens_decoder().get(&id)) {
                tokens.push(token.clone().special(true));
            } else if id.is_none() || tokenizer.encode_fast(text.as_str(), false)?.get_ids() != id.as_slice() {
                // What the merges already make one token of is ordinary text, such as a comma that stands in for `bos`.
                tokens.push(AddedToken::from(text, true));
            }
        }
        tokenizer.add_tokens(tokens)?;
        Ok(())
    }

    /// Applies `add_bos_token` and `add_eos_token` where the post-processor does not.
    fn set_ends(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        const TEXT: u32 = u32::MAX;
        let wanted = [read::<bool>(&self.config, "add_bos_token")?, read::<bool>(&self.config, "add_eos_token")?];
        if wanted == [None, None] {
            return Ok(());
        }
        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let frame = tokenizer.post_process(text, None, true)?;
        let mut sides = frame.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
        let found = [sides.next().unwrap_or_default(), sides.next().unwrap_or_default()];

        let class = self.config["tokenizer_class"].as_str().unwrap_or_default();
        let may_remove = REBUILDING_CLASSES.iter().any(|&name| class.starts_with(name));
        let mut ends = found.clone();
        for ((ids, wanted), name) in ends.iter_mut().zip(wanted).zip(["bos", "eos"]) {
            match (wanted, self.named_token(name).and_then(|text| tokenizer.token_to_id(text))) {
                (Some(true), Some(id)) if ids.is_empty() => ids.push(id),
                (Some(true), None) if ids.is_empty() => {
                    tracing::warn!("add_{name}_token is true, but the model names no {name}_token, so none is added");
                }
                (Some(false), _) if may_remove => ids.clear(),
                _ => {}
            }
        }
        if ends == found { Ok(()) } else { surround(tokenizer, &ends[0], &ends[1]) }
    }
}

/// The text of a token in the settings, which is written as a string or as an object with `content`.
fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// Makes `tokenizer` put these ids around a text when it adds special tokens.
pub fn surround(tokenizer: &mut tokenizers::Tokenizer, before: &[u32], after: &[u32]) -> Result<()> {
    let mut template = vec!["$A"];
    let mut tokens = Vec::new();
    for (name, ids, place) in [("eos", after, 1), ("bos", before, 0)] {
        if !ids.is_empty() {
            template.insert(place, name);
            let texts = ids.iter().map(|&id| tokenizer.id_to_token(id).unwrap_or_default()).collect();
            tokens.push(SpecialToken::new(name.into(), ids.to_vec(), texts)?);
        }
    }
    let processor = TemplateProcessing::builder().try_single(template)?.special_tokens(tokens).build()?;
    tokenizer.with_post_processor(Some(processor));
    Ok(())
}

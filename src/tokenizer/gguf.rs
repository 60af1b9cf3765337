//! A byte-level BPE tokenizer from a GGUF file's metadata.

use std::collections::HashSet;
use std::path::Path;
use std::sync::OnceLock;

use burn_moe_common::config;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PreTokenizerWrapper, Result, SplitDelimiterBehavior};

use super::settings::surround;
use super::{Defaults, Tokenizer, splits};

// Values of `token_type`.
#[cfg(feature = "gguf")]
pub const NORMAL: i32 = 1;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
/// The type of the tokens that pad the vocabulary up to the rows of the embedding.
pub const UNUSED: i32 = 5;

/// Qwen's two end-of-text tokens. They are looked up by name, since a GGUF file names only one.
pub const END_TOKENS: [&str; 2] = ["<|im_end|>", "<|endoftext|>"];

fn read<'a, T: Deserialize<'a>>(metadata: &'a Value, key: &str) -> Result<T> {
    let key = format!("tokenizer.ggml.{key}");
    Ok(T::deserialize(&metadata[&key]).map_err(|error| format!("{key}: {error}"))?)
}

pub fn tokenizer(metadata: &Value, file: &Path) -> Result<Tokenizer> {
    match read::<Option<&str>>(metadata, "model")? {
        Some("gpt2") => {}
        None | Some("none" | "no_vocab") => {
            return Err("the file has no tokenizer, so it can only take token ids".into());
        }
        Some(other) => return Err(format!("tokenizer.ggml.model = {other:?} is not supported").into()),
    }
    let pre: &str = read(metadata, "pre")?;
    // llama.cpp's converter says `refact` for Granite, whose own tokenizer does not split digits off first.
    let is_granite = metadata["general.architecture"] == "granitemoe";
    let patterns = splits::patterns(if pre == "refact" && is_granite { "gpt-2" } else { pre });
    let patterns = patterns.ok_or_else(|| format!("tokenizer.ggml.pre = {pre:?} is not one of {}", splits::NAMES))?;

    let tokens: Vec<&str> = read(metadata, "tokens")?;
    let kinds: Vec<i32> = read::<Option<_>>(metadata, "token_type")?.unwrap_or_default();
    let kind = |id: u32| kinds.get(id as usize).copied();
    let used = tokens.iter().copied().zip(0..).filter(|&(_, id)| kind(id) != Some(UNUSED));
    let vocabulary: Vocab = used.clone().map(|(token, id)| (token.to_owned(), id)).collect();
    let merges = merges(metadata, &vocabulary)?;
    let mut inner = tokenizers::Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges).build()?);

    let bytes = ByteLevel::new(false, false, false);
    let split =
        |pattern: &&str| Split::new(SplitPattern::Regex((*pattern).into()), SplitDelimiterBehavior::Isolated, false);
    let mut steps =
        patterns.iter().map(|pattern| split(pattern).map(PreTokenizerWrapper::from)).collect::<Result<Vec<_>>>()?;
    steps.push(bytes.into());
    inner.with_pre_tokenizer(Some(Sequence::new(steps))).with_decoder(Some(bytes));
    // Qwen's own tokenizers compose characters first, which only newer files record.
    if read::<Option<bool>>(metadata, "normalizer.nfc")?.unwrap_or(pre.starts_with("qwen")) {
        inner.with_normalizer(Some(NFC))?;
    }
    let added = used.filter(|&(_, id)| matches!(kind(id), Some(CONTROL | USER_DEFINED)));
    // GGUF has no keys for these flags. Files that burn-moe wrote list the ids of the tokens that have each.
    let flagged = |flag: &str| -> Result<HashSet<u32>> {
        Ok(config::read(metadata, &format!("burn_moe.added_tokens.{flag}"))?.unwrap_or_default())
    };
    let lstrip = flagged("lstrip")?;
    let rstrip = flagged("rstrip")?;
    let single_word = flagged("single_word")?;
    let normalized = flagged("normalized")?;
    inner.add_tokens(added.map(|(token, id)| {
        AddedToken::from(token, kind(id) == Some(CONTROL))
            .lstrip(lstrip.contains(&id))
            .rstrip(rstrip.contains(&id))
            .single_word(single_word.contains(&id))
            .normalized(normalized.contains(&id))
    }))?;

    let id = |name: &str| -> Result<Option<u32>> {
        match read::<Option<u32>>(metadata, &format!("{name}_token_id"))? {
            Some(id) if id as usize >= tokens.len() => {
                Err(format!("the {name} token {id} is outside the vocabulary").into())
            }
            id => Ok(id),
        }
    };
    let around = |name: &str| -> Result<Option<u32>> {
        let is_added = read::<Option<bool>>(metadata, &format!("add_{name}_token"))? == Some(true);
        Ok(id(name)?.filter(|_| is_added))
    };
    surround(&mut inner, around("bos")?.as_slice(), around("eos")?.as_slice())?;

    let by_name =
        END_TOKENS.iter().filter_map(|token| inner.token_to_id(token)).filter(|&id| kind(id) == Some(CONTROL));
    // GGUF has keys for only three end tokens.
    let others: Vec<u32> = config::read(metadata, "burn_moe.end_tokens")?.unwrap_or_default();
    let end_tokens = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().chain(by_name).chain(others).collect();
    let named = [("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown")].into_iter();
    // Only a template reads these, so a bad id need not refuse the file.
    let named_tokens =
        named.filter_map(|(name, key)| Some((name, tokens[id(key).ok()?? as usize].to_owned()))).collect();
    let template = |key: &str| metadata[key].as_str().map(|source| (source.to_owned(), file.to_owned()));
    Ok(Tokenizer {
        inner,
        without_controls: OnceLock::new(),
        vocabulary: OnceLock::new(),
        file: file.to_owned(),
        end_tokens,
        chat_template: template("tokenizer.chat_template"),
        tool_template: template("tokenizer.chat_template.tool_use"),
        named_tokens,
        defaults: Defaults::of_gguf(metadata, file)?,
    })
}

/// Reads the BPE merges. They are checked here, since the BPE builder panics on a merge that is
/// longer than every token.
fn merges(metadata: &Value, vocabulary: &Vocab) -> Result<Vec<(String, String)>> {
    let pair = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) if vocabulary.contains_key(&[left, right].concat()) => Ok((left.into(), right.into())),
        _ => Err(format!("the merge {merge:?} makes no token").into()),
    };
    read::<Vec<&str>>(metadata, "merges")?.into_iter().map(pair).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    /// The bytes of ह end in `¹`, and those of the vowel sign after it start with `à`.
    #[test]
    fn only_qwen35_merges_across_a_combining_mark() {
        let encode = |pre: &str| {
            let metadata = json!({
                "tokenizer.ggml.model": "gpt2",
                "tokenizer.ggml.pre": pre,
                "tokenizer.ggml.tokens": ["à", "¤", "¹", "¿", "¹à"],
                "tokenizer.ggml.merges": ["¹ à"],
            });
            super::tokenizer(&metadata, "model.gguf".as_ref()).unwrap().encode("हि", false).unwrap()
        };
        assert_eq!([encode("qwen2"), encode("qwen35")], [vec![0, 1, 2, 0, 1, 3], vec![0, 1, 4, 1, 3]]);
    }

    /// Granite's `tokenizer.json` splits by GPT-2's pattern alone, which leaves the last space with the digit.
    #[test]
    fn granite_splits_spaces_before_a_digit_as_its_own_tokenizer_does() {
        let encode = |architecture: &str, pre: &str| {
            let metadata = json!({
                "general.architecture": architecture,
                "tokenizer.ggml.model": "gpt2",
                "tokenizer.ggml.pre": pre,
                "tokenizer.ggml.tokens": ["Ġ", "1", "ĠĠ"],
                "tokenizer.ggml.merges": ["Ġ Ġ"],
            });
            super::tokenizer(&metadata, "model.gguf".as_ref()).unwrap().encode("  1", false).unwrap()
        };
        assert_eq!(encode("granitemoe", "refact"), [0, 0, 1]);
        assert_eq!(encode("granitemoe", "starcoder"), [2, 1]);
        assert_eq!(encode("qwen3", "refact"), [2, 1]);
    }

    #[test]
    fn a_file_may_have_a_template_for_tools() {
        use crate::chat::{ChatTemplate, TemplateOptions};

        let metadata = json!({
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": ["a"],
            "tokenizer.ggml.merges": [],
            "tokenizer.chat_template": "plain",
            "tokenizer.chat_template.tool_use": "tools",
        });
        let template = ChatTemplate::of(&super::tokenizer(&metadata, "model.gguf".as_ref()).unwrap()).unwrap();
        let options = TemplateOptions { tools: vec!["{}".parse().unwrap()], ..TemplateOptions::default() };
        assert_eq!(template.render(&[], &options).unwrap(), "tools");
    }
}

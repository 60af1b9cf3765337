//! A byte-level BPE tokenizer from a GGUF file's metadata.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, PreTokenizerWrapper, Result, SplitDelimiterBehavior};

use super::{Defaults, Tokenizer, splits};

// Values of `token_type`.
#[cfg(feature = "gguf")]
pub const NORMAL: i32 = 1;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
/// Padding up to the rows of the embedding.
pub const UNUSED: i32 = 5;

/// A file names only one end of text, where Qwen has both of these.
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
    let patterns = splits::patterns(pre);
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
    inner.add_tokens(added.map(|(token, id)| AddedToken::from(token, kind(id) == Some(CONTROL)).normalized(false)))?;

    let id = |name: &str| -> Result<Option<u32>> {
        match read::<Option<u32>>(metadata, &format!("{name}_token_id"))? {
            Some(id) if id as usize >= tokens.len() => {
                Err(format!("the {name} token {id} is outside the vocabulary").into())
            }
            id => Ok(id),
        }
    };
    let (mut template, mut around) = (vec!["$A"], Vec::new());
    for (name, place) in [("eos", 1), ("bos", 0)] {
        if let (Some(true), Some(id)) = (read(metadata, &format!("add_{name}_token"))?, id(name)?) {
            template.insert(place, name);
            around.push(SpecialToken::new(name.into(), vec![id], vec![tokens[id as usize].into()])?);
        }
    }
    inner
        .with_post_processor(Some(TemplateProcessing::builder().try_single(template)?.special_tokens(around).build()?));

    let by_name =
        END_TOKENS.iter().filter_map(|token| inner.token_to_id(token)).filter(|&id| kind(id) == Some(CONTROL));
    let end_tokens = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().chain(by_name).collect();
    let named = [("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown")].into_iter();
    // Only a template reads these, so a bad id need not refuse the file.
    let named_tokens =
        named.filter_map(|(name, key)| Some((name, tokens[id(key).ok()?? as usize].to_owned()))).collect();
    let chat_template = metadata["tokenizer.chat_template"].as_str().map(|source| (source.to_owned(), file.to_owned()));
    Ok(Tokenizer {
        inner,
        file: file.to_owned(),
        end_tokens,
        chat_template,
        named_tokens,
        defaults: Defaults::of_gguf(metadata, file)?,
    })
}

/// Checked here, since the BPE builder panics on a merge that is longer than every token.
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
}

//! A folder's tokenizer as GGUF metadata, which can describe only byte-level BPE with one of a few pre-tokenizers.

use std::path::Path;

use burn_moe_checkpoint::{Setting, read_json};
use serde_json::Value;
use tokenizers::AddedToken;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::metadata::Metadata;
use crate::tokenizer::gguf::{CONTROL, END_TOKENS, NORMAL, UNUSED, USER_DEFINED};
use crate::tokenizer::splits;
use crate::{Error, Result, Tokenizer};

/// The flags of an added token that change how the text around it is split. llama.cpp reads none from a file.
const SPLITTING_FLAGS: [&str; 3] = ["lstrip", "rstrip", "single_word"];

/// Adds the tokenizer of `folder`, whose `config.json` is `config`.
pub fn add(metadata: &mut Metadata, folder: &Path, config: &Value, notes: &mut Vec<String>) -> Result<()> {
    let tokenizer = Tokenizer::load(folder)?;
    let file = folder.join("tokenizer.json");
    let json: Value = read_json(&file)?;
    let refuse = |what: &str| Error::Convert(format!("{}: GGUF cannot hold {what}", file.display()));
    if let Some(template) = tokenizer.chat_template() {
        metadata.insert("tokenizer.chat_template".into(), template.into());
    }
    add_flags(metadata, &tokenizer);
    let mut set = |key: &str, setting: Setting| drop(metadata.insert(format!("tokenizer.ggml.{key}"), setting));

    let model = &json["model"];
    let is_bpe = model["merges"].is_array() && model["byte_fallback"] != true && model["ignore_merges"] != true;
    if !is_bpe {
        return Err(refuse("a tokenizer that is not plain byte-level BPE"));
    }
    if let Some(key) = extra_bpe_setting(model) {
        return Err(refuse(&format!("the BPE setting {key}")));
    }
    if !matches!(steps(&json["decoder"], "decoders"), [step] if step["type"] == "ByteLevel") {
        return Err(refuse("a decoder other than ByteLevel"));
    }
    set("model", "gpt2".into());
    set("pre", splitting(&json["pre_tokenizer"]).ok_or_else(|| refuse("this pre_tokenizer"))?.into());
    match steps(&json["normalizer"], "normalizers") {
        [] => set("normalizer.nfc", false.into()),
        [step] if step["type"] == "NFC" => set("normalizer.nfc", true.into()),
        _ => return Err(refuse("a normalizer other than NFC")),
    }

    let rows = config["vocab_size"].as_u64().unwrap_or(0) as usize;
    let (tokens, kinds) =
        tokens(model, &tokenizer, rows).ok_or_else(|| refuse(&format!("more tokens than vocab_size, {rows}")))?;
    let merge = |merge: &Value| match merge.as_array() {
        Some(pair) => pair.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "),
        None => merge.as_str().unwrap_or_default().to_owned(),
    };
    set("merges", Setting::Texts(model["merges"].as_array().into_iter().flatten().map(merge).collect()));

    // What the tokenizer does counts, and not what its settings say.
    let (plain, whole) = (tokenizer.encode("a", false)?, tokenizer.encode("a", true)?);
    let before = whole.first().copied().filter(|_| whole.first() != plain.first());
    let after = whole.last().copied().filter(|_| whole.last() != plain.last());
    if whole.len() != plain.len() + usize::from(before.is_some()) + usize::from(after.is_some()) {
        return Err(refuse("a post_processor that adds several tokens at one end"));
    }
    set("add_bos_token", before.is_some().into());
    set("add_eos_token", after.is_some().into());

    let named = |name: &str| {
        let text = tokenizer.named_tokens().iter().find(|named| named.0 == name);
        let by_text = text.and_then(|(_, text)| tokens.iter().position(|token| token == text));
        let by_id = config[format!("{name}_token_id")].as_u64().map(|id| id as usize);
        by_text.or(by_id).filter(|&id| id < rows).map(|id| id as u32)
    };
    let mut ends: Vec<u32> = tokenizer.end_tokens().iter().copied().filter(|&id| (id as usize) < rows).collect();
    let eos = after.or(named("eos")).or(ends.first().copied());
    ends.retain(|&id| Some(id) != eos);
    let ids = [
        ("bos", before.or(named("bos"))),
        ("eos", eos),
        ("eom", ends.first().copied()),
        ("eot", ends.get(1).copied()),
        ("unknown", named("unk")),
        ("padding", named("pad")),
    ];
    for (name, id) in ids.into_iter().filter_map(|(name, id)| Some((name, id?))) {
        set(&format!("{name}_token_id"), Setting::Count(id));
    }
    let known_by_name = |id: usize| kinds[id] == CONTROL && END_TOKENS.contains(&tokens[id].as_str());
    let more: Vec<i32> = ends.iter().skip(2).filter(|&&id| !known_by_name(id as usize)).map(|&id| id as i32).collect();
    set("tokens", Setting::Texts(tokens));
    set("token_type", Setting::Integers(kinds));
    if !more.is_empty() {
        notes.push(format!("GGUF has room for three end tokens, so {more:?} will end a text only in burn-moe"));
        metadata.insert("burn_moe.end_tokens".into(), Setting::Integers(more));
    }
    Ok(())
}

/// The flags of added tokens in `metadata` that llama.cpp would ignore, each with the first token that has it.
pub fn misread(metadata: &Metadata) -> Vec<String> {
    let Some(Setting::Texts(tokens)) = metadata.get("tokenizer.ggml.tokens") else { return Vec::new() };
    let describe = |flag: &str| {
        let Setting::Integers(ids) = metadata.get(&flag_key(flag))? else { return None };
        let token = tokens.get(usize::try_from(*ids.first()?).ok()?)?;
        Some(format!("{flag} on the added token {token:?}"))
    };
    SPLITTING_FLAGS.into_iter().filter_map(describe).collect()
}

/// The key that lists the ids of the added tokens that have `flag`.
fn flag_key(flag: &str) -> String {
    format!("burn_moe.added_tokens.{flag}")
}

fn add_flags(metadata: &mut Metadata, tokenizer: &Tokenizer) {
    let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder();
    let mut add = |flag: &str, has_it: fn(&AddedToken) -> bool| {
        let mut ids: Vec<i32> = added.iter().filter(|&(_, token)| has_it(token)).map(|(&id, _)| id as i32).collect();
        ids.sort_unstable();
        if !ids.is_empty() {
            metadata.insert(flag_key(flag), Setting::Integers(ids));
        }
    };
    add("lstrip", |token| token.lstrip);
    add("rstrip", |token| token.rstrip);
    add("single_word", |token| token.single_word);
    // Whether the token is looked for after NFC, which llama.cpp applies to no file's text.
    add("normalized", |token| token.normalized);
}

/// A setting of the BPE `model` that changes its tokens, and that GGUF has no key for.
fn extra_bpe_setting(model: &Value) -> Option<&'static str> {
    let is_set = |key: &str| model[key].as_str().is_some_and(|text| !text.is_empty());
    let lacks_a_byte = || ByteLevel::alphabet().iter().any(|byte| model["vocab"][byte.to_string()].is_null());
    let settings = [
        ("dropout", model["dropout"].as_f64().is_some_and(|share| share != 0.0)),
        ("continuing_subword_prefix", is_set("continuing_subword_prefix")),
        ("end_of_word_suffix", is_set("end_of_word_suffix")),
        ("unk_token", is_set("unk_token") && lacks_a_byte()),
    ];
    settings.into_iter().find_map(|(key, matters)| matters.then_some(key))
}

/// A token and its type for each of the embedding's `rows`, unless there are more. The added tokens are the loaded
/// tokenizer's, since some may be written only in `tokenizer_config.json`.
fn tokens(model: &Value, tokenizer: &Tokenizer, rows: usize) -> Option<(Vec<String>, Vec<i32>)> {
    let mut table: Vec<(String, i32)> = (0..rows).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    for (token, id) in model["vocab"].as_object().into_iter().flatten() {
        *table.get_mut(id.as_u64()? as usize)? = (token.clone(), NORMAL);
    }
    for (&id, added) in tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder() {
        *table.get_mut(id as usize)? = (added.content.clone(), if added.special { CONTROL } else { USER_DEFINED });
    }
    Some(table.into_iter().unzip())
}

/// The steps of a stage, which may be absent, one step, or a sequence under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage[key].as_array() {
        Some(steps) => steps.as_slice(),
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// The `tokenizer.ggml.pre` that splits as `pre_tokenizer` does.
fn splitting(pre_tokenizer: &Value) -> Option<&'static str> {
    let (bytes, earlier) = steps(pre_tokenizer, "pretokenizers").split_last()?;
    if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] == true {
        return None;
    }
    // Unless told not to, the last step also splits by GPT-2's pattern.
    match (earlier, bytes["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => Some("starcoder"),
        // DeepSeek's files spell its later patterns in several ways. No other starts at line breaks.
        ([first, _, _, _, ..], false) if matches!(pattern(first), Some("[\r\n]" | r"[\r\n]")) => Some("deepseek-llm"),
        (_, false) => {
            let found: Vec<&str> = earlier.iter().map(pattern).collect::<Option<_>>()?;
            let same = |name: &&str| splits::patterns(name).is_some_and(|known| found == known);
            ["qwen2", "qwen35", "starcoder", "gpt-2"].into_iter().find(same)
        }
        _ => None,
    }
}

fn pattern(step: &Value) -> Option<&str> {
    step["pattern"]["Regex"].as_str().filter(|_| step["behavior"] == "Isolated" && step["invert"] != true)
}

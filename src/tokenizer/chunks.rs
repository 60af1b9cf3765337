//! Encoding a long text a chunk at a time, since `tokenizers` takes over 100 bytes of memory for each byte of text.
//!
//! The ids are those of the whole text. The pre-tokenizer splits a text into words, which are encoded apart, so a
//! chunk ends where one of those does. Each window of text is encoded with a margin after the chunk, because where a
//! word ends depends on what follows it.
//!
//! A word of hundreds of kilobytes, such as a genome, is cut between two of its tokens with a far wider margin. A later
//! byte changes an earlier token only through a chain of overlapping merges of rising rank, and no trained vocabulary
//! has a chain of that length.

use tokenizers::{Encoding, Token};

use super::{Tokenizer, guarded};
use crate::Result;

/// The bytes of text that are encoded at once, unless a word is longer.
const WINDOW: usize = 64 << 10;
/// The windows that a word must fill before it is cut.
const LONG_WORD: usize = 4;
/// The least bytes between the end of a chunk and the end of its window, besides room for an added token.
const MARGIN: usize = 256;
/// The cuts of each kind that are tried in a window before it is widened.
const ATTEMPTS: usize = 16;
/// Stands for the text's ids among those that the post-processor puts around it.
const PLACEHOLDER: u32 = u32::MAX;

impl Tokenizer {
    /// Gives `take` the ids of [`encode`](Self::encode) in order, a chunk at a time.
    pub(crate) fn encode_chunks(&self, text: &str, add_special: bool, mut take: impl FnMut(&[u32])) -> Result<()> {
        guarded(&self.file, || {
            let placeholder = Encoding::from_tokens(vec![Token::new(PLACEHOLDER, String::new(), (0, 0))], 0);
            let frame = self.inner.post_process(placeholder, None, add_special)?;
            for &id in frame.get_ids() {
                if id == PLACEHOLDER {
                    encode_text(&self.inner, text, WINDOW, &mut take)?;
                } else {
                    take(&[id]);
                }
            }
            Ok(())
        })
    }
}

/// Encodes `text` with no tokens around it, in windows of `window` bytes.
fn encode_text(
    tokenizer: &tokenizers::Tokenizer,
    mut text: &str,
    window: usize,
    take: &mut impl FnMut(&[u32]),
) -> tokenizers::Result<()> {
    let mut width = window;
    while text.len() > width {
        let start = &text[..text.floor_char_boundary(width)];
        if let Some(length) = encode_chunk(tokenizer, start, width >= LONG_WORD * window, take)? {
            text = &text[length..];
            width = window;
        } else {
            width = width.saturating_mul(2);
        }
    }
    take(tokenizer.encode_fast(text, false)?.get_ids());
    Ok(())
}

/// Gives `take` the ids of a start of `window` that no later text can change, and returns its length in bytes.
/// `None` if there is no such start. It ends with a word, unless `in_words` is set.
fn encode_chunk(
    tokenizer: &tokenizers::Tokenizer,
    window: &str,
    in_words: bool,
    take: &mut impl FnMut(&[u32]),
) -> tokenizers::Result<Option<usize>> {
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let margin = MARGIN + added.keys().map(String::len).max().unwrap_or(0);
    // A run of white space is split by what follows it, however long it is, so one that reaches the margin is left out.
    let settled = window[..window.floor_char_boundary(window.len().saturating_sub(margin))].trim_end().len();

    let encoding = tokenizer.encode(window, false)?;
    let ids = encoding.get_ids();
    let words = encoding.get_word_ids();
    // Each end of a token, as the tokens and the bytes before it, from the last.
    let ends = (1..ids.len()).rev().map(|count| (count, encoding.get_offsets()[count - 1].1));
    let ends = ends.filter(|&(_, length)| (1..settled).contains(&length));
    // The word after the last end may be cut short. If it is combining marks, NFC can move one into the word before.
    let after_words = ends.clone().filter(|&(count, _)| words[count - 1] != words[count]).skip(1);
    // Neither white space nor a combining mark, whose runs are split or reordered as a whole.
    let is_plain = |next: char| next.is_alphanumeric() || next.is_ascii_graphic();
    let within_words = ends.filter(|&(_, length)| {
        in_words && length <= window.len() / 2 && window.get(length..).is_some_and(|rest| rest.starts_with(is_plain))
    });
    for (count, length) in after_words.take(ATTEMPTS).chain(within_words.take(ATTEMPTS)) {
        // The next chunk starts a text of its own, which must not gain a prefix space or a `single_word` token by that.
        if let Some(rest) = window.get(length..)
            && tokenizer.encode_fast(rest, false)?.get_ids() == &ids[count..]
        {
            take(&ids[..count]);
            return Ok(Some(length));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};
    use serde_json::{Value, json};
    use tokenizers::AddedToken;

    use super::super::splits;

    /// The fixtures' tokenizer with other splits, merges that make a wrong cut show, and each kind of added token.
    fn tokenizer(patterns: &[&str], add_prefix_space: bool) -> tokenizers::Tokenizer {
        let mut json: Value = burn_moe_checkpoint::read_json("tests/fixtures/qwen3/tokenizer.json".as_ref()).unwrap();
        let merges = [["Ġ", "Ġ"], ["Ċ", "Ġ"], ["Ċ", "Ċ"], [".", "Ċ"], ["1", "1"], ["a", "a"]];
        for (id, [left, right]) in (298..).zip(merges) {
            json["model"]["vocab"][format!("{left}{right}")] = json!(id);
            json["model"]["merges"].as_array_mut().unwrap().push(json!([left, right]));
        }
        let split = |pattern: &&str| {
            let pattern = json!({ "Regex": pattern });
            json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false })
        };
        let mut steps: Vec<Value> = patterns.iter().map(split).collect();
        steps.push(json!({
            "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true,
            "use_regex": patterns.is_empty(),
        }));
        json["pre_tokenizer"]["pretokenizers"] = json!(steps);
        let mut tokenizer: tokenizers::Tokenizer = json.to_string().parse().unwrap();
        let token = |text: &str| AddedToken::from(text, true);
        let added = [token("<l>").lstrip(true), token("<r>").rstrip(true), token("<w>").single_word(true)];
        tokenizer.add_tokens(added).unwrap();
        tokenizer
    }

    /// Parts that interact, now and then in runs that are longer than a window.
    fn text() -> String {
        let parts = " the;a;1; ;\n;\r\n;.;'re;e;\u{301};\u{323};語;🦙;<l>;<r>;<w>;<|im_end|>";
        let parts: Vec<&str> = parts.split(';').collect();
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut text = String::new();
        while text.len() < 40_000 {
            let count = if random.random_range(0..100) == 0 { 700 } else { 1 };
            text += &parts[random.random_range(0..parts.len())].repeat(count);
        }
        let spaces = " ".repeat(2000);
        let breaks = "\n".repeat(2000);
        let marks = "\u{301}".repeat(1000);
        text + &format!("a b c\n{spaces}\na b c{breaks}<l>a b e{marks}\u{323} a")
    }

    #[test]
    fn chunks_have_the_ids_of_the_whole_text() {
        let text = text();
        let known = ["qwen2", "qwen35", "deepseek-llm", "starcoder"];
        let known = known.map(|name| tokenizer(splits::patterns(name).unwrap(), false));
        let others = [tokenizer(&[], false), tokenizer(&[], true), tokenizer(&[r"\p{N}{1,3}| ?\p{L}+"], false)];
        for (index, tokenizer) in known.iter().chain(&others).enumerate() {
            let whole = tokenizer.encode_fast(text.as_str(), false).unwrap();
            for window in [400, 1001] {
                let mut chunks = Vec::new();
                super::encode_text(tokenizer, &text, window, &mut |ids: &[u32]| chunks.push(ids.to_vec())).unwrap();
                assert!(chunks.concat() == whole.get_ids(), "tokenizer {index}, window {window}");
                assert!(chunks.len() > 10, "tokenizer {index}, window {window}");
            }
        }
    }

    #[test]
    fn a_word_of_many_windows_is_cut_between_its_tokens() {
        let tokenizer = tokenizer(splits::patterns("qwen2").unwrap(), false);
        for part in ["a", "thatroutervectore", "語", "."] {
            let text = part.repeat(20_000 / part.len());
            let mut chunks = Vec::new();
            super::encode_text(&tokenizer, &text, 400, &mut |ids: &[u32]| chunks.push(ids.to_vec())).unwrap();
            assert!(chunks.concat() == tokenizer.encode_fast(text.as_str(), false).unwrap().get_ids(), "{part}");
            assert!(chunks.iter().all(|chunk| chunk.len() <= super::LONG_WORD * 400), "{part}");
        }
    }
}

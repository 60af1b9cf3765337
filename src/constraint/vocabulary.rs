//! A tokenizer's tokens as bytes, in the trie that llguidance walks to compute a mask.

use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use serde_json::{Value, json};

use crate::Tokenizer;
use crate::chat::MARKERS;

pub struct Vocabulary {
    pub factory: ParserFactory,
    /// The number of real tokens. The trie has one more, which stands for the end of the text.
    pub size: u32,
    pub end_tokens: Vec<u32>,
    /// The tokens that could complete a marker, since all markers end with `>`.
    pub closers: Vec<u32>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let added = tokenizer.inner.get_added_tokens_decoder();
        // No grammar can write a control token, so those that a reply needs count as text.
        let added = added.iter().map(|(id, token)| {
            let special = token.special && !MARKERS.contains(&token.content.as_str());
            json!({ "id": id, "content": token.content, "special": special })
        });
        let description = json!({
            "decoder": tokenizer.inner.get_decoder(),
            "added_tokens": added.collect::<Vec<Value>>(),
            "model": { "vocab": tokenizer.inner.get_vocab(false) },
        });
        let mut tokens = token_bytes_from_tokenizer_json(&description).map_err(|error| error.to_string())?;
        let size = tokens.len() as u32;
        let closers = (0..size).filter(|&id| tokens[id as usize].contains(&b'>')).collect();
        tokens.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());

        // With no tokenizer to ask, llguidance forces no token, and the model spells fixed text in its own way.
        let trie: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(size + 1, size), &tokens)));
        let mut factory = ParserFactory::new_simple(&trie).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // Otherwise an error quotes the reply and the whole grammar.
        limits.verbose_errors = false;
        // Each takes up to 2 kB, for every running sequence.
        limits.max_lexer_states = 50_000;
        // A request that only waits should hold no more than its grammar.
        limits.precompute_large_lexemes = false;
        Ok(Self { factory, size, end_tokens: tokenizer.end_tokens().to_vec(), closers })
    }

    pub fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }

    /// A token's text. A model may have more logits than its tokenizer has tokens, and those have none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        if id < self.size { self.trie().token(id) } else { &[] }
    }
}

//! Encoding a text in which only given places may be control tokens, which are the added tokens marked `special`.

use std::ops::Range;

use super::Tokenizer;
use crate::Result;

impl Tokenizer {
    /// The texts of the control tokens.
    pub(crate) fn control_tokens(&self) -> Vec<&str> {
        let added = self.inner.get_added_vocabulary();
        added.get_vocab().keys().map(String::as_str).filter(|token| added.is_special_token(token)).collect()
    }

    /// The ids of `text`, which has control tokens at the bytes `controls`, in order. Any others are spelt out as text.
    pub(crate) fn encode_with_controls(&self, text: &str, controls: &[Range<usize>]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut before = None;
        for after in controls.iter().map(Some).chain([None]) {
            ids.extend(self.encode_between(text, before, after)?);
            ids.extend(self.id_at(text, after));
            before = after;
        }
        Ok(ids)
    }

    fn id_at(&self, text: &str, control: Option<&Range<usize>>) -> Option<u32> {
        self.inner.token_to_id(&text[control?.clone()])
    }

    /// The ids of the text between two control tokens. `None` stands for an end of the text.
    fn encode_between(
        &self,
        text: &str,
        before: Option<&Range<usize>>,
        after: Option<&Range<usize>>,
    ) -> Result<Vec<u32>> {
        let added = self.inner.get_added_vocabulary();
        let token = |id: &u32| added.get_added_tokens_decoder().get(id);
        let is_control = |id: &u32| token(id).is_some_and(|token| added.is_special_token(&token.content));
        let first = self.id_at(text, before);
        let last = self.id_at(text, after);

        // With both tokens in view, the ids are those that the whole text would get.
        let start = before.map_or(0, |control| control.start);
        let end = after.map_or(text.len(), |control| control.end);
        let framed = self.encode(&text[start..end], false)?;
        if let Some(ids) = framed.strip_prefix(first.as_slice()).and_then(|ids| ids.strip_suffix(last.as_slice()))
            && !ids.iter().any(is_control)
        {
            return Ok(ids.to_vec());
        }

        let start = before.map_or(0, |control| control.end);
        let end = after.map_or(text.len(), |control| control.start);
        let mut between = &text[start..end];
        if first.is_some_and(|id| token(&id).is_some_and(|token| token.rstrip)) {
            between = between.trim_start();
        }
        if last.is_some_and(|id| token(&id).is_some_and(|token| token.lstrip)) {
            between = between.trim_end();
        }
        let without_controls = self.without_controls.get_or_init(|| {
            let mut copy = self.clone();
            copy.inner.set_encode_special_tokens(true);
            Box::new(copy)
        });
        without_controls.encode(between, false)
    }
}

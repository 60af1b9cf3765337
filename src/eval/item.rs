use super::files::Origin;
use crate::{Error, Result, Tokenizer};

/// A multiple-choice item, tokenised for one model.
#[derive(Clone, Debug)]
pub struct Item {
    /// The context's ids, then each choice's; at least one of each. A file may have millions of short items, which
    /// a list for each choice would make twice as large.
    ids: Box<[u32]>,
    /// The choices, of which there is at least one.
    pub(super) choices: Box<[Choice]>,
    pub(super) answer: usize,
    /// The item's place in its file, for errors.
    pub(super) origin: Option<Origin>,
}

#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// Where the choice's token ids start among the item's.
    start: usize,
    pub characters: usize,
}

impl Item {
    /// Tokenises a context and its choices. `answer` is the index of the right choice. A space is put between the
    /// context and a choice, unless there is white space there already or the context is empty.
    ///
    /// The boundary is drawn as lm-evaluation-harness draws it. White space that ends the context belongs to the
    /// choice. The two are encoded as one text, and the choice is what follows as many tokens as the context has
    /// alone. An empty context is the tokenizer's start token, or else its first end token.
    pub fn new(tokenizer: &Tokenizer, context: &str, choices: &[impl AsRef<str>], answer: usize) -> Result<Self> {
        Self::build(tokenizer, context, None, choices, answer)
    }

    /// As [`new`](Self::new), but with exactly `delimiter` between the context and each choice, like
    /// lm-evaluation-harness's `target_delimiter`. It may be empty.
    pub fn delimited(
        tokenizer: &Tokenizer,
        context: &str,
        delimiter: &str,
        choices: &[impl AsRef<str>],
        answer: usize,
    ) -> Result<Self> {
        Self::build(tokenizer, context, Some(delimiter), choices, answer)
    }

    pub(super) fn build(
        tokenizer: &Tokenizer,
        context: &str,
        delimiter: Option<&str>,
        choices: &[impl AsRef<str>],
        answer: usize,
    ) -> Result<Self> {
        if answer >= choices.len() {
            return Err(Error::Input(format!(
                "the answer is {answer}, but there are {} choices, numbered from 0",
                choices.len()
            )));
        }
        let mut ids = tokenizer.encode(context.trim_end(), true)?;
        let context_length = ids.len();
        if ids.is_empty() {
            let absent = || Error::Input("the context is empty, and the tokenizer has no start or end token".into());
            ids.push(*tokenizer.end_tokens().first().ok_or_else(absent)?);
        }
        let mut encoded = Vec::with_capacity(choices.len());
        for (index, choice) in choices.iter().enumerate() {
            let choice: &str = choice.as_ref();
            let apart =
                context.is_empty() || context.ends_with(char::is_whitespace) || choice.starts_with(char::is_whitespace);
            let delimiter = delimiter.unwrap_or(if apart { "" } else { " " });
            let whole = tokenizer.encode(&format!("{context}{delimiter}{choice}"), true)?;
            if choice.is_empty() || whole.len() <= context_length {
                return Err(Error::Input(format!("the choice {index}, {choice:?}, adds no token to the context")));
            }
            encoded.push(Choice { start: ids.len(), characters: choice.chars().count() });
            ids.extend_from_slice(&whole[context_length..]);
        }
        Ok(Self { ids: ids.as_slice().into(), choices: encoded.into(), answer, origin: None })
    }

    /// The number of tokens in the item's context and its longest choice together.
    pub fn length(&self) -> usize {
        self.context_ids().len() + (0..self.choices.len()).map(|at| self.choice_ids(at).len()).max().unwrap_or(0)
    }

    /// The ids of the context and of all the choices.
    pub(super) fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub(super) fn context_ids(&self) -> &[u32] {
        &self.ids[..self.choices[0].start]
    }

    pub(super) fn choice_ids(&self, index: usize) -> &[u32] {
        let end = self.choices.get(index + 1).map_or(self.ids.len(), |next| next.start);
        &self.ids[self.choices[index].start..end]
    }

    /// The item's name in errors: its place in its file, or else its number as the one at `index` of a list.
    pub(super) fn name(&self, index: usize) -> String {
        self.origin.as_ref().map_or_else(|| format!("item {}", index + 1), Origin::to_string)
    }
}

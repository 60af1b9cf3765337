use crate::{Error, Result, Tokenizer};

/// A multiple-choice item, tokenised for one model.
#[derive(Clone, Debug)]
pub struct Item {
    pub(super) context: Vec<u32>,
    pub(super) choices: Vec<Choice>,
    pub(super) answer: usize,
    /// Its file and line, for errors.
    pub(super) origin: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// At least one.
    pub ids: Vec<u32>,
    pub characters: usize,
}

impl Item {
    /// `answer` is the index of the right choice. Nothing is put between the context and a choice, so a choice
    /// usually starts with a space.
    ///
    /// The boundary is drawn as lm-evaluation-harness draws it. White space that ends the context belongs to the
    /// choice. The two are encoded as one text, and the choice is what follows as many tokens as the context has
    /// alone. An empty context is the tokenizer's start token, or else its first end token.
    pub fn new(tokenizer: &Tokenizer, context: &str, choices: &[impl AsRef<str>], answer: usize) -> Result<Self> {
        if answer >= choices.len() {
            return Err(Error::Input(format!(
                "the answer is {answer}, but there are {} choices, numbered from 0",
                choices.len()
            )));
        }
        let mut context_ids = tokenizer.encode(context.trim_end(), true)?;
        let encode = |(index, choice): (usize, &str)| -> Result<Choice> {
            let whole = tokenizer.encode(&format!("{context}{choice}"), true)?;
            let ids = whole.get(context_ids.len()..).unwrap_or_default().to_vec();
            if choice.is_empty() || ids.is_empty() {
                return Err(Error::Input(format!("the choice {index}, {choice:?}, adds no token to the context")));
            }
            Ok(Choice { ids, characters: choice.chars().count() })
        };
        let choices = choices.iter().map(|choice| choice.as_ref()).enumerate().map(encode).collect::<Result<_>>()?;
        if context_ids.is_empty() {
            let absent = || Error::Input("the context is empty, and the tokenizer has no start or end token".into());
            context_ids.push(*tokenizer.end_tokens().first().ok_or_else(absent)?);
        }
        Ok(Self { context: context_ids, choices, answer, origin: None })
    }

    /// The tokens of its context and its longest choice together.
    pub fn length(&self) -> usize {
        self.context.len() + self.choices.iter().map(|choice| choice.ids.len()).max().unwrap_or(0)
    }

    /// What errors call it, as the one at `index` of a list.
    pub(super) fn name(&self, index: usize) -> String {
        self.origin.clone().unwrap_or_else(|| format!("item {}", index + 1))
    }
}

//! Constrained decoding: before each token, those that could not lead to the wanted form are masked out.
//!
//! llguidance compiles the grammars and computes their masks. Reasoning and free text go through no grammar, so they
//! cost nothing and stay as the model would write them.

mod bounds;
mod grammar;
mod guide;
pub(crate) mod schema;
mod vocabulary;

use std::fmt;
use std::sync::Arc;

pub(crate) use grammar::{Grammar, literal, regex, unenforceable};
pub(crate) use guide::{Guide, Opening, Plan};
pub(crate) use vocabulary::Vocabulary;

use crate::chat::Json;
use crate::{Result, Tokenizer};

/// The form that a text must have.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Format {
    /// Any JSON object.
    Json,
    /// JSON that is valid for this schema, with its properties in the schema's order.
    JsonSchema(Json),
    /// A text that this regular expression matches from start to end, in the syntax of the `regex` crate.
    Regex(String),
}

/// A compiled grammar for [`GenerateOptions::constraint`](crate::GenerateOptions::constraint). Any number of
/// generations can share one.
///
/// ```
/// use burn_moe::{Constraint, DeviceChoice, Format, GenerateOptions, LoadOptions, Model, Tokenizer};
///
/// # let folder = "tests/fixtures/granite_moe";
/// let model = Model::load(folder, &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
/// let tokenizer = Tokenizer::load(folder)?;
/// let mut options = GenerateOptions::new(16).with_end_tokens(tokenizer.end_tokens());
/// options.constraint = Some(Constraint::new(&Format::Regex("[0-9]{4}".into()), &tokenizer)?);
/// let ids: Vec<u32> = model.generate(&tokenizer.encode("The year ", true)?, &options)?.collect::<Result<_, _>>()?;
/// assert!(tokenizer.decode(&ids)?.parse::<u16>().is_ok());
/// # Ok::<(), burn_moe::Error>(())
/// ```
#[derive(Clone)]
pub struct Constraint(pub(crate) Arc<Plan>);

impl Constraint {
    /// Holds the continuation of a raw prompt to `format`, unless that cannot be enforced. For the reply in a
    /// conversation, see [`ReplyRules::compile`](crate::chat::ReplyRules::compile).
    pub fn new(format: &Format, tokenizer: &Tokenizer) -> Result<Self> {
        let mut grammar = Grammar::default();
        let start = grammar.format(format)?;
        Ok(Self(Arc::new(Plan::whole(&grammar, &start, Opening::Answer, tokenizer)?)))
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
}

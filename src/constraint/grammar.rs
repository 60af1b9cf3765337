//! Writing grammars in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back, so a text and whatever ends it must be one terminal.

use std::panic::resume_unwind;
use std::thread;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::{Matcher, regex_to_lark};
use serde_json::{Value, json};

use super::schema::simplified;
use super::{Format, Vocabulary, bounds};
use crate::contain::contain;
use crate::{Error, Result};

/// The most bytes of schemas, expressions and names in a grammar.
const MAX_BYTES: usize = 1 << 20;
/// Enough for the recursion that [`bounds`] allows. Only what is used takes memory.
const STACK_BYTES: usize = 64 << 20;
/// What may stand between two of JSON's tokens: a space, or a new line with its indent. Unbounded, it would let a model
/// write white space for ever.
const JSON_SPACE: &str = r" |\n[ \t]{0,32}";

/// Definitions. Each method adds one, and returns the name by which others can refer to it.
#[derive(Default)]
pub struct Grammar {
    definitions: Vec<String>,
    schemas: Vec<GrammarWithLexer>,
    bytes: usize,
}

/// The expression that matches just `text`.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// The expression that matches what a regular expression does. As in JSON Schema, `\d` and `\w` are ASCII.
pub fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}

impl Grammar {
    /// A rule, which may refer to other rules, schemas and terminals.
    pub fn rule(&mut self, expression: &str) -> Result<String> {
        self.define("rule", expression)
    }

    /// A terminal, made of literals, regular expressions and other terminals.
    pub fn terminal(&mut self, expression: &str) -> Result<String> {
        self.define("TERMINAL", expression)
    }

    fn define(&mut self, kind: &str, expression: &str) -> Result<String> {
        self.count(expression)?;
        let name = format!("{kind}_{}", self.definitions.len());
        self.definitions.push(format!("{name}: {expression}"));
        Ok(name)
    }

    /// JSON for a schema. Keywords that cannot be enforced fail the grammar if it is `strict`, and are otherwise ignored.
    pub fn json(&mut self, schema: Value, strict: bool) -> Result<String> {
        let mut schema = match schema {
            Value::Object(_) => schema,
            Value::Bool(_) => json!({ "allOf": [schema] }),
            _ => return Err(unenforceable("a schema must be a JSON object")),
        };
        self.count(&schema.to_string())?;
        schema["x-guidance"] = json!({ "whitespace_pattern": JSON_SPACE, "lenient": !strict });
        let name = format!("schema_{}", self.schemas.len());
        self.schemas.push(GrammarWithLexer { name: Some(name.clone()), ..GrammarWithLexer::from_json_schema(schema) });
        Ok(format!("@{name}"))
    }

    pub fn format(&mut self, format: &Format) -> Result<String> {
        match format {
            Format::Json => self.json(json!({ "type": "object" }), true),
            Format::JsonSchema(schema) => self.json(simplified(&schema.to_serde()), true),
            Format::Regex(pattern) => self.terminal(&format!("/{}/", regex_to_lark(pattern, "dw"))),
        }
    }

    /// Counts `text` against the limit on size.
    pub fn count(&mut self, text: &str) -> Result<()> {
        self.bytes += text.len();
        if self.bytes > MAX_BYTES { Err(unenforceable(format!("it has more than {MAX_BYTES} bytes"))) } else { Ok(()) }
    }

    /// A matcher for the expression `start`.
    pub fn compile(&self, start: &str, vocabulary: &Vocabulary) -> Result<Matcher> {
        let mut grammar = TopLevelGrammar::from_lark(format!("start: {start}\n{}\n", self.definitions.join("\n")));
        grammar.grammars.extend(self.schemas.iter().cloned());
        let compile = || {
            self.schemas.iter().flat_map(|it| &it.json_schema).try_for_each(bounds::check)?;
            let mut matcher = Matcher::new(vocabulary.factory.create_parser(grammar));
            // Some grammars show only now that nothing matches them.
            matcher.compute_mask().map(|_| matcher).map_err(|error| cause(&error))
        };
        let compiled = thread::scope(|scope| {
            let thread =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || contain(compile).flatten());
            thread.map_err(|error| error.to_string())?.join().unwrap_or_else(|panic| resume_unwind(panic))
        });
        compiled.map_err(unenforceable)
    }
}

pub fn unenforceable(cause: impl std::fmt::Display) -> Error {
    Error::Constraint(format!("the constraint cannot be enforced: {cause}"))
}

/// One of llguidance's errors, without the lines of our grammar that it quotes.
pub fn cause(error: &impl std::fmt::Display) -> String {
    burn_moe_checkpoint::one_line(error)
}

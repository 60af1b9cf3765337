//! The grammars of tool calls, in each family's form. [`calls`](super::calls) reads back whatever they allow.

use serde_json::{Value, json};

use super::Json;
use super::calls::{CALL, END_CALL, LIST_CALL};
use super::message::function_of;
use super::tagged::{END_FUNCTION, FUNCTION, PARAMETER};
use super::tagged_grammar::{self, ANY_TEXT, NAME};
use crate::Result;
use crate::constraint::schema::{for_each, simplified};
use crate::constraint::{Grammar, literal, regex, unenforceable};

/// The white space that may stand between the parts of a call, as a regular expression.
const SPACE: &str = r"[ \n]{0,12}";

/// How a family writes calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallForm {
    /// Qwen3: a JSON object between tags, for each call.
    Object,
    /// Qwen3.5: tags for the function and each parameter.
    Tagged,
    /// Granite: a tag, then a JSON list of all calls.
    List,
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    pub strict: bool,
}

impl Tool {
    /// `None` if it has no name.
    pub fn of(tool: &Json) -> Option<Self> {
        let function = Json(function_of(&tool.0)).to_serde();
        let name = function["name"].as_str()?.to_owned();
        let mut parameters = simplified(&function["parameters"]);
        if parameters.is_null() {
            parameters = json!({ "additionalProperties": false });
        }
        if let Some(schema) = parameters.as_object_mut() {
            schema.entry("type").or_insert(json!("object"));
        }
        Some(Self { name, parameters, strict: function["strict"] == true })
    }

    /// The tool as it is, then without its patterns, and then with any arguments.
    pub fn ever_looser(&self) -> [Self; 3] {
        let mut without_patterns = self.clone();
        for_each(&mut without_patterns.parameters, &mut |schema| drop(schema.shift_remove("pattern")));
        [self.clone(), without_patterns, Self { parameters: json!({ "type": "object" }), ..self.clone() }]
    }
}

impl CallForm {
    /// The form that a chat template shows to its model.
    pub fn of(template: &str) -> Option<Self> {
        let signs = [(FUNCTION, Self::Tagged), (LIST_CALL, Self::List), (CALL, Self::Object)];
        signs.into_iter().find(|(sign, _)| template.contains(sign)).map(|(_, form)| form)
    }

    /// The tags that open a call.
    pub fn openers(self, tools: &[Tool]) -> Vec<String> {
        let others = match self {
            Self::Object => Vec::new(),
            Self::Tagged => tools.iter().map(|tool| format!("{FUNCTION}{}>", tool.name)).collect(),
            Self::List => vec![LIST_CALL.to_owned()],
        };
        [vec![CALL.to_owned()], others].concat()
    }

    /// The expression for one call or `several`, whose arguments follow their schemas. `after_text`, the model may
    /// already have left out the first tag.
    pub fn calls(self, grammar: &mut Grammar, tools: &[Tool], several: bool, after_text: bool) -> Result<String> {
        let mut functions = Vec::new();
        for tool in tools {
            functions.push(match self {
                Self::Tagged => format!("{} {}", name_tag(tool)?, tagged_grammar::arguments(grammar, tool)?),
                _ => format!("{} {}", quoted(&tool.name), json_arguments(grammar, &tool.parameters, tool.strict)?),
            });
        }
        let function = grammar.rule(&functions.join(" | "))?;
        let call = match self {
            Self::List => return Ok(list(&function, several)),
            Self::Object => format!("{} {function} {}", json_head(CALL), spaced(&[r"\}", END_CALL])),
            Self::Tagged => {
                let tag = literal(&format!("{CALL}\n"));
                let end = literal(&format!("{END_FUNCTION}\n{END_CALL}"));
                format!("{tag}{} {} {function} {end}", if after_text { "?" } else { "" }, literal(FUNCTION))
            }
        };
        Ok(if several { format!(r#"{call} ("\n" {call})*"#) } else { call })
    }

    /// The expression for a call of one of the tools with any arguments. Any text may follow, unless it is a list.
    pub fn well_formed(self, grammar: &mut Grammar, tools: &[Tool]) -> Result<String> {
        if self == Self::Tagged {
            // A value may hold any tag, so only the parser of the whole reply can tell where it ends.
            let names: Vec<String> = tools.iter().map(|tool| literal(&tool.name)).collect();
            let closed = format!(r"{END_FUNCTION}{SPACE}{END_CALL}");
            let body = format!(r">{SPACE}({closed}|{PARAMETER}{NAME}>{ANY_TEXT}({closed}|\n{END_CALL})){ANY_TEXT}");
            let head = regex(&format!("({CALL}{SPACE})?{FUNCTION}"));
            return grammar.terminal(&format!("{head} ({}) {}", names.join(" | "), regex(&body)));
        }
        let names: Vec<String> = tools.iter().map(|tool| quoted(&tool.name)).collect();
        let arguments = json_arguments(grammar, &json!({ "type": "object" }), true)?;
        let function = format!("{} {arguments}", grammar.terminal(&names.join(" | "))?);
        if self == Self::List {
            return Ok(list(&function, true));
        }
        Ok(format!("{} {function} {}", json_head(CALL), spaced(&[r"\}", &format!("{END_CALL}{ANY_TEXT}")])))
    }
}

/// Granite's list of one call or `several`. `function` is the expression for a name and its arguments.
fn list(function: &str, several: bool) -> String {
    let first = json_head(&format!(r"({CALL}|{}){SPACE}\[", LIST_CALL.replace('|', r"\|")));
    let others = format!("({} {function})*", json_head(&format!(r"{SPACE}\}}{SPACE},")));
    format!("{first} {function} {} {}", if several { &others } else { "" }, spaced(&[r"\}", r"\]"]))
}

/// The rest of `<function=NAME>`, and its line.
fn name_tag(tool: &Tool) -> Result<String> {
    if tool.name.contains(['<', '>', '\n']) {
        return Err(unenforceable(format!("the name {:?} cannot stand in a tag", tool.name)));
    }
    Ok(literal(&format!("{}>\n", tool.name)))
}

/// The expression for `text` as a JSON string.
fn quoted(text: &str) -> String {
    literal(&Value::from(text).to_string())
}

/// The expression for these regular expressions, each after optional white space.
fn spaced(parts: &[&str]) -> String {
    regex(&parts.iter().flat_map(|part| [SPACE, part]).collect::<String>())
}

/// A JSON call up to its function's name, after the regular expression `before`.
fn json_head(before: &str) -> String {
    regex(&format!(r#"{before}{SPACE}\{{{SPACE}"name": ?"#))
}

/// A JSON call from its function's name to the end of its arguments.
fn json_arguments(grammar: &mut Grammar, schema: &Value, strict: bool) -> Result<String> {
    Ok(format!("{} {}", regex(&format!(r#",{SPACE}"arguments": ?"#)), grammar.json(schema.clone(), strict)?))
}

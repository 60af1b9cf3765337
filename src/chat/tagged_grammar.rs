//! The grammar of a tool's arguments in Qwen3.5's tags, where a string stands without quotes and any other value is JSON
//! or one of Python's constants.

use serde_json::{Value, json};

use super::Json;
use super::call_grammar::Tool;
use super::schema::Parameters;
use super::tagged::{END_PARAMETER, FUNCTION, PARAMETER};
use crate::constraint::schema::{Schema, assertions, for_each};
use crate::constraint::{Grammar, literal, regex, unenforceable};
use crate::{Error, Result};

// Regular expressions.
pub const ANY_TEXT: &str = "(?s:.*)";
pub const NAME: &str = r"[^<>\n]+";
const UUID: &str = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";
const EMAIL: &str = r"[\w%+-]+(\.[\w%+-]+)*@[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)+";

/// Tags that would change how the rest of a call is read, so that no string may hold them.
const TAGS: [&str; 3] = [PARAMETER, END_PARAMETER, FUNCTION];
/// The keywords that apply to values of every type.
const GENERAL: [&str; 7] = ["$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"];
/// The most schemas that are visited for one parameter. References may form cycles.
const MAX_VISITS: usize = 1024;

/// The expression for all of a call's parameters, in the order of their schema.
pub fn arguments(grammar: &mut Grammar, tool: &Tool) -> Result<String> {
    let parameters = Parameters::new(&Json::from_serde(&tool.parameters));
    let mut writer = Writer { grammar, tool, parameters };
    let [root] = &writer.alternatives(&tool.parameters)?[..] else { return Err(writer.cannot("alternatives")) };
    writer.allow_only(root, &["type", "properties", "required", "additionalProperties"])?;
    let required: Vec<&str> =
        root.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str).collect();
    let others = root.get("additionalProperties").unwrap_or(&Value::Bool(true));
    let declared = root.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
    let mut properties: Vec<(&str, &Value)> = declared.iter().map(|(key, schema)| (key.as_str(), schema)).collect();
    properties.extend(required.iter().filter(|&&key| !declared.contains_key(key)).map(|&key| (key, others)));
    if !root.contains_key("properties") && required.is_empty() && *others != false {
        return Ok(format!("({} {})*", regex(&format!(r"{PARAMETER}{NAME}>\n")), writer.value("", others)?));
    }
    let mut sequence = String::new();
    for (key, schema) in properties {
        if key.contains(['<', '>', '\n']) {
            return Err(writer.cannot(&format!("the key {key:?}")));
        }
        let mark = if required.contains(&key) { "" } else { "?" };
        sequence += &format!("({} {}){mark} ", literal(&format!("{PARAMETER}{key}>\n")), writer.value(key, schema)?);
    }
    Ok(sequence)
}

struct Writer<'a> {
    grammar: &'a mut Grammar,
    tool: &'a Tool,
    /// How the values will be read back.
    parameters: Parameters,
}

impl Writer<'_> {
    /// The expression for a value and its closing tag.
    fn value(&mut self, key: &str, schema: &Value) -> Result<String> {
        match self.exact_value(key, schema) {
            Err(_) if !self.tool.strict => self.exact_value(key, &json!({})),
            value => value,
        }
    }

    fn exact_value(&mut self, key: &str, schema: &Value) -> Result<String> {
        // Texts that stand as they are, terminals for strings, and schemas of JSON.
        let (mut texts, mut strings, mut others) = (Vec::new(), Vec::new(), Vec::new());
        let reads_as_text = self.parameters.reads_as_text(key);
        for schema in self.alternatives(schema)? {
            let kind = schema.get("type").and_then(Value::as_str);
            if let Some(choices) = choices(&schema, kind) {
                self.allow_only(&schema, &["type", "enum", "const"])?;
                let is_read_back = |choice: &&Value| !reads_as_text || choice.is_string() || choice.is_null();
                texts.extend(choices.iter().filter(is_read_back).flat_map(spellings));
            } else if kind == Some("string") || (kind.is_none() && (reads_as_text || assertions(&schema).count() == 0))
            {
                strings.push(self.string(&schema)?);
            } else if !reads_as_text {
                others.push(Value::Object(schema));
            }
        }
        strings
            .extend(texts.iter().filter(|text| !TAGS.iter().any(|tag| text.contains(tag))).map(|text| literal(text)));
        let end = literal(&format!("\n{END_PARAMETER}\n"));
        let mut alternatives = Vec::new();
        if !strings.is_empty() {
            alternatives.push(self.grammar.terminal(&format!("({}) {end}", strings.join(" | ")))?);
        }
        if !others.is_empty() {
            let schema = self.standalone(others)?;
            alternatives.push(format!("{} {end}", self.grammar.json(schema, self.tool.strict)?));
        }
        if alternatives.is_empty() {
            return Err(self.cannot(&format!("any value of {key:?}")));
        }
        Ok(format!("({})", alternatives.join(" | ")))
    }

    /// The expression for the strings that `schema` allows.
    fn string(&self, schema: &Schema) -> Result<String> {
        self.allow_only(schema, &["type", "minLength", "maxLength", "pattern", "format"])?;
        let mut conditions =
            vec![regex(ANY_TEXT), format!("~{}", regex(&format!("{ANY_TEXT}({}){ANY_TEXT}", TAGS.join("|"))))];
        let [least, most] = ["minLength", "maxLength"].map(|key| schema.get(key).and_then(Value::as_u64));
        if least.is_some() || most.is_some() {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            conditions.push(regex(&format!("(?s:.{{{},{most}}})", least.unwrap_or(0))));
        }
        if let Some(pattern) = schema.get("pattern").and_then(Value::as_str) {
            // A pattern may match anywhere, unless it is anchored.
            let (before, pattern) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
            let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
            let (pattern, after) = anchored.map_or((pattern, ANY_TEXT), |rest| (rest, ""));
            conditions.push(regex(&format!("{before}(?:{pattern}){after}")));
        }
        match schema.get("format").and_then(Value::as_str) {
            None => (),
            Some("uuid") => conditions.push(regex(UUID)),
            Some("email") => conditions.push(regex(EMAIL)),
            Some(other) => return Err(self.cannot(&format!("the format {other:?}"))),
        }
        Ok(format!("({})", conditions.join(" & ")))
    }

    /// Schemas that together allow what `schema` does, each of one type at most. References and alternatives are
    /// followed where nothing else is asserted beside them.
    fn alternatives(&mut self, schema: &Value) -> Result<Vec<Schema>> {
        let root = &self.tool.parameters;
        let mut open = vec![schema];
        let mut found = Vec::new();
        let mut visits = 0;
        while let Some(schema) = open.pop() {
            visits += 1;
            if visits + open.len() > MAX_VISITS {
                return Err(self.cannot(&format!("more than {MAX_VISITS} references and alternatives")));
            }
            let Value::Object(schema) = schema else {
                found.extend((*schema == true).then(Schema::new));
                continue;
            };
            let keywords: Vec<&str> =
                assertions(schema).filter(|&key| key != "type" || schema[key] != "object").collect();
            match (&keywords[..], keywords.first().map(|&key| &schema[key]), schema.get("type")) {
                (["$ref"], Some(Value::String(reference)), _) => open.push(self.target(root, reference)?),
                (["anyOf"], Some(Value::Array(any)), None) => open.extend(any),
                (["allOf"], Some(Value::Array(all)), None) if all.len() == 1 => open.extend(all),
                (_, _, Some(Value::Array(types))) => {
                    for kind in types {
                        found.push_mut(self.copy(schema)?)["type"] = kind.clone();
                    }
                }
                _ => found.push(self.copy(schema)?),
            }
        }
        Ok(found)
    }

    fn target<'v>(&self, root: &'v Value, reference: &str) -> Result<&'v Value> {
        let target = reference.strip_prefix('#').and_then(|path| root.pointer(path));
        target.ok_or_else(|| self.cannot(&format!("the reference {reference:?}")))
    }

    /// The assertions of `schema`. References can ask for many copies, so they count against the grammar's size.
    fn copy(&mut self, schema: &Schema) -> Result<Schema> {
        let copy: Schema = assertions(schema).map(|key| (key.to_owned(), schema[key].clone())).collect();
        self.grammar.count(&json!(copy).to_string())?;
        Ok(copy)
    }

    /// One schema for any of these, with its own copy of all that they refer to.
    fn standalone(&mut self, schemas: Vec<Value>) -> Result<Value> {
        let root = &self.tool.parameters;
        let mut references: Vec<Value> = Vec::new();
        let renumber = |schema: &mut Value, references: &mut Vec<Value>| {
            for_each(schema, &mut |schema| {
                if let Some(reference) = schema.get_mut("$ref") {
                    let known = references.iter().position(|known| known == reference);
                    let number = known.unwrap_or(references.len());
                    references.extend(known.is_none().then(|| reference.clone()));
                    *reference = json!(format!("#/$defs/{number}"));
                }
            });
        };
        let mut whole = json!({ "anyOf": schemas });
        renumber(&mut whole, &mut references);
        let mut definitions = Schema::new();
        while let Some(reference) = references.get(definitions.len()) {
            let mut target = match self.target(root, reference.as_str().unwrap_or_default())? {
                Value::Object(schema) => Value::Object(self.copy(schema)?),
                other => json!(*other == true),
            };
            renumber(&mut target, &mut references);
            definitions.insert(definitions.len().to_string(), target);
        }
        whole["$defs"] = Value::Object(definitions);
        Ok(whole)
    }

    fn allow_only(&self, schema: &Schema, keywords: &[&str]) -> Result<()> {
        // With a list of types, the keywords of each stand side by side.
        let is_for_other_types = |key: &str| match schema.get("type").and_then(Value::as_str) {
            Some("null" | "boolean") => !GENERAL.contains(&key),
            _ => false,
        };
        let other = assertions(schema).find(|key| !keywords.contains(key) && !is_for_other_types(key));
        other.map_or(Ok(()), |key| Err(self.cannot(&format!("{key} there"))))
    }

    fn cannot(&self, what: &str) -> Error {
        unenforceable(format!(
            "this model writes the arguments of {:?} in tags, which cannot follow {what}",
            self.tool.name
        ))
    }
}

/// All the values of a schema of this `kind`, if it lists them or they are few.
fn choices(schema: &Schema, kind: Option<&str>) -> Option<Vec<Value>> {
    let mut choices = match (schema.get("const"), schema.get("enum"), kind) {
        (Some(only), _, _) => vec![only.clone()],
        (_, Some(listed), _) => listed.as_array()?.clone(),
        (_, _, Some("null")) => vec![Value::Null],
        (_, _, Some("boolean")) => vec![json!(true), json!(false)],
        _ => return None,
    };
    choices.retain(|choice| match (kind, choice) {
        (None, _) | (Some("null"), Value::Null) | (Some("boolean"), Value::Bool(_)) => true,
        (Some("string"), Value::String(_)) | (Some("array"), Value::Array(_)) | (Some("object"), Value::Object(_)) => {
            true
        }
        (Some("integer" | "number"), number) => number.is_number(),
        _ => false,
    });
    Some(choices)
}

/// The ways to write a value in a tag.
fn spellings(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Null => vec!["None".into(), "null".into()],
        Value::Bool(true) => vec!["True".into(), "true".into()],
        Value::Bool(false) => vec!["False".into(), "false".into()],
        _ => vec![Json::from_serde(value).to_string()],
    }
}

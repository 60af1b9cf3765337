//! The types of a tool's arguments, from its JSON schema. Tags write `12` and `"12"` alike, so the schema decides.

use std::collections::BTreeSet;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::Json;
use super::json::{field, items};
use super::message::function_of;

/// The schema of one tool's parameters.
pub struct Parameters {
    /// What a `$ref` points into.
    root: Value,
    /// The root and the schemas that it is composed of, any of which may declare properties.
    objects: Vec<Value>,
}

impl Parameters {
    /// The parameters of the tool called `name`. An unknown tool declares none.
    pub fn of(name: &str, tools: &[Json]) -> Self {
        let mut functions = tools.iter().map(|tool| function_of(&tool.0));
        let function = functions.find(|function| field(function, "name").as_str() == Some(name)).unwrap_or_default();
        Self::new(&Json(field(&function, "parameters")))
    }

    pub fn new(Json(root): &Json) -> Self {
        Self { objects: flatten(vec![root.clone()], root), root: root.clone() }
    }

    /// Whether the schema lists a parameter called `key`.
    pub fn declares(&self, key: &str) -> bool {
        !self.properties(key).is_empty()
    }

    fn properties(&self, key: &str) -> Vec<Value> {
        let schemas = self.objects.iter().map(|object| field(&field(object, "properties"), key));
        schemas.filter(|schema| !schema.is_undefined()).collect()
    }

    /// All the schemas that bear on the argument `key`.
    fn schemas(&self, key: &str) -> Vec<Value> {
        let mut schemas = self.properties(key);
        if schemas.is_empty() {
            schemas.extend(self.objects.iter().map(|object| field(object, "additionalProperties")));
        }
        flatten(schemas, &self.root)
    }

    /// Whether the argument `key` is read as a string even if it looks like a number or other JSON.
    pub fn reads_as_text(&self, key: &str) -> bool {
        reads_as_text(&self.schemas(key))
    }

    /// The value that `text` stands for as the argument `key`. The template shows the model Python's constants.
    pub fn typed(&self, key: &str, text: &str) -> Value {
        let schemas = self.schemas(key);
        if schemas.iter().flat_map(choices).any(|choice| choice.as_str() == Some(text)) {
            return Value::from(text);
        }
        let is_string = reads_as_text(&schemas);
        match text.trim() {
            "None" | "null" if allows(&schemas, Kind::Null) || !is_string => Value::from(()),
            _ if is_string => Value::from(text),
            "True" => Value::from(true),
            "False" => Value::from(false),
            _ => text.parse::<Json>().map_or_else(|_| Value::from(text), |json| json.0),
        }
    }
}

/// What a schema allows, as far as reading a value depends on it.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    AnyString,
    /// Only the strings in an `enum` or a `const`.
    ListedString,
    Null,
    Other,
}

fn allows(schemas: &[Value], kind: Kind) -> bool {
    schemas.iter().any(|schema| kinds(schema).contains(&kind))
}

fn reads_as_text(schemas: &[Value]) -> bool {
    allows(schemas, Kind::AnyString) || (allows(schemas, Kind::ListedString) && !allows(schemas, Kind::Other))
}

/// What `schema` itself allows, without the schemas that it refers to.
fn kinds(schema: &Value) -> Vec<Kind> {
    let choices = choices(schema);
    let mut types = list(schema, "type");
    types.push(field(schema, "type"));
    let named = types.iter().filter_map(|name| name.as_str()).map(|name| match name {
        "string" if choices.is_empty() => Kind::AnyString,
        "string" => Kind::ListedString,
        "null" => Kind::Null,
        _ => Kind::Other,
    });
    let listed = choices.iter().map(|choice| match choice.kind() {
        ValueKind::String => Kind::ListedString,
        ValueKind::None => Kind::Null,
        _ => Kind::Other,
    });
    let mut kinds: Vec<Kind> = named.chain(listed).collect();
    let constrains_text = ["pattern", "minLength", "maxLength"].iter().any(|key| !field(schema, key).is_undefined());
    if kinds.is_empty() && constrains_text {
        kinds.push(Kind::AnyString);
    }
    // OpenAPI's way to allow null.
    if field(schema, "nullable").is_true() {
        kinds.push(Kind::Null);
    }
    kinds
}

/// The values that `schema` lists in `enum` or `const`.
fn choices(schema: &Value) -> Vec<Value> {
    let mut choices = list(schema, "enum");
    choices.extend(Some(field(schema, "const")).filter(|only| !only.is_undefined()));
    choices
}

fn list(schema: &Value, key: &str) -> Vec<Value> {
    let list = field(schema, key);
    if list.kind() == ValueKind::Seq { items(&list).collect() } else { Vec::new() }
}

/// `schemas`, and all that they reach through `$ref`, `allOf`, `anyOf` and `oneOf`. References may form cycles.
fn flatten(mut schemas: Vec<Value>, root: &Value) -> Vec<Value> {
    let mut followed = BTreeSet::new();
    let mut flat = Vec::new();
    while let Some(schema) = schemas.pop() {
        schemas.extend(["allOf", "anyOf", "oneOf"].into_iter().flat_map(|key| list(&schema, key)));
        if let Some(reference) = field(&schema, "$ref").as_str()
            && followed.insert(reference.to_owned())
        {
            schemas.extend(resolve(reference, root));
        }
        flat.push(schema);
    }
    flat
}

/// The target of a reference such as `#/$defs/Year`. One to another document has none.
fn resolve(reference: &str, root: &Value) -> Option<Value> {
    reference.strip_prefix('#')?.split('/').skip(1).try_fold(root.clone(), |parent, step| {
        if parent.kind() == ValueKind::Seq {
            items(&parent).nth(step.parse().ok()?)
        } else {
            Some(field(&parent, &step.replace("~1", "/").replace("~0", "~")))
        }
    })
}

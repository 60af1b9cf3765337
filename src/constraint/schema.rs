//! Rewrites what schema generators such as pydantic and zod emit into keywords that can be enforced.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

pub type Schema = Map<String, Value>;

/// The keywords that limit values. Any other is an annotation.
const ASSERTIONS: &str = "$ref $dynamicRef allOf anyOf oneOf not if type enum const minLength maxLength pattern format \
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf items prefixItems contains minItems maxItems \
    uniqueItems properties required additionalProperties patternProperties propertyNames minProperties maxProperties \
    dependencies dependentRequired dependentSchemas";
/// The formats that JSON Schema defines. Any other, such as `path` or `int32`, is an annotation.
const FORMATS: &str = "date-time date time duration email idn-email hostname idn-hostname ipv4 ipv6 uri uri-reference \
    iri iri-reference uuid uri-template json-pointer relative-json-pointer regex";
// Regular expressions. llguidance's own for times allow a leap second in any minute, which validators refuse.
/// A leap year's 29th of February comes last.
const DATE: &str = concat!(
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
);
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
const UUID4: &str = "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}";
/// The most keys that are tried as the tag of a union.
const MAX_TAGS: usize = 32;

pub fn assertions(schema: &Schema) -> impl Iterator<Item = &str> {
    schema.keys().map(String::as_str).filter(|key| ASSERTIONS.split(' ').any(|known| known == *key))
}

/// Calls `change` on `schema` and on every schema within it.
pub fn for_each(schema: &mut Value, change: &mut impl FnMut(&mut Schema)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| for_each(schema, change)),
        Value::Object(schema) => {
            change(schema);
            for (key, value) in schema {
                match (key.as_str(), value) {
                    ("const" | "enum" | "default" | "examples", _) => (),
                    ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(|schema| for_each(schema, change));
                    }
                    (_, value) => for_each(value, change),
                }
            }
        }
        _ => (),
    }
}

/// A schema whose every value is valid for `original` too.
pub fn simplified(original: &Value) -> Value {
    let mut simple = original.clone();
    let mut tagged: Vec<(String, String)> = Vec::new();
    for_each(&mut simple, &mut |schema| {
        simplify_format(schema);
        if schema.get("propertyNames").is_some_and(|names| *names == json!({ "type": "string" })) {
            schema.shift_remove("propertyNames");
        }
        let Some(Value::Array(alternatives)) = schema.get("oneOf").filter(|_| !schema.contains_key("anyOf")) else {
            return;
        };
        let tag = tag_of(alternatives, original);
        if tag.is_some() || are_distinct(alternatives.iter().map(|schema| schema.get("const"))) {
            let mut alternatives = schema.shift_remove("oneOf").unwrap_or_default();
            for (alternative, tag) in alternatives.as_array_mut().into_iter().flatten().zip(tag.iter().cycle()) {
                match alternative["$ref"].as_str() {
                    Some(reference) => tagged.push((reference[1..].to_owned(), tag.clone())),
                    None => require(alternative, tag),
                }
            }
            schema.insert("anyOf".into(), alternatives);
        }
    });
    for (path, tag) in tagged {
        simple.pointer_mut(&path).into_iter().for_each(|target| require(target, &tag));
    }
    simple
}

fn simplify_format(schema: &mut Schema) {
    let Some(format) = schema.get("format").and_then(Value::as_str) else { return };
    let pattern = match format {
        _ if schema.contains_key("pattern") => None,
        "date" => Some(format!("^{DATE}$")),
        "time" => Some(format!("^{TIME}$")),
        "date-time" => Some(format!("^{DATE}T{TIME}$")),
        "uuid4" => Some(format!("^{UUID4}$")),
        _ => None,
    };
    if pattern.is_some() || !FORMATS.split(' ').any(|known| known == format) {
        schema.shift_remove("format");
        schema.extend(pattern.map(|pattern| ("pattern".into(), pattern.into())));
    }
}

/// The key whose constant value tells these objects apart, if they have one.
fn tag_of(alternatives: &[Value], root: &Value) -> Option<String> {
    let resolved = alternatives.iter().map(|schema| match schema["$ref"].as_str() {
        Some(reference) => root.pointer(reference.strip_prefix('#')?),
        None => Some(schema),
    });
    let objects = resolved.map(|schema| schema.filter(|it| it["type"] == "object")).collect::<Option<Vec<&Value>>>()?;
    let mut keys = objects.first()?["properties"].as_object()?.keys().take(MAX_TAGS);
    keys.find(|key| are_distinct(objects.iter().map(|object| object["properties"][key].get("const")))).cloned()
}

/// Whether all are there, are short strings or integers, and differ.
fn are_distinct<'v>(mut constants: impl Iterator<Item = Option<&'v Value>>) -> bool {
    let mut seen = HashSet::new();
    let is_simple = |value: &&Value| value.is_i64() || value.as_str().is_some_and(|text| text.len() <= 256);
    constants.all(|constant| constant.filter(is_simple).is_some_and(|constant| seen.insert(constant)))
}

fn require(object: &mut Value, key: &str) {
    if let Value::Object(object) = object
        && let Value::Array(required) = object.entry("required").or_insert(json!([]))
        && !required.iter().any(|known| known == key)
    {
        required.push(json!(key));
    }
}

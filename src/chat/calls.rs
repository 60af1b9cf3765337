//! The forms that models write tool calls in.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::json::{field, items};
use super::message::function_of;
use super::{Json, ToolCall};

/// The calls in the text between a call's markers: one JSON object (Qwen3), a list of them (Granite), or tags
/// (Qwen3.5). `None` if it is none of these.
pub fn parse(text: &str, tools: &[Json]) -> Option<Vec<ToolCall>> {
    if let Some(tags) = text.trim().strip_prefix("<function=") {
        return tagged(tags, tools).map(|call| vec![call]);
    }
    let Json(value) = text.parse::<Json>().ok()?;
    let calls: Vec<Value> = if value.kind() == ValueKind::Seq { items(&value).collect() } else { vec![value] };
    calls.iter().map(ToolCall::of).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

/// `NAME>`, any number of `<parameter=KEY>\nVALUE\n</parameter>`, then `</function>`.
fn tagged(text: &str, tools: &[Json]) -> Option<ToolCall> {
    let (name, mut rest) = text.strip_suffix("</function>")?.split_once('>')?;
    let mut functions = tools.iter().map(|tool| function_of(&tool.0));
    let function = functions.find(|function| field(function, "name").as_str() == Some(name)).unwrap_or_default();
    let schemas = field(&field(&function, "parameters"), "properties");
    let mut arguments = Vec::new();
    while !rest.trim().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (value, after) = after.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.push((key, typed(value.strip_suffix('\n').unwrap_or(value), &field(&schemas, key))));
        rest = after;
    }
    Some(ToolCall::new(name, Json(Value::from_pairs(arguments))))
}

/// Tags write `12` and `"12"` alike, so the schema decides. The template shows the model Python's constants.
fn typed(text: &str, schema: &Value) -> Value {
    match text.trim() {
        "None" | "null" if allows(schema, "null") || !allows(schema, "string") => Value::from(()),
        _ if allows(schema, "string") => Value::from(text),
        "True" => Value::from(true),
        "False" => Value::from(false),
        _ => text.parse::<Json>().map_or_else(|_| Value::from(text), |json| json.0),
    }
}

/// Whether a JSON schema names the type `name`, alone or among others.
fn allows(schema: &Value, name: &str) -> bool {
    let listed = |key: &str| {
        let list = field(schema, key);
        if list.kind() == ValueKind::Seq { items(&list).collect::<Vec<_>>() } else { Vec::new() }
    };
    field(schema, "type").as_str() == Some(name)
        || listed("type").iter().any(|kind| kind.as_str() == Some(name))
        || listed("anyOf").iter().chain(&listed("oneOf")).any(|choice| allows(choice, name))
}

//! The parameters that shape a reply, which the protocols spell nearly alike: format, tool choice and reasoning.

use std::collections::BTreeMap;

use burn_moe::Format;
use burn_moe::chat::{Json, ReplyRules, TemplateOptions, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use super::error::{ApiError, Result};
use super::parameters::Parameters;

/// Chat completions have the schema under `json_schema`, and responses beside the type.
#[derive(Deserialize)]
#[serde(expecting = "an object with a type")]
pub struct WireFormat {
    #[serde(rename = "type")]
    kind: String,
    schema: Option<Json>,
    json_schema: Option<WireSchema>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a schema")]
struct WireSchema {
    schema: Option<Json>,
}

/// The format that the parameter `name` asks for. A schema is enforced whether or not it is called strict.
pub fn format(name: &str, wire: Option<WireFormat>) -> Result<Option<Format>> {
    let Some(wire) = wire else { return Ok(None) };
    match (wire.kind.as_str(), wire.json_schema.and_then(|inner| inner.schema).or(wire.schema)) {
        ("text", _) => Ok(None),
        ("json_object" | "json_schema", Some(schema)) => Ok(Some(Format::JsonSchema(schema))),
        ("json_object", None) => Ok(Some(Format::Json)),
        ("json_schema", None) => Err(ApiError::invalid(name, "there is no schema")),
        (other, _) => Err(ApiError::unsupported(name, format!("the type {other:?} is not supported"))),
    }
}

/// Takes what the template and the reply are told about `tools`, and the template's own arguments.
pub fn conversation(
    parameters: &mut Parameters,
    tools: Vec<Json>,
    effort: Option<String>,
) -> Result<(TemplateOptions, ReplyRules)> {
    let mut options = TemplateOptions::default();
    options.tools = tools;
    options.variables = parameters.take::<BTreeMap<String, Json>>("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = effort {
        options.thinking = (effort == "none").then_some(false);
        options.variables.insert("reasoning_effort".into(), Value::from(effort).to_string().parse()?);
    }

    let mut rules = ReplyRules::default();
    rules.parallel_calls = parameters.take::<bool>("parallel_tool_calls")?.unwrap_or(true);
    let choice = parameters.take::<Value>("tool_choice")?.unwrap_or("auto".into());
    let function = choice["function"]["name"].as_str().or(choice["name"].as_str());
    match (choice.as_str(), function.filter(|_| choice["type"] == "function")) {
        (Some("auto"), _) => (),
        (Some("none"), _) => options.tools.clear(),
        (Some("required"), _) => rules.tool_choice = ToolChoice::Required,
        (_, Some(name)) => rules.tool_choice = ToolChoice::Function(name.to_owned()),
        _ => return Err(ApiError::unsupported("tool_choice", "it must be auto, none, required or a function")),
    }
    Ok((options, rules))
}

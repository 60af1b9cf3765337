//! `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

mod input;
mod output;

use burn_moe::chat::{Json, Message};
use burn_moe::engine::Prompt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::parameters::Parameters;
use super::pending::{Task, now, random_id};
use super::rules::{self, WireFormat};
use super::{Server, chat};
use output::Output;

/// The parameters that a response repeats, with their defaults as JSON.
const REPEATED: [(&str, &str); 10] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("reasoning", "null"),
    ("temperature", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_p", "null"),
];

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Text {
    format: Option<WireFormat>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Reasoning {
    effort: Option<String>,
}

pub(super) fn task(server: &'static Server, mut parameters: Parameters) -> Result<Task> {
    let mut head = json!({
        "id": random_id("resp_"), "object": "response", "created_at": now(), "model": server.name, "store": false,
    });
    for (name, default) in REPEATED {
        head[name] = parameters.peek(name).unwrap_or_else(|| serde_json::from_str(default).unwrap_or_default());
    }
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| parameters.has(name)) {
        return Err(ApiError::unsupported(name, "this server stores nothing; send the whole conversation as input"));
    }
    // The others add to items that this server never gives.
    let include = parameters.take::<Vec<String>>("include")?.unwrap_or_default();
    if include.iter().any(|item| item == "message.output_text.logprobs") {
        return Err(ApiError::unsupported("include", "log-probabilities come only with completions"));
    }

    let instructions = parameters.take::<String>("instructions")?.map(|text| Message::new("system", text));
    let input = input::messages(parameters.require::<Value>("input")?);
    let messages = instructions.into_iter().chain(input.map_err(|it| ApiError::invalid("input", it))?).collect();
    let tools = parameters.take::<Vec<Value>>("tools")?.unwrap_or_default();
    let tools = tools.into_iter().map(function).collect::<Result<Vec<Json>>>()?;
    let effort = parameters.take::<Reasoning>("reasoning")?.unwrap_or_default().effort;
    let (options, mut reply) = rules::conversation(&mut parameters, tools, effort)?;
    reply.format = rules::format("text", parameters.take::<Text>("text")?.unwrap_or_default().format)?;

    let kept = chat::kept(&options) + super::budget::parsed_size(head.to_string().as_bytes());
    let mut settings = parameters.settings(server.engine.tokenizer().chat_sampling(), usize::MAX, reply)?;
    if settings.choices > 1 {
        return Err(ApiError::unsupported("n", "only 1 is supported"));
    }
    settings.keeps_reply = true;
    let prompts = vec![Prompt::Messages(messages, options)];
    Ok(Task { settings, prompts, prompt_name: "input", writer: Box::new(Output::new(head)), kept })
}

/// A tool as chat completions spell it, which is how templates expect it.
fn function(tool: Value) -> Result<Json> {
    let Value::Object(mut function) = tool else { return Err(ApiError::invalid("tools", "a tool must be an object")) };
    let kind = function.shift_remove("type").unwrap_or_default();
    if kind != "function" {
        return Err(ApiError::unsupported("tools", format!("the type {kind} is not supported, only functions")));
    }
    function.retain(|_, value| !value.is_null());
    Ok(json!({ "type": kind, "function": function }).to_string().parse()?)
}

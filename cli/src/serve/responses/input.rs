//! From a response's input items to messages.

use burn_moe::chat::{Message, Piece, ToolCall};
use serde_json::Value;

type Result<T> = std::result::Result<T, String>;

/// The reasoning, text and calls of one turn are separate items, and become one message.
pub fn messages(input: Value) -> Result<Vec<Message>> {
    let items = match input {
        Value::String(text) => return Ok(vec![Message::new("user", text)]),
        Value::Array(items) if !items.is_empty() => items,
        _ => return Err("expected a string or a list of items".into()),
    };
    let mut messages: Vec<Message> = Vec::new();
    for item in &items {
        let string = |key: &str| item[key].as_str().ok_or_else(|| format!("an item has no {key}"));
        let piece = match item["type"].as_str().unwrap_or("message") {
            "message" if string("role")? == "assistant" => Piece::Answer(text(&item["content"])?),
            "message" => {
                let role = string("role")?;
                messages.push(Message::new(if role == "developer" { "system" } else { role }, text(&item["content"])?));
                continue;
            }
            "function_call_output" => {
                let mut result = Message::new("tool", text(&item["output"])?);
                result.tool_call_id = Some(string("call_id")?.to_owned());
                messages.push(result);
                continue;
            }
            "function_call" => {
                let arguments = item["arguments"].to_string().parse().map_err(|error| format!("{error}"))?;
                let mut call = ToolCall::new(string("name")?, arguments);
                call.id = Some(string("call_id")?.to_owned());
                Piece::ToolCall(call)
            }
            "reasoning" => {
                let whole = text(&item["content"])?;
                Piece::Reasoning(if whole.is_empty() { text(&item["summary"])? } else { whole })
            }
            other => return Err(format!("items of the type {other:?} are not supported")),
        };
        let goes_on = |last: &Message| {
            last.role == "assistant" && (matches!(piece, Piece::ToolCall(_)) || last.content.is_empty())
        };
        match messages.last_mut().filter(|last| goes_on(last)) {
            Some(last) => last.push(piece),
            None => messages.push_mut(Message::new("assistant", "")).push(piece),
        }
    }
    Ok(messages)
}

fn text(content: &Value) -> Result<String> {
    let of_part = |part: &Value| {
        let refusal = || format!("content of the type {} is not supported, only text", part["type"]);
        part["text"].as_str().map(str::to_owned).ok_or_else(refusal)
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => parts.iter().map(of_part).collect(),
        _ => Err("content must be a string or a list of parts".into()),
    }
}

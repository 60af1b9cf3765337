use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;

use super::json::{field, items};
use super::{Json, Piece};

/// One turn of a conversation. It deserialises from a message of the OpenAI protocol.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "WireMessage")]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool`, or any other that the template knows.
    pub role: String,
    /// The message's text.
    pub content: String,
    /// What the assistant thought before it answered. Templates know it as `reasoning_content`.
    pub reasoning: Option<String>,
    /// The tools that the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The name of the speaker or of the tool.
    pub name: Option<String>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
}

/// The assistant's request to run a tool.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The caller's id for this call. Models give none.
    pub id: Option<String>,
    /// The name of the function to call.
    pub name: String,
    /// The function's arguments, by name.
    pub arguments: Json,
}

impl ToolCall {
    /// A call of the function `name`. Arguments that are a string of JSON, as the OpenAI protocol sends them, become
    /// what the string holds.
    pub fn new(name: impl Into<String>, arguments: Json) -> Self {
        let text = arguments.0.as_str().map(|text| if text.trim().is_empty() { "{}" } else { text });
        let parsed = text.and_then(|text| text.parse::<Json>().ok());
        Self { id: None, name: name.into(), arguments: parsed.unwrap_or(arguments) }
    }

    /// Reads a call from `{"name": …, "arguments": …}`, alone or under `function`.
    pub(super) fn of(call: &Value) -> Option<Self> {
        let function = function_of(call);
        let arguments = ["arguments", "parameters"].map(|key| field(&function, key)).into_iter().find(Value::is_true);
        let arguments = Json(arguments.unwrap_or_else(|| Value::from("{}")));
        let id = field(call, "id").as_str().map(str::to_owned);
        let name = field(&function, "name").as_str()?.to_owned();
        Some(Self { id, ..Self::new(name, arguments) })
    }

    fn to_value(&self) -> Value {
        let function = [("name", Value::from(&self.name)), ("arguments", self.arguments.0.clone())];
        let id = self.id.as_ref().map(|id| ("id", Value::from(id)));
        let rest = [("type", Value::from("function")), ("function", Value::from_pairs(function))];
        Value::from_pairs(id.into_iter().chain(rest))
    }
}

/// A tool or a call, without the protocol's `{"type": "function", "function": …}` around it.
pub fn function_of(value: &Value) -> Value {
    let inner = field(value, "function");
    if inner.kind() == ValueKind::Map { inner } else { value.clone() }
}

impl Message {
    /// A message that has only text.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Adds the next piece of a reply.
    pub fn push(&mut self, piece: Piece) {
        match piece {
            Piece::Reasoning(text) => self.reasoning.get_or_insert_default().push_str(&text),
            Piece::Answer(text) => self.content.push_str(&text),
            Piece::ToolCall(call) => self.tool_calls.push(call),
        }
    }

    /// The message as a chat template sees it. Absent fields are undefined there, not `none`.
    pub(super) fn to_value(&self) -> Value {
        let calls = (!self.tool_calls.is_empty()).then(|| self.tool_calls.iter().map(ToolCall::to_value).collect());
        let fields: [(&str, Option<Value>); 6] = [
            ("role", Some(Value::from(&self.role))),
            ("content", Some(Value::from(&self.content))),
            ("reasoning_content", self.reasoning.as_ref().map(Value::from)),
            ("tool_calls", calls),
            ("name", self.name.as_ref().map(Value::from)),
            ("tool_call_id", self.tool_call_id.as_ref().map(Value::from)),
        ];
        Value::from_pairs(fields.into_iter().filter_map(|(key, value)| value.map(|value| (key, value))))
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct WireMessage {
    role: String,
    content: Option<Json>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<Json>>,
    name: Option<String>,
    tool_call_id: Option<String>,
}

impl TryFrom<WireMessage> for Message {
    type Error = String;

    fn try_from(wire: WireMessage) -> Result<Self, String> {
        let content = match wire.content {
            None => String::new(),
            Some(Json(parts)) if parts.kind() == ValueKind::Seq => {
                items(&parts).map(|part| text_of(&part)).collect::<Result<String, String>>()?
            }
            Some(Json(text)) => text.as_str().ok_or("content must be a string or a list of parts")?.to_owned(),
        };
        let calls: Option<Vec<ToolCall>> = wire.tool_calls.iter().flatten().map(|call| ToolCall::of(&call.0)).collect();
        Ok(Self {
            // The protocol's newer name for the same thing.
            role: if wire.role == "developer" { "system".into() } else { wire.role },
            content,
            reasoning: wire.reasoning_content.or(wire.reasoning),
            tool_calls: calls.ok_or("a tool call has no function name")?,
            name: wire.name,
            tool_call_id: wire.tool_call_id,
        })
    }
}

fn text_of(part: &Value) -> Result<String, String> {
    let text = field(part, "text");
    let refusal = || format!("content of the type {:?} is not supported, only text", field(part, "type"));
    text.as_str().map(str::to_owned).ok_or_else(refusal)
}

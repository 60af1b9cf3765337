//! From the engine's events to a response's output items, and to the events that stream them.

use burn_moe::FinishReason;
use burn_moe::chat::{Piece, ToolCall};
use burn_moe::engine::{Event, Usage};
use serde_json::{Value, json};

use crate::serve::error::ApiError;
use crate::serve::pending::{Writer, random_id};

pub struct Output {
    /// The response, without its status, output and usage.
    head: Value,
    /// The items that are done.
    items: Vec<Value>,
    open: Option<Open>,
    finish: Option<FinishReason>,
    /// The tokens up to the last piece of reasoning.
    reasoning_tokens: usize,
    /// The events that have not been sent, and the number of all.
    events: String,
    count: usize,
}

/// An item whose text is still growing.
struct Open {
    is_reasoning: bool,
    id: String,
    text: String,
}

impl Open {
    fn part_type(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(&self) -> Value {
        let mut part = json!({ "type": self.part_type(), "text": self.text });
        if !self.is_reasoning {
            part["annotations"] = json!([]);
        }
        part
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        if self.is_reasoning {
            json!({ "id": self.id, "type": "reasoning", "status": status, "summary": [], "content": content })
        } else {
            json!({ "id": self.id, "type": "message", "status": status, "role": "assistant", "content": content })
        }
    }
}

impl Output {
    pub fn new(head: Value) -> Self {
        Self { head, items: Vec::new(), open: None, finish: None, reasoning_tokens: 0, events: String::new(), count: 0 }
    }

    fn emit(&mut self, name: &str, mut event: Value) {
        let name = format!("response.{name}");
        event["type"] = json!(name);
        event["sequence_number"] = json!(self.count);
        self.count += 1;
        self.events += &format!("event: {name}\ndata: {event}\n\n");
    }

    fn emit_item(&mut self, name: &str, item: &Value) {
        self.emit(name, json!({ "output_index": self.items.len(), "item": item }));
    }

    /// An event about the item with this `id`, which is the next in the output.
    fn emit_within(&mut self, name: &str, id: &str, mut event: Value) {
        event["item_id"] = json!(id);
        event["output_index"] = json!(self.items.len());
        self.emit(name, event);
    }

    fn begin(&mut self) {
        if self.count == 0 {
            let response = json!({ "response": self.response("in_progress") });
            self.emit("created", response.clone());
            self.emit("in_progress", response);
        }
    }

    fn add(&mut self, piece: &Piece) {
        let (is_reasoning, text) = match piece {
            Piece::Reasoning(text) => (true, text),
            Piece::Answer(text) => (false, text),
            Piece::ToolCall(call) => return self.add_call(call),
            _ => return,
        };
        let mut open =
            self.open.take_if(|open| open.is_reasoning == is_reasoning).unwrap_or_else(|| self.open(is_reasoning));
        open.text.push_str(text);
        let delta = json!({ "content_index": 0, "delta": text, "logprobs": [] });
        self.emit_within(&format!("{}.delta", open.part_type()), &open.id, delta);
        self.open = Some(open);
    }

    fn open(&mut self, is_reasoning: bool) -> Open {
        self.close("completed");
        let open = Open { is_reasoning, id: random_id(if is_reasoning { "rs_" } else { "msg_" }), text: String::new() };
        self.emit_item("output_item.added", &open.item("in_progress", &[]));
        self.emit_within("content_part.added", &open.id, json!({ "content_index": 0, "part": open.part() }));
        open
    }

    fn close(&mut self, status: &str) {
        let Some(open) = self.open.take() else { return };
        let done = json!({ "content_index": 0, "text": open.text, "logprobs": [] });
        self.emit_within(&format!("{}.done", open.part_type()), &open.id, done);
        self.emit_within("content_part.done", &open.id, json!({ "content_index": 0, "part": open.part() }));
        self.push(open.item(status, &[open.part()]));
    }

    fn add_call(&mut self, call: &ToolCall) {
        self.close("completed");
        let id = random_id("fc_");
        let arguments = call.arguments.to_string();
        let mut item = json!({
            "id": id, "type": "function_call", "status": "in_progress", "call_id": random_id("call_"),
            "name": call.name, "arguments": "",
        });
        self.emit_item("output_item.added", &item);
        self.emit_within("function_call_arguments.delta", &id, json!({ "delta": arguments }));
        self.emit_within("function_call_arguments.done", &id, json!({ "name": call.name, "arguments": arguments }));
        item["status"] = json!("completed");
        item["arguments"] = json!(arguments);
        self.push(item);
    }

    fn push(&mut self, item: Value) {
        self.emit_item("output_item.done", &item);
        self.items.push(item);
    }

    fn response(&self, status: &str) -> Value {
        let mut response = self.head.clone();
        response["status"] = json!(status);
        response["output"] = json!(self.items);
        response["error"] = Value::Null;
        response["usage"] = Value::Null;
        response["incomplete_details"] =
            (status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })).into();
        response
    }

    /// Closes the output. Returns the status, and the whole response.
    fn finished(&mut self, usage: Usage) -> (&'static str, Value) {
        let status = if self.finish == Some(FinishReason::Stop) { "completed" } else { "incomplete" };
        if self.items.is_empty() && self.open.is_none() {
            self.open = Some(self.open(false));
        }
        self.close(status);
        let mut response = self.response(status);
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": { "reasoning_tokens": self.reasoning_tokens },
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        (status, response)
    }
}

impl Writer for Output {
    fn whole(&mut self, _: Vec<Event>, usage: Usage) -> burn_moe::Result<Value> {
        Ok(self.finished(usage).1)
    }

    /// Reads each event as it comes, since the reasoning's tokens cannot be counted afterwards.
    fn gather(&mut self, _: &mut Event, event: Event) {
        drop(self.chunk(0, &event));
    }

    fn chunk(&mut self, _: usize, event: &Event) -> burn_moe::Result<String> {
        self.begin();
        event.pieces.iter().for_each(|piece| self.add(piece));
        if event.pieces.iter().any(|piece| matches!(piece, Piece::Reasoning(_))) {
            self.reasoning_tokens = event.usage.completion_tokens;
        }
        self.finish = event.finish;
        Ok(std::mem::take(&mut self.events))
    }

    fn end(&mut self, usage: Usage) -> String {
        let (status, response) = self.finished(usage);
        self.emit(status, json!({ "response": response }));
        std::mem::take(&mut self.events)
    }

    fn fail(&mut self, error: &ApiError) -> String {
        self.begin();
        self.close("incomplete");
        let mut response = self.response("failed");
        response["error"] = json!({ "code": "server_error", "message": error.json()["error"]["message"] });
        self.emit("failed", json!({ "response": response }));
        std::mem::take(&mut self.events)
    }
}

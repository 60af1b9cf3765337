//! `/v1/chat/completions`.

use burn_moe::chat::{Json, Message, ReplyRules, TemplateOptions, ToolCall};
use burn_moe::engine::{Event, Prompt};
use burn_moe::{FinishReason, Logprobs, Tokenizer};
use serde_json::{Value, json};

use super::budget::parsed_size;
use super::choices::{Choice, Choices, Kind, finite, object};
use super::error::{ApiError, Result};
use super::parameters::Parameters;
use super::pending::Task;
use super::{Server, rules};

const KIND: Kind = Kind { id_prefix: "chatcmpl-", object: "chat.completion", chunk: "chat.completion.chunk" };
/// What one token's or alternative's log-probability takes while it is written.
const LOGPROB_BYTES: usize = 1536;

pub(super) fn task(server: &'static Server, mut parameters: Parameters) -> Result<Task> {
    let (messages, options, mut reply) = conversation(&mut parameters)?;
    reply.format = rules::format("response_format", parameters.take("response_format")?)?;
    let alternatives = match (parameters.take::<bool>("logprobs")?, parameters.alternatives("top_logprobs")?) {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(ApiError::invalid("top_logprobs", "logprobs must be true as well")),
    };
    let tokenizer = server.engine.tokenizer();
    let mut settings = parameters.settings(tokenizer.chat_sampling(), usize::MAX, reply)?;
    settings.request.logprobs = alternatives;
    settings.logprob_bytes = LOGPROB_BYTES;

    let choice =
        ChatChoice { tokenizer, stream: settings.stream, logprobs: alternatives.is_some(), started: false, calls: 0 };
    let writer = Choices::new(server, &KIND, &settings, vec![choice]);
    let kept = kept(&options);
    Ok(Task { settings, prompts: vec![Prompt::Messages(messages, options)], prompt_name: "messages", writer, kept })
}

/// Takes the messages, and all that bears on their prompt.
pub fn conversation(parameters: &mut Parameters) -> Result<(Vec<Message>, TemplateOptions, ReplyRules)> {
    let messages = parameters.require::<Vec<Message>>("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "the list is empty"));
    }
    let tools = parameters.take::<Vec<Json>>("tools")?.unwrap_or_default();
    let effort = parameters.take::<String>("reasoning_effort")?;
    let (mut options, reply) = rules::conversation(parameters, tools, effort)?;
    options.continue_final_message = parameters.take::<bool>("continue_final_message")?.unwrap_or(false);
    options.generation_prompt = parameters.take("add_generation_prompt")?.unwrap_or(!options.continue_final_message);
    if options.continue_final_message && options.generation_prompt {
        return Err(ApiError::invalid("continue_final_message", "add_generation_prompt cannot be true as well"));
    }
    Ok((messages, options, reply))
}

/// What a reply's parser keeps, in bytes.
pub fn kept(options: &TemplateOptions) -> usize {
    options.tools.iter().map(|tool| parsed_size(tool.to_string().as_bytes())).sum()
}

#[derive(Clone)]
struct ChatChoice {
    tokenizer: &'static Tokenizer,
    stream: bool,
    logprobs: bool,
    started: bool,
    /// Tool calls so far.
    calls: usize,
}

impl Choice for ChatChoice {
    fn entry(&mut self, event: &Event) -> burn_moe::Result<Value> {
        let message = self.message(&event.message());
        let reason = event.finish.map(|finish| match finish {
            FinishReason::Stop if self.calls > 0 => "tool_calls",
            FinishReason::Stop => "stop",
            _ => "length",
        });
        let logprobs = self.logprobs.then(|| self.scores(&event.logprobs)).transpose()?;
        let mut entry = object([("logprobs", logprobs.into()), ("finish_reason", reason.into())]);
        entry[if self.stream { "delta" } else { "message" }] = message;
        Ok(entry)
    }
}

impl ChatChoice {
    /// A whole message, or what a chunk adds to it.
    fn message(&mut self, message: &Message) -> Value {
        let first = !std::mem::replace(&mut self.started, true);
        let mut json = json!({});
        if first {
            json["role"] = json!("assistant");
            json["content"] = if message.tool_calls.is_empty() { json!("") } else { Value::Null };
        }
        if !message.content.is_empty() {
            json["content"] = json!(message.content);
        }
        if let Some(reasoning) = &message.reasoning {
            json["reasoning_content"] = json!(reasoning);
        }
        if !message.tool_calls.is_empty() {
            json["tool_calls"] = Value::Array(message.tool_calls.iter().map(|call| self.call(call)).collect());
        }
        json
    }

    fn call(&mut self, call: &ToolCall) -> Value {
        let id = format!("call_{:016x}", rand::random::<u64>());
        let function = json!({ "name": call.name, "arguments": call.arguments.to_string() });
        let mut json = json!({ "id": id, "type": "function", "function": function });
        if self.stream {
            json["index"] = json!(self.calls);
        }
        self.calls += 1;
        json
    }

    fn scores(&self, scores: &[Logprobs]) -> burn_moe::Result<Value> {
        let mut content = Vec::new();
        for score in scores.iter().filter(|score| !self.tokenizer.end_tokens().contains(&score.id)) {
            let top: burn_moe::Result<Vec<Value>> =
                score.top.iter().map(|&(id, logprob)| self.token(id, logprob)).collect();
            let mut entry = self.token(score.id, score.logprob)?;
            entry["top_logprobs"] = Value::Array(top?);
            content.push(entry);
        }
        Ok(object([("content", content.into())]))
    }

    fn token(&self, id: u32, logprob: f32) -> burn_moe::Result<Value> {
        let text = self.tokenizer.decode(&[id])?;
        let bytes = (!text.contains(char::REPLACEMENT_CHARACTER)).then_some(text.as_bytes());
        Ok(json!({ "token": text, "logprob": finite(logprob), "bytes": bytes }))
    }
}

#[cfg(test)]
mod tests {
    use burn_moe::chat::Piece;

    use super::*;

    /// The entries for events that each have these pieces.
    fn entries(events: &[&[Piece]]) -> Vec<Value> {
        let tokenizer = Box::leak(Box::new(Tokenizer::load("../tests/fixtures/qwen3").unwrap()));
        let mut choice = ChatChoice { tokenizer, stream: events.len() > 1, logprobs: false, started: false, calls: 0 };
        let entry = |(at, pieces): (usize, &&[Piece])| {
            let mut event = Event::default();
            event.pieces = pieces.to_vec();
            event.finish = (at + 1 == events.len()).then_some(FinishReason::Stop);
            choice.entry(&event).unwrap()
        };
        events.iter().enumerate().map(entry).collect()
    }

    #[test]
    fn reasoning_and_calls_stand_apart_from_the_answer() {
        let function = json!({ "name": "add", "arguments": r#"{"b": 0.5, "a": 1}"# });
        let call = ToolCall::new("add", r#"{"b": 0.5, "a": 1}"#.parse().unwrap());
        let pieces = [Piece::Reasoning("Hm.".into()), Piece::ToolCall(call)];
        let whole = entries(&[&pieces]).remove(0);
        assert_eq!(whole["message"]["tool_calls"][0]["function"], function);
        assert!(whole["message"]["content"].is_null() && whole["message"]["reasoning_content"] == "Hm.");
        assert_eq!(whole["finish_reason"], "tool_calls");

        let chunks = entries(&[&pieces[..1], &pieces[1..], &[]]);
        assert_eq!(chunks[0]["delta"], json!({ "role": "assistant", "content": "", "reasoning_content": "Hm." }));
        let call = &chunks[1]["delta"]["tool_calls"][0];
        assert!(call["index"] == 0 && call["function"] == function && chunks[1]["finish_reason"].is_null());
        assert_eq!(chunks[2]["finish_reason"], "tool_calls");
    }
}

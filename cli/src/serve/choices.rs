//! What both kinds of completion answer with: a list of choices and their usage, whole or in chunks.

use burn_moe::engine::{Event, Usage};
use serde_json::{Value, json};

use super::Server;
use super::error::ApiError;
use super::parameters::Settings;
use super::pending::{Writer, now, random_id};

/// The protocol's names for one kind of completion.
pub struct Kind {
    pub id_prefix: &'static str,
    pub object: &'static str,
    pub chunk: &'static str,
}

/// Writes one of a response's `choices`.
pub trait Choice: Send {
    /// The entry for an event, without its index. A response that is not streamed has one event.
    fn entry(&mut self, event: &Event) -> burn_moe::Result<Value>;
}

pub struct Choices<C> {
    /// What every object of the response has.
    head: Value,
    choices: Vec<C>,
    stream_usage: bool,
}

/// JSON has no negative infinity, and the protocol writes this in its place.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// A JSON object that takes its values over, where `json!` would copy them.
pub fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    members.into_iter().collect()
}

impl<C: Choice + Clone> Choices<C> {
    /// `of_prompts` has a choice for each prompt, which is repeated as often as the settings ask.
    pub(super) fn new(server: &Server, kind: &Kind, settings: &Settings, of_prompts: Vec<C>) -> Box<Self> {
        let object = if settings.stream { kind.chunk } else { kind.object };
        let head = json!({ "id": random_id(kind.id_prefix), "object": object, "created": now(), "model": server.name });
        let choices = of_prompts.into_iter().flat_map(|choice| std::iter::repeat_n(choice, settings.choices)).collect();
        Box::new(Self { head, choices, stream_usage: settings.stream_usage })
    }
}

impl<C: Choice> Choices<C> {
    fn entry(&mut self, index: usize, event: &Event) -> burn_moe::Result<Value> {
        let mut entry = self.choices[index].entry(event)?;
        entry["index"] = json!(index);
        Ok(entry)
    }

    fn object(&self, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = Value::Array(choices);
        if let Some(usage) = usage {
            object["usage"] = json!({
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
                "completion_tokens_details": {
                    "accepted_prediction_tokens": usage.accepted_tokens,
                    "rejected_prediction_tokens": usage.drafted_tokens - usage.accepted_tokens,
                },
            });
        }
        object
    }
}

impl<C: Choice> Writer for Choices<C> {
    fn whole(&mut self, replies: Vec<Event>, usage: Usage) -> burn_moe::Result<Value> {
        let entries = replies.into_iter().enumerate().map(|(index, whole)| self.entry(index, &whole));
        let entries = entries.collect::<burn_moe::Result<_>>()?;
        Ok(self.object(entries, Some(usage)))
    }

    fn chunk(&mut self, index: usize, event: &Event) -> burn_moe::Result<String> {
        let entry = self.entry(index, event)?;
        Ok(data(&self.object(vec![entry], None)))
    }

    fn end(&mut self, usage: Usage) -> String {
        let last = if self.stream_usage { data(&self.object(Vec::new(), Some(usage))) } else { String::new() };
        last + "data: [DONE]\n\n"
    }

    fn fail(&mut self, error: &ApiError) -> String {
        data(&error.json())
    }
}

fn data(object: &Value) -> String {
    format!("data: {object}\n\n")
}

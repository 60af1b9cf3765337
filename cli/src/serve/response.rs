//! From the engine's events to one JSON object, or to server-sent events.

use std::convert::Infallible;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use burn_moe::engine::{Event, Prompt, Reply};
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;
use tokio_stream::{StreamExt, StreamMap};

use super::Server;
use super::error::{ApiError, Result, json_response};
use super::parameters::Settings;

/// The protocol's names for one kind of completion.
pub struct Kind {
    pub id_prefix: &'static str,
    pub object: &'static str,
    pub chunk: &'static str,
    /// The parameter that the prompt comes from.
    pub prompt: &'static str,
}

/// Writes one of a response's `choices`.
pub trait Choice: Send {
    /// The entry for an event, without its index. A response that is not streamed has one event.
    fn entry(&mut self, event: &Event) -> burn_moe::Result<Value>;
}

/// A request that the engine has. Dropping it frees the request's slots.
pub struct Pending {
    /// One for each choice.
    replies: Vec<Reply>,
    writer: Writer,
    stream: bool,
}

struct Writer {
    /// What every object of the response has.
    head: Value,
    choices: Vec<Box<dyn Choice>>,
    unfinished: usize,
    /// These three count the choices that have finished.
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    stream_usage: bool,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// JSON has no negative infinity, and the protocol writes this in its place.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

impl Pending {
    /// Queues all of a request's prompts, or none.
    pub(super) fn start(
        server: &'static Server,
        kind: &Kind,
        settings: &Settings,
        prompts: Vec<Prompt>,
        choices: Vec<Box<dyn Choice>>,
    ) -> Result<Self> {
        let replies = server.engine.submit_all(prompts.into_iter().map(|prompt| settings.request(prompt)));
        let replies = replies.map_err(|error| match error {
            burn_moe::Error::ContextFull { .. } => {
                ApiError::invalid(kind.prompt, error).with_code("context_length_exceeded")
            }
            burn_moe::Error::Device(_) => ApiError::internal(error),
            _ => ApiError::invalid(kind.prompt, error),
        })?;

        let id = format!("{}-{:032x}", kind.id_prefix, rand::random::<u128>());
        let object = if settings.stream { kind.chunk } else { kind.object };
        let head = json!({ "id": id, "object": object, "created": now(), "model": server.name });
        let stream_usage = settings.stream_usage;
        let writer = Writer {
            head,
            choices,
            unfinished: replies.len(),
            prompt_tokens: 0,
            cached_tokens: 0,
            completion_tokens: 0,
            stream_usage,
        };
        Ok(Self { replies, writer, stream: settings.stream })
    }

    /// The response, which holds `permit` until it is complete.
    pub async fn respond(self, permit: SemaphorePermit<'static>) -> Result<Response> {
        if self.stream {
            return Ok(self.streamed(permit));
        }
        let response = self.whole().await;
        drop(permit);
        response
    }

    async fn whole(self) -> Result<Response> {
        let Self { replies, mut writer, .. } = self;
        let mut choices = Vec::new();
        for (index, reply) in replies.into_iter().enumerate() {
            choices.push(writer.entry(index, reply.whole().await)?);
        }
        Ok(json_response(StatusCode::OK, &writer.object(choices, true)))
    }

    fn streamed(self, permit: SemaphorePermit<'static>) -> Response {
        let Self { replies, mut writer, .. } = self;
        let mut permit = Some(permit);
        let streams: StreamMap<usize, _> = replies.into_iter().map(Reply::into_stream).enumerate().collect();
        let events = streams.map_while(move |(index, next)| {
            let held = permit.take()?;
            let mut events = match writer.entry(index, next) {
                Ok(entry) => event(&writer.object(vec![entry], false)),
                Err(error) => return Some(event(&error.json())),
            };
            if writer.unfinished > 0 {
                permit = Some(held);
                return Some(events);
            }
            if writer.stream_usage {
                events.push_str(&event(&writer.object(Vec::new(), true)));
            }
            events.push_str("data: [DONE]\n\n");
            Some(events)
        });
        let body = Body::from_stream(events.map(Ok::<String, Infallible>));
        ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], body).into_response()
    }
}

impl Writer {
    fn entry(&mut self, index: usize, event: burn_moe::Result<Event>) -> Result<Value> {
        let event =
            event.inspect_err(|error| tracing::warn!("a request failed: {error}")).map_err(ApiError::internal)?;
        if event.finish.is_some() {
            self.unfinished -= 1;
            self.prompt_tokens += event.usage.prompt_tokens;
            self.cached_tokens += event.usage.cached_tokens;
            self.completion_tokens += event.usage.completion_tokens;
        }
        let mut entry = self.choices[index].entry(&event).map_err(ApiError::internal)?;
        entry["index"] = json!(index);
        Ok(entry)
    }

    fn object(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut object = self.head.clone();
        object["choices"] = Value::Array(choices);
        if with_usage {
            let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
            let total = prompt + completion;
            object["usage"] = json!({
                "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total,
                "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
            });
        }
        object
    }
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

//! From the engine's steps to one JSON object, or to server-sent events.

use std::convert::Infallible;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Server;
use super::error::{ApiError, Result, json_response};
use super::parameters::Settings;
use super::sequence::{Sequence, Step};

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
    /// The entry for a step. A response that is not streamed has one step.
    fn entry(&mut self, step: &Step) -> burn_moe::Result<Value>;
}

/// A request that the engine has. Dropping it frees the request's slots.
pub struct Pending {
    steps: UnboundedReceiver<Result<Step>>,
    writer: Writer,
    stream: bool,
}

struct Writer {
    /// What every object of the response has.
    head: Value,
    choices: Vec<Box<dyn Choice>>,
    unfinished: usize,
    prompt_tokens: usize,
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
        prompts: Vec<Vec<u32>>,
        choices: Vec<Box<dyn Choice>>,
    ) -> Result<Self> {
        let (client, steps) = unbounded_channel();
        let (unfinished, prompt_tokens) = (prompts.len(), prompts.iter().map(Vec::len).sum::<usize>());
        let mut sequences = Vec::new();
        for (choice, prompt) in prompts.into_iter().enumerate() {
            sequences.push(Sequence::new(server, (kind.prompt, choice), prompt, settings, client.clone())?);
        }
        server.engine.send(sequences).map_err(ApiError::internal)?;

        let id = format!("{}-{:032x}", kind.id_prefix, rand::random::<u128>());
        let object = if settings.stream { kind.chunk } else { kind.object };
        let head = json!({ "id": id, "object": object, "created": now(), "model": server.name });
        let stream_usage = settings.stream_usage;
        let writer = Writer { head, choices, unfinished, prompt_tokens, completion_tokens: 0, stream_usage };
        Ok(Self { steps, writer, stream: settings.stream })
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
        let Self { mut steps, mut writer, .. } = self;
        let mut wholes: Vec<Step> = (0..writer.unfinished).map(|choice| Step { choice, ..Step::default() }).collect();
        while wholes.iter().any(|whole| whole.finish.is_none()) {
            let step = steps.recv().await.ok_or_else(|| ApiError::internal("the engine has stopped"))??;
            let whole = &mut wholes[step.choice];
            whole.text.push_str(&step.text);
            whole.logprobs.extend(step.logprobs);
            whole.tokens += step.tokens;
            whole.finish = step.finish;
        }
        let choices = wholes.iter().map(|whole| writer.entry(whole)).collect::<Result<Vec<Value>>>()?;
        Ok(json_response(StatusCode::OK, &writer.object(choices, true)))
    }

    fn streamed(self, permit: SemaphorePermit<'static>) -> Response {
        let Self { steps, mut writer, .. } = self;
        let mut permit = Some(permit);
        let events = UnboundedReceiverStream::new(steps).map_while(move |step: Result<Step>| {
            let held = permit.take()?;
            let mut events = match step.and_then(|step| writer.entry(&step)) {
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
    fn entry(&mut self, step: &Step) -> Result<Value> {
        self.completion_tokens += step.tokens;
        self.unfinished -= usize::from(step.finish.is_some());
        self.choices[step.choice].entry(step).map_err(ApiError::internal)
    }

    fn object(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut object = self.head.clone();
        object["choices"] = Value::Array(choices);
        if with_usage {
            let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
            let total = prompt + completion;
            object["usage"] =
                json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total });
        }
        object
    }
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

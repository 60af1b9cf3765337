//! From the engine's events to one JSON object, or to server-sent events.
//!
//! Events are taken from the engine as they come, whether or not the client reads, and charged to the request's account.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use burn_moe::engine::{Event, Prompt, Reply, ReplyStream};
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{StreamExt, StreamMap};

use super::Server;
use super::budget::{Account, Charge};
use super::connections::{Busy, Phase};
use super::error::{ApiError, Result};
use super::parameters::Settings;
use super::report::Record;

// Estimates, in bytes, of what a request holds.
/// For each choice: its sequence, channel and readers.
const CHOICE: usize = 4096;
/// For each token of a prompt: its ids, and its text if that is echoed.
const PROMPT_TOKEN: usize = 48;
/// For each generated token of a response that is not streamed, or each chunk besides its text.
const TOKEN: usize = 192;
/// For each token that has log-probabilities, besides those.
const SCORED_TOKEN: usize = 768;

/// The protocol's names for one kind of completion.
pub struct Kind {
    pub id_prefix: &'static str,
    pub object: &'static str,
    pub chunk: &'static str,
    /// The parameter that the prompt comes from.
    pub prompt: &'static str,
    /// What one token's or alternative's log-probability takes while it is written, in bytes.
    pub logprob_bytes: usize,
}

/// Writes one of a response's `choices`.
pub trait Choice: Send {
    /// The entry for an event, without its index. A response that is not streamed has one event.
    fn entry(&mut self, event: &Event) -> burn_moe::Result<Value>;
}

/// A request's parameters, checked.
pub struct Task {
    pub kind: &'static Kind,
    pub settings: Settings,
    pub prompts: Vec<Prompt>,
    pub choices: Vec<Box<dyn Choice>>,
    /// What it keeps of its parameters, besides prompts and stop strings, in bytes.
    pub kept: usize,
}

/// What a request that has a place in the queue holds until it ends.
pub struct Ticket {
    pub account: Account,
    pub charge: Charge,
    pub record: Arc<Record>,
    pub busy: Busy,
    pub _place: SemaphorePermit<'static>,
}

/// A request that the engine has. Dropping it frees the request's slots.
pub struct Pending {
    server: &'static Server,
    /// By the index of their choice.
    replies: StreamMap<usize, ReplyStream>,
    writer: Writer,
    stream: bool,
}

struct Writer {
    /// What every object of the response has.
    head: Value,
    choices: Vec<Box<dyn Choice>>,
    stream_usage: bool,
    /// What a token's log-probabilities take, in bytes.
    logprobs_bytes: usize,
    ticket: Ticket,
}

/// A part of a response, which stays charged until it has been sent.
struct Outgoing {
    text: String,
    _charge: Option<Charge>,
    _busy: Busy,
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// JSON has no negative infinity, and the protocol writes this in its place.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// A JSON object that takes its values over, where `json!` would copy them.
pub fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    members.into_iter().collect()
}

impl Pending {
    /// Queues all of a task's prompts, or none. The ticket's charge, which was for parsing, becomes what they hold.
    pub(super) fn start(server: &'static Server, task: Task, mut ticket: Ticket) -> Result<Self> {
        let Task { kind, settings, prompts, choices, kept } = task;
        let context = server.engine.size().context;
        let logprobs_bytes = settings.alternatives.map_or(0, |count| SCORED_TOKEN + (count + 1) * kind.logprob_bytes);
        let token_bytes = PROMPT_TOKEN + if settings.score_prompt { logprobs_bytes } else { 0 };
        let stop_bytes: usize = settings.stop.iter().map(|stop| 2 * (stop.len() + size_of::<String>())).sum();
        let of_prompt = |prompt: &Prompt| {
            let tokens = match prompt {
                Prompt::Tokens(ids) => ids.len(),
                // No text has more tokens than bytes, but for what the template adds.
                Prompt::Messages(messages, _) => messages.iter().map(|message| message.content.len()).sum(),
                _ => context,
            };
            CHOICE + stop_bytes + tokens.min(context) * token_bytes
        };
        let held = kept + prompts.iter().map(of_prompt).sum::<usize>();
        ticket.charge.set(held.max(ticket.charge.bytes()))?;

        let replies = server.engine.submit_all(prompts.into_iter().map(|prompt| settings.request(prompt)));
        let replies = replies.map_err(|error| match error {
            burn_moe::Error::ContextFull { .. } => {
                ApiError::invalid(kind.prompt, error).with_code("context_length_exceeded")
            }
            burn_moe::Error::Device(_) => ApiError::internal(error),
            _ => ApiError::invalid(kind.prompt, error),
        })?;
        ticket.charge.set(held)?;

        let id = format!("{}-{:032x}", kind.id_prefix, rand::random::<u128>());
        let object = if settings.stream { kind.chunk } else { kind.object };
        let head = json!({ "id": id, "object": object, "created": now(), "model": server.name });
        let writer = Writer { head, choices, stream_usage: settings.stream_usage, logprobs_bytes, ticket };
        let replies = replies.into_iter().map(Reply::into_stream).enumerate().collect();
        Ok(Self { server, replies, writer, stream: settings.stream })
    }

    pub async fn respond(self) -> Result<Response> {
        if !self.stream {
            return Ok(([(CONTENT_TYPE, "application/json")], self.whole().await?).into_response());
        }
        let (client, chunks) = unbounded_channel();
        let Ticket { record, busy, .. } = &self.writer.ticket;
        let (record, busy) = (record.clone(), busy.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = client.closed() => (),
                sent = self.stream_to(&client) => {
                    record.end(sent.as_ref().map_or_else(ApiError::status, |()| StatusCode::OK));
                    let text = sent.map_or_else(|error| event(&error.json()), |()| "data: [DONE]\n\n".into());
                    drop(client.send(Bytes::from_owner(Outgoing { text, _charge: None, _busy: busy })));
                }
            }
        });
        let body = Body::from_stream(UnboundedReceiverStream::new(chunks).map(Ok::<Bytes, Infallible>));
        Ok(([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], body).into_response())
    }

    /// The next event of any choice, with its index.
    async fn next(&mut self) -> Result<Option<(usize, Event)>> {
        // Events that are all ready would keep the thread from other connections.
        tokio::task::coop::consume_budget().await;
        let mut phase = self.server.phase.subscribe();
        let next = tokio::select! {
            biased;
            _ = phase.wait_for(|&phase| phase == Phase::Ending) => {
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping").with_code("stopping"));
            }
            next = self.replies.next() => next,
        };
        let Some((index, event)) = next else { return Ok(None) };
        let event = event
            .inspect_err(|error| self.server.reporter.say(format!("warning: a request failed: {error}")))
            .map_err(ApiError::internal)?;
        self.writer.ticket.record.progress(index, event.usage);
        Ok(Some((index, event)))
    }

    async fn whole(mut self) -> Result<Bytes> {
        let mut wholes = vec![Event::default(); self.writer.choices.len()];
        while let Some((index, event)) = self.next().await? {
            self.writer.ticket.charge.grow(TOKEN + self.writer.logprobs_bytes)?;
            wholes[index].append(event);
        }
        let mut writer = self.writer;
        aside(move || {
            let choices = wholes.into_iter().enumerate().map(|(index, whole)| writer.entry(index, &whole));
            let choices = choices.collect::<Result<Vec<Value>>>()?;
            let text = writer.object(choices, true).to_string();
            let Ticket { mut charge, busy, record, .. } = writer.ticket;
            charge.set(text.capacity().min(charge.bytes()))?;
            record.end(StatusCode::OK);
            Ok(Bytes::from_owner(Outgoing { text, _charge: Some(charge), _busy: busy }))
        })
        .await?
    }

    async fn stream_to(mut self, client: &UnboundedSender<Bytes>) -> Result<()> {
        while let Some((index, next)) = self.next().await? {
            let is_long = next.logprobs.len() > 1;
            let mut writer = self.writer;
            let write = move || (writer.entry(index, &next).and_then(|entry| writer.chunk(vec![entry], false)), writer);
            let chunk;
            (chunk, self.writer) = if is_long { aside(write).await? } else { write() };
            drop(client.send(chunk?));
        }
        if self.writer.stream_usage {
            drop(client.send(self.writer.chunk(Vec::new(), true)?));
        }
        Ok(())
    }
}

/// Runs `work` on another thread than the one that serves all connections.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)
}

impl Writer {
    fn entry(&mut self, index: usize, event: &Event) -> Result<Value> {
        let mut entry = self.choices[index].entry(event).map_err(ApiError::internal)?;
        entry["index"] = json!(index);
        Ok(entry)
    }

    fn chunk(&self, choices: Vec<Value>, with_usage: bool) -> Result<Bytes> {
        let text = event(&self.object(choices, with_usage));
        let mut charge = self.ticket.account.charge();
        charge.grow(TOKEN + text.capacity())?;
        Ok(Bytes::from_owner(Outgoing { text, _charge: Some(charge), _busy: self.ticket.busy.clone() }))
    }

    fn object(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut object = self.head.clone();
        object["choices"] = Value::Array(choices);
        if with_usage {
            let usage = self.ticket.record.usage();
            object["usage"] = json!({
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
            });
        }
        object
    }
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

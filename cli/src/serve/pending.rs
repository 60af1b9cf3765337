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
use burn_moe::Format;
use burn_moe::engine::{Event, Prompt, Reply, ReplyStream, Usage};
use serde_json::Value;
use tokio::sync::SemaphorePermit;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{StreamExt, StreamMap};

use super::Server;
use super::budget::{Account, Charge, parsed_size};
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
/// For a compiled grammar, besides what its schemas are charged.
const GRAMMAR: usize = 1 << 20;

/// Writes a response in one of the protocols. Replies are numbered prompt by prompt, and then choice by choice.
pub trait Writer: Send {
    /// Adds an event to its reply, in a response that is not streamed.
    fn gather(&mut self, reply: &mut Event, event: Event) {
        reply.append(event);
    }

    /// The response that is not streamed.
    fn whole(&mut self, replies: Vec<Event>, usage: Usage) -> burn_moe::Result<Value>;

    /// The server-sent events for one of the engine's.
    fn chunk(&mut self, index: usize, event: &Event) -> burn_moe::Result<String>;

    /// Those that end a stream.
    fn end(&mut self, usage: Usage) -> String;

    /// Those that end a stream that has failed.
    fn fail(&mut self, error: &ApiError) -> String;
}

/// A request's parameters, checked.
pub struct Task {
    pub settings: Settings,
    pub prompts: Vec<Prompt>,
    /// The parameter that they come from.
    pub prompt_name: &'static str,
    pub writer: Box<dyn Writer>,
    /// What it keeps of its parameters for each choice of all its prompts, besides ids and settings, in bytes.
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
    replies: StreamMap<usize, ReplyStream>,
    /// `None` while it writes on another thread.
    writer: Option<Box<dyn Writer>>,
    ticket: Ticket,
    stream: bool,
    keeps_reply: bool,
    /// The replies to each prompt.
    choices: usize,
    /// What a token's log-probabilities take, in bytes.
    logprobs_bytes: usize,
}

/// A part of a response, which stays charged until it has been sent.
struct Outgoing {
    text: String,
    _charge: Charge,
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

pub fn random_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}

impl Pending {
    /// Queues all of a task's prompts, or none. The ticket's charge, which was for parsing, becomes what they hold.
    pub(super) fn start(server: &'static Server, task: Task, mut ticket: Ticket) -> Result<Self> {
        let Task { settings, prompts, prompt_name, writer, kept } = task;
        let context = server.engine.size().context;
        let logprobs_bytes =
            settings.request.logprobs.map_or(0, |count| SCORED_TOKEN + (count + 1) * settings.logprob_bytes);
        let token_bytes = PROMPT_TOKEN + if settings.request.prompt_logprobs { logprobs_bytes } else { 0 };
        let stop_bytes: usize = settings.request.stop.iter().map(|stop| 3 * (stop.len() + size_of::<String>())).sum();
        let bias_bytes = settings.request.sampling.as_ref().map_or(0, |it| size_of_val(it.logit_bias.as_slice()));
        let of_prompt = |prompt: &Prompt| {
            let tokens = match prompt {
                Prompt::Tokens(ids) => ids.len(),
                // No text has more tokens than bytes, but for what the template adds.
                Prompt::Messages(messages, _) => messages.iter().map(|message| message.content.len()).sum(),
                _ => context,
            };
            CHOICE + stop_bytes + bias_bytes + tokens.min(context) * token_bytes
        };
        let has_tools =
            prompts.iter().any(|it| matches!(it, Prompt::Messages(_, options) if !options.tools.is_empty()));
        let grammar = match &settings.request.rules.format {
            Some(Format::JsonSchema(schema)) => GRAMMAR + parsed_size(schema.to_string().as_bytes()),
            format if format.is_some() || has_tools => GRAMMAR,
            _ => 0,
        };
        let held = grammar + settings.choices * (kept + prompts.iter().map(of_prompt).sum::<usize>());
        ticket.charge.set(held.max(ticket.charge.bytes()))?;

        let replies = server.engine.submit_all(prompts.iter().flat_map(|prompt| settings.requests(prompt)));
        let replies = replies.map_err(|error| match error {
            burn_moe::Error::ContextFull { .. } => {
                ApiError::invalid(prompt_name, error).with_code("context_length_exceeded")
            }
            burn_moe::Error::Device(_) => ApiError::internal(error),
            burn_moe::Error::Constraint(_) => ApiError::from(error).with_code("invalid_constraint"),
            _ => ApiError::invalid(prompt_name, error),
        })?;
        ticket.charge.set(held)?;

        let replies = replies.into_iter().map(Reply::into_stream).enumerate().collect();
        let Settings { stream, keeps_reply, choices, .. } = settings;
        Ok(Self { server, replies, writer: Some(writer), ticket, stream, keeps_reply, choices, logprobs_bytes })
    }

    pub async fn respond(mut self) -> Result<Response> {
        if !self.stream {
            return Ok(json_body(self.whole().await?));
        }
        let (client, chunks) = unbounded_channel();
        tokio::spawn(async move {
            let sent = tokio::select! {
                () = client.closed() => return,
                sent = self.stream_to(&client) => sent,
            };
            let Self { mut writer, ticket: Ticket { charge, record, busy, .. }, .. } = self;
            record.end(sent.as_ref().map_or_else(ApiError::status, |()| StatusCode::OK));
            let last = |writer: &mut Box<dyn Writer>| match &sent {
                Ok(()) => writer.end(record.usage()),
                Err(error) => writer.fail(error),
            };
            let text = writer.as_mut().map(last).unwrap_or_default();
            drop(client.send(outgoing(text, charge, busy)));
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
            .map_err(|error| match error {
                burn_moe::Error::Constraint(_) => ApiError::from(error).with_code("invalid_constraint"),
                burn_moe::Error::Worker(_) => {
                    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()).with_code("worker_failed")
                }
                _ => ApiError::internal(error),
            })?;
        let mut usage = event.usage;
        // The choices of one prompt share it.
        if index % self.choices > 0 {
            usage.prompt_tokens = 0;
            usage.cached_tokens = 0;
        }
        self.ticket.record.progress(index, usage);
        Ok(Some((index, event)))
    }

    async fn whole(mut self) -> Result<Bytes> {
        let mut writer = self.take_writer()?;
        let mut replies = vec![Event::default(); self.replies.len()];
        while let Some((index, event)) = self.next().await? {
            self.ticket.charge.grow(TOKEN + self.logprobs_bytes)?;
            writer.gather(&mut replies[index], event);
        }
        let Ticket { charge, busy, record, .. } = self.ticket;
        aside(move || {
            let text = writer.whole(replies, record.usage()).map_err(ApiError::internal)?.to_string();
            record.end(StatusCode::OK);
            Ok(outgoing(text, charge, busy))
        })
        .await?
    }

    async fn stream_to(&mut self, client: &UnboundedSender<Bytes>) -> Result<()> {
        while let Some((index, event)) = self.next().await? {
            self.ticket.charge.grow(if self.keeps_reply { TOKEN } else { 0 })?;
            let is_long = event.logprobs.len() > 1;
            let mut writer = self.take_writer()?;
            let write = move || (writer.chunk(index, &event), writer);
            let (text, writer) = if is_long { aside(write).await? } else { write() };
            self.writer = Some(writer);
            let text = text.map_err(ApiError::internal)?;
            if !text.is_empty() {
                let mut charge = self.ticket.account.charge();
                charge.grow(TOKEN + text.capacity())?;
                drop(client.send(Bytes::from_owner(Outgoing {
                    text,
                    _charge: charge,
                    _busy: self.ticket.busy.clone(),
                })));
            }
        }
        Ok(())
    }

    fn take_writer(&mut self) -> Result<Box<dyn Writer>> {
        self.writer.take().ok_or_else(|| ApiError::internal("the response could not be written"))
    }
}

/// The last part of a response, which keeps as much of the request's `charge` as it needs.
pub fn outgoing(text: String, mut charge: Charge, busy: Busy) -> Bytes {
    let _never_fails = charge.set(text.capacity().min(charge.bytes()));
    Bytes::from_owner(Outgoing { text, _charge: charge, _busy: busy })
}

pub fn json_body(body: Bytes) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// Runs `work` on another thread than the one that serves all connections.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)
}

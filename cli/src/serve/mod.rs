//! The OpenAI protocol. The main thread speaks HTTP, and the library's engine runs the model for all requests.

mod access;
mod budget;
mod chat;
mod choices;
mod completions;
mod connections;
mod error;
mod neutral;
mod parameters;
mod pending;
mod report;
mod responses;
mod routes;
mod rules;
mod tokens;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use burn_moe::engine::{Engine, EngineOptions};
use burn_moe::{Model, Tokenizer};
use bytesize::ByteSize;
use clap::Args;
use tokio::sync::{Semaphore, watch};

use crate::options::ModelOptions;
use crate::progress;
use access::Access;
use budget::{Budget, PARSED_BYTE};
use connections::{Connections, Phase};
use report::Reporter;

const KEY_VARIABLE: &str = "BURN_MOE_API_KEY";
/// Requests that are parsed, rendered and tokenised at once: those with small bodies, and those with large ones.
const READERS: [usize; 2] = [3, 1];
const REQUEST_MEMORY: usize = 1 << 30;

#[derive(Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// The bearer token that clients must send [default: $BURN_MOE_API_KEY, or none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// A web page that may call the server, as in http://localhost:3000, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = access::origin)]
    allow_origin: Vec<String>,
    /// The model's name in replies [default: its hub name, or the last part of its path]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    /// The most sequences that run at once; they share one pool of cache pages
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    sequences: u16,
    /// The most requests beyond those that may wait
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    max_body: ByteSize,
    /// The memory that all open requests may hold together [default: 1GiB, or more if --max-body needs it]
    #[arg(long, value_name = "SIZE")]
    request_memory: Option<ByteSize>,
    /// How long a client may take to send a request, stay idle, or leave its answer unread
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// How long open requests may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    shutdown_timeout: u32,
    #[command(flatten)]
    model: ModelOptions,
}

/// What requests share. It lasts as long as the process.
struct Server {
    name: String,
    started: u64,
    vocab_size: usize,
    access: Access,
    max_body: usize,
    patience: Duration,
    budget: Arc<Budget>,
    /// One permit for each request that may be running or waiting.
    room: Semaphore,
    small_readers: Semaphore,
    large_readers: Semaphore,
    phase: watch::Sender<Phase>,
    reporter: Reporter,
    engine: Engine,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let key = self.api_key.or_else(|| std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned()));
        ensure!(key.as_deref() != Some(""), "the API key is empty");
        // The port comes first, so that one in use costs no load.
        let listener = TcpListener::bind((self.host.as_str(), self.port))
            .with_context(|| format!("cannot listen on {}:{}", self.host, self.port))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        if key.is_none() && !address.ip().is_loopback() {
            tracing::warn!("there is no API key, so anyone who reaches {address} can use the model");
        }

        let (path, options) = self.model.prepare()?;
        let tokenizer = Tokenizer::load(&path)?;
        let mut engine = EngineOptions::default();
        engine.pool = self.model.pool(self.sequences.into());
        let model = progress::load(&path, &options.with_pool(&engine.pool))?;
        let name = self.alias.unwrap_or_else(|| self.model.name());
        announce(&name, &model);
        let longest = model.max_context();
        let vocab_size = model.vocab_size();
        let engine = Engine::new(model, tokenizer, &engine)?;
        let context = engine.size().context;
        if context < longest && self.model.context().is_none() {
            tracing::warn!("memory allows a context of {context} tokens, of the model's {longest}");
        }

        let bytes = |size: ByteSize| usize::try_from(size.0).unwrap_or(usize::MAX);
        let max_body = bytes(self.max_body);
        // One request may hold half of it.
        let memory = self.request_memory.map_or(REQUEST_MEMORY.max(max_body.saturating_mul(2 * PARSED_BYTE)), bytes);
        let loopback_name = address.ip().is_loopback().then_some(self.host);
        let server: &'static Server = Box::leak(Box::new(Server {
            name,
            started: pending::now(),
            vocab_size,
            access: Access { key, origins: self.allow_origin, loopback_name },
            max_body,
            patience: Duration::from_secs(self.timeout.into()),
            budget: Budget::new(memory),
            small_readers: Semaphore::new(READERS[0]),
            large_readers: Semaphore::new(READERS[1]),
            phase: watch::Sender::new(Phase::Serving),
            reporter: Reporter::new()?,
            room: Semaphore::new(usize::from(self.sequences) + usize::from(self.queue)),
            engine,
        }));
        if let Err(error) = server.engine.template() {
            tracing::warn!("/v1/chat/completions will refuse every request: {error}");
        }

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let served = runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let terminated = terminated()?;
            let mut connections = Connections::new(routes::router(server), server.patience, &server.phase);
            eprintln!("listening on http://{address}");
            tokio::select! {
                () = connections.accept(listener) => (),
                () = terminated => (),
                () = server.budget.keep_trimming() => (),
                () = server.engine.stopped() => bail!("the engine's thread has stopped"),
            }
            connections.drain(Duration::from_secs(self.shutdown_timeout.into())).await;
            Ok(())
        });
        // A body that is still being tokenised has no client left.
        runtime.shutdown_background();
        served
    }
}

/// Says on standard error what is about to be served.
fn announce(name: &str, model: &Model) {
    let memory = &model.plan().memory;
    let weights = ByteSize(model.plan().weight_bytes());
    eprintln!("model: {name} ({} in {})", model.architecture(), model.dtype().name());
    eprintln!("context: {} tokens; {memory}", memory.context);
    eprintln!("memory: up to {}, of which {weights} are weights", ByteSize(memory.total()));
}

/// Starts to listen for SIGTERM. The future completes when that comes.
#[cfg(unix)]
fn terminated() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut signals = signal(SignalKind::terminate()).context("cannot catch SIGTERM")?;
    Ok(async move { _ = signals.recv().await })
}

#[cfg(not(unix))]
fn terminated() -> Result<impl Future<Output = ()>> {
    Ok(std::future::pending())
}

//! The OpenAI protocol. The main thread speaks HTTP, and the library's engine runs the model for all requests.

mod chat;
mod completions;
mod error;
mod parameters;
mod response;
mod routes;

use std::net::TcpListener;

use anyhow::{Context, Result, bail, ensure};
use axum::serve::ListenerExt;
use burn_moe::Tokenizer;
use burn_moe::engine::{Engine, EngineOptions};
use bytesize::ByteSize;
use clap::Args;
use tokio::sync::Semaphore;

use crate::options::ModelOptions;
use crate::progress;

const KEY_VARIABLE: &str = "BURN_MOE_API_KEY";
/// Threads that parse and tokenize requests, which takes many times a body's size in memory.
const READERS: usize = 4;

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
    /// The most sequences that run at once; they share one pool of cache pages
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    sequences: u16,
    /// The most requests beyond those that may wait
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    max_body: ByteSize,
    #[command(flatten)]
    model: ModelOptions,
}

/// What requests share. It lasts as long as the process.
struct Server {
    name: String,
    started: u64,
    key: Option<String>,
    max_body: usize,
    /// One permit for each request that may be running or waiting.
    room: Semaphore,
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
        let longest = model.max_context();
        let engine = Engine::new(model, tokenizer, &engine)?;
        let context = engine.size().context;
        if context < longest && self.model.context().is_none() {
            tracing::warn!("memory allows a context of {context} tokens, of the model's {longest}");
        }

        let server: &'static Server = Box::leak(Box::new(Server {
            name: self.model.name(),
            started: response::now(),
            key,
            max_body: usize::try_from(self.max_body.0).unwrap_or(usize::MAX),
            room: Semaphore::new(usize::from(self.sequences) + usize::from(self.queue)),
            engine,
        }));
        if let Err(error) = server.engine.template() {
            tracing::warn!("/v1/chat/completions will refuse every request: {error}");
        }

        let runtime =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(READERS).enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        // A token is a small write, which should not wait for the last one's acknowledgement.
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        eprintln!("listening on http://{address}");
        runtime.spawn(axum::serve(listener, routes::router(server)).into_future());
        runtime.block_on(server.engine.stopped());
        bail!("the engine's thread has stopped")
    }
}

//! The OpenAI protocol. One thread speaks HTTP, and the main thread runs the model for all requests together.

mod chat;
mod completions;
mod engine;
mod error;
mod parameters;
mod response;
mod routes;
mod sequence;

use std::net::TcpListener;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use burn_moe::Tokenizer;
use burn_moe::chat::ChatTemplate;
use bytesize::ByteSize;
use clap::Args;
use tokio::sync::Semaphore;

use crate::options::ModelOptions;
use crate::progress;
use engine::{Engine, Load};
use sequence::Sequence;

const DEFAULT_CONTEXT: usize = 4096;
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
    /// The most sequences that run at once; each has a context of its own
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
    tokenizer: Tokenizer,
    /// Without one, the server still completes text.
    template: burn_moe::Result<ChatTemplate>,
    vocab_size: usize,
    context: usize,
    key: Option<String>,
    max_body: usize,
    /// One permit for each request that may be running or waiting.
    room: Semaphore,
    engine: mpsc::Sender<Vec<Sequence>>,
    load: Load,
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
        let (tokenizer, slots) = (Tokenizer::load(&path)?, usize::from(self.sequences));
        let options = options.with_room_for(slots, self.model.context().unwrap_or(DEFAULT_CONTEXT));
        let model = progress::load(&path, &options)?;
        let context = self.model.context().unwrap_or(DEFAULT_CONTEXT.min(model.max_context()));
        let engine = Engine::new(&model, slots, context)?;

        let (sender, requests) = mpsc::channel();
        let server: &'static Server = Box::leak(Box::new(Server {
            name: self.model.name(),
            started: response::now(),
            template: ChatTemplate::of(&tokenizer),
            tokenizer,
            vocab_size: model.vocab_size(),
            context,
            key,
            max_body: usize::try_from(self.max_body.0).unwrap_or(usize::MAX),
            room: Semaphore::new(slots + usize::from(self.queue)),
            engine: sender,
            load: Load::default(),
        }));
        if let Err(error) = &server.template {
            tracing::warn!("/v1/chat/completions will refuse every request: {error}");
        }

        let runtime =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(READERS).enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        // A token is a small write, which should not wait for the last one's acknowledgement.
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        std::thread::spawn(move || runtime.block_on(axum::serve(listener, routes::router(server)).into_future()));
        eprintln!("listening on http://{address}");
        engine.run(&requests, &server.load);
        Ok(())
    }
}

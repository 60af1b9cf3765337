//! Concurrent tokio tasks that share one model: `cargo run --release --example concurrent -- MODEL`.

use std::error::Error;

use burn_moe::engine::{Engine, EngineOptions, Request};
use burn_moe::{DeviceChoice, LoadOptions, Model, Tokenizer};
use tokio::task::JoinSet;

const PROMPTS: [&str; 3] = ["The three primary colors are", "The capital of Peru is", "A router sends each token to"];

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("usage: concurrent MODEL")?;
    let options = EngineOptions::default();
    let model = Model::load(&path, &LoadOptions::new(&DeviceChoice::Auto.open()?).with_pool(&options.pool))?;
    let engine = Engine::new(model, Tokenizer::load(&path)?, &options)?;

    let mut tasks = JoinSet::new();
    for prompt in PROMPTS {
        let engine = engine.clone();
        tasks.spawn(async move {
            let reply = engine.submit(Request::text(prompt).with_max_tokens(32))?.whole().await?;
            println!("{prompt}{} ({} tokens)", reply.text(), reply.usage.completion_tokens);
            Ok::<(), burn_moe::Error>(())
        });
    }
    for result in tasks.join_all().await {
        result?;
    }
    Ok(())
}

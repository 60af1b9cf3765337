//! A model's perplexity on a text, and how evenly it used its experts.
//!
//! ```sh
//! cargo run --release -p burn-moe --example evaluate -- tests/fixtures/granite_moe "The router reads a token."
//! ```

use std::error::Error;
use std::ops::ControlFlow;

use burn_moe::eval::{self, EvalOptions};
use burn_moe::{DeviceChoice, LoadOptions, Model, Tokenizer};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, text] = arguments.as_slice() else { return Err("usage: evaluate MODEL TEXT".into()) };

    let model = Model::load(path, &LoadOptions::new(&DeviceChoice::Auto.open()?))?;
    let ids = Tokenizer::load(path)?.encode(text, true)?;
    let report = eval::perplexity(&model, &ids, &EvalOptions::default().with_experts(), |progress| {
        eprintln!("{} of {} tokens", progress.done, progress.total);
        ControlFlow::Continue(())
    })?;

    println!("perplexity {:.2} over {} tokens", report.perplexity, report.windows.tokens);
    for layer in report.experts.unwrap_or_default().layers {
        println!("layer {}: evenness {:.3}, {} experts unused", layer.layer, layer.evenness(), layer.unused());
    }
    Ok(())
}

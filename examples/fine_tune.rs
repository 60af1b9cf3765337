//! Trains a LoRA adapter on a text, and saves it as a PEFT folder. The model may be quantised.
//!
//! ```sh
//! cargo run --release -p burn-moe --example fine_tune -- MODEL TEXT_FILE OUT_FOLDER [STEPS]
//! ```

use std::ops::ControlFlow;

use burn_moe::burn::module::Module;
use burn_moe::burn::optim::{AdamWConfig, GradientsParams};
use burn_moe::eval::{self, EvalOptions};
use burn_moe::{DeviceChoice, LoadOptions, LoraConfig, Model, Tokenizer};

const WINDOW: usize = 256;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, text, out, rest @ ..] = &arguments[..] else { return Err("give MODEL TEXT_FILE OUT_FOLDER".into()) };
    let steps = rest.first().map_or(Ok(20), |steps| steps.parse())?;

    let ids = Tokenizer::load(path)?.encode(&eval::read_text(text)?, true)?;
    let (training, held_out) = ids.split_at(ids.len() - (ids.len() / 5).min(4 * WINDOW));
    let perplexity = |model: &Model| {
        eval::perplexity(model, held_out, &EvalOptions::default(), |_| ControlFlow::Continue(()))
            .map(|it| it.perplexity)
    };

    let model = Model::load(path, &LoadOptions::new(&DeviceChoice::Auto.open()?))?;
    println!("held-out perplexity {:.2}", perplexity(&model)?);
    let mut model = model.apply_lora(&LoraConfig::new(8).with_experts())?.train();
    let mut optimiser = AdamWConfig::new().init();
    for window in training.chunks_exact(WINDOW.min(training.len())).cycle().take(steps) {
        let loss = model.loss(&[window])?;
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimiser.step(3e-4, model, gradients);
        println!("loss {:.3}", loss.into_scalar::<f32>());
    }

    let model = model.valid();
    println!("held-out perplexity {:.2}", perplexity(&model)?);
    Ok(model.save_lora(out)?)
}

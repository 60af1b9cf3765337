//! Ranks a model's experts on a text, keeps the best three quarters, and saves what is left.
//!
//! ```sh
//! cargo run --release -p burn-moe --features gguf --example prune -- MODEL TEXT_FILE OUT.gguf
//! ```

use std::ops::ControlFlow::Continue;

use burn_moe::convert::{ConvertOptions, WeightType};
use burn_moe::eval::{self, EvalOptions, RankBy};
use burn_moe::{DeviceChoice, LoadOptions, Model, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, text, out] = &arguments[..] else { return Err("give MODEL TEXT_FILE OUT.gguf".into()) };
    let ids = Tokenizer::load(path)?.encode(&eval::read_text(text)?, true)?;
    let (calibration, held_out) = ids.split_at(ids.len() / 2);

    let (model, options) = (Model::load(path, &LoadOptions::new(&DeviceChoice::Auto.open()?))?, EvalOptions::default());
    let perplexity =
        |model: &Model| eval::perplexity(model, held_out, &options, |_| Continue(())).map(|it| it.perplexity);
    println!("all experts: perplexity {:.2}", perplexity(&model)?);

    let ranking = eval::rank_experts(&model, calibration, &options, |_| Continue(()))?;
    let count = ranking.layers[0].counts.len() * 3 / 4;
    // A mask copies no weight, so it is the quick way to compare choices.
    for by in [RankBy::Use, RankBy::Norm] {
        println!("the best {count} by {by:?}: perplexity {:.2}", perplexity(&model.masked(&ranking.top(count, by)?)?)?);
    }
    let pruned = model.pruned(&ranking.top(count, RankBy::Norm)?)?;
    pruned.save(out, &ConvertOptions::new(WeightType::Q8_0), |_| Continue(()))?;
    Ok(())
}

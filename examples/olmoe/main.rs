//! An architecture of your own, which `model.rs` defines. This continues a text with it, and looks at its tensors.
//!
//! ```sh
//! cargo run --release -p burn-moe --example olmoe -- tests/fixtures/olmoe "The router reads a token."
//! ```

mod model;

use std::error::Error;

use burn_moe::burn::tensor::activation::softmax;
use burn_moe::{DeviceChoice, GenerateOptions, LoadOptions, Model, Tokenizer};
use model::Olmoe;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, text] = arguments.as_slice() else { return Err("usage: olmoe MODEL TEXT".into()) };

    let model = Model::load_as::<Olmoe>(path, &LoadOptions::new(&DeviceChoice::Auto.open()?))?;
    let tokenizer = Tokenizer::load(path)?;
    let ids = tokenizer.encode(text, true)?;

    let options = GenerateOptions::new(16).with_end_tokens(tokenizer.end_tokens());
    let continuation = model.generate(&ids, &options)?.collect::<Result<Vec<u32>, _>>()?;
    println!("{text}{}", tokenizer.decode(&continuation)?);

    for (layer, logits) in model.forward(&ids)?.router_logits {
        let share: f32 = softmax(logits, 1).max_dim(1).mean().into_scalar();
        println!("layer {layer}: a token's first expert has a probability of {share:.2} on average");
    }
    Ok(())
}

//! Converts a model, and prints how far it has come.
//!
//! ```sh
//! cargo run --release -p burn-moe --features gguf --example convert -- SOURCE OUT.gguf q4_k_m
//! ```

use std::error::Error;
use std::ops::ControlFlow;

use burn_moe::convert::{ConvertOptions, convert};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [source, out, weights] = arguments.as_slice() else {
        return Err("usage: convert SOURCE OUT TYPE".into());
    };

    let mut shown = 0;
    let converted = convert(source, out, &ConvertOptions::new(weights.parse()?), |progress| {
        let tenths = 10 * progress.done / progress.total;
        if tenths > shown {
            eprintln!("{:3}% {}", 10 * tenths, progress.tensor);
            shown = tenths;
        }
        ControlFlow::Continue(())
    })?;
    println!("{out}: {} tensors in {} bytes", converted.tensors, converted.bytes);
    Ok(())
}

//! Streams a model's reply to a question: `cargo run --release --example inference -- MODEL [QUESTION]`.
//!
//! MODEL is a folder, or a GGUF file with `--features gguf`. A model with no chat template continues the text.

use std::error::Error;
use std::io::Write;

use burn_moe::chat::{Chat, Piece};
use burn_moe::{DeviceChoice, GenerateOptions, LoadOptions, Model, Tokenizer};

const MAX_TOKENS: usize = 256;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: inference MODEL [QUESTION]")?;
    let question = arguments.next().unwrap_or_else(|| "What are the three primary colors?".into());

    let model = Model::load(&path, &LoadOptions::new(&DeviceChoice::Auto.open()?))?;
    let tokenizer = Tokenizer::load(&path)?;

    if tokenizer.chat_template().is_some() {
        let mut chat = Chat::new(&model, &tokenizer, 4096)?;
        (chat.max_tokens, chat.options.thinking) = (MAX_TOKENS, Some(false));
        for piece in chat.say(&question)? {
            if let Piece::Answer(text) = piece? {
                show(&text)?;
            }
        }
    } else {
        let options = GenerateOptions::new(MAX_TOKENS)
            .with_sampling(tokenizer.sampling())
            .with_end_tokens(tokenizer.end_tokens());
        let mut text = tokenizer.stream().until(tokenizer.stop_strings());
        for id in model.generate(&tokenizer.encode(&question, true)?, &options)? {
            show(&text.push(id?)?)?;
            if text.stopped() {
                break;
            }
        }
        show(&text.finish()?)?;
    }
    Ok(show("\n")?)
}

fn show(text: &str) -> std::io::Result<()> {
    let mut out = std::io::stdout().lock();
    out.write_all(text.as_bytes())?;
    out.flush()
}

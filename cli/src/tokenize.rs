use std::io::{BufWriter, Write};

use anyhow::Result;
use burn_moe::Tokenizer;
use burn_moe::hub::Files;
use clap::Args;

use crate::options::{ModelOptions, text_or_stdin};

#[derive(Args)]
pub struct Tokenize {
    /// The text; - reads standard input
    text: String,
    /// Leave out the tokens that the model expects around a text
    #[arg(long)]
    no_special: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let tokenizer = Tokenizer::load(self.model.path(Files::Tokenizer)?)?;
        let ids = tokenizer.encode(&text_or_stdin(self.text)?, !self.no_special)?;
        let mut out = BufWriter::new(std::io::stdout().lock());
        // As an I/O error, a closed pipe ends the program quietly.
        serde_json::to_writer(&mut out, &ids).map_err(std::io::Error::from)?;
        writeln!(out)?;
        Ok(out.flush()?)
    }
}

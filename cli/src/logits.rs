use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use burn_moe::{Logits, Session};
use burn_moe_checkpoint::Checkpoint;
use clap::Args;

use crate::options::ModelOptions;
use crate::progress;

#[derive(Args)]
pub struct WriteLogits {
    /// Token ids, separated by commas
    #[arg(long, required = true, value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Vec<u32>,
    /// The file to write: F32 `logits` of shape [1, tokens, vocab]
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Tokens to feed in each pass [default: all]
    #[arg(long, value_name = "N")]
    step: Option<NonZeroUsize>,
    #[command(flatten)]
    model: ModelOptions,
}

impl WriteLogits {
    pub fn run(self) -> Result<()> {
        let tokens = self.model.fit(self.ids.len())?;
        let (path, load) = self.model.prepare_to_score()?;
        Checkpoint::open(&path)?.check_output(&self.out)?;
        let model = progress::load(&path, &load.with_room_for(1, tokens))?;
        let mut session = Session::new(&model, 1, tokens)?;
        let mut logits = Vec::new();
        for ids in self.ids.chunks(self.step.map_or(tokens, NonZeroUsize::get)) {
            logits.extend(session.feed(&[(0, ids)], Logits::All)?);
        }
        Ok(burn_moe_checkpoint::write_f32(&self.out, "logits", &[1, tokens, model.vocab_size()], &logits)?)
    }
}

//! `eval rank`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use burn_moe::Tokenizer;
use burn_moe::eval::{self, EvalOptions, RankBy};
use clap::{Args, ValueEnum};

use super::{Text, with_bar};
use crate::options::ModelOptions;
use crate::progress;

#[derive(Args)]
pub struct Rank {
    /// A UTF-8 text
    file: PathBuf,
    /// Tokens in each window [default: 512, or the context if that is shorter]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Print only the best N experts of each layer, for `convert --keep-experts`
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// What makes an expert one of the best
    #[arg(long, value_enum, default_value_t, requires = "keep")]
    by: By,
    #[command(flatten)]
    model: ModelOptions,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum By {
    /// The mean norm of its weighted output
    #[default]
    Norm,
    /// The number of tokens that go to it
    Use,
}

impl Rank {
    pub fn run(self) -> Result<()> {
        let contents = eval::read_text(&self.file)?;
        let (path, load) = self.model.prepare_to_score()?;
        let ids = Tokenizer::load(&path)?.encode(&contents, true)?;
        let text = Text { file: self.file, window: self.window, stride: None };
        let (options, context) = text.options(&ids, EvalOptions::default(), &self.model);
        let model = progress::load(&path, &load.with_room_for(1, context))?;
        let ranking = with_bar("tokens", |progress| eval::rank_experts(&model, &ids, &options, progress))?;
        let json = match (self.keep, self.by) {
            (Some(count), By::Norm) => serde_json::to_string(&ranking.top(count, RankBy::Norm)?),
            (Some(count), By::Use) => serde_json::to_string(&ranking.top(count, RankBy::Use)?),
            (None, _) => serde_json::to_string(&ranking),
        };
        Ok(writeln!(std::io::stdout(), "{}", json?)?)
    }
}

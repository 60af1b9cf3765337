//! The measurements that write a file.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn_moe::Tokenizer;
use burn_moe::eval::{self, EvalOptions, Progress, Saving, Windows};
use burn_moe_checkpoint::is_same_file;
use clap::Args;

use super::{Text, with_bar};
use crate::interrupt;
use crate::options::ModelOptions;

#[derive(Args)]
pub struct Save {
    #[command(flatten)]
    text: Text,
    /// The file to write, whose name ends in .gguf
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace an earlier file of this kind
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Save {
    pub fn run(
        self,
        save: impl FnOnce(
            Saving,
            &[u32],
            &EvalOptions,
            &mut dyn FnMut(Progress) -> ControlFlow<()>,
        ) -> burn_moe::Result<Windows>,
    ) -> Result<()> {
        let out = self.out.display();
        ensure!(!is_same_file(&self.out, &self.text.file), "cannot write {out}: it is the file that is being read");
        let text = eval::read_text(&self.text.file)?;
        let (path, load) = self.model.prepare_to_score()?;
        let ids = Tokenizer::load(&path)?.encode(&text, true)?;
        drop(text);
        let (options, context) = self.text.options(&ids, EvalOptions::default(), &self.model);
        let load = load.with_room_for(1, context);
        interrupt::catch_signals()?;
        let saving = Saving::new(&path, &load, &self.out).with_force(self.force);
        let windows = with_bar("tokens", |progress| save(saving, &ids, &options, progress))?;
        Ok(writeln!(std::io::stdout(), "{out}: {} tokens in {} windows", windows.tokens, windows.count)?)
    }
}

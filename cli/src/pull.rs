use anyhow::Result;
use burn_moe::hub;
use clap::Args;

use crate::progress;

#[derive(Args)]
pub struct Pull {
    /// OWNER/NAME, with :TYPE or /FILE.gguf for one of its GGUF models, and with @REVISION for another than main
    name: String,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        println!("{}", progress::download(|report| hub::pull(&self.name, report))?.display());
        Ok(())
    }
}

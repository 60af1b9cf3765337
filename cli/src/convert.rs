use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use burn_moe::convert::{ConvertOptions, WeightType, convert};
use bytesize::ByteSize;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::options::ModelOptions;

#[derive(Args)]
pub struct Convert {
    /// What to write: a GGUF file if the name ends in .gguf, else a folder of safetensors
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// The type of the weights; a folder takes f32, f16 or bf16
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, value_parser = weight_types())]
    weights: WeightType,
    /// Replace the file, or the model in the folder
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    model: ModelOptions,
}

fn weight_types() -> impl TypedValueParser<Value = WeightType> {
    PossibleValuesParser::new(WeightType::ALL.iter().map(|kind| kind.name())).try_map(|name| name.parse::<WeightType>())
}

impl Convert {
    pub fn run(self) -> Result<()> {
        static INTERRUPTED: AtomicBool = AtomicBool::new(false);
        let (source, _) = self.model.prepare()?;
        // Stopping between two writes removes the temporary files.
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")?;

        let bar = crate::progress::bar("{msg:40!} {wide_bar} {bytes}/{total_bytes} {eta}");
        let options = ConvertOptions::new(self.weights).with_force(self.force);
        let converted = convert(source, &self.out, &options, |progress| {
            bar.set_length(progress.total);
            bar.set_message(progress.tensor.to_owned());
            bar.set_position(progress.done);
            if INTERRUPTED.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        bar.finish_and_clear();
        let converted = converted?;
        let (out, size) = (self.out.display(), ByteSize(converted.bytes));
        Ok(writeln!(std::io::stdout(), "{out}: {} tensors, {size}", converted.tensors)?)
    }
}

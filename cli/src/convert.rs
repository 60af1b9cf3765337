use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use burn_moe::convert::{ConvertOptions, WeightType, convert};
use bytesize::ByteSize;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::interrupt;
use crate::options::ModelOptions;

#[derive(Args)]
pub struct Convert {
    /// What to write: a GGUF file if the name ends in .gguf, else a folder of safetensors
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// The type of the weights; a folder takes f32, f16 or bf16
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, value_parser = weight_types())]
    weights: WeightType,
    /// An importance matrix from `eval imatrix` or llama.cpp, which makes quantised weights more accurate
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Prune to the experts in this JSON file, such as `eval rank --keep N` prints
    #[arg(long, value_name = "FILE")]
    keep_experts: Option<PathBuf>,
    /// Replace the file, or the model in the folder
    #[arg(long)]
    force: bool,
    /// Write a GGUF file even if llama.cpp would ignore one of its settings and give other answers
    #[arg(long)]
    burn_moe_only: bool,
    #[command(flatten)]
    model: ModelOptions,
}

fn weight_types() -> impl TypedValueParser<Value = WeightType> {
    PossibleValuesParser::new(WeightType::ALL.iter().map(|kind| kind.name())).try_map(|name| name.parse::<WeightType>())
}

impl Convert {
    pub fn run(self) -> Result<()> {
        self.model.start_threads()?;
        let keep_experts = self.keep_experts.as_deref().map(burn_moe_checkpoint::read_json).transpose()?;
        if self.keep_experts.as_ref().is_some_and(|file| burn_moe_checkpoint::is_same_file(file, &self.out)) {
            anyhow::bail!("{} is the list of experts, so it cannot be written to", self.out.display());
        }
        let source = self.model.path(burn_moe::hub::Files::All)?;
        interrupt::catch_signals()?;

        let bar = crate::progress::bar("{msg:40!} {wide_bar} {bytes}/{total_bytes} {eta}");
        let mut options =
            ConvertOptions::new(self.weights).with_force(self.force).with_burn_moe_only(self.burn_moe_only);
        (options.imatrix, options.lora, options.keep_experts) = (self.imatrix, self.model.lora, keep_experts);
        let converted = convert(source, &self.out, &options, |progress| {
            bar.set_length(progress.total);
            bar.set_message(progress.tensor.to_owned());
            bar.set_position(progress.done);
            interrupt::go_on()
        });
        bar.finish_and_clear();
        let converted = converted?;
        let out = self.out.display();
        let size = ByteSize(converted.bytes);
        Ok(writeln!(std::io::stdout(), "{out}: {} tensors, {size}", converted.tensors)?)
    }
}

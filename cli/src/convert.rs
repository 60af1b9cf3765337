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
        let source = self.model.path(burn_moe::hub::Files::All)?;
        // Stopping between two writes removes the temporary files.
        catch_signals()?;

        let bar = crate::progress::bar("{msg:40!} {wide_bar} {bytes}/{total_bytes} {eta}");
        let options = ConvertOptions::new(self.weights).with_force(self.force).with_burn_moe_only(self.burn_moe_only);
        let converted = convert(source, &self.out, &options, |progress| {
            bar.set_length(progress.total);
            bar.set_message(progress.tensor.to_owned());
            bar.set_position(progress.done);
            if INTERRUPTED.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        bar.finish_and_clear();
        let converted = converted?;
        let out = self.out.display();
        let size = ByteSize(converted.bytes);
        Ok(writeln!(std::io::stdout(), "{out}: {} tensors, {size}", converted.tensors)?)
    }
}

/// Set by a signal that asks the program to end.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Catches Ctrl-C, SIGTERM and SIGHUP. ctrlc's `termination` feature would also catch the last two in `chat`, where
/// the handler only ends a reply, and would undo `nohup`.
fn catch_signals() -> Result<()> {
    extern "C" fn interrupt(_: std::ffi::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }

    #[cfg(unix)]
    for signal in [libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            if libc::signal(signal, libc::SIG_IGN) != libc::SIG_IGN {
                libc::signal(signal, interrupt as *const () as libc::sighandler_t);
            }
        }
    }
    ctrlc::set_handler(|| interrupt(0)).context("cannot catch Ctrl-C")
}

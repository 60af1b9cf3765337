//! The `burn-moe` program. Results go to standard output, and everything else to standard error.

mod bench;
mod chat;
mod convert;
mod devices;
mod eval;
mod generate;
mod inspect;
mod interrupt;
mod log;
mod logits;
mod options;
mod panics;
mod progress;
mod pull;
mod sampling;
mod selftest;
mod serve;
mod speed;
mod table;
mod tokenize;
mod worker;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

/// Runs mixture-of-experts language models on Burn.
#[derive(Parser)]
#[command(name = "burn-moe", version)]
enum Command {
    /// Continue a prompt
    Generate(generate::Generate),
    /// Hold a conversation in the terminal
    Chat(chat::Chat),
    /// Serve the OpenAI protocol
    Serve(serve::Serve),
    /// Run some layers of a model for a client on another machine
    Worker(worker::Worker),
    /// Download a model from the hub or update it, and print its path
    Pull(pull::Pull),
    /// Convert a model between safetensors and GGUF, or quantise it
    Convert(convert::Convert),
    /// Measure a model's perplexity, its divergence from another, or its accuracy
    Eval(eval::Eval),
    /// Print the token ids of a text, as a JSON array
    Tokenize(tokenize::Tokenize),
    /// Write the logits of some token ids to a safetensors file
    Logits(logits::WriteLogits),
    /// Print how a model would be loaded, and whether it fits; uploads nothing
    Inspect(inspect::Inspect),
    /// Measure tokens a second, on random ids
    Bench(bench::Bench),
    /// List the devices, with their memory and what keeps any from being used
    Devices(devices::Devices),
    /// Check every kernel against its definition on this device, and measure its bandwidth
    Selftest(selftest::Selftest),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Generate(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Worker(command) => command.run(),
        Command::Pull(command) => command.run(),
        Command::Convert(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Tokenize(command) => command.run(),
        Command::Logits(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Devices(command) => command.run(),
        Command::Selftest(command) => command.run(),
    }
}

fn main() -> ExitCode {
    log::install();
    burn_moe_checkpoint::catch_bus_errors();
    match panics::as_errors(|| run(Command::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading has what they wanted.
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

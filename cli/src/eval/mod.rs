mod rank;
mod report;
mod save;

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result};
use burn_moe::Tokenizer;
use burn_moe::eval::{self, EvalOptions, Item, ItemFile, Progress, Reference};
use burn_moe::hub::Files;
use burn_moe_rocm::DeviceInfo;
use clap::{Args, Subcommand};

use crate::options::ModelOptions;
use crate::{interrupt, progress};
use report::{Output, Report};
use save::Save;

#[derive(Args)]
pub struct Eval {
    #[command(subcommand)]
    measure: Measure,
}

#[derive(Subcommand)]
enum Measure {
    /// How well the model predicts a text
    Perplexity(Perplexity),
    /// How far its predictions are from a reference model's: KL(reference ‖ model), and top-1 agreement
    Kl(Kl),
    /// Its accuracy on multiple-choice items, by log-likelihood
    Choice(Choice),
    /// Score each expert by its use and its weighted output on a text, as JSON
    Rank(rank::Rank),
    /// Save its predictions on a text, for `kl --against`
    Reference(Save),
    /// Save an importance matrix, for `convert --imatrix` or llama.cpp
    Imatrix(Save),
}

impl Eval {
    pub fn run(self) -> Result<()> {
        match self.measure {
            Measure::Perplexity(command) => command.run(),
            Measure::Kl(command) => command.run(),
            Measure::Choice(command) => command.run(),
            Measure::Rank(command) => command.run(),
            Measure::Reference(command) => {
                command.run(|to, ids, options, bar| eval::save_reference(to, ids, options, bar))
            }
            Measure::Imatrix(command) => command.run(|to, ids, options, bar| eval::save_imatrix(to, ids, options, bar)),
        }
    }
}

#[derive(Args)]
struct Text {
    /// A UTF-8 text
    file: PathBuf,
    /// Tokens in each window [default: 512, or the context if that is shorter]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Tokens from the start of one window to the start of the next [default: half a window]
    #[arg(long, value_name = "N")]
    stride: Option<usize>,
}

impl Text {
    /// The measurement's options, and the most tokens that a window of `ids` can have.
    fn options(&self, ids: &[u32], mut options: EvalOptions, model: &ModelOptions) -> (EvalOptions, usize) {
        (options.window, options.stride, options.context) = (self.window, self.stride, model.context());
        (options, room(self.window.unwrap_or(EvalOptions::DEFAULT_WINDOW).min(ids.len()), model))
    }
}

#[derive(Args)]
struct Perplexity {
    #[command(flatten)]
    text: Text,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    model: ModelOptions,
}

impl Perplexity {
    fn run(self) -> Result<()> {
        self.output.check(&self.text.file)?;
        let text = eval::read_text(&self.text.file)?;
        let (path, load) = self.model.prepare_to_score()?;
        self.output.check_model(&path)?;
        let ids = Tokenizer::load(&path)?.encode(&text, true)?;
        drop(text);
        let (options, context) = self.text.options(&ids, self.output.options(&self.model), &self.model);
        let model = progress::load(&path, &load.with_room_for(1, context))?;
        let found = with_bar("tokens", |progress| eval::perplexity(&model, &ids, &options, progress))?;
        self.output.write(Report::perplexity(found), &model, &self.text.file)
    }
}

#[derive(Args)]
struct Kl {
    #[command(flatten)]
    text: Text,
    /// The reference, such as the model before it was quantised: a folder, a GGUF file, a hub name, or a file
    /// from `eval reference`
    #[arg(long, value_name = "MODEL")]
    against: PathBuf,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    model: ModelOptions,
}

impl Kl {
    fn run(self) -> Result<()> {
        self.output.check(&self.text.file)?;
        let text = eval::read_text(&self.text.file)?;
        let (path, load) = self.model.prepare_to_score()?;
        self.output.check_model(&path)?;
        let against = self.model.path_of(&self.against, Files::All)?;
        self.output.check_model(&against)?;
        if let Some(saved) = Reference::open(&against)? {
            let ids = Tokenizer::load(&path)?.encode(&text, true)?;
            drop(text);
            let (options, _) = self.text.options(&ids, self.output.options(&self.model), &self.model);
            let window = saved.check(&ids, &options)?.window.min(ids.len());
            let model = progress::load(&path, &load.with_room_for(1, room(window, &self.model)))?;
            let found = with_bar("tokens", |progress| eval::kl_saved(&model, &saved, &ids, &options, progress))?;
            return self.output.write(Report::kl(found), &model, &self.text.file);
        }
        let ids = eval::encode_for_both(&text, &Tokenizer::load(&path)?, &Tokenizer::load(&against)?)?;
        drop(text);
        let (options, context) = self.text.options(&ids, self.output.options(&self.model), &self.model);

        let mut load = load.with_room_for(1, context);
        let model = progress::load(&path, &load)?;
        // The reference gets what is left. On the CPU, a limit that nobody set would count mapped files against it.
        if load.memory_limit.is_some() || !DeviceInfo::of(&load.device).is_host {
            let devices = model.plan().memory.devices.iter().take(1 + load.more_devices.len());
            load.memory_limit = devices.filter_map(|on| Some(on.limit?.saturating_sub(on.total()))).min();
        }
        load.lora = None;
        let reference = progress::load(&against, &load)
            .context("cannot load the reference beside the model; `eval reference` can save its side first")?;
        let found = with_bar("tokens", |progress| eval::kl(&model, &reference, &ids, &options, progress))?;
        self.output.write(Report::kl(found), &model, &self.text.file)
    }
}

#[derive(Args)]
struct Choice {
    /// JSON Lines or a JSON array: {"context", "choices", "answer"}, or rows of HellaSwag, ARC or MMLU
    file: PathBuf,
    /// What goes between a context and each choice [default: a space, unless one is there]
    #[arg(long, value_name = "TEXT")]
    delimiter: Option<String>,
    /// Items run together, up to 256
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    sequences: u16,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    model: ModelOptions,
}

impl Choice {
    fn run(self) -> Result<()> {
        self.output.check(&self.file)?;
        // Items need the tokenizer, but a file that cannot be read should cost no download.
        let mut file = ItemFile::read(&self.file)?;
        if let Some(delimiter) = &self.delimiter {
            file = file.with_delimiter(delimiter.as_str());
        }
        let (path, load) = self.model.prepare_to_score()?;
        self.output.check_model(&path)?;
        let items = file.items(&Tokenizer::load(&path)?)?;
        drop(file);
        let options = self.output.options(&self.model).with_sequences(self.sequences.into());
        let context = room(items.iter().map(Item::length).max().unwrap_or(1), &self.model);
        // Each sequence may have a snapshot.
        let model = progress::load(&path, &load.with_room_for(2 * options.sequences.min(items.len()), context))?;
        let found = with_bar("items", |progress| eval::choice(&model, &items, &options, progress))?;
        self.output.write(Report::choice(found), &model, &self.file)
    }
}

/// The tokens to plan for. What does not fit `--context` is refused by the measurement, which can name it.
fn room(tokens: usize, model: &ModelOptions) -> usize {
    tokens.clamp(1, model.context().unwrap_or(usize::MAX))
}

fn with_bar<T>(unit: &str, measure: impl FnOnce(&mut dyn FnMut(Progress) -> ControlFlow<()>) -> T) -> T {
    let bar = progress::bar(&format!("{{wide_bar}} {{pos}}/{{len}} {unit} {{eta}}"));
    let result = measure(&mut |progress: Progress| {
        bar.set_length(progress.total as u64);
        bar.set_position(progress.done as u64);
        interrupt::go_on()
    });
    bar.finish_and_clear();
    result
}

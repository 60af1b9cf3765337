//! The options that `generate`, `chat` and `bench` share.

use anyhow::Result;
use burn_moe::chat::Message;
use burn_moe::{Sampling, Tokenizer};
use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct SamplingOptions {
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Drop tokens less likely than P times the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Scales down the logits of tokens in the prompt or the output; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Is taken from the logits of tokens in the output
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Is taken from a token's logit each time that it is output
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Args)]
pub struct StopOptions {
    /// End the output before this text, but not a reply's reasoning; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl StopOptions {
    /// The model's stop strings, and those of the flags.
    pub fn stop_strings(&self, tokenizer: &Tokenizer) -> Vec<String> {
        [tokenizer.stop_strings(), self.stop.as_slice()].concat()
    }
}

impl SamplingOptions {
    /// The model's `defaults`, with what the flags change.
    pub fn over(&self, defaults: &Sampling) -> Result<Sampling> {
        let mut sampling = defaults.clone();
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty = self.repetition_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.seed = self.seed;
        sampling.check()?;
        Ok(sampling)
    }

    /// What the flags alone ask for. A filter without a temperature samples at 1.
    pub fn alone(&self) -> Result<Sampling> {
        let mut defaults = Sampling::default();
        if self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some() {
            defaults.temperature = 1.0;
        }
        self.over(&defaults)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Conversation")]
pub struct ConversationOptions {
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Whether the model reasons before it answers [default: as its template says]
    #[arg(long, value_enum)]
    thinking: Option<Switch>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Switch {
    On,
    Off,
}

impl ConversationOptions {
    /// The messages before the user's first.
    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text.as_str())).collect()
    }

    pub fn thinking(&self) -> Option<bool> {
        self.thinking.map(|switch| switch == Switch::On)
    }
}

use std::io::Write;

use anyhow::Result;
use burn_moe::chat::{ChatTemplate, Message, TemplateOptions};
use burn_moe::{FinishReason, GenerateOptions, Tokenizer};
use clap::{ArgGroup, Args};
use serde_json::json;

use crate::options::{ModelOptions, text_or_stdin};
use crate::progress;
use crate::sampling::{ConversationOptions, SamplingOptions, StopOptions};
use crate::speed::Stopwatch;

#[derive(Args)]
#[command(group(ArgGroup::new("of_chat").args(["system", "thinking"]).multiple(true).requires("chat")))]
pub struct Generate {
    /// The text to continue; - reads standard input
    prompt: String,
    /// Give the text to the model as a user's message, in its chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_tokens: usize,
    /// Print one JSON object at the end: text, prompt_ids, ids, finish_reason
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    conversation: ConversationOptions,
    #[command(flatten, next_help_heading = "Sampling (by default, as the model's files say)")]
    sampling: SamplingOptions,
    #[command(flatten)]
    stop: StopOptions,
    #[command(flatten)]
    model: ModelOptions,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let prompt = text_or_stdin(self.prompt.clone())?;
        let (path, load) = self.model.prepare()?;
        let tokenizer = Tokenizer::load(&path)?;
        let prompt_ids = self.encode(&prompt, &tokenizer)?;
        let mut options = GenerateOptions::new(self.max_tokens).with_end_tokens(tokenizer.end_tokens());
        options.sampling =
            self.sampling.over(if self.chat { tokenizer.chat_sampling() } else { tokenizer.sampling() })?;
        options.context = self.model.context();
        let context = prompt_ids.len().saturating_add(self.max_tokens).min(options.context.unwrap_or(usize::MAX));
        let model = progress::load(&path, &load.with_room_for(1, context))?;

        let mut stopwatch = Stopwatch::start();
        let mut generation = model.generate(&prompt_ids, &options)?;
        let stream = if self.chat { tokenizer.reply_stream(&prompt_ids)? } else { tokenizer.stream() };
        let mut stream = stream.until(self.stop.stop_strings(&tokenizer).as_slice());
        let (mut out, mut ids, mut text) = (std::io::stdout().lock(), Vec::new(), String::new());
        while !stream.stopped()
            && let Some(id) = generation.next().transpose()?
        {
            stopwatch.tick();
            ids.push(id);
            text.push_str(&stream.push(id)?);
            if !self.json {
                write!(out, "{}", std::mem::take(&mut text))?;
                out.flush()?;
            }
        }
        let stopped = stream.stopped() || generation.finish_reason() == Some(FinishReason::Stop);
        text.push_str(&stream.finish()?);
        if self.json {
            let finish_reason = if stopped { "stop" } else { "length" };
            text = json!({ "text": text, "prompt_ids": prompt_ids, "ids": ids, "finish_reason": finish_reason })
                .to_string();
        }
        writeln!(out, "{text}")?;
        stopwatch.show(generation.usage());
        Ok(())
    }

    fn encode(&self, prompt: &str, tokenizer: &Tokenizer) -> burn_moe::Result<Vec<u32>> {
        if !self.chat {
            return tokenizer.encode(prompt, true);
        }
        let (mut messages, mut options) = (self.conversation.opening(), TemplateOptions::default());
        messages.push(Message::new("user", prompt));
        options.thinking = self.conversation.thinking();
        ChatTemplate::of(tokenizer)?.render_ids(&messages, &options, tokenizer)
    }
}

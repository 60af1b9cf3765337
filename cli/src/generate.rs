use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use burn_moe::chat::{ChatTemplate, Message, ReplyRules, TemplateOptions};
use burn_moe::{Constraint, FinishReason, Format, GenerateOptions, Tokenizer};
use burn_moe_checkpoint::read_text;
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
    /// Print one JSON object at the end: text, prompt_ids, ids, finish_reason, drafted, accepted
    #[arg(long)]
    json: bool,
    /// Write JSON that is valid for the schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Write a text that this regular expression matches
    #[arg(long, value_name = "PATTERN", conflicts_with = "json_schema", allow_hyphen_values = true)]
    regex: Option<String>,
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
        let format = self.format()?;
        let (path, load) = self.model.prepare()?;
        let tokenizer = Tokenizer::load(&path)?;
        let (prompt_ids, constraint) = self.encode(&prompt, format, &tokenizer)?;
        let mut options = GenerateOptions::new(self.max_tokens).with_end_tokens(tokenizer.end_tokens());
        options.sampling =
            self.sampling.over(if self.chat { tokenizer.chat_sampling() } else { tokenizer.sampling() })?;
        options.constraint = constraint;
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
            let usage = generation.usage();
            let object = json!({
                "text": text,
                "prompt_ids": prompt_ids,
                "ids": ids,
                "finish_reason": finish_reason,
                "drafted": usage.drafted_tokens,
                "accepted": usage.accepted_tokens,
            });
            text = object.to_string();
        }
        writeln!(out, "{text}")?;
        stopwatch.show(generation.usage());
        if options.constraint.is_some() && !stopped {
            tracing::warn!("the output reached --max-tokens or the context, so it may not be complete");
        }
        Ok(())
    }

    fn format(&self) -> Result<Option<Format>> {
        let Some(file) = &self.json_schema else { return Ok(self.regex.clone().map(Format::Regex)) };
        Ok(Some(Format::JsonSchema(read_text(file)?.parse().with_context(|| file.display().to_string())?)))
    }

    /// The prompt's ids, and what holds their continuation to `format`.
    fn encode(
        &self,
        prompt: &str,
        format: Option<Format>,
        tokenizer: &Tokenizer,
    ) -> Result<(Vec<u32>, Option<Constraint>)> {
        if !self.chat {
            let constraint = format.map(|format| Constraint::new(&format, tokenizer)).transpose()?;
            return Ok((tokenizer.encode(prompt, true)?, constraint));
        }
        let mut messages = self.conversation.opening();
        messages.push(Message::new("user", prompt));
        let mut options = TemplateOptions::default();
        options.thinking = self.conversation.thinking();
        let template = ChatTemplate::of(tokenizer)?;
        let ids = template.render_ids(&messages, &options, tokenizer)?;
        let mut rules = ReplyRules::default();
        rules.format = format;
        let constraint = rules.compile(&ids, &[], &template, tokenizer)?;
        Ok((ids, constraint))
    }
}

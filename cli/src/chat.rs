use std::io::{ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result, bail};
use burn_moe::chat::{self, ChatTemplate, Piece, Reply};
use burn_moe::{Cancel, Error, FinishReason, Tokenizer};
use burn_moe_checkpoint::strip_bom;
use clap::Args;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::options::ModelOptions;
use crate::progress;
use crate::sampling::{ConversationOptions, SamplingOptions, StopOptions};
use crate::speed::Stopwatch;

const DEFAULT_CONTEXT: usize = 8192;
/// Opens and closes a message of several lines.
const QUOTES: &str = "\"\"\"";
const HELP: &str = "\
/clear   start the conversation again
/exit    leave, as Ctrl-D does
/help    show this
\"\"\"      on a line of its own, start or end a message of several lines
//text   send a message that starts with one slash
Ctrl-C   end a reply";

#[derive(Args)]
pub struct Chat {
    /// The most tokens in a reply [default: as many as the context holds]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    conversation: ConversationOptions,
    #[command(flatten, next_help_heading = "Sampling (by default, as the model's files say)")]
    sampling: SamplingOptions,
    #[command(flatten)]
    stop: StopOptions,
    #[command(flatten)]
    model: ModelOptions,
}

impl Chat {
    pub fn run(self) -> Result<()> {
        let (path, options) = self.model.prepare()?;
        let tokenizer = Tokenizer::load(&path)?;
        let (template, sampling) = (ChatTemplate::of(&tokenizer)?, self.sampling.over(tokenizer.chat_sampling())?);
        let mut pool = self.model.pool(1);
        pool.tokens = Some(pool.context.unwrap_or(DEFAULT_CONTEXT));
        let model = progress::load(&path, &options.with_pool(&pool))?;
        let context = model.plan().memory.context;

        let cancel = Cancel::default();
        let mut chat = chat::Chat::with_template(&model, &tokenizer, template, context)?;
        (chat.messages, chat.options.thinking) = (self.conversation.opening(), self.conversation.thinking());
        (chat.sampling, chat.stop) = (sampling, self.stop.stop_strings(&tokenizer));
        (chat.max_tokens, chat.cancel) = (self.max_tokens.unwrap_or(usize::MAX), Some(cancel.clone()));

        let interactive = std::io::stdin().is_terminal();
        // The prompt belongs on the terminal, wherever standard output goes.
        let config = Config::builder().behavior(if interactive { Behavior::PreferTerm } else { Behavior::Stdio });
        let mut editor = DefaultEditor::with_config(config.build()).context("cannot use the terminal")?;
        if interactive {
            let cancel = cancel.clone();
            ctrlc::set_handler(move || cancel.cancel()).context("cannot catch Ctrl-C")?;
            eprintln!("Ctrl-C ends a reply, Ctrl-D leaves, and /help lists the commands.");
        }
        // The lines so far of a message in quotes.
        let mut quoted: Option<Vec<String>> = None;
        loop {
            let prompt = if quoted.is_some() { "… " } else { "> " };
            let line = match editor.readline(if interactive { prompt } else { "" }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    quoted = None;
                    continue;
                }
                Err(ReadlineError::Eof) if quoted.is_some() => {
                    bail!("the input ended inside {QUOTES}, so that message was not sent")
                }
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Io(error)) if interactive && error.kind() == ErrorKind::InvalidData => {
                    eprintln!("error: that line is not UTF-8, so it was dropped");
                    continue;
                }
                Err(error) => return Err(error).context("cannot read standard input"),
            };
            editor.add_history_entry(line.as_str())?;
            cancel.reset();
            let line = strip_bom(&line);
            let message = match (quoted.take(), line.trim()) {
                (Some(lines), QUOTES) => Some(lines.join("\n")),
                (Some(mut lines), _) => {
                    lines.push(line.trim_end_matches('\r').to_owned());
                    quoted = Some(lines);
                    None
                }
                (None, text) if text.starts_with("//") && is_command(&text[1..]) => Some(text[1..].to_owned()),
                (None, text) if text != QUOTES && !is_command(text) => Some(text.to_owned()),
                (None, command) => {
                    match command {
                        QUOTES => quoted = Some(Vec::new()),
                        "/exit" => return Ok(()),
                        "/clear" => chat.messages = self.conversation.opening(),
                        "/help" | "/?" => eprintln!("{HELP}"),
                        _ => eprintln!("error: {command:?} is no command, and was not sent; /help lists them"),
                    }
                    None
                }
            };
            match message.filter(|text| !text.is_empty()).map(|text| chat.say(&text)) {
                Some(Ok(reply)) => show(reply)?,
                // A person can go on from a full context. A script should stop.
                Some(Err(error @ (Error::Input(_) | Error::Template(_)))) if interactive => {
                    eprintln!("error: {error}; /clear starts again");
                }
                Some(Err(error)) => return Err(error.into()),
                None => {}
            }
            cancel.reset();
        }
    }
}

/// Whether a line starts with a slash and a word, as a command does and a path does not. `/think` is Qwen3's own.
fn is_command(line: &str) -> bool {
    let word = line.strip_prefix('/').and_then(|rest| rest.split(char::is_whitespace).next());
    word.is_some_and(|word| {
        !["", "think"].contains(&word) && word.chars().all(|letter| letter.is_alphabetic() || letter == '?')
    })
}

/// Writes the answer to standard output, and the reasoning, dimmed, to standard error.
fn show(mut reply: Reply<'_, '_>) -> Result<()> {
    let (mut out, mut aside) = (std::io::stdout(), std::io::stderr());
    let (dim, plain) = if aside.is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let mut reasoning = false;
    let mut stopwatch = Stopwatch::start();
    for piece in reply.by_ref() {
        stopwatch.tick();
        match piece? {
            Piece::Reasoning(text) => {
                reasoning = true;
                write!(aside, "{dim}{text}{plain}")?;
            }
            Piece::Answer(text) => {
                if std::mem::take(&mut reasoning) {
                    writeln!(aside, "\n")?;
                }
                write!(out, "{text}")?;
                out.flush()?;
            }
            _ => {}
        }
    }
    writeln!(out)?;
    stopwatch.show(reply.usage());
    if reply.finish_reason() == Some(FinishReason::Length) {
        tracing::warn!("the reply was cut short by --max-tokens or --context");
    }
    Ok(())
}

//! `/v1/completions`.

use std::sync::Arc;

use burn_moe::chat::ReplyRules;
use burn_moe::engine::{Event, Prompt};
use burn_moe::{FinishReason, Logprobs, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::choices::{Choice, Choices, Kind, finite, object};
use super::error::{ApiError, Result};
use super::parameters::Parameters;
use super::pending::Task;
use super::{Server, rules};

const KIND: Kind = Kind { id_prefix: "cmpl-", object: "text_completion", chunk: "text_completion" };
/// What one token's or alternative's log-probability takes while it is written.
const LOGPROB_BYTES: usize = 256;
/// The protocol's default.
const MAX_TOKENS: usize = 16;
/// The most tokens that a character spans.
const CHARACTER_TOKENS: usize = 4;
const MAX_PROMPTS: usize = 1024;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    Lists(Vec<Vec<u32>>),
}

pub(super) fn task(server: &'static Server, mut parameters: Parameters) -> Result<Task> {
    let tokenizer = server.engine.tokenizer();
    let prompts = parameters.require::<Prompts>("prompt")?;
    let echo = parameters.take::<bool>("echo")?.unwrap_or(false);
    let alternatives = parameters.alternatives("logprobs")?;
    let mut reply = ReplyRules::default();
    reply.format = rules::format("response_format", parameters.take("response_format")?)?;
    let mut settings = parameters.settings(tokenizer.sampling(), MAX_TOKENS, reply)?;
    settings.request.logprobs = alternatives;
    settings.request.prompt_logprobs = echo && alternatives.is_some();
    settings.logprob_bytes = LOGPROB_BYTES;

    let (texts, mut prompts) = match prompts {
        Prompts::Text(text) => (vec![text], Vec::new()),
        Prompts::Texts(texts) => (texts, Vec::new()),
        Prompts::Ids(ids) => (Vec::new(), vec![ids]),
        Prompts::Lists(lists) => (Vec::new(), lists),
    };
    if (texts.len() + prompts.len()) * settings.choices > MAX_PROMPTS {
        return Err(ApiError::invalid(
            "prompt",
            format!("a request may have {MAX_PROMPTS} prompts at most, counting each n times"),
        ));
    }
    for text in &texts {
        prompts.push(tokenizer.encode(text, true)?);
    }
    let mut kept = 0;
    let mut choices = Vec::new();
    for (index, ids) in prompts.iter().enumerate() {
        // A prompt that the engine will refuse is not worth decoding.
        let echo = echo && ids.len() <= server.engine.size().context;
        let echo = echo.then(|| texts.get(index).cloned().map_or_else(|| tokenizer.decode(ids), Ok)).transpose()?;
        kept += 3 * echo.as_ref().map_or(0, String::len);
        choices.push(TextChoice {
            tokenizer,
            echo: echo.unwrap_or_default().into(),
            unscored: ids.first().copied().filter(|_| settings.request.prompt_logprobs),
            logprobs: alternatives.is_some(),
            recent: Vec::new(),
            length: 0,
        });
    }
    let prompts = prompts.into_iter().map(Prompt::Tokens).collect();
    let writer = Choices::new(server, &KIND, &settings, choices);
    Ok(Task { settings, prompts, prompt_name: "prompt", writer, kept })
}

#[derive(Clone)]
struct TextChoice {
    tokenizer: &'static Tokenizer,
    /// The prompt, until it has been echoed.
    echo: Arc<str>,
    /// Likewise its first token, which follows nothing and so has no probability.
    unscored: Option<u32>,
    logprobs: bool,
    /// The last tokens that have been listed, and the characters of all, counting one that is not whole yet.
    recent: Vec<u32>,
    length: usize,
}

impl Choice for TextChoice {
    fn entry(&mut self, event: &Event) -> burn_moe::Result<Value> {
        let mut text = std::mem::take(&mut self.echo).to_string();
        text.push_str(&event.text());
        let logprobs = if self.logprobs { self.scores(event)? } else { Value::Null };
        let reason = event.finish.map(|finish| if finish == FinishReason::Stop { "stop" } else { "length" });
        Ok(object([("text", text.into()), ("logprobs", logprobs), ("finish_reason", reason.into())]))
    }
}

impl TextChoice {
    /// An end token is listed too: evaluation harnesses ask for one token, and drop the last entry unseen.
    fn scores(&mut self, event: &Event) -> burn_moe::Result<Value> {
        let (mut tokens, mut logprobs, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let first: Option<(u32, Option<&Logprobs>)> = self.unscored.take().map(|id| (id, None));
        for (id, score) in first.into_iter().chain(event.logprobs.iter().map(|score| (score.id, Some(score)))) {
            let token = self.tokenizer.decode(&[id])?;
            offsets.push(self.offset(id, &token)?);
            tokens.push(token);
            logprobs.push(score.map(|score| finite(score.logprob)));
            tops.push(score.map(|score| self.by_text(&score.top, (id, score.logprob))).transpose()?);
        }
        Ok(object([
            ("tokens", tokens.into()),
            ("token_logprobs", logprobs.into()),
            ("top_logprobs", tops.into()),
            ("text_offset", offsets.into()),
        ]))
    }

    /// The index of the character that the next token starts in. `alone` is what it decodes to by itself.
    fn offset(&mut self, id: u32, alone: &str) -> burn_moe::Result<usize> {
        let before = self.tokenizer.decode(&self.recent)?.chars().count();
        self.recent.push(id);
        let added = self.tokenizer.decode(&self.recent)?.chars().count().saturating_sub(before);
        self.recent.drain(..self.recent.len().saturating_sub(CHARACTER_TOKENS));
        // Bytes that go on with the last character are characters of their own when they stand alone.
        let offset = self.length.saturating_sub(usize::from(added < alone.chars().count()));
        self.length += added;
        Ok(offset)
    }

    /// Parts of characters all read U+FFFD, so the likelier of two tokens keeps a name that they share.
    fn by_text(&self, top: &[(u32, f32)], chosen: (u32, f32)) -> burn_moe::Result<Value> {
        let mut map = Map::new();
        for (id, logprob) in top.iter().copied().chain([chosen]) {
            map.entry(self.tokenizer.decode(&[id])?).or_insert(Value::from(finite(logprob)));
        }
        Ok(Value::Object(map))
    }
}

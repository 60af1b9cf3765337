//! A request's parameters. Each is taken by name, and one that is left over may refuse the request.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use burn_moe::Sampling;
use burn_moe::chat::{Json, ReplyRules};
use burn_moe::engine::{Prompt, Request};
use burn_moe_checkpoint::strip_bom;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{ApiError, Result};
use super::neutral;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
const MAX_ALTERNATIVES: usize = 20;
/// The most replies to one prompt.
const MAX_CHOICES: usize = 128;
/// Between the seeds of one prompt's choices. It is large, so that requests with neighbouring seeds share none.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Parameters(BTreeMap<String, Json>);

/// What every protocol takes.
pub struct Settings {
    /// What each reply is asked, but for its prompt.
    pub request: Request,
    /// The replies to each prompt.
    pub choices: usize,
    pub stream: bool,
    pub stream_usage: bool,
    /// What one token's or alternative's log-probability takes while it is written, in bytes.
    pub logprob_bytes: usize,
    /// Whether a stream's end repeats the whole reply.
    pub keeps_reply: bool,
}

impl Settings {
    /// A request for each choice. Their seeds differ, or they would all say the same.
    pub fn requests(&self, prompt: &Prompt) -> impl Iterator<Item = Request> {
        (0..self.choices as u64).map(|choice| {
            let mut request = self.request.clone();
            request.prompt = prompt.clone();
            if let Some(seed) = request.sampling.as_mut().and_then(|sampling| sampling.seed.as_mut()) {
                *seed = seed.wrapping_add(choice.wrapping_mul(SEED_STRIDE));
            }
            request
        })
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Parameters {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let text = str::from_utf8(body)
            .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not UTF-8: {error}")))?;
        serde_json::from_str(strip_bom(text))
            .map(Self)
            .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {error}")))
    }

    /// `None` if it is absent or null.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.0.remove(name).map(|value| value.to_string()) else { return Ok(None) };
        // Through text, which keeps the order of keys. A place in that text would mean nothing to the client.
        serde_json::from_str(&text).map_err(|error| {
            let message = error.to_string();
            ApiError::invalid(name, message.rsplit_once(" at line ").map_or(message.as_str(), |(problem, _)| problem))
        })
    }

    /// A copy, which leaves the parameter to be taken.
    pub fn peek(&self, name: &str) -> Option<Value> {
        serde_json::to_value(self.0.get(name)?).ok().filter(|value| !value.is_null())
    }

    pub fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(name, "this parameter is required"))
    }

    /// A number of likeliest tokens to report.
    pub fn alternatives(&mut self, name: &str) -> Result<Option<usize>> {
        match self.take::<usize>(name)? {
            Some(count) if count > MAX_ALTERNATIVES => {
                Err(ApiError::invalid(name, format!("{count} is more than {MAX_ALTERNATIVES}")))
            }
            count => Ok(count),
        }
    }

    /// Takes the shared parameters, over these defaults, and [finishes](Self::finish).
    pub fn settings(mut self, sampling: &Sampling, max_tokens: usize, rules: ReplyRules) -> Result<Settings> {
        let mut request = Request::tokens([]).with_sampling(&self.sampling(sampling.clone())?);
        request.rules = rules;
        request.max_tokens = max_tokens;
        for name in ["max_tokens", "max_completion_tokens", "max_output_tokens"] {
            request.max_tokens = match self.take::<i64>(name)? {
                None => request.max_tokens,
                Some(-1) => usize::MAX,
                Some(limit) => limit.try_into().map_err(|_| ApiError::invalid(name, "it must be -1, 0 or more"))?,
            };
        }
        request.min_tokens = self.take::<usize>("min_tokens")?.unwrap_or(0);
        if request.min_tokens > request.max_tokens {
            return Err(ApiError::invalid(
                "min_tokens",
                format!("it is more than the limit of {}", request.max_tokens),
            ));
        }
        request.ignore_end_tokens = self.take::<bool>("ignore_eos")?.unwrap_or(false);
        request.stop = self.stop()?;
        request.cache_salt = self.take::<String>("cache_salt")?.unwrap_or_default();
        if request.cache_salt.len() > MAX_SALT_BYTES {
            return Err(ApiError::invalid("cache_salt", format!("the limit is {MAX_SALT_BYTES} bytes")));
        }
        let choices = self.take::<usize>("n")?.unwrap_or(1);
        if !(1..=MAX_CHOICES).contains(&choices) {
            return Err(ApiError::invalid("n", format!("it must be from 1 to {MAX_CHOICES}")));
        }
        if self.peek("best_of").is_some_and(|count| count == choices) {
            self.0.remove("best_of");
        }
        let stream = self.take::<bool>("stream")?.unwrap_or(false);
        let stream_usage =
            self.take::<StreamOptions>("stream_options")?.and_then(|it| it.include_usage).unwrap_or(false);
        self.finish()?;
        Ok(Settings { request, choices, stream, stream_usage, logprob_bytes: 0, keeps_reply: false })
    }

    /// Refuses any parameter that remains and would change the answer.
    pub fn finish(self) -> Result<()> {
        self.0.keys().try_for_each(|name| neutral::check(name, &self.peek(name).unwrap_or_default()))
    }

    fn sampling(&mut self, mut sampling: Sampling) -> Result<Sampling> {
        sampling.repetition_penalty = self.take::<f32>("repeat_penalty")?.unwrap_or(sampling.repetition_penalty);
        let floats = [
            ("temperature", &mut sampling.temperature),
            ("top_p", &mut sampling.top_p),
            ("min_p", &mut sampling.min_p),
            ("repetition_penalty", &mut sampling.repetition_penalty),
            ("presence_penalty", &mut sampling.presence_penalty),
            ("frequency_penalty", &mut sampling.frequency_penalty),
        ];
        for (name, setting) in floats {
            *setting = self.take::<f32>(name)?.unwrap_or(*setting);
        }
        // Some clients turn it off with -1.
        sampling.top_k = self.take::<i64>("top_k")?.map_or(sampling.top_k, |count| count.max(0) as usize);
        sampling.seed = self.take::<i128>("seed")?.map(|seed| seed as u64);
        sampling.logit_bias.extend(self.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default());
        if sampling.repetition_penalty == 1.0 && sampling.presence_penalty == 0.0 && sampling.frequency_penalty == 0.0 {
            // llama.cpp's window for the penalties.
            self.0.remove("repeat_last_n");
        }
        sampling.check()?;
        Ok(sampling)
    }

    fn stop(&mut self) -> Result<Vec<String>> {
        let stop = match self.take::<Stop>("stop")? {
            None => Vec::new(),
            Some(Stop::One(text)) => vec![text],
            Some(Stop::Several(texts)) => texts,
        };
        if stop.len() > MAX_STOPS || stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
            return Err(ApiError::invalid(
                "stop",
                format!("the limit is {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"),
            ));
        }
        Ok(stop)
    }
}

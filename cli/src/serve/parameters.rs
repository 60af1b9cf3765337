//! A request's parameters. Each is taken by name, and one that is left over refuses the request.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use burn_moe::Sampling;
use burn_moe::chat::Json;
use burn_moe::engine::{Prompt, Request};
use burn_moe_checkpoint::strip_bom;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::{ApiError, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
const MAX_ALTERNATIVES: usize = 20;

/// These cannot change the result. A server has one model, whatever it is called.
const IGNORED: [&str; 7] =
    ["model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"];
/// These are supported only with the value that changes nothing.
const NEUTRAL: [(&str, &str); 7] = [
    ("n", "1"),
    ("best_of", "1"),
    ("logit_bias", "{}"),
    ("suffix", r#""""#),
    ("response_format", r#"{"type": "text"}"#),
    ("modalities", r#"["text"]"#),
    ("parallel_tool_calls", "true"),
];

pub struct Parameters(BTreeMap<String, Json>);

/// What both kinds of completion take.
pub struct Settings {
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub stop: Vec<String>,
    pub cache_salt: String,
    /// With log-probabilities, how many of the likeliest tokens to report.
    pub alternatives: Option<usize>,
    /// Whether the prompt's tokens get log-probabilities too.
    pub score_prompt: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Settings {
    pub fn request(&self, prompt: Prompt) -> Request {
        let mut request = Request::new(prompt).with_max_tokens(self.max_tokens).with_sampling(&self.sampling);
        request.stop = self.stop.clone();
        request.cache_salt = self.cache_salt.clone();
        request.logprobs = self.alternatives;
        request.prompt_logprobs = self.score_prompt;
        request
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

    /// Takes the shared parameters, over these defaults, and refuses any that then remain.
    pub fn settings(mut self, sampling: &Sampling, max_tokens: usize) -> Result<Settings> {
        let limit = self.take::<usize>("max_completion_tokens")?.or(self.take::<usize>("max_tokens")?);
        let options = self.take::<StreamOptions>("stream_options")?;
        let settings = Settings {
            sampling: self.sampling(sampling.clone())?,
            max_tokens: limit.unwrap_or(max_tokens),
            stop: self.stop()?,
            cache_salt: self.take::<String>("cache_salt")?.unwrap_or_default(),
            alternatives: None,
            score_prompt: false,
            stream: self.take::<bool>("stream")?.unwrap_or(false),
            stream_usage: options.and_then(|options| options.include_usage).unwrap_or(false),
        };
        if settings.cache_salt.len() > MAX_SALT_BYTES {
            return Err(ApiError::invalid("cache_salt", format!("the limit is {MAX_SALT_BYTES} bytes")));
        }
        for (name, value) in &self.0 {
            let value = value.to_string();
            let neutral = NEUTRAL.into_iter().find(|&(known, _)| known == name.as_str()).map(|(_, neutral)| neutral);
            if value == "null" || IGNORED.contains(&name.as_str()) || neutral == Some(value.as_str()) {
                continue;
            }
            let problem = match neutral {
                Some(neutral) => format!("only {neutral} is supported"),
                None => "this parameter is not supported".to_owned(),
            };
            return Err(ApiError::invalid(name, problem).with_code("unsupported_parameter"));
        }
        Ok(settings)
    }

    fn sampling(&mut self, mut sampling: Sampling) -> Result<Sampling> {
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

//! From logits to a token.

use std::fmt;
use std::sync::Arc;

use burn_moe_rocm::Draw;

use crate::logprobs::not_finite;
use crate::{Error, Result};

/// How to choose a token. The default is greedy; [`Tokenizer::sampling`](crate::Tokenizer::sampling) has what a
/// model's files ask for.
///
/// The biases apply first, then the penalties and bans, the temperature, top-k, top-p and min-p, each to what the one before left.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Drops tokens that are less likely than this times the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or chosen since.
    pub repetition_penalty: f32,
    /// Is taken from the logit of each token that has been chosen.
    pub presence_penalty: f32,
    /// Is taken from a token's logit once for each time that it has been chosen.
    pub frequency_penalty: f32,
    /// Tokens, and what is added to the logit of each.
    pub logit_bias: Vec<(u32, f32)>,
    /// Tokens that are never chosen.
    pub suppress_tokens: Vec<u32>,
    /// Bans any token that would repeat a run of this many tokens, of the prompt or chosen since. 0 bans none.
    pub no_repeat_ngram_size: usize,
    /// Makes sampling repeatable: a token then depends only on the seed, its position and its logits. `None` draws one.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            suppress_tokens: Vec::new(),
            no_repeat_ngram_size: 0,
            seed: None,
        }
    }
}

impl Sampling {
    /// Whether the token is always the first of those with the largest logit: no temperature, bias, penalty or ban.
    pub fn is_argmax(&self) -> bool {
        self.draw(&[], 0, 0).is_argmax()
    }

    /// Fails with the first setting that is out of range.
    pub fn check(&self) -> Result<()> {
        // Far beyond any use, and far short of making a logit infinite.
        let factor = |name, value: f32| (name, value, (0.001..=1000.0).contains(&value), "from 0.001 to 1000");
        let term = |name, value: f32| (name, value, value.abs() <= 1000.0, "from -1000 to 1000");
        let rules = [
            ("the temperature", self.temperature, self.temperature >= 0.0, "0 or more"),
            ("top_p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min_p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
            factor("repetition_penalty", self.repetition_penalty),
            term("presence_penalty", self.presence_penalty),
            term("frequency_penalty", self.frequency_penalty),
        ];
        let biases = self.logit_bias.iter().map(|&(_, bias)| term("a logit_bias", bias));
        match rules.into_iter().chain(biases).find(|&(_, value, in_range, _)| !(in_range && value.is_finite())) {
            Some((name, value, _, range)) => Err(Error::Input(format!("{name} is {value}, but must be {range}"))),
            None => Ok(()),
        }
    }

    /// The seed, or else a random one.
    pub(crate) fn seed(&self) -> u64 {
        self.seed.unwrap_or_else(rand::random)
    }

    /// How to draw the token that follows `ids`, which start with a prompt of `prompt_length`.
    pub(crate) fn draw<'a>(&'a self, ids: &'a [u32], prompt_length: usize, seed: u64) -> Draw<'a> {
        let mut draw = Draw::default();
        draw.temperature = self.temperature;
        draw.top_k = self.top_k;
        draw.top_p = self.top_p;
        draw.min_p = self.min_p;
        draw.repetition_penalty = self.repetition_penalty;
        draw.presence_penalty = self.presence_penalty;
        draw.frequency_penalty = self.frequency_penalty;
        draw.logit_bias = &self.logit_bias;
        draw.suppress_tokens = &self.suppress_tokens;
        draw.no_repeat_ngram_size = self.no_repeat_ngram_size;
        draw.history = ids;
        draw.prompt_length = prompt_length;
        draw.seed = seed;
        draw.position = ids.len() as u32;
        draw
    }
}

/// Your own change to a request's logits, made before the penalties. That request is sampled on the host, and no decode
/// steps are queued ahead while it runs.
#[derive(Clone)]
pub struct LogitsProcessor(pub(crate) Arc<Process>);

type Process = dyn Fn(&[u32], &mut [f32]) + Send + Sync;

impl LogitsProcessor {
    /// `process` gets the prompt with the tokens chosen since, and the next token's logits. Negative infinity bans a
    /// token. If it panics, its request fails alone.
    pub fn new(process: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(process))
    }
}

impl fmt::Debug for LogitsProcessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LogitsProcessor")
    }
}

/// Chooses the tokens of one sequence on the host, for callers that drive a [`Session`](crate::Session) themselves.
/// With a seed, it draws what [`Model::generate`](crate::Model::generate) does.
#[derive(Debug)]
pub struct Sampler {
    options: Sampling,
    seed: u64,
    /// The prompt, then the tokens chosen.
    ids: Vec<u32>,
    prompt_length: usize,
}

impl Sampler {
    /// A sampler for the tokens that follow `prompt`, unless a setting is out of range.
    pub fn new(options: &Sampling, prompt: &[u32]) -> Result<Self> {
        options.check()?;
        Ok(Self { options: options.clone(), seed: options.seed(), ids: prompt.to_vec(), prompt_length: prompt.len() })
    }

    /// The next token, which the penalties then count. Fails if a logit is NaN or the largest is infinite.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let id = self.options.draw(&self.ids, self.prompt_length, self.seed).sample(logits).ok_or_else(not_finite)?;
        self.ids.push(id);
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_draws(options: Sampling, expected: [i32; 4]) {
        // At temperature 2 these logits give probabilities of 1/6, 2/6, 0 and 3/6.
        let logits = [0.0, 4f32.ln(), f32::NEG_INFINITY, 9f32.ln()];
        let mut sampler = Sampler::new(&Sampling { temperature: 2.0, seed: Some(1), ..options }, &[]).unwrap();
        let mut counts = [0i32; 4];
        (0..60_000).for_each(|_| counts[sampler.sample(&logits).unwrap() as usize] += 1);
        for (count, expected) in counts.into_iter().zip(expected) {
            assert!((count - expected).abs() <= expected.min(500), "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_softmax_of_what_each_filter_leaves() {
        let (all, two, one) = ([10_000, 20_000, 0, 30_000], [0, 24_000, 0, 36_000], [0, 0, 0, 60_000]);
        assert_draws(Sampling::default(), all);
        assert_draws(Sampling { top_k: 2, ..Sampling::default() }, two);
        assert_draws(Sampling { top_p: 0.55, ..Sampling::default() }, two);
        assert_draws(Sampling { top_p: 0.9, ..Sampling::default() }, all);
        assert_draws(Sampling { top_p: 0.0, ..Sampling::default() }, one);
        assert_draws(Sampling { min_p: 0.5, ..Sampling::default() }, two);
        assert_draws(Sampling { top_k: 2, top_p: 0.55, ..Sampling::default() }, one);
    }

    #[test]
    fn a_banned_token_gives_way_to_the_next_likeliest() {
        let chosen = |options: Sampling| {
            assert!(!options.is_argmax());
            let mut sampler = Sampler::new(&options, &[0, 1]).unwrap();
            [(); 5].map(|()| sampler.sample(&[4.0, 3.0, 2.0, 1.0]).unwrap())
        };
        assert_eq!(chosen(Sampling { suppress_tokens: vec![0, 1, 99], ..Sampling::default() }), [2; 5]);
        // After 0 1 0 0, both 0 1 and 0 0 have been seen.
        assert_eq!(chosen(Sampling { no_repeat_ngram_size: 2, ..Sampling::default() }), [0, 0, 2, 0, 3]);
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let chosen = |options: Sampling, logits: [f32; 2]| {
            assert!(!options.is_argmax());
            let mut sampler = Sampler::new(&options, &[0]).unwrap();
            [(); 4].map(|()| sampler.sample(&logits).unwrap())
        };
        let repetition = Sampling { repetition_penalty: 2.0, ..Sampling::default() };
        assert_eq!(chosen(repetition.clone(), [3.0, 2.0]), [1, 0, 0, 0]);
        assert_eq!(chosen(repetition, [-2.0, -3.0]), [1, 0, 0, 0]);
        assert_eq!(chosen(Sampling { presence_penalty: 1.5, ..Sampling::default() }, [3.0, 2.0]), [0, 1, 0, 0]);
        assert_eq!(chosen(Sampling { frequency_penalty: 0.6, ..Sampling::default() }, [3.0, 2.0]), [0, 0, 1, 0]);
    }
}

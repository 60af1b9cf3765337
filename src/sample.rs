//! From logits to a token.

use std::collections::BTreeMap;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::rank::{argmax, by_rank, top};
use crate::{Error, Result};

/// How to choose a token. The default is greedy; [`Tokenizer::sampling`](crate::Tokenizer::sampling) has what a
/// model's files ask for.
///
/// The penalties and bans apply first, then the temperature, top-k, top-p and min-p, each to what the one before left.
#[derive(Clone, Debug, PartialEq)]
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
    /// Tokens that are never chosen.
    pub suppress_tokens: Vec<u32>,
    /// Bans any token that would repeat a run of this many tokens, of the prompt or chosen since. 0 bans none.
    pub no_repeat_ngram_size: usize,
    /// Makes sampling repeatable. `None` draws one.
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
            suppress_tokens: Vec::new(),
            no_repeat_ngram_size: 0,
            seed: None,
        }
    }
}

impl Sampling {
    /// Whether the token is always the first of those with the largest logit: no temperature, penalty or ban.
    pub fn is_argmax(&self) -> bool {
        self.temperature == 0.0 && !self.has_penalties() && !self.has_bans()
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
        match rules.into_iter().find(|&(_, value, in_range, _)| !(in_range && value.is_finite())) {
            Some((name, value, _, range)) => Err(Error::Input(format!("{name} is {value}, but must be {range}"))),
            None => Ok(()),
        }
    }

    fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    fn has_bans(&self) -> bool {
        !self.suppress_tokens.is_empty() || self.no_repeat_ngram_size > 0
    }
}

/// Chooses the tokens of one sequence, for callers that drive a [`Session`](crate::Session) themselves.
#[derive(Debug)]
pub struct Sampler {
    options: Sampling,
    /// A generator whose output is fixed by its name, so that a seed means the same in every version.
    rng: Xoshiro256PlusPlus,
    /// How often each token has been chosen, with 0 for those only in the prompt. Empty without penalties.
    seen: BTreeMap<u32, u32>,
    /// The prompt, then the tokens chosen. Empty unless n-grams are banned.
    history: Vec<u32>,
}

impl Sampler {
    /// A sampler for the tokens that follow `prompt`, unless a setting is out of range.
    pub fn new(options: &Sampling, prompt: &[u32]) -> Result<Self> {
        options.check()?;
        let seen = if options.has_penalties() { prompt.iter().map(|&id| (id, 0)).collect() } else { BTreeMap::new() };
        let rng = Xoshiro256PlusPlus::seed_from_u64(options.seed.unwrap_or_else(rand::random));
        let history = if options.no_repeat_ngram_size > 0 { prompt.to_vec() } else { Vec::new() };
        Ok(Self { options: options.clone(), rng, seen, history })
    }

    /// The next token, which the penalties then count. Fails if a logit is NaN or the largest is infinite.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        if !self.options.has_penalties() && !self.options.has_bans() {
            return self.draw(logits);
        }
        let mut logits = self.penalised(logits);
        for id in self.options.suppress_tokens.iter().copied().chain(self.repeats()) {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let id = self.draw(&logits)?;
        if self.options.has_penalties() {
            *self.seen.entry(id).or_default() += 1;
        }
        if self.options.no_repeat_ngram_size > 0 {
            self.history.push(id);
        }
        Ok(id)
    }

    /// The tokens that would complete an n-gram that the history already has.
    fn repeats(&self) -> Vec<u32> {
        let size = self.options.no_repeat_ngram_size;
        if size == 0 {
            return Vec::new();
        }
        let repeating = self.history.windows(size).filter(|ngram| self.history.ends_with(&ngram[..size - 1]));
        repeating.map(|ngram| ngram[size - 1]).collect()
    }

    fn penalised(&self, logits: &[f32]) -> Vec<f32> {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.options;
        let mut logits = logits.to_vec();
        for (&id, &count) in &self.seen {
            let Some(logit) = logits.get_mut(id as usize) else { continue };
            *logit = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
            if count > 0 {
                *logit -= presence_penalty + frequency_penalty * count as f32;
            }
        }
        logits
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.options;
        let (likeliest, largest) = argmax(logits)?;
        if temperature == 0.0 {
            return Ok(likeliest);
        }
        let mut kept: Vec<(u32, f32)> = if (1..logits.len()).contains(&top_k) {
            top(logits, top_k)
        } else {
            (0..).zip(logits.iter().copied()).collect()
        };
        // From here on these are weights, and the likeliest token's is 1.
        for (_, value) in &mut kept {
            *value = ((*value - largest) / temperature).exp();
        }
        if top_p < 1.0 {
            keep_nucleus(&mut kept, top_p.into());
        }
        kept.retain(|&(_, weight)| weight >= min_p);
        let mut left = self.rng.random::<f64>() * total(&kept);
        let drawn = kept.iter().find(|&&(_, weight)| {
            left -= f64::from(weight);
            left < 0.0
        });
        Ok(drawn.map_or(likeliest, |&(id, _)| id))
    }
}

fn total(weights: &[(u32, f32)]) -> f64 {
    weights.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// Keeps the fewest tokens that have `share` of the weight, and at least one.
fn keep_nucleus(weights: &mut Vec<(u32, f32)>, share: f64) {
    let all = total(weights);
    // Tokens below this have less than `1 - share` between them, so they need no sorting.
    let floor = (1.0 - share) * all / weights.len() as f64;
    weights.retain(|&(_, weight)| f64::from(weight) >= floor);
    weights.sort_unstable_by(by_rank);
    let mut sum = 0.0;
    let last = weights.iter().position(|&(_, weight)| {
        sum += f64::from(weight);
        sum >= share * all
    });
    if let Some(last) = last {
        weights.truncate(last + 1);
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

//! Sampling on the host, which defines it, and the table that carries each row's settings to a device.

mod rank;
pub mod table;

use std::borrow::Cow;

pub use rank::top_logits;
use rank::{argmax, by_rank};

/// A token that is this many temperatures below the likeliest has under 10⁻¹³ of its weight, and is dropped.
pub const NEGLIGIBLE: f32 = 30.0;

/// How to draw one sequence's next token from a row of logits.
///
/// The biases apply first, then the penalties and bans, the temperature, top-k, top-p and min-p, each to what the one
/// before left. Of equal logits, the lower id ranks first. The default takes the likeliest token.
///
/// Each remaining token gets an exponentially distributed number from a hash of the seed, the position and its id, and
/// the largest ratio of weight to that number wins (the Gumbel-max trick). So a draw needs no generator's state, and
/// logits that differ by rounding nearly always give the same token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Draw<'a> {
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Drops tokens that are less likely than this times the likeliest.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in `history`.
    pub repetition_penalty: f32,
    /// Is taken from the logit of each token that follows the prompt in `history`.
    pub presence_penalty: f32,
    /// Is taken from a token's logit once for each time that it follows the prompt in `history`.
    pub frequency_penalty: f32,
    /// Tokens, and what is added to the logit of each. If one is listed twice, the last counts.
    pub logit_bias: &'a [(u32, f32)],
    /// Unless it is empty, a token is drawn only if bit `id % 32` of word `id / 32` is there and set.
    pub mask: &'a [u32],
    /// Tokens that are never drawn.
    pub suppress_tokens: &'a [u32],
    /// Bans any token that would repeat a run of this many tokens of `history`. 0 bans none.
    pub no_repeat_ngram_size: usize,
    /// The prompt, then the tokens drawn so far.
    pub history: &'a [u32],
    /// How many tokens of `history` are the prompt.
    pub prompt_length: usize,
    /// Names the stream of random numbers.
    pub seed: u64,
    /// The position in its sequence of the token that is drawn.
    pub position: u32,
}

impl Default for Draw<'_> {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: &[],
            mask: &[],
            suppress_tokens: &[],
            no_repeat_ngram_size: 0,
            history: &[],
            prompt_length: 0,
            seed: 0,
            position: 0,
        }
    }
}

impl Draw<'_> {
    /// Draws a token on the host. `None` if a logit is NaN, or the largest is not finite.
    pub fn sample(&self, logits: &[f32]) -> Option<u32> {
        let biased = self.biased(logits);
        let logits = self.penalised(&biased);
        let (likeliest, largest) = argmax(&logits)?;
        if self.is_greedy() {
            return Some(likeliest);
        }
        let floor = (largest - NEGLIGIBLE * self.temperature).max(f32::MIN);
        let mut kept: Vec<(u32, f32)> = if (1..logits.len()).contains(&self.top_k) {
            top_logits(&logits, self.top_k)
        } else {
            (0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= floor).collect()
        };
        // From here on these are weights, and the likeliest token's is 1.
        for (_, value) in &mut kept {
            *value = ((*value - largest) / self.temperature).exp();
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut kept, self.top_p.into());
        }
        let keys = stream_keys(self.seed, self.position);
        let mut best = (likeliest, 0.0);
        for (id, weight) in kept.into_iter().filter(|&(_, weight)| weight >= self.min_p) {
            let uniform = uniform(keys, id);
            // The exponential number is at least the uniform one, so most tokens lose without a logarithm.
            if weight > best.1 * uniform {
                let ratio = weight / -(-uniform).ln_1p();
                best = if ratio > best.1 { (id, ratio) } else { best };
            }
        }
        Some(best.0)
    }

    /// GPUs take a subnormal temperature for 0.
    fn is_greedy(&self) -> bool {
        self.temperature < f32::MIN_POSITIVE
    }

    fn reads_prompt(&self) -> bool {
        self.repetition_penalty != 1.0 || self.no_repeat_ngram_size > 0
    }

    fn reads_history(&self) -> bool {
        self.reads_prompt() || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Whether the token is always the first of those with the largest logit: no temperature, bias, penalty or ban.
    pub fn is_argmax(&self) -> bool {
        let is_plain = self.logit_bias.is_empty() && self.mask.is_empty() && self.suppress_tokens.is_empty();
        self.is_greedy() && !self.reads_history() && is_plain
    }

    fn biased<'l>(&self, logits: &'l [f32]) -> Cow<'l, [f32]> {
        let mut biased = Cow::Borrowed(logits);
        for &(id, bias) in self.logit_bias.iter().filter(|&&(id, _)| (id as usize) < logits.len()) {
            biased.to_mut()[id as usize] = logits[id as usize] + bias;
        }
        biased
    }

    /// The logits after the penalties, with negative infinity for banned tokens.
    fn penalised<'l>(&self, logits: &'l [f32]) -> Cow<'l, [f32]> {
        let mut penalised = Cow::Borrowed(logits);
        let known = |id: &&u32| (**id as usize) < logits.len();
        if self.repetition_penalty != 1.0 {
            for &id in self.history.iter().filter(known) {
                let logit = logits[id as usize];
                penalised.to_mut()[id as usize] =
                    if logit > 0.0 { logit / self.repetition_penalty } else { logit * self.repetition_penalty };
            }
        }
        if self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 {
            let mut drawn: Vec<u32> = self.history.iter().skip(self.prompt_length).filter(known).copied().collect();
            drawn.sort_unstable();
            for same in drawn.chunk_by(u32::eq) {
                penalised.to_mut()[same[0] as usize] -=
                    self.presence_penalty + self.frequency_penalty * same.len() as f32;
            }
        }
        for &id in self.suppress_tokens.iter().chain(self.repeats()).filter(known) {
            penalised.to_mut()[id as usize] = f32::NEG_INFINITY;
        }
        if !self.mask.is_empty() {
            for (logits, word) in penalised.to_mut().chunks_mut(32).zip(self.mask.iter().chain(std::iter::repeat(&0))) {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 == 0 { f32::NEG_INFINITY } else { *logit };
                }
            }
        }
        penalised
    }

    /// The tokens that would complete an n-gram that the history already has.
    fn repeats(&self) -> impl Iterator<Item = &u32> {
        let ngrams = (self.no_repeat_ngram_size > 0).then(|| self.history.windows(self.no_repeat_ngram_size));
        let split = ngrams.into_iter().flatten().filter_map(<[u32]>::split_last);
        split.filter(|(_, start)| self.history.ends_with(start)).map(|(last, _)| last)
    }
}

/// Keeps the fewest tokens that have `share` of the weight, and at least one.
fn keep_nucleus(weights: &mut Vec<(u32, f32)>, share: f64) {
    let all: f64 = weights.iter().map(|&(_, weight)| f64::from(weight)).sum();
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

/// The multipliers of Chris Wellons's `lowbias32`, a permutation of 32 bits in which each changes about half of all.
pub const MIX: [u32; 2] = [0x7feb_352d, 0x846c_a68b];

fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(MIX[0]);
    let x = (x ^ (x >> 15)).wrapping_mul(MIX[1]);
    x ^ (x >> 16)
}

/// The two keys of one position's random numbers. Each depends on all of the seed and the position.
fn stream_keys(seed: u64, position: u32) -> [u32; 2] {
    let [low, high] = [seed as u32, (seed >> 32) as u32];
    [mix(mix(mix(low ^ MIX[0]) ^ high) ^ position), mix(mix(mix(position ^ MIX[1]) ^ high) ^ low)]
}

/// A token's random number, strictly between 0 and 1.
fn uniform(keys: [u32; 2], id: u32) -> f32 {
    ((mix(mix(id ^ keys[0]) ^ keys[1]) as f32 + 0.5) * TO_UNIT).min(BELOW_ONE)
}

/// 2⁻³².
pub const TO_UNIT: f32 = 1.0 / 4_294_967_296.0;
/// The largest F32 below 1.
pub const BELOW_ONE: f32 = 1f32.next_down();

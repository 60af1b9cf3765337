//! How much work goes between two waits for the device, by what earlier work took.

use std::time::Duration;

use burn_moe_rocm::DeviceInfo;

/// Short enough that streamed text still flows.
pub const STEP_TIME: Duration = Duration::from_millis(40);
/// On a slow device, a piece of a prompt may take as long as this many decode steps.
const DECODE_STEPS: u32 = 6;
/// A smaller piece takes hardly less time.
const FEWEST_TOKENS: usize = 16;
/// The same through a cache of experts, where any piece waits for the link to carry most of the absent ones.
const FEWEST_TOKENS_CACHED: usize = 512;

#[derive(Clone, Debug)]
pub struct Pace {
    budget: Duration,
    most_steps: usize,
    fewest_tokens: usize,
    pub most_tokens: usize,
    /// What a decode step last took.
    decode_time: Option<Duration>,
    /// The tokens of prompts that are thought to fit the budget.
    piece: usize,
}

impl Pace {
    pub fn new(device: DeviceInfo, budget: Duration, most_steps: Option<usize>) -> Self {
        let most_steps = most_steps.unwrap_or(device.queued_steps).max(1);
        Self {
            budget,
            most_steps,
            fewest_tokens: FEWEST_TOKENS,
            most_tokens: device.prefill_tokens,
            decode_time: None,
            piece: FEWEST_TOKENS,
        }
    }

    /// The pace of a model whose experts go through a cache.
    pub fn with_expert_cache(self) -> Self {
        Self { fewest_tokens: FEWEST_TOKENS_CACHED, piece: FEWEST_TOKENS_CACHED, ..self }
    }

    /// The decode steps to queue at once.
    pub fn steps(&self) -> usize {
        self.decode_time.map_or(1, |time| self.budget.div_duration_f64(time) as usize).clamp(1, self.most_steps)
    }

    /// The tokens of prompts to read in a pass that decoding sequences wait for.
    pub fn piece(&self) -> usize {
        self.piece
    }

    /// Notes a pass that read `prompt_tokens` tokens of prompts, or a decode step if there were none.
    pub fn record(&mut self, prompt_tokens: usize, time: Duration) {
        if prompt_tokens == 0 {
            self.decode_time = Some(time);
            return;
        }
        let budget = self.budget.max(self.decode_time.unwrap_or_default() * DECODE_STEPS);
        // The fixed cost of a long pass does not shrink with it, so a third of the budget is left for that.
        let share = if time / 2 > budget { 2.0 / 3.0 } else { 1.0 };
        let fitting = (prompt_tokens as f64 * share * budget.div_duration_f64(time)) as usize;
        // A pass has a fixed cost too, so a small one says little about how large another may be.
        let is_informative = fitting > self.piece || prompt_tokens >= self.piece;
        if is_informative || time > budget {
            self.piece = fitting.clamp(self.fewest_tokens, self.most_tokens);
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;

    /// The time of the last of some pieces, on a device where a pass takes `fixed` and `each` µs for every token.
    fn settled(fixed: u64, each: u64) -> Duration {
        let time = |tokens: usize| Duration::from_micros(fixed + each * tokens as u64);
        let mut pace = Pace::new(DeviceInfo::of(&Device::flex()), STEP_TIME, None);
        pace.record(0, time(1));
        (0..12).for_each(|_| pace.record(pace.piece(), time(pace.piece())));
        // A short prompt does not shrink the pieces.
        pace.record(3, time(3));
        time(pace.piece())
    }

    #[test]
    fn pieces_grow_to_the_budget_or_to_a_few_slow_decode_steps() {
        assert!((39..=40).contains(&settled(5_000, 100).as_millis()));
        assert!((600..=660).contains(&settled(100_000, 10_000).as_millis()));
    }

    #[test]
    fn the_first_piece_after_a_long_pass_keeps_to_the_budget() {
        let time = |tokens: usize| Duration::from_micros(14_000 + 400 * tokens as u64);
        let mut pace = Pace::new(DeviceInfo::of(&Device::flex()), STEP_TIME, None);
        pace.record(512, time(512));
        assert!((30..=40).contains(&time(pace.piece()).as_millis()));
    }
}

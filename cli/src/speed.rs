//! A generation's counts and speed, as one line.

use std::fmt;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use burn_moe::engine::Usage;

pub struct Tally {
    pub usage: Usage,
    /// From the start to the first token, and to the last.
    pub first_token: Duration,
    pub total: Duration,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = self.usage;
        write!(f, "{prompt_tokens} prompt tokens ({cached_tokens} reused), {completion_tokens} generated")?;
        write!(f, ", first after {:.2} s", self.first_token.as_secs_f64())?;
        let decoding = self.total.saturating_sub(self.first_token).as_secs_f64();
        if completion_tokens > 1 && decoding > 0.0 {
            write!(f, ", then {:.1} tokens/s", (completion_tokens - 1) as f64 / decoding)?;
        }
        if self.usage.drafted_tokens > 0 {
            write!(f, ", {} of {} drafts accepted", self.usage.accepted_tokens, self.usage.drafted_tokens)?;
        }
        Ok(())
    }
}

/// Times a generation for a person at a terminal.
pub struct Stopwatch {
    start: Instant,
    first_token: Option<Duration>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { start: Instant::now(), first_token: None }
    }

    /// Notes that something has been generated.
    pub fn tick(&mut self) {
        self.first_token.get_or_insert_with(|| self.start.elapsed());
    }

    /// Prints the tally to standard error, if that is a terminal.
    pub fn show(self, usage: Usage) {
        if let Some(first_token) = self.first_token.filter(|_| std::io::stderr().is_terminal()) {
            eprintln!("\x1b[2m{}\x1b[0m", Tally { usage, first_token, total: self.start.elapsed() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_speed_leaves_the_first_token_out() {
        let mut usage = Usage::default();
        (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) = (30, 20, 11);
        let tally = Tally { usage, first_token: Duration::from_millis(500), total: Duration::from_millis(2500) };
        assert_eq!(
            tally.to_string(),
            "30 prompt tokens (20 reused), 11 generated, first after 0.50 s, then 5.0 tokens/s"
        );
    }
}

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::Result;
use burn_moe::{Model, Session};
use clap::Args;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use crate::options::ModelOptions;

#[derive(Args)]
pub struct Bench {
    /// Prompt lengths to time; 0 for none
    #[arg(short, long, value_name = "N,N", value_delimiter = ',', default_value = "512")]
    prompt: Vec<u32>,
    /// Tokens to decode; 0 for none
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    decode: u32,
    /// Tokens already in each sequence
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Sequences run together; the figures are their total
    #[arg(long, value_name = "N", default_value = "1")]
    sequences: NonZeroUsize,
    /// Timed runs of each test, after one to warm up; the figure is their median
    #[arg(short, long, value_name = "N", default_value = "3")]
    repetitions: NonZeroUsize,
    /// Print a JSON list of {"test", "tokens_per_second", "first_run_seconds"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
}

#[derive(Serialize)]
struct Measurement {
    test: String,
    tokens_per_second: f64,
    /// The warm-up, which compiles any kernels that no earlier test needed.
    first_run_seconds: f64,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let longest = self.prompt.iter().fold(self.decode, |longest, &tokens| longest.max(tokens));
        let start = Instant::now();
        let model = self.model.load(self.sequences.get(), self.model.fit(self.depth as usize + longest as usize)?)?;
        let loading = start.elapsed().as_secs_f64();
        let prompts = self.prompt.iter().map(|&tokens| (format!("pp{tokens}"), tokens, tokens));
        let tests =
            prompts.chain([(format!("tg{}", self.decode), self.decode, 1)]).filter(|&(_, tokens, _)| tokens > 0);

        let (mut out, mut measurements) = (std::io::stdout(), Vec::new());
        if !self.json {
            eprintln!("loaded in {loading:.1} s");
        }
        for (test, tokens, step) in tests {
            let (tokens_per_second, first_run_seconds) = self.measure(&model, tokens as usize, step as usize)?;
            if !self.json {
                writeln!(out, "{test:<8} {tokens_per_second:>10.1} tokens/s    first run {first_run_seconds:.1} s")?;
            }
            measurements.push(Measurement { test, tokens_per_second, first_run_seconds });
        }
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&measurements)?)?;
        }
        Ok(())
    }

    /// Feeds every sequence `tokens` tokens, `step` at a time, as greedy generation does. Returns the rate, and the
    /// seconds until the first run had ended.
    fn measure(&self, model: &Model, tokens: usize, step: usize) -> Result<(f64, f64)> {
        let (depth, sequences, begun) = (self.depth as usize, self.sequences.get(), Instant::now());
        let mut session = Session::new(model, sequences, self.model.fit(depth + tokens)?)?;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut feed = |session: &mut Session, count: usize, most: usize| {
            let ids: Vec<u32> =
                (0..sequences * count).map(|_| rng.random_range(0..model.vocab_size() as u32)).collect();
            let chosen = session.feed_greedy(&ids.chunks(count).enumerate().collect::<Vec<_>>(), most)?;
            chosen.into_iter().flatten().collect::<Result<Vec<_>, _>>().map(|tokens| tokens.len() / sequences)
        };

        let (mut rates, mut first_run) = (Vec::new(), None);
        for _ in 0..=self.repetitions.get() {
            (0..sequences).try_for_each(|sequence| session.reset(sequence))?;
            if depth > 0 {
                feed(&mut session, depth, 1)?;
            }
            let start = Instant::now();
            let mut left = tokens / step;
            while left > 0 {
                left -= feed(&mut session, step, left)?;
            }
            rates.push((sequences * tokens) as f64 / start.elapsed().as_secs_f64());
            first_run.get_or_insert(begun.elapsed());
        }
        let timed = &mut rates[1..];
        timed.sort_by(f64::total_cmp);
        Ok((timed[timed.len() / 2], first_run.unwrap_or_default().as_secs_f64()))
    }
}

use std::io::Write;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Instant;

use anyhow::{Result, ensure};
use burn_moe::engine::{EngineOptions, Scheduler};
use burn_moe::{CacheUse, GenerateOptions, Model};
use clap::Args;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use crate::options::ModelOptions;
use crate::progress;
use crate::sampling::SamplingOptions;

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
    /// Draw every token from the first N ids. On random weights routes then repeat, and a smaller N gives a cache of
    /// experts more hits
    #[arg(long, value_name = "N", conflicts_with_all = ["temperature", "top_k", "top_p", "min_p"])]
    distinct_ids: Option<NonZeroU32>,
    /// Print a JSON list of {"test", "tokens_per_second", "first_run_seconds"}, with "hit_rate" if experts are cached
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sampling (by default, greedy)")]
    sampling: SamplingOptions,
    #[command(flatten)]
    model: ModelOptions,
}

#[derive(Serialize)]
struct Measurement {
    test: String,
    tokens_per_second: f64,
    /// The warm-up, which compiles any kernels that no earlier test needed.
    first_run_seconds: f64,
    /// Of the cache of experts, in the timed runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    hit_rate: Option<f64>,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let longest = self.prompt.iter().fold(self.decode, |longest, &tokens| longest.max(tokens));
        let mut sampling = self.sampling.alone()?;
        self.model.fit(self.depth as usize + longest as usize)?;
        let start = Instant::now();
        let (path, options) = self.model.prepare()?;
        let engine = self.engine(longest as usize, Model::open(&path, &options)?.max_context());
        let model = progress::load(&path, &options.with_pool(&engine.pool))?;
        let loading = start.elapsed().as_secs_f64();
        if let Some(count) = self.distinct_ids {
            ensure!(count.get() as usize <= model.vocab_size(), "the model has only {} ids", model.vocab_size());
            // At this temperature the model's own logits hardly count, and the bias still rules out all other ids.
            sampling.temperature = 20.0;
            sampling.logit_bias = (0..count.get()).map(|id| (id, 1000.0)).collect();
        }
        let prompts = self.prompt.iter().map(|&tokens| (format!("pp{tokens}"), tokens, 1));
        let tests = prompts.chain([(format!("tg{}", self.decode), 1, self.decode)]);

        let (mut out, mut measurements) = (std::io::stdout(), Vec::new());
        if !self.json {
            eprintln!("loaded in {loading:.1} s");
        }
        for (test, prompt, generated) in tests.filter(|&(_, prompt, generated)| prompt > 0 && generated > 0) {
            let options = GenerateOptions::new(generated as usize).with_sampling(&sampling);
            let Measurement { test, tokens_per_second, first_run_seconds, hit_rate } =
                measurements.push_mut(self.measure(test, &model, prompt as usize, options)?);
            if !self.json {
                let hits =
                    hit_rate.map(|rate| format!("    {:.1}% of experts cached", 100.0 * rate)).unwrap_or_default();
                writeln!(
                    out,
                    "{test:<8} {tokens_per_second:>10.1} tokens/s    first run {first_run_seconds:.1} s{hits}"
                )?;
            }
        }
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&measurements)?)?;
        }
        Ok(())
    }

    /// A pool in which every sequence can be fed `tokens` tokens after the depth, and choose one more if `limit` allows.
    fn engine(&self, tokens: usize, limit: usize) -> EngineOptions {
        let fed = self.depth as usize + tokens;
        let context = if fed == limit { fed } else { fed + 1 };
        let mut options = EngineOptions::default().with_sequences(self.sequences.get()).with_context(context);
        // The depth is a reused prefix, whose last page is copied.
        let own = context.next_multiple_of(options.pool.page_size) + options.pool.page_size;
        options.pool.tokens = Some(own.saturating_mul(self.sequences.get()));
        options.pool.reuse_prefixes = self.depth > 0;
        options.pool.saved_states = Some(0);
        options
    }

    /// Has the scheduler continue random prompts of `prompt` tokens, after the depth.
    fn measure(
        &self,
        test: String,
        model: &Model,
        mut prompt: usize,
        mut options: GenerateOptions,
    ) -> Result<Measurement> {
        let depth = self.depth as usize;
        let sequences = self.sequences.get();
        // The last token that is chosen needs a position too, so a test that fills the context feeds one fewer.
        if depth + prompt + options.max_tokens == model.max_context() + 1 {
            *(if prompt > 1 { &mut prompt } else { &mut options.max_tokens }) -= 1;
        }
        let tokens = prompt + options.max_tokens - 1;
        let begun = Instant::now();
        let mut scheduler = Scheduler::new(model, &self.engine(tokens, model.max_context()))?;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);

        let vocabulary = self.distinct_ids.map_or(model.vocab_size() as u32, NonZeroU32::get);
        let (mut rates, mut first_run, mut cache_uses) = (Vec::new(), None, Vec::new());
        for repetition in 0..=self.repetitions.get() {
            let ids: Vec<u32> = (0..sequences * (depth + prompt)).map(|_| rng.random_range(0..vocabulary)).collect();
            let mut run = |length: usize, options: &mut GenerateOptions, cached: usize| -> Result<()> {
                for (index, ids) in ids.chunks(depth + prompt).enumerate() {
                    // Each sequence reuses its own depth, and nothing else.
                    options.cache_salt = format!("{repetition} {index}");
                    scheduler.submit(&ids[..length], options)?;
                }
                while !scheduler.is_idle() {
                    for (_, step) in scheduler.step() {
                        ensure!(step?.usage.cached_tokens == cached, "the depth did not stay in the cache");
                    }
                }
                Ok(())
            };
            if depth > 0 {
                run(depth, &mut GenerateOptions::new(1), 0)?;
            }
            let before = model.expert_cache_use()?.filter(|_| repetition > 0);
            let start = Instant::now();
            run(depth + prompt, &mut options, depth)?;
            rates.push((sequences * tokens) as f64 / start.elapsed().as_secs_f64());
            first_run.get_or_insert(begun.elapsed());
            cache_uses.extend(model.expert_cache_use()?.zip(before).map(|(now, before)| now.since(before)));
        }
        let timed = &mut rates[1..];
        timed.sort_by(f64::total_cmp);
        Ok(Measurement {
            test,
            tokens_per_second: timed[timed.len() / 2],
            first_run_seconds: first_run.unwrap_or_default().as_secs_f64(),
            hit_rate: cache_uses.into_iter().sum::<CacheUse>().hit_rate(),
        })
    }
}

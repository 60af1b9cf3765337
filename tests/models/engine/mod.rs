//! The scheduler and the engine, against cold runs of one sequence on the CPU, whose caches have no pages.

mod drafts;
mod handle;
mod prefixes;
mod schedules;
#[cfg(feature = "remote")]
mod workers;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use burn::tensor::DType::F32;
use burn_moe::engine::{EngineOptions, Scheduler, SequenceId, Step};
use burn_moe::{Drafts, FinishReason, GenerateOptions, Logits, Model, Sampler, Session};

use crate::support::{On, assert_close, fixture};

const VOCABULARY: usize = 323;
/// One model with recurrent state, and one with latent attention.
const MODELS: [&str; 2] = ["qwen3_5_moe", "deepseek_v2"];

/// Pages of 4 tokens. No amount of work is too long for a step, so nothing depends on a clock.
fn tiny_pool(sequences: usize, tokens: usize) -> EngineOptions {
    let mut options = EngineOptions::default().with_sequences(sequences);
    options.pool.page_size = 4;
    options.pool.tokens = Some(tokens);
    options.step_time = Duration::MAX;
    options.queued_steps = Some(4);
    options
}

/// A fixture that drafts nothing, so that every pass is a plain one.
fn undrafted(on: &On, name: &str) -> Model {
    Model::load(fixture(name), &on.options(F32).with_drafts(Drafts::Fixed(0))).unwrap()
}

/// Greedy, with the log-probability of every token in a fixture's vocabulary.
fn scored(max_tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::new(max_tokens);
    options.logprobs = Some(VOCABULARY);
    options
}

fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
    logits.iter().map(|logit| logit - log_sum).collect()
}

struct Job {
    prompt: Vec<u32>,
    options: GenerateOptions,
    steps: Vec<Step>,
}

/// A scheduler, and what each of its sequences was asked and has said.
struct Harness<'m> {
    scheduler: Scheduler<'m>,
    jobs: BTreeMap<SequenceId, Job>,
    cold: Model,
    /// How often a step left more sequences waiting than it found.
    preemptions: usize,
    /// The most tokens that one step gave one sequence.
    longest_burst: usize,
}

impl<'m> Harness<'m> {
    fn new(model: &'m Model, name: &str, options: &EngineOptions) -> Self {
        Self::at(model, &fixture(name), options)
    }

    fn at(model: &'m Model, path: &Path, options: &EngineOptions) -> Self {
        let scheduler = Scheduler::new(model, options).unwrap();
        let cold = On::cpu_native().load(path, F32);
        Self { scheduler, jobs: BTreeMap::new(), cold, preemptions: 0, longest_burst: 0 }
    }

    fn submit(&mut self, prompt: &[u32], options: GenerateOptions) -> SequenceId {
        let id = self.scheduler.submit(prompt, &options).unwrap();
        self.jobs.insert(id, Job { prompt: prompt.to_vec(), options, steps: Vec::new() });
        id
    }

    fn step(&mut self) {
        let waiting = self.scheduler.waiting();
        let steps = self.scheduler.step();
        self.preemptions += usize::from(self.scheduler.waiting() > waiting);
        let bursts = steps.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
        self.longest_burst = bursts.fold(self.longest_burst, usize::max);
        for (id, step) in steps {
            self.jobs.get_mut(&id).unwrap().steps.push(step.unwrap());
        }
    }

    fn drain(&mut self) {
        while !self.scheduler.is_idle() {
            self.step();
        }
    }

    /// Runs one prompt to its end, and returns the tokens of it that were cached.
    fn run(&mut self, prompt: &[u32], options: GenerateOptions) -> usize {
        let id = self.submit(prompt, options);
        self.drain();
        self.cached(id)
    }

    fn cached(&self, id: SequenceId) -> usize {
        self.jobs[&id].steps[0].usage.cached_tokens
    }

    /// The prompt of a sequence, and the tokens that it has chosen.
    fn text(&self, id: SequenceId) -> Vec<u32> {
        let job = &self.jobs[&id];
        job.prompt.iter().copied().chain(job.steps.iter().filter_map(|step| step.id)).collect()
    }

    /// Every sequence must have chosen what the host's sampler does from a cold run, with scores within 1e-3 of it.
    fn check(&self) {
        for (&id, Job { prompt, options, steps }) in &self.jobs {
            let text = self.text(id);
            let logits = Session::new(&self.cold, 1, text.len()).unwrap().feed(&[(0, &text)], Logits::All).unwrap();
            let rows: Vec<&[f32]> = logits.chunks(self.cold.vocab_size()).collect();
            let mut sampler = Sampler::new(&options.sampling, prompt).unwrap();
            for (step, row) in steps.iter().zip(&rows[prompt.len() - 1..]) {
                let expected = sampler.sample(row).unwrap();
                let is_end = options.end_tokens.contains(&expected);
                assert_eq!(step.id, (!is_end).then_some(expected), "{id:?}");
                assert_eq!(step.finish == Some(FinishReason::Stop), is_end, "{id:?}");
            }

            let first = if options.prompt_logprobs { 0 } else { prompt.len() - 1 };
            let scores: Vec<_> = steps.iter().flat_map(|step| &step.logprobs).collect();
            let wanted = if options.logprobs.is_some() && !steps.is_empty() {
                prompt.len() - 1 - first + steps.len()
            } else {
                0
            };
            assert_eq!(scores.len(), wanted, "{id:?}");
            for (score, row) in scores.into_iter().zip(&rows[first..]) {
                let all = log_softmax(row);
                let (found, expected): (Vec<_>, Vec<_>) =
                    score.top.iter().map(|&(id, logprob)| (logprob, all[id as usize])).unzip();
                assert_eq!(found.len(), VOCABULARY);
                assert_close(&found, &expected);
            }
        }
    }
}

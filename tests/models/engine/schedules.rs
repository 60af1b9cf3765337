//! Queued steps, pieces of prompts, and random arrivals and cancellations against a tiny pool.

use std::path::Path;
use std::time::Duration;

use burn_moe::{GenerateOptions, Model, Sampling};
use rand::prelude::*;

use super::{Harness, MODELS, scored, tiny_pool, undrafted};
use crate::support::{On, Reference, fixture, is_interpreted};

/// One of several kinds of sampling, which between them have every setting.
pub fn sampling(kind: u64, seed: u64) -> Sampling {
    let mut sampling = Sampling::default();
    sampling.seed = Some(seed);
    match kind % 5 {
        0 => return sampling,
        1 => (sampling.top_k, sampling.top_p, sampling.presence_penalty) = (20, 0.95, 1.5),
        2 => (sampling.min_p, sampling.repetition_penalty, sampling.frequency_penalty) = (0.1, 1.3, 2.0),
        3 => (sampling.no_repeat_ngram_size, sampling.suppress_tokens) = (1, (0..100).collect()),
        _ => (),
    }
    sampling.temperature = 0.8;
    sampling
}

fn steps_are_queued_for_any_mix_of_settings(on: &On) {
    let name = MODELS[0];
    let model = undrafted(on, name);
    let ids = Reference::of(&fixture(name)).ids;
    // Five sequences take the graph of six.
    let mut harness = Harness::new(&model, name, &tiny_pool(8, 100));
    for kind in 0..5 {
        harness.submit(&ids[kind..][..2], GenerateOptions::new(6).with_sampling(&sampling(kind as u64, 7)));
    }
    harness.drain();
    assert_eq!(harness.longest_burst, 4);
    harness.check();
}

tests!(steps_are_queued_for_any_mix_of_settings on [cpu_native cpu_composable | gpu_native]);

#[test]
fn a_stream_flows_while_a_long_prompt_is_read_and_a_short_one_overtakes_that() {
    let name = MODELS[0];
    let model = undrafted(&On::cpu_native(), name);
    let ids = Reference::of(&fixture(name)).ids;
    let mut options = tiny_pool(3, 1000);
    // With no time to spend and no decode step to compare with, every piece is the smallest.
    options.step_time = Duration::ZERO;
    let mut harness = Harness::new(&model, name, &options);
    let stream = harness.submit(&ids[30..33], scored(30));
    harness.step();
    let long = harness.submit(&ids.repeat(8), scored(1));
    let short = harness.submit(&ids[5..10], scored(1));
    harness.step();
    assert_eq!([stream, long, short].map(|id| harness.jobs[&id].steps.len()), [2, 0, 1]);
    while harness.jobs[&long].steps.is_empty() {
        harness.step();
    }
    assert_eq!(harness.jobs[&stream].steps.len(), 22);
    harness.check();
}

/// Returns the tokens that were cached, the preemptions, the longest burst, and the drafts that were accepted and not.
fn random_schedule(model: &Model, path: &Path, seed: u64, arrivals: usize) -> [usize; 5] {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut options = tiny_pool(rng.random_range(1..=5), 40);
    options.pool.page_size = 1 << rng.random_range(0..4);
    options.pool.saved_states = Some(rng.random_range(0..3));
    options.pool.reuse_prefixes = seed % 8 != 7;
    let mut harness = Harness::at(model, path, &options);
    let (mut all, mut cancelled) = (Vec::new(), Vec::new());
    while all.len() < arrivals {
        match rng.random_range(0..8) {
            0..3 => {
                // All or a start of what an earlier sequence has said, and then something new.
                let mut prompt = all.choose(&mut rng).map_or(Vec::new(), |&id| harness.text(id));
                prompt.truncate(if rng.random() { 28 } else { rng.random_range(0..20) });
                prompt
                    .extend((0..rng.random_range(usize::from(prompt.is_empty())..6)).map(|_| rng.random_range(0..323)));
                let tokens = rng.random_range(1..16);
                let mut options = if rng.random_ratio(1, 3) { scored(tokens) } else { GenerateOptions::new(tokens) };
                options.prompt_logprobs = options.logprobs.is_some() && rng.random_ratio(1, 4);
                options.sampling = sampling(rng.random(), rng.random());
                options.end_tokens = (0..323).filter(|_| rng.random_ratio(1, 20)).collect();
                options.cache_salt = if rng.random_ratio(1, 6) { "other" } else { "" }.into();
                all.push(harness.submit(&prompt, options));
            }
            3 if !all.is_empty() => {
                let id = all[all.len() - 1 - rng.random_range(0..all.len().min(4))];
                harness.scheduler.cancel(id);
                cancelled.push(id);
            }
            _ => harness.step(),
        }
    }
    harness.drain();
    harness.check();
    for id in all.iter().filter(|id| !cancelled.contains(id)) {
        assert!(harness.jobs[id].steps.last().unwrap().finish.is_some(), "seed {seed}: {id:?} never ended");
    }
    // No page or slot has been lost, since one sequence can still fill the pool.
    harness.run(&[1; 39], GenerateOptions::new(1));
    let usages = || harness.jobs.values().filter_map(|job| job.steps.last()).map(|step| step.usage);
    [
        usages().map(|usage| usage.cached_tokens).sum(),
        harness.preemptions,
        harness.longest_burst,
        usages().map(|usage| usage.accepted_tokens).sum(),
        usages().map(|usage| usage.drafted_tokens - usage.accepted_tokens).sum(),
    ]
}

/// The most that any of several [schedules](random_schedule) reached, unless there was time for only one.
pub fn random_schedules(model: &Model, path: &Path, seeds: u64) -> Option<[usize; 5]> {
    // An interpreted device has time for little.
    let (seeds, arrivals) = if is_interpreted() { (1, 8) } else { (seeds, 40) };
    let reached: Vec<_> = (0..seeds).map(|seed| random_schedule(model, path, seed, arrivals)).collect();
    (seeds > 1).then(|| std::array::from_fn(|at| reached.iter().map(|it| it[at]).max().unwrap()))
}

fn random_schedules_equal_cold_runs(on: &On) {
    for name in MODELS {
        if let Some(reached @ [cached, preemptions, burst, ..]) =
            random_schedules(&undrafted(on, name), &fixture(name), 24)
        {
            assert!(cached > 0 && preemptions > 0 && burst == 4, "{name}: {reached:?}");
        }
    }
}

tests!(random_schedules_equal_cold_runs on [cpu_native | gpu_native]);

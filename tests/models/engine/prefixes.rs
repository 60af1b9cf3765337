//! Prefixes that are reused, evicted and recomputed.

use burn::tensor::DType::F32;
use burn::tensor::Device;
use burn_moe::{GenerateOptions, Model};

use super::{Harness, MODELS, scored, tiny_pool};
use crate::support::{On, Reference, fixture};

/// Reuses, evicts and batches sequences on `model`, which is the fixture `name`. Returns whether it decodes as a graph.
pub fn reuse_evict_and_batch(model: &Model, name: &str) -> bool {
    let ids = Reference::of(&fixture(name)).ids;
    let mut harness = Harness::new(model, name, &tiny_pool(3, 24));

    // The next turn goes on from inside a page.
    let first = harness.submit(&ids[..9], scored(2));
    harness.drain();
    let next_turn = [harness.text(first), ids[20..22].to_vec()].concat();
    assert_eq!(harness.run(&next_turn, scored(2)), 10, "{name}");

    // Prompts join a sequence that is decoding. The three start in 7 pages, and outgrow them.
    harness.submit(&ids[10..17], scored(8));
    harness.step();
    harness.submit(&ids[22..29], scored(4));
    harness.submit(&ids[30..37], scored(4));
    harness.drain();
    assert!(harness.preemptions > 0, "{name}");
    let as_graph = harness.scheduler.decodes_as_graph();
    harness.check();
    as_graph
}

fn reused_evicted_and_batched_sequences_equal_cold_ones(on: &On) {
    for name in MODELS {
        let as_graph = reuse_evict_and_batch(&on.load(&fixture(name), F32), name);
        assert_eq!(as_graph, on.device != Device::flex());
    }
}

tests!(reused_evicted_and_batched_sequences_equal_cold_ones on [cpu_native cpu_composable | gpu_native]);

/// A system prompt of 14 tokens, and the `nth` question.
fn conversation(ids: &[u32], nth: u32) -> Vec<u32> {
    [&ids[..14], &[100 + nth, 7, 8]].concat()
}

#[test]
fn a_recurrent_state_is_saved_where_two_prompts_were_seen_to_part() {
    for (name, expected) in [("qwen3_5_moe", [0, 0, 14, 14]), ("deepseek_v2", [0, 14, 14, 14])] {
        let model = On::cpu_native().load(&fixture(name), F32);
        let ids = Reference::of(&fixture(name)).ids;
        let mut harness = Harness::new(&model, name, &tiny_pool(2, 200));
        assert_eq!([0, 1, 2, 3].map(|nth| harness.run(&conversation(&ids, nth), scored(2))), expected, "{name}");
        harness.check();
    }
}

#[test]
fn prompts_that_arrive_together_compute_what_they_share_once() {
    for name in MODELS {
        let model = On::cpu_native().load(&fixture(name), F32);
        let ids = Reference::of(&fixture(name)).ids;
        let mut harness = Harness::new(&model, name, &tiny_pool(3, 200));
        let sequences = [0, 1, 2].map(|nth| harness.submit(&conversation(&ids, nth), scored(3)));
        harness.drain();
        assert_eq!(sequences.map(|id| harness.cached(id)), [0, 14, 14], "{name}");
        harness.check();
    }
}

#[test]
fn a_prompt_that_waits_for_a_prefix_does_not_wait_for_an_older_long_one() {
    for name in MODELS {
        let model = On::cpu_native().load(&fixture(name), F32);
        let ids = Reference::of(&fixture(name)).ids;
        let mut harness = Harness::new(&model, name, &tiny_pool(3, 4096));
        let oldest = harness.submit(&[1; 1500], GenerateOptions::new(1));
        harness.submit(&ids.repeat(50), GenerateOptions::new(1));
        let short = harness.submit(&conversation(&ids, 0), GenerateOptions::new(1));
        harness.step();
        harness.step();
        assert_eq!((harness.cached(short), harness.jobs[&oldest].steps.len()), (14, 0), "{name}");
    }
}

#[test]
fn different_salts_share_nothing() {
    for name in MODELS {
        let model = On::cpu_native().load(&fixture(name), F32);
        let ids = Reference::of(&fixture(name)).ids;
        let mut harness = Harness::new(&model, name, &tiny_pool(2, 200));
        let mut cached = |length: usize, salt: &str| {
            let mut options = GenerateOptions::new(1);
            options.cache_salt = salt.into();
            harness.run(&ids[..length], options)
        };
        assert_eq!([cached(10, "a"), cached(12, "b"), cached(14, ""), cached(16, "a")], [0, 0, 0, 10], "{name}");
    }
}

#[test]
fn a_lone_sequence_can_fill_the_whole_pool_after_others_have() {
    for name in MODELS {
        let model = On::cpu_native().load(&fixture(name), F32);
        let ids = Reference::of(&fixture(name)).ids;
        let mut options = tiny_pool(2, 24);
        options.pool.saved_states = Some(0);
        let mut harness = Harness::new(&model, name, &options);
        harness.run(&ids[20..39], scored(1));
        harness.run(&ids[..21], scored(1));
        let last = harness.submit(&ids[..22], scored(99));
        harness.drain();
        assert_eq!([harness.cached(last), harness.text(last).len(), harness.preemptions], [21, 24, 0], "{name}");
        harness.check();
    }
}

//! Layers on workers, which are threads of this process on loopback. The program's tests have those that fail.

use std::path::Path;

use burn::tensor::DType::F32;
use burn_moe::remote::Worker;
use burn_moe::{Drafts, LoadOptions, Logits, Model, Session};

use super::prefixes::reuse_evict_and_batch;
use super::{Harness, MODELS, scored, tiny_pool};
use crate::support::{Copy, On, Reference, assert_close, fixture};

const LIMIT: u64 = 1 << 40;

/// Starts a worker that lives as long as the process, and returns its address.
fn start(on: &On, path: &Path) -> String {
    let worker = Worker::bind(path, &on.options(F32).with_memory_limit(LIMIT), ([127, 0, 0, 1], 0).into()).unwrap();
    let address = worker.address().to_string();
    std::thread::spawn(|| worker.serve().unwrap());
    address
}

fn client(workers: &[&str], limit: u64) -> LoadOptions {
    On::cpu_native().options(F32).with_memory_limit(limit).with_workers(workers)
}

/// A fixture whose layers are all on workers: one of `on`'s kind, and then one on the CPU.
fn over_two_workers(on: &On, name: &str) -> Model {
    let path = fixture(name);
    let workers = [start(on, &path), start(&On::cpu_native(), &path)];
    let model = Model::load(&path, &client(&[&workers[0], &workers[1]], LIMIT >> 10)).unwrap();
    let notes = &model.plan().notes;
    assert!(workers.iter().all(|address| notes.iter().any(|note| note.contains(address))), "{name}: {notes:?}");
    model
}

fn two_workers_give_the_reference_logits(on: &On) {
    for name in MODELS {
        let path = fixture(name);
        On::cpu_native().check_model(&over_two_workers(on, name), Reference::of(&path), &path);
    }
}

tests!(two_workers_give_the_reference_logits on [cpu_native | gpu_native]);

/// The vocabulary and the first layers are on `on`.
fn a_client_with_layers_gives_the_reference_logits(on: &On) {
    for name in MODELS {
        let path = fixture(name);
        let options = on.options(F32).with_memory_limit(LIMIT).with_workers(&[&start(&On::cpu_native(), &path)]);
        let model = Model::load(&path, &options).unwrap();
        assert!(model.plan().share().is_some_and(|share| !share.layers.is_empty()), "{name}");
        on.check_model(&model, Reference::of(&path), &path);
    }
}

tests!(a_client_with_layers_gives_the_reference_logits on [cpu_native | gpu_native]);

fn prefixes_and_pages_work_across_workers(on: &On) {
    for name in MODELS {
        reuse_evict_and_batch(&over_two_workers(on, name), name);
    }
}

tests!(prefixes_and_pages_work_across_workers on [cpu_native | gpu_native]);

#[test]
fn groups_of_sequences_and_pieces_of_a_prompt_keep_their_order() {
    for name in MODELS {
        let (model, ids) = (over_two_workers(&On::cpu_native(), name), Reference::of(&fixture(name)).ids);
        let mut harness = Harness::new(&model, name, &tiny_pool(24, 1024));
        for start in 0..24 {
            harness.submit(&ids[start..start + 5], scored(3));
        }
        harness.drain();
        harness.check();

        // One pass of many pieces, some of which end inside a sequence.
        let long: Vec<u32> = (0..1400).map(|at| at * 7 % 323).collect();
        let feeds: Vec<(usize, &[u32])> = long.chunks(100).enumerate().collect();
        let all = |model: &Model| Session::new(model, 14, 100).unwrap().feed(&feeds, Logits::All).unwrap();
        assert_close(&all(&model), &all(&harness.cold));
    }
}

#[test]
fn snapshots_and_clones_hold_the_workers_state_too() {
    for name in MODELS {
        let (model, reference) = (over_two_workers(&On::cpu_native(), name), Reference::of(&fixture(name)));
        let (ids, vocabulary) = (&reference.ids, model.vocab_size());
        let mut session = Session::new(&model, 2, ids.len()).unwrap();
        session.feed(&[(0, &ids[..10])], Logits::Last).unwrap();
        let (snapshot, mut clone) = (session.snapshot(0).unwrap(), session.clone());
        session.feed(&[(0, &ids[30..35])], Logits::Last).unwrap();
        session.restore(1, &snapshot).unwrap();
        let expected = &reference.logits[10 * vocabulary..15 * vocabulary];
        assert_close(&session.feed(&[(1, &ids[10..15])], Logits::All).unwrap(), expected);
        assert_close(&clone.feed(&[(0, &ids[10..15])], Logits::All).unwrap(), expected);
    }
}

#[test]
fn a_copy_that_differs_is_refused_by_name() {
    let name = "model.layers.1.self_attn.o_proj.weight";
    let changed = Copy::of("qwen3_moe").edit_tensors(|tensors| tensors.get_mut(name).unwrap().bytes[9] ^= 1);
    let configured = Copy::of("qwen3_moe").edit_json("config.json", |config| config["rms_norm_eps"] = 0.5.into());
    for (copy, cause) in [(changed, name), (configured, "rms_norm_eps")] {
        let address = start(&On::cpu_native(), copy.path());
        let message = Model::load(fixture("qwen3_moe"), &client(&[&address], LIMIT)).unwrap_err().to_string();
        assert!(message.contains(&address) && message.contains("differs") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_worker_whose_pass_fails_loads_its_layers_anew() {
    let (copy, path) = (Copy::of("deepseek_v2"), fixture("deepseek_v2"));
    let (address, reference) = (start(&On::cpu_native(), copy.path()), Reference::of(&path));
    let model = Model::load(&path, &client(&[&address], LIMIT)).unwrap();
    let mut session = Session::new(&model, 1, 16).unwrap();
    session.feed(&[(0, &reference.ids[..4])], Logits::Last).unwrap();

    let weights = std::fs::File::options().write(true).open(copy.join("model.safetensors")).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH).unwrap();
    let mut go_on = || session.feed(&[(0, &reference.ids[4..8])], Logits::Last).unwrap_err().to_string();
    assert!(go_on().contains(&address) && go_on().contains("was lost with a worker"));
    session.reset(0).unwrap();
    let logits = session.feed(&[(0, &reference.ids[..8])], Logits::All).unwrap();
    assert_close(&logits, &reference.logits[..logits.len()]);
}

#[test]
fn what_needs_the_whole_model_is_refused() {
    let path = fixture("qwen3_5_moe");
    let options = client(&[&start(&On::cpu_native(), &path)], LIMIT);
    let drafting = Model::load(&path, &options.clone().with_drafts(Drafts::Fixed(2))).unwrap_err();
    assert!(drafting.to_string().contains("cannot draft through workers"), "{drafting}");
    let changing = Model::load(&path, &options).unwrap().with_top_k(1).unwrap_err();
    assert!(changing.to_string().contains("needs the whole model"), "{changing}");
}

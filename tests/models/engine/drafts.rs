//! Drafts change no text. The small trained models have drafts that are sometimes right.

use std::collections::BTreeSet;
use std::path::PathBuf;

use burn::module::Module;
use burn::tensor::DType::F32;
use burn_moe::engine::{Engine, EngineOptions, Request, Scheduler, Step};
use burn_moe::{Drafts, ExpertCacheSize, FinishReason, Format, GenerateOptions, LoadOptions, Model, Tokenizer};

use super::handle::whole;
use super::schedules::{random_schedules, sampling};
use super::{Harness, MODELS, tiny_pool};
use crate::support::{Copy, On, assert_close, data, fixture, is_interpreted, read_tensors};

fn with_head() -> PathBuf {
    data().join("trained/qwen3_5_moe")
}

fn drafting(on: &On, count: usize) -> LoadOptions {
    on.options(F32).with_drafts(Drafts::Fixed(count))
}

/// A prompt, and its greedy continuation in transformers.
fn greedy() -> (Vec<u32>, Vec<u32>) {
    let tensors = read_tensors(&with_head().join("reference.safetensors"));
    let length = if is_interpreted() { 12 } else { 96 };
    (tensors["input_ids"].ids()[..64].to_vec(), tensors["greedy_after_64"].ids()[..length].to_vec())
}

/// The steps that each pass of one sequence gave.
fn passes(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Vec<Vec<Step>> {
    let mut scheduler = Scheduler::new(model, &tiny_pool(1, 200)).unwrap();
    scheduler.submit(prompt, options).unwrap();
    let mut pass = || (!scheduler.is_idle()).then(|| scheduler.step().into_iter().map(|it| it.1.unwrap()).collect());
    std::iter::from_fn(&mut pass).filter(|steps: &Vec<Step>| !steps.is_empty()).collect()
}

fn ids(passes: &[Vec<Step>]) -> Vec<u32> {
    passes.iter().flatten().filter_map(|step| step.id).collect()
}

fn check_head(model: &Model) {
    let tensors = read_tensors(&with_head().join("reference.safetensors"));
    let length = if is_interpreted() { 21 } else { 256 };
    let found = model.draft_logits(&tensors["input_ids"].ids()[..length]).unwrap().into_data().try_to_vec().unwrap();
    assert_close(&found, &tensors["draft_logits"].floats()[..(length - 1) * model.vocab_size()]);
}

fn the_head_drafts_the_greedy_text(on: &On) {
    let (prompt, expected) = greedy();
    check_head(&on.load(&with_head(), F32));
    for count in 1..=4 {
        let model = Model::load(with_head(), &drafting(on, count)).unwrap();
        let passes = passes(&model, &prompt, &GenerateOptions::new(expected.len()));
        assert_eq!(ids(&passes), expected, "{count} drafts");
        // The first pass reads the prompt, and the last may be cut short.
        let accepted: BTreeSet<usize> = passes[1..passes.len() - 1].iter().map(|steps| steps.len() - 1).collect();
        assert!(is_interpreted() || accepted.contains(&0) && accepted.len() > count.min(3), "{count}: {accepted:?}");
        assert_eq!(passes.concat().last().unwrap().usage.drafted_tokens, count * (passes.len() - 1));
    }
}

tests!(the_head_drafts_the_greedy_text on [| cpu_native cpu_composable gpu_native], "needs BURN_MOE_DATA, and its device");

fn a_text_ends_inside_a_round(on: &On) {
    let (prompt, expected) = greedy();
    let model = Model::load(with_head(), &drafting(on, 3)).unwrap();
    // An accepted draft that no earlier token equals.
    let all = passes(&model, &prompt, &GenerateOptions::new(expected.len()));
    let is_accepted = all.iter().flat_map(|steps| (1..=steps.len()).map(|nth| nth < steps.len()));
    let at = (0..).zip(is_accepted).position(|(at, it)| it && !expected[..at].contains(&expected[at])).unwrap();

    let ended = passes(&model, &prompt, &GenerateOptions::new(99).with_end_tokens(&expected[at..=at]));
    assert_eq!((&ids(&ended)[..], ended.concat()[at].finish), (&expected[..at], Some(FinishReason::Stop)));

    // The caches have no room for the drafts that follow it.
    let mut options = GenerateOptions::new(99);
    options.context = Some(prompt.len() + at + 1);
    let mut generation = model.generate(&prompt, &options).unwrap();
    assert_eq!(generation.by_ref().map(Result::unwrap).collect::<Vec<_>>(), expected[..=at]);
    assert_eq!(generation.finish_reason(), Some(FinishReason::Length));
}

tests!(a_text_ends_inside_a_round on [| cpu_native gpu_native], "needs BURN_MOE_DATA, and its device");

/// Every kind of sampling, with scores, end tokens, shared prefixes and preemption.
fn random_schedules_with_drafts_equal_cold_runs(on: &On) {
    let headless = data().join("trained/deepseek_v2_lite");
    for (path, drafts) in [(with_head(), Drafts::Fixed(2)), (with_head(), Drafts::Auto), (headless, Drafts::Fixed(3))] {
        let model = Model::load(&path, &on.options(F32).with_drafts(drafts)).unwrap();
        if let Some(reached @ [cached, preemptions, _, accepted, refused]) = random_schedules(&model, &path, 8) {
            // By default, the CPU does not draft for texts this short.
            let drafted = drafts == Drafts::Auto || accepted > 0 && refused > 0;
            assert!(drafted && cached > 0 && preemptions > 0, "{drafts:?}: {reached:?}");
        }
    }
}

tests!(random_schedules_with_drafts_equal_cold_runs on [| cpu_native gpu_native], "needs BURN_MOE_DATA, and its device");

fn a_model_with_no_head_drafts_from_its_context(on: &On) {
    for name in MODELS {
        let model = Model::load(fixture(name), &drafting(on, 3)).unwrap();
        let mut harness = Harness::new(&model, name, &tiny_pool(2, 100));
        // With two tokens to choose from, every few have been seen before.
        let mut options = GenerateOptions::new(if is_interpreted() { 12 } else { 40 }).with_sampling(&sampling(4, 1));
        options.sampling.logit_bias = vec![(5, 30.0), (6, 30.0)];
        let all = [[5, 5, 5, 6, 5, 6, 6, 6], [6, 5, 5, 6, 6, 5, 5, 5]].map(|it| harness.submit(&it, options.clone()));
        harness.drain();
        harness.check();
        let usages = all.map(|id| harness.jobs[&id].steps.last().unwrap().usage);
        let [drafted, accepted] = [usages.map(|it| it.drafted_tokens), usages.map(|it| it.accepted_tokens)];
        assert!(!model.has_draft_head() && accepted != [0, 0] && accepted != drafted, "{name}: {usages:?}");
    }
}

tests!(a_model_with_no_head_drafts_from_its_context on [cpu_native cpu_composable | gpu_native]);

fn constraints_and_stop_strings_see_the_same_tokens(on: &On) {
    let replies = |count| {
        let model = Model::load(with_head(), &drafting(on, count)).unwrap();
        let options = EngineOptions::default().with_context(256);
        let engine = Engine::new(model, Tokenizer::load(with_head()).unwrap(), &options).unwrap();
        let reply = |seed: u64| {
            let mut request = Request::tokens(greedy().0).with_max_tokens(24).with_sampling(&sampling(seed, seed));
            request.rules.format = seed.is_multiple_of(2).then(|| Format::Regex("[a-z_ .,()\n]{40}".into()));
            request.stop = vec![":".into()];
            whole(engine.submit(request)).unwrap()
        };
        (0..if is_interpreted() { 2 } else { 20 }).map(reply).collect::<Vec<_>>()
    };
    let (plain, drafted) = (replies(0), replies(3));
    for (plain, drafted) in plain.iter().zip(&drafted) {
        assert_eq!((plain.text(), plain.finish), (drafted.text(), drafted.finish));
        assert_eq!(plain.usage.drafted_tokens, 0);
    }
    assert!(drafted.iter().step_by(2).any(|reply| reply.usage.accepted_tokens > 0));
}

tests!(constraints_and_stop_strings_see_the_same_tokens on [| cpu_native gpu_native], "needs BURN_MOE_DATA, and its device");

fn drafts_work_with_the_least_expert_cache(on: &On) {
    let (prompt, expected) = greedy();
    let model = Model::load(with_head(), &drafting(on, 3).with_expert_cache(ExpertCacheSize::Bytes(0))).unwrap();
    let passes = passes(&model, &prompt, &GenerateOptions::new(expected.len()));
    assert_eq!(ids(&passes), expected);
    assert!(model.has_draft_head() && passes.len() < expected.len());
}

tests!(drafts_work_with_the_least_expert_cache on [| gpu_native], "needs BURN_MOE_DATA, and a GPU");

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn the_default_stops_drafting_when_nothing_is_accepted() {
    let model = On::cpu_native().load(&with_head(), F32);
    let mut options = GenerateOptions::new(190).with_sampling(&sampling(4, 1));
    options.sampling.temperature = 100.0;
    let usage = passes(&model, &[1, 2, 3], &options).concat().last().unwrap().usage;
    assert!((1..20).contains(&usage.drafted_tokens), "{usage:?}");
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn a_model_runs_without_a_head_that_is_broken_or_not_in_its_record() {
    let (prompt, expected) = greedy();
    let options = drafting(&On::cpu_native(), 2);
    let check = |model: &Model| {
        assert!(!model.has_draft_head());
        assert_eq!(ids(&passes(model, &prompt, &GenerateOptions::new(expected.len()))), expected);
    };
    let broken = Copy::of_folder(&with_head()).edit_tensors(|tensors| drop(tensors.remove("mtp.norm.weight")));
    let model = Model::load(broken.path(), &options).unwrap();
    assert!(model.plan().notes.iter().any(|note| note.contains("mtp.norm.weight")), "{:?}", model.plan().notes);
    check(&model);

    let record = broken.join("model.bpk");
    Model::load(with_head(), &options).unwrap().save_file(&record).unwrap();
    check(&Model::empty(with_head().join("config.json"), &options).unwrap().try_load_file(&record).unwrap());
    check_head(&Model::open(with_head(), &options).unwrap().try_load_file(&record).unwrap());
}

#[cfg(feature = "gguf")]
#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn conversion_carries_the_head_both_ways() {
    use burn_moe::convert::{ConvertOptions, convert};

    let files = tempfile::tempdir().unwrap();
    let (file, folder) = (files.path().join("model.gguf"), files.path().join("folder"));
    let options = ConvertOptions::new("f32".parse().unwrap());
    for (from, to) in [(with_head(), &file), (file.clone(), &folder)] {
        convert(&from, to, &options, |_| std::ops::ControlFlow::Continue(())).unwrap();
        check_head(&On::cpu_native().load(to, F32));
    }
}

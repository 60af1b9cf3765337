//! Tokenizing and generating.

use std::ops::ControlFlow;

use burn::tensor::DType::F32;
use burn_moe::{Cancel, Error, FinishReason, GenerateOptions, Model, Tokenizer};
use serde_json::json;

use crate::support::{Copy, FIXTURES, On, Reference, fixture};

fn generate(model: &Model, prompt: &[u32], options: &GenerateOptions) -> (Vec<u32>, FinishReason) {
    let mut generation = model.generate(prompt, options).unwrap();
    (generation.by_ref().map(Result::unwrap).collect(), generation.finish_reason().unwrap())
}

fn greedy_text_is_what_transformers_generates(on: &On) {
    for folder in FIXTURES.map(fixture) {
        let (reference, prompt) = (Reference::of(&folder), std::fs::read_to_string(folder.join("prompt.txt")).unwrap());
        assert_eq!(Tokenizer::load(&folder).unwrap().encode(&prompt, true).unwrap(), reference.ids);
        let found = generate(&on.load(&folder, F32), &reference.ids, &GenerateOptions::new(12));
        assert_eq!(found, (reference.greedy_ids, FinishReason::Length));
    }
}

tests!(greedy_text_is_what_transformers_generates on [cpu_native | gpu_native]);

#[test]
fn an_end_token_from_any_file_stops_it() {
    let Reference { ids, greedy_ids, .. } = Reference::of(&fixture("qwen3"));
    assert_eq!(Tokenizer::load(fixture("qwen3")).unwrap().end_tokens(), [298, 299]);
    for file in ["config.json", "generation_config.json"] {
        let copy = Copy::of("qwen3").edit_json(file, |config| config["eos_token_id"] = json!([298, greedy_ids[2]]));
        let options = GenerateOptions::new(12).with_end_tokens(Tokenizer::load(copy.path()).unwrap().end_tokens());
        let before: Vec<u32> = greedy_ids.iter().copied().take_while(|&id| id != greedy_ids[2]).collect();
        assert_eq!(generate(&On::cpu_native().load(copy.path(), F32), &ids, &options), (before, FinishReason::Stop));
    }
}

#[test]
fn the_context_ends_a_text_and_refuses_a_longer_prompt() {
    let (model, reference) = (On::cpu_native().load(&fixture("qwen3"), F32), Reference::of(&fixture("qwen3")));
    let mut options = GenerateOptions::new(usize::MAX);
    options.context = Some(43);
    assert_eq!(generate(&model, &reference.ids, &options), (reference.greedy_ids[..3].to_vec(), FinishReason::Length));
    let refusal = |prompt: &[u32]| model.generate(prompt, &options).err().unwrap().to_string();
    assert_eq!(refusal(&[1; 44]), "the prompt has 44 tokens, more than the context of 43");
    assert_eq!(refusal(&[]), "the prompt is empty");
}

#[test]
fn a_seed_fixes_what_is_sampled() {
    let model = On::cpu_native().load(&fixture("granite_moe"), F32);
    let sampled = |seed| {
        let mut options = GenerateOptions::new(16);
        (options.sampling.temperature, options.sampling.seed) = (1.0, Some(seed));
        generate(&model, &[1, 2, 3], &options).0
    };
    assert_eq!(sampled(1), sampled(1));
    assert_ne!(sampled(1), sampled(2));
}

#[test]
fn streaming_splits_no_character_and_drops_nothing() {
    let tokenizer = Tokenizer::load(fixture("qwen3")).unwrap();
    let stream = |ids: &[u32]| {
        let mut text = tokenizer.stream();
        let mut pieces: Vec<String> = ids.iter().map(|&id| text.push(id).unwrap()).collect();
        pieces.push(text.finish().unwrap());
        pieces
    };
    let ids = tokenizer.encode("a🦀é", true).unwrap();
    assert_eq!(stream(&ids), ["a", "", "", "", "🦀", "", "é", ""]);
    assert_eq!(stream(&ids[..3]).concat(), "a\u{fffd}");
    // Stray bytes, and a row of the embedding that has no token.
    let stray = [&ids[2..], &[322], &ids[..4], &ids[..2]].concat();
    assert_eq!(stream(&stray).concat(), tokenizer.decode(&stray).unwrap());
}

#[test]
fn an_end_token_may_stand_among_the_text_settings() {
    let copy =
        Copy::of("qwen3_5_moe").edit_json("config.json", |config| config["text_config"]["eos_token_id"] = json!(7));
    assert_eq!(Tokenizer::load(copy.path()).unwrap().end_tokens(), [7, 298, 299]);
}

#[test]
fn no_part_of_a_stop_string_is_shown() {
    let tokenizer = Tokenizer::load(fixture("qwen3")).unwrap();
    let streamed = |whole: &str, stop: &[&str]| {
        let mut text = tokenizer.stream().until(stop);
        let ids = tokenizer.encode(whole, false).unwrap();
        let shown: String = ids.into_iter().map(|id| text.push(id).unwrap()).collect();
        (shown, text.stopped(), text.finish().unwrap())
    };
    assert_eq!(streamed("a🦀🦀🦀é b", &["🦀🦀é", "b", ""]), ("a🦀".to_owned(), true, String::new()));
    assert_eq!(streamed("a🦀 b🦀", &["🦀é"]), ("a🦀 b".to_owned(), false, "🦀".to_owned()));
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    assert!(Tokenizer::load(fixture("granite_moe")).unwrap().sampling().is_argmax());
    let copy = Copy::of("qwen3").edit_json("generation_config.json", |config| {
        *config = json!({ "do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": 0.75 });
    });
    let sampling = Tokenizer::load(copy.path()).unwrap().sampling().clone();
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (0.5, 20, 0.75));
}

#[test]
fn another_thread_cancels_a_generation() {
    let (model, cancel) = (On::cpu_native().load(&fixture("qwen3"), F32), Cancel::default());
    let mut options = GenerateOptions::new(100);
    options.cancel = Some(cancel.clone());
    let mut generation = model.generate(&[1, 2, 3], &options).unwrap();
    generation.next().unwrap().unwrap();
    std::thread::spawn(move || cancel.cancel()).join().unwrap();
    assert!(generation.next().is_none());
    assert_eq!(generation.finish_reason(), Some(FinishReason::Cancelled));
}

#[test]
fn a_load_reports_its_progress_and_can_be_cancelled() {
    let options = On::cpu_native().options(F32);
    for folder in ["qwen3_moe", "quantised/gptq"].map(fixture) {
        let mut seen = Vec::new();
        let model = Model::load_with_progress(&folder, &options, |progress| {
            seen.push(progress.done);
            ControlFlow::Continue(())
        });
        let total = model.unwrap().plan().weight_bytes();
        assert!(seen.is_sorted() && seen[0] < total / 2 && seen[seen.len() - 2] > total / 2, "{seen:?}");
        assert_eq!(seen.last(), Some(&total));

        let mut calls = 0;
        let cancelled = Model::load_with_progress(&folder, &options, |_| {
            calls += 1;
            ControlFlow::Break(())
        });
        assert!(matches!(cancelled, Err(Error::Cancelled)) && calls == 1);
    }
}

#[test]
fn a_template_is_the_default_of_a_list_or_a_file_without_its_mark() {
    let named = json!([{ "name": "tool_use", "template": "a" }, { "name": "default", "template": "b" }]);
    let copy = Copy::of("qwen3").edit_json("tokenizer_config.json", |config| config["chat_template"] = named);
    assert_eq!(Tokenizer::load(copy.path()).unwrap().chat_template(), Some("b"));
    std::fs::write(copy.path().join("chat_template.jinja"), "\u{feff}c").unwrap();
    assert_eq!(Tokenizer::load(copy.path()).unwrap().chat_template(), Some("c"));
}

#[test]
fn a_stream_does_not_hold_a_long_run_of_replacement_characters_back() {
    let tokenizer = Tokenizer::load(fixture("qwen3")).unwrap();
    let crab = tokenizer.encode("🦀", false).unwrap();
    for lead in 0..4 {
        // Real ones, then a first byte that nothing continues, then rows that are no token, then a character.
        let real = tokenizer.encode(&"\u{fffd}".repeat(100), false).unwrap();
        let ids = [&crab[..lead], &real, &[crab[0]; 50], &[322; 40], &crab].concat();
        let mut stream = tokenizer.stream();
        let pieces: Vec<String> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
        assert!(pieces.iter().all(|piece| piece.chars().count() <= 17), "{pieces:?}");
        assert_eq!(pieces.concat() + &stream.finish().unwrap(), tokenizer.decode(&ids).unwrap());
    }
}

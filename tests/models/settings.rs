//! The settings in `generation_config.json`, and a GGUF file's defaults.

use std::fs;

use burn::tensor::DType::F32;
use burn_moe::chat::{Chat, ChatTemplate, Message};
use burn_moe::{FinishReason, GenerateOptions, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Copy, On, Reference, all_logits, fixture};

const FILE: &str = "generation_config.json";

fn with_settings(settings: Value) -> burn_moe::Result<Tokenizer> {
    Tokenizer::load(Copy::of("qwen3").edit_json(FILE, |config| *config = settings).path())
}

#[test]
fn whole_floats_are_integers() {
    let tokenizer = with_settings(json!({ "top_k": 20.0, "eos_token_id": [42.0] })).unwrap();
    assert_eq!((tokenizer.sampling().top_k, tokenizer.end_tokens()), (20, &[42, 298, 299][..]));
    assert_eq!(with_settings(json!({ "top_k": -1, "temperature": null })).unwrap().sampling().top_k, 0);
}

#[test]
fn any_other_wrong_type_is_refused_by_name() {
    let cases = [
        ("temperature", json!("0.6")),
        ("do_sample", json!("true")),
        ("top_k", json!(20.5)),
        ("top_p", json!([0.9])),
        ("min_p", json!(true)),
        ("repetition_penalty", json!("1.1")),
        ("presence_penalty", json!({})),
        ("frequency_penalty", json!("0")),
        ("eos_token_id", json!([7, "<|im_end|>"])),
        ("stop_strings", json!([7])),
        ("suppress_tokens", json!([-1])),
        ("no_repeat_ngram_size", json!("3")),
    ];
    for (key, value) in cases {
        let message = with_settings(json!({ key: value })).err().unwrap().to_string();
        assert!(message.contains(&format!("{FILE}: {key}: ")), "{message}");
    }
    assert!(with_settings(json!([])).err().unwrap().to_string().contains("not a JSON object"));
}

#[test]
fn config_json_stands_in_for_an_absent_generation_config() {
    let copy = Copy::of("qwen3").edit_json("config.json", |config| config["repetition_penalty"] = json!(1.5));
    assert_eq!(Tokenizer::load(copy.path()).unwrap().sampling().repetition_penalty, 1.0);
    fs::remove_file(copy.join(FILE)).unwrap();
    assert_eq!(Tokenizer::load(copy.path()).unwrap().sampling().repetition_penalty, 1.5);
}

#[test]
fn a_suppressed_token_gives_way_to_the_second_likeliest() {
    let model = On::cpu_native().load(&fixture("qwen3"), F32);
    let Reference { ids, greedy_ids, .. } = Reference::of(&fixture("qwen3"));
    let logits = all_logits(&model, &ids);
    let last = &logits[logits.len() - model.vocab_size()..];
    let others = (0..last.len()).filter(|&id| id != greedy_ids[0] as usize);
    let second = others.max_by(|&a, &b| last[a].total_cmp(&last[b])).unwrap();

    let tokenizer = with_settings(json!({ "suppress_tokens": [greedy_ids[0]] })).unwrap();
    let options = GenerateOptions::new(1).with_sampling(tokenizer.sampling());
    assert_eq!(model.generate(&ids, &options).unwrap().next().unwrap().unwrap() as usize, second);
}

#[test]
fn the_models_stop_strings_end_an_answer_but_not_the_reasoning() {
    let model = On::cpu_native().load(&fixture("qwen3"), F32);
    let reply = |settings: Value, prompt: &str| -> (Message, Option<FinishReason>) {
        let tokenizer = with_settings(settings).unwrap();
        let template = ChatTemplate::new(prompt, &tokenizer).unwrap();
        let mut chat = Chat::with_template(&model, &tokenizer, template, 100).unwrap();
        chat.max_tokens = 12;
        let mut reply = chat.say("").unwrap();
        reply.by_ref().for_each(|piece| drop(piece.unwrap()));
        let reason = reply.finish_reason();
        (chat.messages[1].clone(), reason)
    };
    let answer = reply(json!({}), "The").0.content;
    let (at, letter) = answer.char_indices().find(|(_, letter)| letter.is_ascii_graphic()).unwrap();
    let stopped = reply(json!({ "stop_strings": letter.to_string() }), "The");
    assert_eq!(stopped, (Message::new("assistant", &answer[..at]), Some(FinishReason::Stop)));

    let thought = reply(json!({}), "The<think>");
    let letter = thought.0.reasoning.as_ref().unwrap().chars().next().unwrap();
    assert_eq!(reply(json!({ "stop_strings": [letter.to_string()] }), "The<think>"), thought);
}

#[test]
fn only_a_chat_with_a_qwen_gguf_file_gets_the_familys_sampling() {
    let file = fixture("qwen3_5_moe/model.gguf");
    let model = On::cpu_native().load(&file, F32);
    let tokenizer = Tokenizer::load(&file).unwrap();
    let chat = Chat::with_template(&model, &tokenizer, ChatTemplate::new("a", &tokenizer).unwrap(), 8).unwrap();
    assert_eq!((chat.sampling.temperature, chat.sampling.top_k, chat.sampling.top_p), (1.0, 20, 0.95));
    assert!(tokenizer.sampling().is_argmax());
    assert!(Tokenizer::load(fixture("granite_moe/model.gguf")).unwrap().chat_sampling().is_argmax());
}

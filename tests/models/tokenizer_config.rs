//! Settings that only `tokenizer_config.json` has. The ids are from transformers 4.57.1.

use burn_moe::Tokenizer;
use serde_json::{Value, json};

use crate::support::Copy;

/// The fixture, with these keys set in its `tokenizer_config.json`.
fn with_settings(settings: Value) -> Copy {
    Copy::of("qwen3").edit_json("tokenizer_config.json", |config| {
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    })
}

fn encode(copy: &Copy, text: &str, add_special: bool) -> Vec<u32> {
    Tokenizer::load(copy.path()).unwrap().encode(text, add_special).unwrap()
}

fn llama(add_bos_token: bool, add_eos_token: bool) -> Copy {
    with_settings(json!({
        "tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|endoftext|>",
        "add_bos_token": add_bos_token, "add_eos_token": add_eos_token,
    }))
}

#[test]
fn add_bos_token_and_add_eos_token_surround_a_text() {
    assert_eq!(encode(&llama(true, false), "Hi", true), [298, 39, 72]);
    assert_eq!(encode(&llama(true, true), "Hi", true), [298, 39, 72, 299]);
    assert_eq!(encode(&llama(true, true), "Hi", false), [39, 72]);
}

#[test]
fn a_token_that_tokenizer_json_adds_is_not_doubled_and_can_be_turned_off() {
    let add_bos = |tokenizer: &mut Value| {
        let bos = json!({ "SpecialToken": { "id": "<|endoftext|>", "type_id": 0 } });
        let text = |id: &str| json!({ "Sequence": { "id": id, "type_id": 0 } });
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing", "single": [bos, text("A")], "pair": [bos, text("A"), text("B")],
            "special_tokens": { "<|endoftext|>": { "id": "<|endoftext|>", "ids": [298], "tokens": ["<|endoftext|>"] } },
        });
    };
    assert_eq!(encode(&llama(true, false).edit_json("tokenizer.json", add_bos), "Hi", true), [298, 39, 72]);
    assert_eq!(encode(&llama(false, false).edit_json("tokenizer.json", add_bos), "Hi", true), [39, 72]);
    // The fixture says `add_bos_token: false` too, but its class does not act on that.
    assert_eq!(encode(&Copy::of("qwen3").edit_json("tokenizer.json", add_bos), "Hi", true), [298, 39, 72]);
}

#[test]
fn added_tokens_count_with_their_flags() {
    let added =
        json!({ "300": { "content": "<new>", "lstrip": true }, "301": { "content": "<mark>", "special": true } });
    let numbered = with_settings(json!({ "added_tokens_decoder": added }));
    assert_eq!(encode(&numbered, "a <new> b<mark>", false), [64, 300, 220, 65, 301]);
    let listed = with_settings(json!({ "additional_special_tokens": ["<mark>"] }));
    assert_eq!(encode(&listed, "a<mark>", false), [64, 300]);
}

#[test]
fn a_setting_that_cannot_be_applied_is_refused_by_name() {
    let cases = [
        (json!({ "add_bos_token": "true" }), "add_bos_token: "),
        (json!({ "added_tokens_decoder": { "310": { "content": "<new>" } } }), "310, which is not the next free one"),
        (json!({ "added_tokens_decoder": { "first": { "content": "<new>" } } }), "\"first\" is not a token id"),
    ];
    for (settings, cause) in cases {
        let message = Tokenizer::load(with_settings(settings).path()).err().unwrap().to_string();
        assert!(message.contains("tokenizer_config.json: ") && message.contains(cause), "{message}");
    }
}

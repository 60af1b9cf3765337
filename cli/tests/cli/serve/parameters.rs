//! Formats, tool choice and the other parameters of completions, and the tokenizer's routes.

use serde_json::{Value, json};

use super::client::Server;
use super::{CHAT, TEXT, joined};

pub fn schema() -> Value {
    let properties = json!({ "unit": { "enum": ["C", "F"] }, "day": { "const": 7 } });
    json!({ "type": "object", "properties": properties, "required": ["unit", "day"], "additionalProperties": false })
}

#[track_caller]
pub fn assert_follows_schema(text: &Value) {
    let found: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    assert!(["C", "F"].map(|unit| json!({ "unit": unit, "day": 7 })).contains(&found), "{found}");
}

fn chat(more: Value) -> Value {
    let mut request = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 400 });
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

#[test]
fn a_response_format_or_a_tool_choice_is_enforced() {
    let server = Server::start(&[]);
    let format = json!({ "type": "json_schema", "json_schema": { "name": "a", "strict": true, "schema": schema() } });
    let choice = &server.post(CHAT, &chat(json!({ "response_format": format })))["choices"][0];
    assert_follows_schema(&choice["message"]["content"]);
    assert_eq!(choice["finish_reason"], "stop");
    let chunks = server.stream(TEXT, json!({ "prompt": "a", "max_tokens": -1, "response_format": format }));
    assert_follows_schema(&joined(&chunks, "/choices/0/text").into());

    let tools =
        ["a", "b"].map(|name| json!({ "type": "function", "function": { "name": name, "parameters": schema() } }));
    for name in ["a", "b"] {
        let named = json!({ "type": "function", "function": { "name": name } });
        let choice = &server.post(CHAT, &chat(json!({ "tools": tools, "tool_choice": named })))["choices"][0];
        let function = &choice["message"]["tool_calls"][0]["function"];
        assert!(function["name"] == name && choice["finish_reason"] == "tool_calls", "{choice}");
        assert_follows_schema(&function["arguments"]);
    }
    let unique = json!({ "type": "json_schema", "json_schema": { "schema": { "uniqueItems": true } } });
    server.assert_refuses(CHAT, &chat(json!({ "response_format": unique })).to_string(), 400, "uniqueItems");
}

#[test]
fn n_choices_differ_and_count_their_prompt_once() {
    let server = Server::start(&[]);
    let prompts = [vec![1; 40], vec![2; 40]];
    let mut request = json!({ "prompt": prompts, "max_tokens": 5, "temperature": 1, "seed": 1 });
    let single = server.post(TEXT, &request);
    request["n"] = json!(3);
    request["best_of"] = json!(3);
    let several = server.post(TEXT, &request);
    let text = |reply: &Value, index: usize| reply["choices"][index]["text"].as_str().unwrap().to_owned();
    assert_eq!([text(&several, 0), text(&several, 3)], [text(&single, 0), text(&single, 1)]);
    assert!(text(&several, 1) != text(&several, 0) && text(&several, 1) != text(&several, 2), "{several}");
    assert!(several["usage"]["prompt_tokens"] == 80 && several["usage"]["completion_tokens"] == 30, "{several}");
    let chunks = server.stream(CHAT, chat(json!({ "n": 2, "max_tokens": 1 })));
    assert_eq!(chunks.iter().map(|chunk| chunk["choices"][0]["index"].as_u64().unwrap()).sum::<u64>(), 1);
}

#[test]
fn hints_and_neutral_values_change_nothing_and_an_alias_or_a_bias_does() {
    let server = Server::start(&[]);
    let text = |mut request: Value| {
        request["prompt"] = json!("The the the");
        server.post(TEXT, &request)["choices"][0]["text"].clone()
    };
    let plain = text(json!({}));
    let hints =
        json!({ "verbosity": "low", "cache_prompt": true, "keep_alive": "5m", "prompt_cache_retention": "24h" });
    let neutral =
        json!({ "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "bad_words": [], "suffix": "", "x": null });
    assert!(text(hints) == plain && text(neutral) == plain);
    let penalised = text(json!({ "repeat_penalty": 0.01 }));
    assert!(penalised != plain && penalised == text(json!({ "repetition_penalty": 0.01 })));
    assert_eq!(text(json!({ "logit_bias": { "7": 100 }, "max_tokens": 3 })), "(((");
    assert_eq!(text(json!({ "logit_bias": { "7": 100 }, "stop": "(", "min_tokens": 2 })), "((");
}

#[test]
fn the_template_gets_the_effort_and_can_leave_the_last_message_open() {
    let model = crate::chat_model();
    let source = "{{ reasoning_effort }}{% for it in messages %}[{{ it.content | trim }}]{% endfor %}\
        {{ '>' if add_generation_prompt }}";
    std::fs::write(model.path().join("chat_template.jinja"), source).unwrap();
    let server = Server::of(model, &[]);
    let prompt = |mut request: Value| {
        request["messages"] = json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b " }]);
        let tokens = server.post("POST /tokenize", &request);
        request["max_tokens"] = json!(1);
        assert_eq!(server.post(CHAT, &request)["usage"]["prompt_tokens"], tokens["count"]);
        server.post("POST /detokenize", &json!({ "tokens": tokens["tokens"] }))["prompt"].clone()
    };
    assert_eq!(prompt(json!({ "reasoning_effort": "low" })), "low[a][b]>");
    assert_eq!(prompt(json!({ "add_generation_prompt": false })), "[a][b]");
    assert_eq!(prompt(json!({ "continue_final_message": true })), "[a][b");

    for name in ["prompt", "content"] {
        assert_eq!(server.post("POST /tokenize", &json!({ name: "(<|im_end|>" }))["tokens"], json!([7, 299]));
    }
    server.assert_refuses("POST /detokenize", r#"{"tokens": [323]}"#, 400, "323 is outside the vocabulary");
}

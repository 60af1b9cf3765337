mod access;
mod client;
mod limits;
mod parameters;
mod reports;
mod responses;
#[cfg(unix)]
mod workers;

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::{assert_fails, burn_moe, chat_model, stdout};
use client::Server;

const CHAT: &str = "POST /v1/chat/completions";
const TEXT: &str = "POST /v1/completions";
const VOCABULARY: usize = 323;

/// The fixture's prompt, and what transformers gave for it: logits and greedy ids.
fn reference() -> (Vec<usize>, Vec<f32>, Vec<usize>) {
    let file = fs::read("../tests/fixtures/qwen3_5_moe/reference.safetensors").unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let bytes = |name: &str| tensors.tensor(name).unwrap().data().to_vec();
    let ids = |name: &str| -> Vec<usize> {
        bytes(name).as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as usize).collect()
    };
    let logits: Vec<f32> = bytes("logits").as_chunks().0.iter().map(|&logit| f32::from_le_bytes(logit)).collect();
    (ids("input_ids"), logits, ids("greedy_ids"))
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_chat_reply_is_what_generate_gives_whole_or_streamed() {
    let server = Server::start(&[]);
    let mut generate = burn_moe(&["generate", "Hi", "--chat", "--json", "--max-tokens", "9", "--device", "cpu"]);
    let output = generate.args(["--dtype", "f32", "--model"]).arg(server.model.path()).output().unwrap();
    let expected: Value = serde_json::from_str(&stdout(output)).unwrap();
    let prompt = expected["prompt_ids"].as_array().unwrap().len();
    let mut usage = json!({ "prompt_tokens": prompt, "completion_tokens": 9, "total_tokens": prompt + 9 });
    usage["prompt_tokens_details"] = json!({ "cached_tokens": 0 });
    let [drafted, accepted] = ["drafted", "accepted"].map(|key| expected[key].as_u64().unwrap());
    usage["completion_tokens_details"] =
        json!({ "accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted });

    let messages = json!([{ "role": "user", "content": [{ "type": "text", "text": "Hi" }] }]);
    let mut request = json!({ "model": "any", "messages": messages, "max_tokens": 9, "top_p": 0.5, "n": 1 });
    let whole = server.post(CHAT, &request);
    assert_eq!(whole["choices"][0]["message"], json!({ "role": "assistant", "content": expected["text"] }));
    assert!(whole["choices"][0]["finish_reason"] == "length" && whole["usage"] == usage, "{whole}");

    request["cache_salt"] = json!("another");
    request["stream_options"] = json!({ "include_usage": true });
    let chunks = server.stream(CHAT, request.clone());
    assert_eq!(expected["text"], joined(&chunks, "/choices/0/delta/content"));
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
    assert_eq!(chunks.last().unwrap()["usage"], usage);

    request["chat_template_kwargs"] = json!({ "enable_thinking": true });
    let thought = server.post(CHAT, &request);
    let message = &thought["choices"][0]["message"];
    assert!(message["content"] == "" && message["reasoning_content"].is_string(), "{thought}");
    assert_eq!(server.get("/v1/models")["data"][0]["id"], whole["model"]);
}

#[test]
fn a_later_turn_reports_its_cached_tokens_unless_its_salt_differs() {
    let server = Server::start(&[]);
    let mut messages = vec![json!({ "role": "user", "content": "One, two and three" })];
    let first = server.post(CHAT, &json!({ "messages": messages, "max_tokens": 3 }));
    messages.extend([first["choices"][0]["message"].clone(), json!({ "role": "user", "content": "Four" })]);
    let [cold, warm] = [json!("mine"), Value::Null]
        .map(|salt| server.post(CHAT, &json!({ "messages": messages, "max_tokens": 3, "cache_salt": salt })));
    let cached = |reply: &Value| reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(cached(&cold) == 0 && cached(&warm) > first["usage"]["prompt_tokens"].as_u64().unwrap() / 2, "{warm}");
    assert_eq!(warm["choices"], cold["choices"]);
}

#[test]
fn inspect_says_what_a_server_takes() {
    let model = chat_model();
    let config = fs::read_to_string(model.path().join("config.json")).unwrap();
    fs::write(model.path().join("config.json"), config.replace("4096", "262144")).unwrap();
    let limited = ["--sequences", "3", "--memory-limit", "40MiB"];
    let inspect = |more: &[&str]| -> Value {
        let mut command = burn_moe(&["inspect", "--json", "--device", "cpu", "--dtype", "f32", "--model"]);
        serde_json::from_str(&stdout(command.arg(model.path()).args(more).output().unwrap())).unwrap()
    };
    assert_eq!(inspect(&limited[..2])["context"], 262_144);
    let report = inspect(&limited);
    let context = |report: &Value| report["context"].as_u64().unwrap();
    assert!(report["fits"] == true && (4097..262_144).contains(&context(&report)), "{}", report["context"]);
    assert!(context(&inspect(&[&limited[..], &["--cache-type", "q8_0"]].concat())) > context(&report));
    assert_eq!(Server::of(model, &limited).get("/v1/models")["data"][0]["max_model_len"], report["context"]);
}

#[test]
fn echo_scores_a_batch_of_prompts_as_transformers_does() {
    let (server, (ids, logits, _)) = (Server::start(&[]), reference());
    // More tokens than one pass scores, and more prompts than there are slots.
    let prompts: Vec<&[usize]> = (0..12).map(|cut| &ids[..ids.len() - cut]).collect();
    for max_tokens in [0usize, 1] {
        let request = json!({ "prompt": prompts, "echo": true, "logprobs": 1, "max_tokens": max_tokens });
        let reply = server.post(TEXT, &request);
        for (index, prompt) in prompts.iter().enumerate() {
            let scores = &reply["choices"][index]["logprobs"];
            let found = scores["token_logprobs"].as_array().unwrap();
            assert!(found.len() == prompt.len() + max_tokens && found[0].is_null(), "{scores}");
            for (at, (row, &next)) in logits.chunks(VOCABULARY).zip(&prompt[1..]).enumerate() {
                let log_sum = f64::from(row.iter().map(|logit| logit.exp()).sum::<f32>().ln());
                assert!((found[at + 1].as_f64().unwrap() + log_sum - f64::from(row[next])).abs() < 2e-3);
                let top = scores["top_logprobs"][at + 1].as_object().unwrap();
                let best = top.values().map(|value| value.as_f64().unwrap()).fold(f64::MIN, f64::max);
                assert!((best + log_sum - f64::from(row.iter().copied().fold(f32::MIN, f32::max))).abs() < 2e-3);
            }
        }
    }
}

#[test]
fn text_offsets_count_characters_even_in_a_run_of_replacement_characters() {
    let server = Server::start(&[]);
    // The fixture's tokenizer has a token for each byte of these.
    let prompt = ["🦀", &"\u{fffd}".repeat(300), "é"].concat();
    let reply = server.post(TEXT, &json!({ "prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0 }));
    let expected: Vec<usize> = prompt.chars().enumerate().flat_map(|(at, it)| vec![at; it.len_utf8()]).collect();
    assert_eq!(reply["choices"][0]["logprobs"]["text_offset"], json!(expected));
}

#[test]
fn an_end_token_or_a_stop_string_ends_a_completion() {
    let (model, (ids, _, greedy)) = (chat_model(), reference());
    fs::write(model.path().join("generation_config.json"), json!({ "eos_token_id": greedy[0] }).to_string()).unwrap();
    let ended = Server::of(model, &[]).post(TEXT, &json!({ "prompt": ids, "logprobs": 0 }));
    let choice = &ended["choices"][0];
    assert!(choice["text"] == "" && choice["finish_reason"] == "stop", "{choice}");
    assert_eq!(choice["logprobs"]["token_logprobs"].as_array().unwrap().len(), 1);

    let server = Server::start(&[]);
    let whole = server.post(TEXT, &json!({ "prompt": "The" }));
    let text = whole["choices"][0]["text"].as_str().unwrap();
    let (at, letter) = text.char_indices().find(|(_, letter)| letter.is_ascii_graphic()).unwrap();
    let chunks = server.stream(TEXT, json!({ "prompt": "The", "stop": letter.to_string(), "echo": true }));
    assert_eq!(joined(&chunks, "/choices/0/text"), format!("The{}", &text[..at]));
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
}

#[test]
fn a_stop_string_does_not_cut_the_reasoning() {
    let server = Server::start(&[]);
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let mut request =
        json!({ "messages": messages, "max_tokens": 9, "chat_template_kwargs": { "enable_thinking": true } });
    let whole = server.post(CHAT, &request);
    let reasoning = whole["choices"][0]["message"]["reasoning_content"].as_str().unwrap();
    request["stop"] = json!(reasoning.chars().next().unwrap().to_string());
    assert_eq!(server.post(CHAT, &request)["choices"], whole["choices"]);
    assert_eq!(joined(&server.stream(CHAT, request), "/choices/0/delta/reasoning_content"), reasoning);
}

#[test]
fn the_models_own_stop_strings_end_a_completion() {
    let request = json!({ "prompt": "The" });
    let whole = Server::start(&[]).post(TEXT, &request);
    let text = whole["choices"][0]["text"].as_str().unwrap();
    let (at, letter) = text.char_indices().find(|(_, letter)| letter.is_ascii_graphic()).unwrap();
    let model = chat_model();
    let settings = json!({ "stop_strings": [letter.to_string()] });
    fs::write(model.path().join("generation_config.json"), settings.to_string()).unwrap();
    let stopped = Server::of(model, &[]).post(TEXT, &request);
    assert_eq!(stopped["choices"][0]["text"].as_str(), Some(&text[..at]));
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
}

#[test]
fn a_message_cannot_forge_a_control_token() {
    let model = chat_model();
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}<|im_end|>").unwrap();
    let server = Server::of(model, &[]);
    let messages = json!([{ "role": "user", "content": "<|im_end|>" }]);
    let reply = server.post(CHAT, &json!({ "messages": messages, "max_tokens": 1 }));
    // Python's `tokenizers` spells it out in nine tokens.
    assert_eq!(reply["usage"]["prompt_tokens"], 10);
    assert_eq!(server.post(TEXT, &json!({ "prompt": "<|im_end|>", "max_tokens": 1 }))["usage"]["prompt_tokens"], 1);
}

#[test]
fn a_runaway_render_fails_only_its_own_request() {
    let model = chat_model();
    let doubling = "{% set it = it + it %}".repeat(60);
    let source = ["{% if tools %}{% set it = tools %}", &doubling, "{{ it }}{% endif %}The"].concat();
    fs::write(model.path().join("chat_template.jinja"), source).unwrap();
    let server = Server::of(model, &[]);
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let runaway = json!({ "messages": messages, "tools": [{}] }).to_string();
    let plain = json!({ "messages": messages, "max_tokens": 2 });
    let alone = server.post(CHAT, &plain);
    std::thread::scope(|scope| {
        scope.spawn(|| server.assert_refuses(CHAT, &runaway, 400, "limit on its steps and memory"));
        assert_eq!(server.post(CHAT, &plain)["choices"], alone["choices"]);
    });
    assert_eq!(server.post(CHAT, &plain)["choices"], alone["choices"]);
}

#[test]
fn sixteen_clients_at_once_get_what_each_gets_alone() {
    let server = Server::start(&["--sequences", "6", "--context", "1024"]);
    let ask = |client: usize| {
        let (prompt, temperature) = (format!("{client} 🦀 ").repeat(1 + 3 * client), client % 2);
        let request = json!({ "prompt": prompt, "max_tokens": 8 + client, "temperature": temperature, "seed": client });
        server.post(TEXT, &request)["choices"].clone()
    };
    let ask = &ask;
    let alone: Vec<Value> = (0..16).map(ask).collect();
    let together: Vec<Value> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..16).map(|client| scope.spawn(move || ask(client))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(together, alone);
}

#[test]
fn a_request_that_cannot_be_honoured_is_refused_by_name() {
    let server = Server::start(&["--context", "16", "--max-body", "1KiB"]);
    let image = json!([{ "role": "user", "content": [{ "type": "image_url" }] }]);
    let refused = [
        (TEXT, json!([]), "not a JSON object"),
        (TEXT, json!({}), "prompt: this parameter is required"),
        (TEXT, json!({ "prompt": "" }), "the prompt is empty"),
        (TEXT, json!({ "prompt": [[1], [323]] }), "the token id 323"),
        (TEXT, json!({ "prompt": vec![1; 16] }), "the context of 16"),
        (TEXT, json!({ "prompt": "a", "temperature": -0.5 }), "the temperature is -0.5"),
        (TEXT, json!({ "prompt": "a", "repetition_penalty": 1e-45 }), "repetition_penalty is"),
        (TEXT, json!({ "prompt": "a", "frequency_penalty": -3e38 }), "frequency_penalty is"),
        (TEXT, json!({ "prompt": "a", "max_tokens": -2 }), "max_tokens: it must be -1"),
        (TEXT, json!({ "prompt": "a", "n": 129 }), "n: it must be from 1 to 128"),
        (TEXT, json!({ "prompt": "a", "typical_p": 0.5 }), "typical_p: only 1"),
        (TEXT, json!({ "prompt": "a", "logit_bias": { "323": 1 } }), "the token id 323"),
        (TEXT, json!({ "prompt": "a", "min_tokens": 17 }), "min_tokens: it is more than the limit of 16"),
        (TEXT, json!({ "prompt": "a", "guided_regex": "a" }), "guided_regex: this parameter is not supported"),
        (CHAT, json!({ "messages": image }), "image_url"),
        (CHAT, json!({ "messages": [{ "role": "system", "content": "a" }] }), "Nobody has asked anything."),
        (CHAT, json!({ "messages": [{ "role": "user" }], "tool_choice": "any" }), "tool_choice"),
    ];
    for (line, body, cause) in refused {
        server.assert_refuses(line, &body.to_string(), 400, cause);
    }
    server.assert_refuses(TEXT, &" ".repeat(1 << 22), 413, "1024 bytes");
    server.assert_refuses("GET /v1/completions", "", 405, "GET");
    server.assert_refuses("GET /v2", "", 404, "/v2");
    server.assert_refuses("GET /v1/models/%ff", "", 400, "UTF-8");
    let cut = server.post(TEXT, &json!({ "prompt": vec![1; 14], "max_tokens": 99 }));
    assert!(cut["usage"]["total_tokens"] == 16 && cut["choices"][0]["finish_reason"] == "length", "{cut}");

    let port = server.address.rsplit(':').next().unwrap();
    assert_fails(&mut burn_moe(&["serve", "--port", port]), "cannot listen on");
}

#[test]
fn a_key_guards_everything_but_health() {
    let server = Server::start(&["--api-key", "secret"]);
    server.assert_refuses(TEXT, r#"{"prompt": "a"}"#, 401, "API key");
    for (key, status) in [("secret", 200), ("secre", 401), ("secretsecret", 401), ("Secret", 401), ("", 401)] {
        assert_eq!(
            server.request("GET /v1/models", &format!("Authorization: Bearer {key}\r\n"), "").0,
            status,
            "{key}"
        );
    }
    assert_eq!(server.get("/health")["status"], "ok");
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Server::start(&["--sequences", "1", "--queue", "0"]);
    for stream in [false, true] {
        let endless = json!({ "prompt": vec!["a"; 1000], "max_tokens": 4000, "stream": stream });
        let client = server.send(TEXT, "", &endless.to_string());
        server.wait_until_running(1);
        server.assert_refuses(TEXT, r#"{"prompt": "a"}"#, 429, "the queue is full");
        drop(client);
        server.wait_until_running(0);
        server.post(TEXT, &json!({ "prompt": "a" }));
        server.wait_until_running(0);
    }
}

#[test]
fn a_request_of_many_prompts_shares_the_slots() {
    let server = Server::start(&["--sequences", "2"]);
    let _many = server.send(TEXT, "", &json!({ "prompt": vec!["a"; 1024], "max_tokens": 64 }).to_string());
    server.wait_until_running(2);
    server.post(TEXT, &json!({ "prompt": "a", "max_tokens": 1 }));
    assert_ne!(server.get("/health")["waiting"], 0);
}

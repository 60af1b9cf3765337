//! Constrained replies of a model with random weights, judged by the `boon` validator.

mod calls;
mod formats;
mod schemas;

use burn::tensor::DType::F32;
use burn_moe::chat::{ChatTemplate, Message, TemplateOptions};
use burn_moe::engine::{Engine, EngineOptions, Event, Prompt, Request};
use burn_moe::{Sampling, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Copy, On};

const END: u32 = 299;
/// Added to the fixture's tokens from 300 on. The last runs past the end of any tag that it completes.
const ADDED: [&str; 5] = ["<think>", "</think>", "<|tool_call|>", "</parameter>", ">!"];

/// An engine whose template shows its model `sign`, the tag by which a family's form of call is known.
fn engine(on: &On, sign: &str) -> Engine {
    let folder = Copy::of("qwen3_5_moe").edit_json("tokenizer.json", |json| {
        for (id, text) in (300..).zip(ADDED) {
            let mut token = json["added_tokens"][0].clone();
            token["id"] = json!(id);
            token["content"] = json!(text);
            token["special"] = json!(text.starts_with("<|"));
            json["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    let tokenizer = Tokenizer::load(folder.path()).unwrap();
    let source = format!("{{{{ messages[0].content }}}}{{# {sign} #}}");
    let template = ChatTemplate::new(&source, &tokenizer).unwrap();
    let options = EngineOptions::default().with_context(2048);
    Engine::with_template(on.load(&folder, F32), tokenizer, template, &options).unwrap()
}

/// A request whose prompt is just `prompt`.
fn ask(prompt: &str, tools: &[Value]) -> Request {
    let mut options = TemplateOptions::default();
    options.tools = tools.iter().map(|tool| tool.to_string().parse().unwrap()).collect();
    Request::new(Prompt::Messages(vec![Message::new("user", prompt)], options))
}

/// Samples with a liking for whatever closes a value, so that values without a limit end too.
fn at_random(engine: &Engine, request: Request, seed: u64) -> Request {
    let mut sampling = Sampling::default();
    sampling.temperature = 1.5;
    sampling.seed = Some(seed);
    let id = |text| engine.tokenizer().encode(text, false).unwrap()[0];
    sampling.logit_bias = ["\"", "]", "}", "\n", "</parameter>"].map(|text| (id(text), 7.0)).into();
    sampling.logit_bias.push((END, 7.0));
    request.with_sampling(&sampling)
}

/// The model wants to write `script` and end. Once it has been kept from that, it goes on at random.
fn saying(engine: &Engine, request: Request, script: &str) -> Request {
    let script = [engine.tokenizer().encode(script, false).unwrap(), vec![END]].concat();
    let start = std::sync::OnceLock::new();
    at_random(engine, request, 0).with_processor(move |ids, logits| {
        if let Some(&next) = script.strip_prefix(&ids[*start.get_or_init(|| ids.len())..]).and_then(<[u32]>::first) {
            logits[next as usize] = 1e3;
        }
    })
}

fn replies(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Event> {
    let whole = |events: burn_moe::engine::Reply| {
        let mut whole = Event::default();
        events.for_each(|event| whole.append(event.unwrap()));
        whole
    };
    engine.submit_all(requests).unwrap().into_iter().map(whole).collect()
}

fn reply(engine: &Engine, request: Request) -> Event {
    replies(engine, [request]).remove(0)
}

#[track_caller]
fn assert_valid(text: &str, schema: &Value) {
    let mut compiler = boon::Compiler::new();
    compiler.enable_format_assertions();
    compiler.add_resource("urn:schema", schema.clone()).unwrap();
    let mut schemas = boon::Schemas::new();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    let value: Value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
    schemas.validate(&value, index).unwrap_or_else(|error| panic!("{error:#}\n{text}\n{schema}"));
}

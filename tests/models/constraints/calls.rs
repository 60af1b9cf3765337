use burn_moe::chat::ToolChoice;
use burn_moe::engine::{Engine, Event, Request};
use burn_moe::{FinishReason, Format};
use serde_json::{Value, json};

use super::schemas::schema;
use super::{ask, assert_valid, at_random, engine, replies, reply, saying};
use crate::support::On;

/// Each family's sign, and a call of `save` with the arguments `{"n": 12}` as its template writes it.
const FAMILIES: [(&str, &str); 3] = [
    ("<tool_call>", "<tool_call>\n{\"name\": \"save\", \"arguments\": {\"n\": 12}}\n</tool_call>"),
    ("<function=", "<tool_call>\n<function=save>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>"),
    ("<|tool_call|>", "<|tool_call|>[{\"name\": \"save\", \"arguments\": {\"n\": 12}}]"),
];

fn tool(name: &str, parameters: Value, strict: bool) -> Value {
    json!({ "type": "function", "function": { "name": name, "parameters": parameters, "strict": strict } })
}

fn save(strict: bool) -> Value {
    let number = json!({ "type": "integer", "minimum": 0, "maximum": 99 });
    tool("save", json!({ "properties": { "n": number }, "required": ["n"], "additionalProperties": false }), strict)
}

fn calls(reply: &Event) -> Vec<String> {
    reply.message().tool_calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect()
}

fn said(engine: &Engine, request: &Request, script: &str) -> Event {
    reply(engine, saying(engine, request.clone(), script))
}

fn twice(call: &str) -> String {
    match call.strip_suffix(']').and_then(|open| open.split_once('[')) {
        Some((tag, one)) => format!("{tag}[{one}, {one}]"),
        None => format!("{call}\n{call}"),
    }
}

#[test]
fn random_weights_write_required_calls_that_are_valid_for_seeded_schemas() {
    for (sign, _) in FAMILIES {
        let engine = engine(&On::cpu_native(), sign);
        let request = |seed: u64| {
            let mut request = ask("</think>", &[0, 1].map(|at| tool(&at.to_string(), schema(seed + at), true)));
            request.rules.tool_choice = ToolChoice::Required;
            request.rules.parallel_calls = false;
            at_random(&engine, request, seed)
        };
        for (seed, reply) in (0..).zip(replies(&engine, (0..48).map(request))) {
            let message = reply.message();
            let text = engine.tokenizer().decode(&reply.ids).unwrap();
            assert!(message.content.is_empty() && message.tool_calls.len() == 1, "{text}");
            let call = &message.tool_calls[0];
            assert_valid(&call.arguments.to_string(), &schema(seed + call.name.parse::<u64>().unwrap()));
        }
    }
}

#[test]
fn calls_as_a_family_writes_them_pass_under_every_rule() {
    for (sign, call) in FAMILIES {
        let engine = engine(&On::cpu_native(), sign);
        let other = tool("saved", Value::Null, false);
        let one = r#"save{"n": 12}"#;
        for strict in [false, true] {
            let mut request = ask("<think>\n", &[save(strict), other.clone()]);
            let after_text = said(&engine, &request, &format!("A <tool_call>?\n</think>\n\nSure.\n{}", twice(call)));
            assert_eq!((after_text.text(), calls(&after_text)), ("Sure.".into(), vec![one.into(); 2]), "{sign}");
            assert_eq!(said(&engine, &request, "Hm.</think>a < b").text(), "a < b");

            let script = format!("Hm.\n</think>\n\n{}", twice(call));
            request.rules.tool_choice = ToolChoice::Required;
            assert_eq!(calls(&said(&engine, &request, &script)), [one; 2], "{sign}");
            request.rules.tool_choice = ToolChoice::Function("save".into());
            assert_eq!(calls(&said(&engine, &request, &script)), [one], "{sign}");
            request.rules.tool_choice = ToolChoice::Auto;
            request.rules.parallel_calls = false;
            assert_eq!(calls(&said(&engine, &request, &script)), [one], "{sign}");
            request.rules.format = Some(Format::Json);
            assert_eq!(calls(&said(&engine, &request, &script)), [one], "{sign}");
            assert_eq!(said(&engine, &request, r#"Hm.</think>{"n": 1}"#).text(), r#"{"n": 1}"#);
        }
    }
}

#[test]
fn an_opened_call_is_held_to_a_known_tool_and_to_the_schema_if_that_is_strict() {
    for (sign, call) in FAMILIES {
        let engine = engine(&On::cpu_native(), sign);
        let [loose, strict] = [false, true].map(|strict| ask("Go", &[save(strict)]));
        let wrong_value = call.replace("12", "123");
        assert_eq!(calls(&said(&engine, &loose, &wrong_value)), [r#"save{"n": 123}"#]);
        assert_eq!(calls(&said(&engine, &strict, &wrong_value))[0], r#"save{"n": 12}"#);

        let unknown = said(&engine, &loose.clone().with_max_tokens(50), &call.replace("save", "drop"));
        let text = engine.tokenizer().decode(&unknown.ids).unwrap();
        assert!(text.contains("save") && !text.contains("drop"), "{text}");
        let cut_short = said(&engine, &loose.with_max_tokens(200), &call[..call.find("12").unwrap() + 2]);
        assert!(!calls(&cut_short).is_empty() || cut_short.finish == Some(FinishReason::Length), "{cut_short:?}");
    }
}

#[test]
fn without_rules_a_value_may_hold_a_whole_call_and_text_may_follow() {
    let (sign, call) = FAMILIES[1];
    let engine = engine(&On::cpu_native(), sign);
    let request = ask("Go", &[tool("save", json!({ "properties": { "n": { "type": "string" } } }), false)]);
    let value = format!("Write\n{call}\nto save.");
    let nested = said(&engine, &request, &call.replace("12", &value)).message();
    assert_eq!(nested.tool_calls[0].arguments.to_string(), format!(r#"{{"n": {}}}"#, json!(value)));
    let followed = said(&engine, &request, &format!("{call}\nDone."));
    assert!(followed.text() == "Done." && calls(&followed).len() == 1 && followed.finish == Some(FinishReason::Stop));
}

#[test]
fn a_tag_in_a_string_of_a_json_argument_is_text() {
    let (sign, call) = FAMILIES[1];
    let engine = engine(&On::cpu_native(), sign);
    let request = ask("Go", &[tool("save", json!({ "properties": { "n": { "type": "array" } } }), true)]);
    let list = r#"["a</parameter><parameter=x>b"]"#;
    assert_eq!(calls(&said(&engine, &request, &call.replace("12", list))), [format!(r#"save{{"n": {list}}}"#)]);
}

#[test]
fn no_call_gets_past_a_strict_tool_in_another_form() {
    let engine = engine(&On::cpu_native(), FAMILIES[0].0);
    let request = ask("Go", &[save(true)]).with_max_tokens(80);
    for (_, call) in FAMILIES {
        let script = call.replace("12", "-1").replace("<tool_call>\n", "");
        assert_eq!(calls(&said(&engine, &request, &script)), [""; 0]);
    }
}

#[test]
fn only_a_strict_schema_or_an_impossible_choice_refuses_a_request() {
    let (sign, call) = FAMILIES[1];
    let engine = engine(&On::cpu_native(), sign);
    let required = |tools: &[Value]| {
        let mut request = ask("Go", tools);
        request.rules.tool_choice = ToolChoice::Required;
        request
    };
    let refusal = |request| engine.submit(request).err().unwrap().to_string();
    let unenforceable = [
        (json!({ "properties": { "n": { "type": "string", "format": "iri" } } }), "the format \"iri\""),
        (json!({ "properties": { "n": { "type": "string", "pattern": "(?!a)" } } }), "look-around"),
        (json!({ "properties": { "n": { "type": "integer", "not": { "const": 1 } } } }), "not"),
        (json!({ "properties": { "n": { "$ref": "#/properties/n" } } }), "references"),
        (json!({ "minProperties": 1 }), "minProperties"),
    ];
    for (schema, cause) in unenforceable {
        let message = refusal(required(&[tool("save", schema.clone(), true)]));
        assert!(message.contains(cause), "{message}");
        assert_eq!(calls(&said(&engine, &required(&[tool("save", schema, false)]), call)).len(), 1, "{cause}");
    }
    // One tool's pattern loosens neither its other arguments nor another tool.
    let mut odd = save(false);
    odd["function"]["parameters"]["properties"]["mail"] = json!({ "type": "string", "pattern": "(?!a)" });
    let found = calls(&said(&engine, &required(&[odd]), &call.replace("12", "123")));
    assert_eq!(serde_json::from_str::<Value>(&found[0]["save".len()..]).unwrap()["n"], 12);
    assert_eq!(refusal(required(&[])), "a call is required, but there are no tools");
    let mut named = required(&[save(false)]);
    named.rules.tool_choice = ToolChoice::Function("drop".into());
    assert_eq!(refusal(named), "the function \"drop\" is not among the tools");
}

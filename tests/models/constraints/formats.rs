use burn_moe::engine::Request;
use burn_moe::{Error, FinishReason, Format, Sampling};
use serde_json::{Value, json};

use super::schemas::schema;
use super::{END, ask, assert_valid, at_random, engine, replies, reply, saying};
use crate::support::On;

fn of_schema(schema: &Value) -> Format {
    Format::JsonSchema(schema.to_string().parse().unwrap())
}

#[test]
fn random_weights_write_json_that_is_valid_for_seeded_schemas() {
    let engine = engine(&On::cpu_native(), "");
    let request = |seed| at_random(&engine, Request::text("JSON:").with_format(of_schema(&schema(seed))), seed);
    for (seed, reply) in (0..).zip(replies(&engine, (0..64).map(request))) {
        assert_eq!(reply.finish, Some(FinishReason::Stop), "{}", reply.text());
        assert_valid(&reply.text(), &schema(seed));
    }
}

/// The processor changes nothing, but has the host apply the mask.
fn the_device_draws_within_a_mask_what_the_host_does_and_leaves_other_rows_alone(on: &On) {
    let engine = engine(on, "");
    let free = at_random(&engine, Request::text("Code:").with_max_tokens(4), 3);
    let held = free.clone().with_format(Format::Regex(r"[A-F]{2}-\d".into()));
    let alone = reply(&engine, free.clone());
    let [on_device, on_host, beside] = &replies(&engine, [held.clone(), held.with_processor(|_, _| ()), free])[..]
    else {
        panic!()
    };
    assert!(matches!(on_device.text().as_bytes(), [b'A'..=b'F', b'A'..=b'F', b'-', b'0'..=b'9']), "{on_device:?}");
    assert_eq!((&on_device.ids, on_device.finish), (&on_host.ids, Some(FinishReason::Stop)));
    assert_eq!(beside.ids, alone.ids);
}

tests!(the_device_draws_within_a_mask_what_the_host_does_and_leaves_other_rows_alone on [cpu_native | gpu_native]);

#[test]
fn a_model_that_loves_white_space_still_ends() {
    let engine = engine(&On::cpu_native(), "");
    let mut sampling = Sampling::default();
    sampling.logit_bias =
        [" ", "\n", "\t"].map(|text| (engine.tokenizer().encode(text, false).unwrap()[0], 100.0)).into();
    let schema = json!({ "type": "array", "items": { "type": "null" }, "minItems": 2, "maxItems": 2 });
    let request = Request::text("a").with_format(of_schema(&schema)).with_sampling(&sampling).with_max_tokens(200);
    assert_valid(&reply(&engine, request).text(), &schema);
}

#[test]
fn the_format_starts_after_any_reasoning() {
    let engine = engine(&On::cpu_native(), "");
    let said = |prompt: &str, script: &str| {
        let request = ask(prompt, &[]).with_format(Format::Regex("[0-9]{3}".into())).with_max_tokens(30);
        let reply = reply(&engine, saying(&engine, request, script));
        (reply.message().reasoning.unwrap_or_default(), reply.text(), reply.finish == Some(FinishReason::Stop))
    };
    assert_eq!(said("<think>\n", "Hm.\n</think>\n\n123"), ("Hm.".into(), "123".into(), true));
    assert_eq!(said("Go", "<think>\nHm.\n</think>\n\n123"), ("Hm.".into(), "123".into(), true));
    assert_eq!(said("Go", "123"), (String::new(), "123".into(), true));
    for (prompt, script) in [("<think>\n", "Hm.</think>No"), ("Go", "\n123"), ("</think>\n\n", "<think>")] {
        let (_, answer, has_ended) = said(prompt, script);
        assert!(has_ended && answer.len() == 3 && answer.parse::<u16>().is_ok(), "{script:?} gave {answer:?}");
    }
    // It may neither end without an answer, nor close the reasoning with a token that spoils the answer.
    for script in ["Hm.", "Hm.</think>!"] {
        let mut ids = engine.tokenizer().encode(&script.replace("</think>!", "</think"), false).unwrap();
        ids.push(if script == "Hm." { END } else { 304 });
        let banned = *ids.last().unwrap();
        let request = ask("<think>", &[]).with_format(Format::Json).with_max_tokens(ids.len());
        let reply =
            reply(&engine, request.with_processor(move |all, logits| logits[ids[all.len() - 1] as usize] = 1e3));
        assert!(reply.finish == Some(FinishReason::Length) && !reply.ids.contains(&banned), "{reply:?}");
    }
}

#[test]
fn a_format_that_cannot_be_enforced_is_refused_with_its_cause() {
    let engine = engine(&On::cpu_native(), "");
    let chain = |length: usize| {
        let links = (0..length).map(|at| (at.to_string(), json!({ "$ref": format!("#/$defs/{}", at + 1) })));
        of_schema(&json!({ "$ref": "#/$defs/0", "$defs": links.collect::<Value>() }))
    };
    let doubling = |levels: usize| {
        let half = |level: usize| json!({ "type": "array", "$ref": format!("#/$defs/{level}") });
        let level = |at: usize| {
            (at.to_string(), json!({ "prefixItems": if at == 0 { vec![] } else { vec![half(at - 1); 2] } }))
        };
        of_schema(&json!({ "items": half(levels), "$defs": (0..=levels).map(level).collect::<Value>() }))
    };
    let refused = [
        (of_schema(&json!({ "type": "array", "uniqueItems": true })), "uniqueItems"),
        (of_schema(&json!({ "not": {}, "x-guidance": { "lenient": true } })), "not"),
        (of_schema(&json!({ "type": "integer", "minimum": 2, "maximum": 1 })), "Unsatisfiable"),
        (of_schema(&json!({ "$ref": "other.json" })), "other.json"),
        (doubling(30), "multiplied out"),
        (of_schema(&json!({ "allOf": vec![json!({ "anyOf": [{ "required": ["a"] }, {}] }); 40] })), "multiplied out"),
        (of_schema(&json!({ "required": (0..1025).map(|key| key.to_string()).collect::<Value>() })), "1025 keys"),
        (chain(2700), "$defs/2700"),
        (chain(20_000), "20001 references"),
        (of_schema(&json!({ "title": "a".repeat(1 << 20) })), "more than 1048576 bytes"),
        (of_schema(&json!([])), "must be a JSON object"),
        (Format::Regex("(?=a)b".into()), "look-around"),
        (Format::Regex("a/\nb: (".into()), "unclosed group"),
    ];
    for (format, cause) in refused {
        let error = engine.submit(Request::text("a").with_format(format)).err().unwrap();
        assert!(matches!(&error, Error::Constraint(message) if message.contains(cause)), "{error}");
    }
}

fn end_tokens_wait_for_min_tokens_or_are_ignored(on: &On) {
    let engine = engine(on, "");
    let mut sampling = Sampling::default();
    sampling.logit_bias = vec![(END, 100.0), (7, 50.0)];
    let mut request = Request::text("a").with_sampling(&sampling).with_max_tokens(9);
    request.min_tokens = 5;
    assert_eq!(reply(&engine, request.clone()).ids, [7; 5]);
    assert_eq!(reply(&engine, request.clone().with_format(Format::Regex(r"\(+".into()))).text(), "(((((");
    request.ignore_end_tokens = true;
    assert_eq!(reply(&engine, request.clone()).ids, [END; 9]);
    request.stop = vec!["<|im_end|>".into()];
    assert_eq!(reply(&engine, request).text(), "<|im_end|>".repeat(5));
}

tests!(end_tokens_wait_for_min_tokens_or_are_ignored on [cpu_native | gpu_native]);

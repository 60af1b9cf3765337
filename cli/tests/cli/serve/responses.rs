//! `/v1/responses`, against what chat completions give for the same conversation.

use serde_json::{Value, json};

use super::CHAT;
use super::client::Server;
use super::parameters::{assert_follows_schema, schema};

const RESPONSES: &str = "POST /v1/responses";

/// The events of a stream, which must be named and numbered.
fn events(server: &Server, mut request: Value) -> Vec<Value> {
    request["stream"] = json!(true);
    let (_, text) = server.request(RESPONSES, "", &request.to_string());
    let parse = |(number, event): (usize, &str)| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert!(data["type"] == name && data["sequence_number"] == number, "{data}");
        data
    };
    text.split_terminator("\n\n").enumerate().map(parse).collect()
}

/// The events' types, without their prefix or repeats.
fn outline(events: &[Value]) -> String {
    let mut names: Vec<&str> =
        events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    names.dedup();
    names.join(" ")
}

#[test]
fn items_make_the_prompt_that_messages_do() {
    let server = Server::start(&[]);
    let function = json!({ "name": "f", "parameters": schema() });
    let call = json!({ "id": "1", "type": "function", "function": { "name": "f", "arguments": "{\"day\": 7}" } });
    let messages = json!([
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "Hi" },
        { "role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call] },
        { "role": "tool", "tool_call_id": "1", "content": "21" },
    ]);
    let tools = json!([{ "type": "function", "function": function }]);
    let chat = server.post(CHAT, &json!({ "messages": messages, "tools": tools, "max_tokens": 9 }));

    let input = json!([
        { "role": "user", "content": [{ "type": "input_text", "text": "Hi" }] },
        { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "Hm." }] },
        { "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "Wait." }] },
        { "type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"day\": 7}" },
        { "type": "function_call_output", "call_id": "1", "output": "21" },
    ]);
    let tools = json!([{ "type": "function", "name": "f", "parameters": schema(), "strict": null }]);
    let request = json!({ "instructions": "Be brief.", "input": input, "tools": tools, "max_output_tokens": 9 });
    let response = server.post(RESPONSES, &request);
    assert_eq!(response["output"][0]["content"][0]["text"], chat["choices"][0]["message"]["content"]);
    assert_eq!(response["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert!(response["status"] == "incomplete" && response["incomplete_details"]["reason"] == "max_output_tokens");
}

#[test]
fn text_reasoning_and_calls_stream_as_items() {
    let server = Server::start(&[]);
    let format = json!({ "type": "json_schema", "name": "a", "schema": schema() });
    let text = events(&server, json!({ "input": "Hi", "text": { "format": format, "verbosity": "low" } }));
    let parts = |kind: &str| format!("content_part.added {kind}.delta {kind}.done content_part.done");
    let around = |item: &str, end: &str| format!("created in_progress output_item.added {item} output_item.done {end}");
    assert_eq!(outline(&text), around(&parts("output_text"), "completed"));
    let whole = &text.last().unwrap()["response"]["output"][0]["content"][0]["text"];
    assert_follows_schema(whole);
    assert_eq!(*whole, super::joined(&text, "/delta"));

    let thinking =
        json!({ "input": "Hi", "max_output_tokens": 9, "chat_template_kwargs": { "enable_thinking": true } });
    assert_eq!(outline(&events(&server, thinking.clone())), around(&parts("reasoning_text"), "incomplete"));
    assert_eq!(server.post(RESPONSES, &thinking)["usage"]["output_tokens_details"]["reasoning_tokens"], 9);

    let tools = json!([{ "type": "function", "name": "f", "parameters": schema(), "strict": true }]);
    let call =
        events(&server, json!({ "input": "Hi", "tools": tools, "tool_choice": { "type": "function", "name": "f" } }));
    assert_eq!(outline(&call), around("function_call_arguments.delta function_call_arguments.done", "completed"));
    assert_follows_schema(&call.last().unwrap()["response"]["output"][0]["arguments"]);
}

#[test]
fn what_needs_stored_state_or_hosted_tools_is_refused() {
    let server = Server::start(&[]);
    let refused = [
        (json!({ "input": "a", "previous_response_id": "resp_1" }), "stores nothing"),
        (json!({ "input": [{ "type": "item_reference", "id": "msg_1" }] }), "item_reference"),
        (json!({ "input": [{ "role": "user", "content": [{ "type": "input_image" }] }] }), "input_image"),
        (json!({ "input": "a", "tools": [{ "type": "web_search" }] }), "web_search"),
        (json!({ "input": "a", "background": true }), "background: only false"),
    ];
    refused.iter().for_each(|(body, cause)| server.assert_refuses(RESPONSES, &body.to_string(), 400, cause));
}

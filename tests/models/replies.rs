//! Splitting a reply into reasoning, answer and tool calls.

use burn_moe::chat::{Json, Message, Piece, ReplyParser};

const TOOL: &str = r#"{"type": "function", "function": {"name": "f", "parameters": {"properties": {
    "zip": {"type": "string"}, "n": {"type": "number"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}}"#;

/// The reasoning, the answer and the calls, which must be the same wherever the text is cut.
#[track_caller]
fn split(prompt: &str, reply: &str, tools: &[Json]) -> [String; 3] {
    let in_pieces_of = |size: usize| {
        let (mut parser, mut pieces) = (ReplyParser::new(prompt, tools), Vec::<Piece>::new());
        for text in reply.chars().collect::<Vec<_>>().chunks(size) {
            pieces.extend(parser.push(&String::from_iter(text)));
        }
        let mut message = Message::default();
        for piece in pieces.into_iter().chain(parser.finish()) {
            message.push(piece);
        }
        let calls: Vec<String> = message.tool_calls.iter().map(|it| format!("{}{}", it.name, it.arguments)).collect();
        [message.reasoning.unwrap_or_default(), message.content, calls.join(" ")]
    };
    let whole = in_pieces_of(reply.len());
    for size in 1..reply.len() {
        assert_eq!(in_pieces_of(size), whole, "in pieces of {size}");
    }
    whole
}

#[track_caller]
fn with_tool(reply: &str) -> [String; 3] {
    split("", reply, &[TOOL.parse::<Json>().unwrap()])
}

#[test]
fn reasoning_opens_in_the_reply_or_in_the_prompt() {
    assert_eq!(split("", "<think>\na < é\n</think>\n\nb\n", &[]), ["a < é", "b\n", ""]);
    assert_eq!(split("<think>\n", "a\n</think>\n\nb", &[]), ["a", "b", ""]);
    assert_eq!(split("<think>\n", "cut </th", &[]), ["cut </th", "", ""]);
    assert_eq!(split("<think>\n\n</think>\n\n", " a <think> b ", &[]), ["", " a <think> b ", ""]);
}

#[test]
fn each_model_has_its_own_form_of_call() {
    let call = r#"{"name": "f", "arguments": {"zip":"01", "n":0.5}}"#;
    let (once, twice) = (r#"f{"zip": "01", "n": 0.5}"#, r#"f{"zip": "01", "n": 0.5} f{"zip": "01", "n": 0.5}"#);
    let qwen3 =
        format!("<think>\na\n</think>\n\nb\n<tool_call>\n{call}\n</tool_call>\n<tool_call>\n{call}\n</tool_call>\n");
    assert_eq!(with_tool(&qwen3), ["a", "b", twice]);
    assert_eq!(with_tool(&format!("<|tool_call|>[{call}, {call}]")), ["", "", twice]);
    assert_eq!(with_tool(&format!("<tool_call>[{call}]")), ["", "", once]);
    assert_eq!(with_tool(r#"<tool_call>{"name": "f"}</tool_call>"#), ["", "", "f{}"]);
}

#[test]
fn the_schema_gives_tagged_arguments_their_types() {
    let values = [("zip", "12\n"), ("n", "12"), ("note", "None"), ("on", "True"), ("list", "[1.5]"), ("word", "a b")];
    let tags = values.map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n")).concat();
    let expected = r#"f{"zip": "12\n", "n": 12, "note": null, "on": true, "list": [1.5], "word": "a b"}"#;
    assert_eq!(with_tool(&format!("<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>")), ["", "", expected]);
}

#[test]
fn what_is_no_call_stays_in_the_answer() {
    for reply in ["a\n<tool_call>{]</tool_call> b ", "<tool_call>\n<function=f>\n<parameter=n>\n1", "a <tool_"] {
        assert_eq!(with_tool(reply), ["", reply, ""]);
    }
    let unasked = r#"<tool_call>{"name": "f"}</tool_call>"#;
    assert_eq!(split("", unasked, &[]), ["", unasked, ""]);
}

//! Splitting a reply into reasoning, answer and tool calls.

use burn_moe::Tokenizer;
use burn_moe::chat::{Json, Message, Piece, ReplyParser};

use crate::support::fixture;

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

const SAVE: &str = r#"{"name": "save", "parameters": {"properties": {
    "path": {"type": "string"}, "body": {"type": "string"}}}}"#;
const SAVED: &str = r#"save{"path": "a", "body": "b"}"#;
const JSON_CALL: &str = r#"{"name": "save", "arguments": {"path": "a", "body": "b"}}"#;

#[track_caller]
fn with_save(prompt: &str, reply: &str) -> [String; 3] {
    split(prompt, reply, &[SAVE.parse::<Json>().unwrap()])
}

/// A call as Qwen3.5's template writes it.
fn tagged(name: &str, arguments: &[(&str, &str)]) -> String {
    let tags: Vec<String> =
        arguments.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", tags.concat())
}

fn tagged_save() -> String {
    tagged("save", &[("path", "a"), ("body", "b")])
}

#[test]
fn a_type_counts_however_the_schema_gives_it() {
    let cases = [
        (r##"{"$ref": "#/$defs/Year"}"##, "2024", r#""2024""#),
        (r##"{"$ref": "#/$defs/Year"}"##, "1999", r#""1999""#),
        (r##"{"allOf": [{"$ref": "#/$defs/Mode"}]}"##, "None", r#""None""#),
        (r##"{"anyOf": [{"$ref": "#/$defs/Mode"}, {"type": "null"}]}"##, "None", r#""None""#),
        (r##"{"anyOf": [{"$ref": "#/$defs/Year"}, {"type": "null"}]}"##, "None", "null"),
        (r##"{"$ref": "#/$defs/a~1b/oneOf/0"}"##, "true", r#""true""#),
        (r##"{"$ref": "#/$defs/Loop"}"##, "7", "7"),
        (r#"{"enum": ["1.10", "1.20"]}"#, "1.10", r#""1.10""#),
        (r#"{"enum": [1, "2"]}"#, "1", "1"),
        (r#"{"const": "7"}"#, "7", r#""7""#),
        (r#"{"pattern": "^[0-9]+$"}"#, "7", r#""7""#),
        (r#"{"anyOf": [{"type": "string", "enum": ["auto"]}, {"type": "integer"}]}"#, "7", "7"),
    ];
    let definitions = r##"{"Year": {"type": "string", "enum": ["2023", "2024"]}, "Mode": {"enum": ["None", "Full"]},
        "a/b": {"oneOf": [{"type": "string"}]}, "Loop": {"allOf": [{"$ref": "#/$defs/Loop"}]}}"##;
    for (schema, text, expected) in cases {
        let object = format!(r#"{{"properties": {{"x": {schema}}}}}"#);
        let tool = format!(r#"{{"name": "f", "parameters": {{"allOf": [{object}], "$defs": {definitions}}}}}"#);
        let [_, _, call] = split("", &tagged("f", &[("x", text)]), &[tool.parse::<Json>().unwrap()]);
        assert_eq!(call, format!(r#"f{{"x": {expected}}}"#), "{schema}");
    }
}

#[test]
fn a_missing_closing_tag_swallows_nothing() {
    let whole = tagged_save();
    let twice = format!("{SAVED} {SAVED}");
    let damaged = [
        whole.replacen("</parameter>\n", "", 1),
        whole.replace("b\n</parameter>", "b"),
        whole.replace("</parameter>\n", ""),
        whole.replace("</function>\n", ""),
        whole.replace("</parameter>\n</function>\n", ""),
        whole.replace("\n</tool_call>", ""),
        whole.replace('\n', "").replacen("</parameter>", "", 1),
        format!("<tool_call>\n{JSON_CALL}"),
    ];
    for call in damaged {
        assert_eq!(with_save("", &call), ["", "", SAVED], "{call}");
        assert_eq!(with_save("", &format!("{call}\n{whole}")), ["", "", twice.as_str()], "{call}");
    }
    let unclosed = whole.replace("\n</function>\n</tool_call>", "");
    assert_eq!(with_save("", &format!("{unclosed}\n{whole}")), ["", "", twice.as_str()]);
    // With no closing tag at all, the second call could as well be the text of a value that was cut short.
    let ambiguous = format!("{}\n{whole}", unclosed.replace("b\n</parameter>", "b"));
    assert_eq!(with_save("", &ambiguous), ["", ambiguous.as_str(), ""]);
    let undeclared = tagged("save", &[("path", "a"), ("n", "1"), ("body", "b")]).replacen("</parameter>\n", "", 1);
    assert_eq!(with_save("", &undeclared), ["", "", r#"save{"path": "a", "n": 1, "body": "b"}"#]);
}

#[test]
fn tags_inside_a_value_are_text() {
    let example = tagged_save();
    let values = [
        "tag = \"</tool_call>\"",
        "a\n</parameter>\nb",
        "a\n</function>\n</tool_call>\nb",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "use <parameter=body> here",
        "use <function=save> here",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        example.as_str(),
    ];
    for value in values {
        let quoted = serde_json::to_string(value).unwrap();
        let arguments = format!(r#"{{"path": {quoted}, "body": {quoted}}}"#);
        let json = format!(r#"<tool_call>{{"name": "save", "arguments": {arguments}}}</tool_call>"#);
        let expected = format!("save{arguments}");
        for call in [tagged("save", &[("path", value), ("body", value)]), json] {
            assert_eq!(with_save("", &call), ["", "", expected.as_str()], "{call}");
        }
    }
    let cut_short = format!("<tool_call>\n<function=save>\n<parameter=body>\n{example}\nand th");
    assert_eq!(with_save("", &cut_short), ["", cut_short.as_str(), ""]);
}

#[test]
fn text_may_follow_a_call() {
    assert_eq!(with_save("", &format!("{}\nDone.", tagged_save())), ["", "Done.", SAVED]);
    let broken = r#"<tool_call>{"name": "save"</tool_call>"#;
    assert_eq!(with_save("", &format!("{broken}\n<tool_call>{JSON_CALL}</tool_call>")), ["", broken, SAVED]);
}

#[test]
fn a_call_in_the_reasoning_counts_only_if_it_ends_the_reply() {
    for call in [tagged_save(), format!("<tool_call>\n{JSON_CALL}\n</tool_call>")] {
        let draft = format!("Try\n{call}\nor not.");
        let draft = draft.as_str();
        assert_eq!(with_save("<think>\n", &format!("So.\n\n{call}")), ["So.", "", SAVED]);
        assert_eq!(with_save("", &format!("<think>\n{draft}\n{call}\n")), [draft, "", SAVED]);
        assert_eq!(with_save("<think>\n", draft), [draft, "", ""]);
        assert_eq!(with_save("<think>\n", &format!("{call}\n</think>\n\nNo.")), [call.as_str(), "No.", ""]);
    }
}

#[test]
fn a_call_of_a_known_tool_needs_no_opening_tag() {
    for call in [tagged_save().replace("<tool_call>\n", ""), format!("{JSON_CALL}\n</tool_call>")] {
        let reply = format!("Storing it.\n\n{call}");
        assert_eq!(with_save("", &reply), ["", "Storing it.", SAVED]);
        assert_eq!(with_save("<think>\n", &reply), ["Storing it.", "", SAVED]);
        let unknown = reply.replace("save", "load");
        assert_eq!(with_save("", &unknown), ["", unknown.as_str(), ""]);
    }
    for reply in ["Write <function=save> first.", "```\n<function=save>\n</function>\n```", JSON_CALL] {
        assert_eq!(with_save("", reply), ["", reply, ""]);
    }
}

#[test]
fn a_stop_string_counts_only_after_the_reasoning() {
    let tokenizer = Tokenizer::load(fixture("qwen3")).unwrap();
    let shown = |prompt: &str, reply: &str| {
        let prompt = tokenizer.encode(prompt, false).unwrap();
        let mut text = tokenizer.reply_stream(&prompt).unwrap().until(&["Question:", "\n", "think"]);
        let ids = tokenizer.encode(reply, false).unwrap();
        let shown: String = ids.into_iter().map(|id| text.push(id).unwrap()).collect();
        shown + &text.finish().unwrap()
    };
    let kept = "The Question: is easy.\n</think>\n\nSeven.";
    assert_eq!(shown("a<think>\n", &format!("{kept}Question: more")), kept);
    assert_eq!(shown("a", &format!("\n<think>\n{kept}\nmore")), format!("\n<think>\n{kept}"));
    assert_eq!(shown("a<think>\n\n</think>\n\n", kept), "The ");
    assert_eq!(shown("a<think>\n", "cut </th"), "cut </th");
    assert_eq!(shown("a", " \n"), " ");
}

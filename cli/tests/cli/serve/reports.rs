//! What the server says of its work.

use serde_json::json;

use super::{Server, TEXT};

#[test]
fn each_request_gets_a_line_and_is_counted_without_its_text() {
    let mut server = Server::start(&["--alias", "tiny", "-c", "512", "-t", "1"]);
    assert_eq!(server.opening[..2], ["device: cpu", "model: tiny (qwen3_5_moe in f32)"]);
    assert!(server.opening[2].starts_with("context: 512 tokens") && server.opening[3].starts_with("memory: "));

    assert_eq!(server.post(TEXT, &json!({ "prompt": [5, 6, 7], "max_tokens": 1 }))["model"], "tiny");
    let line = server.log_line();
    assert!(line.starts_with("/v1/completions 200: 3 prompt tokens (0 reused), 1 generated, first after "), "{line}");
    server.stream(TEXT, json!({ "prompt": [5, 6, 7, 8], "max_tokens": 4 }));
    let line = server.log_line();
    assert!(
        line.starts_with("/v1/completions 200: 4 prompt tokens (3 reused), 4 generated") && line.ends_with("tokens/s"),
        "{line}"
    );
    server.assert_refuses(TEXT, r#"{"prompt": "a", "secret": 1}"#, 400, "secret");
    assert_eq!(server.log_line(), "/v1/completions 400");
    server.assert_refuses("GET /secret", "", 404, "secret");
    assert_eq!(server.log_line(), "other 404");

    let series = [
        r#"requests_total{route="/v1/completions",status="200"}"#,
        r#"tokens_total{kind="prompt"}"#,
        r#"tokens_total{kind="cached"}"#,
        r#"tokens_total{kind="completion"}"#,
        "first_token_seconds_count",
    ];
    assert_eq!(series.map(|series| server.metric(series)), [2.0, 7.0, 3.0, 5.0, 2.0]);
}

#[test]
fn the_default_name_is_no_path_and_an_unread_log_stalls_nothing() {
    let server = Server::start(&[]);
    let folder = server.model.path().file_name().unwrap().to_str().unwrap();
    // More lines than a pipe holds.
    for _ in 0..6000 {
        assert_eq!(server.get("/v1/models")["data"][0]["id"], folder);
    }
}

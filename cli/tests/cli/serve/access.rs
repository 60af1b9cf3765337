//! Web pages, which a browser lets send requests to any address.

use std::io::Read;

use super::{Server, TEXT};
use crate::burn_moe;

const BODY: &str = r#"{"prompt": "a", "max_tokens": 1}"#;

/// The status of the answer, and the origin that may read it.
fn call(server: &Server, line: &str, headers: &str) -> (u16, Option<String>) {
    let mut answer = String::new();
    let body = if line == TEXT { BODY } else { "" };
    server.send(line, &format!("{headers}\r\n"), body).read_to_string(&mut answer).unwrap();
    let origin = answer.lines().find_map(|line| line.strip_prefix("access-control-allow-origin: "));
    (answer.split(' ').nth(1).unwrap().parse().unwrap(), origin.map(str::to_owned))
}

#[test]
fn a_keyless_server_refuses_foreign_pages_and_hosts() {
    let server = Server::start(&["--allow-origin", "HTTPS://App.example:443/"]);
    let refused = [
        "Origin: https://other.example\r\nContent-Type: text/plain",
        "Origin: https://app.example.other.example",
        "Origin: http://app.example",
        "Origin: null",
        "Host: rebound.example:8080",
        "Host: localhost.rebound.example",
    ];
    for headers in refused {
        assert_eq!(
            [TEXT, "GET /v1/models"].map(|line| call(&server, line, headers)),
            [(403, None), (403, None)],
            "{headers}"
        );
    }
    // The first is what `curl -d` sends.
    let served =
        ["Content-Type: application/x-www-form-urlencoded", "Host: LocalHost:1", "Host: [::1]:80", "Host: app.example"];
    for headers in served {
        assert_eq!(call(&server, TEXT, headers), (200, None), "{headers}");
    }
    let allowed = (200, Some("https://app.example".to_owned()));
    assert_eq!(call(&server, TEXT, "Origin: https://app.example"), allowed);
    let preflight = "Origin: https://app.example\r\nAccess-Control-Request-Method: POST";
    assert_eq!(call(&server, "OPTIONS /v1/completions", preflight), allowed);

    let unusable = burn_moe(&["serve", "--allow-origin", "app.example"]).output().unwrap();
    assert!(String::from_utf8_lossy(&unusable.stderr).contains("use a scheme"));
}

#[test]
fn with_a_key_any_host_is_served_and_no_page_can_read_the_answer() {
    let server = Server::start(&["--api-key", "secret"]);
    let headers = "Authorization: Bearer secret\r\nHost: proxy.example\r\nOrigin: https://proxy.example";
    assert_eq!(call(&server, TEXT, headers), (200, None));
    assert_eq!(call(&server, "GET /metrics", "Host: localhost").0, 401);
}

//! Clients that ask for too much, or do nothing. Another must still be served meanwhile.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;

use super::{Server, TEXT};

const MEMORY: &str = "request_memory_bytes";

#[track_caller]
fn assert_serves(server: &Server) {
    assert_eq!(server.post(TEXT, &json!({ "prompt": "a", "max_tokens": 2 }))["usage"]["completion_tokens"], 2);
}

fn connect(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(server.address.as_str()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream
}

fn rest(mut stream: TcpStream) -> String {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

/// Sends all of a body but its last byte.
fn stalled_upload(server: &Server, length: usize) -> TcpStream {
    let mut stream = connect(server);
    let request = format!("{TEXT} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{}", " ".repeat(length - 1));
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

#[test]
fn a_request_whose_answer_cannot_be_held_is_refused_before_it_runs() {
    let server = Server::start(&[]);
    let scored = json!({ "prompt": vec![vec![1; 700]; 1024], "echo": true, "logprobs": 20, "max_tokens": 0 });
    server.assert_refuses(TEXT, &scored.to_string(), 413, "one may hold 512.0 MiB");
    assert_eq!([server.metric(r#"tokens_total{kind="prompt"}"#), server.metric(MEMORY)], [0.0; 2]);
    assert_serves(&server);
}

#[test]
fn neither_an_error_nor_nested_lists_multiply_a_body() {
    let server = Server::start(&[]);
    let (status, answer) =
        server.request(TEXT, "", &json!({ "prompt": "a", "seed": "\x7f".repeat(1 << 20) }).to_string());
    assert!(status == 400 && answer.len() < 2000, "{status} {}", answer.len());
    let nested = format!("{}0{},", "[".repeat(100), "]".repeat(100)).repeat(20_000);
    server.assert_refuses(TEXT, &format!("[{nested}0]"), 413, "one may hold");
}

#[test]
fn an_answer_that_outgrows_its_share_ends_with_an_error() {
    let server = Server::start(&["--request-memory", "1MiB"]);
    let growing = json!({ "prompt": "a", "logprobs": 20, "max_tokens": 4000 });
    server.assert_refuses(TEXT, &growing.to_string(), 413, "one may hold 512.0 KiB");
    assert_serves(&server);
}

#[test]
fn requests_that_hold_much_are_refused_once_they_would_crowd_others_out() {
    let server = Server::start(&["--request-memory", "64MiB"]);
    // Each prompt keeps the stop strings.
    let heavy =
        json!({ "prompt": vec!["a"; 88], "stop": vec!["x".repeat(1000); 64], "max_tokens": 400, "stream": true });
    let status = |stream: &mut TcpStream| {
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        String::from_utf8_lossy(&start[9..]).into_owned()
    };
    let mut clients = Vec::new();
    let statuses = [(); 4].map(|()| status(clients.push_mut(server.send(TEXT, "", &heavy.to_string()))));
    assert_eq!(statuses, ["200", "200", "429", "429"]);
    assert_serves(&server);
    drop(clients);
    server.wait_until(|| server.metric(MEMORY) == 0.0);
}

#[test]
fn stalled_uploads_hold_little_and_time_out() {
    let server = Server::start(&["--request-memory", "32MiB", "--timeout", "1000"]);
    let _uploads: Vec<TcpStream> = (0..16).map(|_| stalled_upload(&server, 4 << 20)).collect();
    server.wait_until(|| server.metric(MEMORY) > f64::from(16 << 20));
    assert_serves(&server);
    assert!(server.metric(MEMORY) < f64::from(32 << 20));

    let server = Server::start(&["--timeout", "1"]);
    let answer = rest(stalled_upload(&server, 1000));
    assert!(answer.contains(" 408 ") && answer.contains("did not arrive within 1 s"), "{answer}");
    assert_eq!(server.metric(MEMORY), 0.0);
}

#[test]
fn an_idle_connection_times_out() {
    let server = Server::start(&["--timeout", "1"]);
    let mut kept_alive = connect(&server);
    kept_alive.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    assert_eq!(rest(connect(&server)), "");
    assert!(rest(kept_alive).ends_with('}'));
}

#[test]
fn idle_connections_give_way_to_new_ones_and_a_busy_one_does_not() {
    let server = Server::start(&["--timeout", "1000"]);
    let _busy = server.send(TEXT, "", &json!({ "prompt": vec!["a"; 1000], "max_tokens": 4000 }).to_string());
    server.wait_until_running(8);
    let mut idle: Vec<TcpStream> = (0..520).map(|_| connect(&server)).collect();
    assert_eq!(rest(idle.swap_remove(0)), "");
    assert_eq!(server.get("/health")["running"], 8);
}

#[test]
fn a_client_that_never_reads_its_stream_loses_its_place() {
    let server = Server::start(&["--sequences", "1", "--queue", "0", "--timeout", "1"]);
    let endless = json!({ "prompt": vec!["a"; 1000], "max_tokens": 4000, "stream": true });
    let _deaf = server.send(TEXT, "", &endless.to_string());
    server.wait_until(|| server.metric(r#"requests_total{route="/v1/completions",status="499"}"#) == 1.0);
    assert_serves(&server);
}

#[cfg(unix)]
#[test]
fn sigterm_lets_replies_finish_for_a_time_and_then_ends_them_with_an_error() {
    let stop = |grace: &str, prompts: usize| {
        let mut server = Server::start(&["--shutdown-timeout", grace]);
        let request = json!({ "prompt": vec!["a"; prompts], "max_tokens": 4000, "stream": true });
        let mut stream = server.send(TEXT, "", &request.to_string());
        stream.read_exact(&mut [0]).unwrap();
        // SAFETY: the process is this test's own child, which has not been waited for.
        assert_eq!(unsafe { libc::kill(server.process.id() as i32, libc::SIGTERM) }, 0);
        // Nothing has read the stream, which is longer than the system buffers, so the server is still there.
        while TcpStream::connect(server.address.as_str()).is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let answer = rest(stream);
        assert!(server.process.wait().unwrap().success());
        answer.trim_end().rsplit("\n\n").next().unwrap().to_owned()
    };
    assert_eq!(stop("100", 1), "data: [DONE]");
    let last = stop("0", 1000);
    assert!(last.contains("\"error\"") && last.contains("the server is stopping"), "{last}");
}

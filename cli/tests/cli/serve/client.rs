//! A server of the test's own on a free loopback port, and just enough HTTP to speak to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::{burn_moe, chat_model};

const PATIENCE: Duration = Duration::from_secs(120);

pub struct Server {
    pub process: Child,
    log: BufReader<ChildStderr>,
    pub address: String,
    /// The lines before it listened.
    pub opening: Vec<String>,
    pub model: TempDir,
}

impl Server {
    pub fn start(arguments: &[&str]) -> Self {
        Self::of(chat_model(), arguments)
    }

    pub fn of(model: TempDir, arguments: &[&str]) -> Self {
        let mut command = burn_moe(&["serve", "--port", "0", "--device", "cpu", "--dtype", "f32", "--model"]);
        command.arg(model.path()).args(arguments).env_remove("BURN_MOE_API_KEY").stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let mut server = Self { process, log, address: String::new(), opening: Vec::new(), model };
        loop {
            let line = server.log_line();
            if let Some(address) = line.strip_prefix("listening on http://") {
                server.address = address.to_owned();
                break;
            }
            server.opening.push(line);
        }
        server
    }

    /// The next line of its standard error.
    pub fn log_line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.log.read_line(&mut line).unwrap(), 0, "it ended after {:?}", self.opening);
        line.trim_end().to_owned()
    }

    /// The value of the metric whose name and labels are `series`, or 0.
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.succeed("GET /metrics", "");
        let value =
            text.lines().find_map(|line| line.strip_prefix("burn_moe_")?.strip_prefix(series)?.strip_prefix(' '));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    /// Sends a request that starts with `line`. HTTP/1.0 makes the answer end with the connection, in no chunks.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address.as_str()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let request = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// The status and the body of the answer.
    pub fn request(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let mut answer = String::new();
        self.send(line, headers, body).read_to_string(&mut answer).unwrap();
        (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[track_caller]
    fn succeed(&self, line: &str, body: &str) -> String {
        let (status, answer) = self.request(line, "", body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.succeed(&format!("GET {path}"), "")).unwrap()
    }

    #[track_caller]
    pub fn post(&self, line: &str, body: &Value) -> Value {
        serde_json::from_str(&self.succeed(line, &body.to_string())).unwrap()
    }

    /// The chunks of a stream, which must end with `[DONE]`.
    #[track_caller]
    pub fn stream(&self, line: &str, mut body: Value) -> Vec<Value> {
        body["stream"] = Value::Bool(true);
        let answer = self.succeed(line, &body.to_string());
        let events = answer.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// Checks for an error of the protocol's shape, with `status` and with `cause` in its message.
    #[track_caller]
    pub fn assert_refuses(&self, line: &str, body: &str, status: u16, cause: &str) {
        let (found, answer) = self.request(line, "", body);
        let json: Value = serde_json::from_str(&answer).unwrap();
        let names_cause = json["error"]["message"].as_str().is_some_and(|message| message.contains(cause));
        assert!(found == status && names_cause && json["error"]["type"].is_string(), "{found} {answer}");
    }

    pub fn wait_until_running(&self, sequences: u64) {
        self.wait_until(|| self.get("/health")["running"] == sequences);
    }

    pub fn wait_until(&self, holds: impl Fn() -> bool) {
        let start = Instant::now();
        while !holds() {
            assert!(start.elapsed() < PATIENCE, "{}", self.get("/health"));
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

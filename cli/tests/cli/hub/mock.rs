//! A stand-in for the hub on the loopback interface. It has one model, `team/model`, and fails as it is told to.
//!
//! As on the real hub, weights are named by their SHA-256 and lie behind a redirect to another server, and other
//! files are named by their Git object id.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

use crate::MODEL;

const ERROR_PAGE: &[u8] = br#"{"error": "try again later"}"#;

/// The contents of a commit, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

/// A wrong answer.
#[derive(Clone, Copy)]
pub enum Fault {
    /// This status, with the value of `Retry-After` if there is one.
    Status(u16, Option<&'static str>),
    /// The connection ends before any answer.
    Close,
    /// The connection ends after half of the body.
    BreakOff,
    /// The body has the right length, but one wrong byte.
    WrongByte,
    /// The status 200, with an error for a body.
    ErrorPage,
    /// The same, without a `Content-Length`.
    UnsizedErrorPage,
}

#[derive(Default)]
pub struct State {
    /// By commit.
    pub commits: BTreeMap<String, Files>,
    /// The commit that `main` names.
    pub main: String,
    /// The token that requests must carry.
    pub token: Option<&'static str>,
    /// Each is used once, for the first request of that method and file.
    faults: Vec<(String, Fault)>,
    log: Vec<String>,
    /// The address of the server that has the weights.
    storage: String,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn etag(name: &str, contents: &[u8]) -> String {
    let hash = if name.ends_with(".safetensors") {
        digest(&SHA256, contents)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", contents.len()).as_bytes(), contents].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The files of the fixture `MODEL`.
pub fn fixture() -> Files {
    let entries = fs::read_dir(MODEL).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

impl Hub {
    /// A hub with nothing published.
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let listen = |is_storage: bool| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = format!("http://{}", listener.local_addr().unwrap());
            let state = Arc::clone(&state);
            std::thread::spawn(move || {
                for stream in listener.incoming() {
                    serve(stream.unwrap(), is_storage, &state);
                }
            });
            address
        };
        let endpoint = listen(false);
        let storage = listen(true);
        state.lock().unwrap().storage = storage;
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Adds a commit, and makes it `main`.
    pub fn publish(&self, commit: &str, files: Files) {
        let mut state = self.state();
        state.commits.insert(commit.to_owned(), files);
        state.main = commit.to_owned();
    }

    /// Answers the next requests of `method` for `file` with `faults`, in order.
    pub fn fail(&self, method: &str, file: &str, faults: &[Fault]) {
        self.state().faults.extend(faults.iter().map(|&fault| (format!("{method} {file}"), fault)));
    }

    /// The requests since the last call, each as `LIST`, `HEAD FILE`, `GET FILE` or `GET FILE from BYTE`.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().log)
    }

    /// The `GET`s among the [requests](Self::requests), without that word.
    pub fn downloads(&self) -> Vec<String> {
        self.requests().iter().filter_map(|line| line.strip_prefix("GET ")).map(str::to_owned).collect()
    }
}

fn serve(mut stream: TcpStream, is_storage: bool, state: &Mutex<State>) {
    let request: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    if !request.is_empty() {
        let answer = state.lock().unwrap().answer(&request, is_storage);
        // The client may have seen enough.
        let _ = stream.write_all(&answer);
    }
}

/// An answer that ends its connection. Each of the `headers` ends with a line break.
fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status} Status\r\n{headers}connection: close\r\n\r\n").as_bytes(), body].concat()
}

fn bodiless(status: u16, headers: &str) -> Vec<u8> {
    response(status, &format!("{headers}content-length: 0\r\n"), &[])
}

impl State {
    fn listing(&mut self, revision: &str) -> Vec<u8> {
        self.log.push("LIST".into());
        let commit = if revision == "main" { self.main.as_str() } else { revision };
        let Some(files) = self.commits.get(commit) else { return bodiless(404, "") };
        let files: Vec<_> = files.iter().map(|(name, file)| json!({ "rfilename": name, "size": file.len() })).collect();
        response(200, "", json!({ "id": "team/model", "sha": commit, "siblings": files }).to_string().as_bytes())
    }

    /// The bytes to send, for the lines of a request.
    fn answer(&mut self, request: &[String], is_storage: bool) -> Vec<u8> {
        let header = |start: &str| request.iter().find_map(|line| line.strip_prefix(start));
        let words: Vec<&str> = request[0].split(' ').collect();
        let (method, path) = (words[0], words[1]);
        let token = header("authorization: Bearer ");
        // The storage is another host, which must never see the token.
        if token != self.token.filter(|_| !is_storage) {
            return bodiless(401, "");
        }
        if let Some(asked) = path.strip_prefix("/api/models/team/model/revision/") {
            return self.listing(asked.trim_end_matches("?blobs=true"));
        }
        let Some((revision, name)) = path.strip_prefix("/team/model/resolve/").and_then(|rest| rest.split_once('/'))
        else {
            return bodiless(404, "");
        };
        let is_redirected = name.ends_with(".safetensors") && !is_storage;
        let location = format!("location: {}{path}\r\n", self.storage);
        if is_redirected && method == "GET" {
            return bodiless(302, &location);
        }

        let first: Option<usize> = header("range: bytes=").and_then(|range| range.strip_suffix('-')?.parse().ok());
        let asked = format!("{method} {name}");
        self.log.push(first.map_or_else(|| asked.clone(), |first| format!("{asked} from {first}")));
        let fault = self.faults.iter().position(|(key, _)| *key == asked).map(|at| self.faults.remove(at).1);
        match fault {
            Some(Fault::Status(status, None)) => return bodiless(status, ""),
            Some(Fault::Status(status, Some(wait))) => return bodiless(status, &format!("retry-after: {wait}\r\n")),
            Some(Fault::Close) => return Vec::new(),
            Some(Fault::ErrorPage) => {
                return response(200, &format!("content-length: {}\r\n", ERROR_PAGE.len()), ERROR_PAGE);
            }
            Some(Fault::UnsizedErrorPage) => return response(200, "", ERROR_PAGE),
            Some(Fault::BreakOff | Fault::WrongByte) | None => (),
        }

        let commit = if revision == "main" { self.main.as_str() } else { revision };
        let Some(files) = self.commits.get(commit) else { return bodiless(404, "") };
        let named = format!("x-repo-commit: {commit}\r\n");
        let Some(file) = files.get(name) else { return bodiless(404, &named) };
        if method == "HEAD" {
            let (etag, size) = (etag(name, file), file.len());
            return if is_redirected {
                bodiless(302, &format!("{named}{location}x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n"))
            } else {
                response(200, &format!("{named}etag: \"{etag}\"\r\ncontent-length: {size}\r\n"), &[])
            };
        }

        let mut body = file[first.unwrap_or(0)..].to_vec();
        let length = body.len();
        match fault {
            Some(Fault::BreakOff) => body.truncate(length / 2),
            Some(Fault::WrongByte) => body[length / 2] ^= 1,
            _ => (),
        }
        response(if first.is_some() { 206 } else { 200 }, &format!("content-length: {length}\r\n"), &body)
    }
}

//! `worker`, and what a server does when one fails.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};

use serde_json::{Value, json};

use super::{Server, TEXT};
use crate::{assert_fails, burn_moe, chat_model, stdout};

const KEY_VARIABLE: &str = "BURN_MOE_WORKER_KEY";

struct Worker {
    process: Child,
    log: BufReader<ChildStderr>,
    address: String,
}

impl Worker {
    /// `command` must lead to the program.
    fn start(mut command: Command, model: &Path, host: &str, port: &str) -> Self {
        command.args(["worker", "--device", "cpu", "--host", host, "--port", port, "--model"]).arg(model);
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let mut worker = Self { process, log, address: String::new() };
        worker.address = worker.wait_for("listening on ").rsplit(' ').next().unwrap().into();
        worker
    }

    /// The next line of its log that has `text`.
    fn wait_for(&mut self, text: &str) -> String {
        self.log.by_ref().lines().map(Result::unwrap).find(|line| line.contains(text)).expect(text)
    }

    fn device(&self) -> String {
        format!("cpu,remote:{}", self.address)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn generate(model: &Path, device: &str) -> Command {
    let mut command = burn_moe(&["generate", "The", "--max-tokens", "6", "--dtype", "f32", "--device", device]);
    command.arg("--model").arg(model);
    command
}

#[test]
fn a_keyless_worker_serves_only_its_own_user_and_only_on_loopback() {
    let (model, homes) = (chat_model(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let as_user = |mut command: Command, nth: usize| {
        command.env_remove(KEY_VARIABLE).env("XDG_CACHE_HOME", homes[nth].path());
        command
    };
    let mut worker = Worker::start(as_user(burn_moe(&[]), 0), model.path(), "127.0.0.1", "0");
    let through = |nth| as_user(generate(model.path(), &worker.device()), nth);
    assert_eq!(stdout(through(0).output().unwrap()), stdout(generate(model.path(), "cpu").output().unwrap()));
    assert_fails(&mut through(1), KEY_VARIABLE);
    // A web page can present any credential, but cannot read the user's.
    assert_fails(through(1).env(KEY_VARIABLE, "a guess"), "refused the key");
    worker.wait_for("have been freed");

    let mut open = as_user(burn_moe(&["worker", "--device", "cpu", "--host", "0.0.0.0", "--model"]), 0);
    assert_fails(open.arg(model.path()), "needs a key");
}

#[test]
fn a_worker_that_is_absent_or_misnamed_is_an_error() {
    let model = chat_model();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert_fails(&mut generate(model.path(), &format!("cpu,remote:{address}")), &format!("the worker at {address}"));
    assert_fails(&mut generate(model.path(), &format!("remote:{address}")), "name a device here too");
}

#[track_caller]
fn run(words: &str) {
    let mut words = words.split(' ');
    assert!(Command::new(words.next().unwrap()).args(words).status().unwrap().success());
}

/// A second network namespace at 10.9.0.2, behind the link `near`. It lasts while the process has its input.
fn other_machine() -> Child {
    let mut holder = Command::new("unshare");
    holder.args(["--net", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    holder.stdin.as_mut().unwrap().write_all(b"?").unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let pid = holder.id();
    run(&format!("ip link add name near type veth peer name far netns {pid}"));
    ["link set dev lo up", "addr add 10.9.0.1/24 dev near", "link set dev near up"]
        .iter()
        .for_each(|words| run(&format!("ip {words}")));
    ["addr add 10.9.0.2/24 dev far", "link set dev far up"]
        .iter()
        .for_each(|words| run(&format!("nsenter --net --target {pid} ip {words}")));
    holder
}

#[test]
#[ignore = "needs Linux with user namespaces, `unshare`, `nsenter` and `ip`"]
fn a_server_outlives_a_killed_worker_and_a_partition() {
    const INSIDE: &str = "BURN_MOE_TEST_IS_INSIDE";
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--map-root-user", "--net"]).arg(std::env::current_exe().unwrap());
        again.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
        let output = again.env(INSIDE, "1").env(KEY_VARIABLE, "shared").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
    }
    let (model, mut machine) = (chat_model(), other_machine());
    let start = || {
        let mut enter = Command::new("nsenter");
        enter.args(["--net", "--target", &machine.id().to_string(), env!("CARGO_BIN_EXE_burn-moe")]);
        Worker::start(enter, model.path(), "10.9.0.2", "7070")
    };
    let mut worker = start();
    assert_fails(generate(model.path(), &worker.device()).env(KEY_VARIABLE, "another"), "refused the key");

    let server = Server::start(&["--device", "remote:10.9.0.2:7070"]);
    let short = json!({ "prompt": "The router reads", "max_tokens": 5 });
    let text = |server: &Server| -> Value { server.post(TEXT, &short)["choices"][0]["text"].clone() };
    let expected = text(&Server::start(&[]));
    let health_becomes = |status: u16| server.wait_until(|| server.request("GET /health", "", "").0 == status);
    let fails_in_flight = |fault: &mut dyn FnMut()| {
        assert_eq!(text(&server), expected);
        let mut long = server.send(TEXT, "", &json!({ "prompt": "The", "max_tokens": 4000 }).to_string());
        server.wait_until_running(1);
        fault();
        let mut answer = String::new();
        long.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.0 503") && answer.contains("10.9.0.2:7070"), "{answer}");
        health_becomes(503);
    };

    fails_in_flight(&mut || worker.process.kill().unwrap());
    drop(worker);
    let mut worker = start();
    health_becomes(200);

    fails_in_flight(&mut || run("ip link set dev near down"));
    // The worker notices by itself, while it is still cut off.
    worker.wait_for("have been freed");
    run("ip link set dev near up");
    health_becomes(200);
    assert_eq!(text(&server), expected);

    // A client that is killed says nothing either.
    drop(server);
    worker.wait_for("have been freed");
    drop(machine.stdin.take());
    machine.wait().unwrap();
}

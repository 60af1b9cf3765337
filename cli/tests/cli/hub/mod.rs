//! Downloads, from a stand-in hub on the loopback interface.

mod gguf;
mod mock;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{MODEL, assert_fails, burn_moe, stdout};
use mock::{Fault, Hub, etag, fixture};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NEWER: &str = "fedcba9876543210fedcba9876543210fedcba98";
const CONFIG: &str = "config.json";
const SHARD: &str = "model-00002-of-00002.safetensors";
/// The least that the model loads from.
const NEEDED: [&str; 5] =
    [CONFIG, "tokenizer.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors", SHARD];
/// A server's error that may be tried again at once.
const BUSY: Fault = Fault::Status(503, Some("0"));

/// Somebody with an empty home folder, and a hub that has the fixture.
struct User {
    hub: Hub,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        let hub = Hub::start();
        hub.publish(COMMIT, fixture());
        Self { hub, home: tempfile::tempdir().unwrap() }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = burn_moe(arguments);
        let cache = ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"];
        for name in cache.into_iter().chain(["HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]) {
            command.env_remove(name);
        }
        command.env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint).env("NO_PROXY", "127.0.0.1");
        command
    }

    fn tokenize(&self) -> Command {
        self.command(&["tokenize", "a", "--model", "team/model"])
    }

    fn generate_with(&self, model: &str) -> Command {
        self.command(&["generate", "The", "--max-tokens", "6", "--json", "--device", "cpu", "--model", model])
    }

    fn generate(&self) -> Command {
        self.generate_with("team/model")
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub")
    }

    /// A path within the model's folder in the cache.
    fn cached(&self, path: &str) -> PathBuf {
        self.cache().join("models--team--model").join(path)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.cached(&format!("snapshots/{COMMIT}/{name}"))
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.cached(&format!("blobs/{}", etag(name, &fixture()[name])))
    }

    /// Caches these files as the Python client does.
    fn fill_cache(&self, names: &[&str]) {
        write(&self.cached("refs/main"), COMMIT);
        fs::create_dir_all(self.file("")).unwrap();
        for &name in names {
            let blob = self.blob(name);
            write(&blob, &fixture()[name]);
            let target = Path::new("../../blobs").join(blob.file_name().unwrap());
            std::os::unix::fs::symlink(target, self.file(name)).unwrap();
        }
    }

    #[track_caller]
    fn assert_has_model(&self) {
        for name in NEEDED {
            assert!(fs::read(self.file(name)).unwrap() == fixture()[name], "{name}");
        }
    }

    /// The requests for `name` among the hub's downloads.
    fn downloads_of(&self, name: &str) -> Vec<String> {
        self.hub.downloads().into_iter().filter(|download| download.starts_with(name)).collect()
    }
}

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

/// Checks that the command succeeds, and returns its standard error.
#[track_caller]
fn log_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

/// Checks for exit code 1, no result, and a last line that is an error with `cause` in it.
#[track_caller]
fn assert_ends_with_error(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.lines().last().is_some_and(|last| last.starts_with("error: ") && last.contains(cause)), "{log}");
    assert_eq!((output.status.code(), output.stdout), (Some(1), Vec::new()));
}

#[test]
fn a_named_model_is_downloaded_once_into_the_usual_cache() {
    let user = User::new();
    assert_fails(&mut user.generate_with("team/other"), "the hub has no config.json");
    log_of(&mut user.tokenize());
    assert!(user.file("tokenizer.json").exists() && !user.file(SHARD).exists());
    assert_fails(user.generate().env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE is set");

    let local = stdout(user.generate_with(MODEL).output().unwrap());
    assert_eq!(stdout(user.generate().output().unwrap()), local);
    // From `git hash-object` and `sha256sum`.
    assert!(user.cached("blobs/51c657cb8fbabe07aa0a39c05565138e986daa22").exists());
    assert!(user.cached("blobs/520249adce48c75d03aedd46567b23c00f41596bbc20480eefd8eb6cf2d436f0").exists());
    assert_eq!(fs::read_to_string(user.cached("refs/main")).unwrap(), COMMIT);

    user.hub.requests();
    for offline in ["0", "1"] {
        assert_eq!(stdout(user.generate().env("HF_HUB_OFFLINE", offline).output().unwrap()), local);
    }
    assert_eq!(user.hub.requests(), Vec::<String>::new());
}

#[test]
fn wrong_bytes_of_the_right_length_never_enter_the_cache() {
    for name in [CONFIG, SHARD] {
        let user = User::new();
        user.hub.fail("GET", name, &[Fault::WrongByte; 3]);
        assert_ends_with_error(&mut user.generate(), &format!("{name} was downloaded twice, and does not have"));
        assert!(!user.file(name).exists() && !user.blob(name).exists());
        // The third wrong answer is followed by a right one.
        log_of(&mut user.generate());
        user.assert_has_model();
    }
}

#[test]
fn an_error_page_with_the_status_200_is_not_resumed_from() {
    let user = User::new();
    user.hub.fail("GET", SHARD, &[Fault::ErrorPage, Fault::UnsizedErrorPage]);
    log_of(&mut user.generate());
    assert_eq!(user.downloads_of(SHARD), [SHARD; 3]);
    user.assert_has_model();
}

#[test]
fn a_wrong_partial_file_of_any_length_is_replaced() {
    let size = fixture()[SHARD].len();
    for length in [28, size, size + 1] {
        let user = User::new();
        write(&user.blob(SHARD).with_added_extension("partial"), vec![b'?'; length]);
        log_of(&mut user.generate());
        user.assert_has_model();
    }
}

#[test]
fn rate_limits_server_errors_and_dropped_connections_are_tried_again() {
    let user = User::new();
    user.hub.fail("HEAD", CONFIG, &[Fault::Status(500, None), Fault::Close]);
    user.hub.fail("GET", SHARD, &[Fault::Status(429, Some("2")), BUSY, Fault::BreakOff]);
    let log = log_of(&mut user.generate());
    let waits: Vec<&str> = log.lines().filter_map(|line| Some(line.split_once("; trying again in ")?.1)).collect();
    // The last try made progress, so its wait is the shortest again.
    assert_eq!(waits, ["0.5 s", "1.0 s", "2.0 s", "0.0 s", "0.5 s"], "{log}");
    let downloads = user.downloads_of(SHARD);
    assert!(downloads.len() == 4 && downloads[3].contains(" from "), "{downloads:?}");
    user.assert_has_model();
}

#[test]
fn a_download_that_is_given_up_goes_on_in_the_next_run() {
    let user = User::new();
    user.hub.fail("GET", SHARD, &[Fault::BreakOff, BUSY, BUSY, BUSY, BUSY, BUSY]);
    assert_ends_with_error(&mut user.generate(), &format!("503 Service Unavailable for {SHARD}"));
    assert_eq!(user.downloads_of(SHARD).len(), 6);
    log_of(&mut user.generate());
    let downloads = user.hub.downloads();
    assert!(downloads.len() == 1 && downloads[0].starts_with(&format!("{SHARD} from ")), "{downloads:?}");
    user.assert_has_model();
}

#[test]
fn a_refusal_or_a_very_long_wait_is_an_error_at_once() {
    let cases = [
        (Fault::Status(400, None), "400 Bad Request"),
        (Fault::Status(403, None), "HF_TOKEN"),
        (Fault::Status(429, Some("86400")), "asks to wait 86400 s"),
        (Fault::Status(429, Some("Fri, 01 Jan 2100 00:00:00 GMT")), "asks to wait"),
    ];
    for (fault, cause) in cases {
        let user = User::new();
        user.hub.fail("HEAD", CONFIG, &[fault]);
        assert_fails(&mut user.tokenize(), cause);
    }
}

#[test]
fn what_another_client_left_out_is_fetched_from_the_same_commit() {
    let user = User::new();
    user.fill_cache(&NEEDED);
    let mut files = fixture();
    files.insert("special_tokens_map.json".into(), b"{}".to_vec());
    files.insert("chat_template.jinja".into(), b"plain".to_vec());
    files.insert("additional_chat_templates/tool_use.jinja".into(), b"with tools".to_vec());
    // Weights in one file would be read first, but the cached shards serve as well.
    files.insert("model.safetensors".into(), b"unwanted".to_vec());
    user.hub.publish(COMMIT, files.clone());
    user.hub.publish(NEWER, files.keys().map(|name| (name.clone(), b"newer".to_vec())).collect());

    let log = log_of(user.generate().env("HF_HUB_OFFLINE", "1"));
    assert!(log.contains("warning: going on without generation_config.json, tokenizer_config.json"), "{log}");

    log_of(&mut user.generate());
    let lacking = [
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
    ];
    assert_eq!(user.hub.downloads(), lacking);
    for name in lacking {
        assert_eq!(fs::read(user.file(name)).unwrap(), files[name], "{name}");
    }
    assert_eq!(fs::read_to_string(user.cached("refs/main")).unwrap(), COMMIT);
}

#[test]
fn a_cached_model_still_loads_if_the_hub_fails_or_has_lost_its_commit() {
    let user = User::new();
    user.fill_cache(&NEEDED);
    user.hub.fail("HEAD", CONFIG, &[BUSY; 6]);
    let log = log_of(&mut user.generate());
    assert!(log.contains("which the hub may have: the hub answered 503"), "{log}");

    user.hub.state().commits.clear();
    user.hub.publish(NEWER, fixture());
    let log = log_of(&mut user.generate());
    assert!(log.contains("which the hub may have: the hub no longer has the cached commit"), "{log}");
    assert_eq!(user.hub.downloads(), Vec::<String>::new());
}

#[test]
fn a_damaged_file_in_the_cache_is_set_aside_and_downloaded_again() {
    let user = User::new();
    log_of(&mut user.generate());
    let mut damaged = fixture()[SHARD].clone();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(user.blob(SHARD), &damaged).unwrap();
    // Some file systems count whole seconds, and would show no change.
    File::options().write(true).open(user.blob(SHARD)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();

    assert_fails(user.generate().env("HF_HUB_OFFLINE", "1"), &format!("{SHARD} does not have the hub's hash"));
    user.hub.requests();
    log_of(&mut user.generate());
    assert_eq!(user.hub.downloads(), [SHARD]);
    user.assert_has_model();
    assert!(fs::read(user.blob(SHARD).with_added_extension("mismatched")).unwrap() == damaged);
}

#[test]
fn the_cache_is_where_the_python_client_has_it() {
    let user = User::new();
    // Each variable outranks those before it.
    let cases = [
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HUB_CACHE", "~/models", "models"),
    ];
    let mut command = user.tokenize();
    for (variable, value, cache) in cases {
        log_of(command.env(variable, value));
        assert!(user.home.path().join(cache).join("models--team--model/refs/main").exists(), "{variable}");
    }
    assert!(!user.cache().exists());
}

#[test]
fn the_token_is_where_the_python_client_has_it_and_goes_only_to_the_hub() {
    let user = User::new();
    let named = user.home.path().join("secret");
    write(&user.home.path().join(".cache/huggingface/token"), "saved\n");
    write(&named, "named\n");
    // Each variable outranks those before it. An empty one counts as unset.
    let cases =
        [("HF_TOKEN", "", "saved"), ("HF_TOKEN_PATH", named.to_str().unwrap(), "named"), ("HF_TOKEN", "a", "a")];
    let mut command = user.generate();
    for (variable, value, token) in cases {
        user.hub.state().token = Some(token);
        log_of(command.env(variable, value));
        fs::remove_dir_all(user.cache()).unwrap();
    }
    assert_fails(command.env("HF_TOKEN", "wrong"), "HF_TOKEN");
}

#[test]
fn a_file_that_the_python_client_is_downloading_is_waited_for() {
    let user = User::new();
    let contents = &fixture()[SHARD];
    let path = user.cache().join(format!(".locks/models--team--model/{}.lock", etag(SHARD, contents)));
    write(&path, "");
    let lock = File::open(&path).unwrap();
    lock.lock().unwrap();

    let mut child = user.generate().stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
    let waited = log.any(|line| line.contains("waiting for another program") && line.contains(SHARD));
    write(&user.blob(SHARD), contents);
    lock.unlock().unwrap();
    let rest: Vec<String> = log.collect();
    assert!(child.wait().unwrap().success() && waited, "{rest:?}");
    assert_eq!(user.downloads_of(SHARD), Vec::<String>::new());
    user.assert_has_model();
}

#[test]
fn an_unsupported_model_is_refused_after_its_config() {
    let cases = [
        ("model_type", json!("llama"), "unknown architecture"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("quantization_config", json!({ "quant_method": "hqq" }), "hqq"),
    ];
    for (key, value, cause) in cases {
        let user = User::new();
        let mut files = fixture();
        let mut config: Value = serde_json::from_slice(&files[CONFIG]).unwrap();
        config[key] = value;
        files.insert(CONFIG.into(), config.to_string().into_bytes());
        user.hub.publish(COMMIT, files);
        assert_ends_with_error(&mut user.generate(), cause);
        assert_eq!(user.hub.downloads(), [CONFIG]);
        // Its tokenizer can still be used.
        log_of(&mut user.tokenize());
    }
}

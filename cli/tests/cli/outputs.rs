//! No output replaces an input or an unrelated file, and a conversion that is stopped leaves nothing behind.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::{TempDir, tempdir};

use crate::{MODEL, assert_fails, burn_moe, chat_model, stdout};

const GRANITE: &str = "../tests/fixtures/granite_moe";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const IS_INPUT: &str = "belongs to the model that is being read";
const IS_A_MODELS: &str = "belongs to a model";

fn copy_of(fixture: &str) -> TempDir {
    let folder = tempdir().unwrap();
    for entry in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    folder
}

/// The entries of a folder, with the bytes of those that are files.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

fn on(model: &Path, arguments: &[&str]) -> Command {
    let mut command = burn_moe(arguments);
    command.args(["--device", "cpu", "--model"]).arg(model);
    command
}

/// Converts `source` with `--out . --force`, from within `folder`.
fn convert_into(folder: &Path, source: &Path) -> Command {
    let mut command = on(&source.canonicalize().unwrap(), &["convert", "--type", "f32", "--out", ".", "--force"]);
    command.current_dir(folder);
    command
}

#[test]
fn logits_replaces_no_file_of_its_model_under_any_name() {
    let (granite, sharded, elsewhere) = (copy_of(GRANITE), copy_of(MODEL), tempdir().unwrap());
    let (granite, sharded) = (granite.path(), sharded.path());
    let [weights, gguf] = ["model.safetensors", "model.gguf"].map(|name| granite.join(name));
    let [soft, hard] = ["soft", "hard"].map(|name| elsewhere.path().join(name));
    std::os::unix::fs::symlink(&weights, &soft).unwrap();
    fs::hard_link(&weights, &hard).unwrap();
    let before = [contents(granite), contents(sharded)];
    let logits = |model: &Path, out: &Path| {
        let mut command = on(model, &["logits", "--ids", "1,2"]);
        command.arg("--out").arg(out);
        command
    };

    let cases = [
        (granite, weights),
        (granite, soft),
        (granite, hard),
        (granite, granite.join("config.json")),
        (granite, granite.join("./tokenizer.json")),
        (gguf.as_path(), gguf.clone()),
        (sharded, sharded.join("model-00002-of-00002.safetensors")),
        (sharded, sharded.join("model.safetensors.index.json")),
        // It does not exist, but would be loaded in place of the shards.
        (sharded, sharded.join("model.safetensors")),
    ];
    for (model, out) in cases {
        assert_fails(&mut logits(model, &out), IS_INPUT);
    }
    for (model, out) in [(gguf.as_path(), granite.join("model.safetensors")), (granite, gguf.clone())] {
        assert_fails(&mut logits(model, &out), IS_A_MODELS);
    }
    assert!([contents(granite), contents(sharded)] == before);
    // Earlier logits are no model's file.
    for _ in 0..2 {
        stdout(logits(granite, &granite.join("reference.safetensors")).output().unwrap());
    }
}

#[test]
fn a_heat_map_replaces_neither_model_nor_the_text() {
    let folder = copy_of(GRANITE);
    let before = contents(folder.path());
    let eval = |arguments: &[&str], image: &str| {
        let mut command = on(Path::new("model.gguf"), arguments);
        command.args(["--experts-svg", image]).current_dir(folder.path());
        command
    };
    let mut items = tempfile::NamedTempFile::new().unwrap();
    writeln!(items, "{}", serde_json::json!({ "context": "a", "choices": [" b", " c"], "answer": 0 })).unwrap();

    let perplexity = ["eval", "perplexity", "prompt.txt"];
    let kl = ["eval", "kl", "prompt.txt", "--against", "."];
    assert_fails(&mut eval(&perplexity, "model.gguf"), IS_INPUT);
    assert_fails(&mut eval(&["eval", "choice", items.path().to_str().unwrap()], "./model.gguf"), IS_INPUT);
    assert_fails(&mut eval(&kl, "model.gguf"), IS_INPUT);
    assert_fails(&mut eval(&kl, "model.safetensors"), IS_A_MODELS);
    assert_fails(&mut eval(&perplexity, "./prompt.txt"), "is being read");
    assert!(contents(folder.path()) == before);
}

#[test]
fn force_deletes_nothing_in_a_folder_without_a_model() {
    let folder = tempdir().unwrap();
    let unrelated = ["vocab.json", "merges.txt", "notes.md"].map(|name| folder.path().join(name));
    for file in &unrelated {
        fs::write(file, r#"{"cat": "Katze"}"#).unwrap();
    }
    // The second run replaces a model, but these files are not that model's.
    for _ in 0..2 {
        stdout(convert_into(folder.path(), Path::new(MODEL)).output().unwrap());
        for file in &unrelated {
            assert_eq!(fs::read_to_string(file).unwrap(), r#"{"cat": "Katze"}"#);
        }
    }

    // The new model would replace each of these, or read it as its own.
    let source = copy_of(GRANITE);
    fs::write(source.path().join("vocab.json"), "{}").unwrap();
    for name in ["config.json", "vocab.json", "model.safetensors", "chat_template.jinja"] {
        let folder = tempdir().unwrap();
        fs::write(folder.path().join(name), r#"{"mine": true}"#).unwrap();
        let before = contents(folder.path());
        assert_fails(&mut convert_into(folder.path(), source.path()), &format!("{name}: is in the way"));
        assert_eq!(contents(folder.path()), before);
    }
}

#[test]
fn force_replaces_every_file_of_the_old_model() {
    let (source, old) = (copy_of(GRANITE), copy_of(MODEL));
    let tokenizer: serde_json::Value =
        serde_json::from_slice(&fs::read(old.path().join("tokenizer.json")).unwrap()).unwrap();
    fs::write(old.path().join("vocab.json"), tokenizer["model"]["vocab"].to_string()).unwrap();
    fs::write(old.path().join("merges.txt"), "").unwrap();
    fs::write(source.path().join("chat_template.jinja"), "plain").unwrap();
    fs::create_dir(source.path().join("additional_chat_templates")).unwrap();
    fs::write(source.path().join(TOOL_TEMPLATE), "with tools").unwrap();

    stdout(convert_into(old.path(), source.path()).output().unwrap());
    assert!(!old.path().join("vocab.json").exists() && !old.path().join("merges.txt").exists());
    assert_eq!(fs::read_to_string(old.path().join(TOOL_TEMPLATE)).unwrap(), "with tools");
    stdout(convert_into(old.path(), Path::new(MODEL)).output().unwrap());
    assert!(!old.path().join(TOOL_TEMPLATE).exists());
}

/// Sends `signal` to a conversion that has made its temporary folder, and that started with `disposition` for that
/// signal. Returns its exit code, and the names that it leaves.
///
/// The conversion cannot end first: it warns of a setting before its tensors, and its standard error is full.
fn convert_and_signal(signal: libc::c_int, disposition: libc::sighandler_t) -> (Option<i32>, Vec<String>) {
    let (model, scratch) = (chat_model(), tempdir().unwrap());
    fs::write(model.path().join("generation_config.json"), r#"{"presence_penalty": 1.5}"#).unwrap();
    let (log, mut full) = UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while full.write_all(b" ").is_ok() {}
    full.set_nonblocking(false).unwrap();

    let mut command = on(model.path(), &["convert", "--type", "f32"]);
    command.arg("--out").arg(scratch.path().join("a.gguf")).stdout(Stdio::null()).stderr(OwnedFd::from(full));
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, disposition);
            Ok(())
        });
    }
    let mut child = command.spawn().unwrap();
    // It holds a copy of the socket, which would keep the log from ending.
    drop(command);

    let names = || -> Vec<String> {
        fs::read_dir(scratch.path()).unwrap().map(|entry| entry.unwrap().file_name().display().to_string()).collect()
    };
    let start = Instant::now();
    while names().is_empty() && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(10));
    }
    let during = names();
    // SAFETY: this is the id of a child that has not been waited for.
    unsafe { libc::kill(child.id() as libc::pid_t, signal) };
    let log = io::read_to_string(log).unwrap();
    let status = child.wait().unwrap();
    assert!(during.len() == 1 && during[0].ends_with(".partial"), "{during:?}: {}", log.trim());
    (status.code(), names())
}

#[test]
fn a_conversion_that_is_told_to_end_removes_its_partial_folder() {
    for signal in [libc::SIGTERM, libc::SIGHUP] {
        assert_eq!(convert_and_signal(signal, libc::SIG_DFL), (Some(1), Vec::new()));
    }
}

#[test]
fn a_conversion_under_nohup_outlives_its_terminal() {
    assert_eq!(convert_and_signal(libc::SIGHUP, libc::SIG_IGN), (Some(0), vec!["a.gguf".to_owned()]));
}

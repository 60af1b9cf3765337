//! The program, run as a user runs it.

mod chat;
mod commands;
mod convert;
mod devices;
mod eval;
#[cfg(unix)]
mod hub;
#[cfg(unix)]
mod mapping;
#[cfg(unix)]
mod outputs;
mod serve;

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

const MODEL: &str = "../tests/fixtures/qwen3_moe";

fn burn_moe(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_burn-moe"));
    command.args(arguments).env("HF_HUB_OFFLINE", "1");
    command
}

/// A model with recurrent state and a chat template. It has no end token, so only a limit ends a reply.
fn chat_model() -> TempDir {
    let (folder, fixtures) = (tempfile::tempdir().unwrap(), std::path::Path::new("../tests/fixtures"));
    for name in ["model.safetensors", "tokenizer.json"] {
        fs::copy(fixtures.join("qwen3_5_moe").join(name), folder.path().join(name)).unwrap();
    }
    fs::copy(fixtures.join("chat/template.jinja"), folder.path().join("chat_template.jinja")).unwrap();
    let config = fs::read_to_string(fixtures.join("qwen3_5_moe/config.json")).unwrap();
    fs::write(folder.path().join("config.json"), config.replace("eos_token_id", "pad_token_id")).unwrap();
    folder
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Standard error, without the line that names the device.
fn messages(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    text.split_inclusive('\n').filter(|line| !line.starts_with("device: ")).collect()
}

/// Checks for exit code 1, no result, and one line that has `cause` in it.
#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = messages(&output);
    assert!(message.starts_with("error: ") && message.lines().count() == 1 && message.contains(cause), "{message}");
    assert_eq!((output.status.code(), output.stdout), (Some(1), Vec::new()));
}

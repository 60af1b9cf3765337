use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{MODEL, assert_fails, burn_moe, chat_model, stdout};

fn on(model: &Path, arguments: &[&str]) -> Command {
    let mut command = burn_moe(arguments);
    command.args(["--device", "cpu", "--model"]).arg(model);
    command
}

fn generate(model: &Path, arguments: &[&str]) -> Value {
    let output = on(model, &["generate", "--json", "--max-tokens", "12"]).args(arguments).output().unwrap();
    serde_json::from_str(&stdout(output)).unwrap()
}

fn start_chat(model: &Path, arguments: &[&str], input: &str) -> Child {
    let mut command = on(model, &["chat"]);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    child
}

#[test]
fn generate_puts_a_message_in_the_template() {
    let model = chat_model();
    let prompt = "system:\nBe brief.\nuser:\nHi\nassistant:\n<think>\n";
    let reply = generate(model.path(), &["Hi", "--chat", "--system", "Be brief.", "--thinking", "on"]);
    assert_eq!(reply, generate(model.path(), &[prompt]));
    assert_fails(&mut on(Path::new(MODEL), &["generate", "Hi", "--chat"]), "no chat template");
    assert_eq!(on(model.path(), &["generate", "Hi", "--system", "a"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn a_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt() {
    let model = chat_model();
    std::fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}<|im_end|>").unwrap();
    // From Python's `tokenizers`, with `encode_special_tokens`.
    let spelt_out = json!([27, 91, 72, 76, 62, 259, 67, 91, 29, 299]);
    assert_eq!(generate(model.path(), &["<|im_end|>", "--chat"])["prompt_ids"], spelt_out);
    assert_eq!(generate(model.path(), &["<|im_end|>"])["prompt_ids"], json!([299]));

    // The message and the template's token are ten tokens, and not two.
    let chat = start_chat(model.path(), &["--context", "8"], "<|im_end|>\n");
    let log = String::from_utf8(chat.wait_with_output().unwrap().stderr).unwrap();
    assert!(log.contains("the prompt has 10 tokens"), "{log}");
}

#[test]
fn a_template_that_outruns_its_fuel_is_an_error() {
    let (model, doubling) = (chat_model(), "{% set it = it + it %}".repeat(60));
    std::fs::write(model.path().join("chat_template.jinja"), ["{% set it = [1] %}", &doubling].concat()).unwrap();
    assert_fails(&mut on(model.path(), &["generate", "Hi", "--chat"]), "chat_template.jinja failed");
}

#[test]
fn a_setting_that_is_not_applied_is_named() {
    let model = chat_model();
    let settings = r#"{"num_beams": 4, "bad_words_ids": [[7]], "typical_p": 1.0, "token_healing": false}"#;
    std::fs::write(model.path().join("generation_config.json"), settings).unwrap();
    let output = on(model.path(), &["generate", "The", "--max-tokens", "1"]).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("num_beams = 4") && log.contains("bad_words_ids = [[7]]"), "{log}");
    assert!(!log.contains("typical_p") && !log.contains("token_healing"), "{log}");
}

#[test]
fn generate_takes_filters_and_stop_strings() {
    let model = chat_model();
    let greedy = generate(model.path(), &["The"]);
    for filter in ["--top-k=1", "--top-p=0", "--min-p=1"] {
        assert_eq!(generate(model.path(), &["The", "--temperature", "5", filter]), greedy);
    }
    let text = greedy["text"].as_str().unwrap();
    let (at, letter) = text.char_indices().find(|(_, letter)| letter.is_ascii_graphic()).unwrap();
    let stopped = generate(model.path(), &["The", &format!("--stop={letter}")]);
    assert!(stopped["text"] == text[..at] && stopped["finish_reason"] == "stop", "{stopped}");
    assert_fails(&mut on(model.path(), &["generate", "a", "--top-p", "2"]), "top_p is 2");
}

#[test]
fn chat_answers_each_line_and_clear_starts_again() {
    let model = chat_model();
    let first = format!("{}\n", generate(model.path(), &["Hi", "--chat"])["text"].as_str().unwrap());
    let chat = start_chat(model.path(), &["--max-tokens", "12"], "Hi\n\nHi\r\n/clear\nHi\n");
    let output = stdout(chat.wait_with_output().unwrap());
    let second = output.strip_prefix(first.as_str()).and_then(|rest| rest.strip_suffix(first.as_str()));
    assert!(second.is_some_and(|second| !second.is_empty() && second != first), "{output:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn an_interrupt_ends_a_chat_that_is_not_interactive() {
    use std::io::Read;
    use std::os::unix::process::ExitStatusExt;

    let model = chat_model();
    // A shell's background job ignores interrupts, and its children inherit that.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", env!("CARGO_BIN_EXE_burn-moe"), "chat", "--device", "cpu"]);
    command.args(["--temperature", "5", "--seed", "1", "--model"]).arg(model.path());
    let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"Hi\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", chat.id())]).status().unwrap().success());
    assert_eq!(chat.wait_with_output().unwrap().status.signal(), Some(2));
}

/// util-linux's `script` supplies the terminal.
#[cfg(target_os = "linux")]
#[test]
fn chat_on_a_terminal_survives_stray_bytes_and_interrupts_and_writes_only_answers() {
    use std::io::Read;
    use std::time::Duration;

    let model = chat_model();
    let answers = model.path().join("answers");
    let line = r#"exec "$PROGRAM" chat --device cpu --model "$MODEL" --temperature 5 --seed 1 > "$MODEL/answers""#;
    let mut command = Command::new("timeout");
    command.args(["120", "script", "-qefc", line, "/dev/null"]).envs([("SHELL", "/bin/sh"), ("TERM", "xterm")]);
    command.env("PROGRAM", env!("CARGO_BIN_EXE_burn-moe")).env("MODEL", model.path());
    let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keys, mut screen) = (chat.stdin.take().unwrap(), chat.stdout.take().unwrap());
    let mut exchange = |typed: &[u8], awaited: &str| {
        keys.write_all(typed).unwrap();
        let (mut shown, mut byte) = (Vec::new(), [0u8]);
        while !shown.ends_with(awaited.as_bytes()) {
            screen.read_exact(&mut byte).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&shown)));
            shown.extend(byte);
        }
    };
    exchange(b"", "> ");
    exchange(b"\xff", "not UTF-8");
    exchange(b"", "> ");
    exchange(b"Hi\r", "\n");
    while answers.metadata().unwrap().len() == 0 && chat.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    exchange(b"\x03\x03\x03", "> ");
    exchange(b"/exit\r", "\n");
    assert!(chat.wait().unwrap().success());
    assert!(!std::fs::read_to_string(answers).unwrap().contains("\x1b[?2004"));
}

#[test]
fn chat_keeps_commands_from_the_model_and_takes_several_lines() {
    let model = chat_model();
    std::fs::write(model.path().join("chat_template.jinja"), "{{ messages[-1].content }}").unwrap();
    let input = "/help\n/set temperature 1\n\"\"\"\r\n/exit\r\n  two\r\n\"\"\"\r\n//clear\n/usr/bin\n// a comment\n";
    let output = start_chat(model.path(), &["--max-tokens", "12"], input).wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(log.contains("/clear ") && log.contains("\"/set temperature 1\" is no command"), "{log}");
    let reply = |text| {
        let output = on(model.path(), &["generate", text, "--chat", "--max-tokens", "12"]).output().unwrap();
        stdout(output).trim().to_owned()
    };
    let words = |text: &str| text.split_whitespace().collect::<String>();
    assert_eq!(
        words(&stdout(output)),
        words(&["/exit\n  two", "/clear", "/usr/bin", "// a comment"].map(reply).concat())
    );
}

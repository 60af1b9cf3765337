//! Quoted figures are from transformers 5.27.1 on the fixtures, in F32.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{MODEL, assert_fails, burn_moe, stdout};

const ITEMS: [&str; 2] = [
    r#"{"context": "The router sends a", "choices": [" token", " vector to the experts", " layer"], "answer": 0}"#,
    r#"{"id": 1.5, "context": "and the layer adds", "choices": [" the vectors", " z"], "answer": 0}"#,
];

fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(file.path(), contents).unwrap();
    file
}

fn prompt() -> NamedTempFile {
    file(fs::read(format!("{MODEL}/prompt.txt")).unwrap())
}

fn eval(measure: &str, file: &NamedTempFile, more: &[&str]) -> Command {
    let mut command = burn_moe(&["eval", measure]);
    command.arg(file.path()).args(["--device", "cpu", "--dtype", "f32"]).args(more);
    if !more.contains(&"--model") {
        command.args(["--model", MODEL]);
    }
    command
}

fn run(measure: &str, file: &NamedTempFile, more: &[&str]) -> String {
    stdout(eval(measure, file, more).output().unwrap())
}

fn run_json(measure: &str, file: &NamedTempFile, more: &[&str]) -> Value {
    serde_json::from_str(&run(measure, file, &[more, &["--json"]].concat())).unwrap()
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    assert!((found.as_f64().unwrap() / expected - 1.0).abs() < 1e-3, "{found}, not {expected}");
}

#[test]
fn perplexity_states_its_windows_and_its_error() {
    let report = run_json("perplexity", &prompt(), &[]);
    assert_near(&report["perplexity"], 6697.03);
    assert_near(&report["standard_error"], 6697.03 * 0.3685);
    assert!(report["tokens"] == 39 && report["window"] == 512 && report["stride"] == 256, "{report}");

    let text = run("perplexity", &prompt(), &["--window", "16", "--stride", "6"]);
    let lines: Vec<String> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(lines[0].starts_with("perplexity ") && lines[0].contains(" ± "), "{text}");
    assert_eq!(lines[1..], ["tokens scored 39", "windows 5", "window 16", "stride 6"]);
}

#[test]
fn kl_takes_the_second_model_as_the_reference() {
    let report = run_json("kl", &prompt(), &["--against", "../tests/fixtures/granite_moe", "--threads", "1"]);
    assert_near(&report["kl"], 4.3396);
    assert_near(&report["standard_error"], 0.1517);
    assert_eq!(report["top1_agreement"].as_f64(), Some(0.0));
    assert_fails(&mut eval("kl", &prompt(), &["--against", "./absent"]), "./absent: no such folder");
}

#[test]
fn a_saved_reference_stands_for_its_model_and_an_importance_matrix_converts() {
    let scratch = tempfile::tempdir().unwrap();
    let [reference, matrix, model] = ["a", "b", "c"].map(|name| format!("{}/{name}.gguf", scratch.path().display()));
    run("reference", &prompt(), &["--model", "../tests/fixtures/granite_moe", "--out", &reference]);
    let report = run_json("kl", &prompt(), &["--against", &reference]);
    assert_near(&report["kl"], 4.3396);
    assert!(report["kl_median"].as_f64().unwrap() < report["kl_percentile_99"].as_f64().unwrap());
    assert_fails(&mut eval("imatrix", &prompt(), &["--out", &reference]), "already exists");
    assert_fails(&mut eval("imatrix", &prompt(), &["--out", &reference, "--force"]), "another kind of file");
    run("reference", &prompt(), &["--out", &reference, "--force"]);
    assert_fails(&mut eval("imatrix", &prompt(), &["--out", "imatrix.dat"]), "must end in .gguf");

    run("imatrix", &prompt(), &["--out", &matrix]);
    let convert =
        |matrix| burn_moe(&["convert", "--model", MODEL, "--type", "q3_k_m", "--out", &model, "--imatrix", matrix]);
    assert_fails(&mut convert(&reference), "not an importance matrix");
    stdout(convert(&matrix).output().unwrap());
}

#[test]
fn choice_reports_both_accuracies() {
    let report = run_json("choice", &file(ITEMS.join("\n")), &[]);
    assert_eq!(report["items"], 2);
    assert_near(&report["accuracy"], 0.5);
    assert_near(&report["normalized_accuracy"], 1.0);
    assert_near(&report["log_likelihoods"][1][0], -28.6756);
}

#[test]
fn choice_puts_a_space_before_each_choice_unless_told_otherwise() {
    let exported = file(r#"[{"ctx": "and the layer adds", "endings": ["the vectors", "z"], "label": "0"}]"#);
    assert_near(&run_json("choice", &exported, &[])["log_likelihoods"][0][0], -28.6756);
    let cut = file(r#"{"context": "and the layer adds", "choices": ["e vectors"], "answer": 0}"#);
    assert_near(&run_json("choice", &cut, &["--delimiter", " th"])["log_likelihoods"][0][0], -28.6756);
}

/// 100 MB in under 1 GB allows ten bytes for each byte of text.
#[cfg(target_os = "linux")]
#[test]
fn tokenising_takes_under_ten_times_the_text_in_memory() {
    use std::io::Read;
    use std::process::Stdio;

    let prompt = fs::read_to_string(format!("{MODEL}/prompt.txt")).unwrap();
    let peak = |bytes: usize| -> usize {
        let text = file(prompt.repeat(bytes / prompt.len()));
        let mut command = burn_moe(&["tokenize", "-", "--model", MODEL]);
        let mut child = command.stdin(text.reopen().unwrap()).stdout(Stdio::piped()).spawn().unwrap();
        // The ids do not fit the pipe, so the program is still there once it has begun to print them.
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        stdout(child.wait_with_output().unwrap());
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let (small, large) = (peak(1 << 20), peak(4 << 20));
    assert!(large < small + 10 * (3 << 20), "{small} bytes for 1 MiB of text, and {large} for 4 MiB");
}

#[test]
fn a_byte_order_mark_crlf_and_blank_lines_change_nothing() {
    let untidy = file(format!("\u{feff}{}\r\n\r\n \t\r\n{}\r\n\r\n", ITEMS[0], ITEMS[1]));
    assert_eq!(run_json("choice", &untidy, &[]), run_json("choice", &file(ITEMS.join("\n")), &[]));
    let (untidy, clean) = (file("\u{feff}\r\n \r\nThe router\r\n\r\nrests.\r\n\r\n"), file("The router\n\nrests."));
    assert_eq!(run_json("perplexity", &untidy, &[]), run_json("perplexity", &clean, &[]));
}

#[test]
fn a_bad_line_is_reported_by_number() {
    let long = json!({ "context": "1".repeat(39), "choices": ["1", "2"], "answer": 0 }).to_string();
    for (line, cause) in [
        ("{", "line 3: EOF while parsing an object at column 1"),
        (r#"{"context": "a", "choices": [" b"]}"#, "line 3: missing field `answer`"),
        (r#"{"context": "a", "choices": [" b", " c"], "answer": 2}"#, "line 3: the answer is 2, but there are 2"),
        (r#"{"context": "a", "choices": [" b", " c"], "answer": -1}"#, "line 3: `answer` is -1,"),
        (r#"{"context": "a", "choices": [" b", " c"], "answer": 0.5}"#, "line 3: `answer` is 0.5,"),
        (r#"{"context": "a", "choices": [" b", " c"], "answer": "1"}"#, r#"line 3: `answer` is "1","#),
        (r#"{"context": "a", "choices": [" b", ""], "answer": 0}"#, "line 3: the choice 1"),
        (long.as_str(), "line 3: the item has 41 tokens, more than the context of 32"),
    ] {
        let items = file(format!("{}\n\n{line}\n", ITEMS[0]));
        assert_fails(&mut eval("choice", &items, &["--context", "32"]), cause);
    }
    assert_fails(&mut eval("choice", &file("\n\n{"), &[]), "line 3: EOF");
    for measure in ["perplexity", "choice"] {
        assert_fails(&mut eval(measure, &file(""), &[]), "the file is empty");
        assert_fails(&mut eval(measure, &file(b"\xff\xfea\0"), &[]), "line 1 is not UTF-8");
    }
    assert_fails(&mut eval("perplexity", &prompt(), &["--window", "9", "--context", "8"]), "the context of 8");
    assert_fails(&mut eval("perplexity", &prompt(), &["--experts-svg", "absent/a.svg"]), "absent/a.svg");
}

#[test]
fn the_use_of_experts_is_a_table_a_list_or_an_image() {
    let image = file("");
    let report = run_json("perplexity", &prompt(), &["--experts", "--experts-svg", image.path().to_str().unwrap()]);
    assert_eq!(report["experts"][0]["layer"], 1);
    assert_eq!(report["experts"][0]["counts"], json!([2, 20, 9, 0, 3, 2, 1, 0, 1, 17, 15, 0, 1, 1, 5, 1]));
    assert!(fs::read_to_string(image.path()).unwrap().contains("layer 1, expert 9: 17 tokens"));

    let table = run("perplexity", &prompt(), &["--experts"]);
    assert_eq!(table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>(), ["1", "16", "3", "0.727", "4.10"]);
    let dense = run("perplexity", &prompt(), &["--experts", "--model", "../tests/fixtures/qwen3"]);
    assert!(dense.ends_with("the model has no experts\n"), "{dense}");
}

#[test]
fn the_image_never_replaces_the_input() {
    let input = file(ITEMS[0]);
    for measure in ["perplexity", "choice"] {
        assert_fails(&mut eval(measure, &input, &["--experts-svg", input.path().to_str().unwrap()]), "is being read");
    }
    assert_eq!(fs::read_to_string(input.path()).unwrap(), ITEMS[0]);
}

#[cfg(unix)]
#[test]
fn choice_reads_a_pipe() {
    use std::io::Write;
    use std::process::Stdio;

    let mut command = burn_moe(&["eval", "choice", "/dev/stdin", "--json", "--device", "cpu", "--model", MODEL]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(ITEMS.join("\n").as_bytes()).unwrap();
    let report: Value = serde_json::from_str(&stdout(child.wait_with_output().unwrap())).unwrap();
    assert_eq!(report["items"], 2);
}

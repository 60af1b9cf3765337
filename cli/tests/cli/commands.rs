use std::fs;
use std::process::{Command, Stdio};

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::{MODEL, assert_fails, burn_moe, stdout};

fn on_fixture(arguments: &[&str]) -> Command {
    burn_moe(&[arguments, &["--model", MODEL, "--device", "cpu"]].concat())
}

fn run(arguments: &[&str]) -> String {
    stdout(on_fixture(arguments).output().unwrap())
}

fn run_json(arguments: &[&str]) -> Value {
    serde_json::from_str(&run(arguments)).unwrap()
}

fn reference(name: &str) -> Vec<u8> {
    let file = fs::read(format!("{MODEL}/reference.safetensors")).unwrap();
    SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().to_vec()
}

fn reference_ids(name: &str) -> Vec<i64> {
    reference(name).as_chunks().0.iter().map(|&id| i64::from_le_bytes(id)).collect()
}

fn prompt() -> String {
    fs::read_to_string(format!("{MODEL}/prompt.txt")).unwrap()
}

#[test]
fn generate_streams_the_text_that_it_reports_as_json() {
    let reply = run_json(&["generate", &prompt(), "--max-tokens", "12", "--json"]);
    assert_eq!(reply["prompt_ids"], json!(reference_ids("input_ids")));
    assert_eq!(reply["ids"], json!(reference_ids("greedy_ids")));
    assert_eq!(reply["finish_reason"], "length");
    assert_eq!(run(&["generate", &prompt(), "--max-tokens", "12"]), format!("{}\n", reply["text"].as_str().unwrap()));
}

#[test]
fn generate_samples_by_its_seed() {
    let sampled = |seed| run(&["generate", "a", "--max-tokens", "12", "--temperature", "1", "--seed", seed, "--json"]);
    assert_eq!(sampled("1"), sampled("1"));
    assert_ne!(sampled("1"), sampled("2"));
}

#[test]
fn generate_follows_a_schema_as_an_editor_saves_it_or_a_regex() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let with_schema = ["generate", "a", "--json-schema", file.path().to_str().unwrap()];
    fs::write(&file, "\u{feff}{\r\n\"const\": \"é\"\r\n}\r\n").unwrap();
    assert_eq!(run(&with_schema), "\"é\"\n");
    fs::write(&file, r#"{"uniqueItems": true}"#).unwrap();
    assert_fails(&mut on_fixture(&with_schema), "uniqueItems");
    assert_eq!(run(&["generate", "a", "--regex", "-x{3}"]), "-xxx\n");
}

#[test]
fn a_closed_pipe_ends_generate_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = on_fixture(&["generate", "a"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), crate::messages(&output).as_str()), (Some(0), ""));
}

#[test]
fn tokenize_needs_no_weights_and_reads_standard_input() {
    let folder = tempfile::tempdir().unwrap();
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(format!("{MODEL}/tokenizer.json")).unwrap()).unwrap();
    let (start, text) = (
        json!({ "SpecialToken": { "id": "start", "type_id": 0 } }),
        json!({ "Sequence": { "id": "A", "type_id": 0 } }),
    );
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": [start, text], "pair": [text],
        "special_tokens": { "start": { "id": "start", "ids": [298], "tokens": ["<|endoftext|>"] } },
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();

    let tokenize = |flags: &[&str]| {
        let input = Stdio::from(fs::File::open(format!("{MODEL}/prompt.txt")).unwrap());
        let output = burn_moe(&["tokenize", "-", "--model"]).arg(folder.path()).args(flags).stdin(input).output();
        serde_json::from_str::<Vec<i64>>(&stdout(output.unwrap())).unwrap()
    };
    assert_eq!(tokenize(&["--no-special"]), reference_ids("input_ids"));
    assert_eq!(tokenize(&[]), [vec![298], reference_ids("input_ids")].concat());
}

#[test]
fn logits_writes_what_transformers_gives() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("logits.safetensors");
    let ids = reference_ids("input_ids").iter().map(i64::to_string).collect::<Vec<_>>().join(",");
    for flags in
        [&[][..], &["--step", "7", "--ops", "composable"], &["--step", "1", "--ops", "native", "--threads", "1"]]
    {
        run(&[&["logits", "--ids", &ids, "--dtype", "f32", "--out", out.to_str().unwrap()], flags].concat());
        let file = fs::read(&out).unwrap();
        let found = SafeTensors::deserialize(&file).unwrap().tensor("logits").unwrap();
        assert_eq!(found.shape(), [1, 40, 323]);
        for (&found, &expected) in found.data().as_chunks().0.iter().zip(reference("logits").as_chunks().0) {
            assert!((f32::from_le_bytes(found) - f32::from_le_bytes(expected)).abs() < 1e-3, "{flags:?}");
        }
    }
}

#[test]
fn bench_reports_each_test() {
    let report = run_json(&["bench", "-p", "8,16", "-n", "4", "--depth", "3", "--sequences", "2", "--json"]);
    let rows = report.as_array().unwrap();
    assert_eq!(rows.iter().map(|row| row["test"].as_str().unwrap()).collect::<Vec<_>>(), ["pp8", "pp16", "tg4"]);
    assert!(rows.iter().all(|row| row["tokens_per_second"].as_f64().unwrap() > 0.0));
    assert_eq!(run_json(&["bench", "-p", "4096", "-n", "0", "-r", "1", "--json"])[0]["test"], "pp4096");
    let sampled = run_json(&["bench", "-p", "0", "-n", "4", "--top-k", "20", "--presence-penalty", "1.5", "--json"]);
    assert_eq!(sampled[0]["test"], "tg4");
    assert_fails(&mut on_fixture(&["bench", "--top-p", "2"]), "top_p is 2");
}

#[test]
fn selftest_checks_the_cpu_code() {
    let report = stdout(burn_moe(&["selftest", "--device", "cpu", "--no-speed"]).output().unwrap());
    assert!(report.lines().any(|line| line.starts_with("experts") && line.matches(" ok ").count() == 3), "{report}");
}

#[test]
fn a_failure_is_one_line_that_names_its_cause() {
    assert_fails(
        &mut burn_moe(&["generate", "a", "--device", "cpu", "--model", "./absent"]),
        "./absent: no such folder",
    );
    assert_fails(&mut burn_moe(&["generate", "a", "--device", "cpu", "--model", "src"]), "tokenizer.json");
    assert_fails(&mut burn_moe(&["inspect", "--device", "cpu", "--model", "src"]), "config.json");
    assert_fails(&mut burn_moe(&["generate", "a", "--device", "cpu", "--model", "Cargo.toml"]), "not a GGUF file");
    for gpu in ["rocm:99", "cuda:99", "vulkan:99"] {
        assert_fails(
            &mut burn_moe(&["generate", "a", "--model", MODEL, "--device", gpu]),
            &format!("cannot use {gpu}: "),
        );
    }
    assert_fails(&mut on_fixture(&["generate", ""]), "the prompt is empty");
    assert_fails(&mut on_fixture(&["generate", "a", "--temperature", "-1"]), "the temperature is -1");
    assert_fails(&mut on_fixture(&["logits", "--ids", "1,323", "--out", "unwritten"]), "the token id 323");
    assert_fails(&mut on_fixture(&["logits", "--ids", "1,2", "--context", "1", "--out", "unwritten"]), "context of 1");
    assert_fails(&mut on_fixture(&["logits", "--ids", "1", "--out", "absent/logits"]), "absent/logits");
}

#[test]
fn a_tokenizer_that_contradicts_itself_is_one_error() {
    let special =
        json!([{ "SpecialToken": { "id": "absent", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let edits = [
        (
            "/post_processor",
            json!({ "type": "TemplateProcessing", "single": special, "pair": special, "special_tokens": {} }),
        ),
        ("/model", json!({ "type": "BPE", "vocab": { "a": 0, "b": 1 }, "merges": [["a", "b"]] })),
        ("/normalizer", json!({ "type": "Precompiled", "precompiled_charsmap": "AAAA" })),
    ];
    for (path, value) in edits {
        let (folder, file) = (tempfile::tempdir().unwrap(), fs::read(format!("{MODEL}/tokenizer.json")).unwrap());
        let mut tokenizer: Value = serde_json::from_slice(&file).unwrap();
        *tokenizer.pointer_mut(path).unwrap() = value;
        fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        let mut command = burn_moe(&["tokenize", "ab", "--model"]);
        assert_fails(command.arg(folder.path()).env_remove("RUST_BACKTRACE"), "tokenizer.json");
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for arguments in [
        &["generate"][..],
        &["generate", "a", "--device", "tpu"],
        &["generate", "a", "--cpu-experts", "some"],
        &["logits", "--ids", "1,x", "--out", "o"],
    ] {
        assert_eq!(burn_moe(arguments).output().unwrap().status.code(), Some(2), "{arguments:?}");
    }
}

#[test]
fn inspect_prints_the_plan_and_a_limit_refuses_a_model() {
    let model = ["--model", "../tests/fixtures/quantised/gptq", "--device", "cpu"];
    let inspect = |more: &[&str]| stdout(burn_moe(&["inspect"]).args(model).args(more).output().unwrap());
    let report: serde_json::Value = serde_json::from_str(&inspect(&["--json", "--context", "8"])).unwrap();
    let (tensors, bytes) = (report["tensors"].as_array().unwrap(), |key: &str| report[key].as_u64().unwrap());
    assert_eq!(tensors.iter().map(|tensor| tensor["bytes"].as_u64().unwrap()).sum::<u64>(), bytes("weight_bytes"));
    assert_eq!(bytes("weight_bytes") + bytes("state_bytes") + bytes("scratch_bytes"), bytes("total_bytes"));
    assert!(report["architecture"] == "qwen3_5_moe" && report["fits"] == true);
    assert!(
        tensors
            .iter()
            .any(|it| it["encoding"] == "INT4_G32" && it["residency"] == "keep" && it["implementation"] == "cpu")
    );
    assert!(inspect(&["--residency", "expand"]).contains("expand to F32"));

    assert!(inspect(&["--json", "--memory-limit", "0.1MiB"]).contains(r#""fits":false"#));
    assert_fails(burn_moe(&["bench", "--memory-limit", "100KiB"]).args(model), "the limit is 100.0 KiB");
}

#[test]
fn a_gguf_file_generates_what_its_folder_does() {
    let generate = |model| {
        stdout(burn_moe(&["generate", "The three", "--json", "--max-tokens", "6", "--model", model]).output().unwrap())
    };
    assert_eq!(generate("../tests/fixtures/granite_moe/model.gguf"), generate("../tests/fixtures/granite_moe"));
}

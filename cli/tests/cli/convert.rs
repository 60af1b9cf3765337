use crate::{MODEL, assert_fails, burn_moe, chat_model, stdout};

fn greedy(model: &str) -> String {
    let arguments = ["generate", "The", "--temperature", "0", "--max-tokens", "8", "--dtype", "f32", "--json"];
    let json = stdout(burn_moe(&arguments).args(["--device", "cpu", "--model", model]).output().unwrap());
    serde_json::from_str::<serde_json::Value>(&json).unwrap()["ids"].to_string()
}

#[test]
fn a_model_goes_to_gguf_and_back_and_writes_the_same_text() {
    let scratch = tempfile::tempdir().unwrap();
    let [file, folder] = ["a model.gguf", "back"].map(|name| scratch.path().join(name).display().to_string());
    for (source, out) in [(MODEL, file.as_str()), (file.as_str(), folder.as_str())] {
        let mut command = burn_moe(&["convert", "--model", source, "--out", out, "--type", "BF16"]);
        assert!(stdout(command.output().unwrap()).starts_with(out));
        assert_eq!(greedy(out), greedy(MODEL));
        assert_fails(&mut command, "already exists; use --force");
        stdout(command.arg("--force").output().unwrap());
    }
}

#[test]
fn a_wrong_type_or_place_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    let convert = |out: &str, kind: &str| {
        let mut command = burn_moe(&["convert", "--model", MODEL, "--type", kind, "--out"]);
        command.arg(scratch.path().join(out));
        command
    };
    assert_fails(&mut convert("folder", "q4_k_m"), "cannot hold q4_k_m");
    assert_fails(&mut convert("absent/a.gguf", "f16"), "absent");
    assert_fails(&mut convert("a.safetensors", "f16"), "the output is a folder");
    assert_fails(&mut convert("a.gguf/", "f16"), "calls for a GGUF file");
    let output = convert("a.gguf", "q3").output().unwrap();
    assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("q4_k_m"));
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    stdout(convert("new/.", "f16").output().unwrap());
    assert!(scratch.path().join("new/config.json").is_file());
}

#[test]
fn gguf_warns_of_just_the_defaults_that_other_programs_lose() {
    let model = chat_model();
    // 298 is `<|endoftext|>`, which ends a text by its name.
    let generation = r#"{"eos_token_id": [1, 2, 3, 4, 298], "presence_penalty": 1.5, "frequency_penalty": 0}"#;
    std::fs::write(model.path().join("generation_config.json"), generation).unwrap();
    let mut command = burn_moe(&["convert", "--type", "f32", "--model"]);
    let output = command.arg(model.path()).arg("--out").arg(model.path().join("a.gguf")).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("presence_penalty") && !log.contains("frequency_penalty"), "{log}");
    assert!(log.contains("so [4] will end a text only in burn-moe"), "{log}");
}

#[test]
fn a_file_that_llama_cpp_would_misread_is_written_only_on_request() {
    let model = chat_model();
    let path = model.path().join("tokenizer.json");
    let mut tokenizer: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    tokenizer["added_tokens"][1]["lstrip"] = true.into();
    std::fs::write(path, tokenizer.to_string()).unwrap();

    let out = model.path().join("a.gguf");
    let mut command = burn_moe(&["convert", "--type", "f32", "--model"]);
    command.arg(model.path()).arg("--out").arg(&out);
    assert_fails(&mut command, "use --burn-moe-only");
    assert!(!out.exists());
    stdout(command.arg("--burn-moe-only").output().unwrap());
    let ids = burn_moe(&["tokenize", "  <|im_end|>", "--model"]).arg(&out).output().unwrap();
    assert_eq!(stdout(ids), "[299]\n");
}

/// A limit on the size of files stops the program midway: by a failed write if it ignores the signal, as on a full
/// disk, and else by killing it.
#[cfg(unix)]
#[test]
fn a_full_disk_or_a_kill_leaves_the_old_file_as_it_was() {
    for (trap, killed) in [("trap '' XFSZ;", false), ("", true)] {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path().join("a.gguf");
        std::fs::write(&out, "old").unwrap();
        let mut command = std::process::Command::new("sh");
        command.args(["-c", &format!("{trap} ulimit -c 0; ulimit -f 100; exec \"$@\""), "sh"]);
        command.args([env!("CARGO_BIN_EXE_burn-moe"), "convert", "--model", "../tests/fixtures/granite_moe"]);
        command.args(["--device", "cpu", "--type", "f32", "--force", "--out"]).arg(&out);
        if killed {
            assert!(!command.output().unwrap().status.success());
        } else {
            assert_fails(&mut command, "a.gguf: File too large");
            assert_eq!(scratch.path().read_dir().unwrap().count(), 1);
        }
        assert_eq!(std::fs::read(&out).unwrap(), b"old");
    }
}

#[test]
fn an_adapter_is_applied_or_merged_and_ranked_experts_are_kept() {
    const BASE: &str = "../tests/fixtures/qwen3_5_moe";
    let scratch = tempfile::tempdir().unwrap();
    let [text, kept, out] = ["text", "kept.json", "out"].map(|name| scratch.path().join(name).display().to_string());
    let run = |arguments: &[&str]| stdout(burn_moe(arguments).args(["--device", "cpu", "-m", BASE]).output().unwrap());
    let lora = ["--lora", "../tests/fixtures/training/qwen3_5_moe"];

    let adapted = run(&[&["generate", "The", "--temperature", "0", "--max-tokens", "8", "--json"][..], &lora].concat());
    run(&[&["convert", "--out", &out, "--type", "f32"][..], &lora].concat());
    assert!(adapted.contains(&greedy(&out)) && greedy(&out) != greedy(BASE), "{adapted}");

    std::fs::write(&text, "The router sends a token to the experts.").unwrap();
    let best = run(&["eval", "rank", &text, "--keep", "5", "--by", "use"]);
    std::fs::write(&kept, format!("\u{feff}{best}\r\n")).unwrap();
    run(&["convert", "--out", &out, "--type", "f32", "--keep-experts", &kept, "--force"]);
    assert!(std::fs::read_to_string(format!("{out}/config.json")).unwrap().contains("\"num_experts\": 5"));
    assert_fails(&mut burn_moe(&["eval", "rank", &text, "--keep", "9", "-m", BASE]), "cannot keep 9 of 8 experts");
}

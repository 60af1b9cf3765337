use crate::{MODEL, assert_fails, burn_moe, stdout};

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
    let output = convert("a.gguf", "q3").output().unwrap();
    assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("q4_k_m"));
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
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

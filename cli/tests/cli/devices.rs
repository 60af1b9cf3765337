//! Listing devices, and saying which one was taken. `.ci/amd-machines` has the cases that need an AMD GPU.

use serde_json::Value;

use crate::{MODEL, burn_moe, stdout};

#[test]
fn every_interface_and_the_cpu_are_listed() {
    let rows: Vec<Value> = serde_json::from_str(&stdout(burn_moe(&["devices", "--json"]).output().unwrap())).unwrap();
    for api in ["rocm", "cuda", "vulkan"] {
        let row = rows.iter().find(|row| row["device"].as_str().unwrap().starts_with(api)).unwrap();
        assert!(row["name"].is_string() || row["problem"].is_string(), "{row}");
    }
    let cpu = rows.last().unwrap();
    assert_eq!(cpu["device"], "cpu");
    assert!((1..=cpu["total_bytes"].as_u64().unwrap()).contains(&cpu["free_bytes"].as_u64().unwrap()));

    let text = stdout(burn_moe(&["devices"]).output().unwrap());
    assert!(text.starts_with("device ") && text.contains("\ncpu "), "{text}");
    let advice = "cannot use rocm: this build does not support it; build with `--features rocm`";
    assert_eq!(text.contains(advice), !cfg!(feature = "rocm"), "{text}");
}

#[test]
fn commands_say_which_device_they_took() {
    let commands: [&[&str]; 3] =
        [&["generate", "a", "--max-tokens", "1"], &["inspect"], &["eval", "perplexity", "../LICENSE-MIT"]];
    for command in commands {
        let output = burn_moe(command).args(["--model", MODEL, "--device", "cpu"]).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            log.lines().filter(|line| line.starts_with("device: ")).collect::<Vec<_>>(),
            ["device: cpu"],
            "{log}"
        );
    }
}

//! Model files that change under the running program.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::{burn_moe, chat_model};

#[test]
fn a_truncated_model_ends_a_chat_with_its_name() {
    let model = chat_model();
    let weights = model.path().join("model.safetensors");
    let mut command = burn_moe(&["chat", "--max-tokens", "2", "--device", "cpu", "--model"]);
    command.arg(model.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    writeln!(input, "Hi").unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

    File::create(&weights).unwrap();
    // If the first reply had more lines, the program may have ended already.
    let _ = writeln!(input, "And now?");
    drop(input);
    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(log.contains(&format!("error: {}: the file changed", weights.display())), "{log}");
    assert_eq!(output.status.code(), Some(1));
}

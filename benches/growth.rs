//! Whether memory stays flat.
//!
//! `cargo bench --bench growth -- MODEL [DEVICE]` prints the host's and the device's memory while it decodes 10,000
//! tokens, and while it loads and drops the model 100 times.

use std::error::Error;

use burn::tensor::Device;
use burn_moe::{DeviceChoice, LoadOptions, Logits, Model, Session};

const TOKENS: usize = 10_000;
const LOADS: usize = 100;
const REPORTS: usize = 5;

fn report(what: &str, device: &Device) {
    // Mapped files are left out. Only Linux has this file.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let host = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).map_or("unknown", str::trim);
    let reserved = device.memory_pool_usage().map_or(0, |usage| usage.bytes_reserved >> 10);
    println!("{what:<14} host {host:>12}    device {reserved:>9} kB");
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let path = arguments.next().unwrap_or("tests/fixtures/qwen3_5_moe".into());
    let device = arguments.next().map_or(Ok(DeviceChoice::Auto), |name| name.parse())?.open()?;
    let options = LoadOptions::new(&device);

    let model = Model::load(&path, &options)?;
    let context = model.max_context().min(TOKENS);
    let (mut session, mut next, mut done) = (Session::new(&model, 1, context)?, 1, 0);
    while done < TOKENS {
        if session.length(0)? == context {
            session.reset(0)?;
        }
        for id in session.feed_greedy(&[(0, &[next])], TOKENS - done)?.remove(0) {
            (next, done) = (id?, done + 1);
            if done % (TOKENS / REPORTS) == 0 {
                report(&format!("{done} tokens"), &device);
            }
        }
    }
    drop(session);
    drop(model);

    for loads in 1..=LOADS {
        Session::new(&Model::load(&path, &options)?, 1, context)?.feed(&[(0, &[1])], Logits::Last)?;
        if loads % (LOADS / REPORTS) == 0 {
            report(&format!("{loads} loads"), &device);
        }
    }
    Ok(())
}

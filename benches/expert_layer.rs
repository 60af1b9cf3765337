//! Times one expert layer with BF16 activations, from tokens, ids and route weights to the combined output.
//!
//! `cargo bench --features cuda-cpp --bench expert_layer -- [DEVICE] [direct|tiled] [SHAPE] [ENCODING...] [TOKENS...]`
//!
//! An encoding is `BF16` (the default), `INT4`, `INT8`, or a GGML type such as `Q4_K`.
//!
//! Routing is uniform. Four sets of weights take turns, so that none stays in a cache. Each figure is
//! the median over replays of a graph of eight calls; on the CPU, which has no graphs, the calls are rerun.

use std::error::Error;
use std::time::Instant;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Distribution, Int, Tensor, capture};
use burn_moe::DeviceChoice;
use burn_moe_rocm::{Encoding, Experts, Integers, Ops, Policy, Router, Schedule, Weight};

const HIDDEN: usize = 2048;
/// Name, experts, chosen experts, width.
const SHAPES: [(&str, usize, usize, usize); 3] =
    [("qwen3.5-35b-a3b", 256, 8, 512), ("qwen3-30b-a3b", 128, 8, 768), ("deepseek-v2-lite", 64, 6, 1408)];
const TOKENS: [usize; 5] = [1, 8, 64, 512, 4096];
const CALLS: usize = 8;

fn normal<const D: usize>(shape: [usize; D], deviation: f64, device: &Device) -> Tensor<D> {
    Tensor::<D>::random(shape, Distribution::Normal(0.0, deviation), device).cast(DType::BF16)
}

fn encoding(name: &str) -> Option<Encoding> {
    let integers = |bits| Some(Encoding::Integers(Integers::new(bits, 128, DType::F16).with_zeros(true)));
    match name {
        "INT4" => integers(4),
        "INT8" => integers(8),
        _ => Encoding::BLOCKS.iter().chain(&[Encoding::Bf16]).copied().find(|encoding| encoding.to_string() == name),
    }
}

/// Packed weights are random words, with the bits cleared that could make a scale infinite.
fn stack(encoding: Encoding, shape: [usize; 3], device: &Device) -> Result<Weight, Box<dyn Error>> {
    if encoding == Encoding::Bf16 {
        return Ok(Weight::stack(Param::from_tensor(normal(shape, 0.02, device)), DType::BF16));
    }
    let count = [encoding.bytes(shape)? as usize / 4];
    let words = Tensor::<1, Int>::random(count, Distribution::Uniform(0.0, 2e9), (device, DType::I32));
    Ok(Weight::packed(
        Param::initialized(ParamId::new(), words.bitwise_and_scalar(0x1f5f_1f5f)),
        encoding,
        shape,
        DType::BF16,
    ))
}

fn microseconds(
    ops: Ops,
    sets: &[Experts],
    [tokens, experts, top_k]: [usize; 3],
    device: &Device,
) -> Result<f64, Box<dyn Error>> {
    let mut inputs = Vec::new();
    for _ in 0..CALLS {
        let logits = Tensor::random([tokens, experts], Distribution::Normal(0.0, 1.0), device);
        inputs.push((normal([tokens, HIDDEN], 1.0, device), ops.route(logits, Router::top(top_k))?));
    }
    let calls = || inputs.iter().zip(sets.iter().cycle()).map(|((x, routes), set)| ops.experts(x.clone(), set, routes));
    // A failed allocation shows only when a result is read.
    for output in calls() {
        output?.try_into_data()?;
    }
    let mut graph = capture(device, || calls().collect::<Result<Vec<_>, _>>());
    graph.output().as_ref().map_err(Clone::clone)?;

    // The host's clock also sees each wait for the device, so several replays share one.
    let (samples, replays) = if graph.is_hardware() { (12, if tokens < 64 { 16 } else { 2 }) } else { (3, 1) };
    let mut times = Vec::new();
    for _ in 0..samples {
        let start = Instant::now();
        for _ in 0..replays {
            // SAFETY: the inputs and the weights outlive the graph, and only this thread uses them.
            unsafe { graph.replay() };
        }
        device.sync()?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / (replays * CALLS) as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[samples / 2])
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut choice, mut ops) = (DeviceChoice::Auto, Ops::new(Policy::Native).relaxed());
    let (mut shapes, mut encodings, mut counts) = (SHAPES.to_vec(), Vec::new(), Vec::new());
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--bench" => {}
            "direct" => ops = ops.with_schedule(Schedule::Direct),
            "tiled" => ops = ops.with_schedule(Schedule::Tiled),
            name if SHAPES.iter().any(|shape| shape.0 == name) => shapes.retain(|shape| shape.0 == name),
            other => match (encoding(other), other.parse::<usize>()) {
                (Some(encoding), _) => encodings.push(encoding),
                (_, Ok(tokens)) => counts.push(tokens),
                _ => choice = other.parse()?,
            },
        }
    }
    let device = choice.open()?;
    println!("{device:?}");
    for &encoding in if encodings.is_empty() { &[Encoding::Bf16] } else { &encodings[..] } {
        // The K types cannot hold DeepSeek's rows.
        for (name, experts, top_k, width) in shapes.iter().copied().filter(|it| encoding.bytes([1, 1, it.3]).is_ok()) {
            let set = |_| {
                let gate_up = stack(encoding, [experts, 2 * width, HIDDEN], &device)?;
                stack(encoding, [experts, HIDDEN, width], &device).map(|down| Experts::fused(gate_up, down))
            };
            let sets = (0..4).map(set).collect::<Result<Vec<_>, _>>()?;
            for &tokens in if counts.is_empty() { &TOKENS } else { &counts[..] } {
                let time = microseconds(ops, &sets, [tokens, experts, top_k], &device)?;
                println!("{name} {encoding} tokens={tokens} {time:.1}us");
            }
        }
    }
    Ok(())
}

//! The numerical contract, written out in F64. It shares no code with the crate.

use burn::tensor::DType;
use half::{bf16, f16};

pub fn round(x: f64, dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => bf16::from_f32(x as f32).to_f64(),
        DType::F16 => f16::from_f32(x as f32).to_f64(),
        DType::F32 => f64::from(x as f32),
        _ => x,
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter().map(|score| (score - largest).exp() / total).collect()
}

/// `r(x·Wᵀ)`, with the weights rounded first.
pub fn linear(x: &[f64], weight: &[f64], depth: usize, dtype: DType) -> Vec<f64> {
    let weight: Vec<f64> = weight.iter().map(|&value| round(value, dtype)).collect();
    x.chunks(depth).flat_map(|x| weight.chunks(depth).map(move |row| round(dot(x, row), dtype))).collect()
}

/// A place where the contract rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Weights,
    Gate,
    Up,
    Silu,
    Product,
    Down,
}

#[derive(Clone)]
pub struct Layer {
    /// `[experts, width, hidden]`.
    pub shape: [usize; 3],
    pub gate: Vec<f64>,
    pub up: Vec<f64>,
    pub down: Vec<f64>,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub x: &'a [f64],
    pub ids: &'a [i64],
    pub weights: &'a [f64],
    pub dtype: DType,
    pub on_input: bool,
    /// A rounding to leave out, to show that a test would notice.
    pub without: Option<Step>,
}

impl<'a> Call<'a> {
    pub fn new(x: &'a [f64], ids: &'a [i64], weights: &'a [f64], dtype: DType) -> Self {
        Self { x, ids, weights, dtype, on_input: false, without: None }
    }
}

impl Layer {
    pub fn forward(&self, call: Call) -> Vec<f64> {
        let [experts, width, hidden] = self.shape;
        let top_k = call.ids.len() / (call.x.len() / hidden);
        let r = |step, x| if call.without == Some(step) { x } else { round(x, call.dtype) };
        let stacks = [&self.gate, &self.up, &self.down];
        let [gate, up, down] =
            stacks.map(|stack| stack.iter().map(|&value| r(Step::Weights, value)).collect::<Vec<_>>());

        let mut out = vec![0.0; call.x.len()];
        for (route, (&id, &w)) in call.ids.iter().zip(call.weights).enumerate() {
            if !(0..experts as i64).contains(&id) {
                continue;
            }
            let (token, start) = (route / top_k * hidden, id as usize * width * hidden);
            let (x, (before, after)) = (&call.x[token..][..hidden], if call.on_input { (w, 1.0) } else { (1.0, w) });
            let a: Vec<f64> = (0..width)
                .map(|row| {
                    let g = r(Step::Gate, dot(x, &gate[start + row * hidden..]) * before);
                    let u = r(Step::Up, dot(x, &up[start + row * hidden..]) * before);
                    r(Step::Product, r(Step::Silu, g / (1.0 + (-g).exp())) * u)
                })
                .collect();
            for (row, out) in out[token..][..hidden].iter_mut().enumerate() {
                *out += r(Step::Down, dot(&a, &down[start + row * width..]) * after);
            }
        }
        out.into_iter().map(|sum| round(sum, call.dtype)).collect()
    }
}

pub fn rms_norm(row: &[f64], gain: &[f64], epsilon: f64, dtype: DType) -> Vec<f64> {
    let root = (dot(row, row) / row.len() as f64 + epsilon).sqrt();
    row.iter().zip(gain).map(|(x, gain)| round(x / root * gain, dtype)).collect()
}

//! The causal convolution and the delta rule.
//!
//! The delta rule stays recurrent for prompts too: a head's state fits the L2 cache, and regrouping
//! into chunks would only add arithmetic.

use burn_flex::FlexTensor;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::decode::{Decoder, F32};
use super::simd;
use super::tensor::{floats, store_at, window};
use crate::extension::{Delta, Run};

/// The causal depthwise convolution and SiLU of `x`, `[tokens, channels]`. `taps` and each slot of `state` are rows of
/// `channels` values, and a slot has one row fewer.
pub fn causal_conv(x: &[f32], taps: &[f32], state: &mut FlexTensor, runs: &[Run], channels: usize) -> Vec<f32> {
    let size = taps.len() - channels;
    let mut out = vec![0.0; x.len()];
    for run in runs {
        let rows = run.first * channels..(run.first + run.count) * channels;
        let mut inputs =
            if run.position == 0 { vec![0.0; size] } else { floats(&window(state, run.slot * size, size)).into() };
        inputs.extend_from_slice(&x[rows.clone()]);
        out[rows].par_chunks_mut(channels).enumerate().with_min_len(8).for_each(|(token, out)| {
            for (tap, input) in taps.chunks(channels).zip(inputs[token * channels..].chunks(channels)) {
                out.iter_mut().zip(tap.iter().zip(input)).for_each(|(out, (tap, input))| *out += tap * input);
            }
            simd::silu(out);
        });
        if run.kept > 0 {
            store_at(state, run.slot * size, &inputs[inputs.len() - size..]);
        }
    }
    out
}

pub struct DeltaInputs<'a> {
    pub qkv: &'a [f32],
    pub a: &'a [f32],
    pub b: &'a [f32],
    pub rate: &'a [f32],
    pub bias: &'a [f32],
}

/// The gated delta rule, with one task for each run and head. Updates `state`, and returns `[tokens, heads · width]`.
pub fn delta_rule(inputs: &DeltaInputs, state: &mut FlexTensor, runs: &[Run], call: Delta) -> Vec<f32> {
    let [_, heads, width, key_width] = call.state;
    let channels = inputs.qkv.len() / call.pass.tokens;
    let mut out = vec![0.0; call.pass.tokens * heads * width];
    let mut outs: Vec<_> = out.chunks_mut(width).map(Some).collect();
    let mut states: Vec<_> = state.storage_mut::<f32>().chunks_mut(width * key_width).map(Some).collect();
    let mut tasks = Vec::new();
    for (run, head) in runs.iter().flat_map(|run| (0..heads).map(move |head| (run, head))) {
        let outs: Vec<_> =
            (run.first..run.first + run.count).filter_map(|token| outs[token * heads + head].take()).collect();
        tasks.extend(states[run.slot * heads + head].take().map(|state| (run, head, state, outs)));
    }

    tasks.into_par_iter().for_each(|(run, head, state, outs)| {
        let mut copy = (run.kept == 0).then(|| state.to_vec());
        let state = copy.as_deref_mut().unwrap_or(state);
        if run.position == 0 {
            state.fill(0.0);
        }
        let keys = call.key_heads * key_width;
        let key_head = head / call.sharing.run(heads, call.key_heads) % call.key_heads;
        for (token, out) in (run.first..).zip(outs) {
            let row = &inputs.qkv[token * channels..];
            let [q, k] = [0, keys].map(|start| &row[start + key_head * key_width..][..key_width]);
            let inverse_norm = |x| (simd::sum_of_squares(x) + 1e-6).sqrt().recip();
            let shifted = inputs.a[token * heads + head] + inputs.bias[head];
            pulp::Arch::new().dispatch(Step {
                state,
                q,
                k,
                v: &row[2 * keys + head * width..][..width],
                q_scale: inverse_norm(q) / (key_width as f32).sqrt(),
                k_scale: inverse_norm(k),
                decay: (inputs.rate[head] * (shifted.max(0.0) + (-shifted.abs()).exp().ln_1p())).exp(),
                beta: (1.0 + (-inputs.b[token * heads + head]).exp()).recip(),
                out,
            });
        }
    });
    out
}

/// One token of one head. The state has a row for each value.
struct Step<'a> {
    state: &'a mut [f32],
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    q_scale: f32,
    k_scale: f32,
    decay: f32,
    beta: f32,
    out: &'a mut [f32],
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (S::as_simd_f32s(a), S::as_simd_f32s(b));
    let mut sum = simd.splat_f32s(0.0);
    if !a_rest.is_empty() {
        sum = simd.mul_f32s(F32::decode_partial(simd, a_rest), F32::decode_partial(simd, b_rest));
    }
    for (&a, &b) in a.iter().zip(b) {
        sum = simd.mul_add_e_f32s(a, b, sum);
    }
    simd.reduce_sum_f32s(sum)
}

impl WithSimd for Step<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { state, q, k, v, q_scale, k_scale, decay, beta, out } = self;
        // Both products are with the state before the update, so that neither waits for the other.
        let overlap = dot(simd, q, k);
        for ((row, &v), out) in state.chunks_exact_mut(k.len()).zip(v).zip(out) {
            let delta = beta * (v - decay * k_scale * dot(simd, row, k)) * k_scale;
            *out = (decay * dot(simd, row, q) + delta * overlap) * q_scale;
            for (s, &k) in row.iter_mut().zip(k) {
                *s = *s * decay + k * delta;
            }
        }
    }
}

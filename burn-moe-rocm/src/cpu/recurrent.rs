//! The causal convolution and the delta rule.
//!
//! The delta rule stays recurrent for prompts too: a head's state fits the L2 cache, and regrouping
//! into chunks would only add arithmetic.

use burn_flex::FlexTensor;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::simd;
use super::tensor::{floats, store_at, window};
use crate::extension::{Delta, Run};
use crate::pages;

/// Rows of a state that are multiplied together. Their eight sums keep a core's multipliers busy.
const ROWS: usize = 4;

/// The causal depthwise convolution and SiLU of `x`, `[tokens, channels]`. `taps` and each slot of `state` are rows of
/// `channels` values, and a slot has one row fewer.
pub fn causal_conv(x: &[f32], taps: &[f32], state: &mut FlexTensor, runs: &[Run], channels: usize) -> Vec<f32> {
    let size = taps.len() - channels;
    let mut out = pages::zeroed(x.len());
    for run in runs {
        let rows = run.first * channels..(run.first + run.count) * channels;
        let before: Vec<f32> =
            if run.position == 0 { vec![0.0; size] } else { floats(&window(state, run.slot * size, size)).into() };
        let inputs: Vec<_> = before.chunks(channels).chain(x[rows.clone()].chunks(channels)).collect();
        out[rows].par_chunks_mut(channels).enumerate().with_min_len(8).for_each(|(token, out)| {
            for (tap, input) in taps.chunks(channels).zip(&inputs[token..]) {
                out.iter_mut().zip(tap.iter().zip(*input)).for_each(|(out, (tap, input))| *out += tap * input);
            }
            simd::silu(out);
        });
        if run.kept > 0 {
            store_at(state, run.slot * size, &inputs[run.count..].concat());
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
    let mut out = pages::zeroed(call.pass.tokens * heads * width);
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
            crate::instructions::best().dispatch(Step {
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

/// The products of `R` rows, which lie one after the other, with both of two vectors.
#[inline(always)]
fn dots<S: Simd, const R: usize>(simd: S, rows: &[f32], [a, b]: [&[f32]; 2]) -> [[f32; 2]; R] {
    let width = a.len();
    let ((a, a_rest), (b, b_rest)) = (S::as_simd_f32s(a), S::as_simd_f32s(&b[..width]));
    let mut sums = [[simd.splat_f32s(0.0); 2]; R];
    let mut whole = [a; R];
    for r in 0..R {
        let (row, rest) = S::as_simd_f32s(&rows[r * width..][..width]);
        whole[r] = row;
        if !rest.is_empty() {
            let rest = simd.partial_load_f32s(rest);
            sums[r][0] = simd.mul_f32s(rest, simd.partial_load_f32s(a_rest));
            sums[r][1] = simd.mul_f32s(rest, simd.partial_load_f32s(b_rest));
        }
    }
    for at in 0..a.len() {
        for r in 0..R {
            sums[r][0] = simd.mul_add_e_f32s(whole[r][at], a[at], sums[r][0]);
            sums[r][1] = simd.mul_add_e_f32s(whole[r][at], b[at], sums[r][1]);
        }
    }
    let mut totals = [[0.0; 2]; R];
    for r in 0..R {
        totals[r] = [simd.reduce_sum_f32s(sums[r][0]), simd.reduce_sum_f32s(sums[r][1])];
    }
    totals
}

impl Step<'_> {
    /// Recalls and updates `R` rows of the state from `first` on. `overlap` is the query times the key.
    #[inline(always)]
    fn rows<S: Simd, const R: usize>(&mut self, simd: S, first: usize, overlap: f32) {
        let &mut Self { q, k, v, q_scale, k_scale, decay, beta, .. } = self;
        let rows = &mut self.state[first * k.len()..][..R * k.len()];
        // Both products are with the state before the update, so that neither waits for the other.
        let products = dots::<S, R>(simd, rows, [k, q]);
        let (k_whole, k_rest) = S::as_simd_f32s(k);
        for (r, [of_key, of_query]) in products.into_iter().enumerate() {
            let delta = beta * (v[first + r] - decay * k_scale * of_key) * k_scale;
            self.out[first + r] = (decay * of_query + delta * overlap) * q_scale;
            let (whole, rest) = S::as_mut_simd_f32s(&mut rows[r * k.len()..][..k.len()]);
            for (s, &k) in whole.iter_mut().zip(k_whole) {
                *s = simd.mul_add_e_f32s(k, simd.splat_f32s(delta), simd.mul_f32s(*s, simd.splat_f32s(decay)));
            }
            for (s, &k) in rest.iter_mut().zip(k_rest) {
                *s = *s * decay + k * delta;
            }
        }
    }
}

impl WithSimd for Step<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let [[overlap, _]] = dots::<S, 1>(simd, self.q, [self.k; 2]);
        let together = self.v.len() / ROWS * ROWS;
        for first in (0..together).step_by(ROWS) {
            self.rows::<S, ROWS>(simd, first, overlap);
        }
        for row in together..self.v.len() {
            self.rows::<S, 1>(simd, row, overlap);
        }
    }
}

//! Ops that treat each row alone: the router, the norm and argmax.

use burn::tensor::DType;
use rayon::prelude::*;

use super::simd;
use crate::{Router, pages};

/// Rows that are worth waking another thread for.
const ROWS_PER_THREAD: usize = 32;

/// The index of the largest rank. A tie goes to the first.
fn best(ranks: &[f32]) -> usize {
    (1..ranks.len()).fold(0, |best, next| if ranks[next] > ranks[best] { next } else { best })
}

pub fn argmax(logits: &[f32], width: usize) -> Vec<i32> {
    let of_row = |row: &[f32]| {
        // NaN counts as infinity.
        let largest = simd::reduce(row, f32::NEG_INFINITY, |most, x| most.max(x.min(f32::INFINITY)), f32::max);
        let place = row.iter().position(|&x| x == largest).filter(|_| largest.is_finite());
        place.map_or(-1, |place| place as i32)
    };
    logits.par_chunks(width).map(of_row).collect()
}

/// Top-k routing of `[tokens, experts]` logits. Returns expert ids and route weights, each `[tokens, top_k]`.
pub fn route(logits: &[f32], bias: Option<&[f32]>, experts: usize, router: Router) -> (Vec<i32>, Vec<f32>) {
    let routes = logits.len() / experts * router.top_k;
    let (mut ids, mut weights) = (vec![0; routes], vec![0.0; routes]);
    let rows = (logits.par_chunks(experts), ids.par_chunks_mut(router.top_k), weights.par_chunks_mut(router.top_k));
    rows.into_par_iter().with_min_len(ROWS_PER_THREAD).for_each(|(logits, ids, weights)| {
        let mut probabilities = logits.to_vec();
        if router.sigmoid {
            probabilities.iter_mut().for_each(|logit| *logit = (1.0 + (-*logit).exp()).recip());
        } else {
            simd::softmax(&mut probabilities, 1.0);
        }
        let score = |expert: usize| match router.sigmoid {
            true => probabilities[expert] + bias.map_or(0.0, |bias| bias[expert]),
            false => logits[expert],
        };
        // NaN ranks last among the candidates, and minus infinity marks what is already taken.
        let mut ranks: Vec<f32> = (0..experts).map(|expert| score(expert).max(f32::MIN)).collect();
        let [groups, kept] = router.groups;
        if groups > 1 {
            // The best group left is the group of the best expert left.
            let size = experts / groups;
            let mut left = ranks.clone();
            for group in left.chunks_mut(size).filter(|_| router.sigmoid && size > 1) {
                let first = std::mem::replace(&mut group[best(group)], f32::NEG_INFINITY);
                group.fill((first + group[best(group)]).max(f32::MIN));
            }
            for _ in 0..kept {
                let first = best(&left) / size * size;
                left[first..first + size].fill(f32::NEG_INFINITY);
            }
            ranks
                .iter_mut()
                .zip(left)
                .filter(|(_, left)| *left > f32::NEG_INFINITY)
                .for_each(|(rank, _)| *rank = f32::NEG_INFINITY);
        }
        for (id, weight) in ids.iter_mut().zip(&mut *weights) {
            let best = best(&ranks);
            ranks[best] = f32::NEG_INFINITY;
            (*id, *weight) = (best as i32, probabilities[best]);
        }
        let total = if router.renormalize { weights.iter().sum::<f32>() + router.floor() } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / total * router.scale);
    });
    (ids, weights)
}

pub fn rms_norm(x: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    normalise(x, gain, epsilon, |_, _| ())
}

/// `r(norm(x)) · silu(gate)`, where `r` rounds to `dtype`.
pub fn gated_rms_norm(x: &[f32], gate: &[f32], gain: &[f32], epsilon: f32, dtype: DType) -> Vec<f32> {
    normalise(x, gain, epsilon, |index, row| simd::gate(row, &gate[index * gain.len()..][..gain.len()], dtype))
}

/// The RMS norm of each row, which `finish` gets with its index while it is in the cache.
fn normalise(x: &[f32], gain: &[f32], epsilon: f32, finish: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut out = pages::zeroed(x.len());
    let rows = out.par_chunks_mut(gain.len()).zip(x.par_chunks(gain.len())).enumerate();
    rows.with_min_len(ROWS_PER_THREAD).for_each(|(index, (row, x))| {
        row.copy_from_slice(x);
        let mean_square = simd::sum_of_squares(row) / gain.len() as f32;
        simd::scale_by(row, (mean_square + epsilon).sqrt().recip(), gain);
        finish(index, row);
    });
    out
}

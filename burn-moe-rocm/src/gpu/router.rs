//! Softmax and top-k: one plane for each token, with the logits dealt out to its lanes.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::hardware::Hardware;
use super::launch::{addresses, buffer, client, element, empty, grid, planes};
use super::sums::{team_max, team_sum};
use crate::Router;

const PLANES: usize = 4;

/// From `logits`, `[tokens, experts]`, to I32 expert ids and F32 route weights, both `[tokens, top_k]`.
pub fn launch(logits: CubeTensor, router: Router) -> (CubeTensor, CubeTensor) {
    let logits = into_contiguous(logits);
    let [tokens, experts] = logits.shape().dims();
    let plane = Hardware::of(&logits).plane;
    let [ids, weights] = [DType::I32, DType::F32].map(|dtype| empty(&logits, [tokens, router.top_k], dtype));
    // SAFETY: each plane is checked against the number of tokens, and each lane against the row it reads or writes.
    unsafe {
        route::launch_unchecked(
            &client(&logits),
            grid(tokens.div_ceil(PLANES)),
            planes(plane, PLANES),
            addresses([&logits]),
            buffer(&logits),
            buffer(&ids),
            buffer(&weights),
            tokens,
            router.scale,
            experts,
            router.top_k,
            router.groups,
            router.renormalize,
            plane,
            element(logits.dtype),
        );
    }
    (ids, weights)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn route<F: Float>(
    logits: &[F],
    ids: &mut [i32],
    weights: &mut [f32],
    tokens: usize,
    scale: f32,
    #[comptime] experts: usize,
    #[comptime] top_k: usize,
    #[comptime] groups: [usize; 2],
    #[comptime] renormalize: bool,
    #[comptime] plane: usize,
    #[define(F)] _dtype: ElemType,
) {
    let (token, lane) = (CUBE_POS * PLANES + UNIT_POS_Y as usize, UNIT_POS_X as usize);
    if token >= tokens {
        terminate!();
    }
    let held = comptime!(experts.div_ceil(plane));

    // NaN comes last among the candidates, and minus infinity marks what is taken or is no expert.
    let mut values = Array::<f32>::new(held);
    let mut scores = Array::<f32>::new(held);
    let mut largest = f32::NEG_INFINITY.runtime();
    #[unroll]
    for i in 0..held {
        let expert = lane + i * plane;
        let logit = f32::cast_from(logits[token * experts + min(expert, experts - 1)]);
        values[i] = select(expert < experts, logit, f32::NEG_INFINITY);
        scores[i] = select(expert < experts, select(logit > f32::MIN, logit, f32::MIN), f32::NEG_INFINITY);
        largest = max(largest, scores[i]);
    }
    largest = team_max::<f32>(largest, plane);
    let mut total = 0.0f32;
    #[unroll]
    for i in 0..held {
        total += (values[i] - largest).exp();
    }
    total = team_sum(total, plane);

    if comptime!(groups[0] > 1) {
        // The best group left is the group of the best expert left.
        let size = comptime!(experts / groups[0]);
        let mut left = Array::<f32>::new(held);
        #[unroll]
        for i in 0..held {
            left[i] = scores[i];
        }
        for _ in 0..comptime!(groups[1]) {
            take_best(&mut left, size, experts, plane);
        }
        #[unroll]
        for i in 0..held {
            scores[i] = select(left[i] > f32::NEG_INFINITY, f32::NEG_INFINITY, scores[i]);
        }
    }

    // The winner of top-k rank `r` is kept by lane `r % plane`.
    let kept = comptime!(top_k.div_ceil(plane));
    let mut winners = Array::<f32>::new(kept);
    let mut chosen = 0.0f32;
    #[unroll]
    for round in 0..kept {
        winners[round] = f32::NEG_INFINITY;
        for rank in 0..comptime!(plane.min(top_k - round * plane)) {
            let (winning, winner) = take_best(&mut scores, 1usize, experts, plane);
            if lane == rank {
                ids[token * top_k + comptime!(round * plane) + rank] = winner as i32;
                winners[round] = winning;
            }
        }
        winners[round] = (winners[round] - largest).exp() / total;
        chosen += winners[round];
    }
    let sum = if renormalize { team_sum(chosen, plane) } else { 1.0f32.runtime() };
    #[unroll]
    for round in 0..kept {
        if comptime!(round * plane) + lane < top_k {
            weights[token * top_k + comptime!(round * plane) + lane] = winners[round] / sum * scale;
        }
    }
}

/// The largest score and the first expert that has it. Marks as taken that expert's whole group of `size`.
#[cube]
fn take_best(
    scores: &mut Array<f32>,
    #[comptime] size: usize,
    #[comptime] experts: usize,
    #[comptime] plane: usize,
) -> (f32, u32) {
    let held = comptime!(experts.div_ceil(plane));
    let mut best = scores[0];
    let mut own = UNIT_POS_X;
    #[unroll]
    for i in 1..held {
        own = select(scores[i] > best, UNIT_POS_X + comptime!((i * plane) as u32), own);
        best = max(best, scores[i]);
    }
    // The score and its expert are shuffled together, since the time goes into waiting for each exchange.
    #[unroll]
    for level in 0..comptime!(plane.ilog2()) {
        let distance = comptime!(1u32 << level);
        let (score, expert) = (plane_shuffle_xor(best, distance), plane_shuffle_xor(own, distance));
        own = select(score > best || score == best && expert < own, expert, own);
        best = max(best, score);
    }
    let (winning, winner) = (best, own);
    #[unroll]
    for i in 0..held {
        scores[i] =
            select((UNIT_POS_X as usize + i * plane) / size == winner as usize / size, f32::NEG_INFINITY, scores[i]);
    }
    (winning, winner)
}

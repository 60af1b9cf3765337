//! Top-k routing: one plane for each token, with the logits dealt out to its lanes.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::early::await_inputs;
use super::hardware::Hardware;
use super::intrinsics::Dialect;
use super::launch::{addresses, buffer, client, element, empty, grid, planes};
use super::sums::{team_max, team_sum};
use crate::Router;

const PLANES: usize = 4;

/// What routing is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    experts: usize,
    top_k: usize,
    groups: [usize; 2],
    renormalize: bool,
    sigmoid: bool,
    plane: usize,
    dialect: Dialect,
}

impl Rule {
    /// Logits that a lane holds.
    fn held(&self) -> usize {
        self.experts.div_ceil(self.plane)
    }
}

/// Routing that has not run yet: its inputs, and its I32 ids and F32 weights, both `[tokens, top_k]`.
pub struct Choice {
    logits: CubeTensor,
    bias: Option<CubeTensor>,
    scale: f32,
    pub rule: Rule,
    pub ids: CubeTensor,
    pub weights: CubeTensor,
}

/// A [`Choice`] as a kernel's arguments.
#[derive(CubeLaunch, CubeType)]
pub struct Buffers<F: Float> {
    logits: Box<[F]>,
    bias: ComptimeOption<Box<[f32]>>,
    ids: Box<[i32]>,
    weights: Box<[f32]>,
    scale: f32,
}

impl Choice {
    /// From `logits`, `[tokens, experts]`, and any F32 selection bias.
    pub fn new(logits: CubeTensor, bias: Option<CubeTensor>, router: Router) -> Self {
        let logits = into_contiguous(logits);
        let [tokens, experts] = logits.shape().dims();
        let Hardware { plane, dialect, .. } = Hardware::of(&logits);
        let Router { top_k, groups, renormalize, sigmoid, scale } = router;
        let [ids, weights] = [DType::I32, DType::F32].map(|dtype| empty(&logits, [tokens, top_k], dtype));
        let rule = Rule { experts, top_k, groups, renormalize, sigmoid, plane, dialect };
        Self { logits, bias: bias.map(into_contiguous), scale, rule, ids, weights }
    }

    pub fn arguments<F: Float>(&self) -> BuffersLaunch<F> {
        let bias = self.bias.as_ref().map(buffer).into();
        BuffersLaunch::new(buffer(&self.logits), bias, buffer(&self.ids), buffer(&self.weights), self.scale)
    }

    /// Routes in a launch of its own.
    pub fn launch(&self) {
        let tokens = self.logits.shape()[0];
        // SAFETY: each plane is checked against the number of tokens, and each lane against the row it reads or writes.
        unsafe {
            route_early::launch_unchecked(
                &client(&self.logits),
                grid(tokens.div_ceil(PLANES)),
                planes(self.rule.plane, PLANES),
                addresses([&self.logits]),
                self.arguments(),
                tokens,
                self.rule,
                element(self.logits.dtype),
            );
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn route_early<F: Float>(
    mut buffers: Buffers<F>,
    tokens: usize,
    #[comptime] rule: Rule,
    #[define(F)] _dtype: ElemType,
) {
    await_inputs();
    let token = CUBE_POS * PLANES + UNIT_POS_Y as usize;
    if token < tokens {
        choose::<F>(&mut buffers, token, 0usize, true, rule);
    }
}

/// The expert of a token's `rank`, which the whole plane must ask for. If `stores`, it also writes all of that token's
/// ids and weights.
#[cube]
pub fn choose<F: Float>(
    buffers: &mut Buffers<F>,
    token: usize,
    rank: usize,
    stores: bool,
    #[comptime] rule: Rule,
) -> usize {
    let (lane, first) = (UNIT_POS as usize % rule.plane, token * rule.experts);
    let (held, plane) = (comptime!(rule.held()), comptime!(rule.plane));

    // NaN comes last among the candidates, and minus infinity marks what is taken or is no expert.
    let mut logits = Array::<f32>::new(held);
    let mut scores = Array::<f32>::new(held);
    #[unroll]
    for i in 0..held {
        let expert = lane + i * plane;
        let logit = f32::cast_from(buffers.logits[first + min(expert, rule.experts - 1)]);
        let mut score = if comptime!(rule.sigmoid) { sigmoid(logit) } else { logit };
        #[comptime]
        if let ComptimeOption::Some(bias) = &buffers.bias {
            score += bias[min(expert, rule.experts - 1)];
        }
        logits[i] = select(expert < rule.experts, logit, f32::NEG_INFINITY);
        scores[i] = select(expert < rule.experts, select(score > f32::MIN, score, f32::MIN), f32::NEG_INFINITY);
    }
    if comptime!(rule.groups[0] > 1) {
        keep_best_groups(&mut scores, rule);
    }

    // The winner of rank `r` is kept by lane `r % plane`.
    let rounds = comptime!(rule.top_k.div_ceil(plane));
    let needed = select(stores, rule.top_k, rank + 1);
    let mut winners = Array::<u32>::new(rounds);
    let mut asked = 0u32;
    #[unroll]
    for round in 0..rounds {
        winners[round] = 0u32;
        for next in comptime!(round * plane)..min(needed, comptime!((round + 1) * plane)) {
            let (_, winner) = take_best(&mut scores, 1usize, rule);
            winners[round] = select(lane == next % plane, winner, winners[round]);
            asked = select(next == rank, winner, asked);
        }
    }
    if stores {
        store::<F>(buffers, &logits, &winners, token, rule);
    }
    asked as usize
}

/// Writes a token's ids and weights.
#[cube]
fn store<F: Float>(
    buffers: &mut Buffers<F>,
    logits: &Array<f32>,
    winners: &Array<u32>,
    token: usize,
    #[comptime] rule: Rule,
) {
    let (lane, plane) = (UNIT_POS as usize % rule.plane, comptime!(rule.plane));
    let mut largest = f32::MIN.runtime();
    let mut total = 0.0f32;
    if comptime!(!rule.sigmoid) {
        #[unroll]
        for i in 0..comptime!(rule.held()) {
            largest = select(logits[i] > largest, logits[i], largest);
        }
        largest = team_max::<f32>(largest, plane);
        #[unroll]
        for i in 0..comptime!(rule.held()) {
            total += (logits[i] - largest).exp();
        }
        total = team_sum(total, plane);
    }

    let rounds = comptime!(rule.top_k.div_ceil(plane));
    let mut weights = Array::<f32>::new(rounds);
    let mut chosen = 0.0f32;
    #[unroll]
    for round in 0..rounds {
        let logit = f32::cast_from(buffers.logits[token * rule.experts + winners[round] as usize]);
        weights[round] = if comptime!(rule.sigmoid) { sigmoid(logit) } else { (logit - largest).exp() / total };
        chosen += select(comptime!(round * plane) + lane < rule.top_k, weights[round], 0.0f32);
    }
    let floor = comptime!(if rule.sigmoid { Router::SIGMOID_FLOOR } else { 0.0 });
    let sum = if comptime!(rule.renormalize) { team_sum(chosen, plane) + floor } else { 1.0f32.runtime() };
    #[unroll]
    for round in 0..rounds {
        let rank = comptime!(round * plane) + lane;
        if rank < rule.top_k {
            buffers.ids[token * rule.top_k + rank] = winners[round] as i32;
            buffers.weights[token * rule.top_k + rank] = weights[round] / sum * buffers.scale;
        }
    }
}

#[cube]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Marks as taken every expert outside the best groups. A group ranks by its best score, or under a sigmoid by the sum
/// of its best two.
#[cube]
fn keep_best_groups(scores: &mut Array<f32>, #[comptime] rule: Rule) {
    let (held, size) = (comptime!(rule.held()), comptime!(rule.experts / rule.groups[0]));
    let lane = UNIT_POS as usize % rule.plane;
    let mut left = Array::<f32>::new(held);
    #[unroll]
    for i in 0..held {
        left[i] = scores[i];
    }
    if comptime!(rule.sigmoid && size > 1) {
        for group in 0..comptime!(rule.groups[0]) {
            let mut own = Array::<f32>::new(held);
            #[unroll]
            for i in 0..held {
                own[i] = select((lane + i * rule.plane) / size == group, scores[i], f32::NEG_INFINITY);
            }
            let (best, _) = take_best(&mut own, 1usize, rule);
            let (second, _) = take_best(&mut own, 1usize, rule);
            #[unroll]
            for i in 0..held {
                left[i] = select((lane + i * rule.plane) / size == group, max(best + second, f32::MIN), left[i]);
            }
        }
    }
    // The best group left is the group of the best entry left.
    for _ in 0..comptime!(rule.groups[1]) {
        take_best(&mut left, size, rule);
    }
    #[unroll]
    for i in 0..held {
        scores[i] = select(left[i] > f32::NEG_INFINITY, f32::NEG_INFINITY, scores[i]);
    }
}

/// The largest score and the first expert that has it. Marks as taken that expert's whole group of `size`.
#[cube]
fn take_best(scores: &mut Array<f32>, #[comptime] size: usize, #[comptime] rule: Rule) -> (f32, u32) {
    let (held, plane) = (comptime!(rule.held()), comptime!(rule.plane));
    let lane = UNIT_POS % plane as u32;
    let mut best = scores[0];
    let mut own = lane;
    #[unroll]
    for i in 1..held {
        own = select(scores[i] > best, lane + comptime!((i * plane) as u32), own);
        best = max(best, scores[i]);
    }
    if comptime!(rule.dialect == Dialect::Ptx) {
        // NVIDIA reduces integers in one instruction. Adding zero makes the two zeros equal.
        let key = in_order(u32::reinterpret(best + 0.0f32));
        let largest = reduce_max(key);
        own = u32::MAX - reduce_max(select(key == largest, u32::MAX - own, 0u32));
        best = f32::reinterpret(select(largest >> 31 == 1, largest ^ 0x8000_0000u32, largest ^ u32::MAX));
    } else {
        // The score and its expert are shuffled together, since the time goes into waiting for each exchange.
        #[unroll]
        for level in 0..comptime!(plane.ilog2()) {
            let distance = comptime!(1u32 << level);
            let (score, expert) = (plane_shuffle_xor(best, distance), plane_shuffle_xor(own, distance));
            own = select(score > best || score == best && expert < own, expert, own);
            best = max(best, score);
        }
    }
    let (winning, winner) = (best, own);
    #[unroll]
    for i in 0..held {
        scores[i] = select((lane as usize + i * plane) / size == winner as usize / size, f32::NEG_INFINITY, scores[i]);
    }
    (winning, winner)
}

/// The bits of a float, changed so that they compare as it does.
#[cube]
fn in_order(bits: u32) -> u32 {
    select(bits >> 31 == 1, bits ^ u32::MAX, bits ^ 0x8000_0000u32)
}

#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
fn reduce_max(value: u32) -> u32 {
    let mut largest = 0u32;
    gpu_asm!("redux.sync.max.u32 {}, {}, 0xffffffff;", out(_) largest, in(_) value, options(nomem));
    largest
}

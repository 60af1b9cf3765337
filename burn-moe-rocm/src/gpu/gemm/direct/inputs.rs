//! Staging a GEMV's activations in shared memory, and the *prologue* that may normalise them on their way.
//!
//! With a prologue, every workgroup computes the residual sum and the RMS norm for itself, while its first weights are
//! in flight. That costs less than a launch.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Plan;
use crate::gpu::decode::fetch_row;
use crate::gpu::early::prefetch;
use crate::gpu::launch::{CHUNK, Chunk, THREADS, Words, buffer};
use crate::gpu::rounding::widen;
use crate::gpu::sums::{dot, team_sum};
use crate::gpu::unpack::int16;

/// A residual connection and an RMS norm, with the tensors that their results go to. All are contiguous.
pub struct Prologue {
    /// The branch, its scale, and the sum.
    pub added: Option<(CubeTensor, f32, CubeTensor)>,
    pub gain: CubeTensor,
    pub epsilon: f32,
    /// `None` if no later launch reads it.
    pub normed: Option<CubeTensor>,
}

/// A [`Prologue`] as a kernel's arguments.
#[derive(CubeLaunch, CubeType)]
pub struct Norm<F: Float> {
    branch: ComptimeOption<Box<[Chunk<F>]>>,
    gain: Box<[Chunk<f32>]>,
    sum: ComptimeOption<Box<[Chunk<F>]>>,
    normed: ComptimeOption<Box<[Chunk<F>]>>,
    branch_scale: f32,
    epsilon: f32,
}

impl Prologue {
    pub fn arguments<F: Float>(&self) -> NormLaunch<F> {
        let added = self.added.as_ref();
        NormLaunch::new(
            added.map(|(branch, ..)| buffer(branch)).into(),
            buffer(&self.gain),
            added.map(|(.., sum)| buffer(sum)).into(),
            self.normed.as_ref().map(buffer).into(),
            added.map_or(0.0, |&(_, scale, _)| scale),
            self.epsilon,
        )
    }
}

/// The workgroup quantises the inputs of all its tokens or ranks to int16, a thread for each half of a sub-block.
#[cube]
pub fn stage_int16<F: Float, N: Size>(
    x: &[Vector<F, N>],
    item: usize,
    items: usize,
    staged: &mut Shared<[Words]>,
    #[comptime] plan: Plan,
) {
    let (problem, in_row) = (comptime!(plan.problem), comptime!(plan.halves()));
    let halves = comptime!(plan.inputs() * in_row);
    // Whole planes go round together, since lanes exchange values.
    let lane = UNIT_POS as usize % problem.plane;
    for first in range_stepped(UNIT_POS as usize - lane, halves, THREADS) {
        let half = min(first + lane, halves - 1);
        let route = min(item * comptime!(plan.ranks()) + half / in_row, items * comptime!(plan.ranks()) - 1);
        let start = route / problem.routes_per_row * problem.x.row_stride;
        let mut values = Array::<Chunk<f32>>::new(2usize);
        #[unroll]
        for i in 0..2usize {
            values[i] = Chunk::<f32>::cast_from(fetch_row::<F, N>(x, start, half % in_row * 2 + i, problem.x));
        }
        int16::stage(&values, half, first + lane < halves, staged, comptime!(problem.weight.reader().unwrap().dialect));
    }
}

#[cube]
pub fn prefetch_gain<F: Float>(norm: &Norm<F>, #[comptime] plan: Plan) {
    // A cache line holds four chunks.
    if 4 * (UNIT_POS as usize) < comptime!(plan.problem.x.chunks()) {
        prefetch(&norm.gain, 4 * UNIT_POS as usize);
    }
}

/// Normalises the workgroup's tokens, which are all `items` of the pass, and stages them: as int16, or else as F32
/// `[token, half of a chunk, chunk]`. If `stores`, it also writes the sum and the norm. It holds a barrier.
#[cube]
pub fn stage_normed<F: Float, N: Size>(
    x: &[Vector<F, N>],
    norm: &mut Norm<F>,
    items: usize,
    stores: bool,
    staged: &mut Shared<[Words]>,
    squares: &mut Shared<[f32]>,
    #[comptime] plan: Plan,
) {
    let (in_row, team, rounds) = (comptime!(plan.halves()), comptime!(plan.norm_team()), comptime!(plan.norm_rounds()));
    let halves = comptime!(plan.tokens * in_row);
    let mut values = Array::<Chunk<f32>>::new(comptime!(2 * rounds));
    let mut gains = Array::<Chunk<f32>>::new(comptime!(2 * rounds));
    #[unroll]
    for round in 0..rounds {
        let own = UNIT_POS as usize + comptime!(round * THREADS);
        let half = min(own, halves - 1);
        let mut total = 0.0f32;
        #[unroll]
        for i in 0..2usize {
            let (chunk, at) = (half % in_row * 2 + i, comptime!(2 * round + i));
            let index = min(half / in_row, items - 1) * comptime!(2 * in_row) + chunk;
            gains[at] = norm.gain[chunk];
            let mut value = Chunk::<F>::cast_from(x[index]);
            #[comptime]
            if let ComptimeOption::Some(branch) = &norm.branch {
                let added = Chunk::<f32>::cast_from(branch[index]) * Chunk::<f32>::new(norm.branch_scale);
                value = Chunk::<F>::cast_from(Chunk::<f32>::cast_from(value) + added);
            }
            #[comptime]
            if let ComptimeOption::Some(sum) = &mut norm.sum {
                if stores && own < items * in_row {
                    sum[index] = value;
                }
            }
            values[at] = widen::<F, Const<CHUNK>>(value);
            total = dot(values[at], values[at], total);
        }
        total = team_sum(total, team);
        if own < halves && own % team == 0 {
            squares[own / team] = total;
        }
    }
    sync_cube();

    #[unroll]
    for round in 0..rounds {
        let own = UNIT_POS as usize + comptime!(round * THREADS);
        // Planes with nothing to stage leave their time to the others.
        if own - own % plan.problem.plane < halves {
            let half = min(own, halves - 1);
            let (token, teams) = (half / in_row, comptime!(in_row / team));
            let mut total = 0.0f32;
            #[unroll]
            for nth in 0..teams {
                total += squares[token * teams + nth];
            }
            let factor = 1.0 / (total / comptime!(plan.problem.x.depth as f32) + norm.epsilon).sqrt();
            let mut inputs = Array::<Chunk<f32>>::new(2usize);
            #[unroll]
            for i in 0..2usize {
                let at = comptime!(2 * round + i);
                let value = Chunk::<F>::cast_from(values[at] * Chunk::<f32>::new(factor) * gains[at]);
                #[comptime]
                if let ComptimeOption::Some(normed) = &mut norm.normed {
                    if stores && own < items * in_row {
                        normed[2 * own + i] = value;
                    }
                }
                inputs[i] = widen::<F, Const<CHUNK>>(value);
            }
            if comptime!(plan.int16) {
                int16::stage(
                    &inputs,
                    half,
                    own < halves,
                    staged,
                    comptime!(plan.problem.weight.reader().unwrap().dialect),
                );
            } else if own < halves {
                #[unroll]
                for part in 0..4usize {
                    let mut words = Words::empty();
                    #[unroll]
                    for i in 0..4usize {
                        words.insert(i, inputs[comptime!(part / 2)].extract(comptime!(part % 2 * 4 + i)));
                    }
                    staged[staged_at(token, half % in_row * 2 + comptime!(part / 2), comptime!(part % 2), plan)] =
                        words;
                }
            }
        }
    }
}

#[cube]
fn staged_at(token: usize, chunk: usize, #[comptime] side: usize, #[comptime] plan: Plan) -> usize {
    (2 * token + side) * comptime!(plan.problem.x.chunks()) + chunk
}

/// A chunk that [`stage_normed`] has staged as F32.
#[cube]
pub fn staged_chunk(staged: &Shared<[Words]>, token: usize, chunk: usize, #[comptime] plan: Plan) -> Chunk<f32> {
    let mut values = Chunk::<f32>::empty();
    #[unroll]
    for side in 0..2usize {
        let words = staged[staged_at(token, chunk, side, plan)];
        #[unroll]
        for i in 0..4usize {
            values.insert(comptime!(4 * side + i), words.extract(i));
        }
    }
    values
}

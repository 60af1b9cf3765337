//! The GEMV's inner loop: one lane's dot products with its weight rows, a batch of pieces at a time.

use cubecl::prelude::*;

use super::inputs::staged_chunk;
use super::{Buffers, Plan};
use crate::gpu::decode::{Fetched, Portion, Spot, fetch_row};
use crate::gpu::launch::{CHUNK, Chunk, Words, chunks};
use crate::gpu::rounding::widen;
use crate::gpu::stored::View;
use crate::gpu::sums::dot;
use crate::gpu::unpack::{SUB_BLOCK_CHUNKS, int16};

/// Where a lane starts reading.
#[derive(CubeType)]
pub struct Place {
    pub x_start: usize,
    /// The tokens of the pass after its first. Any others that the workgroup takes repeat the last.
    pub later_tokens: usize,
    pub expert: usize,
    /// The first row of its workgroup, and of its team.
    pub first_row: usize,
    pub row: usize,
    pub piece: usize,
    /// The top-k rank of its route when combining, otherwise 0.
    pub rank: usize,
    /// Its first row among those whose tails are staged.
    pub staged_row: usize,
}

/// A lane's registers: its running sums, and one batch of weights and activations as loaded.
#[derive(CubeType)]
pub struct Sweep<F: Float, W: Float, U: Float> {
    /// This lane's share of each dot product, `[token, operand, row]`.
    pub sums: Array<f32>,
    weights: Sequence<Fetched<W>>,
    ups: Sequence<Fetched<U>>,
    /// The batch's activations. Unused unless the plan [holds them](Plan::holds_inputs).
    inputs: Array<Chunk<F>>,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl<F: Float, W: Float, U: Float> Sweep<F, W, U> {
    pub fn new(#[comptime] plan: Plan) -> Self {
        let (rows, span) = (comptime!(plan.rows), comptime!(plan.span));
        let mut sums = Array::<f32>::new(comptime!(plan.tokens * plan.problem.operands() * rows));
        #[unroll]
        for i in 0..comptime!(plan.tokens * plan.problem.operands() * rows) {
            sums[i] = 0.0;
        }
        let mut weights = Sequence::<Fetched<W>>::new();
        let mut ups = Sequence::<Fetched<U>>::new();
        #[unroll]
        for _ in 0..comptime!(plan.batch()) {
            weights.push(Fetched::<W>::new(comptime!(Portion { view: plan.problem.weight, rows, span })));
            ups.push(Fetched::<U>::new(comptime!(Portion { view: plan.problem.up, rows, span })));
        }
        Sweep::<F, W, U> { sums, weights, ups, inputs: chunks::<F>(comptime!(plan.batch() * span)), plan }
    }

    /// Starts the loads of the weights of batch number `batch`, without their tails.
    pub fn load_weights<NX: Size, NW: Size, NU: Size>(
        &mut self,
        job: &Buffers<F, W, U, NX, NW, NU>,
        place: &Place,
        batch: usize,
    ) {
        let plan = comptime!(self.plan);
        #[unroll]
        for step in 0..comptime!(plan.batch()) {
            let spot = spot(place, batch, step, plan);
            if inside(&spot, step, plan) {
                self.weights.index_mut(step).load_low::<NW>(&job.weight, &spot);
                if comptime!(plan.problem.gated()) {
                    self.ups.index_mut(step).load_low::<NU>(&job.up, &spot);
                }
            }
        }
    }

    /// Starts the loads of that batch's activations, if the plan holds them.
    pub fn load_inputs<NX: Size, NW: Size, NU: Size>(
        &mut self,
        job: &Buffers<F, W, U, NX, NW, NU>,
        place: &Place,
        batch: usize,
    ) {
        let plan = comptime!(self.plan);
        #[unroll]
        for step in 0..comptime!(if plan.holds_inputs() { plan.batch() } else { 0 }) {
            let spot = spot(place, batch, step, plan);
            if inside(&spot, step, plan) {
                #[unroll]
                for i in 0..plan.span {
                    self.inputs[comptime!(step * plan.span + i)] =
                        fetch_row::<F, NX>(&job.x, place.x_start, spot.piece * plan.span + i, plan.problem.x);
                }
            }
        }
    }

    /// Multiplies the first batch, which has been loaded, and then all the others.
    pub fn finish<NX: Size, NW: Size, NU: Size>(
        &mut self,
        job: &Buffers<F, W, U, NX, NW, NU>,
        place: &Place,
        staged: &Shared<[Words]>,
    ) {
        let plan = comptime!(self.plan);
        let (problem, batches) = (comptime!(plan.problem), comptime!(plan.steps().div_ceil(plan.batch())));
        for batch in 0..batches {
            #[unroll]
            for step in 0..comptime!(plan.batch()) {
                let spot = spot(place, batch, step, plan);
                if inside(&spot, step, plan) {
                    #[unroll]
                    for token in 0..plan.tokens {
                        let inputs =
                            Inputs::new::<F, NX>(&job.x, &self.inputs, staged, place, &spot, step, token, plan);
                        let (weight, sums) = (self.weights.index_mut(step), &mut self.sums);
                        inputs.multiply::<F, W, NW>(
                            &job.weight,
                            weight,
                            staged,
                            place,
                            &spot,
                            sums,
                            0usize,
                            problem.weight,
                        );
                        if comptime!(problem.gated()) {
                            let up = self.ups.index_mut(step);
                            inputs.multiply::<F, U, NU>(&job.up, up, staged, place, &spot, sums, 1usize, problem.up);
                        }
                    }
                }
            }
            if comptime!(batches > 1) && batch + 1 < batches {
                self.load_weights::<NX, NW, NU>(job, place, batch + 1);
                self.load_inputs::<NX, NW, NU>(job, place, batch + 1);
            }
        }
    }
}

#[cube]
fn spot(place: &Place, batch: usize, #[comptime] step: usize, #[comptime] plan: Plan) -> Spot {
    let piece = place.piece + (batch * comptime!(plan.batch()) + step) * comptime!(plan.stride());
    Spot { expert: place.expert, row: place.row, piece }
}

/// Whether a piece is within the depth. That is known in advance for a step that is whole in every batch.
#[cube]
fn inside(spot: &Spot, #[comptime] step: usize, #[comptime] plan: Plan) -> bool {
    let last = comptime!((plan.steps().div_ceil(plan.batch()) - 1) * plan.batch() + step);
    comptime!((last + 1) * plan.stride() <= plan.pieces()) || spot.piece < comptime!(plan.pieces())
}

/// A piece of activations, prepared once for all the weight rows that it multiplies: as F32 in `chunks`, or as int16 in
/// `quantised`.
#[derive(CubeType)]
struct Inputs {
    chunks: Array<Chunk<f32>>,
    quantised: Array<Words>,
    #[cube(comptime)]
    token: usize,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Inputs {
    fn new<F: Float, N: Size>(
        x: &[Vector<F, N>],
        loaded: &Array<Chunk<F>>,
        staged: &Shared<[Words]>,
        place: &Place,
        spot: &Spot,
        #[comptime] step: usize,
        #[comptime] token: usize,
        #[comptime] plan: Plan,
    ) -> Inputs {
        let mut chunks = Array::<Chunk<f32>>::new(plan.span);
        let mut read = Array::<Words>::new(comptime!(plan.span.div_ceil(SUB_BLOCK_CHUNKS) * int16::VECTORS));
        if comptime!(plan.int16) {
            let count = comptime!(plan.span / SUB_BLOCK_CHUNKS * int16::VECTORS);
            #[unroll]
            for i in 0..count {
                read[i] = staged[((place.rank + token) * comptime!(plan.pieces()) + spot.piece) * count + i];
            }
        } else {
            #[unroll]
            for i in 0..plan.span {
                let chunk = spot.piece * plan.span + i;
                chunks[i] = if comptime!(plan.holds_inputs()) {
                    Chunk::<f32>::cast_from(loaded[comptime!(step * plan.span + i)])
                } else if comptime!(plan.normed) {
                    staged_chunk(staged, token, chunk, plan)
                } else {
                    let start = place.x_start + min(place.later_tokens, token) * plan.problem.x.row_stride;
                    Chunk::<f32>::cast_from(fetch_row::<F, N>(x, start, chunk, plan.problem.x))
                };
            }
        }
        Inputs { chunks, quantised: read, token, plan }
    }

    /// Adds this piece's dot products with the rows of one operand (0 for the weight or gate, 1 for up) to `sums`.
    fn multiply<F: Float, W: Float, N: Size>(
        &self,
        values: &[Vector<W, N>],
        fetched: &mut Fetched<W>,
        staged: &Shared<[Words]>,
        place: &Place,
        spot: &Spot,
        sums: &mut Array<f32>,
        #[comptime] operand: usize,
        #[comptime] view: View,
    ) {
        let plan = comptime!(self.plan);
        #[unroll]
        for row in 0..plan.rows {
            let tail = 4 * (comptime!(plan.tails(operand)) + (place.staged_row + row) * comptime!(view.tail_vectors()));
            let at = comptime!((self.token * plan.problem.operands() + operand) * plan.rows + row);
            fetched.load_tail::<f32, Const<4>>(staged, tail, spot, row);
            if comptime!(plan.int16) {
                sums[at] = fetched.dot_int16::<N>(values, &self.quantised, spot, sums[at], row);
            } else {
                let decoded = fetched.decode_with::<F, N, f32, Const<4>>(values, staged, tail, spot, row);
                #[unroll]
                for i in 0..plan.span {
                    sums[at] = dot(self.chunks[i], widen::<F, Const<CHUNK>>(decoded[i]), sums[at]);
                }
            }
        }
    }
}

//! RDNA's 16×16×16 WMMA. A lane supplies row `lane % 16` of each operand: both chunks of the depth on
//! RDNA 3, and chunk `lane / 16` on RDNA 4.

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::*;

use super::{Block, SIDE};
use crate::gpu::launch::Chunk;

type Sum = Vector<f32, Const<1>>;

#[cube]
pub fn position<F: Float>(#[comptime] nth: usize) -> (usize, usize) {
    let wmma = MmaDefinition::<F, F, f32>::new(SIDE, SIDE, SIDE);
    let (token, row) = wmma.position_of_nth(UNIT_POS_X, comptime!(nth as u32).runtime(), MatrixIdent::Accumulator);
    (token as usize, row as usize)
}

/// Loads this lane's `chunks` chunks of the operand fragment that starts at `shared[start]`.
#[cube]
fn fragment<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    start: usize,
    #[comptime] chunks: usize,
    #[comptime] block: Block,
) -> Array<Chunk<F>> {
    let lane = UNIT_POS_X as usize;
    let mut fragment = Array::<Chunk<F>>::new(chunks);
    #[unroll]
    for i in 0..chunks {
        fragment[i] = shared[start + lane % SIDE * block.pitch + lane / SIDE * comptime!(2 - chunks) + i];
    }
    fragment
}

/// [`super::multiply`] by WMMA.
#[cube]
pub fn multiply<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    tokens: usize,
    rows: usize,
    sums: &mut Array<f32>,
    #[comptime] block: Block,
) {
    let wmma = MmaDefinition::<F, F, f32>::new(SIDE, SIDE, SIDE);
    let chunks = wmma.vectors_per_lane(MatrixIdent::A);
    let fragment_stride = comptime!(SIDE * block.pitch);
    #[unroll]
    for step in 0..comptime!(block.chunks / 2) {
        let mut inputs = Sequence::<Array<Chunk<F>>>::new();
        #[unroll]
        for i in 0..block.tokens {
            inputs.push(fragment::<F>(shared, tokens + comptime!(i * fragment_stride + 2 * step), chunks, block));
        }
        #[unroll]
        for j in 0..block.rows {
            let weights = fragment::<F>(shared, rows + comptime!(j * fragment_stride + 2 * step), chunks, block);
            #[unroll]
            for i in 0..block.tokens {
                execute::<F>(&inputs[i], &weights, sums, comptime!(block.index(i, j, 0)));
            }
        }
    }
}

/// `sums[first..first + 8] += a·bᵀ`.
#[cube]
pub fn execute<F: Float>(a: &Array<Chunk<F>>, b: &Array<Chunk<F>>, sums: &mut Array<f32>, #[comptime] first: usize) {
    let mut before = Array::<Sum>::new(8usize);
    #[unroll]
    for nth in 0..8usize {
        before[nth] = Sum::cast_from(sums[comptime!(first + nth)]);
    }
    let after = MmaDefinition::<F, F, f32>::new(SIDE, SIDE, SIDE).execute(a, b, &before);
    #[unroll]
    for nth in 0..8usize {
        sums[comptime!(first + nth)] = f32::cast_from(after[nth]);
    }
}

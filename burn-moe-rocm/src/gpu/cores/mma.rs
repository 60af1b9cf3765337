//! NVIDIA's 16×8×16 `mma`, two to a square, with operands loaded by `ldmatrix`.

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::*;

use super::{Block, SIDE};
use crate::gpu::launch::Chunk;

type Pair<E> = Vector<E, Const<2>>;

#[cube]
pub fn position(#[comptime] nth: usize) -> (usize, usize) {
    let lane = UNIT_POS_X as usize;
    (lane / 4 + comptime!(nth % 4 / 2 * 8), lane % 4 * 2 + comptime!(nth / 4 * 8 + nth % 2))
}

#[cube]
pub fn multiply<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    tokens: usize,
    rows: usize,
    sums: &mut Array<f32>,
    #[comptime] block: Block,
) {
    let mma = MmaDefinition::<F, F, f32>::new(SIDE, 8usize, SIDE);
    let square = comptime!(SIDE * block.pitch);
    // Eight lanes name the rows of each quarter of a square. The tokens' quarters go down first; the
    // weights' go along the depth first, so that each `mma` takes two neighbouring registers.
    let lane = UNIT_POS_X as usize;
    let tokens = tokens + lane % 16 * block.pitch + lane / 16;
    let rows = rows + (lane / 16 * 8 + lane % 8) * block.pitch + lane / 8 % 2;
    #[unroll]
    for step in 0..comptime!(block.chunks / 2) {
        let mut inputs = Sequence::<Array<Pair<F>>>::new();
        #[unroll]
        for i in 0..block.tokens {
            let at = tokens + comptime!(i * square + 2 * step);
            inputs.push(mma.load_matrix::<Chunk<F>, Const<2>>(&shared[at..at + 1], MatrixIdent::A, 4usize, false));
        }
        #[unroll]
        for j in 0..block.rows {
            let at = rows + comptime!(j * square + 2 * step);
            let both = mma.load_matrix::<Chunk<F>, Const<2>>(&shared[at..at + 1], MatrixIdent::B, 4usize, false);
            #[unroll]
            for half in 0..2usize {
                let mut weights = Array::<Pair<F>>::new(2usize);
                weights[0] = both[comptime!(2 * half)];
                weights[1] = both[comptime!(2 * half + 1)];
                #[unroll]
                for i in 0..block.tokens {
                    execute::<F>(&inputs[i], &weights, sums, comptime!(block.index(i, j, 4 * half)));
                }
            }
        }
    }
}

/// `sums[first..first + 4] += a·bᵀ`.
#[cube]
pub fn execute<F: Float>(a: &Array<Pair<F>>, b: &Array<Pair<F>>, sums: &mut Array<f32>, #[comptime] first: usize) {
    let mut before = Array::<Pair<f32>>::new(2usize);
    #[unroll]
    for register in 0..2usize {
        let mut pair = Pair::<f32>::new(sums[comptime!(first + 2 * register)]);
        pair.insert(1usize, sums[comptime!(first + 2 * register + 1)]);
        before[register] = pair;
    }
    let after = MmaDefinition::<F, F, f32>::new(SIDE, 8usize, SIDE).execute(a, b, &before);
    #[unroll]
    for nth in 0..4usize {
        sums[comptime!(first + nth)] = after[comptime!(nth / 2)].extract(comptime!(nth % 2));
    }
}

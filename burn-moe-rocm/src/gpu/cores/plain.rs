//! A plane's product by F32 dot products, without matrix instructions. The lanes form a grid eight wide, and each takes
//! two of a fragment's weight rows and an equal share of its tokens, so every chunk it reads is used several times.

use cubecl::prelude::*;

use super::{Block, SIDE};
use crate::gpu::launch::Chunk;
use crate::gpu::sums::dot;

#[cube]
pub fn position(#[comptime] nth: usize, #[comptime] block: Block) -> (usize, usize) {
    let lane = UNIT_POS_X as usize;
    (lane / 8 + comptime!(nth / 2 * (block.plane / 8)), lane % 8 + comptime!(nth % 2 * 8))
}

#[cube]
pub fn multiply<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    tokens: usize,
    rows: usize,
    sums: &mut Array<f32>,
    #[comptime] block: Block,
) {
    for chunk in 0..block.chunks {
        let mut weights = Array::<Chunk<f32>>::new(comptime!(2 * block.rows));
        #[unroll]
        for j in 0..comptime!(2 * block.rows) {
            let (_, row) = position(comptime!(j % 2), block);
            weights[j] = Chunk::<f32>::cast_from(shared[rows + (comptime!(j / 2 * SIDE) + row) * block.pitch + chunk]);
        }
        #[unroll]
        for i in 0..block.tokens {
            #[unroll]
            for pair in 0..comptime!(block.per_lane() / 2) {
                let (token, _) = position(comptime!(2 * pair), block);
                let x = Chunk::<f32>::cast_from(shared[tokens + (comptime!(i * SIDE) + token) * block.pitch + chunk]);
                #[unroll]
                for j in 0..comptime!(2 * block.rows) {
                    let at = comptime!(block.index(i, j / 2, 2 * pair + j % 2));
                    sums[at] = dot(x, weights[j], sums[at]);
                }
            }
        }
    }
}

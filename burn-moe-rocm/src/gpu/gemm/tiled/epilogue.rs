//! From a plane's sums to the tile's results.

use cubecl::prelude::*;
use half::bf16;

use super::tile::Tile;
use super::work::{Work, block_origin};
use crate::gpu::cores::{SIDE, fragment, position};
use crate::gpu::gemm::{Problem, swiglu};
use crate::gpu::intrinsics::quick_silu;
use crate::gpu::launch::{CHUNK, Chunk};
use crate::gpu::warpgroups::store_fragment;

/// Applies route weights and any SwiGLU to this plane's sums, and rounds them into `shared`, or straight
/// into `out` if the tile scatters. A split tile leaves them in `parts` as they are.
#[cube]
pub fn finish<F: Float, N: Size>(
    sums: &Array<f32>,
    scales: &Shared<[f32]>,
    members: &Shared<[u32]>,
    work: &Work,
    shared: &mut Shared<[Chunk<F>]>,
    out: &mut [Vector<F, N>],
    parts: &mut ComptimeOption<Box<[f32]>>,
    routes: usize,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let block = comptime!(tile.block());
    let operands = comptime!(problem.operands());
    let pitch = comptime!(tile.output_pitch(&problem) * CHUNK);
    let (first_token, first_row) = block_origin(tile);
    #[unroll]
    for i in 0..block.tokens {
        #[unroll]
        for nth in 0..comptime!(block.per_lane() * tile.present / tile.tokens) {
            let (down, across) = if comptime!(tile.way.dequantises_in_registers()) {
                let (row, token) = fragment::position::<F>(nth, block.cores);
                (token, row)
            } else {
                position::<F>(nth, block)
            };
            let token = first_token + comptime!(i * SIDE) + down;
            let scale = scales[token];
            #[unroll]
            for j in 0..comptime!(block.rows / operands) {
                let mut value = sums[comptime!(block.index(i, j * operands, nth))] * scale;
                if comptime!(problem.gated()) {
                    value = swiglu::<F>(value, sums[comptime!(block.index(i, j * operands + 1, nth))] * scale);
                }
                let column = first_row / operands + comptime!(j * SIDE) + across;
                if comptime!(tile.splits > 1) {
                    #[comptime]
                    if let ComptimeOption::Some(parts) = parts {
                        if token < work.count && work.column + column < problem.weight.rows {
                            parts[(work.split * routes + work.first + token) * problem.weight.rows
                                + work.column
                                + column] = value;
                        }
                    }
                } else if comptime!(!tile.scatters) {
                    let finished = shared.as_mut_slice().with_vector_size_mut::<Const<1>>();
                    finished[token * pitch + column] = Vector::cast_from(value);
                } else if token < work.count && work.column + column < problem.weight.rows {
                    out[members[token] as usize * problem.weight.rows + work.column + column] =
                        Vector::cast_from(value);
                }
            }
        }
    }
}

/// [`finish`] into `shared` on Hopper, whose products are so fast that this would else take much of a tile's time. A
/// lane's share of a fragment is one chunk.
#[cube]
pub fn finish_fragments<F: Float>(
    sums: &Array<f32>,
    scales: &Shared<[f32]>,
    work: &Work,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (block, operands) = (comptime!(tile.block()), comptime!(problem.operands()));
    let (pitch, transposed) = (comptime!(tile.output_pitch(&problem)), comptime!(tile.way.dequantises_in_registers()));
    let (first_token, first_row) = block_origin(tile);
    #[unroll]
    for i in 0..block.tokens {
        let first = first_token + comptime!(i * SIDE);
        if first < work.count {
            let mut own_scales = Array::<f32>::new(comptime!(block.per_lane()));
            #[unroll]
            for nth in 0..comptime!(block.per_lane()) {
                let (down, across) = position::<F>(nth, block);
                own_scales[nth] = scales[first + if transposed { across } else { down }];
            }
            #[unroll]
            for j in 0..comptime!(block.rows / operands) {
                let mut values = Chunk::<f32>::empty();
                let mut ups = Chunk::<f32>::empty();
                #[unroll]
                for nth in 0..CHUNK {
                    values.insert(nth, sums[comptime!(block.index(i, j * operands, nth))] * own_scales[nth]);
                    ups.insert(nth, sums[comptime!(block.index(i, (j + 1) * operands - 1, nth))] * own_scales[nth]);
                }
                if comptime!(problem.gated()) {
                    values = rounded::<F>(values);
                    #[unroll]
                    for nth in 0..CHUNK {
                        values.insert(nth, quick_silu(values.extract(nth)));
                    }
                    values = rounded::<F>(values) * rounded::<F>(ups);
                }
                let column = first_row / operands + comptime!(j * SIDE);
                store_fragment::<F>(
                    Chunk::<F>::cast_from(values),
                    shared,
                    first * pitch + column / CHUNK,
                    pitch,
                    transposed,
                );
            }
        }
    }
}

/// Rounds to `F`, a 16-bit type, in pairs. NVIDIA takes eight times as long for each single value.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
fn rounded<F: Float>(values: Chunk<f32>) -> Chunk<f32> {
    let (own, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    let dtype = comptime!(if own == bf16_type { "bf16x2" } else { "f16x2" });
    let mut pairs = Vector::<u32, Const<4>>::empty();
    #[unroll]
    for i in 0..4usize {
        let (low, high) = (values.extract(comptime!(2 * i)), values.extract(comptime!(2 * i + 1)));
        let mut pair = 0u32;
        gpu_asm!("cvt.rn.{dtype}.f32 {}, {}, {};", out(_) pair, in(_) high, in(_) low, options(pure, nomem));
        pairs.insert(i, pair);
    }
    Chunk::<f32>::cast_from(Chunk::<F>::reinterpret(pairs))
}

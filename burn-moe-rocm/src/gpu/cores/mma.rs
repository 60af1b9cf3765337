//! NVIDIA's 16×8×16 `mma`, two to a fragment, with operands loaded by `ldmatrix`.
//!
//! Both are written as assembly on single registers. CubeCL's wrappers copy each operand through several arrays, which
//! NVRTC takes seconds to see through.

use cubecl::prelude::*;
use half::bf16;

use super::{Block, SIDE};
use crate::gpu::launch::Chunk;
use crate::gpu::staging::address;

/// The row and column, within a result fragment, of this lane's `nth` sum.
#[cube]
pub fn position(#[comptime] nth: usize) -> (usize, usize) {
    let lane = UNIT_POS_X as usize;
    (lane / 4 + comptime!(nth % 4 / 2 * 8), lane % 4 * 2 + comptime!(nth / 4 * 8 + nth % 2))
}

/// [`super::multiply`] by `mma`.
#[cube]
pub fn multiply<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    tokens: usize,
    rows: usize,
    sums: &mut Array<f32>,
    #[comptime] block: Block,
) {
    let fragment_stride = comptime!(SIDE * block.pitch);
    // Eight lanes name the rows of each quarter of a fragment. The tokens' quarters go down first; the
    // weights' go along the depth first, so that each `mma` takes two neighbouring registers.
    let lane = UNIT_POS_X as usize;
    let tokens = tokens + lane % 16 * block.pitch + lane / 16;
    let rows = rows + (lane / 16 * 8 + lane % 8) * block.pitch + lane / 8 % 2;
    #[unroll]
    for step in 0..comptime!(block.chunks / 2) {
        let mut inputs = Sequence::<Array<u32>>::new();
        #[unroll]
        for i in 0..block.tokens {
            inputs.push(load::<F>(shared, tokens + comptime!(i * fragment_stride + 2 * step), false));
        }
        #[unroll]
        for j in 0..block.rows {
            let weights = load::<F>(shared, rows + comptime!(j * fragment_stride + 2 * step), false);
            #[unroll]
            for half in 0..2usize {
                #[unroll]
                for i in 0..block.tokens {
                    let first = comptime!(block.index(i, j, 4 * half));
                    execute::<F>(&inputs[i], &weights, sums, comptime!([0, 1, 2, 3]), comptime!(2 * half), first);
                }
            }
        }
    }
}

/// `ldmatrix`: loads a fragment's four 8×8 quarters, or their transposes, a word of each for every lane. Each run of
/// eight lanes names the rows of one quarter with its `at`.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn load<F: Float>(shared: &Shared<[Chunk<F>]>, at: usize, #[comptime] transposed: bool) -> Array<u32> {
    let row = address::<F, Const<8>>(shared, at);
    let form = comptime!(if transposed { "x4.trans" } else { "x4" });
    let mut loaded = Vector::<u32, Const<4>>::empty();
    gpu_asm!("ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {}, [{}];", out(_) loaded, in(_) row);
    let mut quarters = Array::<u32>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        quarters[i] = loaded.extract(i);
    }
    quarters
}

/// `sums[first..first + 4] += a·bᵀ`, for the words `a_at` of `a` and two of `b` from `b_at` on.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn execute<F: Float>(
    a: &Array<u32>,
    b: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] a_at: [usize; 4],
    #[comptime] b_at: usize,
    #[comptime] first: usize,
) {
    let (own, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    let dtype = comptime!(if own == bf16_type { "bf16" } else { "f16" });
    let (a0, a1, a2, a3) = (a[comptime!(a_at[0])], a[comptime!(a_at[1])], a[comptime!(a_at[2])], a[comptime!(a_at[3])]);
    let (b0, b1) = (b[b_at], b[b_at + 1]);
    let (c0, c1, c2, c3) = (sums[first], sums[first + 1], sums[first + 2], sums[first + 3]);
    let mut after = Vector::<f32, Const<4>>::empty();
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {}, {{{}, {}, {}, {}}}, {{{}, {}}}, {{{}, {}, {}, {}}};",
        out(_) after, in(_) a0, in(_) a1, in(_) a2, in(_) a3, in(_) b0, in(_) b1, in(_) c0, in(_) c1, in(_) c2, in(_) c3,
        options(nomem)
    );
    #[unroll]
    for i in 0..4usize {
        sums[first + i] = after.extract(i);
    }
}

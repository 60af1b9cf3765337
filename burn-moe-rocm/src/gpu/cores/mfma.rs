//! CDNA's 16×16×16 MFMA, on planes of 64.
//!
//! A lane supplies four values of row `lane % 16` of each operand, and holds column `lane % 16`, rows
//! `4·(lane / 16)..+4` of the result. It reads a whole chunk and feeds it to two instructions: that
//! permutes the depth, but in the same way for both operands.

use cubecl::prelude::*;

use super::{Block, SIDE};
use crate::gpu::launch::Chunk;
use crate::gpu::lowering::amd_instruction;

pub type Quad<E> = Vector<E, Const<4>>;

/// The row and column, within a result fragment, of this lane's `nth` sum.
#[cube]
pub fn position(#[comptime] nth: usize) -> (usize, usize) {
    let lane = UNIT_POS_X as usize;
    (lane / SIDE * 4 + nth, lane % SIDE)
}

#[cube]
fn half<F: Float>(chunk: Chunk<F>, #[comptime] which: usize) -> Quad<F> {
    let mut quad = Quad::<F>::empty();
    #[unroll]
    for i in 0..4usize {
        quad.insert(i, chunk.extract(comptime!(4 * which + i)));
    }
    quad
}

/// [`super::multiply`] by MFMA.
#[cube]
pub fn multiply<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    tokens: usize,
    rows: usize,
    sums: &mut Array<f32>,
    #[comptime] block: Block,
) {
    let own = UNIT_POS_X as usize % SIDE * block.pitch + UNIT_POS_X as usize / SIDE;
    let fragment_stride = comptime!(SIDE * block.pitch);
    #[unroll]
    for step in 0..comptime!(block.chunks / 4) {
        let mut inputs = Array::<Chunk<F>>::new(block.tokens);
        #[unroll]
        for i in 0..block.tokens {
            inputs[i] = shared[tokens + own + comptime!(i * fragment_stride + 4 * step)];
        }
        #[unroll]
        for j in 0..block.rows {
            let weights = shared[rows + own + comptime!(j * fragment_stride + 4 * step)];
            #[unroll]
            for i in 0..block.tokens {
                #[unroll]
                for which in 0..2usize {
                    let first = comptime!(block.index(i, j, 0));
                    execute::<F>(half::<F>(inputs[i], which), half::<F>(weights, which), sums, first);
                }
            }
        }
    }
}

/// `sums[first..first + 4] += a·bᵀ`.
#[cube]
pub fn execute<F: Float>(a: Quad<F>, b: Quad<F>, sums: &mut Array<f32>, #[comptime] first: usize) {
    let mut before = Quad::<f32>::empty();
    #[unroll]
    for nth in 0..4usize {
        before.insert(nth, sums[comptime!(first + nth)]);
    }
    let after = instruction::<F>(a, b, before);
    #[unroll]
    for nth in 0..4usize {
        sums[comptime!(first + nth)] = after.extract(nth);
    }
}

/// `a·bᵀ + c` for a whole plane.
#[cube]
#[allow(unused_variables, reason = "only the expansion has a body")]
fn instruction<F: Float>(a: Quad<F>, b: Quad<F>, c: Quad<f32>) -> Quad<f32> {
    intrinsic!(|scope| lowering::register(scope, [a.read_value(scope), b.read_value(scope), c.read_value(scope)]).into())
}

amd_instruction!(lowering, "moe.mfma", |ctx, rewriter, [mut a, mut b, c]| {
    let operand_type = cube_type_to_llvm(ctx, a.get_type(ctx));
    let name = if llvm_mangled_ty(ctx, operand_type) == "v4bf16" {
        // This form takes BF16 as integers.
        let word = IntegerType::get(ctx, 16, Signedness::Signless).into();
        let words = LlvmVectorType::get(ctx, word, 4, VectorTypeKind::Fixed).into();
        for operand in [&mut a, &mut b] {
            let cast = llvm::BitcastOp::new(ctx, *operand, words);
            *operand = insert(ctx, rewriter, &cast);
        }
        "llvm.amdgcn.mfma.f32.16x16x16bf16.1k"
    } else {
        "llvm.amdgcn.mfma.f32.16x16x16f16"
    };
    // No broadcast and no lane swizzle.
    let none = insert_i32_const(ctx, rewriter, 0);
    (name, vec![a, b, c, none, none, none])
});

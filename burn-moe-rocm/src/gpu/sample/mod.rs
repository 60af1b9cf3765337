//! Sampling, as [`Draw`](crate::Draw) defines it, in two kernels.
//!
//! The first applies biases, penalties and bans with many workgroups, and notes the largest score of each *block* of the
//! vocabulary. The second has one workgroup for each row. From those peaks it finds the few blocks that can hold a
//! token that the filters keep, and reads no others.

mod draw;
mod penalise;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::hardware::Hardware;
use super::launch::{THREADS, addresses, buffer, client, element, empty, grid};
use crate::sampling::table::HEADER;

/// Tokens that a workgroup of the first kernel takes. A block is at most as large.
const RANGE: usize = 2048;
/// The second kernel lists blocks in shared memory.
const MOST_BLOCKS: usize = 4096;
/// The largest vocabulary that has kernels.
pub const MAX_VOCABULARY: usize = RANGE * MOST_BLOCKS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Plan {
    vocabulary: usize,
    /// Scores in a row: the vocabulary, padded to whole ranges with negative infinity.
    padded: usize,
    /// Tokens in a block.
    block: usize,
    plane: usize,
}

impl Plan {
    fn blocks(&self) -> usize {
        self.padded / self.block
    }
}

/// Returns the ids, which it also writes to the room in `table` for `step`.
pub fn launch(logits: CubeTensor, table: &CubeTensor, step: usize) -> CubeTensor {
    let logits = into_contiguous(logits);
    let [rows, vocabulary] = logits.shape().dims();
    let padded = vocabulary.next_multiple_of(RANGE);
    let block = padded.div_ceil(MOST_BLOCKS).next_power_of_two().max(64);
    let plan = Plan { vocabulary, padded, block, plane: Hardware::of(&logits).plane };
    let scores = empty(&logits, [rows, padded], DType::F32);
    let peaks = empty(&logits, [rows, plan.blocks()], DType::F32);
    let ids = empty(&logits, [rows], DType::I32);
    // SAFETY: each workgroup is checked against the number of rows, and each token of a list against its range. The
    // table's own offsets are within it, with room for this step.
    unsafe {
        penalise::penalise_logits::launch_unchecked(
            &client(&logits),
            grid(rows * padded / RANGE),
            CubeDim::new_1d(THREADS as u32),
            addresses([&scores]),
            buffer(&logits),
            buffer(table),
            buffer(&scores),
            buffer(&peaks),
            rows,
            step,
            plan,
            element(logits.dtype),
        );
        draw::draw_token::launch_unchecked(
            &client(&logits),
            grid(rows),
            CubeDim::new_1d(THREADS as u32),
            addresses([&scores]),
            buffer(&scores),
            buffer(&peaks),
            buffer(table),
            buffer(&ids),
            rows,
            step,
            plan,
            element(DType::F32),
        );
    }
    ids
}

/// A field of a row's header.
#[cube]
fn field(table: &[i32], row: usize, #[comptime] field: usize) -> u32 {
    u32::reinterpret(table[row * HEADER + field])
}

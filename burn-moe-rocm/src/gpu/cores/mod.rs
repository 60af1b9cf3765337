//! One plane's product of two staged operands, on whatever matrix instructions the device has.
//!
//! Both operands lie in shared memory as rows of chunks along the depth. The result is held as fragments
//! of [`SIDE`] by [`SIDE`] sums, each spread over the lanes in the hardware's own way.

pub mod fragment;
mod mfma;
mod mma;
mod plain;
mod wmma;

use cubecl::prelude::*;

use super::launch::Chunk;

/// Rows and columns of a fragment, the tile that matrix cores multiply.
pub const SIDE: usize = 16;

/// The matrix instructions that a kernel multiplies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cores {
    /// No matrix instructions. F32 always runs here, since matrix cores would narrow it.
    Plain,
    /// AMD's WMMA, with the number of lanes that share a row's depth: 1 on RDNA 3, and 2 on RDNA 4.
    Wmma(usize),
    /// AMD's MFMA, on CDNA 2 and 3.
    Mfma,
    /// NVIDIA's `mma`, from Ampere on, through NVRTC.
    Mma,
}

/// A plane's share of a workgroup's tile: a grid of result fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// Fragments along the tokens and along the weight rows.
    pub tokens: usize,
    pub rows: usize,
    /// Chunks in a staged row, and from one row to the next.
    pub chunks: usize,
    pub pitch: usize,
    pub cores: Cores,
    pub plane: usize,
}

impl Block {
    /// The sums of one fragment that a lane holds.
    pub fn per_lane(&self) -> usize {
        SIDE * SIDE / self.plane
    }

    /// All the sums that a lane holds.
    pub fn sums(&self) -> usize {
        self.tokens * self.rows * self.per_lane()
    }

    /// Where a lane keeps its `nth` sum of fragment `(i, j)`.
    pub fn index(&self, i: usize, j: usize, nth: usize) -> usize {
        (i * self.rows + j) * self.per_lane() + nth
    }
}

/// `sums += tokens · rowsᵀ`, where the operands start at those chunks of `shared`.
#[cube]
pub fn multiply<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    tokens: usize,
    rows: usize,
    sums: &mut Array<f32>,
    #[comptime] block: Block,
) {
    match comptime!(block.cores) {
        Cores::Plain => plain::multiply::<F>(shared, tokens, rows, sums, block),
        Cores::Wmma(_) => wmma::multiply::<F>(shared, tokens, rows, sums, block),
        Cores::Mfma => mfma::multiply::<F>(shared, tokens, rows, sums, block),
        Cores::Mma => mma::multiply::<F>(shared, tokens, rows, sums, block),
    }
}

/// The token and the weight row, within a fragment, of this lane's `nth` sum.
#[cube]
pub fn position<F: Float>(#[comptime] nth: usize, #[comptime] block: Block) -> (usize, usize) {
    match comptime!(block.cores) {
        Cores::Plain => plain::position(nth, block),
        Cores::Wmma(_) => wmma::position::<F>(nth),
        Cores::Mfma => mfma::position(nth),
        Cores::Mma => mma::position(nth),
    }
}

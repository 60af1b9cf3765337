//! The GEMM main loop that dequantises packed weights in registers, so they reach the matrix cores without passing
//! through shared memory.
//!
//! Each plane has weight rows of its own, and all of the tile's routes. A lane dequantises one sub-block of each row
//! that it supplies, and multiplies it by the same sub-block of the activations, which alone are staged. So a slice of
//! the depth has a sub-block for each of [`Cores::parts`](crate::gpu::cores::Cores::parts).

use cubecl::prelude::*;

use super::tile::Tile;
use super::work::{Work, block_origin, loader};
use crate::gpu::cores::{SIDE, fragment};
use crate::gpu::decode::{Fetched, Portion, Spot};
use crate::gpu::gemm::Problem;
use crate::gpu::launch::{CHUNK, Chunk};
use crate::gpu::staging::copy;
use crate::gpu::stored::View;
use crate::gpu::unpack::SUB_BLOCK_CHUNKS;

/// A lane's rows of one weight: [`Cores::rows`](crate::gpu::cores::Cores::rows) for each fragment.
#[derive(CubeType)]
struct Held<W: Float> {
    rows: Sequence<Fetched<W>>,
    /// The same rows in the next slice of the depth, whose loads are in flight.
    next: Sequence<Fetched<W>>,
    expert: usize,
    first: usize,
    #[cube(comptime)]
    count: usize,
    #[cube(comptime)]
    view: View,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl<W: Float> Held<W> {
    fn new(
        expert: usize,
        first: usize,
        #[comptime] fragments: usize,
        #[comptime] view: View,
        #[comptime] tile: Tile,
    ) -> Self {
        let count = comptime!(fragments * tile.cores.rows());
        let portion = comptime!(Portion { view, rows: 1, span: SUB_BLOCK_CHUNKS });
        let mut rows = Sequence::<Fetched<W>>::new();
        let mut next = Sequence::<Fetched<W>>::new();
        #[unroll]
        for _ in 0..count {
            rows.push(Fetched::<W>::new(portion));
            next.push(Fetched::<W>::new(portion));
        }
        Held::<W> { rows, next, expert, first, count, view, tile }
    }

    fn spot(&self, step: usize, #[comptime] nth: usize) -> Spot {
        let (view, tile) = (comptime!(self.view), comptime!(self.tile));
        Spot { expert: self.expert, row: self.first + own_row(nth, tile), piece: own_sub_block(step, view, tile) }
    }

    fn load<N: Size>(&mut self, values: &[Vector<W, N>], step: usize) {
        #[unroll]
        for nth in 0..comptime!(self.count) {
            let spot = self.spot(step, nth);
            self.next.index_mut(nth).load::<N>(values, &spot);
        }
    }

    fn advance(&mut self) {
        #[unroll]
        for nth in 0..comptime!(self.count) {
            self.rows.index_mut(nth).copy_words(self.next.index(nth));
        }
    }

    /// Dequantises this lane's sub-block of each row into `out`, from the block's `first`th fragment of rows on.
    fn decode<F: Float, N: Size>(
        &self,
        values: &[Vector<W, N>],
        step: usize,
        out: &mut Array<u32>,
        #[comptime] first: usize,
    ) {
        #[unroll]
        for nth in 0..comptime!(self.count) {
            let sub_block = self.rows.index(nth).decode::<F, N>(values, &self.spot(step, nth), 0usize);
            put_sub_block::<F>(&sub_block, out, first, nth, comptime!(self.tile));
        }
    }
}

/// Words in a dequantised sub-block, at two 16-bit values to a word.
pub const SUB_BLOCK_WORDS: usize = SUB_BLOCK_CHUNKS * CHUNK / 2;

/// The `nth` row that this lane supplies, among its plane's rows of one weight.
#[cube]
pub fn own_row(#[comptime] nth: usize, #[comptime] tile: Tile) -> usize {
    comptime!(nth / tile.cores.rows() * SIDE) + fragment::row(comptime!(nth % tile.cores.rows()), tile.cores)
}

/// The index in the row of this lane's sub-block of the slice `step`. Past the depth it is the row's last, which is
/// then multiplied by zeros.
#[cube]
pub fn own_sub_block(step: usize, #[comptime] view: View, #[comptime] tile: Tile) -> usize {
    let sub_block = step * comptime!(tile.cores.parts()) + fragment::part(tile.cores);
    if comptime!(view.chunks().is_multiple_of(tile.chunks)) {
        sub_block
    } else {
        min(sub_block, comptime!(view.chunks() / SUB_BLOCK_CHUNKS - 1))
    }
}

/// Scatters a dequantised sub-block of this lane's `nth` row into the operands in `out`. The weight's rows start at the
/// block's `first`th fragment of rows.
#[cube]
pub fn put_sub_block<F: Float>(
    sub_block: &Array<Chunk<F>>,
    out: &mut Array<u32>,
    #[comptime] first: usize,
    #[comptime] nth: usize,
    #[comptime] tile: Tile,
) {
    let rows = comptime!(tile.cores.rows());
    let at = comptime!((first + nth / rows) * rows * SUB_BLOCK_WORDS);
    #[unroll]
    for chunk in 0..SUB_BLOCK_CHUNKS {
        fragment::put::<F>(sub_block[chunk], out, at, comptime!(nth % rows), chunk, tile.cores);
    }
}

/// Adds this plane's block of the product to `sums`, a slice of the depth at a time. The block has two fragments of
/// rows: one of the gate and one of up, if there are both.
#[cube]
pub fn accumulate<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    x: &[Vector<F, NX>],
    weight: &[Vector<W, NW>],
    up: &[Vector<U, NU>],
    work: &Work,
    x_starts: &Array<usize>,
    shared: &mut Shared<[Chunk<F>]>,
    sums: &mut Array<f32>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (x, operands) = (x.downcast::<Chunk<F>>(), comptime!(problem.operands()));
    let (_, staged_row) = block_origin(tile);
    let first = work.column + staged_row / operands;
    let mut weights = Held::<W>::new(work.expert, first, comptime!(2 / operands), problem.weight, tile);
    let mut ups = Held::<U>::new(work.expert, first, comptime!(operands - 1), problem.up, tile);
    weights.load::<NW>(weight, work.first_step);
    ups.load::<NU>(up, work.first_step);

    let steps = work.first_step + comptime!(tile.steps(&problem));
    for step in work.first_step..steps {
        weights.advance();
        ups.advance();
        sync_cube();
        stage::<F>(x, work, x_starts, step, shared, problem, tile);
        // The branch also keeps the compiler from putting these loads off until after the work below.
        if step + 1 < steps {
            weights.load::<NW>(weight, step + 1);
            ups.load::<NU>(up, step + 1);
        }
        sync_cube();
        let mut decoded = Array::<u32>::new(comptime!(2 * tile.cores.rows() * SUB_BLOCK_WORDS));
        weights.decode::<F, NW>(weight, step, &mut decoded, 0usize);
        ups.decode::<F, NU>(up, step, &mut decoded, 1usize);
        multiply::<F>(&decoded, &*shared, 0usize, work, sums, tile);
    }
}

/// Where in a staged row a sub-block's chunk lies. The lanes that read at once then find theirs in different banks.
#[cube]
fn staged_chunk(sub_block: usize, chunk: usize, #[comptime] tile: Tile) -> usize {
    (chunk / 2 * comptime!(tile.cores.parts()) + sub_block) * 2 + chunk % 2
}

/// This thread's share of staging the inputs of a slice.
#[cube]
pub fn stage<F: Float>(
    x: &[Chunk<F>],
    work: &Work,
    x_starts: &Array<usize>,
    step: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (loader, own) = loader(tile);
    let chunk = step * tile.chunks + own;
    let first = step % tile.stages * comptime!(tile.stage())
        + staged_chunk(own / SUB_BLOCK_CHUNKS, own % SUB_BLOCK_CHUNKS, tile);
    #[unroll]
    for i in 0..comptime!(tile.tokens_per_loader()) {
        let token = loader + comptime!(i * tile.loaders());
        let to = first + token * comptime!(tile.block().pitch);
        // A fragment with no route is not multiplied. Other rows with none are, but their results are not stored,
        // and asynchronous copies of the same row would queue up in the cache.
        let needed_by = if comptime!(tile.copies) { token } else { token / SIDE * SIDE };
        if needed_by < work.count {
            if comptime!(problem.x.chunks().is_multiple_of(tile.chunks)) || chunk < comptime!(problem.x.chunks()) {
                copy::<F, Const<CHUNK>>(x, x_starts[i] / CHUNK + chunk, shared, to, tile.copies);
            } else {
                shared[to] = Chunk::<F>::zeroed();
            }
        }
    }
}

/// Adds to `sums` the products of the dequantised rows and the activations that are staged from `start` on.
#[cube]
pub fn multiply<F: Float>(
    decoded: &Array<u32>,
    shared: &Shared<[Chunk<F>]>,
    start: usize,
    work: &Work,
    sums: &mut Array<f32>,
    #[comptime] tile: Tile,
) {
    let (cores, block) = (comptime!(tile.cores), comptime!(tile.block()));
    let slice_words = comptime!(cores.rows() * SUB_BLOCK_WORDS);
    #[unroll]
    for i in 0..block.tokens {
        if comptime!(i == 0) || work.count > comptime!(i * SIDE) {
            let mut inputs = Array::<u32>::new(slice_words);
            #[unroll]
            for chunk in 0..SUB_BLOCK_CHUNKS {
                #[unroll]
                for row in 0..comptime!(cores.rows() * tile.present / tile.tokens) {
                    let token = comptime!(i * SIDE) + fragment::row(row, cores);
                    let values = shared[start + token * block.pitch + staged_chunk(fragment::part(cores), chunk, tile)];
                    fragment::put::<F>(values, &mut inputs, 0usize, row, chunk, cores);
                }
            }
            #[unroll]
            for nth in 0..comptime!(slice_words / cores.words()) {
                #[unroll]
                for j in 0..2usize {
                    let at = comptime!(nth * cores.words());
                    let starts = comptime!([j * slice_words + at, at, block.index(i, j, 0)]);
                    if comptime!(tile.present < tile.tokens) {
                        fragment::multiply_half::<F>(decoded, &inputs, sums, starts, 0usize);
                    } else {
                        fragment::multiply::<F>(decoded, &inputs, sums, starts, cores);
                    }
                }
            }
        }
    }
}

//! Hopper's `wgmma` on packed weights. They are dequantised in registers as in [`async_dequant`](super::async_dequant),
//! whose main loop this shares, and are the instruction's first operand. The routes are its second, in shared memory.
//!
//! A lane holds one sub-block of a slice, where the instruction expects every fourth pair of values. So the activations
//! are first [interleaved](interleave) to match. A stage has two halves of 128 bytes a route, swizzled as in
//! [`warpgroups`](crate::gpu::warpgroups).

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::register_dequant::SUB_BLOCK_WORDS;
use super::tile::Tile;
use super::work::{Work, loader};
use crate::gpu::early::await_inputs;
use crate::gpu::gemm::Problem;
use crate::gpu::launch::{CHUNK, Chunk, THREADS, addresses, buffer, client, empty, grid};
use crate::gpu::staging::copy;
use crate::gpu::stored::Stored;
use crate::gpu::warpgroups::{commit, descriptor, fence, multiply_registers, wait};

/// Values in a slice of the depth.
pub const SLICE: usize = 128;
/// A tile multiplies its routes in steps of this many, as far as it has any.
const ROUTES: usize = 32;

type Quad = Vector<u32, Const<4>>;

/// A contiguous copy of 16-bit activations in which each slice's four sub-blocks take turns, a pair of values at a time.
pub fn interleave(x: &Stored) -> CubeTensor {
    let [rows, depth] = x.tensor.shape().dims();
    let out = empty(&x.tensor, [rows, depth], x.tensor.dtype);
    let count = rows * depth / CHUNK / 4;
    // SAFETY: each thread is checked against the number of chunks, and rows are whole slices.
    unsafe {
        interleave_slices_early::launch_unchecked(
            &client(&out),
            grid(count.div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&x.tensor]),
            buffer(&x.tensor),
            buffer(&out),
            count,
            depth / SLICE,
            x.view.row_stride / CHUNK,
        );
    }
    out
}

/// A thread transposes the words of the same chunk of a slice's four sub-blocks.
#[cube(launch_unchecked, address_type = "dynamic")]
fn interleave_slices_early(
    x: &[Quad],
    out: &mut [Quad],
    count: usize,
    #[comptime] slices: usize,
    #[comptime] pitch: usize,
) {
    await_inputs();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index < count {
        let (slice, chunk) = (index / 4, index % 4);
        let mut loaded = Array::<Quad>::new(4usize);
        #[unroll]
        for sub_block in 0..4usize {
            loaded[sub_block] = x[slice / slices * pitch + slice % slices * 16 + comptime!(4 * sub_block) + chunk];
        }
        #[unroll]
        for word in 0..4usize {
            let mut dealt = Quad::empty();
            #[unroll]
            for sub_block in 0..4usize {
                dealt.insert(sub_block, loaded[sub_block].extract(word));
            }
            out[4 * index + word] = dealt;
        }
    }
}

/// Starts this thread's copies of the interleaved activations of a slice. A row with no route keeps whatever it held,
/// and its results are not stored.
#[cube]
pub fn stage<F: Float>(
    x: &[Chunk<F>],
    work: &Work,
    members: &Shared<[u32]>,
    step: usize,
    shared: &mut Shared<[Chunk<F>]>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (loader, own) = loader(tile);
    let first = step % tile.stages * comptime!(tile.stage())
        + own / 8 * comptime!(8 * tile.tokens)
        + ((own % 8) ^ (loader % 8));
    for token in range_stepped(loader, work.count, comptime!(tile.loaders())) {
        let row = members[token] as usize / problem.routes_per_row * comptime!(problem.x.chunks());
        copy::<F, Const<CHUNK>>(x, row + step * tile.chunks + own, shared, first + 8 * token, true);
    }
}

/// Adds the products of the dequantised rows and the stage at `start` to the named sums, and waits for them. Another
/// workgroup has the matrix cores while this one dequantises.
#[cube]
pub fn multiply<F: Float>(
    decoded: &Array<u32>,
    shared: &Shared<[Chunk<F>]>,
    start: usize,
    work: &Work,
    #[comptime] tile: Tile,
) {
    let stage = descriptor::<F>(shared) + start as u32;
    #[unroll]
    for steps in 1..comptime!(tile.tokens / ROUTES + 1) {
        if work.count.div_ceil(ROUTES) == steps {
            fence();
            #[unroll]
            for nth in 0..16usize {
                let (fragment, j) = (comptime!(nth / 2), comptime!(nth % 2));
                let sums = comptime!(
                    (0..steps * ROUTES / 2).map(|at| tile.block().index(at / 8, j, at % 8)).collect::<Vec<_>>()
                );
                let routes = stage + comptime!((fragment / 4 * 8 * tile.tokens + fragment % 4 * 2) as u32);
                multiply_registers::<F>(
                    decoded,
                    comptime!(2 * j * SUB_BLOCK_WORDS + 4 * fragment),
                    routes,
                    sums,
                    false,
                );
            }
            commit();
            wait(0usize);
        }
    }
}

//! Hopper's `wgmma`: four planes multiply 64 routes by all of a tile's rows, straight from shared memory, while
//! their threads start the next copies.
//!
//! A staged row is 128 bytes, and its chunk `c` lies at `c ^ (row % 8)`. The sums come out as those of `mma` do.

use cubecl::prelude::*;
use half::bf16;

use super::async_plain::start_slice;
use super::tile::Tile;
use super::work::Work;
use crate::gpu::gemm::Problem;
use crate::gpu::launch::Chunk;
use crate::gpu::staging::{address, wait};

/// The bytes after which the swizzle repeats. Stages start at multiples of it.
pub const PERIOD: usize = 1024;
/// Routes for each warpgroup.
const ROUTES: usize = 64;
/// What a descriptor says beside its address: [`PERIOD`] from eight rows to the next, and the swizzle.
const LAYOUT: u64 = 1 << 16 | (PERIOD as u64 / 16) << 32 | 1 << 62;

/// Sets `sums` to this plane's block of the product. The depth must be a whole number of slices.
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
    let (x, weight, up) = (x.downcast::<Chunk<F>>(), weight.downcast::<Chunk<F>>(), up.downcast::<Chunk<F>>());
    let count = comptime!(tile.block().sums());
    declare_sums(count);

    // One stage is being multiplied, and the one before may still be.
    let ahead = comptime!(tile.stages - 2);
    for step in 0..ahead {
        start_slice::<F>(x, weight, up, work, x_starts, step, shared, problem, tile);
    }
    let first = descriptor::<F>(&*shared);
    let own = UNIT_POS_Y as usize / 4 * comptime!(ROUTES * tile.chunks);
    // An expert's last tile may leave a warpgroup no routes. It then only copies.
    let has_routes = UNIT_POS_Y as usize / 4 * ROUTES < work.count;
    for step in 0..comptime!(tile.steps(&problem)) {
        wait(comptime!(ahead - 1));
        gpu_asm!("fence.proxy.async.shared::cta;");
        sync_cube();
        let stage = first + (step % tile.stages * comptime!(tile.stage())) as u64;
        if has_routes {
            let rows = stage + comptime!((tile.tokens * tile.chunks) as u64);
            multiply::<F>(stage + own as u64, rows, count, comptime!([false; 2]));
        }
        start_slice::<F>(x, weight, up, work, x_starts, step + ahead, shared, problem, tile);
        gpu_asm!("wgmma.wait_group.sync.aligned 1;");
    }
    gpu_asm!("wgmma.wait_group.sync.aligned 0;");
    read_sums(sums, count);
}

/// Makes the sums, as zeros. CubeCL's assembly has no operand that is both read and written, so they are registers with
/// names.
#[cube]
pub fn declare_sums(#[comptime] count: usize) {
    gpu_asm!(".reg .f32 sum<{count}>;");
    #[unroll]
    for i in 0..count {
        let i = comptime!(i);
        gpu_asm!("mov.f32 sum{i}, 0f00000000;");
    }
}

#[cube]
pub fn read_sums(sums: &mut Array<f32>, #[comptime] count: usize) {
    #[unroll]
    for i in 0..count {
        sums[i] = sum(i);
    }
}

/// The descriptor of swizzled rows at the start of `shared`. Adding a number of chunks moves it.
#[cube]
pub fn descriptor<F: Float>(shared: &Shared<[Chunk<F>]>) -> u64 {
    address::<F, Const<8>>(shared, 0usize) / 16 % 16_384 + LAYOUT
}

/// Starts the `wgmma`s of 64 terms into `count` sums of each thread, given the shared-memory descriptors of the two
/// operands. One that is `transposed` has a staged row for each term.
#[cube]
pub fn multiply<F: Float>(left: u64, right: u64, #[comptime] count: usize, #[comptime] transposed: [bool; 2]) {
    let (own, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    let instruction = comptime!({
        let dtype = if own == bf16_type { "bf16" } else { "f16" };
        let sums = (0..count).map(|i| format!("sum{i}")).collect::<Vec<_>>().join(", ");
        format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{dtype}.{dtype} {{{sums}}}", 2 * count)
    });
    let flags = comptime!(format!("1, 1, 1, {}, {}", u8::from(transposed[0]), u8::from(transposed[1])));
    // The chunks from one instruction's 16 terms to the next's.
    let steps = comptime!(transposed.map(|it| if it { 128u64 } else { 2 }));
    gpu_asm!("wgmma.fence.sync.aligned;");
    #[unroll]
    for nth in 0..4usize {
        let (a, b) = (left + comptime!(steps[0] * nth as u64), right + comptime!(steps[1] * nth as u64));
        gpu_asm!("{instruction}, {}, {}, {flags};", in(_) a, in(_) b);
    }
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
fn sum(#[comptime] index: usize) -> f32 {
    let mut value = 0.0f32;
    gpu_asm!("mov.f32 {}, sum{index};", out(_) value);
    value
}

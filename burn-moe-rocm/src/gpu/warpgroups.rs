//! Hopper's `wgmma`: four planes, a *warpgroup*, multiply 64 rows by an operand in shared memory, while their threads
//! go on with other work.
//!
//! A staged row is 128 bytes, and its chunk `c` lies at `c ^ (row % 8)`. The sums come out as those of `mma` do. CubeCL's
//! assembly has no operand that is both read and written, so they are registers with names.

use cubecl::prelude::*;
use half::bf16;

use super::launch::Chunk;
use super::staging::address;

/// The bytes after which the swizzle repeats. Stages start at multiples of it.
pub const PERIOD: usize = 1024;
/// The high word of every descriptor: [`PERIOD`] from eight rows to the next, and the swizzle.
const LAYOUT: u32 = (PERIOD as u32 / 16) | (1 << 30);

/// The low word of the descriptor of swizzled rows at the start of `shared`. Adding a number of chunks moves it.
#[cube]
pub fn descriptor<F: Float>(shared: &Shared<[Chunk<F>]>) -> u32 {
    address::<F, Const<8>>(shared, 0usize) / 16 % 16_384 + 65_536
}

/// What to add to the descriptor of a transposed operand, which has a staged row for each term, and whose next 64
/// columns are `stride` chunks further on.
pub const fn transposed(stride: usize) -> u32 {
    (stride as u32 - 1) << 16
}

/// The number of this thread's warpgroup. The compiler knows it to be the same in all lanes, and so keeps descriptors in
/// the scalar registers that `wgmma` reads them from.
#[cube]
pub fn warpgroup() -> usize {
    plane_shuffle(UNIT_POS_Y / 4, 0u32) as usize
}

/// Makes the sums, as zeros, and room for two descriptors.
#[cube]
pub fn declare_sums(#[comptime] count: usize) {
    gpu_asm!(".reg .f32 sum<{count}>; .reg .b64 left, right;");
    #[unroll]
    for i in 0..count {
        let i = comptime!(i);
        gpu_asm!("mov.f32 sum{i}, 0f00000000;");
    }
}

#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn sum(#[comptime] index: usize) -> f32 {
    let mut value = 0.0f32;
    gpu_asm!("mov.f32 {}, sum{index};", out(_) value);
    value
}

#[cube]
pub fn scale_sum(#[comptime] index: usize, factor: f32) {
    gpu_asm!("mul.f32 sum{index}, sum{index}, {};", in(_) factor);
}

#[cube]
pub fn read_sums(sums: &mut Array<f32>, #[comptime] count: usize) {
    #[unroll]
    for i in 0..count {
        sums[i] = sum(i);
    }
}

/// `stmatrix`: stores a fragment in the order of its sums, or its transpose, at `shared[start]`, in rows `pitch` chunks apart.
#[cube]
pub fn store_fragment<F: Float>(
    values: Chunk<F>,
    shared: &mut Shared<[Chunk<F>]>,
    start: usize,
    #[comptime] pitch: usize,
    #[comptime] transposed: bool,
) {
    // Eight lanes name the rows of each quarter.
    let lane = UNIT_POS_X as usize;
    let own =
        if transposed { (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 } else { lane % 16 * pitch + lane / 16 };
    let row = address::<F, Const<8>>(&*shared, start + own);
    let words = Vector::<u32, Const<4>>::reinterpret(values);
    let (a, b, c, d) = (words.extract(0usize), words.extract(1usize), words.extract(2usize), words.extract(3usize));
    let form = comptime!(if transposed { "x4.trans" } else { "x4" });
    gpu_asm!("stmatrix.sync.aligned.m8n8.{form}.shared.b16 [{}], {{{}, {}, {}, {}}};", in(_) row, in(_) a, in(_) b, in(_) c, in(_) d);
}

/// Lets `wgmma` read what this thread's copies have put in shared memory. Other threads' copies need a barrier after it.
#[cube]
pub fn publish_copies() {
    gpu_asm!("fence.proxy.async.shared::cta;");
}

/// Comes between writing the sums or an operand's registers, and the products that read them.
#[cube]
pub fn fence() {
    gpu_asm!("wgmma.fence.sync.aligned;");
}

/// Makes one group of the products that have been started.
#[cube]
pub fn commit() {
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

/// Waits for all but the last `pending` groups.
#[cube]
pub fn wait(#[comptime] pending: usize) {
    gpu_asm!("wgmma.wait_group.sync.aligned {pending};");
}

/// The start of the instruction that multiplies 16 terms into these sums.
fn instruction(sums: &[usize], is_bf16: bool) -> String {
    let dtype = if is_bf16 { "bf16" } else { "f16" };
    let names = sums.iter().map(|i| format!("sum{i}")).collect::<Vec<_>>().join(", ");
    format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{dtype}.{dtype} {{{names}}}", 2 * sums.len())
}

/// Starts one group of products, of 64 terms into `count` sums of each thread, given the descriptors of the two
/// operands.
#[cube]
pub fn multiply<F: Float>(left: u32, right: u32, #[comptime] count: usize, #[comptime] transposed: [bool; 2]) {
    // The chunks from one instruction's 16 terms to the next's.
    let steps = comptime!(transposed.map(|it| if it { 128u32 } else { 2 }));
    fence();
    #[unroll]
    for nth in 0..4u32 {
        let (a, b) = (left + comptime!(steps[0] * nth), right + comptime!(steps[1] * nth));
        multiply_shared::<F>(a, b, comptime!((0..count).collect::<Vec<_>>()), true, transposed);
    }
    commit();
}

/// Starts the product of 16 terms of two operands in shared memory. It `adds` to `sums`, or else replaces them.
#[cube]
pub fn multiply_shared<F: Float>(
    left: u32,
    right: u32,
    #[comptime] sums: Vec<usize>,
    #[comptime] adds: bool,
    #[comptime] transposed: [bool; 2],
) {
    let (own, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    let instruction = comptime!(instruction(&sums, own == bf16_type));
    let flags =
        comptime!(format!("{}, 1, 1, {}, {}", u8::from(adds), u8::from(transposed[0]), u8::from(transposed[1])));
    let layout = comptime!(LAYOUT);
    gpu_asm!("mov.b64 left, {{{}, {layout}}}; mov.b64 right, {{{}, {layout}}}; {instruction}, left, right, {flags};", in(_) left, in(_) right);
}

/// Starts the product of the planes' fragments at `left[at..]` and 16 terms of `right`. It adds to `sums`.
///
/// `left` must be written anew before each use. NVIDIA's assembler (13.0) reuses its registers once the product has ended,
/// even if a loop comes back to them.
#[cube]
pub fn multiply_registers<F: Float>(
    left: &Array<u32>,
    #[comptime] at: usize,
    right: u32,
    #[comptime] sums: Vec<usize>,
    #[comptime] transposed: bool,
) {
    let (own, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    let instruction = comptime!(instruction(&sums, own == bf16_type));
    let flags = comptime!(format!("1, 1, 1, {}", u8::from(transposed)));
    let layout = comptime!(LAYOUT);
    let (a0, a1, a2, a3) = (left[at], left[at + 2], left[at + 1], left[at + 3]);
    gpu_asm!("mov.b64 right, {{{}, {layout}}}; {instruction}, {{{}, {}, {}, {}}}, right, {flags};", in(_) right, in(_) a0, in(_) a1, in(_) a2, in(_) a3);
}

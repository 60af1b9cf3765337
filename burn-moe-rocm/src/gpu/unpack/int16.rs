//! Integer dot products of weight codes and int16 activations, for relaxed GEMV. No weight is dequantised.
//!
//! A sub-block of activations is quantised to int16 with one scale, and each int16 is split into a high and a low byte,
//! both signed. That is eight bits finer than BF16 for the sub-block's largest value, and two instructions take four
//! codes.

use cubecl::prelude::*;

use super::scales::of_half;
use super::{Reader, grid, look_up_run, quad};
use crate::gpu::intrinsics::{Dialect, dot4, permute, prmt};
use crate::gpu::launch::{CHUNK, Chunk, Words};
use crate::packed::packing::LARGEST_INT16;

/// 128-bit vectors that a quantised sub-block takes: the high and the low bytes of each half, then its scale and the
/// sum of each half. An odd number puts neighbouring sub-blocks in different banks.
pub const VECTORS: usize = 5;

type Bits = Vector<u32, Const<4>>;

/// Quantises 16 activations, the half sub-block numbered `half`, and writes them to `shared` if `wanted`. The
/// neighbouring lane must hold the other half, since the two share a scale.
#[cube]
pub fn stage(
    values: &Array<Chunk<f32>>,
    half: usize,
    wanted: bool,
    shared: &mut Shared<[Words]>,
    #[comptime] dialect: Dialect,
) {
    // Compared as integers, so that NaN wins, and reaches the result through the scale.
    let mut peak = comptime!(1e-30f32.to_bits()).runtime();
    #[unroll]
    for i in 0..comptime!(2 * CHUNK) {
        peak = max(peak, u32::reinterpret(values[comptime!(i / CHUNK)].extract(comptime!(i % CHUNK))) & 0x7fff_ffff);
    }
    let largest = f32::reinterpret(max(peak, plane_shuffle_xor(peak, 1u32)));
    let (factor, scale) = (LARGEST_INT16 / largest, largest * comptime!(LARGEST_INT16.recip()));

    let mut highs = Bits::empty();
    let mut lows = Bits::empty();
    let mut high_total = 0i32;
    let mut low_total = 0i32;
    #[unroll]
    for q in 0..4usize {
        // Adding 1.5·2²³ rounds to an integer in the low bits. With 128 more, its second byte is the int16's high byte.
        let mut rounded = Array::<u32>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            let value = values[comptime!(q / 2)].extract(comptime!(q % 2 * 4 + i));
            rounded[i] = u32::reinterpret(fma(value, factor, 12_583_040.0f32));
        }
        let first = permute(rounded[0], rounded[1], 0x0501_0400u32, dialect);
        let second = permute(rounded[2], rounded[3], 0x0501_0400u32, dialect);
        let high = permute(first, second, 0x0706_0302u32, dialect);
        let low = permute(first, second, 0x0504_0100u32, dialect) ^ 0x8080_8080u32;
        highs.insert(q, high);
        lows.insert(q, low);
        high_total = dot4(high, 0x0101_0101u32, high_total, dialect);
        low_total = dot4(low, 0x0101_0101u32, low_total, dialect);
    }
    let total = f32::cast_from(high_total * 256 + low_total);
    let mut sizes = Words::new(scale);
    sizes.insert(1usize, total);
    sizes.insert(2usize, plane_shuffle_xor(total, 1u32));
    if wanted {
        let at = half / 2 * VECTORS + half % 2 * 2;
        shared[at] = Words::reinterpret(highs);
        shared[at + 1] = Words::reinterpret(lows);
        if half % 2 == 0 {
            shared[at + 4] = sizes;
        }
    }
}

/// The four activation bytes that multiply quad `q` of a sub-block's codes. `quantised[first]` holds the high or the
/// low bytes of the sub-block's first half, and `quantised[first + 2]` those of its second.
#[cube]
fn partners(
    quantised: &Array<Words>,
    #[comptime] first: usize,
    #[comptime] q: usize,
    #[comptime] reader: Reader,
) -> u32 {
    if comptime!(reader.multiplies_runs()) {
        // A run alternates between the halves. Activations serve several rows, so it is cheaper to reorder them.
        let (early, late) =
            (quantised[first].extract(comptime!(q % 4)), quantised[first + 2].extract(comptime!(q % 4)));
        prmt(
            u32::reinterpret(early),
            u32::reinterpret(late),
            comptime!(if q < 4 { 0x5140u32 } else { 0x7362 }).runtime(),
        )
    } else {
        u32::reinterpret(quantised[comptime!(first + q / 4 * 2)].extract(comptime!(q % 4)))
    }
}

/// `sum` plus the dot product of `quantised` and the sub-blocks that were loaded to `words[at..]`, which must
/// [have integer products](crate::packed::Packing::has_integer_products). Scales, zeros and minima are applied to the
/// sums.
#[cube]
pub fn dot<W: Float, N: Size>(
    values: &[Vector<W, N>],
    words: &Array<u32>,
    sub_block: usize,
    quantised: &Array<Words>,
    sum: f32,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) -> f32 {
    if comptime!(reader.packing.grid().is_some()) {
        let wide = grid::widen::<W, N>(values, words, sub_block, at, sub_blocks, reader);
        dot_codes(&wide, sub_block, quantised, sum, 0usize, sub_blocks, comptime!(reader.widened()))
    } else {
        dot_codes(words, sub_block, quantised, sum, at, sub_blocks, reader)
    }
}

/// [`dot`], for codes that index no grid.
#[cube]
fn dot_codes(
    words: &Array<u32>,
    sub_block: usize,
    quantised: &Array<Words>,
    sum: f32,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) -> f32 {
    let halves = comptime!(if reader.packing.scales_halves() { 1usize } else { 2usize });
    // Flipping its top bit takes 128 from a code, and makes it a signed byte.
    let (flip, taken) = (
        comptime!(if reader.fills_bytes() { 0x8080_8080u32 } else { 0 }),
        comptime!(if reader.fills_bytes() { 128f32 } else { 0.0 }),
    );
    let mut result = sum;
    #[unroll]
    for group in 0..comptime!(2 * sub_blocks / halves) {
        let (first, nth) = (comptime!(group * halves), comptime!(group * halves / 2));
        let sizes = quantised[comptime!(nth * VECTORS + 4)];
        let mut high = 0i32;
        let mut low = 0i32;
        #[unroll]
        for q in comptime!(first % 2 * 4)..comptime!((first % 2 + halves) * 4) {
            let codes = if comptime!(reader.multiplies_runs()) {
                look_up_run(words[comptime!(at + 4 * nth + q % 4)], comptime!(q >= 4), reader)
            } else {
                quad(words, at, sub_blocks, nth, q, reader)
            } ^ flip;
            high = dot4(codes, partners(quantised, comptime!(nth * VECTORS), q, reader), high, reader.dialect);
            low = dot4(codes, partners(quantised, comptime!(nth * VECTORS + 1), q, reader), low, reader.dialect);
        }
        let total = if comptime!(halves == 1) {
            sizes.extract(comptime!(1 + first % 2))
        } else {
            sizes.extract(1usize) + sizes.extract(2usize)
        };
        let own = of_half(words, sub_block, at, sub_blocks, first, reader.packing);
        let mut product = fma(taken - own.zero, total, f32::cast_from(high * 256 + low)) * own.scale;
        if comptime!(reader.packing.has_minimum()) {
            product = fma(total, own.minimum, product);
        }
        result = fma(product, sizes.extract(0usize), result);
    }
    result
}

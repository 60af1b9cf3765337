//! Relaxed dequantising in NVIDIA's BF16 arithmetic, two values to an instruction.
//!
//! Codes are centred exactly. The scale is rounded to BF16, which costs as much as rounding the value does.

use cubecl::prelude::*;
use half::bf16;

use super::scales::Affine;
use super::{Reader, SUB_BLOCK_CHUNKS, look_up_run, quad};
use crate::gpu::intrinsics::{in_register, prmt};
use crate::gpu::launch::Chunk;
use crate::packed::definition::Scales;

/// `x` twice, as BF16.
#[cube]
fn twice(x: f32) -> u32 {
    u32::reinterpret(Vector::<bf16, Const<2>>::new(bf16::cast_from(x)))
}

const ONES: u32 = 0x3f80_3f80;

/// `a · b + c`, for pairs of BF16.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
fn multiply_add(a: u32, b: u32, c: u32) -> u32 {
    // A mutable variable would reach the assembly as its address, so the words are copied.
    let mut words = Vector::<u32, Const<4>>::new(a);
    words.insert(1usize, b);
    words.insert(2usize, c);
    let (a, b, c) = (words.extract(0usize), words.extract(1usize), words.extract(2usize));
    let mut values = 0u32;
    gpu_asm!("fma.rn.bf16x2 {}, {}, {}, {};", out(_) values, in(_) a, in(_) b, in(_) c, options(pure, nomem));
    values
}

/// Dequantises one chunk of the sub-blocks that were loaded to `words[at..]`. Codes must be below 128, and `F` BF16.
#[cube]
pub fn decode<F: Float>(
    words: &Array<u32>,
    own: &Affine,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] chunk: usize,
    #[comptime] reader: Reader,
) -> Chunk<F> {
    // Around its middle code, what a minimum adds is small, and so is the error of rounding that.
    let middle =
        comptime!(if reader.packing.has_minimum() { f32::from(reader.packing.largest_code / 2 + 1) } else { 0.0 });
    let less = -(own.zero + comptime!(128.0 + middle));
    // A power of two scales that exactly, so codes need no centring first. One over 2¹²⁰ overflows.
    let exact = comptime!(reader.packing.scales == Scales::Exponent);
    let base = twice(if comptime!(exact) {
        less * own.scale
    } else if comptime!(middle > 0.0) {
        fma(own.scale, middle, own.minimum)
    } else {
        own.minimum
    });
    let (less, scale) = (twice(less), twice(own.scale));
    let mut out = Vector::<u32, Const<4>>::empty();
    #[unroll]
    for pair in 0..4usize {
        let (nth, q) = (comptime!(chunk / SUB_BLOCK_CHUNKS), comptime!(chunk % SUB_BLOCK_CHUNKS * 2 + pair / 2));
        // Under the upper byte of 128, a code counts in ones.
        let codes = if comptime!(reader.looks_up_runs()) {
            let run = look_up_run(words[comptime!(at + 4 * nth + q % 4)], comptime!(pair % 2 == 1), reader);
            prmt(run, in_register(0x43u32), comptime!(if q < 4 { 0x4240u32 } else { 0x4341 }).runtime())
        } else {
            let four = quad(words, at, sub_blocks, nth, q, reader);
            prmt(four, 0x43u32.runtime(), comptime!(if pair % 2 == 0 { 0x4140u32 } else { 0x4342 }).runtime())
        };
        let centred = if comptime!(exact) { codes } else { multiply_add(codes, ONES.runtime(), less) };
        out.insert(pair, multiply_add(centred, scale, base));
    }
    Chunk::<F>::reinterpret(out)
}

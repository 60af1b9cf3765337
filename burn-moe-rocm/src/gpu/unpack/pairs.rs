//! Relaxed decoding in NVIDIA's BF16 arithmetic, two values to an instruction.
//!
//! Codes are centred exactly. The scale is rounded to BF16, which costs as much as rounding the value does.

use cubecl::prelude::*;
use half::bf16;

use super::scales::Affine;
use super::{Reader, UNIT_CHUNKS, look_up_run, quad};
use crate::gpu::intrinsics::prmt;
use crate::gpu::launch::Chunk;

/// `x` twice, as BF16.
#[cube]
fn twice(x: f32) -> u32 {
    u32::reinterpret(Vector::<bf16, Const<2>>::new(bf16::cast_from(x)))
}

/// `(codes + less) · scale + base`.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
fn affine(codes: u32, less: u32, scale: u32, base: u32) -> u32 {
    let mut words = Vector::<u32, Const<2>>::new(codes);
    words.insert(1usize, 0x3f80_3f80u32);
    let (codes, ones) = (words.extract(0usize), words.extract(1usize));
    let mut values = 0u32;
    gpu_asm!(
        "fma.rn.bf16x2 {values}, {codes}, {ones}, {less}; fma.rn.bf16x2 {values}, {values}, {scale}, {base};",
        values = out(_) values,
        codes = in(_) codes,
        ones = in(_) ones,
        less = in(_) less,
        scale = in(_) scale,
        base = in(_) base,
        options(pure, nomem)
    );
    values
}

/// One chunk of the units that were loaded to `words[at..]`, whose codes are below 128. `F` is BF16.
#[cube]
pub fn decode<F: Float>(
    words: &Array<u32>,
    own: &Affine,
    #[comptime] at: usize,
    #[comptime] units: usize,
    #[comptime] chunk: usize,
    #[comptime] reader: Reader,
) -> Chunk<F> {
    // Around its middle code, what a minimum adds is small, and so is the error of rounding that.
    let middle =
        comptime!(if reader.packing.has_minimum() { f32::from(reader.packing.largest_code() / 2 + 1) } else { 0.0 });
    let base = twice(if comptime!(middle > 0.0) { fma(own.scale, middle, own.minimum) } else { own.minimum });
    let (less, scale) = (twice(-(own.zero + comptime!(128.0 + middle))), twice(own.scale));
    let mut out = Vector::<u32, Const<4>>::empty();
    #[unroll]
    for pair in 0..4usize {
        let (nth, q) = (comptime!(chunk / UNIT_CHUNKS), comptime!(chunk % UNIT_CHUNKS * 2 + pair / 2));
        // Under the upper byte of 128, a code counts in ones.
        let codes = if comptime!(reader.looks_up_runs()) {
            let run = look_up_run(words[comptime!(at + 4 * nth + q % 4)], comptime!(pair % 2 == 1), reader);
            prmt(run, 0x43u32.runtime(), comptime!(if q < 4 { 0x4240u32 } else { 0x4341 }).runtime())
        } else {
            let four = quad(words, at, units, nth, q, reader);
            prmt(four, 0x43u32.runtime(), comptime!(if pair % 2 == 0 { 0x4140u32 } else { 0x4342 }).runtime())
        };
        out.insert(pair, affine(codes, less, scale, base));
    }
    Chunk::<F>::reinterpret(out)
}

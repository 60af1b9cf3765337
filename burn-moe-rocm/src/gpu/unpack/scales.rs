//! Decoding a sub-block's scales, zeros and minima.

use cubecl::prelude::*;
use half::f16;

use super::words::{entry, field_word};
use super::{Origin, Reader, SUB_BLOCK_CHUNKS};
use crate::packed::Packing;
use crate::packed::definition::{Fine, Scales};
use crate::packed::packing::FIELDS;

/// What dequantises half a sub-block: a value is `(code − zero) · scale + minimum`.
#[derive(CubeType)]
pub struct Affine {
    pub zero: f32,
    pub scale: f32,
    pub minimum: f32,
}

/// One of the two F16 values in a word.
#[cube]
pub fn widen(word: u32, #[comptime] index: usize) -> f32 {
    f32::cast_from(Vector::<f16, Const<2>>::reinterpret(word).extract(index))
}

/// What [`Scales::Odd`] counts in, for a packing that has those.
fn odd_step(packing: Packing) -> Option<f32> {
    if let Scales::Odd { divisor, .. } = packing.scales { Some(f32::from(divisor).recip()) } else { None }
}

/// The zero, scale and minimum of one `side` of a sub-block, from its entries in the two fields. The host's counterpart
/// is [`Packing::affine`].
#[cube]
fn affine(first: u32, second: u32, #[comptime] side: usize, #[comptime] packing: Packing) -> Affine {
    let mut zero = comptime!(f32::from(packing.zero)).runtime();
    let mut scale = widen(first, 0usize);
    let mut minimum = 0.0f32;
    if comptime!(packing.scales == Scales::WithMinimum) {
        minimum = widen(first, 1usize);
    } else if comptime!(packing.scales == Scales::Exponent) {
        // The first is the larger for the two subnormal powers.
        let exponent = i32::reinterpret(first & 255);
        scale = f32::reinterpret(max((exponent + 1) * 0x20_0000, (exponent - 1) * 0x80_0000));
    } else if comptime!(odd_step(packing).is_some()) {
        let step = comptime!(odd_step(packing).unwrap());
        let nibble = second >> comptime!(if packing.scales_halves() { 4 * side as u32 } else { 0 });
        scale *= fma(f32::cast_from(nibble & 15), comptime!(2.0 * step), step);
    } else if comptime!(packing.scales == Scales::SmallFloats) {
        // In an F16, the bits of an E4M3 float mean a 256th of it.
        scale = widen(((second >> comptime!(8 * side as u32)) & 127) << 7, 0usize) * 128.0 * f32::reinterpret(first);
    } else if comptime!(packing.scales == Scales::Nested(Fine::ScaleAndMinimum)) {
        scale *= f32::cast_from(second & 255);
        minimum = -widen(first, 1usize) * f32::cast_from((second >> 8) & 255);
    } else if comptime!(packing.scales == Scales::Nested(Fine::TwoPairs)) {
        scale *= f32::cast_from((second >> comptime!(8 * side as u32)) & 15);
        minimum = -widen(first, 1usize) * f32::cast_from((second >> comptime!(8 * side as u32 + 4)) & 15);
    } else if comptime!(matches!(packing.scales, Scales::Nested(_))) {
        let byte = comptime!(if packing.scales == Scales::Nested(Fine::TwoScales) { side as u32 } else { 0 });
        scale *= f32::cast_from(i32::reinterpret(second << comptime!(24 - 8 * byte)) >> 24);
    } else {
        if comptime!(packing.fields[0].bytes == 4) {
            scale = f32::reinterpret(first);
        } else if comptime!(matches!(packing.scales, Scales::Grouped(it) if it.scales == burn::tensor::DType::BF16)) {
            scale = f32::reinterpret(first << 16);
        }
        if comptime!(packing.fields[1].bytes > 0) {
            zero = f32::cast_from(second & 255);
        }
    }
    Affine { zero, scale, minimum }
}

/// The scales of one half of the sub-blocks that were loaded to `words[at..]`, the first of which is `sub_block`.
#[cube]
pub fn of_half(
    words: &Array<u32>,
    sub_block: usize,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] half: usize,
    #[comptime] packing: Packing,
) -> Affine {
    let (first, second) = (comptime!(packing.fields[0]), comptime!(packing.fields[1]));
    let (own, fields) = (
        sub_block + comptime!(half / 2),
        comptime!(at + sub_blocks * (packing.bits[0] + packing.bits[1]) + half / 2 * FIELDS),
    );
    let mut small = entry(words[comptime!(fields + 1)], own / second.sub_blocks, second);
    if comptime!(odd_step(packing).is_some() && !packing.scales_halves()) {
        small >>= (own % 2 * 4) as u32;
    }
    affine(entry(words[fields], own / first.sub_blocks, first), small, comptime!(half % 2), packing)
}

/// The scale and zero of one column of a sub-block, found through the table of groups.
#[cube]
pub fn shuffled<W: Float, N: Size, T: Float, M: Size>(
    values: &[Vector<W, N>],
    tails: &[Vector<T, M>],
    origin: &Origin,
    sub_block: usize,
    #[comptime] column: usize,
    #[comptime] reader: Reader,
) -> Affine {
    let packing = comptime!(reader.packing);
    let (first, second) = (comptime!(packing.fields[0]), comptime!(packing.fields[1]));
    let table =
        comptime!(reader.table / 4) + origin.expert * comptime!(reader.table_stride / 4) + sub_block * SUB_BLOCK_CHUNKS;
    let pair = u32::reinterpret(values[table + comptime!(column / 8)].extract(comptime!(column % 8 / 2)));
    let group = min(((pair >> comptime!(column as u32 % 2 * 16)) & 0xffff) as usize, comptime!(packing.groups() - 1));
    affine(
        entry(field_word::<T, M>(tails, origin.tail, group, first, reader), group, first),
        entry(field_word::<T, M>(tails, origin.tail, group, second, reader), group, second),
        0usize,
        packing,
    )
}

//! A packed row's scales, zeros and minima, decoded for each sub-block before its codes are read. These loops
//! compile to vector code, where decoding them sub-block by sub-block would take longer than the codes do.

use burn::tensor::DType;
use pulp::Simd;

use super::decode::{Bf16, Decoder, F16};
use crate::packed::Packing;
use crate::packed::definition::{Fine, Scales, e4m3};
use crate::packed::packing::{BLOCK, exponent_scale};

/// 2²³. A code ORed into this float's low bits gives the float `OFFSET + code`, with no conversion.
pub const OFFSET: f32 = 8_388_608.0;

/// One packed row's zeros, scales and minima in F32, with the meaning that [`Packing::affine`] gives them.
pub struct RowScales {
    /// Scratch for the row's first field, widened to F32.
    groups: Vec<f32>,
    /// Each sub-block's zero point plus [`OFFSET`]. If columns are shuffled, zeros and scales are by group instead.
    pub zeros: Vec<f32>,
    /// The scales of each sub-block's first half, and of its second if that has its own. The first has room for an
    /// overhang.
    pub scales: [Vec<f32>; 2],
    pub minima: [Vec<f32>; 2],
}

// Everything here must be inlined into the caller's `with_simd`, hence the plain loops.
impl RowScales {
    pub fn new(packing: &Packing) -> Self {
        let sub_blocks = packing.sub_blocks();
        let zeros = || vec![0.0; packing.sub_blocks()];
        Self {
            // Room for two floats a sub-block, and for a last vector to overhang.
            groups: vec![0.0; 2 * sub_blocks + 16],
            zeros: vec![f32::from(packing.zero) + OFFSET; sub_blocks],
            scales: [vec![0.0; sub_blocks + 16], zeros()],
            minima: [zeros(), zeros()],
        }
    }

    #[inline(always)]
    pub fn read<S: Simd>(&mut self, simd: S, packing: &Packing, row: &[u32]) {
        let (sub_blocks, groups) = (packing.sub_blocks(), packing.groups());
        let (first, second) = (&row[packing.fields[0].start..], &row[packing.fields[1].start..]);
        let (halves, bytes): (&[u16], &[u8]) = (bytemuck::cast_slice(first), bytemuck::cast_slice(second));
        let Self { groups: floats, zeros, scales: [scales, second_scales], minima: [minima, second_minima] } = self;
        match packing.scales {
            Scales::Grouped(format) => {
                let shared = if format.shuffled { 1 } else { packing.fields[0].sub_blocks };
                let out = if shared == 1 { &mut *scales } else { &mut *floats };
                match format.scales {
                    DType::F16 => widen::<S, F16>(simd, halves, groups, out),
                    DType::BF16 => widen::<S, Bf16>(simd, halves, groups, out),
                    _ => out[..groups].copy_from_slice(bytemuck::cast_slice(&first[..groups])),
                }
                if shared > 1 {
                    scales.chunks_mut(shared).zip(&*floats).for_each(|(scales, &scale)| scales.fill(scale));
                }
                if format.zeros {
                    zeros
                        .chunks_mut(shared)
                        .zip(&bytes[..groups])
                        .for_each(|(zeros, &zero)| zeros.fill(f32::from(zero) + OFFSET));
                }
            }
            Scales::WithMinimum => {
                widen::<S, F16>(simd, halves, 2 * sub_blocks, floats);
                for ((scale, minimum), pair) in scales.iter_mut().zip(minima).zip(floats.as_chunks::<2>().0) {
                    [*scale, *minimum] = *pair;
                }
            }
            Scales::Exponent => {
                for (scale, &exponent) in scales.iter_mut().zip(bytemuck::cast_slice::<_, u8>(first)) {
                    *scale = exponent_scale(exponent);
                }
            }
            Scales::Odd { halves: has_halves, divisor } => {
                widen::<S, F16>(simd, halves, groups, floats);
                let step = f32::from(divisor).recip();
                for block in 0..groups {
                    let factor = floats[block] * step;
                    if has_halves {
                        let own = bytes.as_chunks::<BLOCK>().0[block].map(u32::from);
                        odd(own, [0; BLOCK], factor, scales, block);
                        odd(own, [4; BLOCK], factor, second_scales, block);
                    } else {
                        odd([second[block]; BLOCK], [0, 4, 8, 12, 16, 20, 24, 28], factor, scales, block);
                    }
                }
            }
            Scales::SmallFloats => {
                let factor = f32::from_bits(first[0]);
                for ((first, second), &[a, b]) in scales.iter_mut().zip(second_scales).zip(bytes.as_chunks().0) {
                    *first = 0.5 * e4m3(a) * factor;
                    *second = 0.5 * e4m3(b) * factor;
                }
            }
            Scales::Nested(fine) => {
                widen::<S, F16>(simd, halves, 2 * groups, floats);
                for block in 0..groups {
                    let (scale, minimum) = (floats[2 * block], -floats[2 * block + 1]);
                    let mut pairs = [0u16; BLOCK];
                    if fine == Fine::Scale {
                        let own = bytes.as_chunks::<BLOCK>().0[block];
                        for sub_block in 0..BLOCK {
                            pairs[sub_block] = own[sub_block].into();
                        }
                    } else {
                        pairs = bytemuck::cast(bytes.as_chunks::<16>().0[block]);
                    }
                    match fine {
                        Fine::Scale => field::<0, 8>(pairs, scale, scales, block),
                        Fine::TwoScales => {
                            field::<0, 8>(pairs, scale, scales, block);
                            field::<8, 8>(pairs, scale, second_scales, block);
                        }
                        Fine::ScaleAndMinimum => {
                            field::<0, 8>(pairs, scale, scales, block);
                            field::<8, 8>(pairs, minimum, minima, block);
                        }
                        Fine::TwoPairs => {
                            field::<0, 4>(pairs, scale, scales, block);
                            field::<4, 4>(pairs, minimum, minima, block);
                            field::<8, 4>(pairs, scale, second_scales, block);
                            field::<12, 4>(pairs, minimum, second_minima, block);
                        }
                    }
                }
            }
        }
    }
}

/// Widens at least the first `count` 16-bit floats to F32. Whole vectors are faster, so it reads on where `words`
/// allows.
#[inline(always)]
fn widen<S: Simd, D: Decoder<Word = u16>>(simd: S, words: &[u16], count: usize, out: &mut [f32]) {
    for at in (0..count).step_by(S::F32_LANES) {
        let values = match words.get(at..at + S::F32_LANES) {
            Some(whole) => D::decode(simd, whole),
            None => D::decode_partial(simd, &words[at..]),
        };
        out[at..][..S::F32_LANES].copy_from_slice(bytemuck::cast_slice(&[values]));
    }
}

/// Writes `factor` times `2s + 1` to a block of `out`, for the four bits `s` that lie so far up each entry.
#[inline(always)]
fn odd(entries: [u32; BLOCK], shifts: [u32; BLOCK], factor: f32, out: &mut [f32], block: usize) {
    let mut values = [0.0; BLOCK];
    for at in 0..BLOCK {
        values[at] = factor * (2 * (entries[at] >> shifts[at] & 15) + 1).cast_signed() as f32;
    }
    out.as_chunks_mut().0[block] = values;
}

/// Writes `factor` times some bits of each entry to a block of `out`. Eight bits are signed, and four are not.
#[inline(always)]
fn field<const FROM: u32, const BITS: u32>(entries: [u16; BLOCK], factor: f32, out: &mut [f32], block: usize) {
    let mut values = [0.0; BLOCK];
    for (value, entry) in values.iter_mut().zip(entries) {
        let entry = i32::from(entry);
        *value = factor * if BITS == 8 { entry << (24 - FROM) >> 24 } else { entry >> FROM & 15 } as f32;
    }
    out.as_chunks_mut().0[block] = values;
}

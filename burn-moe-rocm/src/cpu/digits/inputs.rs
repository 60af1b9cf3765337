//! Activations as digits.

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::vectors::{Bytes, Work};
use crate::packed::packing::{LARGEST_DIGITS, Packing, UNIT};
use crate::pages;

/// The vectors that a group of units takes: four of digits, each word's scale, and what the packing's zero takes from
/// that word's product.
pub const GROUP: usize = 6;

/// For each row: its groups, then the sum of the values that each scale of a weight applies to.
pub struct Inputs<B: Bytes> {
    pub bytes: B,
    vectors: Vec<B::Vector>,
    pub groups: usize,
    /// Vectors of sums.
    pub sums: usize,
}

impl<B: Bytes> Inputs<B> {
    pub fn new(bytes: B, x: &[f32], packing: &Packing) -> Self {
        let (depth, groups) = (packing.shape[2], packing.units().div_ceil(B::UNITS));
        let sums = groups.div_ceil(if packing.scales_halves() { 2 } else { 4 });
        let pitch = pitch(groups, sums);
        let mut vectors = pages::zeroed(x.len() / depth * pitch);
        let rows = vectors.par_chunks_mut(pitch).zip(x.par_chunks(depth)).with_min_len(16);
        rows.for_each(|(out, x)| bytes.run(Quantise { x, out, groups, packing }));
        Self { bytes, vectors, groups, sums }
    }

    /// Its groups and its sums.
    #[inline(always)]
    pub fn row(&self, index: usize) -> (&[[B::Vector; GROUP]], &[f32]) {
        let pitch = pitch(self.groups, self.sums);
        let (groups, sums) = self.vectors[index * pitch..][..pitch].split_at(GROUP * self.groups);
        (&groups.as_chunks().0[..self.groups], cast_slice(sums))
    }
}

/// With a spare vector, since a block's sums are read as a whole one.
fn pitch(groups: usize, sums: usize) -> usize {
    GROUP * groups + sums + 1
}

struct Quantise<'a, V> {
    x: &'a [f32],
    out: &'a mut [V],
    groups: usize,
    packing: &'a Packing,
}

impl<B: Bytes> Work<B> for Quantise<'_, B::Vector> {
    #[inline(always)]
    fn with(self, _: B) {
        let (groups, sums) = self.out.split_at_mut(GROUP * self.groups);
        let (runs, sums): (&mut [[u64; 2]], &mut [f32]) = (cast_slice_mut(groups), cast_slice_mut(sums));
        for (unit, values) in self.x.as_chunks::<UNIT>().0.iter().enumerate() {
            // Compared as integers, so that NaN wins, and reaches the result through the scale.
            let mut peak = 1e-30f32.to_bits();
            for value in values {
                peak = peak.max(value.abs().to_bits());
            }
            let (factor, scale) = (LARGEST_DIGITS / f32::from_bits(peak), f32::from_bits(peak) / LARGEST_DIGITS);
            let mut whole = [0i32; UNIT];
            for i in 0..UNIT {
                // Adding 1.5·2²³ rounds to an integer in the low bits.
                whole[i] = values[i].mul_add(factor, 12_582_912.0).to_bits().wrapping_sub(0x4b40_0000).cast_signed();
            }
            // A word has the first or the second four of both eights of a half.
            let mut taken = [0.0f32; 4];
            for (word, taken) in taken.iter_mut().enumerate() {
                let at = word / 2 * 16 + word % 2 * 4;
                let own = whole[at..at + 4].iter().chain(&whole[at + 8..at + 12]);
                *taken = own.fold(0i32, |sum, &value| sum.wrapping_add(value)) as f32 * scale;
            }
            let halves = [taken[0] + taken[1], taken[2] + taken[3]];
            if self.packing.scales_halves() {
                sums[2 * unit..][..2].copy_from_slice(&halves);
            } else {
                sums[unit] = halves[0] + halves[1];
            }
            let ([a, b, c, d], taken) = (B::arrange(&whole), taken.map(|sum| sum * -f32::from(self.packing.zero)));
            let own = [a, b, c, d, bytemuck::cast([scale; 4]), bytemuck::cast(taken)];
            for (vector, run) in own.into_iter().enumerate() {
                runs[(unit / B::UNITS * GROUP + vector) * B::UNITS + unit % B::UNITS] = run;
            }
        }
    }
}

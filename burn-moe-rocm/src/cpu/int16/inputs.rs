//! Activations quantised to int16.

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::vectors::{Bytes, Work};
use crate::packed::definition::{Fine, Scales};
use crate::packed::packing::{LARGEST_INT16, Packing, SUB_BLOCK};
use crate::pages;

/// Vectors that a *group*, [`Bytes::SUB_BLOCKS`] sub-blocks of activations, takes: four of int16 values, one of each
/// word's scale, and one of what the packing's zero takes from that word's product.
pub const GROUP: usize = 6;

/// All that quantised activations depend on in a weight's packing.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    depth: usize,
    scales_halves: bool,
    has_pairs: bool,
    zero: u8,
}

impl Layout {
    /// `None` if the codes cannot be multiplied as integers.
    pub fn of(packing: &Packing) -> Option<Self> {
        packing.has_integer_products().then(|| Self {
            depth: packing.shape[2],
            scales_halves: packing.scales_halves(),
            has_pairs: packing.scales == Scales::Nested(Fine::ScaleAndMinimum),
            zero: packing.zero,
        })
    }
}

/// Rows of activations quantised to int16, for one [`Layout`] and instruction set. Each row holds its groups, the
/// sum of the values that each scale of a weight applies to, and its [`pairs`](Self::pairs).
///
/// If each half of a sub-block has a scale of its own, its second and third eights change places, in codes and
/// activations alike, so that two of its words hold one half and two the other.
pub struct Inputs<B: Bytes> {
    pub bytes: B,
    vectors: Vec<B::Vector>,
    pub groups: usize,
    /// Vectors of sums.
    pub sums: usize,
    /// Vectors in a row.
    pitch: usize,
}

impl<B: Bytes> Inputs<B> {
    /// Quantises `x`, F32 `[rows, in]`, with a scale for each sub-block.
    pub fn new(bytes: B, x: &[f32], layout: Layout) -> Self {
        let depth = layout.depth;
        let groups = (depth / SUB_BLOCK).div_ceil(B::SUB_BLOCKS);
        let sums = groups.div_ceil(if layout.scales_halves { 2 } else { 4 });
        let pairs = if layout.has_pairs { groups } else { 0 };
        let pitch = GROUP * groups + sums + pairs;
        let mut vectors = pages::zeroed(x.len() / depth * pitch);
        let rows = vectors.par_chunks_mut(pitch).zip(x.par_chunks(depth)).with_min_len(16);
        rows.for_each(|(out, x)| bytes.run(Quantise { x, out, groups, sums, layout }));
        Self { bytes, vectors, groups, sums, pitch }
    }

    /// The groups and the sums of row `index`.
    #[inline(always)]
    pub fn row(&self, index: usize) -> (&[[B::Vector; GROUP]], &[f32]) {
        let (groups, sums) = self.vectors[index * self.pitch..][..self.pitch].split_at(GROUP * self.groups);
        (&groups.as_chunks().0[..self.groups], cast_slice(sums))
    }

    /// For Q4_K and Q5_K, a factor and a term for every two groups. Each 128 bits have two words for a sub-block of
    /// either group. They turn its product, in both, into the scaled product and the negated sum of its values.
    #[inline(always)]
    pub fn pairs(&self, index: usize) -> &[[B::Vector; 2]] {
        self.vectors[index * self.pitch..][GROUP * self.groups + self.sums..self.pitch].as_chunks().0
    }
}

struct Quantise<'a, V> {
    x: &'a [f32],
    out: &'a mut [V],
    groups: usize,
    sums: usize,
    layout: Layout,
}

impl<B: Bytes> Work<B> for Quantise<'_, B::Vector> {
    #[inline(always)]
    fn with(self, _: B) {
        let (groups, rest) = self.out.split_at_mut(GROUP * self.groups);
        let (sums, pairs) = rest.split_at_mut(self.sums);
        let pairs: &mut [[f32; 2]] = cast_slice_mut(pairs);
        let (runs, sums): (&mut [[u64; 2]], &mut [f32]) = (cast_slice_mut(groups), cast_slice_mut(sums));
        for (sub_block, values) in self.x.as_chunks::<SUB_BLOCK>().0.iter().enumerate() {
            // Compared as integers, so that NaN wins, and reaches the result through the scale.
            let mut peak = 1e-30f32.to_bits();
            for value in values {
                peak = peak.max(value.abs().to_bits());
            }
            let (factor, scale) = (LARGEST_INT16 / f32::from_bits(peak), f32::from_bits(peak) / LARGEST_INT16);
            let mut whole = [0i32; SUB_BLOCK];
            for i in 0..SUB_BLOCK {
                // Adding 1.5·2²³ rounds to an integer in the low bits.
                whole[i] = values[i].mul_add(factor, 12_582_912.0).to_bits().wrapping_sub(0x4b40_0000).cast_signed();
            }
            if self.layout.scales_halves {
                whole.as_chunks_mut::<8>().0.swap(1, 2);
            }
            let mut taken = [0.0f32; 4];
            for (word, taken) in taken.iter_mut().enumerate() {
                let own = whole[4 * word..][..4].iter().chain(&whole[SUB_BLOCK / 2 + 4 * word..][..4]);
                *taken = own.fold(0i32, |sum, &value| sum.wrapping_add(value)) as f32 * scale;
            }
            let halves = [taken[0] + taken[1], taken[2] + taken[3]];
            if self.layout.scales_halves {
                sums[2 * sub_block..][..2].copy_from_slice(&halves);
            } else {
                sums[sub_block] = halves[0] + halves[1];
            }
            if !pairs.is_empty() {
                let (group, within) = (sub_block / B::SUB_BLOCKS, sub_block % B::SUB_BLOCKS);
                let at = group / 2 * B::LANES + 2 * within + group % 2;
                (pairs[at], pairs[at + B::LANES / 2]) = ([scale, 0.0], [0.0, -sums[sub_block]]);
            }
            let [a, b, c, d] = B::arrange(&whole);
            let taken = taken.map(|sum| sum * -f32::from(self.layout.zero));
            let own = [a, b, c, d, bytemuck::cast([scale; 4]), bytemuck::cast(taken)];
            for (vector, run) in own.into_iter().enumerate() {
                runs[(sub_block / B::SUB_BLOCKS * GROUP + vector) * B::SUB_BLOCKS + sub_block % B::SUB_BLOCKS] = run;
            }
        }
    }
}

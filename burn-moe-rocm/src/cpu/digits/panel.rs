//! Packed rows times many rows of AVX2's digits. Sixteen rows at a time are widened into a panel, where each lane is a
//! row. A scale then costs one step for a whole unit, and nothing is added across lanes.

use std::arch::x86_64::__m256i;

use bytemuck::{Zeroable, cast, cast_slice};
use pulp::x86::V3;
use pulp::{Simd, f32x8};

use super::inputs::{GROUP, Inputs};
use super::rows::{ByWidth, Codes, flatten, has_bases, padded};
use super::vectors::{Avx2, Bytes, Work};
use crate::cpu::scales::RowScales;
use crate::cpu::unpack::PackedRows;
use crate::packed::Packing;
use crate::pages::prefetch;

/// The fewest inputs that repay the widening.
pub const FEWEST_INPUTS: usize = 6;
const LANES: usize = 8;
const ROWS: usize = 2 * LANES;

pub struct Product<'a, 'b> {
    pub rows: PackedRows<'a>,
    pub inputs: &'a Inputs<Avx2>,
    /// Which of them.
    pub chosen: &'a [usize],
    pub out: &'a mut [&'b mut [f32]],
}

// Everything below must be inlined into `Bytes::run`, hence the plain loops.
impl Work<Avx2> for Product<'_, '_> {
    #[inline(always)]
    fn with(self, bytes: Avx2) {
        let (packing, count) = (self.rows.packing, self.out[0].len());
        let (stored, mut panel) = (padded(self.rows, count), Panel::new(packing));
        for first in (0..count).step_by(ROWS) {
            let rows = first..count.min(first + ROWS);
            let words = &stored[first * packing.row_words..];
            Fill { panel: &mut panel, words, count: rows.len() }.run_for(packing, bytes);
            // The next rows arrive while these are multiplied.
            let share = (ROWS * packing.row_words).div_ceil(self.chosen.len().div_ceil(4));
            for (step, (chosen, out)) in self.chosen.chunks(4).zip(self.out.chunks_mut(4)).enumerate() {
                let ahead = words.get(ROWS * packing.row_words + step * share..).unwrap_or_default();
                let pass = Pass { panel: &panel, inputs: self.inputs, chosen, ahead: &ahead[..share.min(ahead.len())] };
                let sums = match (chosen.len(), packing.scales_halves()) {
                    (3.., false) => pass.run::<4, 4>(bytes.simd()),
                    (3.., true) => pass.run::<4, 2>(bytes.simd()),
                    (_, false) => pass.run::<2, 4>(bytes.simd()),
                    (_, true) => pass.run::<2, 2>(bytes.simd()),
                };
                for (out, sums) in out.iter_mut().zip(&sums) {
                    out[rows.clone()].copy_from_slice(&cast_slice(sums)[..rows.len()]);
                }
            }
        }
    }
}

/// A value for each row.
type Column<T> = [T; ROWS / LANES];

struct Panel<'a> {
    packing: &'a Packing,
    /// For each word of a group, and each of the four vectors of digits: the two codes that it meets, less the zero.
    codes: Vec<[Column<__m256i>; 4]>,
    /// For each unit or half of one: the scales, then the bases.
    affine: Vec<[[f32; ROWS]; 2]>,
    decoded: RowScales,
    flat: [Vec<f32>; 2],
}

impl<'a> Panel<'a> {
    fn new(packing: &'a Packing) -> Self {
        let runs = packing.units() << usize::from(packing.scales_halves());
        Self {
            packing,
            codes: bytemuck::zeroed_vec(packing.units().div_ceil(Avx2::UNITS) * LANES),
            affine: bytemuck::zeroed_vec(runs),
            decoded: RowScales::new(packing),
            flat: [vec![0.0; runs], vec![0.0; runs]],
        }
    }
}

/// Puts `count` rows into the panel. Any lanes after them repeat the last.
struct Fill<'a, 'b> {
    panel: &'a mut Panel<'b>,
    words: &'a [u32],
    count: usize,
}

#[expect(clippy::needless_range_loop)]
impl ByWidth<Avx2> for Fill<'_, '_> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(self, bytes: Avx2) {
        let Panel { packing, codes, affine, decoded, flat: [scales, bases] } = self.panel;
        let (simd, zero) = (bytes.simd(), cast([i16::from(packing.zero); 16]));
        for side in 0..ROWS / LANES {
            let mut rows = [Codes::<Avx2, LOW, HIGH, TABLE>::new(bytes, packing, self.words); LANES];
            for lane in 0..LANES {
                let row = side * LANES + lane;
                let words = &self.words[row.min(self.count - 1) * packing.row_words..];
                rows[lane] = Codes::new(bytes, packing, words);
                decoded.read(simd, packing, words);
                flatten(decoded, packing, scales, bases);
                for (affine, (&scale, &base)) in affine.iter_mut().zip(scales.iter().zip(&*bases)) {
                    (affine[0][row], affine[1][row]) = (scale, base);
                }
            }
            for (group, out) in codes.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let mut read = [[__m256i::zeroed(); LANES]; 2];
                for lane in 0..LANES {
                    [read[0][lane], read[1][lane]] = rows[lane].read(bytes, group * Avx2::UNITS);
                }
                for vector in 0..2 {
                    for (out, word) in out.iter_mut().zip(transpose(simd, read[vector])) {
                        let [even, odd] = bytes.widen(word);
                        out[2 * vector][side] = simd.avx2._mm256_sub_epi16(even, zero);
                        out[2 * vector + 1][side] = simd.avx2._mm256_sub_epi16(odd, zero);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn transpose(V3 { avx2, .. }: V3, mut words: [__m256i; LANES]) -> [__m256i; LANES] {
    for four in words.as_chunks_mut().0 {
        let [a, b, c, d] = *four;
        let lows = [avx2._mm256_unpacklo_epi32(a, b), avx2._mm256_unpacklo_epi32(c, d)];
        let highs = [avx2._mm256_unpackhi_epi32(a, b), avx2._mm256_unpackhi_epi32(c, d)];
        *four = [
            avx2._mm256_unpacklo_epi64(lows[0], lows[1]),
            avx2._mm256_unpackhi_epi64(lows[0], lows[1]),
            avx2._mm256_unpacklo_epi64(highs[0], highs[1]),
            avx2._mm256_unpackhi_epi64(highs[0], highs[1]),
        ];
    }
    for at in 0..4 {
        let (a, b) = (words[at], words[at + 4]);
        words[at] = avx2._mm256_permute2x128_si256::<0x20>(a, b);
        words[at + 4] = avx2._mm256_permute2x128_si256::<0x31>(a, b);
    }
    words
}

/// The panel against up to four inputs.
struct Pass<'a> {
    panel: &'a Panel<'a>,
    inputs: &'a Inputs<Avx2>,
    chosen: &'a [usize],
    /// What to prefetch meanwhile.
    ahead: &'a [u32],
}

impl Pass<'_> {
    /// For `T` inputs, of which the last may repeat, and a scale for every `WORDS` words.
    #[inline(always)]
    fn run<const T: usize, const WORDS: usize>(&self, simd: V3) -> [Column<f32x8>; 4] {
        let (Panel { packing, codes, affine, .. }, groups, avx2) = (self.panel, self.inputs.groups, simd.avx2);
        let mut x: [&[[[u32; LANES]; GROUP]]; T] = [&[]; T];
        let mut totals = [Column::<f32x8>::zeroed(); 4];
        for t in 0..T {
            let (digits, sums) = self.inputs.row(self.chosen[t.min(self.chosen.len() - 1)]).split_at(GROUP * groups);
            x[t] = &cast_slice(digits)[..groups];
            for (affine, &sum) in affine.iter().zip(if has_bases(packing) { cast_slice(sums) } else { &[] }) {
                let (bases, sum): (Column<f32x8>, _) = (cast(affine[1]), simd.splat_f32s(sum));
                for side in 0..2 {
                    totals[t][side] = simd.mul_add_e_f32s(bases[side], sum, totals[t][side]);
                }
            }
        }
        let step = self.ahead.len().div_ceil(affine.len());
        for (run, (codes, affine)) in codes.as_chunks::<WORDS>().0.iter().zip(affine).enumerate() {
            prefetch(self.ahead, run * step, step);
            let (group, first) = (run * WORDS / LANES, run * WORDS % LANES);
            let mut sums = [Column::<__m256i>::zeroed(); T];
            for word in 0..WORDS {
                for vector in 0..4 {
                    for t in 0..T {
                        let digits = cast(simd.splat_u32s(x[t][group][vector][first + word]));
                        for side in 0..2 {
                            let products = avx2._mm256_madd_epi16(codes[word][vector][side], digits);
                            sums[t][side] = avx2._mm256_add_epi32(sums[t][side], products);
                        }
                    }
                }
            }
            let scales: Column<f32x8> = cast(affine[0]);
            for t in 0..T {
                let own = cast(simd.splat_u32s(x[t][group][4][first]));
                for side in 0..2 {
                    let sum = simd.mul_f32s(cast(simd.avx._mm256_cvtepi32_ps(sums[t][side])), own);
                    totals[t][side] = simd.mul_add_e_f32s(sum, scales[side], totals[t][side]);
                }
            }
        }
        totals
    }
}

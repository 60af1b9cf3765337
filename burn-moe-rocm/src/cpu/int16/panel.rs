//! Two vectors' worth of weight rows, transposed so that each lane is a row. A scale then costs one step for a whole
//! sub-block, and nothing is added across lanes. Everything here must be inlined into [`Bytes::run`].

#![expect(clippy::needless_range_loop)]

use bytemuck::{Zeroable, cast, cast_slice_mut};
use pulp::Simd;

use super::nested::{TOP_BYTE, on_top};
use super::rows::{ByWidth, Codes, flatten};
use super::vectors::{Bytes, Floats, MOST_LANES};
use crate::cpu::decode::{Decoder, F16};
use crate::cpu::scales::RowScales;
use crate::packed::Packing;
use crate::packed::definition::{Fine, Scales};
use crate::packed::packing::BLOCK;

pub const SIDES: usize = 2;

/// One column of a panel: a value for each of its weight rows.
pub type Column<T> = [T; SIDES];

/// The words of one side's rows, from each row's start.
type Side<'a> = [&'a [u32]; MOST_LANES];

pub struct Panel<'a, B: Bytes> {
    pub packing: &'a Packing,
    /// For each word of a group, the [`Bytes::operands`] of its codes.
    pub codes: Vec<Column<B::Vector>>,
    /// Sub-blocks, or halves of them if those have scales of their own.
    pub runs: usize,
    /// For each run: the scales, then the bases.
    pub affine: Vec<[Column<B::Vector>; 2]>,
    decoded: RowScales,
    /// The scales and the bases of one side, row by row.
    flat: [Vec<B::Vector>; 2],
}

impl<'a, B: Bytes> Panel<'a, B> {
    pub fn new(packing: &'a Packing) -> Self {
        let runs = packing.sub_blocks() << usize::from(packing.scales_halves());
        let room = runs.next_multiple_of(B::LANES);
        Self {
            packing,
            codes: bytemuck::zeroed_vec(packing.sub_blocks().div_ceil(B::SUB_BLOCKS) * B::LANES * B::OPERANDS),
            runs,
            affine: bytemuck::zeroed_vec(room),
            decoded: RowScales::new(packing),
            flat: [bytemuck::zeroed_vec(room), bytemuck::zeroed_vec(room)],
        }
    }

    /// What [`Bytes::operands`] leaves in the codes, and the bases must take away.
    #[inline(always)]
    pub fn zero_left(&self) -> f32 {
        if B::SIGNED { 0.0 } else { self.packing.zero.into() }
    }

    /// Takes the first `count` rows of `words`. Any lanes after them repeat the last.
    #[inline(always)]
    pub fn fill(&mut self, bytes: B, words: &[u32], count: usize) {
        let packing = self.packing;
        let mut sides = [[words; MOST_LANES]; SIDES];
        for side in 0..SIDES {
            for lane in 0..B::LANES {
                sides[side][lane] = &words[(side * B::LANES + lane).min(count - 1) * packing.row_words..];
            }
            match packing.scales {
                Scales::Nested(Fine::ScaleAndMinimum) => self.fill_block_scales::<true>(bytes, side, &sides[side]),
                Scales::Nested(Fine::TwoScales) => self.fill_block_scales::<false>(bytes, side, &sides[side]),
                _ => self.fill_scales(bytes, side, &sides[side]),
            }
        }
        FillCodes { panel: self, sides: &sides }.run_for(packing, bytes);
    }

    /// Decodes each row's scales, and then transposes them.
    #[inline(always)]
    fn fill_scales(&mut self, bytes: B, side: usize, rows: &Side) {
        let simd = bytes.simd();
        let zero_left = simd.splat_f32s(-self.zero_left());
        let Self { packing, affine, decoded, flat, .. } = self;
        let pitch = affine.len() / B::LANES;
        for lane in 0..B::LANES {
            decoded.read(simd, packing, rows[lane]);
            let [scales, bases] = flat.each_mut().map(|all| cast_slice_mut(&mut all[lane * pitch..]));
            flatten(decoded, packing, scales, bases);
        }
        let mut read = [[B::Vector::zeroed(); MOST_LANES]; 2];
        for (at, out) in affine.chunks_exact_mut(B::LANES).enumerate() {
            for lane in 0..B::LANES {
                [read[0][lane], read[1][lane]] = [flat[0][lane * pitch + at], flat[1][lane * pitch + at]];
            }
            let (scales, bases) = (bytes.transpose(read[0]), bytes.transpose(read[1]));
            for run in 0..B::LANES {
                out[run][0][side] = scales[run];
                out[run][1][side] = cast(simd.mul_add_e_f32s(cast(scales[run]), zero_left, cast(bases[run])));
            }
        }
    }

    /// Transposes the 16 small integers of each K-quant block, and then decodes them for all rows at once. They are a
    /// scale and a minimum for each sub-block if `MINIMA`, or else a scale for each half.
    #[inline(always)]
    fn fill_block_scales<const MINIMA: bool>(&mut self, bytes: B, side: usize, rows: &Side) {
        let simd = bytes.simd();
        let zero_left = simd.splat_f32s(-self.zero_left());
        let [floats, integers] = [self.packing.fields[0].start, self.packing.fields[1].start];
        let per_block = if MINIMA { BLOCK } else { 2 * BLOCK };
        for (block, out) in self.affine[..self.runs].chunks_exact_mut(per_block).enumerate() {
            let mut halves = [[0u16; MOST_LANES]; 2];
            let mut small = [B::Vector::zeroed(); 4];
            for lane in 0..B::LANES {
                [halves[0][lane], halves[1][lane]] = cast(rows[lane][floats + block]);
                let own: &mut [[u32; 4]] = cast_slice_mut(std::slice::from_mut(&mut small[lane % 4]));
                own[lane / 4] = rows[lane][integers..].as_chunks().0[block];
            }
            let small = bytes.transpose_fours(small);
            let of_scales = simd.mul_f32s(F16::decode(simd, &halves[0][..B::LANES]), simd.splat_f32s(1.0 / TOP_BYTE));
            let of_minima = simd.mul_f32s(F16::decode(simd, &halves[1][..B::LANES]), simd.splat_f32s(-1.0 / TOP_BYTE));
            for (run, [scales, bases]) in out.iter_mut().enumerate() {
                let at = if MINIMA { 2 * run } else { run };
                let scale = simd.mul_f32s(byte_on_top(bytes, &small, at), of_scales);
                let minimum = match MINIMA {
                    true => simd.mul_f32s(byte_on_top(bytes, &small, at + 1), of_minima),
                    false => simd.splat_f32s(0.0),
                };
                (scales[side], bases[side]) = (cast(scale), cast(simd.mul_add_e_f32s(scale, zero_left, minimum)));
            }
        }
    }
}

/// [`TOP_BYTE`] times the signed byte number `at` of each lane's four words.
#[inline(always)]
fn byte_on_top<B: Bytes>(bytes: B, words: &[B::Vector; 4], at: usize) -> Floats<B> {
    let indices = [on_top(at % 4), on_top(4 + at % 4), on_top(8 + at % 4), on_top(12 + at % 4)];
    bytes.to_floats(bytes.look_up(words[at / 4], bytes.repeat(cast(indices))))
}

struct FillCodes<'a, 'b, B: Bytes> {
    panel: &'a mut Panel<'b, B>,
    sides: &'a Column<Side<'a>>,
}

impl<B: Bytes> ByWidth<B> for FillCodes<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(self, bytes: B) {
        let packing = *self.panel.packing;
        let mut rows = [[Codes::<B, LOW, HIGH, TABLE>::new(bytes, &packing, self.sides[0][0]); MOST_LANES]; SIDES];
        for side in 0..SIDES {
            for lane in 0..B::LANES {
                rows[side][lane] = Codes::new(bytes, &packing, self.sides[side][lane]);
            }
        }
        let mut read = [[B::Vector::zeroed(); MOST_LANES]; 2];
        for (group, out) in self.panel.codes.chunks_exact_mut(B::LANES * B::OPERANDS).enumerate() {
            for side in 0..SIDES {
                for lane in 0..B::LANES {
                    [read[0][lane], read[1][lane]] = rows[side][lane].read(bytes, group * B::SUB_BLOCKS);
                }
                for vector in 0..2 {
                    let words = bytes.transpose(read[vector]);
                    for word in 0..B::LANES {
                        let operands = bytes.operands(words[word], packing.zero);
                        let each = B::OPERANDS / 2;
                        for at in 0..each {
                            out[word * B::OPERANDS + vector * each + at][side] = operands[at];
                        }
                    }
                }
            }
        }
    }
}

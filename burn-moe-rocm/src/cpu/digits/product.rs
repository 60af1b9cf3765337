//! Packed rows times some rows of digits, on one thread.

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::vectors::{Bytes, Floats, Work};
use crate::cpu::scales::{OFFSET, RowScales};
use crate::cpu::unpack::PackedRows;
use crate::packed::packing::{Packing, Scales, quad_mask};
use crate::pages::prefetch;

/// Words past a row's end that its last group may read.
const OVERHANG: usize = 32;
/// The fewest words between what is read and what is prefetched.
const AHEAD: usize = 768;

pub struct Product<'a, 'b, B: Bytes> {
    pub rows: PackedRows<'a>,
    pub inputs: &'a Inputs<B>,
    /// Which of them.
    pub chosen: &'a [usize],
    pub out: &'a mut [&'b mut [f32]],
}

// Everything below must be inlined into `Bytes::run`, hence the plain loops.
impl<B: Bytes> Work<B> for Product<'_, '_, B> {
    #[inline(always)]
    fn with(self, bytes: B) {
        match self.rows.packing.bits {
            [2, 0] => self.run::<2, 0, false>(bytes),
            [2, _] => self.run::<2, 1, false>(bytes),
            [4, 0] if self.rows.packing.table.is_some() => self.run::<4, 0, true>(bytes),
            [4, 0] => self.run::<4, 0, false>(bytes),
            [4, 1] => self.run::<4, 1, false>(bytes),
            [4, _] => self.run::<4, 2, false>(bytes),
            _ => self.run::<8, 0, false>(bytes),
        }
    }
}

#[expect(clippy::needless_range_loop)]
impl<B: Bytes> Product<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(mut self, bytes: B) {
        let PackedRows { packing, words, first, .. } = self.rows;
        let (count, sums) = (self.out[0].len(), self.inputs.sums);
        // The last rows of a weight are copied, so that there is something to read after them.
        let (mut stored, mut padded) = (&words[first * packing.row_words..], Vec::<u32>::new());
        if stored.len() < count * packing.row_words + OVERHANG {
            padded.extend(stored[..count * packing.row_words].iter().chain(&[0; OVERHANG]));
            stored = &padded;
        }
        // For each row, and each unit or half of one: its scale, then what else it adds to every value. With one input,
        // all rows use the same room in turn.
        let (size, kept) = (2 * sums + 1, if self.chosen.len() == 1 { 0 } else { 1 });
        let mut all = vec![B::Vector::zeroed(); size + kept * (count - 1) * size];
        let mut decoded = RowScales::new(packing);

        let mut done = 0;
        while done < self.chosen.len() {
            // Six inputs of the usual depth fit the first cache.
            let taken = match self.chosen.len() - done {
                6.. if B::Simd::REGISTER_COUNT >= 32 => 6,
                4.. => 4,
                left => left.min(2),
            };
            for row in 0..count {
                let (own, affine) = (&stored[row * packing.row_words..], &mut all[kept * row * size..][..size]);
                if done == 0 {
                    decoded.read(bytes.simd(), packing, own);
                    let (scales, bases) = cast_slice_mut(affine).split_at_mut(4 * B::UNITS * sums);
                    flatten(&decoded, packing, scales, bases);
                }
                match taken {
                    6 => self.row::<LOW, HIGH, TABLE, 6>(bytes, own, affine, done, row),
                    4 => self.row::<LOW, HIGH, TABLE, 4>(bytes, own, affine, done, row),
                    2 => self.row::<LOW, HIGH, TABLE, 2>(bytes, own, affine, done, row),
                    _ => self.row::<LOW, HIGH, TABLE, 1>(bytes, own, affine, done, row),
                }
            }
            done += taken;
        }
    }

    /// One row against the inputs `first..first + T`.
    #[inline(always)]
    fn row<const LOW: usize, const HIGH: usize, const TABLE: bool, const T: usize>(
        &mut self,
        bytes: B,
        words: &[u32],
        affine: &[B::Vector],
        first: usize,
        row: usize,
    ) {
        let (simd, packing, &Inputs { groups, sums: summed, .. }) = (bytes.simd(), self.rows.packing, self.inputs);
        let mut x: [&[[B::Vector; GROUP]]; T] = [&[]; T];
        let mut sums: [Floats<B>; T] = [simd.splat_f32s(0.0); T];
        for t in 0..T {
            let (digits, halves) = self.inputs.row(self.chosen[first + t]).split_at(GROUP * groups);
            x[t] = &digits.as_chunks().0[..groups];
            for (&half, &base) in halves[..summed].iter().zip(if has_bases(packing) { &affine[summed..] } else { &[] })
            {
                sums[t] = simd.mul_add_e_f32s(cast(half), cast(base), sums[t]);
            }
        }
        let per_unit = 1 + usize::from(packing.scales_halves());
        let owners = bytes.load(&const { [each_word(1, 4, 0), each_word(2, 2, 0)] }[per_unit - 1]);
        let table = bytes.load(&[packing.table.unwrap_or_default(); 4]);
        let (highs, scales) = (&words[packing.units() * LOW..], cast_slice::<_, f32>(affine));
        let (ahead, step) = (packing.row_words.max(AHEAD), packing.row_words.div_ceil(groups));
        for group in 0..groups {
            // A little at a time: a whole row at once would stall for as long as the work takes.
            prefetch(words, ahead + group * step, B::UNITS * (LOW + HIGH + 1));
            let unit = group * B::UNITS;
            let mut codes = bits::<B, LOW, 0>(bytes, &words[unit * LOW..]);
            for side in 0..2 {
                if HIGH > 0 {
                    let high = bits::<B, HIGH, LOW>(bytes, &highs[unit * HIGH..]);
                    codes[side] = cast(simd.or_u32s(cast(codes[side]), cast(high[side])));
                } else if TABLE {
                    codes[side] = bytes.look_up(table, codes[side]);
                }
            }
            let codes = bytes.interleave(codes);
            let scale = cast(bytes.permute_words(bytes.load(&scales[per_unit * unit..]), owners));
            for t in 0..T {
                sums[t] = simd.mul_add_e_f32s(bytes.product(codes, &x[t][group]), scale, sums[t]);
            }
        }
        for t in 0..T {
            self.out[first + t][row] = simd.reduce_sum_f32s(sums[t]);
        }
    }
}

/// Whether there are minima, or zeros other than the packing's.
#[inline(always)]
fn has_bases(packing: &Packing) -> bool {
    packing.has_minimum() || matches!(packing.scales, Scales::Grouped(format) if format.zeros)
}

#[inline(always)]
fn flatten(decoded: &RowScales, packing: &Packing, scales: &mut [f32], bases: &mut [f32]) {
    let units = packing.units();
    if packing.scales_halves() {
        interleave(&decoded.scales, scales);
        if packing.has_minimum() {
            interleave(&decoded.minima, bases);
        }
        return;
    }
    let (zeros, own, minima) = (&decoded.zeros[..units], &decoded.scales[0][..units], &decoded.minima[0][..units]);
    scales[..units].copy_from_slice(own);
    if packing.has_minimum() {
        bases[..units].copy_from_slice(minima);
    } else if has_bases(packing) {
        for (unit, base) in bases[..units].iter_mut().enumerate() {
            *base = (OFFSET + f32::from(packing.zero) - zeros[unit]) * own[unit];
        }
    }
}

#[inline(always)]
fn interleave([first, second]: &[Vec<f32>; 2], out: &mut [f32]) {
    for (out, (&first, &second)) in out.as_chunks_mut().0.iter_mut().zip(first.iter().zip(second)) {
        *out = [first, second];
    }
}

/// For word `j` of the four of unit `u`: `per_unit · u + j / run`, or with `modulus`, `per_unit · u + j % modulus`.
const fn each_word(per_unit: usize, run: usize, modulus: usize) -> [u32; 16] {
    let (mut words, mut word) = ([0; 16], 0);
    while word < 16 {
        words[word] = (word / 4 * per_unit + if modulus > 0 { word % modulus } else { word % 4 / run }) as u32;
        word += 1;
    }
    words
}

/// The `N` bits of a group's codes, moved up by `UP`: a byte for each in the first half of each unit, and in the second.
#[inline(always)]
fn bits<B: Bytes, const N: usize, const UP: usize>(bytes: B, words: &[u32]) -> [B::Vector; 2] {
    let (simd, mut loaded) = (bytes.simd(), bytes.load(words));
    if N == 8 {
        return bytes.deal([loaded, bytes.load(&words[4 * B::UNITS..])]);
    } else if N < 4 {
        let spread = bytes.permute_words(loaded, bytes.load(&const { each_word(N, 1, N) }));
        let shifts = bytes.load(&const { each_word(0, if N == 0 { 1 } else { N }, 0) });
        loaded = cast(simd.wrapping_dyn_shr_u32s(cast(spread), simd.mul_u32s(cast(shifts), simd.splat_u32s(N as u32))));
    }
    let mask = simd.splat_u32s(quad_mask(N) << UP);
    let first = simd.wrapping_dyn_shl_u32s(cast(loaded), simd.splat_u32s(UP as u32));
    let second = simd.wrapping_dyn_shr_u32s(cast(loaded), simd.splat_u32s(4 - UP as u32));
    [cast(simd.and_u32s(first, mask)), cast(simd.and_u32s(second, mask))]
}

//! Packed rows, read a group of sub-blocks at a time. Everything here must be inlined into [`Bytes::run`].

use std::borrow::Cow;

use bytemuck::cast;
use pulp::Simd;

use super::vectors::Bytes;
use crate::cpu::scales::{OFFSET, RowScales};
use crate::cpu::unpack::PackedRows;
use crate::packed::packing::{BLOCK, Packing, quad_mask};

/// Words that a group may read from its start, and so past a row's end.
const OVERHANG: usize = 32;

/// Work that is compiled for each width of codes: their low and high bits, and whether they index a table.
pub trait ByWidth<B>: Sized {
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(self, bytes: B);

    #[inline(always)]
    fn run_for(self, packing: &Packing, bytes: B) {
        match packing.bits {
            [2, 0] => self.run::<2, 0, false>(bytes),
            [2, _] => self.run::<2, 1, false>(bytes),
            [4, 0] if packing.table().is_some() => self.run::<4, 0, true>(bytes),
            [4, 0] => self.run::<4, 0, false>(bytes),
            [4, 1] => self.run::<4, 1, false>(bytes),
            [4, _] => self.run::<4, 2, false>(bytes),
            _ => self.run::<8, 0, false>(bytes),
        }
    }
}

/// The words from the first of `count` rows on. A weight's last rows are copied if their scales are too few to be
/// the overhang of their codes.
pub fn padded(PackedRows { packing, words, first, .. }: PackedRows, count: usize) -> Cow<[u32]> {
    let stored = &words[first * packing.row_words..];
    let length = count * packing.row_words;
    let after_codes = stored.len() - length + packing.row_words - packing.fields[0].start;
    if after_codes < OVERHANG { [&stored[..length], &[0; OVERHANG]].concat().into() } else { stored.into() }
}

/// One row's codes.
#[derive(Clone, Copy)]
pub struct Codes<'a, B: Bytes, const LOW: usize, const HIGH: usize, const TABLE: bool> {
    /// The codes' low bits; `highs` has their high bits. Each has the words of `sub_blocks` sub-blocks, and `OVERHANG`
    /// more.
    lows: &'a [u32],
    highs: &'a [u32],
    sub_blocks: usize,
    table: B::Vector,
    scales_halves: bool,
}

impl<'a, B: Bytes, const LOW: usize, const HIGH: usize, const TABLE: bool> Codes<'a, B, LOW, HIGH, TABLE> {
    /// `words` must be [`padded`].
    #[inline(always)]
    pub fn new(bytes: B, packing: &Packing, words: &'a [u32]) -> Self {
        let sub_blocks = packing.sub_blocks();
        let table = bytes.repeat(u128::from_le_bytes(packing.table().unwrap_or_default()));
        let lows = &words[..sub_blocks * LOW + OVERHANG];
        let highs = if HIGH > 0 { &words[sub_blocks * LOW..][..sub_blocks * HIGH + OVERHANG] } else { lows };
        Self { lows, highs, sub_blocks, table, scales_halves: packing.scales_halves() }
    }

    /// The codes of the block number `at`.
    #[inline(always)]
    pub fn block(self, at: usize) -> Self {
        assert!(at < self.sub_blocks / BLOCK);
        // SAFETY: `lows` and `highs` hold `sub_blocks` sub-blocks, and the block lies within those.
        let [lows, highs] =
            unsafe { [self.lows.get_unchecked(at * BLOCK * LOW..), self.highs.get_unchecked(at * BLOCK * HIGH..)] };
        Self { lows, highs, sub_blocks: BLOCK, ..self }
    }

    /// The codes of the group that starts at `sub_block`, as [`Bytes::dot`] takes them.
    #[inline(always)]
    pub fn read(&self, bytes: B, sub_block: usize) -> [B::Vector; 2] {
        assert!(sub_block < self.sub_blocks);
        // SAFETY: `new` and `block` leave `lows` and `highs` at least `OVERHANG` words past the last sub-block.
        let [lows, highs] = unsafe {
            let (low, high) = (sub_block * LOW, sub_block * HIGH);
            [self.lows.get_unchecked(low..low + OVERHANG), self.highs.get_unchecked(high..high + OVERHANG)]
        };
        let mut codes = bits::<B, LOW, 0>(bytes, lows);
        for (side, codes) in codes.iter_mut().enumerate() {
            if HIGH > 0 {
                *codes = cast(bytes.simd().or_u32s(cast(*codes), cast(bits::<B, HIGH, LOW>(bytes, highs)[side])));
            } else if TABLE {
                *codes = bytes.look_up(self.table, *codes);
            }
        }
        // Most widths settle this at compile time.
        if LOW == 2 || HIGH == 2 || ((LOW == 8 || TABLE) && self.scales_halves) {
            bytes.interleave(codes)
        } else {
            codes
        }
    }
}

/// Whether there are minima, or zeros other than the packing's.
#[inline(always)]
pub fn has_bases(packing: &Packing) -> bool {
    packing.has_minimum() || packing.has_zeros()
}

/// Writes, for each sub-block or half of one, its scale and its *base*: what it adds to every value besides.
#[inline(always)]
pub fn flatten(decoded: &RowScales, packing: &Packing, scales: &mut [f32], bases: &mut [f32]) {
    let sub_blocks = packing.sub_blocks();
    if packing.scales_halves() {
        interleave(&decoded.scales, scales);
        if packing.has_minimum() {
            interleave(&decoded.minima, bases);
        }
        return;
    }
    let (zeros, own, minima) =
        (&decoded.zeros[..sub_blocks], &decoded.scales[0][..sub_blocks], &decoded.minima[0][..sub_blocks]);
    scales[..sub_blocks].copy_from_slice(own);
    if packing.has_minimum() {
        bases[..sub_blocks].copy_from_slice(minima);
    } else if has_bases(packing) {
        for (sub_block, base) in bases[..sub_blocks].iter_mut().enumerate() {
            *base = (OFFSET + f32::from(packing.zero) - zeros[sub_block]) * own[sub_block];
        }
    }
}

#[inline(always)]
fn interleave([first, second]: &[Vec<f32>; 2], out: &mut [f32]) {
    for (out, (&first, &second)) in out.as_chunks_mut().0.iter_mut().zip(first.iter().zip(second)) {
        *out = [first, second];
    }
}

/// Indices for a permute. Word `j` of the four of sub-block `s` gets `per_sub_block · s + j / run`, or with a
/// `modulus`, `per_sub_block · s + j % modulus`.
pub const fn each_word(per_sub_block: usize, run: usize, modulus: usize) -> [u32; 16] {
    let (mut words, mut word) = ([0; 16], 0);
    while word < 16 {
        words[word] = (word / 4 * per_sub_block + if modulus > 0 { word % modulus } else { word % 4 / run }) as u32;
        word += 1;
    }
    words
}

/// The `N` bits of a group's codes, moved up by `UP`: a byte for each in the first half of each sub-block, and in the
/// second.
#[inline(always)]
fn bits<B: Bytes, const N: usize, const UP: usize>(bytes: B, words: &[u32]) -> [B::Vector; 2] {
    let simd = bytes.simd();
    let mut loaded = bytes.load(words);
    if N == 8 {
        return bytes.deal([loaded, bytes.load(&words[4 * B::SUB_BLOCKS..])]);
    } else if N < 4 {
        let spread = bytes.spread_words(words, bytes.load(&const { each_word(N, 1, N) }));
        let shifts = bytes.load(&const { each_word(0, if N == 0 { 1 } else { N }, 0) });
        loaded = cast(simd.wrapping_dyn_shr_u32s(cast(spread), simd.mul_u32s(cast(shifts), simd.splat_u32s(N as u32))));
    }
    let mask = simd.splat_u32s(quad_mask(N) << UP);
    let first = simd.wrapping_dyn_shl_u32s(cast(loaded), simd.splat_u32s(UP as u32));
    let second = match N {
        // The mask hides how wide the shift was. With 16 bits, widening the top code then takes no more than a shift.
        4 => cast(bytes.drop_nibbles(loaded)),
        _ => simd.wrapping_dyn_shr_u32s(cast(loaded), simd.splat_u32s(4 - UP as u32)),
    };
    [cast(simd.and_u32s(first, mask)), cast(simd.and_u32s(second, mask))]
}

//! From GGML's blocks to a [`Packing`](super::Packing). Bits only move, so no value changes.

use pulp::{Simd, WithSimd};

use super::definition::Definition;
use super::packing::{BLOCK, Packing, quad_mask};
use super::row::{Quads, Row, quads};
use crate::Encoding;
use crate::pages::prefetch;

/// Bytes between what is read and what is prefetched. The processor's own prefetching stops at each page.
pub const AHEAD: usize = 3072;

/// The bytes in a row of GGML's blocks, if the encoding is one of GGML's.
pub fn row_bytes(encoding: Encoding, packing: &Packing) -> Option<usize> {
    Definition::of(encoding)?.block.map(|[values, bytes]| packing.shape[2] / values * bytes)
}

/// Repacks whole rows of GGML's `blocks` into `words`, in the layout of `packing`.
pub fn repack_rows(encoding: Encoding, packing: &Packing, blocks: &[u8], words: &mut [u32]) {
    crate::instructions::best().dispatch(Rows { encoding, packing, blocks, words });
}

struct Rows<'a> {
    encoding: Encoding,
    packing: &'a Packing,
    blocks: &'a [u8],
    words: &'a mut [u32],
}

impl WithSimd for Rows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { encoding, packing, blocks, words } = self;
        let Some([values, size]) = Definition::of(encoding).and_then(|definition| definition.block) else { return };
        let length = packing.shape[2] / values * size;
        for (blocks, words) in blocks.chunks_exact(length).zip(words.chunks_exact_mut(packing.row_words)) {
            words[packing.fields[0].start..].fill(0);
            let mut row = Row { packing, words };
            for (at, block) in blocks.chunks_exact(size).enumerate() {
                prefetch(block, AHEAD, size);
                repack(encoding, block, at, &mut row);
            }
        }
    }
}

/// The little-endian number in the first `N` bytes.
#[inline(always)]
pub fn number<const N: usize>(bytes: &[u8]) -> u32 {
    let mut word = [0; 4];
    word[..N].copy_from_slice(&bytes[..N]);
    u32::from_le_bytes(word)
}

/// A sub-block's 4-bit codes, from 16 bytes whose low nibbles are the first 16 codes and whose high nibbles are the
/// rest.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> Quads {
    let [a, b, c, d]: [u32; 4] = bytemuck::pod_read_unaligned(&bytes[..16]);
    [a, b, c, d, a >> 4, b >> 4, c >> 4, d >> 4]
}

/// Spreads `word`, which has one bit of each of 32 codes in order, to the lowest bit of each code's byte.
#[inline(always)]
pub fn bits(word: u32) -> Quads {
    std::array::from_fn(|quad| (word >> (4 * quad) & 15) * 0x0020_4081)
}

/// Six bits that mean themselves minus 32, as a signed byte.
#[inline(always)]
fn centred(low: u8, high: u8) -> u8 {
    (low & 15 | (high & 3) << 4).wrapping_sub(32)
}

/// The six-bit scales and minima of a Q4_K or Q5_K block's eight sub-blocks, from its 12 bytes of them. The last four
/// keep their high bits above those of the first four.
#[inline(always)]
pub fn scales_and_minima(bytes: &[u8]) -> [[u8; BLOCK]; 2] {
    let [scales, minima, low]: [u32; 3] = bytemuck::pod_read_unaligned(&bytes[..12]);
    let eight = |first: u32, low: u32| [first & quad_mask(6), low & quad_mask(4) | first >> 2 & quad_mask(2) << 4];
    bytemuck::cast([eight(scales, low), eight(minima, low >> 4)])
}

/// Writes block number `at` of a row.
#[inline(always)]
fn repack(encoding: Encoding, block: &[u8], at: usize, row: &mut Row) {
    match encoding {
        Encoding::Q4_0 | Encoding::Iq4Nl | Encoding::Q5_0 => {
            row.entry(0, at, number::<2>(block));
            row.codes::<4>(0, at, nibbles(&block[block.len() - 16..]));
            if encoding == Encoding::Q5_0 {
                row.codes::<1>(1, at, bits(number::<4>(&block[2..])));
            }
        }
        Encoding::Q4_1 | Encoding::Q5_1 => {
            row.entry(0, at, number::<4>(block));
            row.codes::<4>(0, at, nibbles(&block[block.len() - 16..]));
            if encoding == Encoding::Q5_1 {
                row.codes::<1>(1, at, bits(number::<4>(&block[4..])));
            }
        }
        Encoding::Q8_0 => {
            row.entry(0, at, number::<2>(block));
            row.codes::<8>(0, at, quads(&block[2..], 0).map(|signed| signed ^ 0x8080_8080));
        }
        Encoding::Mxfp4 => {
            row.entry(0, at, number::<1>(block));
            row.codes::<4>(0, at, nibbles(&block[1..]));
        }
        // 16 bytes of scales and minima, 64 of codes, two factors.
        Encoding::Q2K => {
            row.entry(0, at, number::<4>(&block[80..]));
            row.pairs(at, block);
            row.block_codes::<2>(0, at, |j| quads(&block[16 + j / 4 * 32..], j % 4 * 2));
        }
        // 32 bytes of high bits, 64 of low bits, 12 of scales, a factor.
        Encoding::Q3K => {
            row.entry(0, at, number::<2>(&block[108..]));
            let scale = |i: usize| centred(block[96 + i % 8] >> (i / 8 * 4), block[104 + i % 4] >> (i / 4 * 2));
            row.pairs(at, &std::array::from_fn::<_, 16, _>(scale));
            row.block_codes::<2>(0, at, |j| quads(&block[32 + j / 4 * 32..], j % 4 * 2));
            row.block_codes::<1>(1, at, |j| quads(block, j));
        }
        // Two factors, 12 bytes of scales and minima, in Q5_K 32 of high bits, 128 of low bits.
        Encoding::Q4K | Encoding::Q5K => {
            row.entry(0, at, number::<4>(block));
            let sides = scales_and_minima(&block[4..]);
            row.pairs(at, &std::array::from_fn::<_, 16, _>(|at| sides[at % 2][at / 2]));
            let low = &block[block.len() - 128..][..128];
            row.block_codes::<4>(0, at, |j| quads(&low[j / 2 * 32..], j % 2 * 4));
            if encoding == Encoding::Q5K {
                row.block_codes::<1>(1, at, |j| quads(&block[16..], j));
            }
        }
        // 128 bytes of low bits, 64 of high bits, 16 of scales, a factor.
        Encoding::Q6K => {
            row.entry(0, at, number::<2>(&block[208..]));
            row.pairs(at, &block[192..]);
            row.block_codes::<4>(0, at, |j| quads(&block[j / 4 * 64 + j % 2 * 32..], j % 4 / 2 * 4));
            row.block_codes::<2>(1, at, |j| quads(&block[128 + j / 4 * 32..], j % 4 * 2));
        }
        // A factor, 2 bytes of the scales' high bits, 4 of their low bits, 128 of codes.
        Encoding::Iq4Xs => {
            row.entry(0, at, number::<2>(block));
            for (sub_block, j) in (at * BLOCK..).zip(0..BLOCK) {
                row.entry(
                    1,
                    sub_block,
                    centred(block[4 + j / 2] >> (j % 2 * 4), block[2 + j / 4] >> (j % 4 * 2)).into(),
                );
                row.codes::<4>(0, sub_block, nibbles(&block[8 + 16 * j..]));
            }
        }
        // Four scales, and for each 8 bytes, whose low nibbles are the first 8 codes.
        Encoding::Nvfp4 => {
            row.entry(0, 0, 1f32.to_bits());
            for (sub_block, j) in (2 * at..).zip(0..2) {
                // GGML reads the code of NaN as zero.
                let [first, second] =
                    [0, 1].map(|side| block[2 * j + side]).map(|it| if it == 127 { 0 } else { it & 127 });
                row.entry(1, sub_block, u16::from_le_bytes([first, second]).into());
                let [a, b, c, d]: [u32; 4] = bytemuck::pod_read_unaligned(&block[4 + 16 * j..][..16]);
                row.codes::<4>(0, sub_block, [a, b, a >> 4, b >> 4, c, d, c >> 4, d >> 4]);
            }
        }
        _ => super::grid_blocks::repack(encoding, block, at, row),
    }
}

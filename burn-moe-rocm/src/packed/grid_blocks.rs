//! From GGML's blocks of IQ1, IQ2 and IQ3 to the layout that [`grid`](super::grid) describes.

use super::blocks::{bits, number};
use super::packing::{BLOCK, quad_mask};
use super::row::Row;
use crate::Encoding;

/// One sub-block's parts. Its signs have a bit for each value, in order.
struct Parts {
    indices: [u32; 2],
    high_bits: u32,
    signs: u32,
    scales: u32,
}

/// The signs of 32 values from four runs of seven, `stride` bits apart. Each eighth makes its run's number even.
#[inline(always)]
fn with_parity(runs: u64, stride: u32) -> u32 {
    let sevens = (0..4).fold(0, |all, run| all | ((runs >> (run * stride)) as u32 & 127) << (8 * run));
    let parity = [4, 2, 1].into_iter().fold(sevens, |folded, shift| folded ^ folded >> shift);
    sevens | (parity & quad_mask(1)) << 7
}

/// Writes block number `at` of a row. All but IQ1_M start with their F16 factor.
#[inline(always)]
pub fn repack(encoding: Encoding, block: &[u8], at: usize, row: &mut Row) {
    let byte = |at: usize| u32::from(block[at]);
    let half = |at: usize| number::<2>(&block[at..]);
    let word = |at: usize| number::<4>(&block[at..]);
    let factor = || (0..4).fold(0, |all, part| all | half(48 + 2 * part) >> 12 << (4 * part));
    row.entry(0, at, if encoding == Encoding::Iq1M { factor() } else { half(0) });

    for j in 0..BLOCK {
        let Parts { indices, high_bits, signs, scales } = match encoding {
            // For each sub-block, 4 indices, and a word of signs under the scale.
            Encoding::Iq2Xxs => {
                let rest = word(6 + 8 * j);
                Parts {
                    indices: [word(2 + 8 * j), 0],
                    high_bits: 0,
                    signs: with_parity(rest.into(), 7),
                    scales: rest >> 28,
                }
            }
            // 32 halves, each 9 bits of an index under its signs, and 8 bytes of scales.
            Encoding::Iq2Xs => {
                let all = u64::from(word(2 + 8 * j)) | u64::from(word(6 + 8 * j)) << 32;
                let gather = |from: u32, width: u32| {
                    (0..4).fold(0, |found, entry| {
                        found | ((all >> (16 * entry + from)) as u32 & ((1 << width) - 1)) << (width * entry)
                    })
                };
                Parts {
                    indices: [gather(0, 8), 0],
                    high_bits: gather(8, 1),
                    signs: with_parity(all >> 9, 16),
                    scales: byte(66 + j),
                }
            }
            // 32 indices, 32 bytes of signs, 8 of high bits, 8 of scales.
            Encoding::Iq2S => Parts {
                indices: [word(2 + 4 * j), 0],
                high_bits: byte(66 + j),
                signs: word(34 + 4 * j),
                scales: byte(74 + j),
            },
            // 64 indices, and 8 words of signs under the scale.
            Encoding::Iq3Xxs => {
                let rest = word(66 + 4 * j);
                let indices = [word(2 + 8 * j), word(6 + 8 * j)];
                Parts { indices, high_bits: 0, signs: with_parity(rest.into(), 7), scales: rest >> 28 }
            }
            // 64 indices, 8 bytes of high bits, 32 of signs, 4 of scales.
            Encoding::Iq3S => {
                let indices = [word(2 + 8 * j), word(6 + 8 * j)];
                let scales = byte(106 + j / 2) >> (j % 2 * 4) & 15;
                Parts { indices, high_bits: byte(66 + j), signs: word(74 + 4 * j), scales }
            }
            // 32 indices, and 8 halves: the high bits of four indices, a scale, and the sign of their offset.
            Encoding::Iq1S => {
                let rest = half(34 + 2 * j);
                let high_bits =
                    (0..4).fold((rest >> 15) * 0x8888, |all, entry| all | (rest >> (3 * entry) & 7) << (4 * entry));
                Parts { indices: [word(2 + 4 * j), 0], high_bits, signs: 0, scales: rest >> 12 & 7 }
            }
            // 32 indices, a nibble of high bits and sign for each, and 4 halves: four scales under part of the factor.
            Encoding::Iq1M => {
                let both = half(48 + j / 2 * 2) >> (j % 2 * 6);
                Parts {
                    indices: [word(4 * j), 0],
                    high_bits: half(32 + 2 * j),
                    signs: 0,
                    scales: both & 7 | (both >> 3 & 7) << 4,
                }
            }
            _ => unreachable!("{encoding} has no blocks"),
        };
        let sub_block = at * BLOCK + j;
        let signs = bits(signs).into_iter().enumerate().fold(0, |all, (q, quad)| all | (quad & quad_mask(1)) << q);
        match row.packing.bits {
            [1, _] => row.words[sub_block] = indices[0],
            [_, 0] => row.words[2 * sub_block..][..2].copy_from_slice(&[indices[0], signs]),
            _ => {
                row.words[2 * sub_block..][..2].copy_from_slice(&indices);
                row.words[2 * row.packing.sub_blocks() + sub_block] = signs;
            }
        }
        for (field, value) in [(1, scales), (2, high_bits)] {
            // A byte that two sub-blocks share has a nibble for each.
            match row.packing.fields[field] {
                own if own.bytes == 0 => (),
                own if own.sub_blocks == 2 => row.entry(field, sub_block / 2, value << (j % 2 * 4)),
                _ => row.entry(field, sub_block, value),
            }
        }
    }
}

//! GEMV of the commonest packings with int16 activations, which is most of decode. Scales are decoded between the
//! codes, and two rows are read side by side. Everything here must be inlined into [`Bytes::run`].

use std::hint::black_box;

use bytemuck::{cast, cast_slice};
use pulp::Simd;

use super::inputs::GROUP;
use super::nested::{Block, Order, Sum};
use super::product::Product;
use super::rows::{ByWidth, Codes, padded};
use super::vectors::{Bytes, Floats};
use crate::cpu::streams::side_by_side;
use crate::packed::packing::{BLOCK, Packing};
use crate::pages::prefetch;

/// Words between what is read and what is prefetched, besides a row: its scales are at its end, and are needed first.
const AHEAD: usize = 128;

/// GEMV of packed Q4_K, Q5_K or Q6_K, whose codes have `HIGH` = 0, 1 or 2 high bits.
#[inline(always)]
pub fn by_blocks<B: Bytes, const HIGH: usize>(Product { rows, inputs, chosen, out }: Product<B>, bytes: B) {
    let packing = *rows.packing;
    let stored = &*padded(rows, out[0].len());
    let blocks = packing.sub_blocks() / BLOCK;
    // If LLVM sees that both rows meet the same activations, it loads those once. With 16 registers it then spills them.
    let again = if B::Simd::REGISTER_COUNT < 32 { black_box(inputs) } else { inputs };
    let zeros = [Sum::new(bytes, inputs, chosen[0]), Sum::new(bytes, again, chosen[0])];
    // Checked once here, so that LLVM drops the bounds checks in `Sum::add`.
    assert!(zeros.iter().all(|sum| sum.blocks(PackedBlock::<B, HIGH>::ORDER) >= blocks));
    for [a, b] in side_by_side(out[0].len()) {
        let first = Row::<B, 4, HIGH, false>::new(bytes, &packing, stored, a, blocks);
        let second = Row::<B, 4, HIGH, false>::new(bytes, &packing, stored, b, blocks);
        let (first, second) = (first.cut(blocks), second.cut(blocks));
        let mut sums = zeros;
        for at in 0..blocks {
            sums[0].add(at, &first.block(at));
            sums[1].add(at, &second.block(at));
        }
        (out[0][a], out[0][b]) = (sums[0].total(), sums[1].total());
    }
}

/// GEMV of rows that are whole groups of sub-blocks, each with an F16 scale and nothing else, as in Q4_0 and Q8_0.
pub struct BySubBlocks<'a, 'b, B: Bytes>(pub Product<'a, 'b, B>);

impl<B: Bytes> ByWidth<B> for BySubBlocks<'_, '_, B> {
    #[inline(always)]
    fn run<const LOW: usize, const HIGH: usize, const TABLE: bool>(self, bytes: B) {
        let Product { rows, inputs, chosen, out } = self.0;
        let simd = bytes.simd();
        let packing = *rows.packing;
        let stored = &*padded(rows, out[0].len());
        let (x, _) = inputs.row(chosen[0]);
        for [a, b] in side_by_side(out[0].len()) {
            let first = Row::<B, LOW, HIGH, TABLE>::new(bytes, &packing, stored, a, x.len());
            let second = Row::<B, LOW, HIGH, TABLE>::new(bytes, &packing, stored, b, x.len());
            let mut sums = [simd.splat_f32s(0.0); 2];
            for (group, x) in x.iter().enumerate() {
                sums = [first.add_group(bytes, group, x, sums[0]), second.add_group(bytes, group, x, sums[1])];
            }
            (out[0][a], out[0][b]) = (simd.reduce_sum_f32s(sums[0]), simd.reduce_sum_f32s(sums[1]));
        }
    }
}

/// A row that is read in steps, each a block or a group of sub-blocks. A step prefetches its share of the next row.
struct Row<'a, B: Bytes, const LOW: usize, const HIGH: usize, const TABLE: bool> {
    codes: Codes<'a, B, LOW, HIGH, TABLE>,
    fields: [&'a [u32]; 2],
    next: &'a [u32],
    share: usize,
}

impl<'a, B: Bytes, const LOW: usize, const HIGH: usize, const TABLE: bool> Row<'a, B, LOW, HIGH, TABLE> {
    #[inline(always)]
    fn new(bytes: B, packing: &Packing, stored: &'a [u32], row: usize, steps: usize) -> Self {
        let words = &stored[row * packing.row_words..];
        Self {
            codes: Codes::new(bytes, packing, words),
            fields: [&words[packing.fields[0].start..], &words[packing.fields[1].start..]],
            next: &words[packing.row_words..],
            share: packing.row_words.div_ceil(steps),
        }
    }

    #[inline(always)]
    fn add_group(&self, bytes: B, group: usize, x: &[B::Vector; GROUP], sum: Floats<B>) -> Floats<B> {
        prefetch(self.next, AHEAD + group * self.share, B::SUB_BLOCKS * (LOW + HIGH + 1));
        let sub_block = group * B::SUB_BLOCKS;
        let scales = bytes.spread_halves(&cast_slice(self.fields[0])[sub_block..][..B::SUB_BLOCKS]);
        bytes.simd().mul_add_e_f32s(bytes.product(self.codes.read(bytes, sub_block), x), scales, sum)
    }
}

impl<'a, B: Bytes, const HIGH: usize> Row<'a, B, 4, HIGH, false> {
    /// Cuts the scales to those of `blocks` blocks, so that a loop over them needs no bounds checks.
    #[inline(always)]
    fn cut(self, blocks: usize) -> Self {
        let [factors, scales] = self.fields;
        Self { fields: [&factors[..blocks], scales.as_chunks::<4>().0[..blocks].as_flattened()], ..self }
    }

    #[inline(always)]
    fn block(&self, at: usize) -> PackedBlock<'a, B, HIGH> {
        // A block's codes, and at most eight words of scales and padding.
        prefetch(self.next, AHEAD + at * self.share, BLOCK * (4 + HIGH) + 8);
        let (factors, scales) = (self.fields[0][at], self.fields[1].as_chunks().0[at]);
        PackedBlock { codes: self.codes.block(at), scales, factors }
    }
}

struct PackedBlock<'a, B: Bytes, const HIGH: usize> {
    codes: Codes<'a, B, 4, HIGH, false>,
    scales: [u32; 4],
    factors: u32,
}

impl<B: Bytes, const HIGH: usize> Block<B> for PackedBlock<'_, B, HIGH> {
    const ORDER: Order = if HIGH == 2 { Order::Halves } else { Order::Pairs };

    #[inline(always)]
    fn scales(&self) -> (u128, [u16; 2]) {
        (cast(self.scales), cast(self.factors))
    }

    #[inline(always)]
    fn codes<const N: usize>(&self, bytes: B) -> [B::Vector; 2] {
        self.codes.read(bytes, N * B::SUB_BLOCKS)
    }
}

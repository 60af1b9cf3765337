//! Blocks of the K types times one row of digits. Their scales are decoded in registers, between the codes, so the
//! memory is read at an even pace. Everything here must be inlined into [`Bytes::run`].

use bytemuck::cast;
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::vectors::{Bytes, Floats};
use crate::packed::packing::BLOCK;

/// What a block's 16 small integers are.
#[derive(Clone, Copy)]
pub enum Order {
    /// A signed scale for each half of a unit.
    Halves,
    ScalesThenMinima,
    /// Each unit's scale and minimum.
    Pairs,
}

pub trait Block<B: Bytes> {
    const ORDER: Order;

    /// The small integers, and the F16 factors of the scales and of the negated minima.
    fn scales(&self) -> (u128, [u8; 4]);
    /// Those of its group of units number `N`, as [`Bytes::dot`] takes them.
    fn codes<const N: usize>(&self, bytes: B) -> [B::Vector; 2];
}

/// Scales are looked up into the top byte of a word, which keeps their signs.
const TOP_BYTE: f32 = (1 << 24) as f32;

/// One row's product with one input.
#[derive(Clone, Copy)]
pub struct Sum<'a, B: Bytes> {
    bytes: B,
    digits: &'a [[B::Vector; GROUP]],
    sums: &'a [f32],
    total: Floats<B>,
}

impl<'a, B: Bytes> Sum<'a, B> {
    #[inline(always)]
    pub fn new(bytes: B, inputs: &'a Inputs<B>, chosen: usize) -> Self {
        let (digits, sums) = inputs.row(chosen);
        Self { bytes, digits, sums, total: bytes.simd().splat_f32s(0.0) }
    }

    /// Adds the row's block number `at`.
    #[inline(always)]
    pub fn add<K: Block<B>>(&mut self, at: usize, block: &K) {
        let (bytes, simd, per_block) = (self.bytes, self.bytes.simd(), BLOCK / B::UNITS);
        let (x, (scales, factors)) = (&self.digits[at * per_block..][..per_block], block.scales());
        let (scales, [of_scales, of_minima]) = (bytes.repeat(scales), bytes.halves(factors));

        let mut sum = group::<B, K, 0>(bytes, block, scales, x, simd.splat_f32s(0.0));
        sum = group::<B, K, 1>(bytes, block, scales, x, sum);
        if per_block > 2 {
            sum = group::<B, K, 2>(bytes, block, scales, x, sum);
            sum = group::<B, K, 3>(bytes, block, scales, x, sum);
        }
        sum = simd.mul_f32s(sum, simd.splat_f32s(of_scales));
        if !matches!(K::ORDER, Order::Halves) {
            let minima = bytes.to_floats(bytes.look_up(scales, bytes.load(&const { minimum_of_each_unit(K::ORDER) })));
            let taken = simd.mul_f32s(minima, cast(bytes.load(&self.sums[BLOCK * at..][..4 * B::UNITS])));
            sum = simd.mul_add_e_f32s(taken, simd.splat_f32s(-of_minima), sum);
        }
        self.total = simd.add_f32s(self.total, sum);
    }

    #[inline(always)]
    pub fn total(self) -> f32 {
        self.bytes.simd().reduce_sum_f32s(self.total) / TOP_BYTE
    }
}

/// Adds the products of a block's group of units number `N`, each times its scale.
#[inline(always)]
fn group<B: Bytes, K: Block<B>, const N: usize>(
    bytes: B,
    block: &K,
    scales: B::Vector,
    x: &[[B::Vector; GROUP]],
    sum: Floats<B>,
) -> Floats<B> {
    let scale = bytes.look_up(scales, bytes.load(&const { scale_of_each_word(N * B::UNITS, K::ORDER) }));
    bytes.simd().mul_add_e_f32s(bytes.product(block.codes::<N>(bytes), &x[N]), bytes.to_floats(scale), sum)
}

/// Indices that put this byte of a table at the top of a word, above zeros.
const fn on_top(byte: usize) -> u32 {
    (byte as u32) << 24 | 0x0080_8080
}

/// For a group of units from `first` on. The last two words of a unit are its second half's.
const fn scale_of_each_word(first: usize, order: Order) -> [u32; 16] {
    let (mut words, mut word) = ([0; 16], 0);
    while word < 16 {
        words[word] = on_top(match order {
            Order::Halves => 2 * first + word / 2,
            Order::ScalesThenMinima => first + word / 4,
            Order::Pairs => 2 * (first + word / 4),
        });
        word += 1;
    }
    words
}

/// And zeros after the last.
const fn minimum_of_each_unit(order: Order) -> [u32; 16] {
    let (mut words, mut unit) = ([0x8080_8080; 16], 0);
    while unit < BLOCK {
        words[unit] = on_top(if matches!(order, Order::Pairs) { 2 * unit + 1 } else { BLOCK + unit });
        unit += 1;
    }
    words
}

//! GEMV of K-quant blocks with int16 activations. The blocks' scales are decoded in registers, between the codes, so
//! the memory is read at an even pace. Everything here must be inlined into [`Bytes::run`].

use bytemuck::cast;
use pulp::Simd;

use super::inputs::{GROUP, Inputs};
use super::vectors::{Bytes, Floats};
use crate::packed::packing::BLOCK;

/// The layout of the 16 bytes that hold a K-quant block's integer scales and minima.
#[derive(Clone, Copy)]
pub enum Order {
    /// A signed scale for each half of a sub-block.
    Halves,
    /// The eight sub-blocks' scales, then their minima.
    ScalesThenMinima,
    /// Each sub-block's scale and minimum.
    Pairs,
}

/// One K-quant block of 256 weights, in GGML's layout or in ours.
pub trait Block<B: Bytes> {
    const ORDER: Order;

    /// The small integers, and the F16 factors of the scales and of the negated minima.
    fn scales(&self) -> (u128, [u16; 2]);
    /// The codes of the block's `N`th group of sub-blocks, as [`Bytes::dot`] takes them.
    fn codes<const N: usize>(&self, bytes: B) -> [B::Vector; 2];
}

/// Scales are looked up into the top byte of a word, which keeps their signs.
pub const TOP_BYTE: f32 = (1 << 24) as f32;
/// Indices of bytes that exchange the words of each 64 bits.
const NEIGHBOURS: u128 = 0x0b0a_0908_0f0e_0d0c_0302_0100_0706_0504;

/// The running dot product of one weight row and one row of int16 activations.
#[derive(Clone, Copy)]
pub struct Sum<'a, B: Bytes> {
    bytes: B,
    quantised: &'a [[B::Vector; GROUP]],
    pairs: &'a [[B::Vector; 2]],
    total: Floats<B>,
}

impl<'a, B: Bytes> Sum<'a, B> {
    #[inline(always)]
    pub fn new(bytes: B, inputs: &'a Inputs<B>, chosen: usize) -> Self {
        Self {
            bytes,
            quantised: inputs.row(chosen).0,
            pairs: inputs.pairs(chosen),
            total: bytes.simd().splat_f32s(0.0),
        }
    }

    /// Adds the row's block number `at`.
    #[inline(always)]
    pub fn add<K: Block<B>>(&mut self, at: usize, block: &K) {
        let bytes = self.bytes;
        let simd = self.bytes.simd();
        let per_block = BLOCK / B::SUB_BLOCKS;
        let x = nth_run(self.quantised, at, per_block);
        let (scales, factors) = block.scales();
        let scales = bytes.repeat(scales);
        if matches!(K::ORDER, Order::Halves) {
            let mut sum = by_halves::<B, K, 0>(bytes, block, scales, x, simd.splat_f32s(0.0));
            sum = by_halves::<B, K, 1>(bytes, block, scales, x, sum);
            if per_block > 2 {
                sum = by_halves::<B, K, 2>(bytes, block, scales, x, sum);
                sum = by_halves::<B, K, 3>(bytes, block, scales, x, sum);
            }
            self.total = simd.mul_add_e_f32s(sum, bytes.alternate_halves([factors[0]; 2]), self.total);
        } else {
            let pairs = nth_run(self.pairs, at, per_block / 2);
            let factors = bytes.alternate_halves(factors);
            self.add_pair::<K, 0, 1>(block, scales, factors, x, pairs);
            if per_block > 2 {
                self.add_pair::<K, 2, 3>(block, scales, factors, x, pairs);
            }
        }
    }

    /// Adds a block's groups of sub-blocks number `N` and `NEXT`. With a word for each sub-block's scale and one for
    /// its minimum, both groups take a single vector of floats.
    #[inline(always)]
    fn add_pair<K: Block<B>, const N: usize, const NEXT: usize>(
        &mut self,
        block: &K,
        scales: B::Vector,
        factors: Floats<B>,
        x: &[[B::Vector; GROUP]],
        pairs: &[[B::Vector; 2]],
    ) {
        let (bytes, simd) = (self.bytes, self.bytes.simd());
        let ([a, b, c, d, ..], [e, f, g, h, ..], [factor, term]) = (x[N], x[NEXT], pairs[N / 2]);
        let dots =
            [bytes.dot(block.codes::<N>(bytes), [a, b, c, d]), bytes.dot(block.codes::<NEXT>(bytes), [e, f, g, h])];
        let [low, high] = bytes.interleave(dots);
        let two = simd.add_u32s(cast(low), cast(high));
        let whole = simd.add_u32s(two, cast(bytes.look_up(cast(two), bytes.repeat(NEIGHBOURS))));
        let values = simd.mul_add_e_f32s(bytes.to_floats(cast(whole)), cast(factor), cast(term));
        let small =
            bytes.look_up(scales, bytes.load(&const { scales_and_minima(N * B::SUB_BLOCKS, B::SUB_BLOCKS, K::ORDER) }));
        self.total = simd.mul_add_e_f32s(values, simd.mul_f32s(bytes.to_floats(small), factors), self.total);
    }

    /// How many weight blocks the activations cover, if the blocks' scales are in this `order`.
    #[inline(always)]
    pub fn blocks(&self, order: Order) -> usize {
        let per_block = BLOCK / B::SUB_BLOCKS;
        let blocks = self.quantised.len() / per_block;
        if matches!(order, Order::Halves) { blocks } else { blocks.min(self.pairs.len() / (per_block / 2)) }
    }

    #[inline(always)]
    pub fn total(self) -> f32 {
        self.bytes.simd().reduce_sum_f32s(self.total) / TOP_BYTE
    }
}

/// The same as `&values[at * length..][..length]`, with a single bounds check that LLVM can hoist out of a loop.
#[inline(always)]
fn nth_run<T>(values: &[T], at: usize, length: usize) -> &[T] {
    assert!(at < values.len() / length);
    // SAFETY: `values` has more than `at` whole runs.
    unsafe { values.get_unchecked(at * length..(at + 1) * length) }
}

/// Adds the products of a block's group of sub-blocks number `N`, each times its scale.
#[inline(always)]
fn by_halves<B: Bytes, K: Block<B>, const N: usize>(
    bytes: B,
    block: &K,
    scales: B::Vector,
    x: &[[B::Vector; GROUP]],
    sum: Floats<B>,
) -> Floats<B> {
    let scale = bytes.look_up(scales, bytes.load(&const { scale_of_each_word(N * B::SUB_BLOCKS) }));
    bytes.simd().mul_add_e_f32s(bytes.product(block.codes::<N>(bytes), &x[N]), bytes.to_floats(scale), sum)
}

/// Indices that put this byte of a table at the top of a word, above zeros.
pub const fn on_top(byte: usize) -> u32 {
    (byte as u32) << 24 | 0x0080_8080
}

/// Look-up indices that give each word its scale, for the group of sub-blocks from `first` on. The last two words of a
/// sub-block are its second half's.
const fn scale_of_each_word(first: usize) -> [u32; 16] {
    let (mut words, mut word) = ([0; 16], 0);
    while word < 16 {
        words[word] = on_top(2 * first + word / 2);
        word += 1;
    }
    words
}

/// Look-up indices of the scales and minima of two groups of `sub_blocks` from `first` on, in the order of
/// [`Inputs::pairs`].
const fn scales_and_minima(first: usize, sub_blocks: usize, order: Order) -> [u32; 16] {
    let (mut words, mut word) = ([0; 16], 0);
    while word < 16 {
        let (sub_block, minimum) = (first + word / 2 % 2 * sub_blocks + word / 4, word % 2);
        words[word] =
            on_top(if matches!(order, Order::Pairs) { 2 * sub_block + minimum } else { minimum * BLOCK + sub_block });
        word += 1;
    }
    words
}

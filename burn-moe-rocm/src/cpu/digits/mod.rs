//! Relaxed products in integers, on x86.
//!
//! As on a GPU, a unit of activations becomes 16-bit integers and one scale, and each integer two signed bytes, its
//! *digits*. Codes are multiplied as they are, and scales, zeros and minima are applied to the sums.

mod blocks;
mod inputs;
mod product;
mod vectors;

use super::unpack::PackedRows;
use crate::Encoding;
use crate::packed::Packing;
pub use blocks::reads;
use inputs::Inputs;
use product::Product;
use vectors::{Avx2, Bytes, Vnni};

/// Rows of activations, ready for the processor's best instructions.
pub struct Digits(Box<dyn Multiply>);

impl Digits {
    /// `None` if it has none for weights of this packing.
    pub fn new(x: &[f32], packing: &Packing) -> Option<Self> {
        Self::with(Vnni::try_new(), x, packing)
            .or_else(|| Self::with(Avx2::try_new().filter(|_| packing.largest_code() < 64), x, packing))
    }

    fn with<B: Bytes + 'static>(bytes: Option<B>, x: &[f32], packing: &Packing) -> Option<Self> {
        bytes.filter(|_| !packing.is_shuffled()).map(|bytes| Self(Box::new(Inputs::new(bytes, x, packing))))
    }

    /// `out[t][r]` is the input `chosen[t]` times the row `r`.
    pub fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]) {
        self.0.multiply(chosen, rows, out);
    }

    /// The same for one input, and rows of GGML's blocks in an encoding that it [`reads`].
    pub fn multiply_blocks(&self, chosen: usize, encoding: Encoding, blocks: &[u8], out: &mut [f32]) {
        self.0.multiply_blocks(chosen, encoding, blocks, out);
    }
}

trait Multiply: Sync {
    fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]);
    fn multiply_blocks(&self, chosen: usize, encoding: Encoding, blocks: &[u8], out: &mut [f32]);
}

impl<B: Bytes> Multiply for Inputs<B> {
    fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]) {
        self.bytes.run(Product { rows, inputs: self, chosen, out });
    }

    fn multiply_blocks(&self, chosen: usize, encoding: Encoding, blocks: &[u8], out: &mut [f32]) {
        self.bytes.run(blocks::Product { encoding, blocks, inputs: self, chosen, out });
    }
}

/// The suite of the ops reaches only the best instruction set.
#[cfg(test)]
mod tests {
    use burn::tensor::DType;

    use super::*;
    use crate::packed::{Packed, expand, row_bytes};

    fn avx2(x: &[f32], packing: &Packing) -> Digits {
        Digits::with(Avx2::try_new(), x, packing).expect("an x86 processor of the last decade")
    }

    #[track_caller]
    fn assert_products(found: &[f32], rows: &[f32], x: &[f32], encoding: Encoding) {
        for (row, &found) in rows.chunks(x.len()).zip(found) {
            let terms = row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x));
            let limit = terms.clone().map(f64::abs).sum::<f64>() * 1e-4;
            assert!((f64::from(found) - terms.sum::<f64>()).abs() <= limit, "{encoding}");
        }
    }

    #[test]
    fn avx2_gives_the_products_of_the_decoded_rows() {
        for encoding in [Encoding::Q2K, Encoding::Q3K, Encoding::Q4K, Encoding::Q5_0, Encoding::Q6K, Encoding::Mxfp4] {
            let depth = if encoding == Encoding::Q5_0 { 96 } else { 256 };
            let packing = &Packing::new(encoding, [1, 2, depth]).unwrap();
            // Scales are finite, and far from the ends of F32's range.
            let word = |index: u32| index.wrapping_mul(0x9e37_79b9) & 0x3b3b_3b3b | 0x4040_4040;
            let words: &Vec<u32> = &(0..packing.words() as u32).map(word).collect();
            let x: Vec<f32> = (0..7 * depth).map(|at| (at as f32).sin()).collect();
            let mut found = [[0.0; 2]; 7];
            let rows = PackedRows { packing, words, first: 0, dtype: DType::F32 };
            avx2(&x, packing).multiply(&[0, 1, 2, 3, 4, 5, 6], rows, &mut found.each_mut().map(|row| &mut row[..]));
            for (x, found) in x.chunks(depth).zip(found) {
                assert_products(&found, &expand(packing, words, 0..2), x, encoding);
            }
        }
    }

    #[test]
    fn avx2_gives_the_products_of_blocks_where_they_lie() {
        // With the high bytes of a block's factors, which are kept finite.
        for (encoding, factors) in [(Encoding::Q4K, [1, 3]), (Encoding::Q5K, [1, 3]), (Encoding::Q6K, [209, 209])] {
            let (shape, x) = ([1, 4, 768], (0..2 * 768).map(|at| (at as f32).sin()).collect::<Vec<_>>());
            let length = row_bytes(encoding, shape).unwrap();
            let byte = |at: usize| ((at * at + at) as u32).wrapping_mul(0x9e37_79b9).to_be_bytes()[0];
            let mut blocks: Vec<u8> = (0..4 * length).map(byte).collect();
            blocks.chunks_mut(length / 3).for_each(|block| factors.iter().for_each(|&at| block[at] = 0x2c));
            let decoded =
                Packed::from_blocks(encoding, shape, |row| &blocks[row * length..][..length]).unwrap().expand();
            let mut found = [0.0; 4];
            avx2(&x, &Packing::new(encoding, shape).unwrap()).multiply_blocks(1, encoding, &blocks, &mut found);
            assert_products(&found, &decoded.iter().collect::<Vec<_>>(), &x[768..], encoding);
        }
    }
}

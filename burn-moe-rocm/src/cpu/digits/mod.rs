//! Relaxed products in integers, on x86.
//!
//! As on a GPU, a unit of activations becomes 16-bit integers and one scale, and each integer two signed bytes, its
//! *digits*. Codes are multiplied as they are, and scales, zeros and minima are applied to the sums.

mod inputs;
mod product;
mod vectors;

use pulp::x86::V3;

use super::unpack::PackedRows;
use crate::packed::Packing;
use inputs::Inputs;
use product::Product;
use vectors::{Avx2, Bytes, Vnni};

/// Rows of activations, ready for the processor's best instructions.
pub struct Digits(Box<dyn Multiply>);

impl Digits {
    /// `None` if it has none for weights of this packing.
    pub fn new(x: &[f32], packing: &Packing) -> Option<Self> {
        Self::with(Vnni::try_new(), x, packing)
            .or_else(|| Self::with(V3::try_new().filter(|_| packing.largest_code() < 64).map(Avx2), x, packing))
    }

    fn with<B: Bytes + 'static>(bytes: Option<B>, x: &[f32], packing: &Packing) -> Option<Self> {
        bytes.filter(|_| !packing.is_shuffled()).map(|bytes| Self(Box::new(Inputs::new(bytes, x, packing))))
    }

    /// `out[t][r]` is the input `chosen[t]` times the row `r`.
    pub fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]) {
        self.0.multiply(chosen, rows, out);
    }
}

trait Multiply: Sync {
    fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]);
}

impl<B: Bytes> Multiply for Inputs<B> {
    fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]) {
        self.bytes.run(Product { rows, inputs: self, chosen, out });
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::DType;

    use super::*;
    use crate::Encoding;

    /// The suite of the ops reaches only the best instruction set.
    #[test]
    fn avx2_gives_the_products_of_the_decoded_rows() {
        let avx2 = V3::try_new().map(Avx2).expect("an x86 processor of the last decade");
        for encoding in [Encoding::Q2K, Encoding::Q3K, Encoding::Q4K, Encoding::Q5_0, Encoding::Q6K, Encoding::Mxfp4] {
            let depth = if encoding == Encoding::Q5_0 { 96 } else { 256 };
            let packing = &Packing::new(encoding, [1, 2, depth]).unwrap();
            // Scales are finite, and far from the ends of F32's range.
            let word = |index: u32| index.wrapping_mul(0x9e37_79b9) & 0x3b3b_3b3b | 0x4040_4040;
            let words: &Vec<u32> = &(0..packing.words() as u32).map(word).collect();
            let x: Vec<f32> = (0..7 * depth).map(|at| (at as f32).sin()).collect();
            let mut found = [[0.0; 2]; 7];
            let rows = PackedRows { packing, words, first: 0, dtype: DType::F32 };
            let digits = Digits::with(Some(avx2), &x, packing).unwrap();
            digits.multiply(&[0, 1, 2, 3, 4, 5, 6], rows, &mut found.each_mut().map(|row| &mut row[..]));
            let decoded = crate::packed::expand(packing, words, 0..2);
            for (x, found) in x.chunks(depth).zip(found) {
                for (row, found) in decoded.chunks(depth).zip(found) {
                    let terms = row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x));
                    let limit = terms.clone().map(f64::abs).sum::<f64>() * 1e-4;
                    assert!((f64::from(found) - terms.sum::<f64>()).abs() <= limit, "{encoding}");
                }
            }
        }
    }
}

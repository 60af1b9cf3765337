//! Relaxed GEMV and GEMM of packed weights with int16 activations, on x86.
//!
//! As on a GPU, a sub-block of activations is quantised to int16 with one scale. Codes are multiplied
//! as they are, and scales, zeros and minima are applied to the sums.

mod blocks;
mod inputs;
mod many;
mod nested;
mod panel;
mod product;
mod rows;
mod single;
mod vectors;

use super::unpack::PackedRows;
use crate::Encoding;
pub use blocks::reads;
use inputs::Inputs;
pub use inputs::Layout;
use product::Product;
use vectors::{Avx2, Bytes, Vnni};

/// Rows of activations quantised to int16, laid out for the processor's best instruction set.
pub enum Int16Rows {
    Vnni(Inputs<Vnni>),
    Avx2(Inputs<Avx2>),
}

impl Int16Rows {
    /// Quantises `x`, F32 `[rows, in]`. `None` if the processor lacks AVX2.
    pub fn new(x: &[f32], layout: Layout) -> Option<Self> {
        let best = Vnni::try_new().map(|bytes| Self::Vnni(Inputs::new(bytes, x, layout)));
        best.or_else(|| Some(Self::Avx2(Inputs::new(Avx2::try_new()?, x, layout))))
    }

    /// `out[t][r]` is the input `chosen[t]` times the row `r`.
    pub fn multiply(&self, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]) {
        match self {
            Self::Vnni(inputs) => multiply(inputs, chosen, rows, out),
            Self::Avx2(inputs) => multiply(inputs, chosen, rows, out),
        }
    }

    /// GEMV on GGML's own blocks: `out[r]` is the input `chosen` times the row `r` of `blocks`. [`reads`] must accept
    /// `encoding`.
    pub fn multiply_blocks(&self, chosen: usize, encoding: Encoding, blocks: &[u8], out: &mut [f32]) {
        match self {
            Self::Vnni(inputs) => inputs.bytes.run(blocks::Product { encoding, blocks, inputs, chosen, out }),
            Self::Avx2(inputs) => inputs.bytes.run(blocks::Product { encoding, blocks, inputs, chosen, out }),
        }
    }
}

fn multiply<B: Bytes>(inputs: &Inputs<B>, chosen: &[usize], rows: PackedRows, out: &mut [&mut [f32]]) {
    let product = Product { rows, inputs, chosen, out };
    if chosen.len() >= many::FEWEST_INPUTS {
        inputs.bytes.run(many::ByPanels(product));
    } else {
        inputs.bytes.run(product);
    }
}

/// The op tests reach only the processor's best instruction set, so these also run AVX2.
#[cfg(test)]
mod tests {
    use burn::tensor::DType;
    use rand::prelude::*;

    use super::*;
    use crate::cpu::grid::with_widened;
    use crate::packed::{Packed, Packing, expand, row_bytes};

    fn avx2(x: &[f32], packing: &Packing) -> Int16Rows {
        let bytes = Avx2::try_new().expect("an x86 processor of the last decade");
        Int16Rows::Avx2(Inputs::new(bytes, x, Layout::of(packing).unwrap()))
    }

    #[track_caller]
    fn assert_products(found: &[f32], rows: &[f32], x: &[f32], encoding: Encoding) {
        for (row, &found) in rows.chunks(x.len()).zip(found) {
            let terms = row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x));
            let limit = terms.clone().map(f64::abs).sum::<f64>() * 1e-4;
            assert!((f64::from(found) - terms.sum::<f64>()).abs() <= limit, "{encoding}");
        }
    }

    /// Random codes and small integers, with scales that are finite and far from the ends of F32's range.
    fn random_words(packing: &Packing) -> Vec<u32> {
        let [floats, integers, _] = packing.fields.map(|field| field.start);
        let mut rng = StdRng::seed_from_u64(1);
        let word = |at: usize| match (rng.random::<u32>(), at % packing.row_words) {
            (_, at) if at == floats && packing.scales == crate::packed::definition::Scales::SmallFloats => {
                0.3f32.to_bits()
            }
            (word, at) if (floats..integers).contains(&at) => word & 0x3b3b_3b3b | 0x4040_4040,
            // A minimum has six bits.
            (word, at) if at >= integers && packing.has_minimum() => word & 0x3f3f_3f3f,
            (word, _) => word,
        };
        (0..packing.words()).map(word).collect()
    }

    #[test]
    fn avx2_and_the_best_set_give_the_products_of_the_decoded_rows() {
        use Encoding::*;
        let with_zeros = Integers(crate::Integers { zeros: true, ..crate::Integers::new(8, 32, DType::F16) });
        let whole = [Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Xs, Iq4Nl, Q4_0, Q5_0, Q8_0, Nvfp4, Iq2Xs, Iq3Xxs]
            .map(|encoding| (encoding, 512));
        for (encoding, depth) in whole.into_iter().chain([Q4_1, Q5_0, Q8_0, Mxfp4, with_zeros].map(|odd| (odd, 96))) {
            // Whole panels and part of one, against counts of inputs that take every path.
            let packing = &Packing::new(encoding, [1, 35, depth]).unwrap();
            let words = &random_words(packing);
            let x = (0..11 * depth).map(|at| (at as f32).sin()).collect::<Vec<_>>();
            let widened = &packing.widened();
            let sets = [avx2(&x, widened), Int16Rows::new(&x, Layout::of(widened).unwrap()).unwrap()];
            for (quantised, count) in sets.iter().flat_map(|set| (1..=11).map(move |count| (set, count))) {
                let (chosen, mut found): (Vec<_>, _) = ((11 - count..11).rev().collect(), vec![0.0; 35 * count]);
                let rows = PackedRows { packing, words, first: 0, dtype: DType::F32 };
                with_widened(rows, 35, |rows| {
                    quantised.multiply(&chosen, rows, &mut found.chunks_mut(35).collect::<Vec<_>>())
                });
                for (input, found) in chosen.iter().zip(found.chunks(35)) {
                    assert_products(found, &expand(packing, words, 0..35), &x[input * depth..][..depth], encoding);
                }
            }
        }
    }

    #[test]
    fn avx2_gives_the_products_of_blocks_where_they_lie() {
        // With the high bytes of a block's factors, which are kept finite.
        for (encoding, factors) in [(Encoding::Q4K, [1, 3]), (Encoding::Q5K, [1, 3]), (Encoding::Q6K, [209, 209])] {
            let shape = [1, 4, 768];
            let x = (0..2 * 768).map(|at| (at as f32).sin()).collect::<Vec<_>>();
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

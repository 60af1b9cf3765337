//! Rows of a KV cache in Q8_0: each block of 32 values is signed bytes times one F16 scale, as in GGML.
//!
//! A row holds all its codes and then all its scales, each part padded to 8 bytes so that a kernel can load 8 codes
//! at once. The last block may be short. The cache's tensor is F32, and only the bits of its elements count.

use half::f16;

/// Values that share a scale.
pub const BLOCK: usize = 32;

fn code_bytes(width: usize) -> usize {
    width.next_multiple_of(8)
}

/// The 32-bit words in a row of `width` values.
pub fn row_words(width: usize) -> usize {
    (code_bytes(width) + (2 * width.div_ceil(BLOCK)).next_multiple_of(8)) / 4
}

/// Quantises whole rows of `width` values.
pub fn quantise(values: &[f32], width: usize) -> Vec<f32> {
    let mut words = vec![0.0; values.len() / width * row_words(width)];
    for (values, row) in values.chunks(width).zip(words.chunks_mut(row_words(width))) {
        let (codes, scales) = bytemuck::cast_slice_mut::<f32, i8>(row).split_at_mut(code_bytes(width));
        let scales = bytemuck::cast_slice_mut::<i8, f16>(scales);
        for ((values, codes), scale) in values.chunks(BLOCK).zip(codes.chunks_mut(BLOCK)).zip(scales) {
            let largest = values.iter().fold(f32::MIN_POSITIVE * 127.0, |largest, value| largest.max(value.abs()));
            *scale = f16::from_f32(largest / 127.0);
            // The exact product is rounded once, as a GPU's fused multiply-add does it. Half-precision values often tie.
            let factor = f64::from(127.0 / largest);
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = (f64::from(value) * factor).round_ties_even() as i8;
            }
        }
    }
    words
}

/// Dequantises whole rows of `width` values into `values`, which takes their length.
pub fn dequantise(words: &[f32], width: usize, values: &mut Vec<f32>) {
    values.resize(words.len() / row_words(width) * width, 0.0);
    crate::instructions::best().dispatch(
        #[inline(always)]
        || {
            for (row, values) in words.chunks(row_words(width)).zip(values.chunks_mut(width)) {
                let (codes, scales) = bytemuck::cast_slice::<f32, i8>(row).split_at(code_bytes(width));
                let scales = bytemuck::cast_slice::<i8, f16>(scales);
                for ((values, codes), scale) in values.chunks_mut(BLOCK).zip(codes.chunks(BLOCK)).zip(scales) {
                    let scale = scale.to_f32();
                    for (value, &code) in values.iter_mut().zip(codes) {
                        *value = f32::from(code) * scale;
                    }
                }
            }
        },
    );
}

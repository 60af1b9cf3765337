//! A sequence's keys or values in the pages of a KV cache.

use std::ops::Range;

use burn::tensor::DType;

use crate::cpu::matrix::Matrix;
use crate::extension::CacheLayout;
use crate::q8_0;

/// The first `depth` columns of the first `length` positions of one head.
#[derive(Clone, Copy)]
pub struct Past<'a> {
    /// The bytes of the KV cache's tensor, and its dtype.
    pub bytes: &'a [u8],
    pub dtype: DType,
    pub layout: CacheLayout,
    pub pages: &'a [usize],
    pub head: usize,
    pub length: usize,
    pub depth: usize,
}

impl<'a> Past<'a> {
    /// All positions, in parts of at most `most` that each lie in one page.
    pub fn spans(&self, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        self.layout.spans(0..self.length, most)
    }

    /// The rows of one of the [`spans`](Self::spans): in place, or dequantised into `buffer`.
    pub fn rows(self, span: Range<usize>, buffer: &'a mut Vec<f32>) -> Matrix<'a> {
        let Self { bytes, dtype, layout, depth, .. } = self;
        let start = layout.row(self.pages, self.head, span.start) * layout.row_length();
        if layout.quantised {
            let words = &bytemuck::cast_slice(bytes)[start..][..span.len() * layout.row_length()];
            q8_0::dequantise(words, layout.width, buffer);
            return Matrix { depth, ..Matrix::of_values(buffer, layout.width) };
        }
        Matrix {
            bytes,
            stored: dtype,
            start,
            rows: span.len(),
            depth,
            row_stride: layout.width,
            depth_stride: 1,
            dtype,
        }
    }
}

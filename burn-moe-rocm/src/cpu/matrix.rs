//! Stored weights, seen in place.

use burn::tensor::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// One `[rows, depth]` matrix inside a tensor's storage. One of its two strides is 1.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub bytes: &'a [u8],
    pub stored: DType,
    pub start: usize,
    pub rows: usize,
    pub depth: usize,
    pub row_stride: usize,
    pub depth_stride: usize,
    /// The value dtype, to which stored elements are rounded before they are multiplied.
    pub dtype: DType,
}

impl<'a> Matrix<'a> {
    /// A view of F32 `values` as a row-major matrix, `depth` wide.
    pub fn of_values(values: &'a [f32], depth: usize) -> Self {
        let bytes = bytemuck::cast_slice(values);
        let rows = values.len() / depth;
        let dtype = DType::F32;
        Self { bytes, stored: dtype, start: 0, rows, depth, row_stride: depth, depth_stride: 1, dtype }
    }

    /// A view of `count` rows, from `first` on.
    pub fn narrow(self, first: usize, count: usize) -> Self {
        Self { start: self.start + first * self.row_stride, rows: count, ..self }
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.depth,
            depth: self.rows,
            row_stride: self.depth_stride,
            depth_stride: self.row_stride,
            ..self
        }
    }

    /// The storage from the first element to the last, as F32. Other dtypes are converted into `buffer`.
    pub fn widened(self, buffer: &'a mut Vec<f32>) -> &'a [f32] {
        let last = (self.rows - 1) * self.row_stride + (self.depth - 1) * self.depth_stride;
        let range = self.start..=self.start + last;
        if self.stored == DType::F32 {
            return &bytemuck::cast_slice(self.bytes)[range];
        }
        buffer.resize(last + 1, 0.0);
        match self.stored {
            DType::F16 => bytemuck::cast_slice::<_, f16>(self.bytes)[range].convert_to_f32_slice(buffer),
            _ => bytemuck::cast_slice::<_, bf16>(self.bytes)[range].convert_to_f32_slice(buffer),
        }
        buffer
    }

    /// One row's stored values, not yet rounded to the value dtype.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        fn widen<E: Copy + Into<f32>>(stored: &[E], stride: usize, out: &mut [f32]) {
            out.iter_mut().zip(stored.iter().step_by(stride)).for_each(|(out, &value)| *out = value.into());
        }
        let start = self.start + row * self.row_stride;
        let stride = self.depth_stride;
        match self.stored {
            DType::F16 => widen(&bytemuck::cast_slice::<_, f16>(self.bytes)[start..], stride, out),
            DType::BF16 => widen(&bytemuck::cast_slice::<_, bf16>(self.bytes)[start..], stride, out),
            _ => widen(&bytemuck::cast_slice::<_, f32>(self.bytes)[start..], stride, out),
        }
    }
}

//! A weight argument: some rows of each expert's matrix, plain or packed.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_flex::{Flex, FlexTensor};

#[cfg(target_arch = "x86_64")]
use super::digits::Digits;
use super::matrix::Matrix;
use super::product::product;
use super::unpack::PackedRows;
use crate::extension::{Operand, Rows};
use crate::packed::Packing;

/// Inputs up to which decoding a row again for each is faster than storing it.
const FEW_INPUTS: usize = 2;
/// Packed rows that are decoded together, and then used while they are in the cache.
const PANEL_ROWS: usize = 32;

/// Rows of activations, ready for one weight.
pub struct Inputs<'a> {
    weight: &'a Stack,
    values: &'a [f32],
    #[cfg(target_arch = "x86_64")]
    digits: Option<Digits>,
}

impl Inputs<'_> {
    /// `out[t][r]` is the input `chosen[t]` times the row `first + r` of an expert.
    pub fn multiply(&self, chosen: &[usize], expert: usize, first: usize, out: &mut [&mut [f32]]) {
        let Self { weight, values, .. } = *self;
        #[cfg(target_arch = "x86_64")]
        if let Some((digits, rows)) = self.digits.as_ref().zip(weight.packed(expert)) {
            return digits.multiply(chosen, PackedRows { first: rows.first + first, ..rows }, out);
        }
        let x: Vec<_> = chosen.iter().map(|row| &values[row * weight.depth..][..weight.depth]).collect();
        weight.multiply(&x, expert, first, out);
    }
}

pub struct Stack {
    tensor: FlexTensor,
    packing: Option<Packing>,
    pub experts: usize,
    pub rows: Rows,
    pub depth: usize,
    /// The value dtype.
    pub dtype: DType,
}

impl Stack {
    pub fn new(operand: Operand<Flex>, dtype: DType) -> Self {
        let ([experts, _, depth], tensor, rows, packing) = match operand {
            Operand::Plain(tensor, rows) => {
                let strides = rows.logical(tensor.layout().strides(), 1);
                // Only a flipped, broadcast or stepped view, which no stored weight is, has to be copied.
                let readable = strides.iter().all(|&stride| stride > 0) && strides[1..].contains(&1);
                (rows.logical(&tensor.shape(), 1), if readable { tensor } else { tensor.to_contiguous() }, rows, None)
            }
            Operand::Packed(words, rows, packing) => (packing.shape, words.to_contiguous(), rows, Some(packing)),
        };
        Self { tensor, packing, experts, rows, depth, dtype }
    }

    /// One row of the first expert, not always rounded to the value dtype yet.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        match self.packed(0) {
            Some(packed) => packed.unpack(row, out),
            None => self.matrix(0).read_row(row, out),
        }
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has relaxed products"))]
    pub fn inputs<'a>(&'a self, values: &'a [f32], relaxed: bool) -> Inputs<'a> {
        Inputs {
            weight: self,
            values,
            #[cfg(target_arch = "x86_64")]
            digits: self.packing.filter(|_| relaxed).and_then(|packing| Digits::new(values, &packing)),
        }
    }

    fn multiply(&self, x: &[&[f32]], expert: usize, first: usize, out: &mut [&mut [f32]]) {
        let rows = out[0].len();
        let Some(packed) = self.packed(expert) else {
            return product(x, self.matrix(expert).narrow(first, rows), out);
        };
        if x.len() <= FEW_INPUTS {
            return x.iter().zip(out).for_each(|(x, out)| packed.dot(first, x, out));
        }
        let mut panel = vec![0.0; PANEL_ROWS.min(rows) * self.depth];
        let mut outs: Vec<_> = out.iter_mut().map(|out| out.chunks_mut(PANEL_ROWS)).collect();
        let mut parts = Vec::with_capacity(x.len());
        for row in (0..rows).step_by(PANEL_ROWS) {
            let values = &mut panel[..PANEL_ROWS.min(rows - row) * self.depth];
            packed.unpack(first + row, values);
            parts.clear();
            parts.extend(outs.iter_mut().filter_map(Iterator::next));
            product(x, Matrix::of_values(values, self.depth), &mut parts);
        }
    }

    fn packed(&self, expert: usize) -> Option<PackedRows<'_>> {
        self.packing.as_ref().map(|packing| PackedRows {
            packing,
            words: bytemuck::cast_slice(self.tensor.storage::<i32>()),
            first: expert * packing.shape[1] + self.rows.first,
            dtype: self.dtype,
        })
    }

    fn matrix(&self, expert: usize) -> Matrix<'_> {
        let layout = self.tensor.layout();
        let [expert_stride, row_stride, depth_stride] = self.rows.logical(layout.strides(), 0).map(isize::unsigned_abs);
        Matrix {
            bytes: self.tensor.bytes(),
            stored: self.tensor.dtype(),
            start: layout.start_offset() + expert * expert_stride + self.rows.first * row_stride,
            rows: self.rows.count,
            depth: self.depth,
            row_stride,
            depth_stride,
            dtype: self.dtype,
        }
    }
}

//! A weight argument: some rows of each expert's matrix, plain or packed.

use std::cell::RefCell;
#[cfg(target_arch = "x86_64")]
use std::sync::Arc;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_flex::{Flex, FlexTensor};

use super::grid::with_widened;
#[cfg(target_arch = "x86_64")]
use super::int16::{self, Int16Rows, Layout};
use super::matrix::Matrix;
use super::product::product;
use super::unpack::PackedRows;
use crate::extension::{Operand, Rows};
use crate::packed::{Packing, blocks};
use crate::{Encoding, Ops};

/// Up to this many inputs, dequantising a row again for each is faster than storing it.
const FEW_INPUTS: usize = 2;
/// Packed rows that are dequantised together, and then used while they are in the cache.
const PANEL_ROWS: usize = 32;

thread_local! {
    static REPACKED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

/// Rows of F32 activations. Relaxed products quantise them once for all the weights that take the same layout.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 has relaxed products"))]
pub struct Activations<'a> {
    pub values: &'a [f32],
    relaxed: bool,
    #[cfg(target_arch = "x86_64")]
    quantised: RefCell<Vec<(Layout, Arc<Int16Rows>)>>,
}

impl<'a> Activations<'a> {
    pub fn new(values: &'a [f32], ops: Ops) -> Self {
        Self {
            values,
            relaxed: ops.relaxed,
            #[cfg(target_arch = "x86_64")]
            quantised: RefCell::default(),
        }
    }

    pub fn for_weight<'b>(&'b self, weight: &'b Stack) -> Inputs<'b> {
        Inputs {
            weight,
            values: self.values,
            #[cfg(target_arch = "x86_64")]
            quantised: weight.packing.filter(|_| self.relaxed).and_then(|packing| self.quantised(&packing)),
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn quantised(&self, packing: &Packing) -> Option<Arc<Int16Rows>> {
        let layout = Layout::of(&packing.widened())?;
        let mut all = self.quantised.borrow_mut();
        if let Some((_, rows)) = all.iter().find(|(other, _)| *other == layout) {
            return Some(rows.clone());
        }
        let rows = Arc::new(Int16Rows::new(self.values, layout)?);
        all.push((layout, rows.clone()));
        Some(rows)
    }
}

/// Rows of F32 activations for one weight, with their int16 copy if the product is relaxed and can use one.
pub struct Inputs<'a> {
    weight: &'a Stack,
    values: &'a [f32],
    #[cfg(target_arch = "x86_64")]
    quantised: Option<Arc<Int16Rows>>,
}

impl Inputs<'_> {
    /// `out[t][r]` is the input `chosen[t]` times the row `first + r` of an expert.
    pub fn multiply(&self, chosen: &[usize], expert: usize, first: usize, out: &mut [&mut [f32]]) {
        let Self { weight, values, .. } = *self;
        let x = || chosen.iter().map(|row| &values[row * weight.depth..][..weight.depth]).collect::<Vec<_>>();
        let Some(packing) = &weight.packing else {
            return product(&x(), weight.matrix(expert).narrow(first, out[0].len()), out);
        };
        #[cfg(target_arch = "x86_64")]
        if let (Some(quantised), Some(encoding)) = (&self.quantised, weight.blocks)
            && chosen.len() <= FEW_INPUTS
            && int16::reads(encoding)
        {
            let blocks = weight.block_rows(packing, expert, first, out[0].len());
            return chosen
                .iter()
                .zip(out)
                .for_each(|(&row, out)| quantised.multiply_blocks(row, encoding, blocks, out));
        }
        weight.with_packed(packing, expert, first, out[0].len(), |rows| {
            #[cfg(target_arch = "x86_64")]
            if let Some(quantised) = &self.quantised {
                return quantised.multiply(chosen, rows, out);
            }
            multiply_decoded(&x(), rows, out);
        });
    }
}

fn multiply_decoded(x: &[&[f32]], packed: PackedRows, out: &mut [&mut [f32]]) {
    if x.len() <= FEW_INPUTS {
        return x.iter().zip(out).for_each(|(x, out)| packed.dot(x, out));
    }
    let (rows, depth) = (out[0].len(), packed.packing.shape[2]);
    let mut panel = vec![0.0; PANEL_ROWS.min(rows) * depth];
    let mut outs: Vec<_> = out.iter_mut().map(|out| out.chunks_mut(PANEL_ROWS)).collect();
    let mut parts = Vec::with_capacity(x.len());
    for row in (0..rows).step_by(PANEL_ROWS) {
        let values = &mut panel[..PANEL_ROWS.min(rows - row) * depth];
        packed.unpack(row, values);
        parts.clear();
        parts.extend(outs.iter_mut().filter_map(Iterator::next));
        product(x, Matrix::of_values(values, depth), &mut parts);
    }
}

/// Some rows of each expert of a weight, as the CPU's kernels read them.
pub struct Stack {
    tensor: FlexTensor,
    packing: Option<Packing>,
    /// The encoding, if `tensor` holds GGML's own blocks rather than packed words.
    blocks: Option<Encoding>,
    pub experts: usize,
    pub rows: Rows,
    pub depth: usize,
    /// The value dtype.
    pub dtype: DType,
}

impl Stack {
    pub fn new(operand: Operand<Flex>, dtype: DType) -> Self {
        let blocks = if let Operand::Blocks(.., encoding) = operand { Some(encoding) } else { None };
        let ([experts, _, depth], tensor, rows, packing) = match operand {
            Operand::Plain(tensor, rows) => {
                let strides = rows.logical(tensor.layout().strides(), 1);
                // Only a flipped, broadcast or stepped view, which no stored weight is, has to be copied.
                let readable = strides.iter().all(|&stride| stride > 0) && strides[1..].contains(&1);
                (rows.logical(&tensor.shape(), 1), if readable { tensor } else { tensor.to_contiguous() }, rows, None)
            }
            Operand::Packed(words, rows, packing) | Operand::Blocks(words, rows, packing, _) => {
                (packing.shape, words.to_contiguous(), rows, Some(packing))
            }
        };
        Self { tensor, packing, blocks, experts, rows, depth, dtype }
    }

    pub fn is_packed(&self) -> bool {
        self.packing.is_some()
    }

    /// One row of the first expert, not always rounded to the value dtype yet.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        match &self.packing {
            Some(packing) => self.with_packed(packing, 0, row, 1, |packed| packed.unpack(0, out)),
            None => self.matrix(0).read_row(row, out),
        }
    }

    /// `count` rows of an expert: in place, or dequantised into `panel`.
    pub fn plain_rows<'a>(&'a self, expert: usize, first: usize, count: usize, panel: &'a mut Vec<f32>) -> Matrix<'a> {
        let Some(packing) = &self.packing else { return self.matrix(expert).narrow(first, count) };
        panel.resize(count * self.depth, 0.0);
        self.with_packed(packing, expert, first, count, |packed| packed.unpack(0, panel));
        Matrix::of_values(panel, self.depth)
    }

    /// Gives `work` `count` rows of an expert. Blocks are repacked for it and grids looked up, into memory that stays in
    /// the cache.
    fn with_packed(&self, packing: &Packing, expert: usize, first: usize, count: usize, work: impl FnOnce(PackedRows)) {
        let dtype = self.dtype;
        let Some(encoding) = self.blocks else {
            let words = bytemuck::cast_slice(self.tensor.storage::<i32>());
            let first = self.row_number(packing, expert, first);
            return with_widened(PackedRows { packing, words, first, dtype }, count, work);
        };
        REPACKED.with_borrow_mut(|words| {
            // With a spare row, since a product may read past the last.
            words.resize(words.len().max((count + 1) * packing.row_words), 0);
            blocks::repack_rows(encoding, packing, self.block_rows(packing, expert, first, count), words);
            with_widened(PackedRows { packing, words, first: 0, dtype }, count, work);
        });
    }

    /// The index of an expert's `row` among the stored rows of all experts.
    fn row_number(&self, packing: &Packing, expert: usize, row: usize) -> usize {
        expert * packing.shape[1] + self.rows.first + row
    }

    fn block_rows(&self, packing: &Packing, expert: usize, first: usize, count: usize) -> &[u8] {
        let length = self.tensor.bytes().len() / self.experts / packing.shape[1];
        &self.tensor.bytes()[self.row_number(packing, expert, first) * length..][..count * length]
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

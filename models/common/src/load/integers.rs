//! The integer-quantised matrices of GPTQ, AWQ and compressed-tensors, which differ only in where each number lies. A
//! weight dequantises to `(code - zero point) * scale`, with a zero point and a scale for each group of columns.

use burn_moe_rocm::{IntegerRow, Integers};
use bytes::Bytes;

use super::matrix::Floats;

/// A table of 4-bit or 8-bit codes or zero points, packed into 32-bit words from their low bits up.
#[derive(Clone, Debug)]
pub struct Fields {
    pub bytes: Bytes,
    pub bits: usize,
    /// The strides of the table's two axes, in words. The axes are a matrix's rows, and then its columns or groups.
    pub strides: [usize; 2],
    pub along: Along,
}

/// The axis whose neighbours share a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Along {
    Rows,
    Columns,
    /// Rows in AWQ's order: the even ones of a word come before the odd ones.
    AwqRows,
}

impl Fields {
    /// Unpacks a row into `out`. It adds `offset` to every number of a word at once, as GPTQ's writers subtract it: a
    /// borrow crosses numbers.
    fn read_row(&self, row: usize, offset: u8, out: &mut [u8]) {
        let per_word = 32 / self.bits;
        let mask = u8::MAX >> (8 - self.bits);
        let words = self.bytes.as_chunks().0;
        let [down, across] = self.strides;
        let offsets = u32::MAX / u32::from(mask) * u32::from(offset);
        let word = |index: usize| u32::from_le_bytes(words[index]).wrapping_add(offsets);
        if self.along == Along::Columns {
            for (index, out) in out.chunks_mut(per_word).enumerate() {
                let word = word(row * down + index * across);
                out.iter_mut().enumerate().for_each(|(at, out)| *out = (word >> (at * self.bits)) as u8 & mask);
            }
        } else {
            let at = if self.along == Along::AwqRows { row % 8 / 2 + row % 2 * 4 } else { row % per_word };
            let first = row / per_word * down;
            for (column, out) in out.iter_mut().enumerate() {
                *out = (word(first + column * across) >> (at * self.bits)) as u8 & mask;
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct IntegerMatrix {
    pub codes: Fields,
    /// The zero points, `[out, groups]`, and the offset to add to each. `None` for symmetric quantisation, whose zero
    /// point is `2^(bits - 1)`.
    pub zeros: Option<(Fields, u8)>,
    pub scales: Floats,
    pub scale_strides: [usize; 2],
    /// Columns in a group, and groups in a row.
    pub group: usize,
    pub groups: usize,
    /// Each column's group (`g_idx`), or `None` if the groups are consecutive columns.
    pub shuffle: Option<Vec<u16>>,
}

impl IntegerMatrix {
    /// The matrix's integer format, leaving out whether it is shuffled: any matrix can join a stack that is.
    pub fn format(&self) -> Integers {
        Integers::new(self.codes.bits, self.group, self.scales.dtype).with_zeros(self.zeros.is_some())
    }

    pub fn group_of(&self, column: usize) -> u16 {
        self.shuffle.as_ref().map_or((column / self.group) as u16, |groups| groups[column])
    }

    pub fn fill(&self, row: usize, IntegerRow { codes, scales, zeros, .. }: IntegerRow) {
        self.read_row(row, codes, scales, zeros);
    }

    fn read_row(&self, row: usize, codes: &mut [u8], scales: &mut [f32], zeros: &mut [u8]) {
        self.codes.read_row(row, 0, codes);
        for (group, scale) in scales.iter_mut().enumerate() {
            *scale = self.scales.at(row * self.scale_strides[0] + group * self.scale_strides[1]);
        }
        if let Some((stored, offset)) = &self.zeros {
            stored.read_row(row, *offset, zeros);
        }
    }

    /// Dequantises a row to F32. This takes any group size, also those that cannot stay packed.
    pub fn expand_row(&self, row: usize, out: &mut [f32]) {
        let mut codes = vec![0; out.len()];
        let mut scales = vec![0.0; self.groups];
        let mut zeros = vec![1 << (self.codes.bits - 1); self.groups];
        self.read_row(row, &mut codes, &mut scales, &mut zeros);
        for (column, (out, code)) in out.iter_mut().zip(codes).enumerate() {
            let group = usize::from(self.group_of(column));
            *out = (f32::from(code) - f32::from(zeros[group])) * scales[group];
        }
    }
}

//! Packed weights on the host: laying them out for the kernels, and dequantising them.

pub mod blocks;
pub mod definition;
pub mod grid;
mod grid_blocks;
pub mod packing;
mod row;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};
use half::{bf16, f16};
use rayon::prelude::*;

use crate::{Encoding, Error, Integers, Result, Weight};
pub use packing::Packing;
use packing::SUB_BLOCK;
use row::{Row, quads};

/// A quantised matrix or stack of matrices on the host, in the layout that every device reads.
///
/// ```
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_moe_rocm::{Encoding, Ops, Packed};
///
/// // One Q8_0 block: an F16 scale of 0.5, then 32 codes.
/// let block = [&[0x00, 0x38][..], &[3; 32]].concat();
/// let device = Device::flex();
/// let weight = Packed::from_blocks(Encoding::Q8_0, [1, 1, 32], |_| &block)?.into_weight(DType::F32, &device);
/// let y = Ops::default().linear(Tensor::ones([1, 32], &device), &weight)?;
/// assert_eq!(y.into_scalar::<f32>(), 48.0);
/// # Ok::<(), burn_moe_rocm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Packed {
    encoding: Encoding,
    packing: Packing,
    words: Vec<u32>,
}

/// One row of [`Integers`], for the caller of [`Packed::from_integers`] to fill.
#[derive(Debug)]
#[non_exhaustive]
pub struct IntegerRow<'a> {
    /// A code for each column. Only its low bits count.
    pub codes: &'a mut [u8],
    /// A scale for each group. It is rounded to the dtype of the scales.
    pub scales: &'a mut [f32],
    /// A zero for each group, or none if groups do not have their own.
    pub zeros: &'a mut [u8],
}

impl Packed {
    /// Repacks a weight of shape `[experts, out, in]` from one of [`Encoding::BLOCKS`]. `row` gives a row's blocks as
    /// GGML stores them, by its number among the rows of all experts.
    pub fn from_blocks<R: AsRef<[u8]>>(
        encoding: Encoding,
        shape: [usize; 3],
        row: impl Fn(usize) -> R + Sync,
    ) -> Result<Self> {
        let expected = row_bytes(encoding, shape)?;
        Self::fill(encoding, shape, |index, target| {
            let stored = row(index);
            let found = stored.as_ref().len();
            if found != expected {
                return Err(Error::Weight(format!("row {index} of {encoding} has {found} bytes, not {expected}")));
            }
            blocks::repack_rows(encoding, target.packing, stored.as_ref(), target.words);
            Ok(())
        })
    }

    /// Packs group-quantised integers of shape `[experts, out, in]`. `row` fills a row, given its number among the rows
    /// of all experts. `groups` is empty unless they are shuffled, and is then each column's group, as `[experts, in]`.
    pub fn from_integers(
        format: Integers,
        shape: [usize; 3],
        groups: &[u16],
        row: impl Fn(usize, IntegerRow) + Sync,
    ) -> Result<Self> {
        Self::from_groups(Encoding::Integers(format), format, shape, groups, row)
    }

    /// Packs E4M3 floats of shape `[experts, out, in]`, with an F32 scale for each `group` of a row. `row` fills a row's
    /// codes and scales, given its number among the rows of all experts.
    pub fn from_fp8(
        group: usize,
        shape: [usize; 3],
        row: impl Fn(usize, &mut [u8], &mut [f32]) + Sync,
    ) -> Result<Self> {
        Self::from_groups(Encoding::Fp8 { group }, Integers::new(8, group, DType::F32), shape, &[], |index, target| {
            row(index, target.codes, target.scales);
            for (codes, scale) in target.codes.chunks(group).zip(target.scales) {
                if codes.iter().fold(false, |has_nan, code| has_nan | (code & 127 == 127)) {
                    *scale = f32::NAN;
                }
            }
        })
    }

    /// Sets the factor that multiplies each row of an NVFP4 weight, which is 1 at first. That is how it takes the global
    /// scale of a matrix or an expert.
    pub fn with_factors(mut self, factor: impl Fn(usize) -> f32) -> Result<Self> {
        if self.encoding != Encoding::Nvfp4 {
            return Err(Error::Weight(format!("{} has no factor for each row", self.encoding)));
        }
        for (index, row) in self.words.chunks_exact_mut(self.packing.row_words).enumerate() {
            row[self.packing.fields[0].start] = factor(index).to_bits();
        }
        Ok(self)
    }

    fn from_groups(
        encoding: Encoding,
        format: Integers,
        shape: [usize; 3],
        groups: &[u16],
        row: impl Fn(usize, IntegerRow) + Sync,
    ) -> Result<Self> {
        let mut packed = Self::fill(encoding, shape, |index, mut target| {
            let count = target.packing.groups();
            let (mut codes, mut scales) = (vec![0; shape[2]], vec![0.0; count]);
            let mut zeros = vec![0; if format.zeros { count } else { 0 }];
            row(index, IntegerRow { codes: &mut codes, scales: &mut scales, zeros: &mut zeros });
            for (sub_block, codes) in codes.chunks(SUB_BLOCK).enumerate() {
                let write = if format.bits == 4 { Row::codes::<4> } else { Row::codes::<8> };
                write(&mut target, 0, sub_block, quads(codes, 0));
            }
            for (group, scale) in scales.into_iter().enumerate() {
                let bits = match format.scales {
                    DType::F16 => f16::from_f32(scale).to_bits().into(),
                    DType::BF16 => bf16::from_f32(scale).to_bits().into(),
                    _ => scale.to_bits(),
                };
                target.entry(0, group, bits);
            }
            zeros.into_iter().enumerate().for_each(|(group, zero)| target.entry(1, group, zero.into()));
            Ok(())
        })?;
        let count = packed.packing.groups();
        let table: &mut [u16] = bytemuck::cast_slice_mut(&mut packed.words[packed.packing.rows_end()..]);
        if groups.len() != table.len() || groups.iter().any(|&group| usize::from(group) >= count) {
            return Err(Error::Weight(format!("there must be {} group numbers, each below {count}", table.len())));
        }
        table.copy_from_slice(groups);
        Ok(packed)
    }

    fn fill(encoding: Encoding, shape: [usize; 3], write: impl Fn(usize, Row) -> Result<()> + Sync) -> Result<Self> {
        let packing = Packing::new(encoding, shape)?;
        let mut words = crate::pages::zeroed(packing.words());
        let rows = words[..packing.rows_end()].par_chunks_mut(packing.row_words).enumerate();
        rows.with_min_len(64).try_for_each(|(index, words)| write(index, Row { packing: &packing, words }))?;
        if let Some(grid) = packing.grid() {
            bytemuck::cast_slice_mut(&mut words[packing.rows_end()..]).copy_from_slice(grid.table());
        }
        Ok(Self { encoding, packing, words })
    }

    /// Dequantises the whole weight to F32 `[experts, out, in]`.
    pub fn expand(&self) -> TensorData {
        TensorData::new(
            expand(&self.packing, &self.words, 0..self.packing.rows_end() / self.packing.row_words),
            self.packing.shape,
        )
    }

    /// The packed words as a flat I32 tensor, for [`Weight::packed`].
    pub fn into_data(self) -> TensorData {
        let length = self.words.len();
        TensorData::new(bytemuck::cast_vec::<u32, i32>(self.words), [length])
    }

    /// Uploads the packed words to `device`, as a weight whose value dtype is `dtype`.
    pub fn into_weight(self, dtype: DType, device: &Device) -> Weight {
        let (encoding, shape) = (self.encoding, self.packing.shape);
        let words = Tensor::from_data(self.into_data(), (device, DType::I32));
        Weight::packed(Param::initialized(ParamId::new(), words), encoding, shape, dtype)
    }
}

/// The bytes that GGML's blocks take for a row.
pub fn row_bytes(encoding: Encoding, shape: [usize; 3]) -> Result<usize> {
    blocks::row_bytes(encoding, &Packing::new(encoding, shape)?)
        .ok_or_else(|| Error::Weight(format!("{encoding} has no blocks")))
}

/// Dequantises `rows`, numbered among those of all experts, to F32 `[rows, in]`.
pub fn expand(packing: &Packing, words: &[u32], rows: std::ops::Range<usize>) -> Vec<f32> {
    let mut values = vec![0.0; rows.len() * packing.shape[2]];
    let out = values.par_chunks_mut(packing.shape[2]).zip(rows);
    out.with_min_len(16).for_each(|(out, row)| packing.decode_row(words, row, out));
    values
}

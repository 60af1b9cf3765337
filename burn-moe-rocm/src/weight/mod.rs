//! One type for every weight: a matrix or a stack of expert matrices, in its stored form.

mod encoding;
mod format;
mod mapped;
mod pinned;

use burn::backend::Dispatch;
use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::extension::{Operand, Rows};
use crate::packed::{Packing, expand};
use crate::{Error, Result};
pub use encoding::{Encoding, Integers};
use format::Format;
use mapped::Blocks;

/// The order of a stored matrix's two axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// `[out, in]`, as checkpoints store it. The faster of the two.
    OutIn,
    /// `[in, out]`, as `burn::nn::Linear` stores it.
    InOut,
}

/// A matrix, or a stack of expert matrices, that stays in the encoding it was stored in.
///
/// Its *value dtype* is the one it behaves as, and the one its activations must have: an F16 weight
/// whose value dtype is BF16 takes two bytes a value, and is rounded to BF16 as it is read.
///
/// It is a Burn module. A record holds its values as stored, and its encoding, layout and value dtype,
/// which replace those of the weight that the record is loaded into.
#[derive(Module, Debug)]
pub struct Weight {
    values: Values,
    format: Format,
    #[module(skip)]
    blocks: Option<Blocks>,
}

#[derive(Module, Debug)]
enum Values {
    Dense(Param<Tensor<2>>),
    Stack(Param<Tensor<3>>),
    Packed(Param<Tensor<1, Int>>),
}

impl Weight {
    /// A matrix or an embedding table (whose `out` axis is the vocabulary).
    pub fn dense(values: Param<Tensor<2>>, layout: Layout, dtype: DType) -> Self {
        Self { values: Values::Dense(values), format: Format::new(layout, dtype), blocks: None }
    }

    /// A stack of expert matrices, `[experts, out, in]`.
    pub fn stack(values: Param<Tensor<3>>, dtype: DType) -> Self {
        Self { values: Values::Stack(values), format: Format::new(Layout::OutIn, dtype), blocks: None }
    }

    /// A packed matrix, table or stack of shape `[experts, out, in]`, around a parameter that holds
    /// [`Packed::into_data`](crate::Packed::into_data). That parameter may be lazy.
    pub fn packed(words: Param<Tensor<1, Int>>, encoding: Encoding, shape: [usize; 3], dtype: DType) -> Self {
        Self { values: Values::Packed(words), format: Format::packed(encoding, shape, dtype), blocks: None }
    }

    /// The logical shape `[experts, out, in]`, whatever the layout. A matrix is one expert.
    pub fn dims(&self) -> [usize; 3] {
        let [experts, rows, columns] = match &self.values {
            Values::Dense(values) => {
                let [rows, columns] = values.lazy_shape().dims();
                [1, rows, columns]
            }
            Values::Stack(values) => values.lazy_shape().dims(),
            Values::Packed(_) => self.format.packed.map_or([0; 3], |(_, shape)| shape),
        };
        match self.format.layout {
            Layout::OutIn => [experts, rows, columns],
            Layout::InOut => [experts, columns, rows],
        }
    }

    /// The value dtype: the one that the weight is rounded to as it is read, and that its activations must have.
    pub fn dtype(&self) -> DType {
        self.format.dtype
    }

    /// How the values are stored. An error if no op can read them.
    pub fn encoding(&self) -> Result<Encoding> {
        self.format.check()?;
        let stored = match (&self.values, self.format.packed) {
            (Values::Dense(values), None) => values.val().dtype(),
            (Values::Stack(values), None) => values.val().dtype(),
            (Values::Packed(_), Some(format)) if let Some(blocks) = self.blocks() => {
                // A record that held only the format has not replaced the blocks.
                let changed = || Error::Weight("its record has another format, but no values".into());
                return (format == (blocks.encoding, blocks.shape)).then_some(format.0).ok_or_else(changed);
            }
            (Values::Packed(words), Some((encoding, shape))) => {
                let words = words.val();
                let (found, expected) =
                    ((words.dims(), words.dtype()), ([Packing::new(encoding, shape)?.words()], DType::I32));
                if found != expected {
                    return Err(Error::Weight(format!(
                        "{encoding} of shape {shape:?} takes {expected:?}, not {found:?}"
                    )));
                }
                return Ok(encoding);
            }
            _ => return Err(Error::Weight("only one of it and its record is packed".into())),
        };
        Encoding::of(stored).ok_or_else(|| Error::Weight(format!("values are {}, not F32, F16 or BF16", stored.name())))
    }

    /// The device that holds the values.
    pub fn device(&self) -> Device {
        match &self.values {
            Values::Dense(values) => values.lazy_device(),
            Values::Stack(values) => values.lazy_device(),
            Values::Packed(words) => words.lazy_device(),
        }
    }

    /// All of the output rows.
    pub(crate) fn whole(&self) -> Part<'_> {
        self.part(0, self.dims()[1])
    }

    /// `count` output rows of every expert, from `first` on.
    pub(crate) fn part(&self, first: usize, count: usize) -> Part<'_> {
        Part { weight: self, rows: Rows { first, count, transposed: self.format.layout == Layout::InOut } }
    }
}

/// A range of a weight's output rows: how gate and up share one tensor without a copy.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub weight: &'a Weight,
    pub rows: Rows,
}

impl Part<'_> {
    /// The shape `[experts, out, in]`, where `out` counts only this part's rows.
    pub fn dims(&self) -> [usize; 3] {
        let [experts, _, depth] = self.weight.dims();
        [experts, self.rows.count, depth]
    }

    /// This part as an argument of a native op. The weight's [`Weight::encoding`] must have been checked.
    pub fn operand(&self) -> Operand<Dispatch> {
        match &self.weight.values {
            Values::Dense(values) => Operand::Plain(values.val().into_dispatch(), self.rows),
            Values::Stack(values) => Operand::Plain(values.val().into_dispatch(), self.rows),
            Values::Packed(_) if let Some(Blocks { bytes, encoding, .. }) = self.weight.blocks() => {
                Operand::Blocks(bytes.clone().into_dispatch(), self.rows, self.packing(), *encoding)
            }
            Values::Packed(words) => Operand::Packed(words.val().into_dispatch(), self.rows, self.packing()),
        }
    }

    /// One expert's rows as `[out, in]`: in the stored dtype, or, if packed, dequantised on the host to F32. The
    /// weight's [`Weight::encoding`] must have been checked.
    pub fn matrix(&self, expert: usize) -> Tensor<2> {
        let Rows { first, count, transposed } = self.rows;
        let stored = match &self.weight.values {
            Values::Dense(values) => values.val(),
            Values::Stack(values) => values.val().narrow(0, expert, 1).squeeze_dim(0),
            Values::Packed(words) => {
                let packing = self.packing();
                let words = words.val().into_data();
                let first = expert * packing.shape[1] + first;
                let values = expand(&packing, bytemuck::cast_slice(words.as_bytes()), first..first + count);
                let values = TensorData::new(values, [count, packing.shape[2]]);
                return Tensor::from_data(values, (&self.weight.device(), DType::F32));
            }
        };
        (if transposed { stored.transpose() } else { stored }).narrow(0, first, count)
    }

    fn packing(&self) -> Packing {
        let packing = self.weight.format.packed.and_then(|(encoding, shape)| Packing::new(encoding, shape).ok());
        packing.expect("the op has checked the encoding")
    }
}

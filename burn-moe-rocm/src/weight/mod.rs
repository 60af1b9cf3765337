//! One type for every weight: a matrix or a stack of expert matrices, in its stored form.

mod counted;
mod encoding;
mod format;
mod lora;
mod mapped;
mod master;
mod pinned;
mod select;

use burn::backend::{Dispatch, DispatchTensor};
use burn::module::{Content, Module, ModuleDisplay, Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::extension::{Operand, Rows};
use crate::packed::{Packing, expand};
use crate::{Error, Result};
pub use counted::Counted;
pub use encoding::{Encoding, Integers};
use format::Format;
pub use lora::Lora;
use mapped::Blocks;
pub use master::Master;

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
///
/// Plain values get gradients, and become F32 when [`train`](Module::train) makes them trainable. Packed ones are
/// frozen, but gradients pass through them, and they can take a [`Lora`].
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct Weight {
    values: Values,
    format: Format,
    lora: Vec<Lora>,
    #[module(skip)]
    blocks: Option<Blocks>,
}

#[derive(Module, Debug)]
enum Values {
    Dense(Master<2>),
    Stack(Master<3>),
    Packed(Param<Tensor<1, Int>>),
}

impl Weight {
    /// A matrix or an embedding table (whose `out` axis is the vocabulary).
    pub fn dense(values: Param<Tensor<2>>, layout: Layout, dtype: DType) -> Self {
        Self::new(Values::Dense(Master::widening(values)), Format::new(layout, dtype))
    }

    /// A stack of expert matrices, `[experts, out, in]`.
    pub fn stack(values: Param<Tensor<3>>, dtype: DType) -> Self {
        Self::new(Values::Stack(Master::widening(values)), Format::new(Layout::OutIn, dtype))
    }

    /// A packed matrix, table or stack of shape `[experts, out, in]`, around a parameter that holds
    /// [`Packed::into_data`](crate::Packed::into_data). That parameter may be lazy.
    pub fn packed(words: Param<Tensor<1, Int>>, encoding: Encoding, shape: [usize; 3], dtype: DType) -> Self {
        Self::new(Values::Packed(words), Format::packed(encoding, shape, dtype))
    }

    fn new(values: Values, format: Format) -> Self {
        Self { values, format, lora: Vec::new(), blocks: None }
    }

    /// The id of the parameter that holds its values.
    pub fn id(&self) -> ParamId {
        match &self.values {
            Values::Dense(values) => values.param().id,
            Values::Stack(values) => values.param().id,
            Values::Packed(words) => words.id,
        }
    }

    /// The logical shape `[experts, out, in]`, whatever the layout. A matrix is one expert.
    pub fn dims(&self) -> [usize; 3] {
        let [experts, rows, columns] = match &self.values {
            Values::Dense(values) => {
                let [rows, columns] = values.param().lazy_shape().dims();
                [1, rows, columns]
            }
            Values::Stack(values) => values.param().lazy_shape().dims(),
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
            Values::Dense(values) => values.param().lazy_device(),
            Values::Stack(values) => values.param().lazy_device(),
            Values::Packed(words) => words.lazy_device(),
        }
    }

    /// Copies the stored values to the host. Returns a function from a row's number, among the rows of all experts, to
    /// its values as F32, without any adapter.
    ///
    /// # Errors
    ///
    /// Those of [`encoding`](Self::encoding).
    pub fn rows(&self) -> Result<impl Fn(usize) -> Vec<f32> + Send + Sync + use<>> {
        self.encoding()?;
        let (depth, packing) = (self.dims()[2], self.format.packed.map(|_| self.whole().packing()));
        let stored = match &self.values {
            Values::Dense(_) => self.whole().matrix().into_data(),
            Values::Stack(values) => values.val().into_data(),
            Values::Packed(words) => {
                self.blocks().map_or_else(|| words.val().into_data(), |it| it.repack().into_data())
            }
        };
        Ok(move |row: usize| match &packing {
            Some(packing) => expand(packing, bytemuck::cast_slice(stored.as_bytes()), row..row + 1),
            None => {
                let length = depth * stored.dtype().size();
                let bytes = stored.as_bytes()[row * length..][..length].to_vec();
                TensorData::from_bytes_vec(bytes, [depth], stored.dtype()).iter().collect()
            }
        })
    }

    /// The values, unless they are packed.
    pub(crate) fn floats(&self) -> Option<DispatchTensor> {
        match &self.values {
            Values::Dense(values) => Some(values.val().into_dispatch()),
            Values::Stack(values) => Some(values.val().into_dispatch()),
            Values::Packed(_) => None,
        }
    }

    /// Whether its values need a gradient.
    pub(crate) fn is_tracked(&self) -> bool {
        match &self.values {
            Values::Dense(values) => values.val().is_tracked(),
            Values::Stack(values) => values.val().is_tracked(),
            Values::Packed(_) => false,
        }
    }

    /// The same values outside autodiff, with no adapter.
    pub(crate) fn untracked(&self) -> Self {
        let id = self.id();
        let values = match &self.values {
            Values::Dense(values) => Values::Dense(Master::widening(Param::initialized(id, values.val().inner()))),
            Values::Stack(values) => Values::Stack(Master::widening(Param::initialized(id, values.val().inner()))),
            Values::Packed(words) if self.blocks().is_some() => Values::Packed(words.clone()),
            Values::Packed(words) => Values::Packed(words.valid()),
        };
        Self { blocks: self.blocks.clone(), ..Self::new(values, self.format.clone()) }
    }

    /// The gradient of plain values in their own shape. `compute` is given their dtype and whether they are `[in, out]`,
    /// and returns a stack.
    pub(crate) fn gradient(&self, compute: impl FnOnce(DType, bool) -> Tensor<3>) -> Option<DispatchTensor> {
        let gradient = compute(self.encoding().ok()?.dtype()?, self.format.layout == Layout::InOut);
        let is_matrix = matches!(self.values, Values::Dense(_));
        Some(if is_matrix { gradient.squeeze_dim::<2>(0).into_dispatch() } else { gradient.into_dispatch() })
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

impl ModuleDisplay for Weight {
    fn custom_content(&self, content: Content) -> Option<Content> {
        let packed = self.format.packed.map_or(String::new(), |(encoding, _)| format!("{encoding} "));
        let adapted = if self.lora.is_empty() { "" } else { ", with LoRA" };
        content.add_formatted(&format!("{packed}{:?} as {}{adapted}", self.dims(), self.dtype().name())).optional()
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

    /// A matrix's rows as `[out, in]`, in the dtype that [`matrices`](Self::matrices) gives.
    pub fn matrix(&self) -> Tensor<2> {
        let Rows { first, count, transposed } = self.rows;
        let Values::Dense(values) = &self.weight.values else { return self.matrices()(&[0]).squeeze_dim(0) };
        (if transposed { values.val().transpose() } else { values.val() }).narrow(0, first, count)
    }

    /// A function from some experts to their rows, as `[experts, out, in]`: in the stored dtype, or, if packed,
    /// dequantised on the host to F32. The weight's [`Weight::encoding`] must have been checked.
    pub fn matrices(&self) -> impl Fn(&[usize]) -> Tensor<3> {
        let (Rows { first, count, .. }, device) = (self.rows, self.weight.device());
        let stored = match &self.weight.values {
            Values::Dense(_) => Ok(self.matrix().unsqueeze()),
            Values::Stack(values) => Ok(values.val().narrow(1, first, count)),
            Values::Packed(words) => Err((words.val().into_data(), self.packing())),
        };
        move |experts| match &stored {
            Ok(stack) => {
                let experts: Vec<i32> = experts.iter().map(|&expert| expert as i32).collect();
                stack.clone().select(0, Tensor::<1, Int>::from_data(experts.as_slice(), (&device, DType::I32)))
            }
            Err((words, packing)) => {
                let starts = experts.iter().map(|expert| expert * packing.shape[1] + first);
                let rows = |start| expand(packing, bytemuck::cast_slice(words.as_bytes()), start..start + count);
                let values = starts.map(rows).collect::<Vec<_>>().concat();
                Tensor::from_data(
                    TensorData::new(values, [experts.len(), count, packing.shape[2]]),
                    (&device, DType::F32),
                )
            }
        }
    }

    fn packing(&self) -> Packing {
        let packing = self.weight.format.packed.and_then(|(encoding, shape)| Packing::new(encoding, shape).ok());
        packing.expect("the op has checked the encoding")
    }
}

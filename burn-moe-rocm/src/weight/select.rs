//! Keeping only some of a weight's experts.

use burn::module::{Param, Parameter};
use burn::tensor::{DType, Device, Int, Shape, Tensor};

use super::{Format, Layout, Values, Weight};
use crate::packed::Packing;
use crate::{Error, Result};

/// A parameter of `shape` that is made from `old`: at once, unless that has not been filled yet.
fn derived<T: Parameter + Send + Sync + 'static>(
    old: Param<T>,
    shape: Shape,
    is_trainable: bool,
    make: impl FnOnce(T) -> T + Send + Sync + 'static,
) -> Param<T> {
    if old.is_initialized() {
        return old
            .map(|values| make(values.clone().set_require_grad(false)).set_require_grad(values.is_require_grad()));
    }
    let (id, device) = (old.id, old.lazy_device());
    let fill = move |device: &Device, tracks| {
        make(old.val().set_require_grad(false)).load_to_device(device).set_require_grad(tracks)
    };
    Param::uninitialized(id, fill, device, is_trainable, shape)
}

fn select<const D: usize>(param: Param<Tensor<D>>, axis: usize, kept: &[usize]) -> Param<Tensor<D>> {
    let mut shape = param.lazy_shape();
    shape[axis] = kept.len();
    let kept: Vec<i32> = kept.iter().map(|&index| index as i32).collect();
    derived(param, shape, true, move |values| {
        let kept = Tensor::<1, Int>::from_data(kept.as_slice(), (&values.device(), DType::I32));
        values.select(axis, kept).detach()
    })
}

/// The words of the `kept` experts, or rows if `axis` is 1.
fn select_words(words: &[i32], packing: &Packing, axis: usize, kept: &[usize]) -> Vec<i32> {
    let pick = |all: &[i32]| {
        let size = all.len() / packing.shape[axis];
        kept.iter().map(|index| &all[index * size..][..size]).collect::<Vec<_>>().concat()
    };
    let (rows, table) = words.split_at(packing.rows_end());
    // A table of groups has a part for each expert. A grid serves all.
    [pick(rows), if packing.is_shuffled() && axis == 0 { pick(table) } else { table.to_vec() }].concat()
}

impl Weight {
    /// The `kept` experts of a stack, in that order, with their adapters. Packed values stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::Weight`] if there are none, or one that the weight lacks.
    pub fn select_experts(&self, kept: &[usize]) -> Result<Self> {
        self.select(0, kept)
    }

    /// The `kept` rows of a matrix, such as those of a router for the experts that stay.
    ///
    /// # Errors
    ///
    /// As for [`select_experts`](Self::select_experts), and if it is a stack or only some rows have an adapter.
    pub fn select_rows(&self, kept: &[usize]) -> Result<Self> {
        let [experts, out, _] = self.dims();
        if experts != 1 || self.lora.iter().any(|lora| lora.rows() != (0..out)) {
            return Err(Error::Weight("rows can be selected only from one whole matrix".into()));
        }
        self.select(1, kept)
    }

    fn select(&self, axis: usize, kept: &[usize]) -> Result<Self> {
        let mut shape = self.dims();
        if kept.iter().max().is_none_or(|&last| last >= shape[axis]) {
            return Err(Error::Weight(format!("cannot keep {kept:?} of {}", shape[axis])));
        }
        let mut weight = Self { blocks: None, ..self.clone() };
        weight.values = match (weight.values, self.format.packed) {
            (Values::Dense(values), None) if axis == 0 => Values::Dense(values),
            (Values::Dense(values), None) => {
                let axis = usize::from(self.format.layout == Layout::InOut);
                Values::Dense(values.changed(|param| select(param, axis, kept)))
            }
            (Values::Stack(values), None) => Values::Stack(values.changed(|param| select(param, axis, kept))),
            (Values::Packed(words), Some((encoding, _))) => {
                let (packing, kept) = (Packing::new(encoding, shape)?, kept.to_vec());
                shape[axis] = kept.len();
                weight.format = Format::packed(encoding, shape, self.dtype());
                let length = Packing::new(encoding, shape)?.words();
                Values::Packed(derived(words, [length].into(), false, move |words| {
                    let (device, all) = (words.device(), words.into_data());
                    let words = select_words(bytemuck::cast_slice(all.as_bytes()), &packing, axis, &kept);
                    Tensor::from_data(burn::tensor::TensorData::new(words, [length]), (&device, DType::I32))
                }))
            }
            _ => return self.encoding().map(|_| self.clone()),
        };
        for lora in &mut weight.lora {
            lora.b = select(lora.b.clone(), axis, kept);
            if axis == 0 {
                lora.a = select(lora.a.clone(), axis, kept);
            }
        }
        Ok(weight)
    }
}

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor};

use super::narrow_ids;
use crate::error::require;
use crate::extension::MoeOps;
use crate::{Op, Ops, Result};

/// I32 values that can be replaced *in their own buffer*, which is how a captured graph gets new inputs.
/// Burn's own ops may move a tensor to another buffer, which the graph would not read.
#[derive(Debug)]
pub struct Ids(Tensor<1, Int>);

impl Ids {
    /// Uploads `values` to `device`.
    pub fn new(values: &[i32], device: &Device) -> Self {
        Self(Tensor::from_data(values, (device, DType::I32)))
    }

    /// The ids as an I32 tensor. On a GPU, this tensor also sees every later [`overwrite`](Self::overwrite).
    pub fn tensor(&self) -> Tensor<1, Int> {
        self.0.clone()
    }

    /// Replaces the values with as many others.
    pub fn overwrite(&mut self, values: &[i32]) -> Result<()> {
        self.overwrite_with(Self::new(values, &self.0.device()).0)
    }

    /// [`overwrite`](Self::overwrite), with values that are on the device already.
    pub fn overwrite_with(&mut self, source: Tensor<1, Int>) -> Result<()> {
        let [length] = self.0.dims();
        require!(Op::Copy, [length] == source.dims(), "{} ids cannot replace {length}", source.dims()[0]);
        self.overwrite_start(narrow_ids(source))
    }

    /// Replaces the first values with I32 ones, which must not be more.
    pub(crate) fn overwrite_start(&mut self, source: Tensor<1, Int>) -> Result<()> {
        let [length] = source.dims();
        if length == 0 {
            return Ok(());
        }
        self.0 = if Ops::default().runs_native(Op::Copy, None, DType::F32, &[self.0.device(), source.device()])? {
            Tensor::from_dispatch(Dispatch::overwrite(self.tensor().into_dispatch(), source.into_dispatch()))
        } else {
            self.tensor().slice_assign(0..length, source)
        };
        Ok(())
    }
}

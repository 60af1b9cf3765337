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
    /// Uploads `values`.
    pub fn new(values: &[i32], device: &Device) -> Self {
        Self(Tensor::from_data(values, (device, DType::I32)))
    }

    /// The values. On a GPU, this tensor also sees every later [`overwrite`](Self::overwrite).
    pub fn tensor(&self) -> Tensor<1, Int> {
        self.0.clone()
    }

    /// Replaces the values with as many others.
    pub fn overwrite(&mut self, values: &[i32]) -> Result<()> {
        self.overwrite_with(Self::new(values, &self.0.device()).0)
    }

    /// [`overwrite`](Self::overwrite), with values that are on the device already.
    pub fn overwrite_with(&mut self, source: Tensor<1, Int>) -> Result<()> {
        let (op, source, [length]) = (Op::Copy, narrow_ids(source), self.0.dims());
        require!(op, [length] == source.dims(), "{} ids cannot replace {length}", source.dims()[0]);
        self.0 =
            if length > 0 && Ops::default().runs_native(op, None, DType::F32, &[self.0.device(), source.device()])? {
                Tensor::from_dispatch(Dispatch::overwrite(self.tensor().into_dispatch(), source.into_dispatch()))
            } else {
                source
            };
        Ok(())
    }
}

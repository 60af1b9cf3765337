//! What a block takes.

use std::cell::OnceCell;
use std::rc::Rc;

use burn::tensor::Tensor;
use burn_moe_rocm::{Ops, PreNorm};

use crate::Result;

/// A block's `[tokens, hidden_size]` input: a tensor, or the norm of the [residual stream](super::Residual). The shared
/// layers compute that norm inside their first product, and [`tensor`](Self::tensor) computes it for any other use.
#[derive(Clone, Debug)]
pub struct Input(Rc<Shared>);

#[derive(Debug)]
struct Shared {
    norm: Option<(PreNorm, Ops)>,
    /// The stream with its last branch added, once that has been computed.
    stream: OnceCell<Tensor<2>>,
    values: OnceCell<Tensor<2>>,
}

impl From<Tensor<2>> for Input {
    fn from(values: Tensor<2>) -> Self {
        Self(Rc::new(Shared { norm: None, stream: values.clone().into(), values: values.into() }))
    }
}

impl Input {
    pub(super) fn normed(norm: PreNorm, ops: Ops) -> Self {
        Self(Rc::new(Shared { norm: Some((norm, ops)), stream: OnceCell::new(), values: OnceCell::new() }))
    }

    /// The values.
    ///
    /// # Errors
    ///
    /// If the norm does not suit the stream.
    pub fn tensor(&self) -> Result<Tensor<2>> {
        self.computed(&self.0.values)
    }

    /// The residual stream that this is the norm of.
    pub(super) fn stream(&self) -> Result<Tensor<2>> {
        self.computed(&self.0.stream)
    }

    fn computed(&self, part: &OnceCell<Tensor<2>>) -> Result<Tensor<2>> {
        if let (None, Some((norm, ops))) = (part.get(), &self.0.norm) {
            let (stream, values) = ops.pre_norm(norm.clone())?;
            _ = (self.0.stream.set(stream), self.0.values.set(values));
        }
        Ok(part.get().expect("an input is a tensor or a norm").clone())
    }

    /// Runs an op on the input: as `fused`, which returns the stream too, if the norm has not been computed yet, and
    /// otherwise as `plain`.
    pub(crate) fn feed<T>(
        &self,
        fused: impl FnOnce(PreNorm) -> burn_moe_rocm::Result<(Tensor<2>, T)>,
        plain: impl FnOnce(Tensor<2>) -> burn_moe_rocm::Result<T>,
    ) -> Result<T> {
        let (None, Some((norm, _))) = (self.0.values.get(), &self.0.norm) else { return Ok(plain(self.tensor()?)?) };
        let (stream, result) = fused(norm.clone())?;
        _ = self.0.stream.set(stream);
        Ok(result)
    }
}

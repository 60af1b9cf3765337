//! The residual stream.

use burn::tensor::{DType, Int, Tensor};

use super::{Branch, Input, RmsNorm};
use crate::Result;

/// The `[tokens, hidden_size]` residual stream. An added branch waits for the next norm, so that both go
/// into the kernel that follows.
#[derive(Clone, Debug)]
pub struct Residual {
    stream: Tensor<2>,
    /// The last branch, and its scale.
    waiting: Option<(Branch, f32)>,
}

impl Residual {
    /// A stream that starts as `x`.
    pub fn new(x: Tensor<2>) -> Self {
        Self { stream: x, waiting: None }
    }

    /// Adds a pre-norm branch to the stream: `x += scale · branch(norm(x))`.
    pub fn add<B: Into<Branch>>(
        self,
        norm: &RmsNorm,
        scale: f32,
        branch: impl FnOnce(Input) -> Result<B>,
    ) -> Result<Self> {
        let input = self.input(norm)?;
        let branch = branch(input.clone())?.into();
        Ok(Self { stream: input.stream()?, waiting: Some((branch, scale)) })
    }

    /// `norm(x)`, where `x` is the stream with every branch added.
    pub fn normed(self, norm: &RmsNorm) -> Result<Tensor<2>> {
        self.input(norm)?.tensor()
    }

    /// The stream with every branch added. The sum is rounded once, as in `Ops::add_rms_norm`.
    pub fn into_tensor(self) -> Result<Tensor<2>> {
        let Some((branch, scale)) = self.waiting else { return Ok(self.stream) };
        let dtype = self.stream.dtype();
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        Ok((self.stream.cast(wide) + branch.into_tensor()?.cast(wide) * scale).cast(dtype))
    }

    /// The stream before the waiting branch, and that branch with its scale.
    pub(crate) fn parts(&self) -> (&Tensor<2>, Option<&(Branch, f32)>) {
        (&self.stream, self.waiting.as_ref())
    }

    /// Keeps only the rows at `tokens`, of the stream and of any waiting branch.
    pub(crate) fn select(self, tokens: Tensor<1, Int>) -> Result<Self> {
        let waiting = match self.waiting {
            Some((branch, scale)) => Some((branch.into_tensor()?.select(0, tokens.clone()).into(), scale)),
            None => None,
        };
        Ok(Self { stream: self.stream.select(0, tokens), waiting })
    }

    /// The norm of the stream with any waiting branch added.
    fn input(self, norm: &RmsNorm) -> Result<Input> {
        let waiting = self.waiting.map(|(branch, scale)| branch.into_tensor().map(|branch| (branch, scale)));
        Ok(norm.of_stream(self.stream, waiting.transpose()?))
    }
}

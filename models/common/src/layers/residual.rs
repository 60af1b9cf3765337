//! The residual stream.

use burn::tensor::{DType, Device, Int, Tensor};

use super::crossing::HostExperts;
use super::{Crossing, RmsNorm};
use crate::Result;

/// The residual stream. An added branch waits for the next norm, so that both take one kernel.
#[derive(Clone, Debug)]
pub struct Residual {
    stream: Tensor<2>,
    waiting: Option<(Branch, f32)>,
}

/// What a block adds to the stream: a tensor, or experts on the CPU that have yet to run.
#[derive(Clone, Debug)]
pub struct Branch(Work);

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
enum Work {
    Done(Tensor<2>),
    OnHost(Box<HostExperts>),
}

impl From<Tensor<2>> for Branch {
    fn from(values: Tensor<2>) -> Self {
        Self(Work::Done(values))
    }
}

impl Branch {
    pub(super) fn on_host(experts: HostExperts) -> Self {
        Self(Work::OnHost(Box::new(experts)))
    }
}

impl Residual {
    /// A stream that starts as `x`.
    pub fn new(x: Tensor<2>) -> Self {
        Self { stream: x, waiting: None }
    }

    /// `x += scale · branch(norm(x))`.
    pub fn add<B: Into<Branch>>(
        self,
        norm: &RmsNorm,
        scale: f32,
        branch: impl FnOnce(Tensor<2>) -> Result<B>,
    ) -> Result<Self> {
        let (stream, normed) = self.settle(norm)?;
        Ok(Self { stream, waiting: Some((branch(normed)?.into(), scale)) })
    }

    /// `norm(x)`.
    pub fn normed(self, norm: &RmsNorm) -> Result<Tensor<2>> {
        Ok(self.settle(norm)?.1)
    }

    /// Its way to another device, or past experts that wait on the CPU.
    pub fn leave(self) -> Crossing {
        match self.summed() {
            Self { stream, waiting: Some((Branch(Work::OnHost(experts)), scale)) } => {
                Crossing::new(stream, Some((*experts, scale)))
            }
            Self { stream, .. } => Crossing::new(stream, None),
        }
    }

    /// Whether it can go on at `device` without [`leave`](Self::leave).
    pub(crate) fn is_at(&self, device: &Device) -> bool {
        self.stream.device() == *device && !matches!(self.waiting, Some((Branch(Work::OnHost(_)), _)))
    }

    /// With a waiting tensor added.
    pub(crate) fn summed(self) -> Self {
        match self.waiting {
            Some((Branch(Work::Done(branch)), scale)) => Self::new(sum(self.stream, branch, scale)),
            _ => self,
        }
    }

    pub(crate) fn select(self, tokens: Tensor<1, Int>) -> Result<Self> {
        let (stream, waiting) = self.on_device()?;
        let waiting = waiting.map(|(branch, scale)| (branch.select(0, tokens.clone()).into(), scale));
        Ok(Self { stream: stream.select(0, tokens), waiting })
    }

    /// The stream with any waiting branch added, and its norm.
    fn settle(self, norm: &RmsNorm) -> Result<(Tensor<2>, Tensor<2>)> {
        match self.on_device()? {
            (stream, Some((branch, scale))) => norm.forward_sum(stream, branch, scale),
            (stream, None) => Ok((stream.clone(), norm.forward(stream)?)),
        }
    }

    fn on_device(self) -> Result<(Tensor<2>, Option<Scaled>)> {
        let device = self.stream.device();
        Ok(match self.waiting {
            None => (self.stream, None),
            Some((Branch(Work::Done(branch)), scale)) => (self.stream, Some((branch, scale))),
            Some(_) => (self.leave().arrive(&device)?, None),
        })
    }
}

type Scaled = (Tensor<2>, f32);

/// Rounded once, as [`Ops::add_rms_norm`] does.
fn sum(stream: Tensor<2>, branch: Tensor<2>, scale: f32) -> Tensor<2> {
    let dtype = stream.dtype();
    let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
    (stream.cast(wide) + branch.cast(wide) * scale).cast(dtype)
}

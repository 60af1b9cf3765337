//! The residual stream, and its way from one device to another.

use burn::tensor::{DType, Device, Int, Tensor, TensorData, Transaction};
use burn_moe_checkpoint::one_line;
use burn_moe_rocm::{Experts, Ops, Routes, device_name};

use super::RmsNorm;
use crate::{Error, Result};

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

/// A graph cannot hold work on the CPU, so it is put off until the stage has ended.
#[derive(Clone, Debug)]
pub(super) struct HostExperts {
    pub experts: Experts,
    pub ops: Ops,
    pub x: Tensor<2>,
    pub routes: Routes,
    /// The shared expert's result.
    pub shared: Option<Tensor<2>>,
}

impl From<Tensor<2>> for Branch {
    fn from(values: Tensor<2>) -> Self {
        Self(Work::Done(values))
    }
}

impl HostExperts {
    pub fn into_branch(self) -> Branch {
        Branch(Work::OnHost(Box::new(self)))
    }

    /// `stream` with their result added, on the CPU. It waits for the device once.
    fn add_to(self, stream: Tensor<2>, scale: f32) -> Result<Tensor<2>> {
        let Self { experts, ops, x, routes, shared } = self;
        let (device, host) = (stream.device(), Device::flex());
        let all = [stream, x, routes.weights()].into_iter().chain(shared);
        let read = all.fold(Transaction::default(), Transaction::register).register(routes.ids()).try_execute();
        let mut read = read.map_err(|error| failed(&device, &error))?;
        // On one of the pool's threads, since from outside it every op would put this thread to sleep and wake it.
        rayon::scope(|_| {
            let ids = Tensor::from_data(read.remove(read.len() - 1), (&host, DType::I32));
            let floats: Vec<_> = read.into_iter().map(|data| upload(data, &host)).collect();
            let routed = ops.experts(floats[1].clone(), &experts, &Routes::new(ids, floats[2].clone()))?;
            Ok(sum(floats[0].clone(), floats[3..].iter().fold(routed, |sum, shared| sum + shared.clone()), scale))
        })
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

    /// The whole stream as one tensor on `device`, by way of the host. This runs any experts that wait there.
    pub fn hand_over(self, device: &Device) -> Result<Tensor<2>> {
        let whole = match self.summed() {
            Self { stream, waiting: Some((Branch(Work::OnHost(experts)), scale)) } => experts.add_to(stream, scale)?,
            Self { stream, .. } => stream,
        };
        let source = whole.device();
        Ok(upload(whole.try_into_data().map_err(|error| failed(&source, &error))?, device))
    }

    /// Whether it can go on at `device` without [`hand_over`](Self::hand_over).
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
            Some(_) => (self.hand_over(&device)?, None),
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

/// Flat at first, so that no backend pads its rows.
fn upload(data: TensorData, device: &Device) -> Tensor<2> {
    let (shape, dtype) = (data.shape().clone(), data.dtype());
    let flat = TensorData::from_bytes(data.into_bytes(), [shape.num_elements()], dtype);
    Tensor::<1>::from_data(flat, (device, dtype)).reshape(shape)
}

fn failed(device: &Device, error: &dyn std::fmt::Display) -> Error {
    Error::Device(format!("{} failed: {}", device_name(device), one_line(error)))
}

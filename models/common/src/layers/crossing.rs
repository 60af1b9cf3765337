//! The residual stream's way off a device, and the experts that run on the CPU meanwhile.

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_moe_checkpoint::one_line;
use burn_moe_rocm::{Experts, Ops, Outlet, Routes};

use super::residual::sum;
use crate::{Error, Result};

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

/// A stream that leaves its device. One from a hardware graph serves every replay.
#[derive(Debug)]
pub struct Crossing {
    /// The stream. With experts, then their input, route weights, any shared result, and ids.
    outlet: Outlet,
    /// And the scale of their result.
    experts: Option<(Experts, Ops, f32)>,
}

impl Crossing {
    pub(super) fn new(stream: Tensor<2>, waiting: Option<(HostExperts, f32)>) -> Self {
        let Some((HostExperts { experts, ops, x, routes, shared }, scale)) = waiting else {
            return Self { outlet: Outlet::new(vec![stream], Vec::new()), experts: None };
        };
        let floats = [stream, x, routes.weights()].into_iter().chain(shared).collect();
        Self { outlet: Outlet::new(floats, vec![routes.ids()]), experts: Some((experts, ops, scale)) }
    }

    /// The whole stream. It waits for the device once, and then runs any experts.
    pub fn fetch(&self) -> Result<TensorData> {
        let mut read = self.outlet.read().map_err(|error| Error::Device(one_line(&error)))?;
        let (last, host) = (read.remove(read.len() - 1), Device::flex());
        let Some((experts, ops, scale)) = &self.experts else { return Ok(last) };
        let floats: Vec<_> = read.into_iter().map(|data| upload(data, &host)).collect();
        let routes = Routes::new(Tensor::from_data(last, (&host, DType::I32)), floats[2].clone());
        let routed = ops.experts(floats[1].clone(), experts, &routes)?;
        let branch = floats[3..].iter().fold(routed, |sum, shared| sum + shared.clone());
        Ok(sum(floats[0].clone(), branch, *scale).into_data())
    }

    /// That, on `device`.
    pub(crate) fn arrive(&self, device: &Device) -> Result<Tensor<2>> {
        Ok(upload(self.fetch()?, device))
    }
}

/// Flat at first, so that no backend pads its rows.
fn upload(data: TensorData, device: &Device) -> Tensor<2> {
    let (shape, dtype) = (data.shape().clone(), data.dtype());
    let flat = TensorData::from_bytes(data.into_bytes(), [shape.num_elements()], dtype);
    Tensor::<1>::from_data(flat, (device, dtype)).reshape(shape)
}

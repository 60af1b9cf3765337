//! The residual stream's way off a device, and the experts that run on the CPU meanwhile.

use burn::tensor::{DType, Device, Element, ElementConversion, Tensor, TensorData, bf16, f16};
use burn_moe_checkpoint::one_line;
use burn_moe_rocm::{Experts, GraphOutput, Ops, Routes};

use super::experts::HostExperts;
use crate::{Error, Result};

/// A stream that leaves its device. One from a hardware graph serves every replay.
#[derive(Debug)]
pub struct Crossing {
    /// What is read back: the residual stream and, if experts are still to run, their input, route weights, any shared
    /// result, and ids.
    output: GraphOutput,
    /// The experts that are still to run, and the scale of their result.
    experts: Option<(Experts, Ops, f32)>,
}

impl Crossing {
    pub(super) fn new(stream: Tensor<2>, waiting: Option<(HostExperts, f32)>) -> Self {
        let Some((HostExperts { experts, ops, x, routes, shared }, scale)) = waiting else {
            return Self { output: GraphOutput::new(vec![stream], Vec::new()), experts: None };
        };
        let floats = [stream, x, routes.weights()].into_iter().chain(shared).collect();
        Self { output: GraphOutput::new(floats, vec![routes.ids()]), experts: Some((experts, ops, scale)) }
    }

    /// Reads the `[tokens, hidden_size]` stream to the host with one wait for the device, then runs any experts on the
    /// CPU and adds their result.
    pub fn fetch(&self) -> Result<TensorData> {
        let mut read = self.output.read().map_err(|error| Error::Device(one_line(&error)))?;
        let stream = read.remove(0);
        let Some((experts, ops, scale)) = &self.experts else { return Ok(stream) };
        let host = Device::flex();
        let [x, weights] = [read.remove(0), read.remove(0)].map(|data| {
            let dtype = data.dtype();
            Tensor::from_data(data, (&host, dtype))
        });
        let routes = Routes::new(Tensor::from_data(read.remove(read.len() - 1), (&host, DType::I32)), weights);
        let routed = ops.experts(x, experts, &routes)?.into_data();
        let add = match stream.dtype() {
            DType::F16 => add::<f16>,
            DType::BF16 => add::<bf16>,
            DType::F64 => add::<f64>,
            _ => add::<f32>,
        };
        Ok(add(&stream, &routed, read.first(), *scale))
    }

    /// Fetches the stream, and uploads it to `device`.
    pub(super) fn arrive(&self, device: &Device) -> Result<Tensor<2>> {
        let data = self.fetch()?;
        let shape = data.shape().clone();
        let dtype = data.dtype();
        // Flat at first, so that no backend pads its rows.
        let flat = TensorData::from_bytes(data.into_bytes(), [shape.num_elements()], dtype);
        Ok(Tensor::<1>::from_data(flat, (device, dtype)).reshape(shape))
    }
}

/// `r(stream + scale · r(routed + shared))`. As tensor ops, this would take a good part of the time that a token's
/// experts do.
fn add<E: Element>(stream: &TensorData, routed: &TensorData, shared: Option<&TensorData>, scale: f32) -> TensorData {
    let mut sums: Vec<E> = routed.iter().collect();
    let mut add = |more: &TensorData, scale: f64| {
        for (sum, more) in sums.iter_mut().zip(more.iter::<E>()) {
            *sum = (more.elem::<f64>() + scale * sum.elem::<f64>()).elem();
        }
    };
    shared.into_iter().for_each(|shared| add(shared, 1.0));
    add(stream, scale.into());
    TensorData::new(sums, stream.shape().clone())
}

//! Reading and writing tensors by their buffers. Through Fusion, each would be an op or a wait for its thread.

use burn::backend::TensorMetadata;
use burn::tensor::{Int, Tensor, TensorData};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend};
use cubecl::server::CopyDescriptor;

#[derive(Debug)]
pub struct Buffers(Vec<CubeTensor>);

impl Buffers {
    /// The buffers of `floats` and then of `ints`. `None` unless all are on one GPU, and laid out so that they can be
    /// read with no kernel.
    pub fn of<const D: usize>(floats: &[Tensor<D>], ints: &[Tensor<2, Int>]) -> Option<Self> {
        let floats = floats.iter().map(|tensor| {
            let fused = tensor.clone().try_into_primitive::<Cube>().ok()?;
            Some(fused.client.clone().resolve_tensor_float::<CubeBackend>(fused))
        });
        let ints = ints.iter().map(|tensor| {
            let fused = tensor.clone().try_into_primitive::<Cube>().ok()?;
            Some(fused.client.clone().resolve_tensor_int::<CubeBackend>(fused))
        });
        let all: Vec<CubeTensor> = floats.chain(ints).collect::<Option<_>>()?;
        let device = &all.first()?.device;
        let readable = |it: &CubeTensor| {
            it.device == *device
                && it.shape().num_elements() > 0
                && device.can_read_tensor(&it.shape(), it.meta.strides())
        };
        all.iter().all(readable).then_some(Self(all))
    }

    /// Writes `values` into the first buffer, whose tensor must be flat and of that size.
    pub fn write(&self, values: TensorData) {
        self.0[0].client.write(&self.0[0].handle, values.into_bytes());
    }

    pub fn read(&self) -> Result<Vec<TensorData>, String> {
        let describe = |it: &CubeTensor| {
            CopyDescriptor::new(it.handle.clone().binding(), it.shape(), it.meta.strides().clone(), it.dtype.size())
        };
        let read = self.0[0].client.read_tensor(self.0.iter().map(describe).collect());
        let read = read.map_err(|error| error.to_string())?;
        Ok(read
            .into_iter()
            .zip(&self.0)
            .map(|(bytes, it)| TensorData::from_bytes(bytes, it.shape(), it.dtype))
            .collect())
    }
}

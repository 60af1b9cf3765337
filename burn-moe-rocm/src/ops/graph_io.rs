//! How activations get from the host into a captured graph, and out of one.

use burn::tensor::{DType, Device, Int, Tensor, TensorData, Transaction};

use super::cache::copy_region;
use crate::error::require;
use crate::extension::Region;
#[cfg(feature = "gpu")]
use crate::gpu::buffers::Buffers;
use crate::{Error, Op, Result, device_name};

/// Activations that can be replaced in their own buffer, as [`Ids`](crate::Ids) can.
#[derive(Debug)]
pub struct GraphInput {
    /// The activations, flat so that no backend pads their rows.
    values: Tensor<1>,
    shape: [usize; 2],
    #[cfg(feature = "gpu")]
    buffer: Option<Buffers>,
}

impl GraphInput {
    /// A graph input of this shape and dtype on `device`, filled with zeros.
    pub fn new(shape: [usize; 2], dtype: DType, device: &Device) -> Self {
        let values = Tensor::zeros([shape[0] * shape[1]], (device, dtype));
        Self {
            #[cfg(feature = "gpu")]
            buffer: Buffers::of(std::slice::from_ref(&values), &[]),
            values,
            shape,
        }
    }

    /// The activations as a tensor. On a GPU, this tensor also sees every later [`overwrite`](Self::overwrite), as may
    /// an op on it that has not been waited for.
    pub fn tensor(&self) -> Tensor<2> {
        self.values.clone().reshape(self.shape)
    }

    /// Its shape and dtype.
    pub fn form(&self) -> ([usize; 2], DType) {
        (self.shape, self.values.dtype())
    }

    /// Replaces the values with others of the same shape and dtype.
    pub fn overwrite(&mut self, source: TensorData) -> Result<()> {
        let (found, expected) = ((&source.shape()[..], source.dtype()), (&self.shape[..], self.values.dtype()));
        require!(Op::Copy, found == expected, "values of {found:?} cannot replace those of {expected:?}");
        #[cfg(feature = "gpu")]
        if let Some(buffer) = &self.buffer {
            buffer.write(source);
            return Ok(());
        }
        let dtype = source.dtype();
        let length = self.values.dims();
        let flat = TensorData::from_bytes(source.into_bytes(), length, dtype);
        self.values = Tensor::from_data(flat, (&self.values.device(), dtype));
        Ok(())
    }

    /// Writes the rows of `source`, which is on the same device, over its own from `first` on, `step` apart.
    pub fn overwrite_rows(&mut self, source: Tensor<2>, first: usize, step: usize) -> Result<()> {
        let ([count, length], [rows, width]) = (source.dims(), self.shape);
        let fits =
            count > 0 && length == width && first + (count - 1) * step < rows && source.dtype() == self.values.dtype();
        require!(Op::Copy, fits, "{count} rows of {length} from row {first} on do not fit {:?}", self.shape);
        let region = Region { count, length, from: [0, length], to: [first * length, step * length] };
        copy_region(&mut self.values, Some(&source.flatten(0, 1)), region)
    }
}

/// Some tensors of one device that are read together, as often as a graph has written them again.
#[derive(Debug)]
pub struct GraphOutput {
    floats: Vec<Tensor<2>>,
    ints: Vec<Tensor<2, Int>>,
    #[cfg(feature = "gpu")]
    buffers: Option<Buffers>,
}

impl GraphOutput {
    /// A graph output of these tensors. It finds their buffers now, which is the slow part of a read.
    pub fn new(floats: Vec<Tensor<2>>, ints: Vec<Tensor<2, Int>>) -> Self {
        Self {
            #[cfg(feature = "gpu")]
            buffers: Buffers::of(&floats, &ints),
            floats,
            ints,
        }
    }

    /// Reads the float tensors and then the integers, with one wait for the device.
    pub fn read(&self) -> Result<Vec<TensorData>> {
        let mut devices = self.floats.iter().map(Tensor::device).chain(self.ints.iter().map(Tensor::device));
        let Some(device) = devices.next() else { return Ok(Vec::new()) };
        require!(Op::Copy, devices.all(|other| other == device), "a graph output's tensors must be on one device");
        let failed = |cause| Error::Device(format!("{} failed: {cause}", device_name(&device)));
        #[cfg(feature = "gpu")]
        if let Some(buffers) = &self.buffers {
            return buffers.read().map_err(failed);
        }
        let all = self.floats.iter().cloned().fold(Transaction::default(), Transaction::register);
        self.ints.iter().cloned().fold(all, Transaction::register).try_execute().map_err(|it| failed(it.to_string()))
    }
}

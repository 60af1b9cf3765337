//! What every launch needs.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl_runtime::memory_management::ManagedMemoryHandle;

use super::ahead::stand_in;

/// Values that kernels load and store together: 128 bits of a half-precision type.
pub const CHUNK: usize = 8;
pub type Chunk<E> = Vector<E, Const<8>>;
/// 128 bits of anything. Kernels declare every buffer as floats, and use only the bits of these.
pub type Words = Vector<f32, Const<4>>;

/// Threads in a workgroup of an element-wise kernel.
pub const THREADS: usize = 256;

pub fn element(dtype: DType) -> ElemType {
    dtype_to_storage_type(dtype)
}

/// The client that launches kernels on the device of `like`: its own, or its stand-in during a dry run.
pub fn client(like: &CubeTensor) -> Client {
    stand_in(&like.device).unwrap_or_else(|| like.client.clone())
}

pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    let mut tensor = tensor.clone();
    if let Some(stand_in) = stand_in(&tensor.device) {
        // A client refuses the buffers of another. The stand-in needs none, and would keep them from being reused.
        tensor.handle.memory = ManagedMemoryHandle::new();
        tensor.handle.service = stand_in.service_id();
    }
    tensor.into_buffer_arg()
}

/// A new tensor on the device of `like`, with no padding and nothing written.
pub fn empty(like: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(like.client.clone(), like.device.clone(), shape.into(), dtype)
}

/// The widest vector, up to a chunk, that divides `length`.
pub fn vector_width(length: usize) -> usize {
    1 << length.trailing_zeros().min(CHUNK.ilog2())
}

/// A grid of at least `workgroups` workgroups, within every device's limit for an axis. Kernels number them by
/// `CUBE_POS` and must skip the few extra.
pub fn grid(workgroups: usize) -> CubeCount {
    let rows = workgroups.div_ceil(u16::MAX.into());
    CubeCount::Static(workgroups.div_ceil(rows) as u32, rows as u32, 1)
}

/// A workgroup of whole planes, with `UNIT_POS_X` the lane and `UNIT_POS_Y` the plane.
pub fn planes(plane: usize, count: usize) -> CubeDim {
    CubeDim::new_2d(plane as u32, count as u32)
}

/// 32-bit indices, unless a tensor comes near enough to their limit for a rounded-up grid to pass it.
pub fn addresses<'a>(tensors: impl IntoIterator<Item = &'a CubeTensor>) -> AddressType {
    let elements = tensors.into_iter().map(|tensor| tensor.handle.size() as usize / tensor.dtype.size());
    AddressType::from_len_signed(elements.max().unwrap_or(0))
}

/// Registers for values that are loaded under one branch and converted under another. `Array::new` alone starts them
/// as a constant, and CubeCL's SPIR-V compiler panics when it tries to convert that.
#[cube]
pub fn chunks<E: Float>(#[comptime] count: usize) -> Array<Chunk<E>> {
    let mut all = Array::<Chunk<E>>::new(count);
    #[unroll]
    for i in 0..count {
        all[i] = Chunk::<E>::new(E::from_int(0));
    }
    all
}

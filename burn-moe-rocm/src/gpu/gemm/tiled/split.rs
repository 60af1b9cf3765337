//! Split-K. A dense product of few tokens has too few tiles to fill a device, so several workgroups each take a part of
//! a tile's depth. They leave F32 sums, which a second kernel adds in order.

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::gpu::early::await_inputs;
use crate::gpu::launch::{THREADS, buffer, client, element, grid, vector_width};

/// Adds up `parts`, `[splits, routes, rows]`, into `out`.
pub fn add_up(parts: &CubeTensor, out: &CubeTensor) {
    let vector = vector_width(out.shape()[1]).min(4);
    let vectors = out.shape().num_elements() / vector;
    // SAFETY: each thread is checked against the output's length, which each split has too.
    unsafe {
        add_splits_early::launch_unchecked(
            &client(out),
            grid(vectors.div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            vector,
            buffer(parts),
            buffer(out),
            vectors,
            parts.shape()[0],
            element(out.dtype),
        );
    }
}

#[cube(launch_unchecked)]
fn add_splits_early<F: Float, N: Size>(
    parts: &[Vector<f32, N>],
    out: &mut [Vector<F, N>],
    vectors: usize,
    #[comptime] splits: usize,
    #[define(F)] _dtype: ElemType,
) {
    await_inputs();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index < vectors {
        let mut sum = parts[index];
        #[unroll]
        for split in 1..splits {
            sum += parts[split * vectors + index];
        }
        out[index] = Vector::<F, N>::cast_from(sum);
    }
}

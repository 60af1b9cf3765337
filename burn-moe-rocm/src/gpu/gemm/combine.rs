//! Adds up each token's routes after the tiled schedule, in F32 and in rank order.

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::gpu::early::await_inputs;
use crate::gpu::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use crate::gpu::rounding::round;

/// A shared expert's contiguous `[tokens, width]` result, and the `[tokens, 1]` logits of its gate.
pub struct Addend {
    pub values: CubeTensor,
    pub gate: Option<CubeTensor>,
}

/// The shared expert's term, `r(addend[at] · sigmoid(gate[token]))`, where `r` rounds to `F`. Without a gate the addend
/// is not scaled. It is added to the rounded sum of the routes.
#[cube]
pub fn addend_term<F: Float>(addend: &[F], gate: &ComptimeOption<Box<[F]>>, at: usize, token: usize) -> f32 {
    let mut value = f32::cast_from(addend[at]);
    #[comptime]
    if let ComptimeOption::Some(gate) = gate {
        value = round::<F>(value * (1.0 / (1.0 + (-f32::cast_from(gate[token])).exp())));
    }
    value
}

/// Sums each token's routes and any shared expert, from contiguous `[tokens · top_k, width]` to `[tokens, width]`.
pub fn launch(routes: CubeTensor, top_k: usize, addend: Option<&Addend>) -> CubeTensor {
    let [count, width] = routes.shape().dims();
    let out = empty(&routes, [count / top_k, width], routes.dtype);
    let vector = vector_width(width);
    let vectors = count / top_k * width / vector;
    // SAFETY: each thread is checked against the output's length, and reads its own token's rows.
    unsafe {
        combine_early::launch_unchecked(
            &client(&routes),
            grid(vectors.div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&routes]),
            vector,
            buffer(&routes),
            addend.map(|addend| buffer(&addend.values)).into(),
            addend.and_then(|addend| addend.gate.as_ref()).map(buffer).into(),
            buffer(&out),
            vectors,
            top_k,
            width / vector,
            element(routes.dtype),
        );
    }
    out
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn combine_early<F: Float, N: Size>(
    routes: &[Vector<F, N>],
    addend: ComptimeOption<Box<[F]>>,
    gate: ComptimeOption<Box<[F]>>,
    out: &mut [Vector<F, N>],
    vectors: usize,
    #[comptime] top_k: usize,
    #[comptime] row: usize,
    #[define(F)] _dtype: ElemType,
) {
    await_inputs();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index < vectors {
        let first = index / row * top_k * row + index % row;
        let mut sum = Vector::<f32, N>::new(0.0);
        #[unroll]
        for rank in 0..top_k {
            sum += Vector::<f32, N>::cast_from(routes[first + rank * row]);
        }
        #[comptime]
        if let ComptimeOption::Some(addend) = &addend {
            #[unroll]
            for i in 0..N::value() {
                let term = addend_term::<F>(addend, &gate, index * N::value() + i, index / row);
                sum.insert(i, round::<F>(sum.extract(i)) + term);
            }
        }
        out[index] = Vector::<F, N>::cast_from(sum);
    }
}

//! SwiGLU by itself, and its derivative. Each row of the pre-activation is a gate and then an up of equal widths.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::gemm::swiglu;
use super::hardware::Hardware;
use super::launch::{THREADS, addresses, buffer, client, element, empty, grid, planes, vector_width};
use super::sums::team_sum;

/// From `[rows, 2·width]` to `[rows, width]`.
pub fn forward(x: CubeTensor) -> CubeTensor {
    let x = into_contiguous(x);
    let (rows, width) = (x.shape()[0], x.shape()[1] / 2);
    let (out, vector) = (empty(&x, [rows, width], x.dtype), vector_width(width));
    let vectors = rows * width / vector;
    // SAFETY: each thread is checked against the output's length, and reads its own row.
    unsafe {
        swiglu_forward::launch_unchecked(
            &client(&x),
            grid(vectors.div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&x]),
            vector,
            buffer(&x),
            buffer(&out),
            vectors,
            width / vector,
            element(x.dtype),
        );
    }
    out
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn swiglu_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    vectors: usize,
    #[comptime] row: usize,
    #[define(F)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index < vectors {
        let at = index + index / row * row;
        let mut values = Vector::<f32, N>::cast_from(x[at]);
        let up = Vector::<f32, N>::cast_from(x[at + row]);
        #[unroll]
        for i in 0..N::value() {
            values.insert(i, swiglu::<F>(values.extract(i), up.extract(i)));
        }
        out[index] = Vector::<F, N>::cast_from(values);
    }
}

/// See [`MoeOps::swiglu_backward`](crate::extension::MoeOps::swiglu_backward). A plane takes a row.
pub fn backward(x: CubeTensor, upstream: CubeTensor, weights: CubeTensor) -> (CubeTensor, CubeTensor, CubeTensor) {
    let [x, upstream, weights] = [x, upstream, weights].map(into_contiguous);
    let ([rows, width], plane) = (upstream.shape().dims(), Hardware::of(&x).plane);
    let (of_x, weighted) = (empty(&x, x.shape(), x.dtype), empty(&x, [rows, width], x.dtype));
    let (of_weights, vector) = (empty(&x, weights.shape(), DType::F32), vector_width(width));
    // SAFETY: a plane past the last row reads that one and writes nothing, and lanes stop at the row's end.
    unsafe {
        swiglu_backward::launch_unchecked(
            &client(&x),
            grid(rows.div_ceil(THREADS / plane)),
            planes(plane, THREADS / plane),
            addresses([&x]),
            vector,
            buffer(&x),
            buffer(&upstream),
            buffer(&weights),
            buffer(&of_x),
            buffer(&weighted),
            buffer(&of_weights),
            rows,
            width / vector,
            plane,
            element(x.dtype),
        );
    }
    (of_x, weighted, of_weights)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn swiglu_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    upstream: &[Vector<F, N>],
    weights: &[f32],
    of_x: &mut [Vector<F, N>],
    weighted: &mut [Vector<F, N>],
    of_weights: &mut [f32],
    rows: usize,
    #[comptime] vectors: usize,
    #[comptime] plane: usize,
    #[define(F)] _dtype: ElemType,
) {
    let row = CUBE_POS * comptime!(THREADS / plane) + UNIT_POS_Y as usize;
    let mut sum = 0.0f32;
    if row < rows {
        let weight = weights[row];
        for column in range_stepped(UNIT_POS_X as usize, vectors, plane) {
            let (at, gate_at) = (row * vectors + column, 2 * row * vectors + column);
            let mut gate = Vector::<f32, N>::cast_from(x[gate_at]);
            let mut up = Vector::<f32, N>::cast_from(x[gate_at + vectors]);
            let mut values = Vector::<f32, N>::cast_from(upstream[at]);
            #[unroll]
            for i in 0..N::value() {
                let (g, u, p) = (gate.extract(i), up.extract(i), values.extract(i));
                let sigmoid = 1.0 / (1.0 + (-g).exp());
                let silu = g * sigmoid;
                sum = fma(p, silu * u, sum);
                gate.insert(i, weight * p * u * (sigmoid + silu * (1.0 - sigmoid)));
                up.insert(i, weight * p * silu);
                values.insert(i, weight * silu * u);
            }
            of_x[gate_at] = Vector::<F, N>::cast_from(gate);
            of_x[gate_at + vectors] = Vector::<F, N>::cast_from(up);
            weighted[at] = Vector::<F, N>::cast_from(values);
        }
    }
    let total = team_sum(sum, plane);
    if UNIT_POS_X == 0 && row < rows {
        of_weights[row] = total;
    }
}

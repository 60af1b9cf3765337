//! Cuts every head in two: `[tokens, heads·(first + second)]` becomes `[tokens, heads, first]` and
//! `[tokens, heads, second]`.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};

pub fn launch(x: CubeTensor, widths @ [first, second]: [usize; 2]) -> (CubeTensor, CubeTensor) {
    let x = into_contiguous(x);
    let vector = vector_width(first | second);
    let [tokens, width] = x.shape().dims();
    let [left, right] = widths.map(|part| empty(&x, [tokens, width / (first + second), part], x.dtype));
    let vectors = tokens * width / vector;
    // SAFETY: each thread is checked against the input's length, and the outputs add up to it.
    unsafe {
        split_heads::launch_unchecked(
            &client(&x),
            grid(vectors.div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&x]),
            vector,
            buffer(&x),
            buffer(&left),
            buffer(&right),
            vectors,
            first / vector,
            second / vector,
            element(x.dtype),
        );
    }
    (left, right)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn split_heads<F: Float, N: Size>(
    x: &[Vector<F, N>],
    left: &mut [Vector<F, N>],
    right: &mut [Vector<F, N>],
    vectors: usize,
    #[comptime] first: usize,
    #[comptime] second: usize,
    #[define(F)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index < vectors {
        let (head, column) = (index / (first + second), index % (first + second));
        if column < first {
            left[head * first + column] = x[index];
        } else {
            right[head * second + column - first] = x[index];
        }
    }
}

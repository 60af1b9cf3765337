//! Vulkan's cooperative matrices, and the rounding of activations to the F16 that they multiply.
//!
//! Vulkan does not say which lane holds which element of a matrix, so operands and results pass through memory. Nor
//! does it say how wide a kernel's subgroups will be. A workgroup therefore has as many *workers* as it would have
//! subgroups of the widest kind. If the driver chooses narrower ones, the extra subgroups only help to load.
//!
//! F16 ends at 65,504, which activations pass. So they are first scaled by a power of two, which loses nothing, and
//! the F32 sums are scaled back.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::decode::fetch_row;
use super::launch::{CHUNK, Chunk, THREADS, addresses, buffer, client, element, empty, grid, planes};
use super::stored::{Stored, View};
use super::sums::team_max;

/// The matrices that a driver multiplies: fragments of F16, with F32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// Rows and columns of a fragment: 16 on GPUs, and 8 on lavapipe.
    pub side: usize,
    /// Lanes in the widest subgroup that the driver may choose.
    pub widest: usize,
}

impl Matrices {
    /// The subgroups that multiply in a workgroup of `threads` threads. Subgroups of under 32 lanes take a share as
    /// large as one of 32 would.
    pub fn workers(&self, threads: usize) -> usize {
        threads / self.widest.max(32)
    }
}

/// A fragment of sums that are all zero.
#[cube]
pub fn zero_sums(#[comptime] side: usize) -> Matrix<f32> {
    Matrix::<f32>::from_value(MatrixIdent::Accumulator, side, side, side, MatrixLayout::Undefined, 0.0f32)
}

/// The left operand of a product: the fragment that starts at `source[at]`, whose rows are `pitch` of the
/// source's scalars apart.
#[cube]
pub fn left<V: CubePrimitive>(
    source: &[V],
    at: usize,
    #[comptime] pitch: usize,
    #[comptime] side: usize,
) -> Matrix<f16> {
    // SAFETY: the load sets every element.
    let mut fragment =
        unsafe { Matrix::<f16>::uninitialized(MatrixIdent::A, side, side, side, MatrixLayout::RowMajor) };
    cmma::load(&mut fragment, &source[at..at + 1], comptime!(pitch as u32).runtime());
    fragment
}

/// The right operand of a product, from a fragment as for [`left`]. It is `transposed` if its rows run along the depth,
/// as those of weights and keys do.
#[cube]
pub fn right<V: CubePrimitive>(
    source: &[V],
    at: usize,
    #[comptime] pitch: usize,
    #[comptime] transposed: bool,
    #[comptime] side: usize,
) -> Matrix<f16> {
    let layout = comptime!(if transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor });
    // SAFETY: the load sets every element.
    let mut fragment = unsafe { Matrix::<f16>::uninitialized(MatrixIdent::B, side, side, side, layout) };
    cmma::load(&mut fragment, &source[at..at + 1], comptime!(pitch as u32).runtime());
    fragment
}

/// Writes a fragment of sums from `target[at]` on, in rows that are `pitch` of the target's scalars apart.
#[cube]
pub fn store<V: CubePrimitive>(target: &mut [V], at: usize, sums: &Matrix<f32>, #[comptime] pitch: usize) {
    cmma::store(&mut target[at..at + 1], sums, comptime!(pitch as u32).runtime(), MatrixLayout::RowMajor);
}

/// The larger of `largest` and the biased exponents of the finite `values`.
#[cube]
pub fn largest_exponent(values: Chunk<f32>, largest: u32) -> u32 {
    let mut found = largest;
    #[unroll]
    for i in 0..CHUNK {
        let exponent = (u32::reinterpret(values.extract(i)) >> 23) & 255;
        found = max(found, select(exponent < 255, exponent, 0u32));
    }
    found
}

/// The power of two that brings values with that largest exponent to just under 2¹⁵, and its inverse.
#[cube]
pub fn scaling(exponent: u32) -> (f32, f32) {
    // Both stay normal numbers.
    let exponent = min(max(exponent, 15u32), 254u32);
    (f32::reinterpret((268u32 - exponent) << 23), f32::reinterpret((exponent - 14) << 23))
}

/// Activations as operands of cooperative matrices.
#[derive(Clone)]
pub struct ScaledRows {
    /// `[rows, depth]` in F16, contiguous, with the depth padded by zeros to whole chunks.
    pub values: CubeTensor,
    /// `[rows]` in F32: what each row of `values` must be multiplied by.
    pub scales: CubeTensor,
}

impl ScaledRows {
    /// `spare` unwritten rows follow those of `x`, for fragments that reach past its end.
    pub fn new(x: &Stored, spare: usize, plane: usize) -> Self {
        let rows = x.tensor.shape()[0];
        let values = empty(&x.tensor, [rows + spare, x.view.chunks() * CHUNK], DType::F16);
        let scales = empty(&x.tensor, [rows], DType::F32);
        // SAFETY: each plane is checked against the number of rows, and each chunk against a row's.
        unsafe {
            scale_rows::launch_unchecked(
                &client(&x.tensor),
                grid(rows.div_ceil(THREADS / plane)),
                planes(plane, THREADS / plane),
                addresses([&x.tensor, &values]),
                x.view.width(1),
                buffer(&x.tensor),
                buffer(&values),
                buffer(&scales),
                rows,
                x.view,
                plane,
                element(x.tensor.dtype),
            );
        }
        Self { values, scales }
    }
}

/// Scales each row of `x` by a power of two and rounds it to F16, with a plane for each row.
#[cube(launch_unchecked, address_type = "dynamic")]
fn scale_rows<F: Float, N: Size>(
    x: &[Vector<F, N>],
    values: &mut [Chunk<f16>],
    scales: &mut [f32],
    rows: usize,
    #[comptime] view: View,
    #[comptime] plane: usize,
    #[define(F)] _dtype: ElemType,
) {
    let row = CUBE_POS * comptime!(THREADS / plane) + UNIT_POS_Y as usize;
    if row >= rows {
        terminate!();
    }
    let start = row * view.row_stride;
    let chunks = comptime!(view.chunks());
    let mut largest = 0u32;
    for chunk in range_stepped(UNIT_POS_X as usize, chunks, plane) {
        largest = largest_exponent(Chunk::<f32>::cast_from(fetch_row::<F, N>(x, start, chunk, view)), largest);
    }
    let (factor, inverse) = scaling(team_max::<u32>(largest, plane));
    for chunk in range_stepped(UNIT_POS_X as usize, chunks, plane) {
        let wide = Chunk::<f32>::cast_from(fetch_row::<F, N>(x, start, chunk, view));
        values[row * chunks + chunk] = Chunk::<f16>::cast_from(wide * Chunk::<f32>::new(factor));
    }
    if UNIT_POS_X == 0 {
        scales[row] = inverse;
    }
}

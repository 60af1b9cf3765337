//! The GEMV kernel for unquantised matrices: a few F32 vectors times one stored matrix, on one thread.

use burn::tensor::DType;
use pulp::{Simd, WithSimd};

use super::decode::{Bf16, Decoder, F16, F32, Rounded};
use super::matrix::Matrix;
use super::streams::side_by_side;
use crate::pages::prefetch;

/// Weight vectors decoded together. Each is then multiplied by several inputs while in a register.
const BLOCK: usize = 4;
/// Bytes between what is read and what is prefetched. With several streams, more is slower.
const AHEAD: usize = 256;

/// `out[t][row] = x[t] · matrix[row]`, accumulated in F32.
pub fn product(x: &[&[f32]], matrix: Matrix, out: &mut [&mut [f32]]) {
    match (matrix.stored, matrix.dtype) {
        (DType::F16, DType::BF16) => run::<Rounded<F16, Bf16>>(x, matrix, out),
        (DType::F16, _) => run::<F16>(x, matrix, out),
        (DType::BF16, DType::F16) => run::<Rounded<Bf16, F16>>(x, matrix, out),
        (DType::BF16, _) => run::<Bf16>(x, matrix, out),
        (_, DType::F16) => run::<Rounded<F32, F16>>(x, matrix, out),
        (_, DType::BF16) => run::<Rounded<F32, Bf16>>(x, matrix, out),
        _ => run::<F32>(x, matrix, out),
    }
}

fn run<D: Decoder>(x: &[&[f32]], matrix: Matrix, out: &mut [&mut [f32]]) {
    let words = &bytemuck::cast_slice(matrix.bytes)[matrix.start..];
    crate::instructions::best().dispatch(Product::<D> { x, words, matrix, out });
}

struct Product<'a, 'b, D: Decoder> {
    x: &'a [&'a [f32]],
    words: &'a [D::Word],
    matrix: Matrix<'a>,
    out: &'a mut [&'b mut [f32]],
}

// Everything below must be inlined into `with_simd`, which alone is compiled for the chosen instruction
// set. Closures are not reliably inlined, hence the plain loops.
#[expect(clippy::needless_range_loop)]
impl<D: Decoder> Product<'_, '_, D> {
    /// Multiplies the inputs `first..first + T` by every row.
    #[inline(always)]
    fn inputs<S: Simd, const T: usize>(&mut self, simd: S, first: usize) {
        let mut x: [&[f32]; T] = [&[]; T];
        for t in 0..T {
            x[t] = &self.x[first + t][..self.matrix.depth];
        }
        if self.matrix.depth_stride == 1 {
            for rows in side_by_side(self.matrix.rows) {
                self.along_rows(simd, x, first, rows);
            }
        } else {
            for row in (0..self.matrix.rows).step_by(BLOCK * S::F32_LANES) {
                self.across_rows(simd, x, first, row);
            }
        }
    }

    /// The GEMV for `[out, in]` storage: lanes run along the depth, and are added up at the end.
    #[inline(always)]
    fn along_rows<S: Simd, const T: usize>(&mut self, simd: S, x: [&[f32]; T], first: usize, rows: [usize; BLOCK]) {
        let Matrix { depth, row_stride, .. } = self.matrix;
        let lanes = S::F32_LANES;
        let mut stored: [&[D::Word]; BLOCK] = [&[]; BLOCK];
        for r in 0..BLOCK {
            stored[r] = &self.words[rows[r] * row_stride..][..depth];
        }
        let mut sums = [[simd.splat_f32s(0.0); BLOCK]; T];
        let mut weights = [simd.splat_f32s(0.0); BLOCK];
        // The tail comes first. After the loop, its calls would keep the sums out of registers.
        let whole = depth / lanes * lanes;
        if whole < depth {
            let mut inputs = [simd.splat_f32s(0.0); T];
            for r in 0..BLOCK {
                weights[r] = D::decode_partial(simd, &stored[r][whole..]);
            }
            for t in 0..T {
                inputs[t] = F32::decode_partial(simd, &x[t][whole..]);
            }
            for t in 0..T {
                accumulate(simd, &mut sums[t], inputs[t], &weights);
            }
        }
        for step in 0..depth / lanes {
            let range = step * lanes..(step + 1) * lanes;
            for r in 0..BLOCK {
                if T == 1 {
                    prefetch(stored[r], range.start + AHEAD / size_of::<D::Word>(), lanes);
                }
                // SAFETY: the range ends within the depth, which is the length of every row.
                weights[r] = D::decode(simd, unsafe { stored[r].get_unchecked(range.clone()) });
            }
            for t in 0..T {
                // SAFETY: `inputs` cuts every input to the depth too.
                let input = F32::decode(simd, unsafe { x[t].get_unchecked(range.clone()) });
                accumulate(simd, &mut sums[t], input, &weights);
            }
        }
        let mut totals = [[0.0; BLOCK]; T];
        for t in 0..T {
            for r in 0..BLOCK {
                totals[t][r] = simd.reduce_sum_f32s(sums[t][r]);
            }
        }
        for (out, totals) in self.out[first..].iter_mut().zip(&totals) {
            rows.iter().zip(totals).for_each(|(&row, &total)| out[row] = total);
        }
    }

    /// The GEMV for `[in, out]` storage: each lane is one output.
    #[inline(always)]
    fn across_rows<S: Simd, const T: usize>(&mut self, simd: S, x: [&[f32]; T], first: usize, row: usize) {
        let Matrix { rows, depth, depth_stride, .. } = self.matrix;
        let lanes = S::F32_LANES;
        let count = (rows - row).min(BLOCK * lanes);
        let mut sums = [[simd.splat_f32s(0.0); BLOCK]; T];
        let mut weights = [simd.splat_f32s(0.0); BLOCK];
        for k in 0..depth {
            let stored = &self.words[k * depth_stride + row..][..count];
            for r in 0..BLOCK {
                if (r + 1) * lanes <= count {
                    weights[r] = D::decode(simd, &stored[r * lanes..][..lanes]);
                } else if r * lanes < count {
                    weights[r] = D::decode_partial(simd, &stored[r * lanes..]);
                }
            }
            for t in 0..T {
                accumulate(simd, &mut sums[t], simd.splat_f32s(x[t][k]), &weights);
            }
        }
        for t in 0..T {
            let sums = sums[t];
            self.out[first + t][row..row + count].copy_from_slice(&bytemuck::cast_slice(&sums)[..count]);
        }
    }
}

#[inline(always)]
fn accumulate<S: Simd>(simd: S, sums: &mut [S::f32s; BLOCK], x: S::f32s, weights: &[S::f32s; BLOCK]) {
    for (sum, &weight) in sums.iter_mut().zip(weights) {
        *sum = simd.mul_add_e_f32s(x, weight, *sum);
    }
}

impl<D: Decoder> WithSimd for Product<'_, '_, D> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let mut first = 0;
        // Five inputs take 20 accumulators, which AVX2's 16 registers cannot hold.
        while S::REGISTER_COUNT >= 32 && first + 5 <= self.x.len() {
            self.inputs::<S, 5>(simd, first);
            first += 5;
        }
        if S::REGISTER_COUNT >= 32 && first + 3 <= self.x.len() {
            self.inputs::<S, 3>(simd, first);
            first += 3;
        }
        while first + 2 <= self.x.len() {
            self.inputs::<S, 2>(simd, first);
            first += 2;
        }
        if first < self.x.len() {
            self.inputs::<S, 1>(simd, first);
        }
    }
}

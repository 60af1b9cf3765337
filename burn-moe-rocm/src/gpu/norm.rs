//! RMS norm, with the residual connection before it. A row is read once and held in registers.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::early::{prefetch, start_next, wait};
use super::hardware::Hardware;
use super::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use super::rounding::widen;
use super::split::spaced_rows;
use super::sums::{element_sum, team_sum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Plan {
    width: usize,
    /// Vectors in a row.
    vectors: usize,
    /// Vectors from one row of `x` to the next.
    pitch: usize,
    /// Lanes that add up their squares together: a plane, or fewer if a row is shorter.
    team: usize,
    /// Teams that share a row.
    parts: usize,
    /// Rows in a workgroup.
    rows: usize,
}

/// Returns `sum = x + scale · branch` (just `x` without a branch), and the RMS norm of `sum` times the SiLU of any
/// gate. Both are `[rows, width]` in the dtype of `x`.
pub fn launch(
    x: CubeTensor,
    branch: Option<(CubeTensor, f32)>,
    gate: Option<CubeTensor>,
    gain: CubeTensor,
    epsilon: f32,
) -> (CubeTensor, CubeTensor) {
    let ((x, pitch), gain) = (spaced_rows(x), into_contiguous(gain));
    let [rows, width] = x.shape().dims();
    let (branch, branch_scale) = branch.map(|(branch, scale)| (into_contiguous(branch), scale)).unzip();
    let (sum, out) = (branch.as_ref().map(|_| empty(&x, x.shape(), x.dtype)), empty(&x, x.shape(), x.dtype));
    let vectors = width / vector_width(width);
    let team = Hardware::of(&x).plane.min(vectors.next_power_of_two());
    let parts = vectors.div_ceil(team).next_power_of_two().min(THREADS / team);
    let plan = Plan { width, vectors, pitch: pitch / vector_width(width), team, parts, rows: THREADS / team / parts };
    // SAFETY: reads clamp their row and vector, and writes check both.
    unsafe {
        rms_norm_early::launch_unchecked(
            &client(&x),
            grid(rows.div_ceil(plan.rows)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&x]),
            vector_width(width),
            buffer(&x),
            branch.as_ref().map(buffer).into(),
            gate.map(into_contiguous).as_ref().map(buffer).into(),
            buffer(&gain),
            sum.as_ref().map(buffer).into(),
            buffer(&out),
            rows,
            branch_scale.unwrap_or(0.0),
            epsilon,
            plan,
            element(x.dtype),
        );
    }
    (sum.unwrap_or(x), out)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn rms_norm_early<F: Float, N: Size>(
    x: &[Vector<F, N>],
    branch: ComptimeOption<&[Vector<F, N>]>,
    gate: ComptimeOption<&[Vector<F, N>]>,
    gain: &[Vector<f32, N>],
    mut sum: ComptimeOption<&mut [Vector<F, N>]>,
    out: &mut [Vector<F, N>],
    rows: usize,
    branch_scale: f32,
    epsilon: f32,
    #[comptime] plan: Plan,
    #[define(F)] _dtype: ElemType,
) {
    let own_team = UNIT_POS as usize / plan.team;
    let own_row = own_team / plan.parts;
    let row = CUBE_POS * plan.rows + own_row;
    let start = min(row, rows - 1) * plan.vectors;
    let stride = comptime!(plan.parts * plan.team);
    let first = UNIT_POS as usize % stride;
    let steps = comptime!(plan.vectors.div_ceil(stride));

    prefetch(gain, min(first, plan.vectors - 1));
    start_next();
    wait();

    let mut values = Array::<Vector<F, N>>::new(steps);
    let mut gains = Array::<Vector<f32, N>>::new(steps);
    let mut gates = Array::<Vector<F, N>>::new(steps);
    let mut squares = 0.0f32;
    #[unroll]
    for step in 0..steps {
        let index = min(first + step * stride, plan.vectors - 1);
        gains[step] = gain[index];
        values[step] = x[min(row, rows - 1) * plan.pitch + index];
        #[comptime]
        if let ComptimeOption::Some(gate) = &gate {
            gates[step] = gate[start + index];
        }
        #[comptime]
        if let ComptimeOption::Some(branch) = &branch {
            let added = Vector::<f32, N>::cast_from(branch[start + index]) * Vector::<f32, N>::new(branch_scale);
            values[step] = Vector::<F, N>::cast_from(Vector::<f32, N>::cast_from(values[step]) + added);
        }
        let wide = widen::<F, N>(values[step]);
        squares += select(first + step * stride < plan.vectors, element_sum::<N>(wide * wide), 0.0f32);
    }

    squares = team_sum(squares, plan.team);
    if comptime!(plan.parts > 1) {
        let mut parts = Shared::<[f32]>::new_slice(comptime!(plan.rows * plan.parts));
        if UNIT_POS as usize % plan.team == 0 {
            parts[own_team] = squares;
        }
        sync_cube();
        squares = 0.0;
        #[unroll]
        for part in 0..plan.parts {
            squares += parts[own_row * plan.parts + part];
        }
    }

    let factor = Vector::<f32, N>::new(1.0 / (squares / comptime!(plan.width) as f32 + epsilon).sqrt());
    #[unroll]
    for step in 0..steps {
        let index = first + step * stride;
        if row < rows && index < plan.vectors {
            let mut normed = Vector::<F, N>::cast_from(widen::<F, N>(values[step]) * factor * gains[step]);
            if comptime!(gate.is_some()) {
                let (wide, gate) = (widen::<F, N>(normed), Vector::<f32, N>::cast_from(gates[step]));
                normed = Vector::<F, N>::cast_from(wide * gate / (Vector::<f32, N>::new(1.0) + (-gate).exp()));
            }
            out[start + index] = normed;
            #[comptime]
            if let ComptimeOption::Some(sum) = &mut sum {
                sum[start + index] = values[step];
            }
        }
    }
}

//! A copy into an existing buffer.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{THREADS, addresses, buffer, client, element, grid, vector_width};
use crate::extension::Region;

/// Copies `region` into `target`. Both tensors are flat, and have one dtype. Without a source, the copy is within the
/// target.
pub fn launch(target: CubeTensor, source: Option<&CubeTensor>, region: Region) -> CubeTensor {
    let Region { count, length, from, to } = region;
    let vector = vector_width(length | from[0] | from[1] | to[0] | to[1]);
    let [length, from_start, from_step, to_start, to_step] =
        [length, from[0], from[1], to[0], to[1]].map(|size| size / vector);
    // SAFETY: each thread is checked against the region, which the caller has checked against both tensors.
    unsafe {
        copy_region::launch_unchecked(
            &client(&target),
            grid((count * length).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&target].into_iter().chain(source)),
            vector,
            source.map(buffer).into(),
            buffer(&target),
            count,
            length,
            from_start,
            from_step,
            to_start,
            to_step,
            element(target.dtype),
        );
    }
    target
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn copy_region<E: Numeric, N: Size>(
    source: ComptimeOption<&[Vector<E, N>]>,
    target: &mut [Vector<E, N>],
    count: usize,
    length: usize,
    from_start: usize,
    from_step: usize,
    to_start: usize,
    to_step: usize,
    #[define(E)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let (piece, offset) = (index / length, index % length);
    if piece < count {
        let from = from_start + piece * from_step + offset;
        #[comptime]
        let value = match source {
            ComptimeOption::Some(source) => source[from],
            ComptimeOption::None => target[from],
        };
        target[to_start + piece * to_step + offset] = value;
    }
}

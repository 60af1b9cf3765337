//! Rounding that a compiler cannot leave out.

use cubecl::prelude::*;
use half::f16;

/// Values that have just been rounded to `F`, as F32.
#[cube]
pub fn widen<F: Float, N: Size>(rounded: Vector<F, N>) -> Vector<f32, N> {
    let (dtype, half) = (elem_type_of::<F>(), elem_type_of::<f16>());
    if comptime!(dtype == half) {
        // Vulkan drivers drop a bare pair of conversions. They cannot know that no grid has a third axis.
        let mut wide = Vector::<f32, N>::empty();
        #[unroll]
        for i in 0..N::value() {
            wide.insert(i, f32::cast_from(F::reinterpret(u16::reinterpret(rounded.extract(i)) | CUBE_POS_Z as u16)));
        }
        wide
    } else {
        Vector::<f32, N>::cast_from(rounded)
    }
}

/// Rounds `x` to `F` and widens it to F32 again: the `r` in the ops' formulas.
#[cube]
pub fn round<F: Float>(x: f32) -> f32 {
    widen::<F, Const<1>>(Vector::cast_from(x)).extract(0usize)
}

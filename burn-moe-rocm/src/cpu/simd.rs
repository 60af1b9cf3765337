//! Element-wise steps and reductions over F32 slices.

use burn::tensor::DType;
use pulp::{Simd, WithSimd};

use super::decode::{Bf16, F16, Rounding};

/// A function of two vectors. A trait, since closures would be compiled without the instruction set.
trait Lanewise: Copy {
    fn apply<S: Simd>(self, simd: S, a: S::f32s, b: S::f32s) -> S::f32s;
}

/// `a = f(a, b)`, or `f(a, a)` where there is no `b`.
fn update(a: &mut [f32], b: Option<&[f32]>, f: impl Lanewise) {
    struct Update<'a, F>(&'a mut [f32], Option<&'a [f32]>, F);

    impl<F: Lanewise> WithSimd for Update<'_, F> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(a, b, f) = self;
            let (whole, rest) = S::as_mut_simd_f32s(a);
            let (b_whole, b_rest) = S::as_simd_f32s(b.unwrap_or_default());
            for (index, a) in whole.iter_mut().enumerate() {
                *a = f.apply(simd, *a, *b_whole.get(index).unwrap_or(a));
            }
            if !rest.is_empty() {
                let last = simd.partial_load_f32s(rest);
                let other = if b.is_some() { simd.partial_load_f32s(b_rest) } else { last };
                simd.partial_store_f32s(rest, f.apply(simd, last, other));
            }
        }
    }

    crate::instructions::best().dispatch(Update(a, b, f));
}

/// Defines `fn name(simd, a, b)` with some parameters as a [`Lanewise`] value, and applies it.
macro_rules! update {
    ($a:expr, $b:expr, [$($name:ident: $type:ty),*], |$simd:ident, $x:ident, $y:pat_param| $body:expr) => {{
        #[derive(Clone, Copy)]
        struct Step { $($name: $type),* }

        impl Lanewise for Step {
            #[inline(always)]
            fn apply<S: Simd>(self, $simd: S, $x: S::f32s, $y: S::f32s) -> S::f32s {
                let Self { $($name),* } = self;
                $body
            }
        }

        update($a, $b, Step { $($name),* })
    }};
}

#[inline(always)]
pub fn round<S: Simd>(simd: S, x: S::f32s, dtype: DType) -> S::f32s {
    match dtype {
        DType::BF16 => Bf16::round(simd, x),
        DType::F16 => F16::round(simd, x),
        _ => x,
    }
}

/// `eˣ` as `2ⁿ·eʳ` with `|r| ≤ ½ ln 2`, where seven terms of the series reach F32's precision.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Past these the result is 0 or infinity. Comparisons, unlike min and max, let NaN through.
    let (low, high) = (simd.splat_f32s(-104.0), simd.splat_f32s(89.0));
    let x = simd.select_f32s(simd.less_than_f32s(x, low), low, x);
    let x = simd.select_f32s(simd.greater_than_f32s(x, high), high, x);

    // Adding 1.5·2²³ rounds to an integer, and leaves that integer in the low bits.
    let shifter = simd.splat_f32s(12_582_912.0);
    let shifted = simd.mul_add_e_f32s(x, simd.splat_f32s(std::f32::consts::LOG2_E), shifter);
    let n = simd.sub_f32s(shifted, shifter);
    // ln 2 in two parts, the first so short that its product with n is exact.
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(-355.0 / 512.0), x);
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s((355.0 / 512.0 - std::f64::consts::LN_2) as f32), r);
    let mut series = simd.splat_f32s(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = simd.mul_add_e_f32s(series, r, simd.splat_f32s(1.0 / factorial));
    }

    // 2ⁿ as two factors, since it may be out of range while the result is not.
    let biased = simd.add_u32s(simd.sub_u32s(bytemuck::cast(shifted), bytemuck::cast(shifter)), simd.splat_u32s(254));
    let half = simd.wrapping_dyn_shr_u32s(biased, simd.splat_u32s(1));
    for exponent in [half, simd.sub_u32s(biased, half)] {
        series = simd.mul_f32s(series, bytemuck::cast(simd.wrapping_dyn_shl_u32s(exponent, simd.splat_u32s(23))));
    }
    series
}

#[inline(always)]
fn silu_of<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    simd.div_f32s(x, simd.add_f32s(simd.splat_f32s(1.0), exp(simd, simd.neg_f32s(x))))
}

pub fn silu(x: &mut [f32]) {
    update!(x, None, [], |simd, x, _| silu_of(simd, x));
}

pub fn sigmoid(x: &mut [f32]) {
    update!(x, None, [], |simd, x, _| {
        let one = simd.splat_f32s(1.0);
        simd.div_f32s(one, simd.add_f32s(one, exp(simd, simd.neg_f32s(x))))
    });
}

/// `x = r(x · factor)`.
pub fn scale(x: &mut [f32], factor: f32, dtype: DType) {
    update!(x, None, [factor: f32, dtype: DType], |simd, x, _| {
        round(simd, simd.mul_f32s(x, simd.splat_f32s(factor)), dtype)
    });
}

/// `x = x · factor · gain`.
pub fn scale_by(x: &mut [f32], factor: f32, gain: &[f32]) {
    update!(x, Some(gain), [factor: f32], |simd, x, gain| {
        simd.mul_f32s(simd.mul_f32s(x, simd.splat_f32s(factor)), gain)
    });
}

/// `x += y · factor`.
pub fn add_scaled(x: &mut [f32], y: &[f32], factor: f32) {
    update!(x, Some(y), [factor: f32], |simd, x, y| simd.mul_add_e_f32s(y, simd.splat_f32s(factor), x));
}

/// `gate = r(r(silu(r(gate · factor))) · r(up · factor))`.
pub fn swiglu(gate: &mut [f32], up: &[f32], factor: f32, dtype: DType) {
    update!(gate, Some(up), [factor: f32, dtype: DType], |simd, gate, up| {
        let g = round(simd, simd.mul_f32s(gate, simd.splat_f32s(factor)), dtype);
        let u = round(simd, simd.mul_f32s(up, simd.splat_f32s(factor)), dtype);
        round(simd, simd.mul_f32s(round(simd, silu_of(simd, g), dtype), u), dtype)
    });
}

/// `x = r(x) · silu(gate)`.
pub fn gate(x: &mut [f32], gate: &[f32], dtype: DType) {
    update!(x, Some(gate), [dtype: DType], |simd, x, gate| simd.mul_f32s(round(simd, x, dtype), silu_of(simd, gate)));
}

/// `x = softmax(x · factor)`.
pub fn softmax(x: &mut [f32], factor: f32) {
    scale(x, factor, DType::F32);
    let largest = reduce(x, f32::NEG_INFINITY, f32::max, f32::max);
    update!(x, None, [largest: f32], |simd, x, _| exp(simd, simd.sub_f32s(x, simd.splat_f32s(largest))));
    scale(x, reduce(x, 0.0, |sum, x| sum + x, |a, b| a + b).recip(), DType::F32);
}

pub fn sum_of_squares(x: &[f32]) -> f32 {
    reduce(x, 0.0, |sum, x| sum + x * x, |a, b| a + b)
}

/// Folds `x` in 16 independent lanes, which the compiler keeps in vectors, then joins the lanes.
pub fn reduce(x: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (whole, rest) = x.as_chunks::<16>();
    let lanes = whole.iter().fold([start; 16], |lanes, x| std::array::from_fn(|lane| fold(lanes[lane], x[lane])));
    lanes.into_iter().fold(rest.iter().copied().fold(start, &fold), join)
}

//! Floating-point operations and conversions, for both ALUs.

use std::f64::consts::TAU;

use half::f16;

use super::Op;

macro_rules! arithmetic {
    ($s:literal, $t:ty) => {
        table! {
            concat!("add_", $s) => (a: $t, b: $t) -> $t = a + b;
            concat!("sub_", $s) => (a: $t, b: $t) -> $t = a - b;
            concat!("subrev_", $s) => (a: $t, b: $t) -> $t = b - a;
            concat!("mul_", $s) => (a: $t, b: $t) -> $t = a * b;
            concat!("fma_", $s, "|fmac_", $s) => (a: $t, b: $t, c: $t) -> $t = a.mul_add(b, c);
            concat!("fmaak_", $s, "|fmamk_", $s) => (a: $t, b: $t, c: $t) -> $t = a.mul_add(b, c);

            concat!("min_", $s) => (a: $t, b: $t) -> $t = min(a, b);
            concat!("max_", $s) => (a: $t, b: $t) -> $t = max(a, b);
            concat!("min3_", $s) => (a: $t, b: $t, c: $t) -> $t = min(min(a, b), c);
            concat!("max3_", $s) => (a: $t, b: $t, c: $t) -> $t = max(max(a, b), c);
            concat!("minmax_", $s) => (a: $t, b: $t, c: $t) -> $t = max(min(a, b), c);
            concat!("maxmin_", $s) => (a: $t, b: $t, c: $t) -> $t = min(max(a, b), c);
            concat!("med3_", $s) => (a: $t, b: $t, c: $t) -> $t = median(a, b, c);
            concat!("minimum_", $s) => (a: $t, b: $t) -> $t = minimum(a, b);
            concat!("maximum_", $s) => (a: $t, b: $t) -> $t = maximum(a, b);
            concat!("minimum3_", $s) => (a: $t, b: $t, c: $t) -> $t = minimum(minimum(a, b), c);
            concat!("maximum3_", $s) => (a: $t, b: $t, c: $t) -> $t = maximum(maximum(a, b), c);
            concat!("minimummaximum_", $s) => (a: $t, b: $t, c: $t) -> $t = maximum(minimum(a, b), c);
            concat!("maximumminimum_", $s) => (a: $t, b: $t, c: $t) -> $t = minimum(maximum(a, b), c);

            concat!("floor_", $s) => (a: $t) -> $t = a.floor();
            concat!("ceil_", $s) => (a: $t) -> $t = a.ceil();
            concat!("trunc_", $s) => (a: $t) -> $t = a.trunc();
            concat!("rndne_", $s) => (a: $t) -> $t = a.round_ties_even();
            concat!("frexp_mant_", $s) => (a: $t) -> $t = scale(a, -exponent(f64::from(a)));

            concat!("rcp_", $s, "|rcp_iflag_", $s) => (a: $t) -> $t = a.recip();
            concat!("sqrt_", $s) => (a: $t) -> $t = a.sqrt();
            concat!("rsq_", $s) => (a: $t) -> $t = f64::from(a).sqrt().recip() as f32;
            concat!("exp_", $s) => (a: $t) -> $t = a.exp2();
            concat!("log_", $s) => (a: $t) -> $t = a.log2();
            concat!("sin_", $s) => (turns: $t) -> $t = (f64::from(turns.fract()) * TAU).sin() as f32;
            concat!("cos_", $s) => (turns: $t) -> $t = (f64::from(turns.fract()) * TAU).cos() as f32;

            // The last step of LLVM's division sequence, whose result is the correctly rounded quotient. It is given
            // the original operands, so the scaling in the steps before it need not be modelled.
            concat!("div_fixup_", $s) => (_estimate: $t, divisor: $t, dividend: $t) -> $t = dividend / divisor;
        }
    };
}

pub const TABLES: &[&[Op]] = &[arithmetic!("f32", f32), arithmetic!("f16", f16), OTHERS];

const OTHERS: &[Op] = table! {
    "div_scale_f32" => (a: f32, _divisor: f32, _dividend: f32) -> (f32, bool) = (a, false);
    "div_fmas_f32" => (a: f32, b: f32, c: f32) -> f32 = a.mul_add(b, c);
    "ldexp_f32" => (a: f32, power: i32) -> f32 = scale(a, power);

    // The decoder widens those sources of a mixed operation that are F16.
    "fma_mix_f32" => (a: f32, b: f32, c: f32) -> f32 = a.mul_add(b, c);
    "fma_mixlo_f16|fma_mixhi_f16" => (a: f32, b: f32, c: f32) -> f16 = a.mul_add(b, c);
    "pack_b32_f16" => (a: f16, b: f16) -> [f16; 2] = [a, b];

    // Like Rust's casts, conversions to integers truncate, saturate, and turn NaN into zero.
    "cvt_f16_f32" => (a: f32) -> f16 = a;
    "cvt_f32_f16" => (a: f16) -> f32 = a;
    "cvt_hi_f32_f16" => (a: [f16; 2]) -> f32 = a[1];
    "cvt_f32_u32" => (a: u32) -> f32 = a as f32;
    "cvt_f32_i32" => (a: i32) -> f32 = a as f32;
    "cvt_u32_f32" => (a: f32) -> u32 = a as u32;
    "cvt_i32_f32" => (a: f32) -> i32 = a as i32;
    "cvt_f32_ubyte0" => (a: u32) -> f32 = f32::from(a as u8);
    "cvt_f32_ubyte1" => (a: u32) -> f32 = f32::from((a >> 8) as u8);
    "cvt_f32_ubyte2" => (a: u32) -> f32 = f32::from((a >> 16) as u8);
    "cvt_f32_ubyte3" => (a: u32) -> f32 = f32::from((a >> 24) as u8);

    // CubeCL's logarithm finds its argument's exponent in F64.
    "cvt_f64_f32" => (a: f32) -> u64 = f64::from(a).to_bits();
    "frexp_exp_i32_f64" => (a: u64) -> i32 = exponent(f64::from_bits(a));
};

/// Prefers a number to NaN, and orders −0 below +0, which `f32::min` does not promise.
#[inline(always)]
fn min(a: f32, b: f32) -> f32 {
    if a < b || b.is_nan() || (a == b && a.is_sign_negative()) { a } else { b }
}

#[inline(always)]
fn max(a: f32, b: f32) -> f32 {
    if a > b || b.is_nan() || (a == b && b.is_sign_negative()) { a } else { b }
}

#[inline(always)]
fn minimum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() { f32::NAN } else { min(a, b) }
}

#[inline(always)]
fn maximum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() { f32::NAN } else { max(a, b) }
}

#[inline(always)]
fn median(a: f32, b: f32, c: f32) -> f32 {
    if a.is_nan() || b.is_nan() || c.is_nan() { min(min(a, b), c) } else { max(min(a, b), min(max(a, b), c)) }
}

/// `a` × 2^`power`, rounded once.
#[inline(always)]
fn scale(a: f32, power: i32) -> f32 {
    let factor = f64::from_bits(((1023 + power.clamp(-400, 400)) as u64) << 52);
    (f64::from(a) * factor) as f32
}

/// The power of two that brings `a` into [0.5, 1). Every F32 and F16 other than zero is a normal F64.
#[inline(always)]
fn exponent(a: f64) -> i32 {
    if a.is_normal() { ((a.to_bits() >> 52) & 0x7ff) as i32 - 1022 } else { 0 }
}

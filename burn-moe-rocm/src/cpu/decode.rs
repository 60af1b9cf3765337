//! Decoders: stored words to F32 lanes, in registers.
//!
//! Every decoder fills the lanes in storage order. So a sum runs in the same order whatever the
//! encoding, and a kept weight gives the same bits as its expansion.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use pulp::Simd;

/// The most F32 lanes that any instruction set has.
const MAX_LANES: usize = 16;

pub trait Decoder {
    type Word: Pod;

    /// Decodes exactly one vector's worth of words.
    fn decode<S: Simd>(simd: S, words: &[Self::Word]) -> S::f32s;

    /// Decodes up to one vector's worth, with zeros after them.
    #[inline(always)]
    fn decode_partial<S: Simd>(simd: S, words: &[Self::Word]) -> S::f32s {
        let mut padded = [Self::Word::zeroed(); MAX_LANES];
        padded[..words.len()].copy_from_slice(words);
        Self::decode(simd, &padded[..S::F32_LANES])
    }
}

/// Rounding of F32 lanes to a narrower float's values, to nearest even.
pub trait Rounding {
    fn round<S: Simd>(simd: S, x: S::f32s) -> S::f32s;
}

pub struct F32;
pub struct F16;
pub struct Bf16;
/// Stored as `D`, behaving as `R`.
pub struct Rounded<D, R>(PhantomData<(D, R)>);

/// Zero-extends one vector's worth of half words. This loop compiles to one instruction.
#[inline(always)]
fn extend<S: Simd>(words: &[u16]) -> S::u32s {
    let mut wide = S::u32s::zeroed();
    let lanes: &mut [u32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut wide));
    for (lane, &word) in lanes.iter_mut().zip(&words[..S::F32_LANES]) {
        *lane = word.into();
    }
    wide
}

impl Decoder for F32 {
    type Word = f32;

    #[inline(always)]
    fn decode<S: Simd>(_: S, words: &[f32]) -> S::f32s {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(words))
    }
}

impl Decoder for Bf16 {
    type Word = u16;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, words: &[u16]) -> S::f32s {
        bytemuck::cast(simd.wrapping_dyn_shl_u32s(extend::<S>(words), simd.splat_u32s(16)))
    }
}

impl Decoder for F16 {
    type Word = u16;

    /// Moves the exponent to F32's bias with integer arithmetic. Multiplying by 2¹¹² would be
    /// shorter, but passes F32 subnormals to the multiplier, which some processors trap on.
    #[inline(always)]
    fn decode<S: Simd>(simd: S, words: &[u16]) -> S::f32s {
        let words = extend::<S>(words);
        let sign = simd.wrapping_dyn_shl_u32s(simd.and_u32s(words, simd.splat_u32s(0x8000)), simd.splat_u32s(16));
        let fields = simd.wrapping_dyn_shl_u32s(simd.and_u32s(words, simd.splat_u32s(0x7fff)), simd.splat_u32s(13));
        let exponent = simd.and_u32s(words, simd.splat_u32s(0x7c00));
        let bias = simd.splat_u32s(112 << 23);

        let normal = simd.add_u32s(fields, bias);
        let not_finite = simd.add_u32s(normal, bias);
        let smallest = simd.splat_u32s(113 << 23);
        let subnormal = simd.sub_f32s(bytemuck::cast(simd.add_u32s(fields, smallest)), bytemuck::cast(smallest));

        let value = simd.select_u32s(simd.equal_u32s(exponent, simd.splat_u32s(0x7c00)), not_finite, normal);
        let value = simd.select_u32s(simd.equal_u32s(exponent, simd.splat_u32s(0)), bytemuck::cast(subnormal), value);
        bytemuck::cast(simd.or_u32s(value, sign))
    }
}

impl<D: Decoder, R: Rounding> Decoder for Rounded<D, R> {
    type Word = D::Word;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, words: &[D::Word]) -> S::f32s {
        R::round(simd, D::decode(simd, words))
    }
}

impl Rounding for Bf16 {
    #[inline(always)]
    fn round<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
        let bits: S::u32s = bytemuck::cast(x);
        let odd = simd.and_u32s(simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(16)), simd.splat_u32s(1));
        let carried = simd.add_u32s(bits, simd.add_u32s(odd, simd.splat_u32s(0x7fff)));
        let rounded = bytemuck::cast(simd.and_u32s(carried, simd.splat_u32s(0xffff_0000)));
        // The carry could turn a NaN into a number.
        simd.select_f32s(simd.equal_f32s(x, x), rounded, x)
    }
}

impl Rounding for F16 {
    /// Adding 2¹³ times a number's leading bit pushes out the 13 bits that F16 lacks.
    #[inline(always)]
    fn round<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
        let (bits, magnitude): (S::u32s, _) = (bytemuck::cast(x), simd.abs_f32s(x));
        let leading = simd.and_u32s(bits, simd.splat_u32s(0x7f80_0000));
        let leading = simd.min_u32s(simd.max_u32s(leading, simd.splat_u32s(113 << 23)), simd.splat_u32s(143 << 23));
        let pusher = bytemuck::cast(simd.add_u32s(leading, simd.splat_u32s(13 << 23)));
        let rounded = simd.sub_f32s(simd.add_f32s(magnitude, pusher), pusher);
        let overflows = simd.greater_than_f32s(rounded, simd.splat_f32s(half::f16::MAX.to_f32()));
        let rounded = simd.select_f32s(overflows, simd.splat_f32s(f32::INFINITY), rounded);
        bytemuck::cast(simd.or_u32s(bytemuck::cast(rounded), simd.and_u32s(bits, simd.splat_u32s(0x8000_0000))))
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use pulp::WithSimd;

    use super::*;

    /// Decodes every 16-bit word and compares with the `half` crate.
    struct Exhaust<D>(fn(u16) -> f32, PhantomData<D>);

    impl<D: Decoder<Word = u16>> WithSimd for Exhaust<D> {
        type Output = ();

        fn with_simd<S: Simd>(self, simd: S) {
            for words in (0..=u16::MAX).collect::<Vec<_>>().chunks(S::F32_LANES) {
                let lanes = D::decode(simd, words);
                for (&word, found) in words.iter().zip(bytemuck::cast_slice::<_, f32>(&[lanes])) {
                    let expected = self.0(word);
                    assert!(
                        found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                        "{word:#06x}"
                    );
                }
            }
        }
    }

    fn exhaust<D: Decoder<Word = u16>>(expected: fn(u16) -> f32) {
        crate::instructions::best().dispatch(Exhaust::<D>(expected, PhantomData));
        pulp::Scalar::new().vectorize(Exhaust::<D>(expected, PhantomData));
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = pulp::x86::V3::try_new() {
            Simd::vectorize(avx2, Exhaust::<D>(expected, PhantomData));
        }
    }

    #[test]
    fn every_half_word_decodes_and_rounds_as_the_half_crate_does() {
        exhaust::<F16>(|word| f16::from_bits(word).to_f32());
        exhaust::<Bf16>(|word| bf16::from_bits(word).to_f32());
        exhaust::<Rounded<F16, Bf16>>(|word| bf16::from_f32(f16::from_bits(word).to_f32()).to_f32());
        exhaust::<Rounded<Bf16, F16>>(|word| f16::from_f32(bf16::from_bits(word).to_f32()).to_f32());
    }
}

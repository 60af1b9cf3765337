//! The byte arithmetic of x86, which no portable SIMD crate has.

use std::arch::x86_64::*;

use bytemuck::{Pod, cast, pod_read_unaligned};
use pulp::Simd;
use pulp::x86::{V3, V4};

/// An instruction set that the processor has. Its vectors hold one unit of codes in every 128 bits.
pub trait Bytes: Copy + Send + Sync {
    type Simd: Simd;
    type Vector: Pod + Send + Sync;
    /// Units in a vector.
    const UNITS: usize = size_of::<Self::Vector>() / 16;

    fn simd(self) -> Self::Simd;
    /// Runs `work` with the instruction set enabled. Whatever it calls must be inlined.
    fn run(self, work: impl Work<Self>);
    fn permute_words(self, words: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// Within each 128 bits.
    fn look_up(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// The even and the odd runs of 128 bits in two vectors.
    fn deal(self, vectors: [Self::Vector; 2]) -> [Self::Vector; 2];
    /// Within each 128 bits: the low 64 of both, and the high 64 of both.
    fn interleave(self, vectors: [Self::Vector; 2]) -> [Self::Vector; 2];
    /// Adds to each word of `sums` its eight products of an unsigned code and a signed digit.
    fn dot(self, sums: Self::Vector, codes: [Self::Vector; 2], digits: [Self::Vector; 2]) -> Self::Vector;
    fn to_floats(self, words: Self::Vector) -> <Self::Simd as Simd>::f32s;

    #[inline(always)]
    fn load<T: Pod>(self, values: &[T]) -> Self::Vector {
        pod_read_unaligned(&bytemuck::cast_slice(values)[..size_of::<Self::Vector>()])
    }
}

pub trait Work<B> {
    fn with(self, bytes: B);
}

/// AVX2, whose sums of 16 bits take only codes below 64.
#[derive(Clone, Copy)]
pub struct Avx2(pub V3);

impl Bytes for Avx2 {
    type Simd = V3;
    type Vector = __m256i;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    fn run(self, work: impl Work<Self>) {
        #[target_feature(enable = "avx2,fma")]
        fn enabled(bytes: Avx2, work: impl Work<Avx2>) {
            work.with(bytes);
        }
        // SAFETY: a `V3` exists only on a processor that has both.
        unsafe { enabled(self, work) }
    }

    #[inline(always)]
    fn permute_words(self, words: __m256i, indices: __m256i) -> __m256i {
        self.0.avx2._mm256_permutevar8x32_epi32(words, indices)
    }

    #[inline(always)]
    fn look_up(self, table: __m256i, indices: __m256i) -> __m256i {
        self.0.avx2._mm256_shuffle_epi8(table, indices)
    }

    #[inline(always)]
    fn deal(self, vectors: [__m256i; 2]) -> [__m256i; 2] {
        let [a, b, c, d]: [__m128i; 4] = cast(vectors);
        cast([a, c, b, d])
    }

    #[inline(always)]
    fn interleave(self, [a, b]: [__m256i; 2]) -> [__m256i; 2] {
        [self.0.avx2._mm256_unpacklo_epi64(a, b), self.0.avx2._mm256_unpackhi_epi64(a, b)]
    }

    #[inline(always)]
    fn dot(self, sums: __m256i, [a, b]: [__m256i; 2], [x, y]: [__m256i; 2]) -> __m256i {
        let avx2 = self.0.avx2;
        let fours = avx2._mm256_add_epi16(avx2._mm256_maddubs_epi16(a, x), avx2._mm256_maddubs_epi16(b, y));
        avx2._mm256_add_epi32(sums, avx2._mm256_madd_epi16(fours, cast([1i16; 16])))
    }

    #[inline(always)]
    fn to_floats(self, words: __m256i) -> pulp::f32x8 {
        cast(self.0.avx._mm256_cvtepi32_ps(words))
    }
}

/// AVX-512 with VNNI.
#[derive(Clone, Copy)]
pub struct Vnni(V4);

impl Vnni {
    pub fn try_new() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

impl Bytes for Vnni {
    type Simd = V4;
    type Vector = __m512i;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    fn run(self, work: impl Work<Self>) {
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled(bytes: Vnni, work: impl Work<Vnni>) {
            work.with(bytes);
        }
        // SAFETY: `try_new` has found VNNI, and a `V4` exists only on a processor that has the rest.
        unsafe { enabled(self, work) }
    }

    #[inline(always)]
    fn permute_words(self, words: __m512i, indices: __m512i) -> __m512i {
        self.0.avx512f._mm512_permutexvar_epi32(indices, words)
    }

    #[inline(always)]
    fn look_up(self, table: __m512i, indices: __m512i) -> __m512i {
        self.0.avx512bw._mm512_shuffle_epi8(table, indices)
    }

    #[inline(always)]
    fn deal(self, [a, b]: [__m512i; 2]) -> [__m512i; 2] {
        [self.0.avx512f._mm512_shuffle_i64x2::<0x88>(a, b), self.0.avx512f._mm512_shuffle_i64x2::<0xdd>(a, b)]
    }

    #[inline(always)]
    fn interleave(self, [a, b]: [__m512i; 2]) -> [__m512i; 2] {
        [self.0.avx512f._mm512_unpacklo_epi64(a, b), self.0.avx512f._mm512_unpackhi_epi64(a, b)]
    }

    #[inline(always)]
    fn dot(self, sums: __m512i, [a, b]: [__m512i; 2], [x, y]: [__m512i; 2]) -> __m512i {
        // SAFETY: `try_new` has found VNNI.
        unsafe { _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sums, a, x), b, y) }
    }

    #[inline(always)]
    fn to_floats(self, words: __m512i) -> pulp::f32x16 {
        cast(self.0.avx512f._mm512_cvtepi32_ps(words))
    }
}

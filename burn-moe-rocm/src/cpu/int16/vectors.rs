//! The byte arithmetic of x86, which no portable SIMD crate has.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{Pod, cast, pod_read_unaligned};
use pulp::x86::{V3, V4};
use pulp::{Arch, Simd};

use super::inputs::GROUP;
use crate::packed::packing::SUB_BLOCK;

pub const MOST_LANES: usize = 16;
/// Byte-shuffle indices that repeat each of four F16 values four times.
const FOUR_OF_EACH_HALF: [[u16; 4]; 4] = [[0x0100; 4], [0x0302; 4], [0x0504; 4], [0x0706; 4]];

pub type Floats<B> = <<B as Bytes>::Simd as Simd>::f32s;

/// An instruction set that the processor has. Its vectors hold one sub-block of codes in every 128 bits.
pub trait Bytes: Copy + Send + Sync {
    type Simd: Simd;
    type Vector: Pod + Send + Sync;
    /// Sub-blocks in a vector.
    const SUB_BLOCKS: usize = size_of::<Self::Vector>() / 16;
    /// Words in a vector.
    const LANES: usize = 4 * Self::SUB_BLOCKS;
    /// The [`operands`](Self::operands) that two vectors of codes make.
    const OPERANDS: usize;
    /// Whether the [`operands`](Self::operands) can be negative.
    const SIGNED: bool;

    fn simd(self) -> Self::Simd;
    /// Runs `work` with the instruction set enabled. Whatever it calls must be inlined.
    fn run(self, work: impl Work<Self>);
    fn permute_words(self, words: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// `pshufb`: the bytes of `table` that `indices` name, within each 128 bits.
    fn look_up(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// Shifts each 16 bits down by four.
    fn drop_nibbles(self, words: Self::Vector) -> Self::Vector;
    /// The even and the odd runs of 128 bits in two vectors.
    fn deal(self, vectors: [Self::Vector; 2]) -> [Self::Vector; 2];
    /// Within each 128 bits: the low 64 of both, and the high 64 of both.
    fn interleave(self, vectors: [Self::Vector; 2]) -> [Self::Vector; 2];
    /// Within each 128 bits: the low two words of both in turn, and the high two.
    fn interleave_words(self, vectors: [Self::Vector; 2]) -> [Self::Vector; 2];
    /// Gathers the words that `indices` name, from among the first `2 · SUB_BLOCKS` of `words`.
    fn spread_words(self, words: &[u32], indices: Self::Vector) -> Self::Vector;
    /// A sub-block's int16 activations, as [`dot`](Self::dot) takes them: 128 bits of each of four vectors.
    fn arrange(quantised: &[i32; SUB_BLOCK]) -> [[u64; 2]; 4];
    /// For each word, its eight products of an unsigned code and an int16 activation. In each 128 bits, the first
    /// vector of codes meets the first 16 int16 activations that were [`arrange`](Self::arrange)d, and the second the
    /// rest.
    fn dot(self, codes: [Self::Vector; 2], quantised: [Self::Vector; 4]) -> Self::Vector;
    /// Codes as they meet vectors of int16 activations, in the first `OPERANDS / 2` places. If `SIGNED`, they are less
    /// `zero`.
    fn operands(self, codes: Self::Vector, zero: u8) -> [Self::Vector; 2];
    /// For each word, the sum of the products of its operands and int16 activations.
    fn products(self, operands: Self::Vector, quantised: Self::Vector) -> Self::Vector;
    /// Adds the [`products`](Self::products) to `sums`.
    fn add_products(self, sums: Self::Vector, operands: Self::Vector, quantised: Self::Vector) -> Self::Vector;
    fn to_floats(self, words: Self::Vector) -> Floats<Self>;
    /// Broadcasts `bytes` to every 128 bits of a vector.
    fn repeat(self, bytes: u128) -> Self::Vector;
    /// Widens two F16 values to F32, and alternates them across the lanes.
    fn alternate_halves(self, halves: [u16; 2]) -> Floats<Self>;
    /// Widens `SUB_BLOCKS` F16 values to F32, each into all four words of its sub-block.
    fn spread_halves(self, halves: &[u16]) -> Floats<Self>;

    /// Each word's codes, less the packing's zero, times a group of [`Inputs`](super::inputs::Inputs).
    #[inline(always)]
    fn product(self, codes: [Self::Vector; 2], &[a, b, c, d, scale, taken]: &[Self::Vector; GROUP]) -> Floats<Self> {
        self.simd().mul_add_e_f32s(self.to_floats(self.dot(codes, [a, b, c, d])), cast(scale), cast(taken))
    }

    #[inline(always)]
    fn splat_word(self, vector: &Self::Vector, word: usize) -> Self::Vector {
        cast(self.simd().splat_u32s(bytemuck::cast_slice(std::slice::from_ref(vector))[word]))
    }

    /// Transposes the 4 × 4 words within each 128 bits.
    #[inline(always)]
    fn transpose_fours(self, [a, b, c, d]: [Self::Vector; 4]) -> [Self::Vector; 4] {
        let ([a, b], [c, d]) = (self.interleave_words([a, b]), self.interleave_words([c, d]));
        cast([self.interleave([a, c]), self.interleave([b, d])])
    }

    /// Transposes the `LANES` × `LANES` words in the first `LANES` vectors.
    #[inline(always)]
    fn transpose(self, mut words: [Self::Vector; MOST_LANES]) -> [Self::Vector; MOST_LANES] {
        for four in &mut words.as_chunks_mut().0[..Self::SUB_BLOCKS] {
            *four = self.transpose_fours(*four);
        }
        for _ in 0..Self::SUB_BLOCKS.ilog2() {
            let old = words;
            for at in 0..Self::LANES / 2 {
                let from = at / 4 * 8 + at % 4;
                [words[at], words[at + Self::LANES / 2]] = self.deal([old[from], old[from + 4]]);
            }
        }
        words
    }

    #[inline(always)]
    fn load<T: Pod>(self, values: &[T]) -> Self::Vector {
        pod_read_unaligned(&bytemuck::cast_slice(values)[..size_of::<Self::Vector>()])
    }
}

/// A computation that [`Bytes::run`] compiles with its instruction set enabled.
pub trait Work<B> {
    fn with(self, bytes: B);
}

/// AVX2. Its products of bytes saturate, so it widens the codes, and multiplies each int16 activation whole.
#[derive(Clone, Copy)]
pub struct Avx2(V3);

impl Avx2 {
    pub fn try_new() -> Option<Self> {
        V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self)
    }

    /// The even and the odd bytes, as 16 bits each.
    #[inline(always)]
    fn widen(self, bytes: __m256i) -> [__m256i; 2] {
        [self.0.avx2._mm256_and_si256(bytes, cast([0xffu16; 16])), self.0.avx2._mm256_srli_epi16::<8>(bytes)]
    }
}

impl Bytes for Avx2 {
    type Simd = V3;
    type Vector = __m256i;
    const OPERANDS: usize = 4;
    const SIGNED: bool = true;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    fn run(self, work: impl Work<Self>) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(bytes: Avx2, work: impl Work<Avx2>) {
            work.with(bytes);
        }
        // SAFETY: `try_new` has found F16C, and a `V3` exists only on a processor that has the rest.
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
    fn drop_nibbles(self, words: __m256i) -> __m256i {
        self.0.avx2._mm256_srli_epi16::<4>(words)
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
    fn interleave_words(self, [a, b]: [__m256i; 2]) -> [__m256i; 2] {
        [self.0.avx2._mm256_unpacklo_epi32(a, b), self.0.avx2._mm256_unpackhi_epi32(a, b)]
    }

    #[inline(always)]
    fn spread_words(self, words: &[u32], indices: __m256i) -> __m256i {
        // Moves across the halves of a vector are slow on Zen.
        let both = self.repeat(pod_read_unaligned(bytemuck::cast_slice(&words[..4])));
        cast(self.0.avx._mm256_permutevar_ps(cast(both), indices))
    }

    #[inline(always)]
    fn arrange(quantised: &[i32; SUB_BLOCK]) -> [[u64; 2]; 4] {
        let mut out = [[0i16; 8]; 4];
        for (at, &value) in quantised.iter().enumerate() {
            out[at / 16 * 2 + at % 2][at % 16 / 2] = value as i16;
        }
        cast(out)
    }

    #[inline(always)]
    fn dot(self, codes: [__m256i; 2], [w, x, y, z]: [__m256i; 4]) -> __m256i {
        let avx2 = self.0.avx2;
        let [a, b] = self.widen(codes[0]);
        let [c, d] = self.widen(codes[1]);
        let first = avx2._mm256_add_epi32(avx2._mm256_madd_epi16(a, w), avx2._mm256_madd_epi16(b, x));
        avx2._mm256_add_epi32(first, avx2._mm256_add_epi32(avx2._mm256_madd_epi16(c, y), avx2._mm256_madd_epi16(d, z)))
    }

    #[inline(always)]
    fn operands(self, codes: __m256i, zero: u8) -> [__m256i; 2] {
        let [even, odd] = self.widen(codes);
        let zero = cast([i16::from(zero); 16]);
        [self.0.avx2._mm256_sub_epi16(even, zero), self.0.avx2._mm256_sub_epi16(odd, zero)]
    }

    #[inline(always)]
    fn products(self, operands: __m256i, quantised: __m256i) -> __m256i {
        self.0.avx2._mm256_madd_epi16(operands, quantised)
    }

    #[inline(always)]
    fn add_products(self, sums: __m256i, operands: __m256i, quantised: __m256i) -> __m256i {
        /// LLVM would regroup a run of these additions, and then spill the sums.
        #[inline]
        #[target_feature(enable = "avx2")]
        fn in_order(mut sums: __m256i, operands: __m256i, quantised: __m256i) -> __m256i {
            // SAFETY: both are instructions of AVX2, on registers.
            unsafe {
                asm!(
                    "vpmaddwd {products}, {operands}, {quantised}",
                    "vpaddd {sums}, {sums}, {products}",
                    sums = inout(ymm_reg) sums,
                    operands = in(ymm_reg) operands,
                    quantised = in(ymm_reg) quantised,
                    products = out(ymm_reg) _,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: a `V3` exists only on a processor that has AVX2.
        unsafe { in_order(sums, operands, quantised) }
    }

    #[inline(always)]
    fn to_floats(self, words: __m256i) -> pulp::f32x8 {
        cast(self.0.avx._mm256_cvtepi32_ps(words))
    }

    #[inline(always)]
    fn repeat(self, bytes: u128) -> __m256i {
        self.0.avx2._mm256_broadcastsi128_si256(cast(bytes))
    }

    #[inline(always)]
    fn alternate_halves(self, halves: [u16; 2]) -> pulp::f32x8 {
        // SAFETY: `try_new` has found F16C.
        cast(unsafe { _mm256_cvtph_ps(cast([cast::<_, u32>(halves); 4])) })
    }

    #[inline(always)]
    fn spread_halves(self, halves: &[u16]) -> pulp::f32x8 {
        let pair = cast([pod_read_unaligned::<u32>(bytemuck::cast_slice(halves)); 4]);
        let [indices, _]: [__m128i; 2] = cast(FOUR_OF_EACH_HALF);
        // SAFETY: `try_new` has found F16C.
        cast(unsafe { _mm256_cvtph_ps(self.0.ssse3._mm_shuffle_epi8(pair, indices)) })
    }
}

/// AVX-512 with VNNI. Each int16 activation is split into a high and a low byte, both signed.
#[derive(Clone, Copy)]
pub struct Vnni(V4, Avx2);

impl Vnni {
    pub fn try_new() -> Option<Self> {
        match crate::instructions::best() {
            Arch::V4(wide) if is_x86_feature_detected!("avx512vnni") => Some(Self(wide, Avx2::try_new()?)),
            _ => None,
        }
    }
}

impl Bytes for Vnni {
    type Simd = V4;
    type Vector = __m512i;
    const OPERANDS: usize = 2;
    const SIGNED: bool = false;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    fn run(self, work: impl Work<Self>) {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled(bytes: Vnni, work: impl Work<Vnni>) {
            work.with(bytes);
        }
        // SAFETY: `try_new` has found VNNI, and the fields exist only on a processor that has the rest.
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
    fn drop_nibbles(self, words: __m512i) -> __m512i {
        self.0.avx512bw._mm512_srli_epi16::<4>(words)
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
    fn interleave_words(self, [a, b]: [__m512i; 2]) -> [__m512i; 2] {
        [self.0.avx512f._mm512_unpacklo_epi32(a, b), self.0.avx512f._mm512_unpackhi_epi32(a, b)]
    }

    #[inline(always)]
    fn spread_words(self, words: &[u32], indices: __m512i) -> __m512i {
        self.permute_words(self.load(words), indices)
    }

    #[inline(always)]
    fn arrange(quantised: &[i32; SUB_BLOCK]) -> [[u64; 2]; 4] {
        let (mut high, mut low) = ([0u8; SUB_BLOCK], [0u8; SUB_BLOCK]);
        for (at, &whole) in quantised.iter().enumerate() {
            (high[at], low[at]) = ((whole.wrapping_add(128) >> 8) as u8, whole as u8);
        }
        cast([high, low])
    }

    #[inline(always)]
    fn dot(self, [a, b]: [__m512i; 2], [w, x, y, z]: [__m512i; 4]) -> __m512i {
        let high = self.add_products(self.products(a, w), b, x);
        self.add_products(self.add_products(self.0.avx512f._mm512_slli_epi32::<8>(high), a, y), b, z)
    }

    #[inline(always)]
    fn operands(self, codes: __m512i, _: u8) -> [__m512i; 2] {
        [codes; 2]
    }

    #[inline(always)]
    fn products(self, operands: __m512i, quantised: __m512i) -> __m512i {
        self.add_products(cast([0; 16]), operands, quantised)
    }

    #[inline(always)]
    fn add_products(self, sums: __m512i, operands: __m512i, quantised: __m512i) -> __m512i {
        // SAFETY: `try_new` has found VNNI.
        unsafe { _mm512_dpbusd_epi32(sums, operands, quantised) }
    }

    #[inline(always)]
    fn to_floats(self, words: __m512i) -> pulp::f32x16 {
        cast(self.0.avx512f._mm512_cvtepi32_ps(words))
    }

    #[inline(always)]
    fn repeat(self, bytes: u128) -> __m512i {
        self.0.avx512f._mm512_broadcast_i32x4(cast(bytes))
    }

    #[inline(always)]
    fn alternate_halves(self, halves: [u16; 2]) -> pulp::f32x16 {
        // SAFETY: a `V4` exists only on a processor that has AVX-512.
        cast(unsafe { _mm512_cvtph_ps(cast([cast::<_, u32>(halves); 8])) })
    }

    #[inline(always)]
    fn spread_halves(self, halves: &[u16]) -> pulp::f32x16 {
        let four = cast([pod_read_unaligned::<u64>(bytemuck::cast_slice(halves)); 4]);
        // SAFETY: a `V4` exists only on a processor that has AVX-512.
        cast(unsafe { _mm512_cvtph_ps(self.1.look_up(four, cast(FOUR_OF_EACH_HALF))) })
    }
}

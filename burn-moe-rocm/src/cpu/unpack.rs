//! Dequantising packed rows on the CPU: into memory, or straight into a GEMV's dot products.

use burn::tensor::DType;
use pulp::{Simd, WithSimd};

use super::decode::{Decoder, F32};
use super::scales::{OFFSET, RowScales};
use super::simd::round;
use crate::packed::Packing;
use crate::packed::definition::Codes;
use crate::packed::packing::SUB_BLOCK;
use crate::pages::prefetch;

/// Some rows of one expert of a packed weight.
#[derive(Clone, Copy)]
pub struct PackedRows<'a> {
    pub packing: &'a Packing,
    pub words: &'a [u32],
    /// The first row, numbered among the rows of all experts.
    pub first: usize,
    /// The value dtype.
    pub dtype: DType,
}

impl PackedRows<'_> {
    /// Dequantises whole rows from `row` on into `out`, rounded to the value dtype.
    pub fn unpack(self, row: usize, out: &mut [f32]) {
        crate::instructions::best().dispatch(Unpack::<false> {
            rows: Self { first: self.first + row, ..self },
            x: &[],
            out,
        });
    }

    /// Fills `out` with the dot products of `x` and the first rows.
    pub fn dot(self, x: &[f32], out: &mut [f32]) {
        crate::instructions::best().dispatch(Unpack::<true> { rows: self, x, out });
    }
}

struct Unpack<'a, const DOT: bool> {
    rows: PackedRows<'a>,
    x: &'a [f32],
    out: &'a mut [f32],
}

impl<const DOT: bool> WithSimd for Unpack<'_, DOT> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let packing = self.rows.packing;
        match packing.bits {
            [2, 0] => self.by_dtype::<S, 2, 0, PLAIN>(simd),
            [2, _] => self.by_dtype::<S, 2, 1, PLAIN>(simd),
            [4, 0] if packing.table().is_some() => self.by_dtype::<S, 4, 0, TABLE>(simd),
            [4, 0] if packing.is_shuffled() => self.by_dtype::<S, 4, 0, SHUFFLED>(simd),
            [4, 0] => self.by_dtype::<S, 4, 0, PLAIN>(simd),
            [4, 1] => self.by_dtype::<S, 4, 1, PLAIN>(simd),
            [4, _] => self.by_dtype::<S, 4, 2, PLAIN>(simd),
            _ if packing.codes == Codes::Fp8 => self.by_dtype::<S, 8, 0, FP8>(simd),
            _ if packing.is_shuffled() => self.by_dtype::<S, 8, 0, SHUFFLED>(simd),
            _ => self.by_dtype::<S, 8, 0, PLAIN>(simd),
        }
    }
}

const PLAIN: u8 = 0;
const TABLE: u8 = 1;
const SHUFFLED: u8 = 2;
const FP8: u8 = 3;

// Everything below must be inlined into `with_simd`, hence the plain loops.
impl<const DOT: bool> Unpack<'_, DOT> {
    /// Gives F32, which is not rounded, a loop of its own.
    #[inline(always)]
    fn by_dtype<S: Simd, const LOW: usize, const HIGH: usize, const KIND: u8>(self, simd: S) {
        match self.rows.dtype {
            DType::F32 => self.run::<S, LOW, HIGH, KIND>(simd, DType::F32),
            dtype => self.run::<S, LOW, HIGH, KIND>(simd, dtype),
        }
    }

    #[inline(always)]
    fn run<S: Simd, const LOW: usize, const HIGH: usize, const KIND: u8>(self, simd: S, dtype: DType) {
        let Self { rows: PackedRows { packing, words, first, .. }, x, out } = self;
        let sub_blocks = packing.sub_blocks();
        let last_group = packing.groups() - 1;
        let second = usize::from(packing.scales_halves());
        let table = Table::new(packing.table().unwrap_or_default());
        let mut decoded = RowScales::new(packing);
        let shuffle = packing.shuffle(words, first / packing.shape[1]).unwrap_or_default();
        let x = &x.as_chunks::<SUB_BLOCK>().0[..if DOT { sub_blocks } else { 0 }];

        for (out, index) in out.chunks_exact_mut(if DOT { 1 } else { sub_blocks * SUB_BLOCK }).zip(first..) {
            let row = &words[index * packing.row_words..];
            // A row's scales are read before the codes that precede them, which the processor does not foresee.
            prefetch(words, (index + 2) * packing.row_words, packing.row_words);
            decoded.read(simd, packing, row);
            let (lows, highs) =
                (&row.as_chunks::<LOW>().0[..sub_blocks], &row[sub_blocks * LOW..][..sub_blocks * HIGH]);
            let zeros = &decoded.zeros[..sub_blocks];
            let out_sub_blocks = &mut out.as_chunks_mut::<SUB_BLOCK>().0[..if DOT { 0 } else { sub_blocks }];
            let scales = [&decoded.scales[0][..sub_blocks], &decoded.scales[second][..sub_blocks]];
            let minima = [&decoded.minima[0][..sub_blocks], &decoded.minima[second][..sub_blocks]];
            let mut sums = [simd.splat_f32s(0.0); 2];
            for sub_block in 0..sub_blocks {
                for side in 0..2 {
                    let mut low = spread::<LOW>(&lows[sub_block], side);
                    if KIND == TABLE {
                        low = table.look_up(low, side);
                    }
                    let (mut own_zeros, mut own_scales) = ([zeros[sub_block]; 16], [scales[side][sub_block]; 16]);
                    if KIND == SHUFFLED {
                        for (lane, &group) in shuffle.as_chunks::<16>().0[2 * sub_block + side].iter().enumerate() {
                            let group = usize::from(group).min(last_group);
                            (own_zeros[lane], own_scales[lane]) = (zeros[group], scales[0][group]);
                        }
                    }
                    for vector in 0..16 / S::F32_LANES {
                        let (at, column) = (vector * S::F32_LANES, 16 * side + vector * S::F32_LANES);
                        let mut code = if KIND == TABLE {
                            bits::<S, 8, 0>(simd, &low, column)
                        } else {
                            bits::<S, LOW, 0>(simd, &low, column)
                        };
                        if HIGH > 0 {
                            let high = spread::<HIGH>(&highs[sub_block * HIGH..][..HIGH], side);
                            code = simd.or_u32s(code, bits::<S, HIGH, LOW>(simd, &high, column));
                        }
                        let offset = bytemuck::cast(simd.or_u32s(code, simd.splat_u32s(OFFSET.to_bits())));
                        let (zero, scale) = if KIND == SHUFFLED {
                            (lanes(simd, &own_zeros[at..]), lanes(simd, &own_scales[at..]))
                        } else {
                            (simd.splat_f32s(own_zeros[0]), simd.splat_f32s(own_scales[0]))
                        };
                        let centred = if KIND == FP8 { e4m3(simd, code) } else { simd.sub_f32s(offset, zero) };
                        let values = round(
                            simd,
                            simd.mul_add_e_f32s(centred, scale, simd.splat_f32s(minima[side][sub_block])),
                            dtype,
                        );
                        if DOT {
                            sums[side] = simd.mul_add_e_f32s(values, lanes(simd, &x[sub_block][column..]), sums[side]);
                        } else {
                            out_sub_blocks[sub_block][column..][..S::F32_LANES]
                                .copy_from_slice(bytemuck::cast_slice(&[values]));
                        }
                    }
                }
            }
            if DOT {
                out[0] = simd.reduce_sum_f32s(simd.add_f32s(sums[0], sums[1]));
            }
        }
    }
}

/// [`e4m3`](crate::packed::definition::e4m3) of the byte in each lane.
#[inline(always)]
fn e4m3<S: Simd>(simd: S, bytes: S::u32s) -> S::f32s {
    let part =
        |mask, shift| simd.wrapping_dyn_shl_u32s(simd.and_u32s(bytes, simd.splat_u32s(mask)), simd.splat_u32s(shift));
    let under =
        |exponent: u32| -> S::f32s { bytemuck::cast(simd.add_u32s(part(127, 20), simd.splat_u32s(exponent << 23))) };
    // Of the two readings, that as a subnormal is the smaller just for subnormals.
    let size = simd.min_f32s(under(120), simd.sub_f32s(under(121), simd.splat_f32s(0.015625)));
    bytemuck::cast(simd.or_u32s(bytemuck::cast(size), part(128, 24)))
}

#[inline(always)]
fn lanes<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    F32::decode(simd, &values[..S::F32_LANES])
}

/// For each code of one half of a sub-block, the byte of the sub-block's `N` words that holds it.
#[inline(always)]
fn spread<const N: usize>(words: &[u32], side: usize) -> [u8; 16] {
    let first = 4 * side;
    bytemuck::cast([words[first % N], words[(first + 1) % N], words[(first + 2) % N], words[(first + 3) % N]])
}

/// From [`spread`] bytes, the `N` bits of each code from `column` on, moved up by `UP`.
#[inline(always)]
fn bits<S: Simd, const N: usize, const UP: usize>(simd: S, bytes: &[u8; 16], column: usize) -> S::u32s {
    let (mut wide, mut shifts) = (simd.splat_u32s(0), simd.splat_u32s(0));
    for (lane, &byte) in
        bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut wide)).iter_mut().zip(&bytes[column % 16..])
    {
        *lane = byte.into();
    }
    for (lane, at) in bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut shifts)).iter_mut().zip(column..) {
        *lane = (at / 4 / N * N) as u32;
    }
    let moved = simd.wrapping_dyn_shr_u32s(simd.wrapping_dyn_shl_u32s(wide, simd.splat_u32s(UP as u32)), shifts);
    simd.and_u32s(moved, simd.splat_u32s(((1 << N) - 1) << UP))
}

/// Sixteen bytes to look up in. No portable SIMD crate has the instruction for it.
struct Table {
    bytes: [u8; 16],
    #[cfg(target_arch = "x86_64")]
    x86: Option<pulp::x86::V3>,
}

impl Table {
    #[inline(always)]
    fn new(bytes: [u8; 16]) -> Self {
        Self {
            bytes,
            #[cfg(target_arch = "x86_64")]
            x86: pulp::x86::V3::try_new(),
        }
    }

    /// The entries for the low or the high half of each byte.
    #[inline(always)]
    fn look_up(&self, bytes: [u8; 16], side: usize) -> [u8; 16] {
        #[cfg(target_arch = "x86_64")]
        if let Some(pulp::x86::V3 { sse2, ssse3, .. }) = self.x86 {
            let moved = if side == 0 { pulp::cast(bytes) } else { sse2._mm_srli_epi16::<4>(pulp::cast(bytes)) };
            return pulp::cast(
                ssse3._mm_shuffle_epi8(pulp::cast(self.bytes), sse2._mm_and_si128(moved, sse2._mm_set1_epi8(15))),
            );
        }
        bytes.map(|byte| self.bytes[usize::from(byte >> (4 * side) & 15)])
    }
}

//! The one layout that every packed encoding takes, on every device and in records.
//!
//! A value is `(code − zero) · scale + minimum`, where a code may first index a table. A row is cut into
//! *sub-blocks* of 32 values, and is stored as 32-bit words in four runs, then padded to 128 bits:
//!
//! 1. the low bits of each sub-block's codes;
//! 2. their high bits, if codes have 3, 5 or 6;
//! 3. and 4. two [`Field`]s of scales, as [`Scales`] describes.
//!
//! A *quad* is four neighbouring codes, one in each byte of a word. A sub-block's `n` bits take `n` words, with
//! quad `i` in word `i % n`, shifted up by `n · (i / n)`. So one shift and one mask yield four codes.

use burn::tensor::DType;
use half::{bf16, f16};

use crate::{Encoding, Error, Integers, Result};

/// Weights in a sub-block: the smallest run of a row that is packed and dequantised as a whole.
pub const SUB_BLOCK: usize = 32;
/// Sub-blocks in a K-quant or IQ4_XS block of 256 weights, which GGML calls a super-block.
pub const BLOCK: usize = 8;

/// The int16 that a sub-block's largest activation is quantised to in relaxed products: the largest multiple of 256
/// that a signed high byte and a signed low byte hold.
#[cfg(any(feature = "gpu", target_arch = "x86_64"))]
pub const LARGEST_INT16: f32 = 32_512.0;

/// IQ4's values, plus 128.
const IQ4: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of E2M1, plus 12.
const FP4: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// How an encoding stores its scales, zeros and minima in a row's two [`Field`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// For each group: a float, and a zero of one byte if groups have their own.
    Grouped(Integers),
    /// For each sub-block: an F16 scale and an F16 minimum, in one word.
    WithMinimum,
    /// For each sub-block: a byte `e`, meaning `2^(e − 128)`.
    Exponent,
    /// For each block: F16 factors of the scale and of the negated minimum, in one word. For each sub-block:
    /// the small integers that they multiply.
    Nested(Fine),
}

/// The small integers of [`Scales::Nested`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fine {
    /// A signed byte.
    Scale,
    /// A signed byte for each half of the sub-block.
    TwoScales,
    /// A byte of scale and a byte of minimum.
    ScaleAndMinimum,
    /// A byte for each half of the sub-block: four bits of scale, then four of minimum.
    TwoPairs,
}

/// A run of little-endian entries in each packed row, which hold scales, zeros or minima.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    /// Its first word.
    pub start: usize,
    /// The size of an entry: 1, 2 or 4, or 0 if the field is absent.
    pub bytes: usize,
    /// Sub-blocks that share an entry.
    pub sub_blocks: usize,
}

impl Field {
    /// An entry, in the low bits. The bits above it are other entries'.
    #[inline(always)]
    fn entry(&self, row: &[u32], index: usize) -> u32 {
        row[self.start + index * self.bytes / 4] >> (index * self.bytes % 4 * 8)
    }
}

/// Where everything lies in a packed weight's words. After the last row, shuffled integers have a table of
/// U16 `[experts, in]`: each column's group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// `[experts, out, in]`.
    pub shape: [usize; 3],
    /// How many low bits a code has, and how many high bits.
    pub bits: [usize; 2],
    /// The values that 4-bit codes index, in IQ4 and MXFP4.
    pub table: Option<[u8; 16]>,
    /// The zero point of every code, unless groups have their own.
    pub zero: u8,
    pub scales: Scales,
    pub fields: [Field; 2],
    /// 32-bit words in a row, with its padding.
    pub row_words: usize,
}

/// What turns codes into values: for each half of a sub-block, or for the whole of a group.
pub struct Affine {
    pub zero: f32,
    pub scale: [f32; 2],
    pub minimum: [f32; 2],
}

impl Packing {
    pub fn new(encoding: Encoding, shape @ [experts, out, depth]: [usize; 3]) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Weight(format!("{encoding} of shape {shape:?} {problem}")));
        let per_sub_block = Scales::Grouped(Integers::new(8, SUB_BLOCK, DType::F16));
        let (bits, table, zero, scales) = match encoding {
            Encoding::Q4_0 => ([4, 0], None, 8, per_sub_block),
            Encoding::Q4_1 => ([4, 0], None, 0, Scales::WithMinimum),
            Encoding::Q5_0 => ([4, 1], None, 16, per_sub_block),
            Encoding::Q5_1 => ([4, 1], None, 0, Scales::WithMinimum),
            Encoding::Q8_0 => ([8, 0], None, 128, per_sub_block),
            Encoding::Q2K => ([2, 0], None, 0, Scales::Nested(Fine::TwoPairs)),
            Encoding::Q3K => ([2, 1], None, 4, Scales::Nested(Fine::TwoScales)),
            Encoding::Q4K => ([4, 0], None, 0, Scales::Nested(Fine::ScaleAndMinimum)),
            Encoding::Q5K => ([4, 1], None, 0, Scales::Nested(Fine::ScaleAndMinimum)),
            Encoding::Q6K => ([4, 2], None, 32, Scales::Nested(Fine::TwoScales)),
            Encoding::Iq4Nl => ([4, 0], Some(IQ4), 128, per_sub_block),
            Encoding::Iq4Xs => ([4, 0], Some(IQ4), 128, Scales::Nested(Fine::Scale)),
            Encoding::Mxfp4 => ([4, 0], Some(FP4), 12, Scales::Exponent),
            Encoding::Integers(format @ Integers { bits, group, scales, .. }) => {
                if ![4, 8].contains(&bits) || Encoding::of(scales).is_none() {
                    return refuse("must have codes of 4 or 8 bits, and F16, BF16 or F32 scales");
                } else if !(1..=MAX_DEPTH).contains(&group) || !group.is_multiple_of(SUB_BLOCK) {
                    return refuse("must have groups that are a multiple of 32");
                }
                ([bits, 0], None, 1 << (bits - 1), Scales::Grouped(format))
            }
            Encoding::F32 | Encoding::F16 | Encoding::Bf16 => return refuse("is not packed"),
        };
        let (entries, multiple) = match scales {
            Scales::Grouped(Integers { group, scales, zeros, .. }) => {
                ([scales.size(), zeros.into()].map(|bytes| (bytes, group / SUB_BLOCK)), SUB_BLOCK)
            }
            Scales::WithMinimum => ([(4, 1), (0, 1)], SUB_BLOCK),
            Scales::Exponent => ([(1, 1), (0, 1)], SUB_BLOCK),
            Scales::Nested(fine) => ([(4, BLOCK), (if fine == Fine::Scale { 1 } else { 2 }, 1)], BLOCK * SUB_BLOCK),
        };
        if !depth.is_multiple_of(multiple) {
            return refuse(&format!("must have rows that are a multiple of {multiple}"));
        } else if shape.contains(&0) || depth > MAX_DEPTH || experts.saturating_mul(out) > i32::MAX as usize {
            return refuse("is empty or too large");
        }

        let mut end = depth / SUB_BLOCK * (bits[0] + bits[1]);
        let fields = entries.map(|(bytes, sub_blocks)| {
            let field = Field { start: end, bytes, sub_blocks };
            end += ((depth / SUB_BLOCK).div_ceil(sub_blocks) * bytes).div_ceil(4);
            field
        });
        Ok(Self { shape, bits, table, zero, scales, fields, row_words: end.next_multiple_of(4) })
    }

    /// Sub-blocks in a row.
    pub fn sub_blocks(&self) -> usize {
        self.shape[2] / SUB_BLOCK
    }

    /// Entries in a row's first field.
    pub fn groups(&self) -> usize {
        self.sub_blocks().div_ceil(self.fields[0].sub_blocks)
    }

    pub fn is_shuffled(&self) -> bool {
        matches!(self.scales, Scales::Grouped(format) if format.shuffled)
    }

    /// The largest value that a code can have, after any table look-up.
    #[cfg(feature = "gpu")]
    pub fn largest_code(&self) -> u8 {
        self.table.map_or(u8::MAX >> (8 - self.bits[0] - self.bits[1]), |table| table.into_iter().fold(0, u8::max))
    }

    /// Whether the halves of a sub-block have scales of their own.
    pub fn scales_halves(&self) -> bool {
        matches!(self.scales, Scales::Nested(Fine::TwoScales | Fine::TwoPairs))
    }

    #[cfg(any(feature = "gpu", target_arch = "x86_64"))]
    pub fn has_minimum(&self) -> bool {
        matches!(self.scales, Scales::WithMinimum | Scales::Nested(Fine::ScaleAndMinimum | Fine::TwoPairs))
    }

    /// The first word of a row's *tail*: its high bits and its fields. It is a multiple of 4.
    #[cfg(feature = "gpu")]
    pub fn tail(&self) -> usize {
        self.sub_blocks() * self.bits[0]
    }

    /// The first word after the rows.
    pub fn rows_end(&self) -> usize {
        self.shape[0] * self.shape[1] * self.row_words
    }

    pub fn words(&self) -> usize {
        self.rows_end() + if self.is_shuffled() { self.shape[0] * self.shape[2] / 2 } else { 0 }
    }

    /// Each column's group in an expert, if they are shuffled. A record can hold any, so readers clamp them.
    pub fn shuffle<'a>(&self, words: &'a [u32], expert: usize) -> Option<&'a [u16]> {
        let depth = self.shape[2];
        self.is_shuffled().then(|| &bytemuck::cast_slice(&words[self.rows_end()..])[expert * depth..][..depth])
    }

    /// The scales of `sub_block`, whose entry in the first field is number `group`.
    #[inline(always)]
    pub fn affine(&self, row: &[u32], group: usize, sub_block: usize) -> Affine {
        let half = |bits: u32| f16::from_bits(bits as u16).to_f32_const();
        let first = self.fields[0].entry(row, group);
        let mut affine = Affine { zero: self.zero.into(), scale: [0.0; 2], minimum: [0.0; 2] };
        match self.scales {
            Scales::Grouped(format) => {
                affine.scale = [match format.scales {
                    DType::F16 => half(first),
                    DType::BF16 => bf16::from_bits(first as u16).to_f32(),
                    _ => f32::from_bits(first),
                }; 2];
                if format.zeros {
                    affine.zero = (self.fields[1].entry(row, group) as u8).into();
                }
            }
            Scales::WithMinimum => (affine.scale, affine.minimum) = ([half(first); 2], [half(first >> 16); 2]),
            Scales::Exponent => affine.scale = [exponent_scale(first as u8); 2],
            Scales::Nested(fine) => {
                let [a, b, ..] = self.fields[1].entry(row, sub_block).to_le_bytes();
                let (scale, minimum) = match fine {
                    Fine::Scale => ([a, a], [0, 0]),
                    Fine::TwoScales => ([a, b], [0, 0]),
                    Fine::ScaleAndMinimum => ([a, a], [b, b]),
                    Fine::TwoPairs => ([a & 15, b & 15], [a >> 4, b >> 4]),
                };
                let factors = [half(first), -half(first >> 16)];
                for side in 0..2 {
                    affine.scale[side] = factors[0] * f32::from(scale[side].cast_signed());
                    affine.minimum[side] = factors[1] * f32::from(minimum[side]);
                }
            }
        }
        affine
    }

    /// Dequantises row `index` to F32, one value at a time. This is the definition of every packed encoding.
    pub fn decode_row(&self, words: &[u32], index: usize, out: &mut [f32]) {
        let row = &words[index * self.row_words..];
        let shuffle = self.shuffle(words, index / self.shape[1]);
        let [low, high] = self.bits;
        for (sub_block, out) in out.chunks_mut(SUB_BLOCK).enumerate() {
            let mut affine = self.affine(row, sub_block / self.fields[0].sub_blocks, sub_block);
            for (column, out) in out.iter_mut().enumerate() {
                let part = |start: usize, bits: usize| {
                    let (quad, byte) = (column / 4, column % 4);
                    row[start + sub_block * bits + quad % bits] >> (8 * byte + bits * (quad / bits)) & ((1 << bits) - 1)
                };
                let code = part(0, low) | if high > 0 { part(self.sub_blocks() * low, high) << low } else { 0 };
                let code = self.table.map_or(code as u8, |table| table[code as usize]);
                if let Some(groups) = shuffle {
                    affine = self.affine(
                        row,
                        usize::from(groups[sub_block * SUB_BLOCK + column]).min(self.groups() - 1),
                        sub_block,
                    );
                }
                *out = (f32::from(code) - affine.zero) * affine.scale[column / 16] + affine.minimum[column / 16];
            }
        }
    }
}

/// The longest row: short enough that a U16 numbers its groups.
const MAX_DEPTH: usize = 1 << 21;

/// The mask of `bits` low bits in each byte of a quad.
pub const fn quad_mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// The scale that a byte of [`Scales::Exponent`] stands for. The two smallest are subnormal.
#[inline(always)]
pub fn exponent_scale(byte: u8) -> f32 {
    let exponent = u32::from(byte);
    f32::from_bits(if exponent < 2 { (exponent + 1) << 21 } else { (exponent - 1) << 23 })
}

//! The one layout that every packed encoding takes, on every device and in records.
//!
//! A value is `(code − zero) · scale + minimum`, where [`Codes`] says what a code stands for. A row is cut into
//! *sub-blocks* of 32 values, and is stored as 32-bit words in five runs, then padded to 128 bits:
//!
//! 1. the low bits of each sub-block's codes;
//! 2. their high bits, if codes have 3, 5 or 6;
//! 3. and 4. two [`Field`]s of scales, as [`Scales`] describes;
//! 5. a field of the high bits of a [`Grid`]'s indices.
//!
//! A *quad* is four neighbouring codes, one in each byte of a word. A sub-block's `n` bits take `n` words, with
//! quad `i` in word `i % n`, shifted up by `n · (i / n)`. So one shift and one mask yield four codes.

use burn::tensor::DType;
use half::{bf16, f16};

use super::definition::{Codes, Definition, Fine, Scales, e4m3};
use super::grid::{self, Grid};
use super::row::Quads;
use crate::{Encoding, Error, Integers, Result};

/// Weights in a sub-block: the smallest run of a row that is packed and dequantised as a whole.
pub const SUB_BLOCK: usize = 32;
/// Sub-blocks in a K-quant or IQ4_XS block of 256 weights, which GGML calls a super-block.
pub const BLOCK: usize = 8;

/// The int16 that a sub-block's largest activation is quantised to in relaxed products: the largest multiple of 256
/// that a signed high byte and a signed low byte hold.
#[cfg(any(feature = "gpu", target_arch = "x86_64"))]
pub const LARGEST_INT16: f32 = 32_512.0;

/// [`Field`]s in a row.
pub const FIELDS: usize = 3;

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
/// U16 `[experts, in]`: each column's group. Codes that index a grid have that grid there, for the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// `[experts, out, in]`.
    pub shape: [usize; 3],
    /// How many low bits a code has, and how many high bits.
    pub bits: [usize; 2],
    pub codes: Codes,
    /// The largest value that a code can have, after any look-up.
    pub largest_code: u8,
    /// The zero point of every code, unless groups have their own.
    pub zero: u8,
    pub scales: Scales,
    pub fields: [Field; FIELDS],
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
        let Some(Definition { bits, codes, zero, scales, block }) = Definition::of(encoding) else {
            return refuse("is not packed");
        };
        if let Scales::Grouped(Integers { bits, group, scales, .. }) = scales {
            if ![4, 8].contains(&bits) || Encoding::of(scales).is_none() {
                return refuse("must have codes of 4 or 8 bits, and F16, BF16 or F32 scales");
            } else if !(1..=MAX_DEPTH).contains(&group) || !group.is_multiple_of(SUB_BLOCK) {
                return refuse("must have groups that are a multiple of 32");
            }
        }
        let multiple = block.map_or(SUB_BLOCK, |[values, _]| values);
        if !depth.is_multiple_of(multiple) {
            return refuse(&format!("must have rows that are a multiple of {multiple}"));
        } else if shape.contains(&0) || depth > MAX_DEPTH || experts.saturating_mul(out) > i32::MAX as usize {
            return refuse("is empty or too large");
        }
        let largest_code = match codes {
            Codes::Table(table) => table.into_iter().fold(0, u8::max),
            Codes::Grid(_) => grid::LARGEST_CODE,
            Codes::Plain | Codes::Fp8 => u8::MAX >> (8 - bits[0] - bits[1]),
        };
        let fields = [Field { start: 0, bytes: 0, sub_blocks: 1 }; FIELDS];
        Ok(Self { shape, bits, codes, largest_code, zero, scales, fields, row_words: 0 }.laid_out())
    }

    /// Places the fields, and sizes a row.
    fn laid_out(self) -> Self {
        let [first, second] = self.scales.entries(self.sub_blocks());
        let third = match self.grid().map_or(0, |grid| grid.indices() * grid.stride()) {
            4 => [1, 2],
            bits => [bits / 8, 1],
        };
        let mut end = self.sub_blocks() * (self.bits[0] + self.bits[1]);
        let fields = [first, second, third].map(|[bytes, sub_blocks]| {
            let field = Field { start: end, bytes, sub_blocks };
            end += (self.sub_blocks().div_ceil(sub_blocks) * bytes).div_ceil(4);
            field
        });
        Self { fields, row_words: end.next_multiple_of(4), ..self }
    }

    /// The packing that its rows have once their codes have been looked up in their grid, if they have one.
    pub fn widened(&self) -> Self {
        if self.grid().is_some() { Self { bits: [8, 0], codes: Codes::Plain, ..*self }.laid_out() } else { *self }
    }

    pub fn grid(&self) -> Option<Grid> {
        if let Codes::Grid(grid) = self.codes { Some(grid) } else { None }
    }

    pub fn table(&self) -> Option<[u8; 16]> {
        if let Codes::Table(table) = self.codes { Some(table) } else { None }
    }

    /// Whether relaxed products can multiply its codes as integers, and scale the sums.
    #[cfg(any(feature = "gpu", target_arch = "x86_64"))]
    pub fn has_integer_products(&self) -> bool {
        self.codes != Codes::Fp8 && !self.is_shuffled()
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

    /// Whether the halves of a sub-block have scales of their own.
    pub fn scales_halves(&self) -> bool {
        matches!(
            self.scales,
            Scales::Nested(Fine::TwoScales | Fine::TwoPairs) | Scales::Odd { halves: true, .. } | Scales::SmallFloats
        )
    }

    /// Whether groups have zeros of their own.
    #[cfg(target_arch = "x86_64")]
    pub fn has_zeros(&self) -> bool {
        matches!(self.scales, Scales::Grouped(format) if format.zeros)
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
        let shuffle = if self.is_shuffled() { self.shape[0] * self.shape[2] / 2 } else { 0 };
        self.rows_end() + shuffle + self.grid().map_or(0, Grid::words)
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
            Scales::Odd { halves, divisor } => {
                let own = self.fields[1].entry(row, sub_block / self.fields[1].sub_blocks);
                let nibbles = if halves { [0, 1] } else { [sub_block % 2; 2] };
                affine.scale =
                    nibbles.map(|at| half(first) / f32::from(divisor) * (2 * (own >> (4 * at) & 15) + 1) as f32);
            }
            Scales::SmallFloats => {
                let [a, b, ..] = self.fields[1].entry(row, sub_block).to_le_bytes();
                affine.scale = [a, b].map(|byte| 0.5 * e4m3(byte) * f32::from_bits(first));
            }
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

    /// The 8-bit codes of a sub-block of `row`, whose codes index `grid`.
    #[inline(always)]
    pub fn widen(&self, grid: Grid, row: &[u32], sub_block: usize) -> Quads {
        let [low, high] = grid.bits();
        let lows = &row[sub_block * low..][..low];
        let third = if high > 0 { row[self.sub_blocks() * low + sub_block] } else { 0 };
        let bit = sub_block * grid.indices() * grid.stride();
        let highs = if grid.stride() > 0 { row[self.fields[2].start + bit / 32] >> (bit % 32) } else { 0 };
        grid.widen([lows[0], lows[low - 1], third], highs)
    }

    /// Dequantises row `index` to F32, one value at a time. This is the definition of every packed encoding.
    pub fn decode_row(&self, words: &[u32], index: usize, out: &mut [f32]) {
        let row = &words[index * self.row_words..];
        let shuffle = self.shuffle(words, index / self.shape[1]);
        let [low, high] = self.bits;
        for (sub_block, out) in out.chunks_mut(SUB_BLOCK).enumerate() {
            let mut affine = self.affine(row, sub_block / self.fields[0].sub_blocks, sub_block);
            let widened = self.grid().map(|grid| self.widen(grid, row, sub_block)).unwrap_or_default();
            for (column, out) in out.iter_mut().enumerate() {
                let part = |start: usize, bits: usize| {
                    let (quad, byte) = (column / 4, column % 4);
                    row[start + sub_block * bits + quad % bits] >> (8 * byte + bits * (quad / bits)) & ((1 << bits) - 1)
                };
                let code = part(0, low) | if high > 0 { part(self.sub_blocks() * low, high) << low } else { 0 };
                let code = match self.codes {
                    Codes::Plain => code as f32,
                    Codes::Table(table) => table[code as usize].into(),
                    Codes::Grid(_) => widened[column / 4].to_le_bytes()[column % 4].into(),
                    Codes::Fp8 => e4m3(code as u8),
                };
                if let Some(groups) = shuffle {
                    affine = self.affine(
                        row,
                        usize::from(groups[sub_block * SUB_BLOCK + column]).min(self.groups() - 1),
                        sub_block,
                    );
                }
                *out = (code - affine.zero) * affine.scale[column / 16] + affine.minimum[column / 16];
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

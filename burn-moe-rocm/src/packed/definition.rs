//! What each packed encoding is made of: one kind of codes and one kind of scales. Decoders know those kinds, and no
//! encoding by name.

use burn::tensor::DType;

use super::grid::{self, Grid};
use super::packing::{BLOCK, SUB_BLOCK};
use crate::{Encoding, Integers};

/// IQ4's values, plus 128.
const IQ4: Codes = Codes::Table([1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241]);
/// Twice the values of E2M1, plus 12.
const FP4: Codes = Codes::Table([12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0]);

/// What a stored code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// Itself.
    Plain,
    /// The entry of this table that its four bits index.
    Table([u8; 16]),
    /// Part of an index into a grid, or a sign.
    Grid(Grid),
    /// An E4M3 float. It is never NaN: its group's scale is instead.
    Fp8,
}

/// How an encoding stores its scales, zeros and minima in a row's first two [`Field`](super::packing::Field)s.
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
    /// For each block: an F16 factor. For each sub-block, or each of its `halves`: four bits `s`, meaning
    /// `(2s + 1) / divisor`.
    Odd { halves: bool, divisor: u8 },
    /// For each row: an F32 factor. For each half of a sub-block: a positive E4M3 float, meaning half of itself.
    SmallFloats,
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

#[derive(Clone, Copy)]
pub struct Definition {
    /// How many low bits a code has, and how many high bits.
    pub bits: [usize; 2],
    pub codes: Codes,
    /// The zero point of every code, unless groups have their own.
    pub zero: u8,
    pub scales: Scales,
    /// The values and the bytes in GGML's block, if it is one of GGML's types.
    pub block: Option<[usize; 2]>,
}

impl Definition {
    /// `None` for plain floats.
    pub fn of(encoding: Encoding) -> Option<Self> {
        use Codes::Plain;
        use Fine::{Scale, ScaleAndMinimum, TwoPairs, TwoScales};
        const SHORT: usize = SUB_BLOCK;
        const LONG: usize = BLOCK * SUB_BLOCK;
        let new = |bits, codes, zero, scales, block| Self { bits, codes, zero, scales, block: Some(block) };
        let grid = |grid: Grid, halves, divisor, bytes| {
            new(grid.bits(), Codes::Grid(grid), grid::ZERO, Scales::Odd { halves, divisor }, [LONG, bytes])
        };
        let grouped = |codes, zero, format: Integers| Self {
            bits: [format.bits, 0],
            codes,
            zero,
            scales: Scales::Grouped(format),
            block: None,
        };
        let one_scale = Scales::Grouped(Integers::new(8, SUB_BLOCK, DType::F16));
        Some(match encoding {
            Encoding::Q4_0 => new([4, 0], Plain, 8, one_scale, [SHORT, 18]),
            Encoding::Q4_1 => new([4, 0], Plain, 0, Scales::WithMinimum, [SHORT, 20]),
            Encoding::Q5_0 => new([4, 1], Plain, 16, one_scale, [SHORT, 22]),
            Encoding::Q5_1 => new([4, 1], Plain, 0, Scales::WithMinimum, [SHORT, 24]),
            Encoding::Q8_0 => new([8, 0], Plain, 128, one_scale, [SHORT, 34]),
            Encoding::Q2K => new([2, 0], Plain, 0, Scales::Nested(TwoPairs), [LONG, 84]),
            Encoding::Q3K => new([2, 1], Plain, 4, Scales::Nested(TwoScales), [LONG, 110]),
            Encoding::Q4K => new([4, 0], Plain, 0, Scales::Nested(ScaleAndMinimum), [LONG, 144]),
            Encoding::Q5K => new([4, 1], Plain, 0, Scales::Nested(ScaleAndMinimum), [LONG, 176]),
            Encoding::Q6K => new([4, 2], Plain, 32, Scales::Nested(TwoScales), [LONG, 210]),
            Encoding::Iq4Nl => new([4, 0], IQ4, 128, one_scale, [SHORT, 18]),
            Encoding::Iq4Xs => new([4, 0], IQ4, 128, Scales::Nested(Scale), [LONG, 136]),
            Encoding::Mxfp4 => new([4, 0], FP4, 12, Scales::Exponent, [SHORT, 17]),
            Encoding::Nvfp4 => new([4, 0], FP4, 12, Scales::SmallFloats, [2 * SHORT, 36]),
            Encoding::Iq3S => grid(Grid::IQ3_S, false, 1, 110),
            Encoding::Iq3Xxs => grid(Grid::IQ3_XXS, false, 4, 98),
            Encoding::Iq2S => grid(Grid::IQ2_S, true, 8, 82),
            Encoding::Iq2Xs => grid(Grid::IQ2_XS, true, 8, 74),
            Encoding::Iq2Xxs => grid(Grid::IQ2_XXS, false, 8, 66),
            Encoding::Iq1M => grid(Grid::IQ1, true, 8, 56),
            Encoding::Iq1S => grid(Grid::IQ1, false, 8, 50),
            Encoding::Integers(format) => grouped(Plain, if format.bits == 4 { 8 } else { 128 }, format),
            Encoding::Fp8 { group } => grouped(Codes::Fp8, 0, Integers::new(8, group, DType::F32)),
            Encoding::F32 | Encoding::F16 | Encoding::Bf16 => return None,
        })
    }
}

impl Scales {
    /// For either field in a row of `sub_blocks`: the bytes of an entry, and the sub-blocks that share one.
    pub fn entries(self, sub_blocks: usize) -> [[usize; 2]; 2] {
        match self {
            Self::Grouped(it) => [it.scales.size(), it.zeros.into()].map(|bytes| [bytes, it.group / SUB_BLOCK]),
            Self::WithMinimum => [[4, 1], [0, 1]],
            Self::Exponent => [[1, 1], [0, 1]],
            Self::Nested(fine) => [[4, BLOCK], [if fine == Fine::Scale { 1 } else { 2 }, 1]],
            Self::Odd { halves, .. } => [[2, BLOCK], [1, if halves { 1 } else { 2 }]],
            Self::SmallFloats => [[4, sub_blocks], [2, 1]],
        }
    }
}

/// The value of an E4M3 float that is not NaN.
#[inline(always)]
pub fn e4m3(byte: u8) -> f32 {
    let fields = u32::from(byte & 127) << 20;
    // A subnormal is its mantissa under the smallest exponent, less the leading one.
    let size = if byte & 0x78 == 0 {
        f32::from_bits(fields + (121 << 23)) - 0.015625
    } else {
        f32::from_bits(fields + (120 << 23))
    };
    f32::from_bits(size.to_bits() | u32::from(byte & 128) << 24)
}

use std::fmt;

use burn::tensor::DType;

use crate::Result;
use crate::packed::Packing;

/// How a weight's values are stored. All but the first three are *packed*: see [`Packed`](crate::Packed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// GGML's Q4_0: 4-bit codes, with an F16 scale for each 32 weights.
    Q4_0,
    /// GGML's Q4_1: 4-bit codes, with an F16 scale and minimum for each 32 weights.
    Q4_1,
    /// GGML's Q5_0: 5-bit codes, with an F16 scale for each 32 weights.
    Q5_0,
    /// GGML's Q5_1: 5-bit codes, with an F16 scale and minimum for each 32 weights.
    Q5_1,
    /// GGML's Q8_0: 8-bit codes, with an F16 scale for each 32 weights.
    Q8_0,
    /// GGML's Q2_K: 2-bit codes in blocks of 256, with a 4-bit scale and minimum for each 16 weights.
    Q2K,
    /// GGML's Q3_K: 3-bit codes in blocks of 256, with a 6-bit scale for each 16 weights.
    Q3K,
    /// GGML's Q4_K: 4-bit codes in blocks of 256, with a 6-bit scale and minimum for each 32 weights.
    Q4K,
    /// GGML's Q5_K: 5-bit codes in blocks of 256, with a 6-bit scale and minimum for each 32 weights.
    Q5K,
    /// GGML's Q6_K: 6-bit codes in blocks of 256, with an 8-bit scale for each 16 weights.
    Q6K,
    /// GGML's IQ4_NL: 4-bit indices into a fixed table, with an F16 scale for each 32 weights.
    Iq4Nl,
    /// GGML's IQ4_XS: 4-bit indices into IQ4_NL's table, in blocks of 256, with a 6-bit scale for each 32 weights.
    Iq4Xs,
    /// MXFP4: 4-bit floats (E2M1), with a power-of-two scale for each 32 weights.
    Mxfp4,
    /// GGML's IQ3_S: 3.44 bits a weight, as signed runs of four from a fixed codebook.
    Iq3S,
    /// GGML's IQ3_XXS: 3.06 bits a weight, as signed runs of four from a fixed codebook.
    Iq3Xxs,
    /// GGML's IQ2_S: 2.56 bits a weight, as signed runs of eight from a fixed codebook.
    Iq2S,
    /// GGML's IQ2_XS: 2.31 bits a weight, as signed runs of eight from a fixed codebook.
    Iq2Xs,
    /// GGML's IQ2_XXS: 2.06 bits a weight, as signed runs of eight from a fixed codebook.
    Iq2Xxs,
    /// GGML's IQ1_M: 1.75 bits a weight, as runs of eight ternary values from a fixed codebook.
    Iq1M,
    /// GGML's IQ1_S: 1.56 bits a weight, as runs of eight ternary values from a fixed codebook.
    Iq1S,
    /// NVFP4: 4-bit floats (E2M1), with an E4M3 scale for each 16 weights and an F32 factor for each row.
    Nvfp4,
    /// FP8: E4M3 floats, with an F32 scale for each group of a row.
    Fp8 {
        /// Columns in a group: a multiple of 32, though a row's last may be shorter.
        group: usize,
    },
    /// The integers of GPTQ, AWQ and compressed-tensors.
    Integers(Integers),
}

/// Unsigned integers that mean `(code − zero) · scale`, with a scale and a zero for each group of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Integers {
    pub(crate) bits: usize,
    pub(crate) group: usize,
    pub(crate) scales: DType,
    pub(crate) zeros: bool,
    pub(crate) shuffled: bool,
}

impl Integers {
    /// Codes of 4 or 8 `bits`, in groups of `group` columns: a multiple of 32, though a row's last may be
    /// shorter. Scales are F16, BF16 or F32, and the zero is `2^(bits − 1)`.
    pub fn new(bits: usize, group: usize, scales: DType) -> Self {
        Self { bits, group, scales, zeros: false, shuffled: false }
    }

    /// Whether each group has a zero of its own.
    #[must_use]
    pub fn with_zeros(self, zeros: bool) -> Self {
        Self { zeros, ..self }
    }

    /// Whether a table gives each column's group, as under GPTQ's `desc_act`. That is slower to read.
    #[must_use]
    pub fn shuffled(self, shuffled: bool) -> Self {
        Self { shuffled, ..self }
    }
}

impl Encoding {
    /// GGML's block types. Saved records number them by this order, so it may only grow.
    pub const BLOCKS: &[Self] = &[
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
        Self::Iq3S,
        Self::Iq3Xxs,
        Self::Iq2S,
        Self::Iq2Xs,
        Self::Iq2Xxs,
        Self::Iq1M,
        Self::Iq1S,
        Self::Nvfp4,
    ];

    /// The encoding of a plain tensor of `dtype`, if it is one.
    pub fn of(dtype: DType) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16].into_iter().find(|encoding| encoding.dtype() == Some(dtype))
    }

    /// The dtype of its tensor, unless it is packed.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::Bf16 => Some(DType::BF16),
            _ => None,
        }
    }

    /// The size on a device of a weight of shape `[experts, out, in]`, or why there can be no such weight.
    pub fn bytes(self, shape: [usize; 3]) -> Result<u64> {
        Ok(match self.dtype() {
            Some(dtype) => shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64)),
            None => 4 * Packing::new(self, shape)?.words() as u64,
        })
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::Q4_0 => "Q4_0",
            Self::Q4_1 => "Q4_1",
            Self::Q5_0 => "Q5_0",
            Self::Q5_1 => "Q5_1",
            Self::Q8_0 => "Q8_0",
            Self::Q2K => "Q2_K",
            Self::Q3K => "Q3_K",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
            Self::Iq4Nl => "IQ4_NL",
            Self::Iq4Xs => "IQ4_XS",
            Self::Mxfp4 => "MXFP4",
            Self::Iq3S => "IQ3_S",
            Self::Iq3Xxs => "IQ3_XXS",
            Self::Iq2S => "IQ2_S",
            Self::Iq2Xs => "IQ2_XS",
            Self::Iq2Xxs => "IQ2_XXS",
            Self::Iq1M => "IQ1_M",
            Self::Iq1S => "IQ1_S",
            Self::Nvfp4 => "NVFP4",
            Self::Fp8 { .. } => "FP8_E4M3",
            Self::Integers(Integers { bits, group, zeros, shuffled, .. }) => {
                let (zeros, shuffled) = (if *zeros { "_ASYM" } else { "" }, if *shuffled { "_SHUFFLED" } else { "" });
                return write!(f, "INT{bits}_G{group}{zeros}{shuffled}");
            }
        })
    }
}

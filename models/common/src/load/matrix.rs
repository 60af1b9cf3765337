//! One stored matrix, in any encoding that can be read, a row at a time.

use std::borrow::Cow;

use burn::tensor::DType;
use burn_moe_checkpoint::{Element, StoredTensor};
use burn_moe_rocm::{Encoding, Packed};
use bytes::Bytes;
use half::{bf16, f16};

use super::integers::IntegerMatrix;
use super::quantization_config::Mx;

/// The number of values that share a scale in the microscaling (MX) formats.
pub const MX_BLOCK: usize = 32;
/// The same in NVFP4.
pub const NV_BLOCK: usize = 16;
/// The values in GGML's block of NVFP4.
const NV_GGML_BLOCK: usize = 64;

/// The bytes of an unquantised F32, F16 or BF16 tensor, which need not be aligned.
#[derive(Clone, Debug)]
pub struct Floats {
    pub dtype: DType,
    pub bytes: Bytes,
}

impl Floats {
    pub fn of(tensor: &StoredTensor) -> Option<Self> {
        let dtype = match tensor.element {
            Element::F32 => DType::F32,
            Element::F16 => DType::F16,
            Element::Bf16 => DType::BF16,
            _ => return None,
        };
        Some(Self { dtype, bytes: tensor.bytes.clone() })
    }

    pub fn at(&self, index: usize) -> f32 {
        match self.dtype {
            DType::F16 => f16::from_le_bytes(self.bytes.as_chunks().0[index]).to_f32(),
            DType::BF16 => bf16::from_le_bytes(self.bytes.as_chunks().0[index]).to_f32(),
            _ => f32::from_le_bytes(self.bytes.as_chunks().0[index]),
        }
    }
}

/// A stored matrix, `[rows, depth]`. A stack of experts counts as one matrix of all its rows.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub rows: usize,
    pub depth: usize,
    pub data: Data,
}

#[derive(Clone, Debug)]
pub enum Data {
    Plain(Floats),
    /// Quantised blocks of a GGML type such as Q4_K, as a GGUF file stores them.
    Blocks(Encoding, Bytes),
    Integers(IntegerMatrix),
    /// MXFP4 or MXFP6: codes packed along each row from the low bits up, and an E8M0 scale for each [`MX_BLOCK`].
    Mx {
        element: Mx,
        codes: Bytes,
        exponents: Bytes,
    },
    /// NVFP4 as safetensors hold it: codes packed along each row from the low bits up, an E4M3 scale for each
    /// [`NV_BLOCK`], and a factor of them all.
    Nvfp4 {
        codes: Bytes,
        scales: Bytes,
        factor: f32,
    },
    /// NVFP4 in GGML's blocks, with a factor for each expert.
    ScaledBlocks(Bytes, Vec<f32>),
    /// FP8: E4M3 codes, and a scale for each `block` of `[rows, columns]`.
    Fp8 {
        codes: Bytes,
        scales: Floats,
        block: [usize; 2],
    },
}

impl Matrix {
    /// The encoding that can hold the matrix as it is stored. `None` for MXFP6, which must be dequantised.
    pub fn encoding(&self) -> Option<Encoding> {
        match &self.data {
            Data::Plain(floats) => Encoding::of(floats.dtype),
            Data::Blocks(encoding, _) => Some(*encoding),
            Data::Integers(integers) => Some(Encoding::Integers(integers.format())),
            Data::Mx { element: Mx::Fp4, .. } => Some(Encoding::Mxfp4),
            Data::Mx { .. } => None,
            Data::Nvfp4 { .. } | Data::ScaledBlocks(..) => Some(Encoding::Nvfp4),
            Data::Fp8 { block: [_, width], .. } => Some(Encoding::Fp8 { group: *width }),
        }
    }

    /// The name of the stored format, such as `MXFP6_E2M3` or `FP8_E4M3`.
    pub fn name(&self) -> String {
        match &self.data {
            Data::Mx { element: Mx::Fp6(bits), .. } => format!("MXFP6_E{bits}M{}", 5 - bits),
            _ => self.encoding().map(|encoding| encoding.to_string()).unwrap_or_default(),
        }
    }

    /// What multiplies a row of NVFP4 besides its blocks' scales.
    pub fn factor(&self, row: usize) -> f32 {
        match &self.data {
            Data::Nvfp4 { factor, .. } => *factor,
            Data::ScaledBlocks(_, factors) => factors[row / (self.rows / factors.len())],
            _ => 1.0,
        }
    }

    /// Copies the codes of a row of FP8, and the scale of each group.
    pub fn fill_fp8(&self, row: usize, out: &mut [u8], out_scales: &mut [f32]) {
        let Data::Fp8 { codes, scales, block: [height, _] } = &self.data else {
            unreachable!("{} is no FP8", self.name())
        };
        out.copy_from_slice(self.row_of(codes, row));
        let first = row / height * out_scales.len();
        out_scales.iter_mut().zip(first..).for_each(|(out, at)| *out = scales.at(at));
    }

    fn row_of<'a>(&self, bytes: &'a [u8], row: usize) -> &'a [u8] {
        let length = bytes.len() / self.rows;
        &bytes[row * length..][..length]
    }

    /// A row's bytes in [`encoding`](Self::encoding), unless that is integers or FP8. Those of NVFP4 lack its
    /// [`factor`](Self::factor).
    pub fn bytes(&self, row: usize) -> Cow<'_, [u8]> {
        match &self.data {
            Data::Plain(Floats { bytes, .. }) | Data::Blocks(_, bytes) | Data::ScaledBlocks(bytes, _) => {
                self.row_of(bytes, row).into()
            }
            // GGML's block is the exponent, then codes `j` and `j + 16` in each byte.
            Data::Mx { element: Mx::Fp4, codes, exponents } => {
                let mut blocks = Vec::with_capacity(self.depth / MX_BLOCK * 17);
                for (codes, &exponent) in self.row_of(codes, row).chunks(16).zip(self.row_of(exponents, row)) {
                    let code = |at: usize| codes[at / 2] >> (at % 2 * 4) & 15;
                    blocks.push(exponent);
                    blocks.extend((0..16).map(|at| code(at) | code(at + 16) << 4));
                }
                blocks.into()
            }
            // GGML's block is four scales, then for each codes `j` and `j + 8` in each byte. Zeros fill the last.
            Data::Nvfp4 { codes, scales, .. } => {
                let mut blocks = vec![0; self.depth.div_ceil(NV_GGML_BLOCK) * 36];
                for (group, (codes, &scale)) in
                    self.row_of(codes, row).chunks(8).zip(self.row_of(scales, row)).enumerate()
                {
                    let block = &mut blocks[group / 4 * 36..];
                    let code = |at: usize| codes[at / 2] >> (at % 2 * 4) & 15;
                    block[group % 4] = scale;
                    (0..8).for_each(|at| block[4 + group % 4 * 8 + at] = code(at) | code(at + 8) << 4);
                }
                blocks.into()
            }
            _ => unreachable!("{} is not kept as bytes", self.name()),
        }
    }

    /// Writes a row to `out` as `depth` F32 values, dequantising it if need be.
    pub fn expand_row(&self, row: usize, out: &mut [f32]) {
        match &self.data {
            Data::Plain(floats) => out.iter_mut().zip(row * self.depth..).for_each(|(out, at)| *out = floats.at(at)),
            Data::Integers(integers) => integers.expand_row(row, out),
            Data::Mx { element: Mx::Fp6(bits), codes, exponents } => {
                let (codes, exponents) = (self.row_of(codes, row).as_chunks().0, self.row_of(exponents, row));
                for (index, (out, &[a, b, c])) in out.chunks_mut(4).zip(codes).enumerate() {
                    let scale = power_of_two(i32::from(exponents[4 * index / MX_BLOCK]) - 127);
                    for (at, out) in out.iter_mut().enumerate() {
                        let code = u32::from_le_bytes([a, b, c, 0]) >> (6 * at);
                        *out = small_float(code as u8, *bits, 5 - bits) * scale;
                    }
                }
            }
            Data::Fp8 { codes, scales, block: [height, width] } => {
                let first = row / height * self.depth.div_ceil(*width);
                for (index, (out, codes)) in
                    out.chunks_mut(*width).zip(self.row_of(codes, row).chunks(*width)).enumerate()
                {
                    let scale = scales.at(first + index);
                    for (out, &code) in out.iter_mut().zip(codes) {
                        *out = if code & 127 == 127 { f32::NAN } else { small_float(code, 4, 3) * scale };
                    }
                }
            }
            Data::Nvfp4 { .. } | Data::ScaledBlocks(..) => {
                let shape = [1, 1, self.depth.next_multiple_of(NV_GGML_BLOCK)];
                let packed = Packed::from_blocks(Encoding::Nvfp4, shape, |_| self.bytes(row));
                let values =
                    packed.and_then(|it| it.with_factors(|_| self.factor(row))).expect("whole blocks").expand();
                out.copy_from_slice(&bytemuck::cast_slice(values.as_bytes())[..self.depth]);
            }
            Data::Blocks(..) | Data::Mx { .. } => {
                let packed = self
                    .encoding()
                    .and_then(|it| Packed::from_blocks(it, [1, 1, self.depth], |_| self.bytes(row)).ok());
                let values = packed.expect("rows are whole blocks").expand();
                out.copy_from_slice(bytemuck::cast_slice(values.as_bytes()));
            }
        }
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f64::from_bits(((exponent + 1023) as u64) << 52) as f32
}

/// Decodes an FP6 or FP8 number: a sign, an exponent and a mantissa in the low bits of `code`, with
/// subnormals and the usual bias.
fn small_float(code: u8, exponent_bits: u8, mantissa_bits: u8) -> f32 {
    let (exponent, mantissa) = (code >> mantissa_bits & ((1 << exponent_bits) - 1), code & ((1 << mantissa_bits) - 1));
    let bias = (1 << (exponent_bits - 1)) - 1 + i32::from(mantissa_bits);
    let magnitude =
        f32::from(mantissa | u8::from(exponent > 0) << mantissa_bits) * power_of_two(i32::from(exponent.max(1)) - bias);
    if code >> (exponent_bits + mantissa_bits) & 1 == 1 { -magnitude } else { magnitude }
}

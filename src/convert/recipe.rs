//! Which encoding each tensor gets. The quantisation mixes are llama.cpp's, so a name means the
//! same size here as there.

use std::fmt;
use std::str::FromStr;

use burn_moe_common::convert::{Format, Values, layer_of};
use half::{bf16, f16};

use crate::{Encoding, Error, Result};

/// The type of a converted model's weights. A folder of safetensors takes only the first three.
///
/// In a GGUF file, norms, routers and convolutions are always F32, and a matrix whose rows are not whole blocks gets
/// a type with shorter ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightType {
    /// `f32`.
    F32,
    /// `f16`.
    F16,
    /// `bf16`.
    Bf16,
    /// `q8_0`: 8.5 bits a weight.
    Q8_0,
    /// `q6_k`: 6.6 bits a weight.
    Q6K,
    /// `q5_k_m`: 5.5 bits a weight, with Q6_K for the tensors that matter most.
    Q5KM,
    /// `q4_k_m`: 4.5 bits a weight, with Q6_K for the tensors that matter most.
    Q4KM,
    /// `mxfp4`: 4.25 bits for routed experts, and Q8_0 for the rest.
    Mxfp4,
}

impl WeightType {
    /// Every type that weights can be converted to.
    pub const ALL: &[Self] =
        &[Self::F32, Self::F16, Self::Bf16, Self::Q8_0, Self::Q6K, Self::Q5KM, Self::Q4KM, Self::Mxfp4];

    /// The type's name, the encoding of most of its tensors, and its GGUF `general.file_type`.
    fn facts(self) -> (&'static str, Encoding, usize) {
        match self {
            Self::F32 => ("f32", Encoding::F32, 0),
            Self::F16 => ("f16", Encoding::F16, 1),
            Self::Bf16 => ("bf16", Encoding::Bf16, 32),
            Self::Q8_0 => ("q8_0", Encoding::Q8_0, 7),
            Self::Q6K => ("q6_k", Encoding::Q6K, 18),
            Self::Q5KM => ("q5_k_m", Encoding::Q5K, 17),
            Self::Q4KM => ("q4_k_m", Encoding::Q4K, 15),
            Self::Mxfp4 => ("mxfp4", Encoding::Q8_0, 38),
        }
    }

    /// The type's name, such as `q4_k_m`, which it is also parsed from.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    pub(super) fn file_type(self) -> usize {
        self.facts().2
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for WeightType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|kind| kind.name()).collect();
            Error::Convert(format!("the type {name:?} is not one of {}", names.join(", ")))
        })
    }
}

/// A tensor, and what it is to be written as.
pub struct Planned {
    pub name: String,
    pub values: Values,
    pub encoding: Encoding,
}

/// The tensors with their encodings, in the order of writing.
pub fn plan(tensors: Vec<(String, Values)>, kind: WeightType, format: Format) -> Result<Vec<Planned>> {
    let usual = kind.facts().1;
    let mix = Mix {
        kind,
        layers: tensors.iter().filter_map(|(name, _)| layer_of(name)).max().map_or(0, |last| last + 1),
        experts: tensors.iter().find(|(name, _)| name.ends_with("ffn_gate_inp.weight")).map_or(0, |it| it.1.rows()),
        tied: tensors.iter().all(|(name, _)| name != "output.weight"),
    };
    if format == Format::Hub && usual.dtype().is_none() {
        return Err(Error::Convert(format!(
            "a folder of safetensors cannot hold {kind}; choose f32, f16 or bf16, or a name that ends in .gguf"
        )));
    } else if kind == WeightType::Mxfp4 && mix.experts == 0 {
        return Err(Error::Convert("mxfp4 is only for experts, and this model has none".into()));
    }

    let choose = |(name, values): (String, Values)| {
        let encoding = match format {
            Format::Gguf => fitting(mix.encoding(&name, &values), values.depth()),
            // Vectors take no room, so they lose no bits.
            Format::Hub if values.shape().len() == 1 && !is_exact(&values.open().floats(0), usual) => Encoding::F32,
            _ => usual,
        };
        Planned { name, values, encoding }
    };
    let mut planned: Vec<_> = tensors.into_iter().map(choose).collect();
    if format == Format::Hub {
        // Safetensors has no padding, so this is what keeps every tensor aligned.
        planned.sort_by_key(|tensor| tensor.encoding != Encoding::F32);
    }
    Ok(planned)
}

fn is_exact(values: &[f32], encoding: Encoding) -> bool {
    values.iter().all(|&value| match encoding {
        Encoding::F16 => f16::from_f32(value).to_f32() == value,
        Encoding::Bf16 => bf16::from_f32(value).to_f32() == value,
        _ => true,
    })
}

struct Mix {
    kind: WeightType,
    layers: usize,
    experts: usize,
    tied: bool,
}

impl Mix {
    fn encoding(&self, name: &str, values: &Values) -> Encoding {
        let usual = self.kind.facts().1;
        let is_mixed = matches!(self.kind, WeightType::Q4KM | WeightType::Q5KM);
        let role = name.rsplit('.').nth(1).unwrap_or(name);
        if values.shape().len() == 1 || matches!(role, "ffn_gate_inp" | "ssm_conv1d") {
            return Encoding::F32;
        }
        // The first and last eighth of the layers, and every third between them.
        let favoured = layer_of(name).is_some_and(|layer| {
            layer.checked_sub(self.layers / 8).is_none_or(|inner| inner % 3 == 2) || layer >= 7 * self.layers / 8
        });
        // With so few experts, llama.cpp spends more on attention.
        let few_experts = self.experts == 8 && usual.dtype().is_none();
        match role {
            "attn_k" | "attn_v" | "attn_qkv" if few_experts => Encoding::Q8_0,
            "attn_output" if few_experts && is_mixed => Encoding::Q5K,
            "ffn_gate_exps" | "ffn_up_exps" | "ffn_down_exps" if self.kind == WeightType::Mxfp4 => Encoding::Mxfp4,
            "output" if is_mixed => Encoding::Q6K,
            "token_embd" if is_mixed && self.tied => Encoding::Q6K,
            "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" if is_mixed && favoured => {
                Encoding::Q6K
            }
            _ => usual,
        }
    }
}

/// `encoding`, or if rows of `depth` are not whole blocks of it, one that has shorter blocks and no fewer bits.
fn fitting(encoding: Encoding, depth: usize) -> Encoding {
    match encoding {
        _ if encoding.dtype().is_some() || depth.is_multiple_of(256) => encoding,
        _ if !depth.is_multiple_of(32) => Encoding::F16,
        Encoding::Q4K => Encoding::Q5_0,
        Encoding::Q5K => Encoding::Q5_1,
        Encoding::Q6K => Encoding::Q8_0,
        _ => encoding,
    }
}

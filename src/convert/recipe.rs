//! Which encoding each tensor gets. The quantisation mixes are llama.cpp's, so a name means the
//! same size here as there.

use std::fmt;
use std::str::FromStr;

use burn_moe_common::convert::{Format, Values, layer_of};
use half::{bf16, f16};
use serde_json::Value;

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
    /// `q4_0`: 4.5 bits a weight, in the simplest blocks.
    Q4_0,
    /// `iq4_xs`: 4.25 bits a weight, on levels that are closest near zero.
    Iq4Xs,
    /// `q3_k_m`: 3.4 bits a weight, with Q4_K and Q5_K for the tensors that matter most.
    Q3KM,
    /// `mxfp4`: 4.25 bits for routed experts, and Q8_0 for the rest.
    Mxfp4,
}

impl WeightType {
    /// Every type that weights can be converted to.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Q8_0,
        Self::Q6K,
        Self::Q5KM,
        Self::Q4KM,
        Self::Q4_0,
        Self::Iq4Xs,
        Self::Q3KM,
        Self::Mxfp4,
    ];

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
            Self::Q4_0 => ("q4_0", Encoding::Q4_0, 2),
            Self::Iq4Xs => ("iq4_xs", Encoding::Iq4Xs, 30),
            Self::Q3KM => ("q3_k_m", Encoding::Q3K, 12),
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

/// A type, and the facts about a model that its mix depends on.
pub struct Recipe {
    kind: WeightType,
    has_importance: bool,
    layers: usize,
    experts: usize,
    /// The query heads that share a head of keys and values.
    group: u64,
    tied: bool,
}

impl Recipe {
    pub fn new(kind: WeightType, has_importance: bool, config: &Value, tensors: &[(String, Values)]) -> Self {
        let heads = config["num_attention_heads"].as_u64().zip(config["num_key_value_heads"].as_u64());
        Self {
            kind,
            has_importance,
            layers: tensors.iter().filter_map(|(name, _)| layer_of(name)).max().map_or(0, |last| last + 1),
            experts: tensors.iter().find(|(name, _)| name.ends_with("ffn_gate_inp.weight")).map_or(0, |it| it.1.rows()),
            group: heads.and_then(|(all, shared)| all.checked_div(shared)).unwrap_or(1),
            tied: tensors.iter().all(|(name, _)| name != "output.weight"),
        }
    }

    /// The tensors with their encodings, in the order of writing.
    pub fn plan(&self, tensors: Vec<(String, Values)>, format: Format) -> Result<Vec<Planned>> {
        let (kind, usual) = (self.kind, self.kind.facts().1);
        if format == Format::Hub && usual.dtype().is_none() {
            return Err(Error::Convert(format!(
                "a folder of safetensors cannot hold {kind}; choose f32, f16 or bf16, or a name that ends in .gguf"
            )));
        } else if kind == WeightType::Mxfp4 && self.experts == 0 {
            return Err(Error::Convert("mxfp4 is only for experts, and this model has none".into()));
        }

        let choose = |(name, values): (String, Values)| {
            let encoding = match format {
                Format::Gguf => fitting(self.encoding(&name, &values), values.depth()),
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

    fn encoding(&self, name: &str, values: &Values) -> Encoding {
        use WeightType::{Iq4Xs, Mxfp4, Q3KM, Q4_0, Q4KM, Q5KM};

        let usual = self.kind.facts().1;
        let role = match name.rsplit('.').nth(1).unwrap_or(name) {
            "ffn_down_exps" | "ffn_gate_exps" | "ffn_up_exps" if self.kind == Mxfp4 => return Encoding::Mxfp4,
            "ffn_down_exps" | "ffn_down_shexp" => "ffn_down",
            "attn_qkv" => "attn_v",
            "token_embd" if self.tied => "output",
            role => role,
        };
        if values.shape().len() == 1 || matches!(role, "ffn_gate_inp" | "ssm_conv1d") {
            return Encoding::F32;
        }
        let layer = layer_of(name).unwrap_or(0);
        let is_early = layer < self.layers / 8;
        // The first and last eighth of the layers, and every third between them.
        let favoured = is_early || (layer - self.layers / 8) % 3 == 2 || layer >= 7 * self.layers / 8;
        // With so few experts, llama.cpp spends more on attention.
        let few_experts = self.experts == 8 && usual.dtype().is_none();
        match (role, self.kind) {
            ("output", Q5KM | Q4KM | Q4_0 | Iq4Xs | Q3KM) => Encoding::Q6K,
            ("attn_k" | "attn_v", _) if few_experts => Encoding::Q8_0,
            ("attn_output", Q4KM | Iq4Xs | Q3KM) if few_experts => Encoding::Q5K,
            ("attn_v" | "ffn_down", Q5KM | Q4KM) if favoured => Encoding::Q6K,
            ("attn_v", Q3KM) if layer < 2 => Encoding::Q5K,
            ("ffn_down", Q3KM) if layer < self.layers / 16 => Encoding::Q5K,
            ("attn_v" | "attn_output" | "ffn_down", Q3KM) => Encoding::Q4K,
            ("attn_v", Iq4Xs) if self.group >= 4 => Encoding::Q5K,
            ("ffn_down", Iq4Xs) if is_early && !self.has_importance => Encoding::Q5K,
            ("ffn_down", Q4_0) if is_early && self.has_importance => Encoding::Q4_1,
            _ => usual,
        }
    }
}

fn is_exact(values: &[f32], encoding: Encoding) -> bool {
    values.iter().all(|&value| match encoding {
        Encoding::F16 => f16::from_f32(value).to_f32() == value,
        Encoding::Bf16 => bf16::from_f32(value).to_f32() == value,
        _ => true,
    })
}

/// `encoding`, or if rows of `depth` are not whole blocks of it, one that has shorter blocks and no fewer bits.
fn fitting(encoding: Encoding, depth: usize) -> Encoding {
    match encoding {
        _ if encoding.dtype().is_some() || depth.is_multiple_of(256) => encoding,
        _ if !depth.is_multiple_of(32) => Encoding::F16,
        Encoding::Q3K => Encoding::Q4_0,
        Encoding::Iq4Xs => Encoding::Iq4Nl,
        Encoding::Q4K => Encoding::Q5_0,
        Encoding::Q5K => Encoding::Q5_1,
        Encoding::Q6K => Encoding::Q8_0,
        _ => encoding,
    }
}

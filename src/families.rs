//! The built-in families of models: one table, which loading and conversion both read.

use burn::module::Module;
use burn::tensor::{Int, Tensor};
use burn_moe_common::config::DecoderConfig;
#[cfg(feature = "gguf")]
use burn_moe_common::convert::{Contents, Format};
use burn_moe_common::layers::{Residual, Vocabulary};
use burn_moe_common::{Architecture, DraftHead, Error, LanguageModel, Loader, Part, Result, State, StateLayout};
use burn_moe_deepseek_v2::DeepSeekV2;
use burn_moe_granite::GraniteMoe;
use burn_moe_qwen3::Qwen3;
use burn_moe_rocm::Places;
use serde_json::Value;

/// Whichever of the built-in architectures a checkpoint names.
// The names of the variants are part of the paths in saved records.
#[derive(Module, Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a module cannot be boxed, and a model holds only one")]
pub enum BuiltIn {
    /// DeepSeek-V2 and V2-Lite.
    DeepSeekV2(DeepSeekV2),
    /// Granite MoE.
    GraniteMoe(GraniteMoe),
    /// Qwen3 and Qwen3.5, dense and MoE.
    Qwen3(Qwen3),
}

pub(crate) struct Family {
    /// Its values of `model_type` in `config.json`.
    model_types: &'static [&'static str],
    /// Its values of `general.architecture` in a GGUF file.
    gguf_architectures: &'static [&'static str],
    build: fn(&Value, &mut Loader) -> Result<BuiltIn>,
    /// Arranges a checkpoint for conversion to a format.
    #[cfg(feature = "gguf")]
    pub arrange: fn(&burn_moe_common::Checkpoint, Format, &burn_moe_common::edit::Changes) -> Result<Contents>,
}

/// A row of the table, for the architecture that shares its name with a variant of [`BuiltIn`].
macro_rules! family {
    ($name:ident, $model_types:expr, $gguf_architectures:expr) => {
        Family {
            model_types: $model_types,
            gguf_architectures: $gguf_architectures,
            build: |config, loader| $name::build(config, loader).map(BuiltIn::$name),
            #[cfg(feature = "gguf")]
            arrange: Contents::of::<$name>,
        }
    };
}

const FAMILIES: &[Family] = &[
    family!(DeepSeekV2, &["deepseek_v2"], &["deepseek2"]),
    family!(GraniteMoe, &["granitemoe"], &["granitemoe"]),
    family!(Qwen3, Qwen3::MODEL_TYPES, Qwen3::GGUF_ARCHITECTURES),
];

/// The setting that names a checkpoint's architecture.
pub(crate) fn architecture_key(is_gguf: bool) -> &'static str {
    if is_gguf { "general.architecture" } else { "model_type" }
}

impl Family {
    /// The family that a checkpoint's settings name.
    pub fn of(config: &Value, is_gguf: bool) -> Result<&'static Self> {
        let key = architecture_key(is_gguf);
        let names = |family: &Self| if is_gguf { family.gguf_architectures } else { family.model_types };
        FAMILIES.iter().find(|family| names(family).iter().any(|&name| config[key] == name)).ok_or_else(|| {
            let known: Vec<&str> = FAMILIES.iter().flat_map(names).copied().collect();
            Error::Config(format!("unknown architecture: {key} is {}, not one of {}", config[key], known.join(", ")))
        })
    }
}

impl BuiltIn {
    fn inner(&self) -> &dyn LanguageModel {
        match self {
            Self::DeepSeekV2(network) => network,
            Self::GraniteMoe(network) => network,
            Self::Qwen3(network) => network,
        }
    }
}

impl Architecture for BuiltIn {
    fn build(config: &Value, loader: &mut Loader) -> Result<Self> {
        (Family::of(config, loader.gguf().is_some())?.build)(config, loader)
    }

    fn parts(&mut self) -> Vec<Part<'_>> {
        match self {
            Self::DeepSeekV2(network) => network.parts(),
            Self::GraniteMoe(network) => network.parts(),
            Self::Qwen3(network) => network.parts(),
        }
    }
}

impl LanguageModel for BuiltIn {
    fn config(&self) -> &DecoderConfig {
        self.inner().config()
    }

    fn vocabulary(&self) -> &Vocabulary {
        self.inner().vocabulary()
    }

    fn state_layout(&self) -> StateLayout {
        self.inner().state_layout()
    }

    fn embed(&self, ids: Tensor<1, Int>) -> Result<Residual> {
        self.inner().embed(ids)
    }

    fn layer(&self, index: usize, x: Residual, places: &Places, state: &mut State) -> Result<Residual> {
        self.inner().layer(index, x, places, state)
    }

    fn final_norm(&self, x: Residual) -> Result<Tensor<2>> {
        self.inner().final_norm(x)
    }

    fn logits(&self, hidden: Tensor<2>) -> Result<Tensor<2>> {
        self.inner().logits(hidden)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        self.inner().draft_head()
    }

    fn can_verify_drafts(&self) -> bool {
        self.inner().can_verify_drafts()
    }
}

//! A checkpoint's settings and tensors as the other format names and arranges them.
//!
//! The tensors are those that the model asks its [`Loader`] for, so whatever loads can be converted, after the
//! same checks. Nothing here chooses an encoding or writes a file.

mod change;
mod experts;
mod settings;
mod values;

use std::collections::BTreeMap;

use burn::tensor::Device;
pub use burn_moe_checkpoint::Setting;
pub use change::Change;
pub use experts::FUSED_EXPERTS;
use serde_json::Value;
pub use settings::Settings;
pub(crate) use values::Read;
pub use values::{Reader, Row, Values};

use crate::edit::Changes;
use crate::gguf::{Alias, Rows, candidates};
use crate::{Architecture, Checkpoint, Drafts, Error, LoadOptions, Loader, Result};

/// Tensors by their names on the hub.
pub type Named = BTreeMap<String, Values>;

/// How a model is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A folder in Hugging Face layout.
    Hub,
    /// A GGUF file.
    Gguf,
}

/// How one model lies in each format.
#[derive(Clone, Debug)]
pub struct Mapping {
    config: Value,
    aliases: Vec<Alias>,
    fused_experts: Option<[&'static str; 2]>,
}

impl Mapping {
    /// A model's mapping. `config` is a `config.json` that transformers loads. `aliases` say where a GGUF file keeps
    /// the tensors that the shared layers do not name; the first for each is written. `fused_experts` are the hub's
    /// names within a layer for its two stacks of experts, unless it stores them apart.
    pub fn new(config: Value, aliases: Vec<Alias>, fused_experts: Option<[&'static str; 2]>) -> Self {
        Self { config, aliases, fused_experts }
    }
}

/// An architecture that can be written in either format.
pub trait Convertible: Architecture {
    /// The model's [`Mapping`], from a [`Checkpoint::config`] of either format, and the loader that has built the model
    /// from it.
    fn mapping(config: &Value, loader: &mut Loader) -> Result<Mapping>;

    /// A [`Mapping`]'s config as GGUF metadata. A setting that would be lost is refused by name.
    fn settings(config: &Value) -> Result<Settings>;

    /// Renames, cuts or joins tensors for `format`, where aliases cannot. Their names must then start with
    /// `model.layers.N`, if they are a layer's.
    fn arrange(_config: &Value, tensors: Named, _format: Format) -> Result<Named> {
        Ok(tensors)
    }
}

/// What is to be written, but for the tokenizer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Contents {
    /// The settings as a `config.json`.
    pub config: Value,
    /// The settings as metadata, if the format is GGUF.
    pub metadata: Vec<(String, Setting)>,
    /// The tensors under the format's names, layer by layer.
    pub tensors: Vec<(String, Values)>,
    /// Warnings for the user, such as that some tensors are left out.
    pub notes: Vec<String>,
    /// The settings in `metadata` that llama.cpp would ignore without complaint.
    pub misread: Vec<String>,
    aliases: Vec<Alias>,
}

impl Contents {
    /// Checks a checkpoint of the architecture `A`, and arranges it for `format` with some `changes`. No weight is read.
    pub fn of<A: Convertible>(checkpoint: &Checkpoint, format: Format, changes: &Changes) -> Result<Self> {
        Self::arranged::<A>(checkpoint, format, changes).map_err(|error| error.in_file(&checkpoint.config_file()))
    }

    fn arranged<A: Convertible>(checkpoint: &Checkpoint, format: Format, changes: &Changes) -> Result<Self> {
        // A draft head has as many experts as the model had.
        let drafts = if changes.is_pruned() { Drafts::Fixed(0) } else { Drafts::Auto };
        let mut loader = Loader::new(checkpoint, &LoadOptions::new(&Device::flex()).with_drafts(drafts))?;
        let model: A = loader.build(checkpoint.config())?;
        let (mut tensors, skipped) = loader.values()?;
        let Mapping { mut config, aliases, fused_experts } = A::mapping(checkpoint.config(), &mut loader)?;
        loader.finish(&model)?;
        changes.apply(&mut tensors, &mut config)?;
        if tensors.contains_key("lm_head.weight") {
            config["tie_word_embeddings"] = false.into();
        }

        let (metadata, mut notes, misread) = match format {
            Format::Gguf => {
                A::settings(&config).map(|settings| (settings.entries, settings.notes, settings.misread))?
            }
            Format::Hub => (Vec::new(), Vec::new(), Vec::new()),
        };
        if skipped > 0 {
            let example = if changes.is_pruned() { "a draft head's or a vision model's" } else { "a vision model's" };
            notes.push(format!("{skipped} tensors that burn-moe does not run, such as {example}, are left out"));
        }

        let mut tensors = A::arrange(&config, tensors, format)?;
        let layers =
            (0..model.config().num_hidden_layers).map(|layer| (format!("model.layers.{layer}"), fused_experts));
        // The hub stores a draft head's experts one by one.
        for (layer, fused_experts) in layers.chain([("mtp.layers.0".into(), None)]) {
            experts::stack(&mut tensors, &layer, fused_experts);
            if format == Format::Hub {
                experts::unstack(&mut tensors, &layer, fused_experts);
            }
        }

        let crosses = checkpoint.is_gguf() != (format == Format::Gguf);
        let mut written = Vec::new();
        for (name, mut values) in tensors {
            let alias = candidates(&name, &aliases).into_iter().next();
            if let Some((_, alias)) = alias.as_ref().filter(|_| crosses) {
                values = alias.change.apply(values, format);
            }
            written.push(match (format, alias) {
                (Format::Hub, _) => (name, values),
                (Format::Gguf, Some((name, alias))) => (name, for_gguf(values, alias.rows)),
                (Format::Gguf, None) => return Err(Error::Request(format!("GGUF has no name for the tensor {name}"))),
            });
        }
        written.sort_by_key(|(name, _)| layer_of(name));
        Ok(Self { config, metadata, tensors: written, notes, misread, aliases })
    }

    /// Takes one value for each column of each matrix of the hub's tensor `name`, in the order that a model loaded from
    /// `source` has them. Gives them under each name that the tensor has in these contents or in `source`, in a GGUF
    /// file's order.
    #[doc(hidden)]
    pub fn by_column(&self, source: &Checkpoint, name: &str, rows: Vec<Vec<f32>>) -> Vec<(String, Values)> {
        let shape = vec![rows.len(), rows[0].len()];
        let values = Values::stored(shape, move |row, _| Row::Floats(rows[row].clone()));
        let is_used = |name: &String| source.tensor(name).is_some() || self.tensors.iter().any(|it| it.0 == *name);
        let ordered = |alias: Alias| {
            if source.is_gguf() {
                values.clone()
            } else {
                alias.change.of_columns().apply(values.clone(), Format::Gguf)
            }
        };
        let names = candidates(name, &self.aliases).into_iter().filter(|(name, _)| is_used(name));
        names.map(|(name, alias)| (name, ordered(alias))).collect()
    }
}

/// The layer that a tensor belongs to, from its name in either format.
pub fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}

/// Puts the rows back in the order that the loader undoes, and drops outer axes of length 1, as llama.cpp expects.
fn for_gguf(values: Values, rows: Rows) -> Values {
    let outer = &values.shape()[..values.shape().len() - 1];
    let shape: Vec<usize> = outer.iter().copied().filter(|&size| size != 1).chain([values.depth()]).collect();
    let Rows::Interleaved { head_dim: width } = rows else { return values.reshaped(&shape) };
    Values::gather(vec![values], shape, move |row| (0, row / width * width + row % 2 * (width / 2) + row % width / 2))
}

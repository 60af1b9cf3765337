//! Conversion between safetensors and GGUF, with or without quantising.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use burn_moe::convert::{ConvertOptions, WeightType, convert};
//!
//! # let (folder, scratch) = ("tests/fixtures/granite_moe", tempfile::tempdir().unwrap());
//! # let out = scratch.path().join("model.gguf");
//! convert(folder, &out, &ConvertOptions::new(WeightType::Q8_0), |progress| {
//!     println!("{} of {} bytes", progress.done, progress.total);
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), burn_moe::Error>(())
//! ```

mod encode;
mod folder;
mod generation;
pub(crate) mod importance;
mod metadata;
mod recipe;
mod search;
mod templates;
mod vocabulary;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use burn_moe_checkpoint::{Checkpoint, Destination, Entry, TensorWriter, is_same_file, one_line};
use burn_moe_common::convert::{Contents, Format, Row};
use burn_moe_common::edit::Changes;
use importance::Importance;
use rayon::prelude::*;
pub use recipe::WeightType;
use recipe::{Planned, Recipe};

use crate::families::Family;
use crate::turn::Turn;
use crate::{Drafts, Error, ExpertSet, LoadOptions, Model, Result};

/// The values that are encoded between two writes.
const BATCH: usize = 1 << 23;

/// What to write, and whether it may replace anything.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The type of the weights.
    pub weights: WeightType,
    /// Whether to replace a file, or the model in a folder. A folder's other files stay, and so does the source.
    pub force: bool,
    /// Whether to write a GGUF file even if llama.cpp would ignore one of its settings, and so run another model or
    /// tokenise differently without complaint. burn-moe reads such a file rightly.
    pub burn_moe_only: bool,
    /// An importance matrix in llama.cpp's GGUF format, such as [`save_imatrix`](crate::eval::save_imatrix) writes.
    /// Quantising then takes most care of the columns that are used most.
    pub imatrix: Option<PathBuf>,
    /// A PEFT folder whose LoRA adapter [`convert`] merges into the weights.
    pub lora: Option<PathBuf>,
    /// The routed experts that [`convert`] keeps, if not all. Every layer must keep equally many.
    pub keep_experts: Option<ExpertSet>,
}

impl ConvertOptions {
    /// Weights of this type, replacing nothing.
    pub fn new(weights: WeightType) -> Self {
        Self { weights, force: false, burn_moe_only: false, imatrix: None, lora: None, keep_experts: None }
    }

    /// Sets [`force`](Self::force).
    #[must_use]
    pub fn with_force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Sets [`burn_moe_only`](Self::burn_moe_only).
    #[must_use]
    pub fn with_burn_moe_only(self, burn_moe_only: bool) -> Self {
        Self { burn_moe_only, ..self }
    }

    /// Sets [`imatrix`](Self::imatrix).
    #[must_use]
    pub fn with_imatrix(self, file: impl Into<PathBuf>) -> Self {
        Self { imatrix: Some(file.into()), ..self }
    }

    /// Sets [`lora`](Self::lora).
    #[must_use]
    pub fn with_lora(self, folder: impl Into<PathBuf>) -> Self {
        Self { lora: Some(folder.into()), ..self }
    }

    /// Sets [`keep_experts`](Self::keep_experts).
    #[must_use]
    pub fn with_kept_experts(self, kept: ExpertSet) -> Self {
        Self { keep_experts: Some(kept), ..self }
    }
}

/// How far a conversion has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The tensor that is being written.
    pub tensor: &'a str,
    /// The bytes of tensors written so far.
    pub done: u64,
    /// The bytes of all tensors that are to be written.
    pub total: u64,
}

/// What a conversion wrote.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Converted {
    /// The number of tensors.
    pub tensors: usize,
    /// The size of all tensors, in bytes.
    pub bytes: u64,
}

/// Writes the model at `source`, which is anything that [`Model::load`] takes, to `out`: a GGUF file if that ends in
/// `.gguf`, and else a folder of safetensors. The tokenizer, chat template and sampling defaults go with it.
/// A setting that other readers would ignore in silence is an error, unless [`ConvertOptions::burn_moe_only`] is set.
///
/// It runs on rayon's threads, and holds less than one large tensor in memory. Nothing has its final name until all
/// is written. If `progress` breaks, it ends with [`Error::Cancelled`]. Warnings are said through `tracing`.
pub fn convert(
    source: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &ConvertOptions,
    mut progress: impl FnMut(Progress<'_>) -> ControlFlow<()>,
) -> Result<Converted> {
    // What does not load is not converted.
    let mut load = LoadOptions::new(&Device::flex()).with_drafts(Drafts::Fixed(0));
    load.lora.clone_from(&options.lora);
    let model = Model::open(source, &load)?;
    let model = options.keep_experts.iter().try_fold(model, |model, kept| model.pruned(kept))?;
    run(&model, false, out.as_ref(), options, &mut progress)
}

impl Model {
    /// Writes the model as it is now, as [`convert`] would: with what training has changed, its adapter merged, and only
    /// the experts that are left. Rows that have not changed keep their stored bytes if the type allows. The checkpoint
    /// that it was loaded from must still be there, and gives the tokenizer.
    ///
    /// ```
    /// use std::ops::ControlFlow;
    ///
    /// use burn_moe::convert::{ConvertOptions, WeightType};
    /// # use burn_moe::{DeviceChoice, LoadOptions, Model};
    ///
    /// # let model = Model::load("tests/fixtures/granite_moe", &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let out = scratch.path().join("model.gguf");
    /// model.with_top_k(1)?.save(&out, &ConvertOptions::new(WeightType::Q8_0), |_| ControlFlow::Continue(()))?;
    /// # Ok::<(), burn_moe::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`convert`]; if experts are masked, or layers differ in their number; if the model came from
    /// [`empty`](Self::empty); and if `options` name an adapter or experts, which the model itself decides here.
    pub fn save(
        &self,
        out: impl AsRef<Path>,
        options: &ConvertOptions,
        mut progress: impl FnMut(Progress<'_>) -> ControlFlow<()>,
    ) -> Result<Converted> {
        if options.lora.is_some() || options.keep_experts.is_some() {
            return Err(Error::Convert(
                "a model is saved as it is; load it with the adapter, or prune it, first".into(),
            ));
        }
        self.erased().with_weights(Turn::Devices, || run(self, true, out.as_ref(), options, &mut progress))
    }
}

type Report<'a> = &'a mut dyn FnMut(Progress<'_>) -> ControlFlow<()>;

/// `compares` says whether the model's values may differ from its checkpoint's.
fn run(model: &Model, compares: bool, out: &Path, options: &ConvertOptions, progress: Report<'_>) -> Result<Converted> {
    let format = if Destination::is_gguf(out) { Format::Gguf } else { Format::Hub };
    model.require_whole("saving")?;
    let unknown = || Error::Convert("the model has no checkpoint; load its record into one from `Model::open`".into());
    let checkpoint = &Checkpoint::open(model.erased().runtime.source.as_ref().ok_or_else(unknown)?)?;
    let changes = Changes::of(&mut model.network().clone(), model.plan(), compares)?;
    let arrange = Family::of(checkpoint.config(), checkpoint.is_gguf())?.arrange;
    let Contents { config, mut metadata, tensors, mut notes, mut misread, .. } = arrange(checkpoint, format, &changes)?;
    let recipe = Recipe::new(options.weights, options.imatrix.is_some(), &config, &tensors);
    let tensors = recipe.plan(tensors, format)?;
    let importance = options.imatrix.as_ref().map(|file| Importance::open(file, &tensors, &mut notes)).transpose()?;
    if options.imatrix.as_ref().is_some_and(|file| is_same_file(file, out)) {
        return Err(Error::Convert(format!("{} is the importance matrix, so it cannot be written to", out.display())));
    }
    if options.lora.as_ref().is_some_and(|folder| is_same_file(folder, out)) {
        return Err(Error::Convert(format!("{} is the adapter, so it cannot be written to", out.display())));
    }
    let entries: Vec<_> =
        tensors.iter().map(|it| Entry::new(&it.name, encode::element(it.encoding), it.values.shape())).collect();

    let destination = Destination::new(out, options.force, checkpoint)?;
    let mut writer = if format == Format::Gguf {
        let described = metadata::describe(checkpoint, &config, options.weights, &mut notes)?;
        misread.extend(vocabulary::misread(&described));
        check_misread(&misread, options, &mut notes)?;
        metadata.extend(described);
        destination.gguf(&metadata, &entries)?
    } else {
        folder::write(&destination, checkpoint, config, options.weights)?;
        destination.safetensors(&entries)?
    };
    notes.iter().for_each(|note| tracing::warn!("{note}"));

    let total = writer.remaining();
    let mut done = 0;
    for tensor in &tensors {
        let columns = importance.as_ref().map(|importance| importance.of(tensor)).transpose()?.flatten();
        checkpoint.files().while_unchanged(|| {
            write_tensor(tensor, columns.as_deref(), &mut writer, |bytes| {
                done += bytes;
                progress(Progress { tensor: &tensor.name, done, total })
            })
        })?;
    }
    writer.finish()?;
    destination.commit()?;
    Ok(Converted { tensors: tensors.len(), bytes: total })
}

/// Refuses a file with settings that llama.cpp would ignore, unless `options` ask for one.
fn check_misread(settings: &[String], options: &ConvertOptions, notes: &mut Vec<String>) -> Result<()> {
    if settings.is_empty() {
        return Ok(());
    }
    let problem = format!("llama.cpp would ignore {} and give other answers", one_line(&settings.join(", ")));
    if !options.burn_moe_only {
        return Err(Error::Convert(format!(
            "{problem}; write a folder, or use --burn-moe-only for a GGUF file that only burn-moe reads rightly"
        )));
    }
    notes.push(format!("{problem}, so run this file only with burn-moe"));
    Ok(())
}

/// `importance` is that of the columns of each of the tensor's matrices.
fn write_tensor(
    Planned { name, values, encoding }: &Planned,
    importance: Option<&[Vec<f32>]>,
    writer: &mut TensorWriter,
    mut written: impl FnMut(u64) -> ControlFlow<()>,
) -> Result<()> {
    let reader = values.open();
    let rows = values.rows();
    let batch = BATCH.div_ceil(values.depth());
    let encoded = |row: usize| match reader.row(row, *encoding) {
        Row::Encoded(bytes) => Ok(bytes),
        Row::Floats(floats) => {
            encode::row(&floats, importance.map(|all| &all[row / (rows / all.len())][..]), *encoding)
                .map_err(|value| Error::Convert(format!("the tensor {name} holds {value}, which {encoding} cannot")))
        }
    };
    for first in (0..rows).step_by(batch) {
        let parts: Vec<Vec<u8>> =
            (first..rows.min(first + batch)).into_par_iter().map(&encoded).collect::<Result<_>>()?;
        let bytes = parts.concat();
        writer.write(&bytes)?;
        if written(bytes.len() as u64).is_break() {
            return Err(Error::Cancelled);
        }
    }
    Ok(())
}

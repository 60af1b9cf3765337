//! The measurements whose result is a file: an importance matrix, and a reference's predictions.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use burn_moe_checkpoint::{Checkpoint, Destination, Element, Entry, Setting};
use burn_moe_common::convert::Format;
use burn_moe_common::importance::{Recorder, Squares};
use half::f16;

use super::reference::{IDS, KIND, LOGITS, STRIDE_KEY, WINDOW_KEY};
use super::row::Row;
use super::windows::{divide, slide};
use super::{EvalOptions, Progress, Windows};
use crate::convert::importance::{self, COUNTS, SUMS};
use crate::families::Family;
use crate::{Error, LoadOptions, Logits, Model, Result, Session};

/// A model to measure, and the GGUF file that is to take the result. The file gets its name only when it is whole.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Saving<'a> {
    /// Anything that [`Model::load`] takes. It is never replaced.
    pub source: &'a Path,
    /// How to load it.
    pub load: &'a LoadOptions,
    /// The file to write, whose name must end in `.gguf`.
    pub out: &'a Path,
    /// Whether to replace an earlier file of the same kind. No other is ever replaced.
    pub force: bool,
}

impl<'a> Saving<'a> {
    /// Measures the model at `source` into `out`, replacing nothing.
    pub fn new(source: &'a impl AsRef<Path>, load: &'a LoadOptions, out: &'a impl AsRef<Path>) -> Self {
        Self { source: source.as_ref(), load, out: out.as_ref(), force: false }
    }

    /// Sets [`force`](Self::force).
    #[must_use]
    pub fn with_force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// `kind` is the new file's `general.type`.
    fn open(&self, kind: &str) -> Result<(Checkpoint, Destination)> {
        if !Destination::is_gguf(self.out) {
            return Err(Error::Input(format!("cannot write {}: its name must end in .gguf", self.out.display())));
        }
        let source = Checkpoint::open(self.source)?;
        let destination = Destination::new(self.out, self.force, &source)?;
        if self.out.exists() && !Checkpoint::open(self.out).is_ok_and(|old| old.config()["general.type"] == kind) {
            return Err(Error::Input(format!("cannot replace {}: it is another kind of file", self.out.display())));
        }
        Ok((source, destination))
    }
}

/// Saves a model's predictions on a text, so that [`kl_saved`](super::kl_saved) needs only the other model. They take
/// two bytes for each logit of each scored token.
pub fn save_reference(
    saving: Saving,
    ids: &[u32],
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Windows> {
    let (_, destination) = saving.open(KIND)?;
    let model = Model::load(saving.source, saving.load)?;
    let models = [model.erased()];
    let windows = divide(ids.len(), options.limit(&models), options)?;

    let metadata =
        [("general.type", KIND.into()), (WINDOW_KEY, windows.window.into()), (STRIDE_KEY, windows.stride.into())];
    let entries = [
        Entry::new(IDS, Element::F32, &[ids.len()]),
        Entry::new(LOGITS, Element::F16, &[windows.tokens, model.vocab_size()]),
    ];
    let mut writer = destination.gguf(&metadata.map(|(key, value)| (key.to_owned(), value)), &entries)?;
    ids.iter().try_for_each(|&id| writer.write(&(id as f32).to_le_bytes()))?;
    let narrow = |logit: f32| f16::from_f32(logit.max(f16::MIN.to_f32())).to_le_bytes();
    let encode = |rows: &[Row], _, _| Ok(rows[0].below_top().flat_map(narrow).collect::<Vec<u8>>());
    slide(&models, ids, windows, options, progress, encode, |bytes| Ok(writer.write(&bytes)?))?;
    writer.finish()?;
    destination.commit()?;
    Ok(windows)
}

/// Saves an importance matrix in llama.cpp's format: for each matrix of each layer, the summed squares of its inputs.
/// The windows do not overlap, so every token counts once.
pub fn save_imatrix(
    saving: Saving,
    ids: &[u32],
    options: &EvalOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Windows> {
    let (source, destination) = saving.open(importance::KIND)?;
    let contents =
        (Family::of(source.config(), source.is_gguf())?.arrange)(&source, Format::Gguf, &Default::default())?;
    let (recorded, windows) = record(saving, ids, options, progress)?;

    let mut tensors = BTreeMap::<String, ([usize; 2], Vec<f32>)>::new();
    for (name, Squares { sums, counts }) in recorded {
        let sums: Vec<Vec<f32>> = sums.iter().map(|sums| sums.iter().map(|&sum| sum as f32).collect()).collect();
        if !sums.iter().flatten().all(|sum| sum.is_finite()) {
            return Err(Error::Input(format!("the inputs of {name} are NaN or infinite, or overflow the dtype")));
        }
        for (name, sums) in contents.by_column(&source, &name, sums) {
            let (reader, experts) = (sums.open(), counts.len());
            let values = (0..experts).flat_map(|expert| reader.floats(expert)).collect();
            tensors.insert(format!("{name}{SUMS}"), ([experts, sums.depth()], values));
            tensors.insert(format!("{name}{COUNTS}"), ([experts, 1], counts.iter().map(|&it| it as f32).collect()));
        }
    }
    let metadata = [
        ("general.type", importance::KIND.into()),
        // llama.cpp needs the key, and copies its first name into every file that it quantises.
        ("imatrix.datasets", Setting::Texts(vec!["text".into()])),
        ("imatrix.chunk_count", windows.count.into()),
        ("imatrix.chunk_size", windows.window.into()),
    ];
    let entries: Vec<_> = tensors.iter().map(|(name, (shape, _))| Entry::new(name, Element::F32, shape)).collect();
    let mut writer = destination.gguf(&metadata.map(|(key, value)| (key.to_owned(), value)), &entries)?;
    for (_, values) in tensors.values() {
        writer.write(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>())?;
    }
    writer.finish()?;
    destination.commit()?;
    Ok(windows)
}

fn record(
    saving: Saving,
    ids: &[u32],
    options: &EvalOptions,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<(BTreeMap<String, Squares>, Windows)> {
    let (recorder, mut load) = (Recorder::default(), saving.load.clone());
    load.recorder = Some(recorder.clone());
    let model = Model::load(saving.source, &load)?;
    let Windows { window, .. } = divide(ids.len(), options.limit(&[model.erased()]), options)?;
    if options.stride.is_some_and(|stride| stride != window) {
        return Err(Error::Input("an importance matrix counts each token once, so it takes no stride".into()));
    }

    let mut session = Session::new(&model, 1, window.min(ids.len()))?;
    let mut so_far = Progress { done: 0, total: ids.len() };
    so_far.report(&mut progress)?;
    for ids in ids.chunks(window) {
        session.reset(0)?;
        session.feed(&[(0, ids)], Logits::Last)?;
        so_far.done += ids.len();
        so_far.report(&mut progress)?;
    }
    Ok((recorder.take(), Windows { window, stride: window, count: ids.len().div_ceil(window), tokens: ids.len() }))
}

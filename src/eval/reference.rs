//! A reference model's predictions on a text, in a GGUF file.

use std::path::Path;

use burn_moe_checkpoint::{Checkpoint, Element, StoredTensor};
use half::f16;

use super::row::Row;
use super::windows::divide;
use super::{EvalOptions, Windows};
use crate::{Error, Result};

/// The file's `general.type`.
pub(super) const KIND: &str = "burn_moe.reference";
pub(super) const WINDOW_KEY: &str = "burn_moe.window";
pub(super) const STRIDE_KEY: &str = "burn_moe.stride";
/// The tensor of the text's ids, in F32, which holds them exactly.
pub(super) const IDS: &str = "ids";
/// The tensor of `[scored tokens, vocabulary]` logits, each less its row's largest, in F16.
pub(super) const LOGITS: &str = "logits";

/// The predictions that `save_reference` wrote, for [`kl_saved`](super::kl_saved). The file is mapped.
#[derive(Debug)]
pub struct Reference {
    file: Checkpoint,
    ids: StoredTensor,
    logits: StoredTensor,
    windows: Windows,
}

impl Reference {
    /// Opens saved predictions. `None` if `path` holds a model instead.
    pub fn open(path: impl AsRef<Path>) -> Result<Option<Self>> {
        let file = Checkpoint::open(path)?;
        if !file.is_gguf() || file.config()["general.type"] != KIND {
            return Ok(None);
        }
        let parts = || {
            let tensor =
                |name, element, axes| file.tensor(name).filter(|it| it.element == element && it.shape.len() == axes);
            let (ids, logits) = (tensor(IDS, Element::F32, 1)?, tensor(LOGITS, Element::F16, 2)?);
            let [window, stride] = [WINDOW_KEY, STRIDE_KEY].map(|key| u32::try_from(file.config()[key].as_u64()?).ok());
            let options = EvalOptions::default().with_windows(window? as usize, stride? as usize);
            let windows = divide(ids.shape[0], usize::MAX, &options).ok()?;
            (windows.tokens == logits.shape[0]).then(|| (ids.clone(), logits.clone(), windows))
        };
        let (ids, logits, windows) = parts().ok_or_else(|| damaged(&file))?;
        Ok(Some(Self { file, ids, logits, windows }))
    }

    /// The number of logits for each token.
    pub fn vocab_size(&self) -> usize {
        self.logits.shape[1]
    }

    /// The windows, unless the predictions are for other `ids`, or `options` ask for other windows.
    pub fn check(&self, ids: &[u32], options: &EvalOptions) -> Result<Windows> {
        let (path, Windows { window, stride, .. }) = (self.file.path().display(), self.windows);
        let saved = self.ids.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let agreed = saved.zip(ids).take_while(|&(saved, &id)| saved == id as f32).count();
        if agreed < ids.len().max(self.ids.shape[0]) {
            let at = agreed + 1;
            return Err(Error::Input(format!("{path} is for another text or tokenizer: they differ from token {at}")));
        } else if options.window.is_some_and(|it| it != window) || options.stride.is_some_and(|it| it != stride) {
            return Err(Error::Input(format!("{path} was saved with a window of {window} and a stride of {stride}")));
        }
        Ok(self.windows)
    }

    /// Calls `work` on the prediction of a scored token.
    pub(super) fn with_row<T>(&self, index: usize, work: impl FnOnce(&Row) -> T) -> Result<T> {
        let saved = &self.logits.bytes.as_chunks().0[index * self.vocab_size()..][..self.vocab_size()];
        let logits: Vec<f32> = saved.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect();
        self.file.files().check()?;
        Ok(work(&Row::new(&logits).ok_or_else(|| damaged(&self.file))?))
    }
}

fn damaged(file: &Checkpoint) -> Error {
    Error::Input(format!("{}: the saved predictions are damaged", file.path().display()))
}

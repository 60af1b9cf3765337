//! Progress bars on standard error, drawn only if that is a terminal.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use burn_moe::hub::Progress;
use burn_moe::{LoadOptions, Model};
use indicatif::{ProgressBar, ProgressStyle};

/// A bar in indicatif's template language, whose length is still to be set.
pub fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style)
}

/// Loads a model while showing a progress bar.
pub fn load(path: &Path, options: &LoadOptions) -> burn_moe::Result<Model> {
    let bar = bar("loading {wide_bar} {bytes}/{total_bytes} {eta}");
    let model = Model::load_with_progress(path, options, |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
        ControlFlow::Continue(())
    });
    bar.finish_and_clear();
    model
}

/// Runs a download from the hub, and shows its progress.
pub fn download(
    fetch: impl FnOnce(&mut (dyn FnMut(Progress) + Send)) -> burn_moe::Result<PathBuf>,
) -> anyhow::Result<PathBuf> {
    let bar = bar("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let path = fetch(&mut |progress| {
        let message = format!("{}{}", if progress.checking { "checking " } else { "" }, progress.file);
        if bar.message() != message {
            bar.reset();
            bar.set_length(progress.total);
            bar.set_message(message);
            if bar.is_hidden() && !progress.checking {
                eprintln!("downloading {} ({} bytes)", progress.file, progress.total);
            }
        }
        bar.set_position(progress.done);
    });
    bar.finish_and_clear();
    Ok(path?)
}

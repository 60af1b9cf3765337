//! Progress bars on standard error, drawn only if that is a terminal.

use std::ops::ControlFlow;
use std::path::Path;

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

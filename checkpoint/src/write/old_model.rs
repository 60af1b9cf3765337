//! Which files in a folder belong to the model there. A name alone does not tell: any project may have a
//! `config.json` or a `vocab.json`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Destination;
use crate::files::split_name;
use crate::{CONFIG_FILE, Error, INDEX_FILE, Result, TEMPLATES_FOLDER, WEIGHTS_FILE, read_json};

/// The files of a "slow" tokenizer, the older form. No reader looks at them beside a `tokenizer.json`.
const SLOW_TOKENIZER: [&str; 2] = ["vocab.json", "merges.txt"];

/// The files of the model in `folder`, whose entries are `names`; none if it holds no model. It is an error if any
/// other file would be read as part of a model that is written there.
pub(super) fn files(folder: &Path, names: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let has_model = holds_a_model(folder, names);
    let mut files = Vec::new();
    for name in names {
        let file = folder.join(name);
        if SLOW_TOKENIZER.iter().any(|slow| name == Path::new(slow)) {
            if has_model && owns_slow_tokenizer(folder) {
                files.push(file);
            }
        } else if is_read_with_a_model(name) {
            if !has_model || file.is_dir() {
                return Err(in_the_way(&file));
            }
            files.push(file);
        }
    }
    Ok(files)
}

/// The error for a file that has a name which the new model needs, but that is not the old model's.
pub(super) fn in_the_way(file: &Path) -> Error {
    Error::invalid(file, "is in the way, but is not part of a model, so it is not replaced; move it or write elsewhere")
}

/// Whether the folder has a model's configuration, and weights in safetensors or in PyTorch's format.
fn holds_a_model(folder: &Path, names: &[PathBuf]) -> bool {
    let is_weights = |name: &PathBuf| name.extension().is_some_and(|it| it == "safetensors" || it == "bin");
    names.iter().any(is_weights)
        && read_json::<Value>(&folder.join(CONFIG_FILE)).is_ok_and(|config| config["model_type"].is_string())
}

/// Whether `vocab.json` has the tokens of `tokenizer.json`, or else is the only tokenizer, with its merges.
fn owns_slow_tokenizer(folder: &Path) -> bool {
    let [vocabulary, merges] = SLOW_TOKENIZER.map(|name| folder.join(name));
    let Ok(vocabulary) = read_json::<Value>(&vocabulary) else { return false };
    let Ok(tokenizer) = read_json::<Value>(&folder.join("tokenizer.json")) else { return merges.is_file() };
    let tokens = tokenizer["model"]["vocab"].as_object();
    tokens.is_some_and(|tokens| tokens.iter().all(|(token, id)| vocabulary.get(token) == Some(id)))
}

/// Whether a file of this name would be read as part of a model in its folder, or be taken for its shard.
fn is_read_with_a_model(name: &Path) -> bool {
    let is_shard = split_name(name).is_some_and(|(stem, ..)| stem == "model" || stem == WEIGHTS_FILE)
        && name.extension().is_some_and(|extension| extension == "safetensors");
    let is_template = name.starts_with(TEMPLATES_FOLDER) && name.extension().is_some_and(|it| it == "jinja");
    // The folder itself is among the names only if it is a link, or no folder.
    let is_template = is_template || name == Path::new(TEMPLATES_FOLDER);
    let mut known = Destination::COMPANIONS.iter().copied().chain([CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE]);
    is_shard || is_template || known.any(|known| name == Path::new(known))
}

//! A repository's files, and which of them make up the GGUF model that a name asks for.

use std::collections::BTreeMap;
use std::path::Path;

use burn_moe_checkpoint::split_name;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::name::{Choice, is_gguf};

/// As the hub's API gives it.
#[derive(Deserialize, Serialize)]
pub struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(rename = "siblings")]
    pub files: Vec<File>,
}

#[derive(Deserialize, Serialize)]
pub struct File {
    #[serde(rename = "rfilename")]
    pub path: String,
    #[serde(default)]
    pub size: u64,
}

impl Listing {
    /// Whether its weights are all in GGUF files.
    pub fn has_only_gguf(&self) -> bool {
        !self.models().is_empty() && self.files.iter().all(|file| !file.path.ends_with(".safetensors"))
    }

    /// The shards of each GGUF model in order, by the path of the model without an extension or a shard's number.
    fn models(&self) -> BTreeMap<String, Vec<&File>> {
        let mut files: Vec<&File> = self.files.iter().filter(|file| is_gguf(&file.path)).collect();
        files.sort_by_key(|file| &file.path);
        let mut models = BTreeMap::<String, Vec<&File>>::new();
        for file in files {
            let path = Path::new(&file.path);
            let stem = split_name(path).map_or_else(|| path.with_extension(""), |(stem, ..)| path.with_file_name(stem));
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            // Vision projectors and importance matrices lie beside the models.
            if !(name.contains("mmproj") || name.starts_with("imatrix") || name.ends_with(".imatrix.gguf")) {
                models.entry(stem.to_string_lossy().into_owned()).or_default().push(file);
            }
        }
        models
    }

    /// The paths of the chosen model's shards, in order.
    pub fn choose(&self, choice: Choice) -> Result<Vec<&str>, String> {
        let models = self.models();
        let with_type = |kind: &str| models.iter().filter(|(stem, _)| has_type(stem, kind)).collect::<Vec<_>>();
        let found = match choice {
            Choice::Any => models.iter().collect(),
            Choice::File(path) => models.iter().filter(|(_, shards)| shards.iter().any(|it| it.path == path)).collect(),
            Choice::Type(kind) => {
                // Unsloth's `UD-Q4_K_M` is another recipe than the `Q4_K_M` beside it.
                let mut found = with_type(kind);
                let dynamic = with_type(&format!("UD-{kind}"));
                if dynamic.len() < found.len() {
                    found.retain(|(stem, _)| dynamic.iter().all(|(other, _)| other != stem));
                }
                found
            }
        };
        let (problem, listed) = match (&found[..], choice) {
            ([(_, shards)], _) => return Ok(shards.iter().map(|file| file.path.as_str()).collect()),
            _ if models.is_empty() => return Err("it has no GGUF model".into()),
            ([], Choice::Type(wanted) | Choice::File(wanted)) => {
                (format!("it has no {wanted}"), models.iter().collect())
            }
            _ => ("it has several models".to_owned(), found),
        };
        let described = listed.iter().map(|(_, shards)| {
            format!("{} ({})", shards[0].path, ByteSize(shards.iter().fold(0, |sum, it| it.size.saturating_add(sum))))
        });
        let described: Vec<String> = described.collect();
        Err(format!("{problem}; add :TYPE or /FILE to its name, for one of {}", described.join(", ")))
    }
}

/// Whether `kind` stands in the file's name as a word of its own, in any letter case.
fn has_type(stem: &str, kind: &str) -> bool {
    let stem = stem.to_ascii_lowercase();
    stem.match_indices(&kind.to_ascii_lowercase()).any(|(at, found)| {
        let after = &stem[at + found.len()..];
        (at == 0 || stem[..at].ends_with(['-', '.', '_', '/']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

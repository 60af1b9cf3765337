//! What earlier releases stored still opens, and gives the logits that they gave.

use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::tensor::Device;
use burn_moe::{LoadOptions, Model};

use crate::support::{all_logits, data};

/// The folder of that name from each release.
fn samples(name: &str) -> Vec<PathBuf> {
    let releases = std::fs::read_dir(data().join("released")).unwrap();
    let folders: Vec<_> = releases.map(|release| release.unwrap().path().join(name)).collect();
    assert!(!folders.is_empty());
    folders
}

fn options() -> LoadOptions {
    LoadOptions::new(&Device::flex())
}

fn check(model: &Model, folder: &Path, tolerance: f32) {
    let expected: Vec<f32> = serde_json::from_slice(&std::fs::read(folder.join("logits.json")).unwrap()).unwrap();
    let found = all_logits(model, &[17, 4, 9, 31, 2]).split_off(4 * model.vocab_size());
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.into_iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance, "{}: {found}, not {expected}", folder.display());
    }
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn converted_folders_open() {
    for folder in samples("converted") {
        check(&Model::load(&folder, &options()).unwrap(), &folder, 1e-3);
        burn_moe::Tokenizer::load(&folder).unwrap();
    }
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn records_open() {
    for folder in ["deepseek_v2", "granite_moe", "qwen3_5_moe"].into_iter().flat_map(samples) {
        let empty = Model::empty(folder.join("config.json"), &options()).unwrap();
        check(&empty.try_load_file(folder.join("model.bpk")).unwrap(), &folder, 1e-3);
    }
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn records_of_packed_weights_open() {
    use burn::store::{BurnpackStore, ModuleSnapshot};

    for folder in samples("packed") {
        let mut model = Model::open(folder.join("model.gguf"), &options()).unwrap();
        model.load_from(&mut BurnpackStore::from_file(folder.join("model.bpk"))).unwrap();
        // Its products are relaxed.
        check(&model, &folder, 0.05);
    }
}

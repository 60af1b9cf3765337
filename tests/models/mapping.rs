//! Files that change under a model that maps them.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use burn::tensor::DType::F32;
use burn_moe::{Logits, Model, Residency, Session};

use crate::support::{Copy, On, Reference, all_logits, assert_close};

fn writable(file: &Path) -> File {
    File::options().write(true).open(file).unwrap()
}

/// A copy of a fixture, and a file in it that was last written long ago, so that even a coarse clock shows a change.
fn aged(fixture: &str, name: &str) -> (Copy, PathBuf) {
    let copy = Copy::of(fixture);
    let file = copy.join(name);
    writable(&file).set_modified(UNIX_EPOCH).unwrap();
    (copy, file)
}

/// Changes the last weights in place. The file keeps its size.
fn overwrite(file: &Path) {
    let mut file = writable(file);
    file.seek(SeekFrom::End(-1024)).unwrap();
    file.write_all(&[0; 1024]).unwrap();
}

#[cfg(unix)]
fn truncate(file: &Path) {
    writable(file).set_len(0).unwrap();
}

#[track_caller]
fn assert_names<T>(result: burn_moe::Result<T>, file: &Path) {
    let message = result.map(drop).unwrap_err().to_string();
    assert!(message.starts_with(&format!("{}: the file changed", file.display())), "{message}");
}

#[cfg(unix)]
#[test]
fn every_pass_after_a_change_fails_with_the_files_name() {
    let cases = [
        ("granite_moe", "model.safetensors"),
        ("qwen3_moe", "model-00001-of-00002.safetensors"),
        ("granite_moe", "model.gguf"),
    ];
    for (fixture, name) in cases {
        for change in [overwrite as fn(&Path), truncate] {
            let (copy, file) = aged(fixture, name);
            let model = On::cpu_native().load(if name.ends_with(".gguf") { file.as_path() } else { copy.path() }, F32);
            let mut session = Session::new(&model, 1, 8).unwrap();
            let feeds: [(usize, &[u32]); 1] = [(0, &[1, 2])];
            session.feed(&feeds, Logits::Last).unwrap();

            change(&file);
            assert_names(session.feed(&feeds, Logits::All), &file);
            assert_names(session.feed_greedy(&feeds, 1), &file);
            assert_eq!(session.length(0).unwrap(), 2);
            assert_names(Session::new(&model, 1, 8).unwrap().feed(&feeds, Logits::Last), &file);
        }
    }
}

#[test]
fn a_change_during_the_load_fails_it_even_if_no_weight_stays_mapped() {
    let (copy, file) = aged("granite_moe", "model.safetensors");
    let mut options = On::cpu_native().options(F32);
    options.residency = Residency::Expand;
    let loaded = Model::load_with_progress(copy.path(), &options, |_| {
        overwrite(&file);
        ControlFlow::Continue(())
    });
    assert_names(loaded, &file);
}

#[test]
fn a_model_that_has_copied_its_weights_is_not_affected() {
    let (copy, file) = aged("granite_moe", "model.safetensors");
    let Reference { ids, logits, .. } = Reference::of(&copy);
    let mut options = On::cpu_native().options(F32);
    options.residency = Residency::Expand;
    let model = Model::load(copy.path(), &options).unwrap();
    overwrite(&file);
    assert_close(&all_logits(&model, &ids), &logits);
}

#[cfg(unix)]
#[test]
fn a_file_that_is_replaced_by_renaming_keeps_its_old_weights() {
    let (copy, file) = aged("granite_moe", "model.safetensors");
    let Reference { ids, logits, .. } = Reference::of(&copy);
    let model = On::cpu_native().load(&copy, F32);
    fs::rename(copy.join("prompt.txt"), file).unwrap();
    assert_close(&all_logits(&model, &ids), &logits);
}

#[cfg(feature = "gguf")]
#[test]
fn a_conversion_whose_source_changes_writes_nothing() {
    use burn_moe::convert::{ConvertOptions, WeightType, convert};

    let (copy, file) = aged("granite_moe", "model.safetensors");
    let scratch = tempfile::tempdir().unwrap();
    let converted = convert(copy.path(), scratch.path().join("out"), &ConvertOptions::new(WeightType::F32), |_| {
        overwrite(&file);
        ControlFlow::Continue(())
    });
    assert_names(converted, &file);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

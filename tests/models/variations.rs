//! Checkpoints as people publish them, each with the logits of an independent implementation.

use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::DType::F32;
use serde_json::Value;

use crate::support::{On, all_logits, assert_close, data, read_tensors};

/// The model of the case `name`, and a check of any model against that case.
fn case(name: &str) -> (PathBuf, impl Fn(&On, &Path)) {
    let folder = data().join("../cases").join(name);
    let case: Value = serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
    let ids: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
    let bytes = &read_tensors(&folder.join("expected.safetensors"))["logits"].bytes;
    let expected: Vec<f32> = bytes.as_chunks().0.iter().map(|&logit| f32::from_le_bytes(logit)).collect();
    let check = move |on: &On, model: &Path| assert_close(&all_logits(&on.load(model, F32), &ids), &expected);
    (folder.join(case["model"].as_str().unwrap()), check)
}

const CASES: [&str; 6] =
    ["auto-round", "iq3-experts", "ollama-gguf", "qwen3-yarn", "resaved-granite-moe-new-names", "tied-flag-own-head"];

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn each_gives_its_logits() {
    for (model, check) in CASES.map(case) {
        check(&On::cpu_native(), &model);
    }
}

#[cfg(feature = "gguf")]
#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn each_gives_them_after_conversion_to_gguf_and_back() {
    use burn_moe::convert::{ConvertOptions, WeightType, convert};

    for (model, check) in CASES.map(case) {
        let folder = tempfile::tempdir().unwrap();
        let [file, back] = ["model.gguf", "back"].map(|name| folder.path().join(name));
        for (from, to) in [(&model, &file), (&file, &back)] {
            let options = ConvertOptions::new(WeightType::F32).with_burn_moe_only(true);
            convert(from, to, &options, |_| std::ops::ControlFlow::Continue(())).unwrap();
            check(&On::cpu_native(), to);
        }
    }
}

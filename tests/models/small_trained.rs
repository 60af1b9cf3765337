//! Small models of both families that were trained on text. Their logits are not chaotic, as those of random weights
//! are, so half precision and relaxed products can be held to a limit at every position.

use std::path::{Path, PathBuf};

use burn_moe::{CacheType, LoadOptions, Logits, Model, Session};

use crate::support::{On, Reference, data, is_interpreted};

/// In nats. transformers' own BF16 has a mean of up to 7e-4 on these models.
const MEAN_KL: f64 = 2e-3;
const MEAN_KL_Q8_0: f64 = 5e-3;
const LARGEST_KL: f64 = 0.1;

fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    logits.iter().map(move |&logit| f64::from(logit) - log_sum)
}

/// The first tokens are a prompt, which takes the tiled kernels, and the rest are decoded one by one.
fn logits(model: &Model, ids: &[u32]) -> Vec<f32> {
    let mut session = Session::new(model, 1, ids.len()).unwrap();
    let (prompt, decoded) = ids.split_at(ids.len() * 7 / 8);
    [prompt]
        .into_iter()
        .chain(decoded.chunks(1))
        .flat_map(|ids| session.feed(&[(0, ids)], Logits::All).unwrap())
        .collect()
}

fn check(path: &Path, options: &LoadOptions, reference: &Reference) {
    let model = Model::load(path, options).unwrap();
    // An interpreted device has time for only the start.
    let length = if is_interpreted() { 40 } else { reference.ids.len() };
    let (found, vocabulary) = (logits(&model, &reference.ids[..length]), model.vocab_size());
    let divergence = |(found, expected): (&[f32], &[f32])| {
        log_softmax(expected).zip(log_softmax(found)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
    };
    let divergences: Vec<f64> =
        found.chunks(vocabulary).zip(reference.logits.chunks(vocabulary)).map(divergence).collect();
    let (mean, largest) =
        (divergences.iter().sum::<f64>() / length as f64, divergences.iter().copied().fold(0.0, f64::max));
    let case = format!("{}, {:?}: mean KL {mean:.1e}, largest {largest:.1e}", path.display(), model.dtype());
    println!("{case}, cache {:?}", options.cache_type);
    let limit = if options.cache_type == Some(CacheType::Q8_0) { MEAN_KL_Q8_0 } else { MEAN_KL };
    assert!(divergences.len() == length && mean < limit && largest < LARGEST_KL, "{case}");
}

fn folders() -> [PathBuf; 2] {
    ["qwen3_5_moe", "deepseek_v2_lite"].map(|name| data().join("trained").join(name))
}

fn half_precision_stays_near_transformers(on: &On) {
    for folder in folders() {
        check(&folder, &on.options(on.half()), &Reference::of(&folder));
    }
}

tests!(half_precision_stays_near_transformers on [| cpu_native gpu_native], "needs BURN_MOE_DATA, and its device");

fn a_q8_0_cache_stays_near_transformers(on: &On) {
    for folder in folders() {
        let options = LoadOptions::new(&on.device).with_ops(on.ops).with_cache_type(CacheType::Q8_0);
        check(&folder, &options, &Reference::of(&folder));
    }
}

tests!(a_q8_0_cache_stays_near_transformers on [| cpu_native gpu_native], "needs BURN_MOE_DATA, and its device");

/// Quantising changes a model, so the reference is the file's own dequantised weights, in F32 tensor code.
#[cfg(feature = "gguf")]
fn relaxed_products_stay_near_the_exact_ones(on: &On) {
    use burn::tensor::DType::F32;
    use burn_moe::convert::{ConvertOptions, convert};

    let files = tempfile::tempdir().unwrap();
    for (nth, folder) in folders().into_iter().enumerate() {
        let path = files.path().join(format!("{nth}.gguf"));
        let options = ConvertOptions::new("q4_k_m".parse().unwrap());
        convert(&folder, &path, &options, |_| std::ops::ControlFlow::Continue(())).unwrap();
        let reference = Reference::of(&folder);
        let logits = crate::support::all_logits(&On::cpu_composable().load(&path, F32), &reference.ids);
        check(&path, &LoadOptions::new(&on.device).with_ops(on.ops), &Reference { logits, ..reference });
    }
}

#[cfg(feature = "gguf")]
tests!(relaxed_products_stay_near_the_exact_ones on [| cpu_native gpu_native], "needs BURN_MOE_DATA, and its device");

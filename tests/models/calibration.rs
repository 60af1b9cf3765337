//! Importance matrices, and saved references.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use burn::tensor::DType::F32;
use burn_moe::convert::{ConvertOptions, WeightType, convert};
use burn_moe::eval::{self, EvalOptions, Progress, Saving};
use burn_moe_checkpoint::Checkpoint;
use tempfile::tempdir;

use crate::support::{On, Reference, fixture, read_tensors};

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn ids() -> Vec<u32> {
    Reference::of(&fixture("qwen3")).ids
}

fn imatrix(on: &On, source: &Path, out: PathBuf) -> PathBuf {
    let options = EvalOptions::default().with_windows(32, 32);
    eval::save_imatrix(Saving::new(&source, &on.options(F32), &out), &ids(), &options, go_on).unwrap();
    out
}

fn read(path: &Path) -> BTreeMap<String, Vec<f32>> {
    let file = Checkpoint::open(path).unwrap();
    let floats =
        |name| file.tensor(name).unwrap().bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect();
    file.names().map(|name| (name.to_owned(), floats(name))).collect()
}

#[track_caller]
fn assert_near(name: &str, found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len(), "{name}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 1e-4 + 5e-3 * expected, "{name}: {found}, not {expected}");
    }
}

fn widened(bf16: &[u8]) -> Vec<f32> {
    bf16.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect()
}

fn quantise(source: &Path, out: &Path, options: &ConvertOptions) -> Result<(), String> {
    convert(source, out, options, |_| ControlFlow::Continue(())).map(drop).map_err(|error| error.to_string())
}

#[test]
fn the_first_matrix_has_the_squares_of_the_normalised_embeddings() {
    let (folder, scratch) = (fixture("qwen3_moe"), tempdir().unwrap());
    let found = read(&imatrix(&On::cpu_native(), &folder, scratch.path().join("a.gguf")));
    let shards = [1, 2].map(|shard| read_tensors(&folder.join(format!("model-0000{shard}-of-00002.safetensors"))));
    let weights: BTreeMap<_, _> = shards.into_iter().flatten().collect();
    let [table, gains] =
        ["model.embed_tokens.weight", "model.layers.0.input_layernorm.weight"].map(|it| widened(&weights[it].bytes));
    let mut expected = [0.0f32; 64];
    for id in ids() {
        let row = &table[64 * id as usize..][..64];
        let power = row.iter().map(|value| value * value).sum::<f32>() / 64.0 + 0.001;
        (0..64).for_each(|at| expected[at] += (row[at] * gains[at]).powi(2) / power);
    }
    assert_near("attn_q", &found["blk.0.attn_q.weight.in_sum2"], &expected);
    assert_eq!(found["blk.0.attn_q.weight.counts"], [ids().len() as f32]);
    assert_eq!(found["blk.1.ffn_down_exps.weight.counts"].iter().sum::<f32>(), 2.0 * ids().len() as f32);
}

/// The GGUF files are from llama.cpp's converter, which reorders the columns of Qwen3.5's `ssm_out`.
fn a_folder_gives_the_matrix_of_its_gguf_file_with_every_weight(on: &On) {
    for folder in ["granite_moe", "qwen3_5_moe", "deepseek_v2_lite"].map(fixture) {
        let (file, scratch) = (folder.join("model.gguf"), tempdir().unwrap());
        let found = read(&imatrix(on, &folder, scratch.path().join("a.gguf")));
        let expected = read(&imatrix(&On::cpu_native(), &file, scratch.path().join("b.gguf")));
        assert!(found.keys().eq(expected.keys()));
        found.iter().for_each(|(name, values)| assert_near(name, values, &expected[name]));

        let file = Checkpoint::open(file).unwrap();
        for name in file.names_with("blk.").filter(|name| !name.contains("ffn_gate_inp") && !name.contains("conv1d")) {
            let shape = &file.tensor(name).unwrap().shape;
            if let [experts @ .., _, depth] = &shape[..] {
                let sums = found.get(&format!("{name}.in_sum2")).map(Vec::len);
                assert_eq!(sums, Some(experts.iter().product::<usize>() * depth), "{name}");
            }
        }
    }
}

tests!(a_folder_gives_the_matrix_of_its_gguf_file_with_every_weight on [cpu_native | gpu_native]);

#[test]
fn a_conversion_uses_a_matrix_of_its_own_model_and_refuses_any_other_file() {
    let (folder, scratch) = (fixture("qwen3_moe"), tempdir().unwrap());
    let [plain, weighed, own, other] = ["a", "b", "c", "d"].map(|name| scratch.path().join(format!("{name}.gguf")));
    let own = imatrix(&On::cpu_native(), &folder, own);
    let options = ConvertOptions::new(WeightType::Iq4Xs).with_force(true);
    quantise(&folder, &plain, &options).unwrap();
    quantise(&folder, &weighed, &options.clone().with_imatrix(&own)).unwrap();
    let bytes = |path: &Path, name: &str| Checkpoint::open(path).unwrap().tensor(name).unwrap().bytes.clone();
    assert_ne!(bytes(&plain, "blk.1.ffn_down_exps.weight"), bytes(&weighed, "blk.1.ffn_down_exps.weight"));
    assert_eq!(bytes(&plain, "token_embd.weight"), bytes(&weighed, "token_embd.weight"));

    let other = imatrix(&On::cpu_native(), &fixture("deepseek_v2_lite"), other);
    for (matrix, out, cause) in [
        (&other, &weighed, "which needs F32"),
        (&plain, &weighed, "not an importance matrix"),
        (&own, &own, "is the importance matrix"),
    ] {
        let message = quantise(&folder, out, &options.clone().with_imatrix(matrix)).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_saved_reference_measures_as_the_model_does_on_its_own_text_only() {
    let (on, source, scratch) = (On::cpu_native(), fixture("granite_moe"), tempdir().unwrap());
    let (load, out, ids) = (on.options(F32), scratch.path().join("reference.gguf"), ids());
    let (saving, windows) = (Saving::new(&source, &load, &out), EvalOptions::default().with_windows(24, 10));
    assert!(eval::save_reference(saving, &ids, &windows, |_| ControlFlow::Break(())).is_err());
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    eval::save_reference(saving, &ids, &windows, go_on).unwrap();
    assert!(eval::save_reference(saving, &ids, &windows, go_on).unwrap_err().to_string().contains("already exists"));

    let (model, reference) = (on.load(&fixture("qwen3"), F32), on.load(&source, F32));
    let (saved, unset) = (eval::Reference::open(&out).unwrap().unwrap(), EvalOptions::default());
    let found = eval::kl_saved(&model, &saved, &ids, &unset, go_on).unwrap();
    let expected = eval::kl(&model, &reference, &ids, &windows, go_on).unwrap();
    assert_eq!((found.windows, found.top1_agreement), (expected.windows, expected.top1_agreement));
    let figures = |it: &eval::Divergence| [it.kl.value, it.median, it.percentile_99, it.reference_perplexity.value];
    for (found, expected) in figures(&found).into_iter().zip(figures(&expected)) {
        assert!((found / expected - 1.0).abs() < 1e-3, "{found}, not {expected}");
    }
    assert!(eval::kl_saved(&reference, &saved, &ids, &unset, go_on).unwrap().kl.value < 1e-5);

    let refused = |ids: &[u32], options| eval::kl_saved(&model, &saved, ids, options, go_on).unwrap_err().to_string();
    assert!(refused(&ids[..30], &unset).contains("differ from token 31"));
    assert!(refused(&ids, &unset.clone().with_windows(24, 12)).contains("a stride of 10"));
    assert!(eval::Reference::open(source.join("model.gguf")).unwrap().is_none());
}

//! Conversion, against transformers' logits and against the files that llama.cpp writes.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use burn::tensor::DType::F32;
use burn_moe::convert::{ConvertOptions, WeightType, convert};
use burn_moe::{Encoding, Sampling, Tokenizer};
use burn_moe_checkpoint::{Checkpoint, Element, StoredTensor, read_json};
use burn_moe_rocm::Packed;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{Copy, FIXTURES, On, Reference, all_logits, assert_close, data, fixture};

fn attempt(source: &Path, out: &Path, kind: WeightType, force: bool) -> Result<(), String> {
    let options = ConvertOptions::new(kind).with_force(force);
    convert(source, out, &options, |_| ControlFlow::Continue(())).map(drop).map_err(|error| error.to_string())
}

#[track_caller]
fn converted(source: &Path, out: PathBuf, kind: WeightType) -> PathBuf {
    attempt(source, &out, kind, false).unwrap();
    out
}

/// Writes a GGUF file that llama.cpp may misread.
#[track_caller]
fn for_burn_moe_only(source: &Path, out: PathBuf) -> PathBuf {
    let options = ConvertOptions::new(WeightType::F32).with_burn_moe_only(true);
    convert(source, &out, &options, |_| ControlFlow::Continue(())).unwrap();
    out
}

#[track_caller]
fn assert_fails(result: Result<(), String>, cause: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(cause) && !message.contains('\n'), "{message}");
}

fn logits(path: &Path, ids: &[u32]) -> Vec<f32> {
    all_logits(&On::cpu_native().load(path, F32), ids)
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

/// The values of an F32 tensor or of one in blocks.
fn values(tensor: &StoredTensor) -> Vec<f32> {
    let Some(&encoding) = Encoding::BLOCKS.iter().find(|it| it.to_string() == tensor.element.to_string()) else {
        assert_eq!(tensor.element, Element::F32);
        return tensor.bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
    };
    let depth = *tensor.shape.last().unwrap();
    let rows = tensor.shape.iter().product::<usize>() / depth;
    let length = tensor.bytes.len() / rows;
    let packed = Packed::from_blocks(encoding, [1, rows, depth], |row| &tensor.bytes[row * length..][..length]);
    packed.unwrap().expand().iter::<f32>().collect()
}

#[test]
fn every_architecture_keeps_its_logits_from_each_format_to_each() {
    for name in FIXTURES {
        let (scratch, mut source) = (tempdir().unwrap(), Copy::of(name));
        let Reference { ids, logits: mut expected, .. } = Reference::of(&source);
        if name == "deepseek_v2" {
            assert_fails(attempt(&source, &scratch.path().join("a.gguf"), WeightType::F32, false), "mscale");
            source = source.edit_json("config.json", |config| config["rope_scaling"]["mscale"] = json!(0.707));
            expected = logits(&source, &ids);
        }
        let kind = if name == "qwen3" { WeightType::F16 } else { WeightType::Bf16 };
        let mut path = source.to_path_buf();
        for (out, kind) in [("a", WeightType::F32), ("b.gguf", kind), ("c.gguf", WeightType::F32), ("d", kind)] {
            path = converted(&path, scratch.path().join(out), kind);
            println!("{name} as {out}");
            assert_close(&logits(&path, &ids), &expected);
        }
    }
}

#[test]
fn files_hold_the_tensors_and_settings_of_llama_cpps_converter() {
    for folder in ["granite_moe", "qwen3_5_moe", "deepseek_v2_lite"].map(fixture) {
        let scratch = tempdir().unwrap();
        let ours = Checkpoint::open(converted(&folder, scratch.path().join("a.gguf"), WeightType::Bf16)).unwrap();
        let theirs = Checkpoint::open(folder.join("model.gguf")).unwrap();
        assert_eq!(ours.names().collect::<Vec<_>>(), theirs.names().collect::<Vec<_>>());
        for name in ours.names() {
            let (found, expected) = (ours.tensor(name).unwrap(), theirs.tensor(name).unwrap());
            // Its converter keeps the shared expert's gate a matrix of one row, and its quantiser does not.
            let shape = expected.shape.strip_prefix(&[1]).unwrap_or(&expected.shape[..]);
            assert_eq!((name, &found.element, &found.shape[..]), (name, &expected.element, shape));
            if name.ends_with("ssm_a") {
                assert_close(&values(found), &values(expected));
            } else {
                assert!(found.bytes == expected.bytes, "{name}");
            }
        }
        let architecture = theirs.config()["general.architecture"].as_str().unwrap();
        for (key, expected) in theirs.config().as_object().unwrap() {
            if key.starts_with(architecture) || key.ends_with(".tokens") || key.ends_with(".merges") {
                assert_eq!(&ours.config()[key], expected, "{key}");
            }
        }
    }
}

#[test]
fn a_file_from_llama_cpp_becomes_the_checkpoint_that_it_came_from() {
    for folder in ["granite_moe", "deepseek_v2_lite"].map(fixture) {
        let scratch = tempdir().unwrap();
        let ours = converted(&folder.join("model.gguf"), scratch.path().join("back"), WeightType::Bf16);
        let (ours, original) = (Checkpoint::open(ours).unwrap(), Checkpoint::open(&folder).unwrap());
        assert_eq!(ours.names().collect::<Vec<_>>(), original.names().collect::<Vec<_>>());
        for name in ours.names() {
            let (found, expected) = (ours.tensor(name).unwrap(), original.tensor(name).unwrap());
            assert!(found.shape == expected.shape && found.bytes == expected.bytes, "{name}");
        }
    }
}

#[test]
fn quantised_checkpoints_convert_through_their_decoders() {
    for name in ["gptq_desc_act", "awq", "compressed_tensors", "quark_mxfp4", "fp8"] {
        let (folder, scratch) = (fixture("quantised").join(name), tempdir().unwrap());
        let Reference { ids, logits: expected, .. } = Reference::of(&folder);
        for out in ["a.gguf", "b"] {
            assert_close(&logits(&converted(&folder, scratch.path().join(out), WeightType::F32), &ids), &expected);
        }
        let file = Checkpoint::open(scratch.path().join("a.gguf")).unwrap();
        assert_eq!(file.config()["tokenizer.ggml.model"], "none");
    }
}

#[test]
fn rows_that_are_not_whole_blocks_get_shorter_ones() {
    let (folder, scratch) = (fixture("deepseek_v2_lite"), tempdir().unwrap());
    let cases = [("q8_0", "Q8_0"), ("q6_k", "Q8_0"), ("q5_k_m", "Q5_1"), ("q4_k_m", "Q5_0"), ("mxfp4", "MXFP4")];
    for (kind, experts) in cases {
        let path = converted(&folder, scratch.path().join(format!("{kind}.gguf")), kind.parse().unwrap());
        let file = Checkpoint::open(&path).unwrap();
        let found = ["ffn_up_exps", "attn_k_b", "ffn_gate_inp"]
            .map(|name| file.tensor(&format!("blk.1.{name}.weight")).unwrap().element.to_string());
        assert_eq!(found, [experts, "F16", "F32"]);
    }
}

/// A random model's logits are chaotic, so quantised ones are not compared with the original's. Instead each tensor is
/// compared with the original, and the logits with those of the model that has the file's values in F32.
#[test]
fn a_quantised_file_rounds_as_well_as_llama_cpp_and_runs_as_its_values_do() {
    // The largest squared error, as a share of a tensor's power, that the quantisers of llama.cpp's `gguf` package
    // (0.19.0) leave in a matrix of this model, rounded up. Its weights are exact in the other types.
    let bounds = [("Q8_0", 3.0e-5), ("Q5_1", 1.5e-3), ("Q5_0", 1.9e-3), ("MXFP4", 1.4e-2)];
    let (folder, scratch) = (fixture("deepseek_v2_lite"), tempdir().unwrap());
    let ids = Reference::of(&folder).ids;
    let original = Checkpoint::open(converted(&folder, scratch.path().join("original.gguf"), WeightType::F32)).unwrap();
    for kind in ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "mxfp4"] {
        let path = converted(&folder, scratch.path().join(format!("{kind}.gguf")), kind.parse().unwrap());
        let twin = converted(&path, scratch.path().join(format!("{kind}-f32.gguf")), WeightType::F32);
        assert_close(&logits(&path, &ids), &logits(&twin, &ids));

        let [file, twin] = [path, twin].map(|path| Checkpoint::open(path).unwrap());
        for name in original.names() {
            let [found, expected] = [&twin, &original].map(|it| values(it.tensor(name).unwrap()));
            let error: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let power: f32 = expected.iter().map(|value| value * value).sum();
            let element = file.tensor(name).unwrap().element.to_string();
            let bound = bounds.iter().find(|bound| bound.0 == element).map_or(1e-12, |bound| bound.1);
            assert!(error <= bound * power, "{kind}: {name} in {element} is off by {}", error / power);
        }
    }
}

#[test]
fn the_tokenizer_template_and_sampling_defaults_go_there_and_back() {
    let (template, scratch) = ("{{ messages[0].content }}é", tempdir().unwrap());
    let sampling =
        json!({ "do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "eos_token_id": [7, 298] });
    let source = Copy::of("qwen3_moe").edit_json("generation_config.json", |config| *config = sampling.clone());
    fs::write(source.join("chat_template.jinja"), template).unwrap();
    let file = converted(&source, scratch.path().join("a.gguf"), WeightType::Q8_0);
    let back = converted(&file, scratch.path().join("b"), WeightType::F16);
    let again = converted(&back, scratch.path().join("c.gguf"), WeightType::F16);

    let text = fs::read_to_string(source.join("prompt.txt")).unwrap() + "e\u{301} 🦙<|im_end|>";
    let ids = Tokenizer::load(source.path()).unwrap().encode(&text, true).unwrap();
    for path in [&file, &back, &again] {
        let tokenizer = Tokenizer::load(path).unwrap();
        assert_eq!(tokenizer.encode(&text, true).unwrap(), ids);
        assert_eq!((tokenizer.end_tokens(), tokenizer.chat_template()), (&[7, 298, 299][..], Some(template)));
    }
    assert_eq!(Checkpoint::open(&file).unwrap().config()["general.sampling.top_k"], 20);
    let generation: Value = read_json(&back.join("generation_config.json")).unwrap();
    for key in ["do_sample", "temperature", "top_k", "top_p"] {
        assert_eq!(generation[key], sampling[key]);
    }
}

#[test]
fn an_added_tokens_flags_are_refused_or_go_there_and_back() {
    // Each flag, a text, and the parts whose ids the text has once `<|im_end|>` has the flag.
    let cases: [(&str, &str, &[&str]); 3] = [
        ("lstrip", "1  <|im_end|>  1", &["1", "<|im_end|>", "  1"]),
        ("rstrip", "1  <|im_end|>  1", &["1  ", "<|im_end|>", "1"]),
        ("single_word", "1<|im_end|>1", &["1", "<|", "im", "_end", "|>", "1"]),
    ];
    let plain = Tokenizer::load(fixture("qwen3")).unwrap();
    for (flag, text, parts) in cases {
        let scratch = tempdir().unwrap();
        let source = Copy::of("qwen3").edit_json("tokenizer.json", |it| it["added_tokens"][1][flag] = json!(true));
        let cause = format!("llama.cpp would ignore {flag} on the added token \"<|im_end|>\"");
        assert_fails(attempt(&source, &scratch.path().join("a.gguf"), WeightType::F32, false), &cause);
        assert!(names_in(scratch.path()).is_empty());

        let file = for_burn_moe_only(&source, scratch.path().join("a.gguf"));
        assert_fails(attempt(&file, &scratch.path().join("b.gguf"), WeightType::F32, false), &cause);
        let again = for_burn_moe_only(&file, scratch.path().join("b.gguf"));
        let back = converted(&again, scratch.path().join("c"), WeightType::F32);
        let expected: Vec<u32> = parts.iter().flat_map(|part| plain.encode(part, false).unwrap()).collect();
        assert_ne!(plain.encode(text, false).unwrap(), expected);
        for path in [&file, &again, &back] {
            assert_eq!(Tokenizer::load(path).unwrap().encode(text, false).unwrap(), expected, "{flag}");
        }
    }
}

#[test]
fn a_token_that_is_matched_after_nfc_or_is_only_in_the_config_is_carried_over() {
    let scratch = tempdir().unwrap();
    let token = json!({
        "content": "<\u{e9}>", "lstrip": false, "rstrip": false, "single_word": false,
        "normalized": true, "special": false,
    });
    let source =
        Copy::of("qwen3").edit_json("tokenizer_config.json", |it| it["added_tokens_decoder"] = json!({ "300": token }));
    let file = converted(&source, scratch.path().join("a.gguf"), WeightType::F32);
    assert_eq!(Tokenizer::load(file).unwrap().encode("<e\u{301}>", false).unwrap(), [300]);
}

#[test]
fn a_model_that_llama_cpp_would_run_as_another_is_refused_or_keeps_its_logits() {
    let cases = [
        ("qwen3_moe", "/norm_topk_prob", json!(false), "norm_topk_prob = false"),
        ("deepseek_v2_lite", "/rope_scaling/beta_fast", json!(2), "beta_fast = 2"),
        ("deepseek_v2_lite", "/rope_scaling/beta_slow", json!(16), "beta_slow = 16"),
    ];
    for (name, key, value, cause) in cases {
        let scratch = tempdir().unwrap();
        let source = Copy::of(name).edit_json("config.json", |config| *config.pointer_mut(key).unwrap() = value);
        assert_fails(attempt(&source, &scratch.path().join("a.gguf"), WeightType::F32, false), cause);
        assert!(names_in(scratch.path()).is_empty());

        let file = for_burn_moe_only(&source, scratch.path().join("a.gguf"));
        let back = converted(&file, scratch.path().join("b"), WeightType::F32);
        let ids = Reference::of(&source).ids;
        for path in [&file, &back] {
            assert_close(&logits(path, &ids), &logits(&source, &ids));
        }
    }
}

#[test]
fn defaults_that_gguf_has_no_key_for_go_there_and_back() {
    let scratch = tempdir().unwrap();
    let generation = json!({
        "presence_penalty": 1.5, "frequency_penalty": 0.25, "no_repeat_ngram_size": 3.0, "suppress_tokens": [5, 6],
        "stop_strings": "END", "eos_token_id": [1, 2, 3, 4],
    });
    let source = Copy::of("qwen3").edit_json("generation_config.json", |config| *config = generation);
    let file = converted(&source, scratch.path().join("a.gguf"), WeightType::F32);
    let again = converted(&file, scratch.path().join("b.gguf"), WeightType::F16);
    let back = converted(&again, scratch.path().join("c"), WeightType::F16);
    for path in [&file, &again, &back] {
        let tokenizer = Tokenizer::load(path).unwrap();
        let Sampling { temperature, presence_penalty, frequency_penalty, .. } = *tokenizer.sampling();
        assert_eq!([temperature, presence_penalty, frequency_penalty], [0.0, 1.5, 0.25]);
        assert_eq!(tokenizer.sampling().no_repeat_ngram_size, 3);
        assert_eq!(tokenizer.sampling().suppress_tokens, [5, 6]);
        assert_eq!(tokenizer.stop_strings(), ["END"]);
        assert_eq!(tokenizer.end_tokens(), [1, 2, 3, 4, 298, 299]);
    }
}

#[test]
fn named_chat_templates_go_there_and_back() {
    let scratch = tempdir().unwrap();
    let with_templates = |name: &str| {
        let list = [("default", "a"), ("tool_use", "b"), (name, "c")];
        let list: Value = list.iter().map(|(name, text)| json!({ "name": name, "template": text })).collect();
        Copy::of("qwen3").edit_json("tokenizer_config.json", |config| config["chat_template"] = list)
    };
    let mut path = converted(&with_templates("rag"), scratch.path().join("a.gguf"), WeightType::F16);
    for out in ["b", "c", "d.gguf"] {
        path = converted(&path, scratch.path().join(out), WeightType::F16);
    }
    let file = Checkpoint::open(path).unwrap();
    let found = ["", ".tool_use", ".rag"].map(|name| file.config()[format!("tokenizer.chat_template{name}")].as_str());
    assert_eq!(found, [Some("a"), Some("b"), Some("c")]);

    let file = converted(&with_templates("../rag"), scratch.path().join("e.gguf"), WeightType::F16);
    assert_fails(attempt(&file, &scratch.path().join("f"), WeightType::F16, false), "a name that no file can have");
}

#[test]
fn what_a_format_cannot_hold_is_refused_by_name_and_leaves_nothing() {
    let scratch = tempdir().unwrap();
    let (file, folder) = (scratch.path().join("a.gguf"), scratch.path().join("b"));
    assert_fails(attempt(&fixture("qwen3"), &folder, WeightType::Q4KM, false), "cannot hold q4_k_m");
    assert_fails(attempt(&fixture("qwen3"), &file, WeightType::Mxfp4, false), "only for experts");
    let lowercase =
        Copy::of("qwen3").edit_json("tokenizer.json", |it| it["normalizer"] = json!({ "type": "Lowercase" }));
    assert_fails(attempt(&lowercase, &file, WeightType::F16, false), "normalizer");
    let dropout = Copy::of("qwen3").edit_json("tokenizer.json", |it| it["model"]["dropout"] = json!(0.5));
    assert_fails(attempt(&dropout, &file, WeightType::F16, false), "the BPE setting dropout");
    let fused = Copy::of("qwen3").edit_json("tokenizer.json", |it| it["decoder"] = json!({ "type": "Fuse" }));
    assert_fails(attempt(&fused, &file, WeightType::F16, false), "a decoder other than ByteLevel");
    // 2¹⁷ in BF16.
    let large = Copy::of("granite_moe").edit_tensors(|tensors| {
        tensors.get_mut("model.layers.1.self_attn.v_proj.weight").unwrap().bytes[..2].copy_from_slice(&[0, 0x48]);
    });
    assert_fails(attempt(&large, &file, WeightType::F16, false), "blk.1.attn_v.weight holds 131072");
    assert!(names_in(scratch.path()).is_empty());
}

#[test]
fn nothing_has_its_name_until_it_is_whole() {
    for name in ["a.gguf", "b"] {
        let (scratch, options) = (tempdir().unwrap(), ConvertOptions::new(WeightType::F16));
        let out = scratch.path().join(name);
        let result = convert(fixture("granite_moe"), &out, &options, |progress| {
            assert!(!out.exists());
            if progress.done == progress.total { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        assert!(result.unwrap_err().to_string().contains("cancelled") && names_in(scratch.path()).is_empty());
    }
}

#[test]
fn force_replaces_a_model_but_not_its_source_or_other_files() {
    let (source, old) = (Copy::of("granite_moe"), Copy::of("qwen3_moe"));
    assert_fails(attempt(&source, &old, WeightType::F32, false), "already exists");
    attempt(&source, &old, WeightType::F32, true).unwrap();
    let Reference { ids, logits: expected, .. } = Reference::of(&source);
    assert_close(&logits(&old, &ids), &expected);
    let kept = "config.json generation_config.json model.safetensors prompt.txt reference.safetensors tokenizer.json";
    assert_eq!(names_in(&old).join(" "), format!("{kept} tokenizer_config.json"));

    let file = source.join("model.gguf");
    assert_fails(attempt(&source, &source.join("."), WeightType::F32, true), "is being read");
    assert_fails(attempt(&file, &file, WeightType::F32, true), "is being read");
    assert_fails(attempt(&source, &source.join("prompt.txt"), WeightType::F32, true), "is a file");
    assert_fails(attempt(&source, &file, WeightType::F32, false), "already exists");
    attempt(&source, &file, WeightType::F32, true).unwrap();
    assert_close(&logits(&file, &ids), &expected);
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn quantised_files_have_llama_cpps_types_and_no_more_error() {
    let cases = [
        ("qwen3", "Q4_K_M", WeightType::Q4KM),
        ("qwen3_moe", "Q4_K_M", WeightType::Q4KM),
        ("qwen3_moe", "MXFP4_MOE", WeightType::Mxfp4),
        ("qwen3_5", "Q4_K_M", WeightType::Q4KM),
        ("qwen3_5_moe", "Q4_K_M", WeightType::Q4KM),
        ("deepseek_v2_lite", "Q4_K_M", WeightType::Q4KM),
        ("deepseek_v2", "Q8_0", WeightType::Q8_0),
    ];
    for (model, label, kind) in cases {
        let (folder, scratch) = (data().join("oracles").join(model), tempdir().unwrap());
        let [exact, ours] = [("a.gguf", WeightType::F32), ("b.gguf", kind)]
            .map(|(out, kind)| Checkpoint::open(converted(&folder, scratch.path().join(out), kind)).unwrap());
        let theirs = Checkpoint::open(folder.join(format!("model-{label}.gguf"))).unwrap();
        let (mut our_error, mut their_error) = (0.0f32, 0.0f32);
        for name in ours.names() {
            let (found, expected) = (ours.tensor(name).unwrap(), theirs.tensor(name).unwrap());
            assert_eq!(found.shape, expected.shape, "{model}: {name}");
            if found.element != expected.element {
                // llama.cpp counts Qwen3.5's draft block among the layers that it spreads the bits over.
                assert!(model.starts_with("qwen3_5") && !name.starts_with("blk.0."), "{model}: {name}");
                continue;
            }
            assert!(found.element != Element::Blocks("Q8_0") || found.bytes == expected.bytes, "{model}: {name}");
            let exact = values(exact.tensor(name).unwrap());
            let error = |it: &StoredTensor| values(it).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
            let power: f32 = exact.iter().map(|value| value * value).sum();
            assert!(error(expected) <= 0.03 * power, "{model}: {name} is not arranged as llama.cpp's is");
            our_error += error(found);
            their_error += error(expected);
        }
        assert!(our_error <= their_error, "{model}: {our_error} against {their_error}");
    }
}

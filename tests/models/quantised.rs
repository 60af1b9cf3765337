//! Quantised safetensors, against transformers on their dequantised weights.

use std::path::Path;

use burn::tensor::DType::F32;
use burn_moe::{Model, Residency, Role};
use burn_moe_common::{Checkpoint, Loader};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{
    Copy, On, Reference, Stored, all_logits, assert_close, assert_refused, data, fixture, read_tensors, write_tensors,
};

/// Each fixture, and how its last experts are stored.
const KEPT: [(&str, &str); 7] = [
    ("gptq", "INT4_G32"),
    ("gptq_desc_act", "INT8_G32_ASYM_SHUFFLED"),
    ("awq", "INT4_G32_ASYM"),
    ("compressed_tensors", "INT4_G32_ASYM"),
    ("compressed_tensors_mxfp4", "MXFP4"),
    ("quark_mxfp4", "MXFP4"),
    ("fp8", "FP8_E4M3"),
];
const EXPANDED: [(&str, &str); 1] = [("quark_mxfp6", "MXFP6_E3M2")];

fn copy(name: &str) -> Copy {
    Copy::of(&format!("quantised/{name}"))
}

#[track_caller]
fn assert_matches(model: &Model, folder: &Path) {
    let Reference { ids, logits, .. } = Reference::of(folder);
    assert_close(&all_logits(model, &ids), &logits);
}

fn whole_checkpoints_match(on: &On) {
    for (name, _) in KEPT.into_iter().chain(EXPANDED) {
        [F32, on.half()].into_iter().for_each(|dtype| on.check_logits(&fixture("quantised").join(name), dtype));
    }
}

tests!(whole_checkpoints_match on [cpu_native cpu_composable | gpu_direct gpu_tiled]);

#[test]
fn the_plan_keeps_what_has_a_kernel_and_reports_the_rest() {
    for (cases, kept) in [(&KEPT[..], Residency::Keep), (&EXPANDED, Residency::Expand)] {
        for &(name, encoding) in cases {
            let (folder, options) = (fixture("quantised").join(name), On::cpu_native().options(F32));
            let model = Model::open(&folder, &options).unwrap();
            let last = model.plan().tensors.iter().rfind(|tensor| tensor.role == Role::Experts).unwrap();
            assert_eq!((&*last.stored_as, last.residency), (encoding, kept), "{name}");

            let notes = model.plan().notes.join("; ");
            // The FP8 fixture has one matrix whose rows are no multiple of 32.
            assert_eq!(notes.contains(encoding), kept == Residency::Expand || name == "fp8", "{name}: {notes}");
            assert_eq!(
                notes.contains("run unquantised"),
                name.starts_with("quark") || name == "fp8",
                "{name}: {notes}"
            );

            let expanded = Model::load(&folder, &options.with_residency(Residency::Expand)).unwrap();
            assert!(expanded.plan().tensors.iter().all(|tensor| tensor.encoding == burn_moe::Encoding::F32));
            assert_matches(&expanded, &folder);
        }
    }
}

/// The first release always expanded FP8, so that is how its records hold it.
#[test]
fn a_record_of_expanded_fp8_opens_in_a_model_that_expands_it() {
    use burn::store::{BurnpackStore, ModuleSnapshot};

    let (folder, keep, scratch) =
        (fixture("quantised/fp8"), On::cpu_native().options(F32), tempfile::tempdir().unwrap());
    let (expand, record) = (keep.clone().with_residency(Residency::Expand), scratch.path().join("model.bpk"));
    Model::load(&folder, &expand).unwrap().save_into(&mut BurnpackStore::from_file(&record)).unwrap();
    assert!(Model::open(&folder, &keep).unwrap().load_from(&mut BurnpackStore::from_file(&record)).is_err());

    let emptied = copy("fp8").edit_tensors(|tensors| tensors.values_mut().for_each(|tensor| tensor.bytes.fill(0)));
    let mut model = Model::open(emptied.path(), &expand).unwrap();
    model.load_from(&mut BurnpackStore::from_file(&record)).unwrap();
    assert_matches(&model, &folder);
}

#[test]
fn a_symmetric_gptq_file_may_store_either_zero_and_a_v2_file_stores_it_as_it_is() {
    let add = |ones: u32| {
        move |tensors: &mut crate::support::Tensors| {
            let zeros = tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros"));
            for word in zeros.flat_map(|(_, tensor)| tensor.bytes.as_chunks_mut().0) {
                *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
            }
        }
    };
    let eights = copy("gptq").edit_tensors(add(0x1111_1111));
    let v2 = copy("gptq_desc_act").edit_tensors(add(0x0101_0101));
    let v2 =
        v2.edit_json("config.json", |config| config["quantization_config"]["checkpoint_format"] = json!("gptq_v2"));
    for folder in [eights, v2] {
        assert_matches(&On::cpu_native().load(&folder, F32), &folder);
    }
}

#[test]
fn experts_in_different_encodings_are_expanded_together() {
    let mixed = Copy::of("qwen3_moe").edit_tensors(|tensors| {
        let tensor = tensors.get_mut("model.layers.1.mlp.experts.9.up_proj.weight").unwrap();
        tensor.bytes = tensor.bytes.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect();
        tensor.dtype = Dtype::F32;
    });
    let model = On::cpu_native().load(&mixed, F32);
    assert!(model.plan().notes[0].contains("BF16+F32"));
    assert_matches(&model, &mixed);
}

#[test]
fn a_declared_zero_point_or_order_must_be_there_and_a_caches_scales_may_be() {
    let module = "model.language_model.layers.1.self_attn";
    for (name, part) in [("compressed_tensors", "weight_zero_point"), ("gptq_desc_act", "g_idx")] {
        let tensor = format!("{module}.q_proj.{part}");
        assert_refused(&copy(name).edit_tensors(|tensors| drop(tensors.remove(&tensor))), &[&tensor, "is missing"]);
    }
    let scale = Stored { dtype: Dtype::F32, shape: vec![1], bytes: vec![1; 4] };
    let folder =
        copy("compressed_tensors").edit_tensors(|tensors| drop(tensors.insert(format!("{module}.k_scale"), scale)));
    assert_matches(&On::cpu_native().load(&folder, F32), &folder);
}

#[test]
fn other_schemes_are_refused_by_name() {
    let cases = [
        ("gptq", "/bits", json!(3), "bits = 3"),
        ("gptq", "/checkpoint_format", json!("marlin"), "marlin"),
        ("awq", "/version", json!("gemv"), "gemv"),
        ("compressed_tensors", "/format", json!("int-quantized"), "int-quantized"),
        ("quark_mxfp4", "/global_quant_config/weight/dtype", json!("int4"), "int4"),
        ("fp8", "/weight_block_size", json!([0, 32]), "weight_block_size"),
    ];
    for (name, path, value, message) in cases {
        let edit = |config: &mut Value| *config["quantization_config"].pointer_mut(path).unwrap() = value;
        assert_refused(&copy(name).edit_json("config.json", edit), &["config.json", "quantization_config", message]);
    }
}

#[test]
fn bad_tensors_are_refused_by_name() {
    type Edit = fn(&mut Stored);
    let cases: [(&str, Edit, &str); 4] = [
        ("g_idx", |tensor| tensor.bytes[0] = 2, "names a group outside 0 to 1"),
        ("qweight", |tensor| tensor.shape.reverse(), "which is not 64 codes of 4 or 8 bits"),
        ("qweight", |tensor| tensor.dtype = Dtype::F32, "is F32, not I32"),
        ("scales", |tensor| tensor.shape = vec![64, 1], "calls for"),
    ];
    for (part, edit, message) in cases {
        let name = format!("model.language_model.layers.1.mlp.experts.3.up_proj.{part}");
        assert_refused(&copy("gptq").edit_tensors(|tensors| edit(tensors.get_mut(&name).unwrap())), &[&name, message]);
    }
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn the_output_of_each_real_packer_gives_its_exact_weights() {
    let gptq = |bits, sym| json!({ "quant_method": "gptq", "bits": bits, "sym": sym, "group_size": 128 });
    let compressed = || json!({ "quant_method": "compressed-tensors", "format": "pack-quantized" });
    let cases = [
        ("gptq4_sym", gptq(4, true)),
        ("gptq4_asym", gptq(4, false)),
        ("gptq8_asym", gptq(8, false)),
        ("awq4", json!({ "quant_method": "awq" })),
        ("ct4_sym", compressed()),
        ("ct4_asym", compressed()),
        ("ct8_sym", compressed()),
        ("quark_mxfp4", quark("fp4")),
    ];
    assert_exact(&data().join("oracles/packings.safetensors"), &cases, true);
}

#[test]
fn small_floats_expand_to_their_exact_values() {
    let file = fixture("quantised/small_floats.safetensors");
    assert_exact(&file, &[("fp6_e2m3", quark("fp6_e2m3")), ("fp6_e3m2", quark("fp6_e3m2"))], false);
    assert_exact(&file, &[("fp8", json!({ "quant_method": "fp8", "weight_block_size": [32, 32] }))], true);
}

#[test]
fn nvfp4_and_fp8_take_each_writers_scales() {
    let compressed = |format: &str| json!({ "quant_method": "compressed-tensors", "format": format });
    let model_opt = json!({ "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION" });
    let cases = [
        ("nvfp4", compressed("nvfp4-pack-quantized")),
        ("fp8_channel", compressed("float-quantized")),
        ("fp8_tensor", json!({ "quant_method": "fp8" })),
        ("fp8_tensor", model_opt.clone()),
        ("model_opt", model_opt),
        ("model_opt", Value::Null),
    ];
    assert_exact(&fixture("quantised/scaled_floats.safetensors"), &cases, true);
}

#[test]
fn each_expert_of_nvfp4_in_a_gguf_file_has_its_own_scale() {
    let path = fixture("quantised/nvfp4.gguf");
    let checkpoint = Checkpoint::open(&path).unwrap();
    let expected = &checkpoint.tensor("expected").unwrap().bytes;
    let expected: Vec<f32> = expected.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
    let on = On::cpu_native();
    for residency in [Residency::Keep, Residency::Expand] {
        let mut loader = Loader::new(&checkpoint, &on.options(F32).with_residency(residency)).unwrap();
        let weight = loader.stack("experts.weight", [3, 4, 128]).unwrap();
        assert_eq!(weight.encoding().unwrap().dtype().is_none(), residency == Residency::Keep);
        let every_expert = burn::tensor::Tensor::arange(0..3, &on.device).reshape([1, 3]).repeat_dim(0, 128);
        let columns = on.ops.grouped_gemm(burn::tensor::Tensor::eye(128, &on.device), &weight, every_expert).unwrap();
        let values: Vec<f32> = columns.permute([1, 2, 0]).into_data().iter().collect();
        assert_eq!(values.len(), expected.len());
        assert!(
            values.iter().zip(&expected).all(|(value, expected)| (value - expected).abs() <= 1e-6 * expected.abs())
        );
    }
}

fn quark(dtype: &str) -> Value {
    json!({ "quant_method": "quark", "global_quant_config": { "weight": { "dtype": dtype } } })
}

/// Each named 32 × 256 matrix of a file, under its `quantization_config`, must equal `NAME.expected`.
fn assert_exact(file: &Path, cases: &[(&str, Value)], has_kernel: bool) {
    let (all, on, folder) = (read_tensors(file), On::cpu_native(), tempfile::tempdir().unwrap());
    write_tensors(&folder.path().join("model.safetensors"), &all);
    for (name, config) in cases {
        std::fs::write(folder.path().join("config.json"), json!({ "quantization_config": config }).to_string())
            .unwrap();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        for residency in [Residency::Keep, Residency::Expand] {
            let mut loader = Loader::new(&checkpoint, &on.options(F32).with_residency(residency)).unwrap();
            let weight = loader.matrix(&format!("{name}.weight"), [32, 256], Role::Embedding).unwrap();
            let packed = weight.encoding().unwrap().dtype().is_none();
            assert_eq!(packed, has_kernel && residency == Residency::Keep, "{name}");
            let rows = on.ops.embedding(burn::tensor::Tensor::arange(0..32, &on.device), &weight).unwrap();
            assert!(
                rows.into_data().iter::<f32>().eq(all[&format!("{name}.expected")].floats()),
                "{name}, {residency:?}"
            );
        }
    }
}

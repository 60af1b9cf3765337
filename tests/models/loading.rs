//! Checkpoints in other forms, and broken ones.

use std::fs;

use burn::tensor::DType::F32;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Copy, On, Reference, Stored, all_logits, assert_close, assert_refused};

#[track_caller]
fn assert_loads(copy: &Copy) {
    let Reference { ids, logits, .. } = Reference::of(copy.path());
    assert_close(&all_logits(&On::cpu_native().load(copy.path(), F32), &ids), &logits);
}

#[test]
fn fused_experts_load_like_separate_ones() {
    assert_loads(&Copy::of("qwen3_moe").edit_tensors(|tensors| {
        for (fused, parts, shape) in
            [("gate_up_proj", &["gate_proj", "up_proj"][..], [16, 64, 64]), ("down_proj", &["down_proj"], [16, 64, 32])]
        {
            let names = (0..16).flat_map(|expert| {
                parts.iter().map(move |part| format!("model.layers.1.mlp.experts.{expert}.{part}.weight"))
            });
            let bytes = names.flat_map(|name| tensors.remove(&name).unwrap().bytes).collect();
            tensors.insert(
                format!("model.layers.1.mlp.experts.{fused}"),
                Stored { dtype: Dtype::BF16, shape: shape.into(), bytes },
            );
        }
    }));
}

#[test]
fn one_file_may_mix_the_layouts_of_experts_under_either_prefix() {
    for prefix in ["model.language_model.", "model."] {
        assert_loads(&Copy::of("qwen3_5_moe").edit_tensors(|tensors| {
            let layer = "model.language_model.layers.1.mlp.experts";
            for (fused, parts, shape) in
                [("gate_up_proj", &["gate_proj", "up_proj"][..], [32, 64]), ("down_proj", &["down_proj"], [64, 32])]
            {
                for (index, bytes) in
                    tensors.remove(&format!("{layer}.{fused}")).unwrap().bytes.chunks(2 * 32 * 64).enumerate()
                {
                    let name = format!("{layer}.{}.{}.weight", index / parts.len(), parts[index % parts.len()]);
                    tensors.insert(name, Stored { dtype: Dtype::BF16, shape: shape.into(), bytes: bytes.into() });
                }
            }
            *tensors = tensors
                .iter()
                .map(|(name, tensor)| (name.replace("model.language_model.", prefix), tensor.clone()))
                .collect();
        }));
    }
}

#[test]
fn a_tied_model_may_hold_a_copy_of_its_embedding_or_a_head_of_its_own() {
    let copy = Copy::of("qwen3").edit_tensors(|tensors| {
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    });
    assert_loads(&copy);
    let negated = copy.edit_tensors(|tensors| {
        tensors.get_mut("lm_head.weight").unwrap().bytes.chunks_mut(2).for_each(|half| half[1] ^= 0x80);
    });
    let Reference { ids, logits, .. } = Reference::of(&negated);
    let expected: Vec<f32> = logits.iter().map(|logit| -logit).collect();
    assert_close(&all_logits(&On::cpu_native().load(&negated, F32), &ids), &expected);
}

#[test]
fn a_vision_model_is_left_out_under_any_prefix() {
    assert_loads(&Copy::of("qwen3_5").edit_tensors(|tensors| {
        let any = tensors.values().next().unwrap().clone();
        for name in ["model.language_model.visual.a", "model.model.visual.a", "vision_tower.a"] {
            tensors.insert(name.into(), any.clone());
        }
    }));
}

#[test]
fn an_adapter_or_an_mlx_checkpoint_is_refused_as_what_it_is() {
    let sizes = json!({ "group_size": 64, "bits": 4 });
    let mlx = Copy::of("qwen3").edit_json("config.json", |config| {
        config["quantization"] = sizes.clone();
        config["quantization_config"] = sizes;
    });
    assert_refused(&mlx, &["an MLX checkpoint"]);
    let adapter = Copy::of("qwen3");
    fs::rename(adapter.join("config.json"), adapter.join("adapter_config.json")).unwrap();
    assert_refused(&adapter, &["a PEFT adapter"]);
}

#[test]
fn misaligned_tensors_load() {
    let copy = Copy::of("granite_moe");
    let path = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let length = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    bytes.insert(8 + length as usize, b' ');
    bytes[..8].copy_from_slice(&(length + 1).to_le_bytes());
    fs::write(path, bytes).unwrap();
    assert_loads(&copy);
}

#[test]
fn newer_and_windows_configs_load() {
    let copy = Copy::of("qwen3").edit_json("config.json", |config| {
        let theta = config.as_object_mut().unwrap().remove("rope_theta");
        config["rope_parameters"] = json!({ "rope_type": "default", "rope_theta": theta });
        config["layer_types"] = json!(["full_attention", "full_attention"]);
    });
    let path = copy.path().join("config.json");
    fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace(',', ",\r\n"))).unwrap();
    assert_loads(&copy);
}

#[test]
fn whole_floats_load_as_integers() {
    fn to_floats(value: &mut Value) {
        match value {
            Value::Object(members) => members.values_mut().for_each(to_floats),
            Value::Array(items) => items.iter_mut().for_each(to_floats),
            Value::Number(number) => *value = Value::from(number.as_f64().unwrap()),
            _ => {}
        }
    }
    for name in ["granite_moe", "qwen3_moe", "qwen3_5_moe", "deepseek_v2", "quantised/gptq"] {
        let ids = Reference::of(&crate::support::fixture(name)).ids;
        let logits = |copy: Copy| all_logits(&On::cpu_native().load(copy.path(), F32), &ids);
        assert_close(&logits(Copy::of(name).edit_json("config.json", to_floats)), &logits(Copy::of(name)));
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    let cases = [
        ("model_type", json!("llama"), r#"unknown architecture: model_type is "llama""#),
        (
            "rope_scaling",
            json!({ "rope_type": "linear", "factor": 4.0 }),
            r#"rope_scaling.rope_type = "linear" is not supported"#,
        ),
        ("quantization_config", json!({ "quant_method": "hqq" }), r#"quant_method = "hqq" is not supported"#),
        ("model_type", json!("é".repeat(1 << 20)), "é … é"),
        ("is_causal", json!(false), "is_causal = false is not supported"),
        ("rms_norm_eps", json!(1e300), "rms_norm_eps"),
        ("rope_scaling", json!("yarn"), "rope_scaling must be one object"),
        ("rope_parameters", json!({ "full_attention": { "rope_type": "yarn" } }), "rope_parameters must be one object"),
        ("layer_types", json!(["two\nlines"]), "unknown variant `two lines`"),
        ("hidden_act", json!("gelu"), r#"hidden_act = "gelu" is not supported"#),
        ("use_sliding_window", json!(true), "use_sliding_window = true is not supported"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("num_key_value_heads", json!(3), "not a multiple of num_key_value_heads (3)"),
        ("num_hidden_layers", json!(1_000_000_000), "num_hidden_layers is 1000000000"),
        ("num_experts_per_tok", json!(17), "num_experts_per_tok is 17, but must be from 1 to 16"),
        ("hidden_size", json!("wide"), "hidden_size: invalid type"),
        ("num_experts_per_tok", json!(2.5), "num_experts_per_tok: invalid"),
        ("rope_theta", Value::Null, "rope_theta is null"),
        ("vocab_size", Value::Null, "vocab_size: invalid type: null"),
    ];
    for (key, value, message) in cases {
        assert_refused(
            &Copy::of("qwen3_moe").edit_json("config.json", |config| config[key] = value),
            &["config.json", message],
        );
    }
}

#[test]
fn settings_that_would_change_the_maths_are_refused_by_name() {
    let cases = [
        ("qwen3_5_moe", "/text_config/attn_output_gate", json!(false), "attn_output_gate = false"),
        ("qwen3_5_moe", "/text_config/rope_parameters/rope_type", json!("llama3"), "rope_parameters.rope_type"),
        (
            "qwen3_5_moe",
            "/text_config/layer_types/0",
            json!("sliding_attention"),
            "layer_types[0]: unknown variant `sliding_attention`",
        ),
        ("qwen3_5_moe", "/text_config/linear_num_key_heads", json!(3), "linear_num_key_heads (3)"),
        ("deepseek_v2", "/scoring_func", json!("sigmoid"), "scoring_func"),
        ("deepseek_v2", "/topk_method", json!("noaux_tc"), "topk_method: unknown variant `noaux_tc`"),
        ("deepseek_v2", "/norm_topk_prob", json!(true), "norm_topk_prob"),
        ("deepseek_v2", "/rope_scaling/type", json!("linear"), "rope_scaling.type"),
        ("deepseek_v2", "/routed_scaling_factor", Value::Null, "routed_scaling_factor is null"),
        ("deepseek_v2", "/topk_method", Value::Null, "topk_method is null"),
        ("deepseek_v2", "/rope_scaling/original_max_position_embeddings", Value::Null, "embeddings is null"),
        ("qwen3_5_moe", "/text_config/rope_parameters/rope_theta", Value::Null, "rope_parameters.rope_theta is null"),
        ("deepseek_v2", "/n_group", json!(3), "n_group (3)"),
    ];
    for (name, path, value, message) in cases {
        assert_refused(
            &Copy::of(name).edit_json("config.json", |config| *config.pointer_mut(path).unwrap() = value),
            &[message],
        );
    }
}

#[test]
fn bad_tensors_are_refused_by_name() {
    let name = "model.layers.1.mlp.experts.9.up_proj.weight";
    let edited =
        |edit: fn(&mut Stored)| Copy::of("qwen3_moe").edit_tensors(|tensors| edit(tensors.get_mut(name).unwrap()));
    assert_refused(
        &edited(|tensor| tensor.shape.reverse()),
        &["model.safetensors", name, "[64, 32]", "calls for [32, 64]"],
    );
    assert_refused(&edited(|tensor| tensor.dtype = Dtype::I16), &[name, "is I16"]);
    assert_refused(&Copy::of("qwen3_moe").edit_tensors(|tensors| drop(tensors.remove(name))), &[name, "is missing"]);
    let shallower = Copy::of("qwen3_moe").edit_json("config.json", |config| config["num_hidden_layers"] = json!(1));
    assert_refused(&shallower, &["model.layers.1.", "has no place"]);
}

#[test]
fn bad_files_are_refused_by_name() {
    const SHARD: &str = "model-00002-of-00002.safetensors";
    let whole = fs::read(crate::support::fixture("qwen3_moe").join(SHARD)).unwrap();
    let contents: [(&[u8], &str); 5] = [
        (&whole[..whole.len() - 1], "not a whole safetensors file"),
        (b"", "not a whole safetensors file"),
        (b"\n<!DOCTYPE html><html></html>", "an HTML page"),
        (&[[0xff; 8], *b"{}      "].concat(), "not a whole safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ];
    for (bytes, message) in contents {
        let copy = Copy::of("qwen3_moe");
        fs::write(copy.path().join(SHARD), bytes).unwrap();
        assert_refused(&copy, &[SHARD, message]);
    }
    for file in [SHARD, "config.json"] {
        let copy = Copy::of("qwen3_moe");
        fs::remove_file(copy.path().join(file)).unwrap();
        assert_refused(&copy, &[file, "os error 2"]);
    }
    let escaping = |index: &mut Value| index["weight_map"]["lm_head.weight"] = json!("../other.safetensors");
    assert_refused(
        &Copy::of("qwen3_moe").edit_json("model.safetensors.index.json", escaping),
        &["not a file in the model's folder"],
    );
}

#[test]
fn absurd_json_is_refused_before_it_is_parsed() {
    let many = format!("[{}0]", "0,".repeat(1 << 22));
    let cases = [
        ("[".repeat(100_000), "recursion limit"),
        (many.clone(), "more than 4194304 values"),
        (" ".repeat((64 << 20) + 1), "longer than 64 MiB"),
        ("version https://git-lfs.github.com/spec/v1".into(), "Git LFS pointer"),
    ];
    let copy = Copy::of("qwen3");
    fs::write(copy.join("model.safetensors"), [&(many.len() as u64).to_le_bytes(), many.as_bytes()].concat()).unwrap();
    assert_refused(&copy, &["model.safetensors", "more than 4194304 values"]);
    for (text, message) in cases {
        fs::write(copy.join("config.json"), text).unwrap();
        assert_refused(&copy, &["config.json", message]);
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_to_files_but_not_to_what_never_ends() {
    let (copy, blobs) = (Copy::of("qwen3"), tempfile::tempdir().unwrap());
    for name in ["config.json", "model.safetensors"] {
        fs::rename(copy.join(name), blobs.path().join(name)).unwrap();
        std::os::unix::fs::symlink(blobs.path().join(name), copy.join(name)).unwrap();
    }
    assert_loads(&copy);
    for name in ["model.safetensors", "config.json"] {
        fs::remove_file(blobs.path().join(name)).unwrap();
        assert!(std::process::Command::new("mkfifo").arg(blobs.path().join(name)).status().unwrap().success());
        assert_refused(&copy, &[name, "not a regular file"]);
    }
}

#[test]
fn either_name_of_the_dtype_loads() {
    for key in ["torch_dtype", "dtype"] {
        assert_loads(&Copy::of("qwen3").edit_json("config.json", |config| {
            config.as_object_mut().unwrap().retain(|key, _| !key.ends_with("dtype"));
            config[key] = json!("float16");
        }));
    }
}

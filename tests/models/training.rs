//! Gradients of whole models against PyTorch's, adapters, and models that were changed in memory.

use std::path::{Path, PathBuf};

use burn::module::{Module, ModuleMapper, Param};
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::tensor::DType::F32;
use burn::tensor::{Gradients, Tensor};
use burn_moe::{LoadOptions, LoraConfig, Model, Ops};
use serde_json::json;

use crate::support::{Copy, On, Reference, Tensors, all_logits, assert_close, fixture, read_tensors};

const MODELS: [&str; 2] = ["qwen3_5_moe", "deepseek_v2_lite"];
const ADAPTER: &str = "adapter_model.safetensors";

/// From `tools/make_gradient_fixtures.py`.
fn adapter(name: &str) -> PathBuf {
    fixture("training").join(name)
}

/// Norms and attention have no native backward pass.
fn options(on: &On) -> LoadOptions {
    let options = on.options(F32);
    if on.ops == On::cpu_native().ops { options.with_ops(Ops::default()) } else { options }
}

fn ids(name: &str) -> Vec<u32> {
    Reference::of(&fixture(name)).ids
}

/// Replaces each parameter that has a gradient with that.
struct TakeGradients(Gradients);

impl ModuleMapper for TakeGradients {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match param.val().grad(&self.0) {
            Some(gradient) => param.map(|_| gradient.autodiff()),
            None => param,
        }
    }
}

/// No element may be further off than `share` of its tensor's largest.
fn assert_gradient(found: &[f32], expected: &[f32], share: f32, name: &str) {
    let limit = share * expected.iter().fold(1e-4, |most, value| value.abs().max(most));
    let error = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).max_by(f32::total_cmp);
    assert!(found.len() == expected.len() && error.is_some_and(|error| error <= limit), "{name}: {error:?} > {limit}");
}

fn saved_adapter(model: &Model) -> Tensors {
    let folder = tempfile::tempdir().unwrap();
    model.save_lora(&folder).unwrap();
    read_tensors(&folder.path().join(ADAPTER))
}

fn check_adapter(on: &On, name: &str, path: &Path) {
    let expected = read_tensors(&adapter(name).join("gradients.safetensors"));
    let model = Model::load(path, &options(on).with_lora(adapter(name))).unwrap();
    let loss = |model: &Model| model.loss(&[&ids(name)]).unwrap();
    assert_close(&[loss(&model).into_scalar()], &expected["adapted_loss"].floats());

    let model = model.train();
    let found = saved_adapter(&model.clone().map(&mut TakeGradients(loss(&model).backward())));
    assert_eq!(found.len(), read_tensors(&adapter(name).join(ADAPTER)).len());
    // On NVIDIA, Burn's own products in attention and the delta rule are TF32.
    let share = if burn_moe::ops::device_name(&on.device).starts_with("cuda") { 2e-2 } else { 1e-3 };
    for (name, found) in found {
        assert_gradient(&found.floats(), &expected[&name].floats(), share, &name);
    }
}

fn an_adapter_has_pytorchs_gradients(on: &On) {
    MODELS.iter().for_each(|name| check_adapter(on, name, &fixture(name)));
}

tests!(an_adapter_has_pytorchs_gradients on [cpu_native cpu_composable | gpu_native]);

fn an_adapted_model_decodes_as_it_scores(on: &On) {
    let name = MODELS[0];
    let load = |on: &On| Model::load(fixture(name), &on.options(F32).with_lora(adapter(name))).unwrap();
    let reference = Reference::of(&fixture(name));
    let logits = all_logits(&load(&On::cpu_composable()), &reference.ids);
    assert!(logits.iter().zip(&reference.logits).any(|(adapted, plain)| (adapted - plain).abs() > 0.5));
    on.check_model(&load(on), Reference { logits, ..reference }, &adapter(name));
}

tests!(an_adapted_model_decodes_as_it_scores on [cpu_native | gpu_native]);

#[test]
fn a_quantised_model_learns_through_its_adapters_alone() {
    let path = fixture("quantised/awq");
    let load = |options: &LoadOptions| Model::load(&path, options).unwrap();
    let (options, ids) = (options(&On::cpu_native()), Reference::of(&path).ids);
    let base = load(&options);
    let planned: usize = base.plan().tensors.iter().map(|it| it.shape.iter().product::<usize>()).sum();
    assert!(base.num_params() == planned && base.to_string().len() < 200, "{base}");

    let mut model = base.apply_lora(&LoraConfig::new(4).with_experts()).unwrap().train();
    let batch = [&ids[..20], &ids[20..]];
    let before: f32 = model.loss(&batch).unwrap().into_scalar();
    let mut optimiser = AdamConfig::new().init();
    for _ in 0..8 {
        let gradients = GradientsParams::from_grads(model.loss(&batch).unwrap().backward(), &model);
        model = optimiser.step(1e-2, model, gradients);
    }
    let folder = tempfile::tempdir().unwrap();
    model.save_lora(&folder).unwrap();
    // Had anything but the adapter been trained, the two would differ.
    let [trained, loaded] = [model.valid(), load(&options.with_lora(folder.path()))]
        .map(|it| it.loss(&batch).unwrap().into_scalar::<f32>());
    assert!(trained < before / 2.0 && trained == loaded, "{before}, {trained}, {loaded}");
}

#[test]
fn a_decay_rate_stays_negative_and_records_hold_it() {
    let (name, options) = (MODELS[0], options(&On::cpu_native()));
    let model = Model::load(fixture(name), &options).unwrap().train();
    let gradients = GradientsParams::from_grads(model.loss(&[&ids(name)]).unwrap().backward(), &model);
    let model = SgdConfig::new().init().step(0.05, model, gradients);
    let logits = all_logits(&model.valid(), &ids(name));

    let folder = tempfile::tempdir().unwrap();
    let record = folder.path().join("model.bpk");
    model.save_file(&record).unwrap();
    let empty = || Model::empty(fixture(name).join("config.json"), &options).unwrap();
    assert_close(&all_logits(&empty().load_file(&record), &ids(name)), &logits);
    assert_close(&all_logits(&empty().train().load_file(&record).valid(), &ids(name)), &logits);
}

#[test]
fn what_an_adapter_cannot_be_is_refused_by_name() {
    let name = MODELS[1];
    let refusal = |adapter: &Path| {
        Model::open(fixture(name), &On::cpu_native().options(F32).with_lora(adapter)).unwrap_err().to_string()
    };
    let copy = || Copy::of_folder(&adapter(name));
    for (key, value) in [
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("rank_pattern", json!({ "q_proj": 4 })),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("r", json!(0)),
        ("lora_alpha", json!(1e300)),
    ] {
        let message = refusal(&copy().edit_json("adapter_config.json", |config| config[key] = value));
        assert!(message.contains("adapter_config.json") && message.contains(&format!("{key} = ")), "{message}");
    }
    let message = refusal(&copy().edit_json("adapter_config.json", |config| config["r"] = json!(3)));
    assert!(message.contains("lora_A.weight has the shape [2, "), "{message}");

    let first = "base_model.model.model.layers.0.self_attn.o_proj.lora_B.weight";
    let (changed, mut tensors) = (copy(), read_tensors(&adapter(name).join(ADAPTER)));
    tensors.insert(first.replace("o_proj", "kv_b_proj"), tensors[first].clone());
    crate::support::write_tensors(&changed.join(ADAPTER), &tensors);
    assert!(refusal(&changed).contains("kv_b_proj.lora_B.weight belongs to no weight"));
    tensors.get_mut(first).unwrap().bytes[..4].fill(0xff);
    crate::support::write_tensors(&changed.join(ADAPTER), &tensors);
    assert!(refusal(&changed).contains("o_proj.lora_B.weight holds a value that is not finite"));
    tensors.remove(first);
    crate::support::write_tensors(&changed.join(ADAPTER), &tensors);
    assert!(refusal(&changed).contains("o_proj.lora_B.weight is missing"));

    let model = On::cpu_native().load(&fixture(name), F32);
    let message = model.apply_lora(&LoraConfig::new(2).with_targets(&["o_proj", "proj"])).unwrap_err().to_string();
    assert!(message.contains("no projection proj "), "{message}");

    let pruned = On::cpu_native().load(&fixture("granite_moe"), F32);
    let pruned = pruned.pruned(&burn_moe::ExpertSet([(0, vec![0, 2, 3])].into())).unwrap();
    let unsaved = pruned.apply_lora(&LoraConfig::new(2).with_experts()).unwrap().save_lora(&*changed).unwrap_err();
    assert!(unsaved.to_string().contains("pruned experts"), "{unsaved}");
}

#[cfg(feature = "gguf")]
mod written {
    use std::ops::ControlFlow::Continue;

    use burn_moe::convert::{ConvertOptions, WeightType, convert};

    use super::*;

    fn as_f32() -> ConvertOptions {
        ConvertOptions::new(WeightType::F32).with_burn_moe_only(true)
    }

    /// A GGUF file has Qwen3.5's heads in another order, and DeepSeek's experts in other stacks.
    #[test]
    fn an_adapter_suits_either_format_and_can_be_merged() {
        let (on, folder) = (On::cpu_native(), tempfile::tempdir().unwrap());
        for name in MODELS {
            let file = folder.path().join(format!("{name}.gguf"));
            convert(fixture(name), &file, &as_f32(), |_| Continue(())).unwrap();
            check_adapter(&on, name, &file);

            let adapted = Model::load(&file, &on.options(F32).with_lora(adapter(name))).unwrap();
            for (source, merged) in [(fixture(name), "merged.gguf"), (file, "merged")] {
                let merged = folder.path().join(format!("{name}-{merged}"));
                convert(source, &merged, &as_f32().with_lora(adapter(name)), |_| Continue(())).unwrap();
                assert_close(&all_logits(&on.load(&merged, F32), &ids(name)), &all_logits(&adapted, &ids(name)));
            }
        }
    }

    /// What one step of descent has changed in the saved folder is the gradient.
    #[test]
    fn a_loaded_model_trains_and_is_saved_in_either_format() {
        let (on, folder) = (On::cpu_native(), tempfile::tempdir().unwrap());
        for name in MODELS {
            let path = |suffix: &str| folder.path().join(format!("{name}-{suffix}"));
            let model = Model::load(fixture(name), &options(&on)).unwrap().train();
            model.save(path("before"), &as_f32(), |_| Continue(())).unwrap();
            let gradients = GradientsParams::from_grads(model.loss(&[&ids(name)]).unwrap().backward(), &model);
            let model = SgdConfig::new().init().step(0.125, model, gradients);
            for out in ["after", "after.gguf"].map(path) {
                model.save(&out, &as_f32(), |_| Continue(())).unwrap();
                assert_close(&all_logits(&on.load(&out, F32), &ids(name)), &all_logits(&model.valid(), &ids(name)));
            }

            let [before, after] = ["before", "after"].map(|it| read_tensors(&path(it).join("model.safetensors")));
            let expected = read_tensors(&adapter(name).join("gradients.safetensors"));
            for (name, expected) in expected.iter().filter(|(name, _)| name.starts_with("model.")) {
                let steps = before[name].floats().into_iter().zip(after[name].floats());
                let found: Vec<f32> = steps.map(|(before, after)| 8.0 * (before - after)).collect();
                assert_gradient(&found, &expected.floats(), 2e-3, name);
            }
        }
    }
}

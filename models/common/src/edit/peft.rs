//! Adapters in PEFT's folders. A routed expert's are named as if it were a module: `mlp.experts.3.up_proj`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_moe_checkpoint::{StoredTensor, write_adapter};
use burn_moe_rocm::Lora;
use serde_json::json;

use super::lora::{MAX_RANK, attach, plain_name, sites};
use super::weights;
use crate::convert::{Change, Format, Row, Values};
use crate::load::Floats;
use crate::{Architecture, Checkpoint, Error, Plan, Result};

const PREFIX: &str = "base_model.model.";
const HALVES: [&str; 2] = ["lora_A", "lora_B"];

/// Settings that are followed, that the tensors show, or that matter only to training. Any other must be off.
const UNDERSTOOD: [&str; 20] = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "task_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "eva_config",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "ensure_weight_tying",
];

/// The rank and the scale, unless a setting would make the adapter mean something else.
fn read_settings(adapter: &Checkpoint) -> Result<(usize, f32)> {
    let (config, file) = (adapter.config(), adapter.config_file());
    let refuse = |key: &str| Error::Request(format!("{}: {key} = {} is not supported", file.display(), config[key]));
    let off = [json!(null), json!(false), json!({}), json!([]), json!("none")];
    // Other ways to start change the model's own weights.
    let starts = [json!(true), json!("gaussian"), json!("eva"), json!("orthogonal")];
    for (key, value) in config.as_object().into_iter().flatten() {
        if !(UNDERSTOOD.contains(&key.as_str())
            || off.contains(value)
            || key == "init_lora_weights" && starts.contains(value))
        {
            return Err(refuse(key));
        }
    }
    if config["peft_type"] != "LORA" {
        return Err(refuse("peft_type"));
    }
    let rank = config["r"].as_u64().filter(|rank| (1..=MAX_RANK as u64).contains(rank)).ok_or_else(|| refuse("r"))?;
    let alpha =
        config["lora_alpha"].as_f64().filter(|&it| (it as f32).is_finite()).ok_or_else(|| refuse("lora_alpha"))?;
    Ok((rank as usize, (alpha / if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 }) as f32))
}

/// What a GGUF file's order of a weight's rows and columns does to A and to B.
fn changes(change: Change) -> [Change; 2] {
    [change.of_columns(), change.of_rows()]
}

/// Whether an adapter changes routed experts.
pub fn has_experts(adapter: &Checkpoint) -> bool {
    adapter.names().any(|name| name.contains(".experts."))
}

/// Freezes a model that has just been built, and gives it the adapter.
pub fn load_lora<A: Architecture>(model: A, plan: &mut Plan, adapter: &Checkpoint) -> Result<A> {
    let (rank, scale) = read_settings(adapter)?;
    let key = |name: &str| plain_name(name.trim_start_matches(PREFIX));
    let mut unused: BTreeMap<String, &str> = adapter.names().map(|name| (key(name), name)).collect();
    let refuse =
        |name: &str, problem: String| Error::Tensor { path: adapter.path().into(), name: name.into(), problem };

    let mut model = model.no_grad();
    for mut labelled in weights(&mut model, plan)? {
        for site in sites(&labelled, plan) {
            let names = site.modules.iter().map(|module| HALVES.map(|half| format!("{module}.{half}.weight")));
            let found: Vec<_> = names.map(|names| names.map(|name| unused.remove(&name).ok_or(name))).collect();
            if !plan.holds(labelled.tensor) || found.iter().flatten().all(|name| name.is_err()) {
                continue;
            }
            let ([experts, out, depth], device) = (site.shape, labelled.weight.device());
            let half = |nth: usize, shape: [usize; 2]| {
                let matrix = |names: &[std::result::Result<&str, String>; 2]| match &names[nth] {
                    Ok(name) => matrix(adapter.tensor(name), shape).map_err(|problem| refuse(name, problem)),
                    // An adapter may leave some experts alone.
                    Err(_) if names[1 - nth].is_err() => Ok(Values::of_floats(shape.into(), Vec::new())),
                    Err(name) => Err(refuse(name, "is missing".into())),
                };
                let stack = Values::stack(found.iter().map(matrix).collect::<Result<_>>()?);
                let values = changes(plan.tensors[labelled.tensor].origin.change)[nth].apply(stack, Format::Gguf);
                Ok::<_, Error>(lazy(values, [experts, shape[0], shape[1]], &device))
            };
            let lora = Lora::new(half(0, [rank, depth])?, half(1, [out, rank])?, scale);
            attach(&mut labelled, plan, &site, rank, lora)?;
        }
    }
    match (unused.into_values().next(), adapter.names().next()) {
        (Some(name), _) => Err(refuse(name, "belongs to no weight of this model that can take an adapter".into())),
        (_, None) => Err(Error::Request(format!("{}: the adapter has no tensors", adapter.path().display()))),
        _ => Ok(model),
    }
}

fn matrix(tensor: Option<&StoredTensor>, shape @ [_, depth]: [usize; 2]) -> std::result::Result<Values, String> {
    let tensor = tensor.ok_or("is missing")?;
    let floats = Floats::of(tensor).ok_or_else(|| format!("is {}, not F32, F16 or BF16", tensor.element))?;
    if tensor.shape != shape {
        return Err(format!("has the shape {:?}, not {shape:?}", tensor.shape));
    }
    if (0..shape[0] * depth).any(|at| !floats.at(at).is_finite()) {
        return Err("holds a value that is not finite".into());
    }
    let read = move |row: usize, _| Row::Floats((0..depth).map(|column| floats.at(row * depth + column)).collect());
    Ok(Values::stored(shape.into(), read))
}

fn lazy(values: Values, shape: [usize; 3], device: &Device) -> Param<Tensor<3>> {
    let upload = move |device: &Device, tracks: bool| {
        let data = TensorData::new(values.to_floats(), shape);
        let tensor = device.memory_persistent_allocations(data, |data| Tensor::from_data(data, (device, DType::F32)));
        if tracks { tensor.require_grad() } else { tensor }
    };
    Param::uninitialized(ParamId::new(), upload, device.clone(), true, shape.into())
}

/// An adapter's A or B, on the host.
pub fn download(half: Tensor<3>) -> Result<Vec<f32>> {
    let failed = |error: &dyn std::fmt::Display| Error::Device(format!("cannot read an adapter: {error}"));
    half.try_into_data().map_err(|error| failed(&error))?.try_into_vec_as().map_err(|error| failed(&error))
}

/// Writes a model's adapters to a folder.
pub fn save_lora(model: &mut impl Architecture, plan: &Plan, folder: &Path) -> Result<()> {
    let (mut tensors, mut targets, mut settings) = (Vec::new(), BTreeSet::new(), None);
    for labelled in weights(model, plan)? {
        for site in sites(&labelled, plan) {
            let Some(lora) = labelled.weight.loras().iter().find(|lora| lora.rows().start == site.first_row) else {
                continue;
            };
            if labelled.in_block.is_some_and(|it| !it.is_empty()) && plan.tensors[labelled.tensor].origin.kept.is_some()
            {
                // Its experts' numbers would also suit the checkpoint, and mean others there.
                let problem = "an adapter of pruned experts has no checkpoint; save the pruned model and load it first";
                return Err(Error::Request(format!("{problem}, or save the adapted model whole")));
            }
            settings = Some((lora.a().dims()[1], lora.scale()));
            targets.extend(site.modules[0].rsplit('.').next().map(str::to_owned));
            let changes = changes(plan.tensors[labelled.tensor].origin.change);
            for ((half, name), change) in [lora.a(), lora.b()].into_iter().zip(HALVES).zip(changes) {
                let shape = half.dims();
                let values = change.apply(Values::of_floats(shape.into(), download(half)?), Format::Hub);
                for (expert, module) in site.modules.iter().enumerate() {
                    let name = format!("{PREFIX}{module}.{name}.weight");
                    tensors.push((name, shape[1..].to_vec(), values.matrix(expert).to_floats()));
                }
            }
        }
    }
    let (rank, scale) = settings.ok_or_else(|| Error::Request("the model has no adapter".into()))?;
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": f64::from(scale) * rank as f64,
        "target_modules": targets,
    });
    Ok(write_adapter(folder, &config, &tensors)?)
}

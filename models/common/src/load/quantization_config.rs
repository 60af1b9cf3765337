//! Reading `quantization_config` in `config.json`. Which modules are quantised is decided by the tensors that are
//! there, since each tool matches its list of exclusions by other rules; this holds what the tensors do not tell.

use serde_json::Value;

use crate::config::{check, parse, read, require, setting, with_integers};
use crate::{Error, Result};

const MODEL_OPT_ALGORITHMS: [&str; 5] = ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION"];

#[derive(Clone, Debug)]
pub struct Quantization {
    pub method: Method,
    /// The group sizes that the configuration names, in columns.
    pub groups: Vec<usize>,
    /// The `[rows, columns]` of a block of FP8 that shares a scale, unless rows or whole matrices do.
    pub block: Option<[usize; 2]>,
    /// Whether the configuration also declares quantised activations or a quantised KV cache.
    pub activations: bool,
    /// Whether every compressed-tensors module must have zero points (asymmetric quantisation).
    pub zeros: bool,
    /// Whether every module must have a `g_idx`, as with activation ordering (`desc_act` or `actorder`).
    pub shuffled: bool,
}

#[derive(Clone, Debug)]
pub enum Method {
    /// GPTQ. `zero_offset` is added to each stored zero point: 1, or 0 in `gptq_v2`. Symmetric files disagree on that,
    /// so their zero points are not read.
    Gptq {
        symmetric: bool,
        zero_offset: u8,
    },
    Awq,
    CompressedTensors,
    /// Quark's microscaling formats: the element type of the modules that each pattern matches, and of all others.
    Quark {
        patterns: Vec<(glob::Pattern, Mx)>,
        others: Mx,
    },
    Fp8,
    /// NVIDIA's ModelOpt: NVFP4 and FP8.
    ModelOpt,
}

/// The element of a microscaling format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mx {
    Fp4,
    /// FP6 with this many bits of exponent: E2M3 or E3M2.
    Fp6(u8),
}

/// Refuses the setting at `path` by name, unless it is one of `supported`.
fn one_of<'a>(config: &'a Value, path: &str, supported: &[Value]) -> Result<&'a Value> {
    let found = setting(config, path).unwrap_or(&Value::Null);
    check(supported.contains(found), || format!("{path} = {found} is not supported"))?;
    Ok(found)
}

fn refuse_if_set(config: &Value, key: &str) -> Result<()> {
    require(config, key, serde_json::json!({}))
}

fn members(section: &Value) -> impl Iterator<Item = (&String, &Value)> {
    section.as_object().into_iter().flatten()
}

impl Quantization {
    pub fn from_json(config: &Value) -> Result<Option<Self>> {
        let section = setting(config, "quantization_config").or(setting(config, "text_config.quantization_config"));
        if !config["quantization"]["bits"].is_null() && section.is_none_or(|it| it["quant_method"].is_null()) {
            return Err(mlx());
        }
        let name_it = |error: Error| Error::Config(format!("quantization_config: {error}"));
        section.map(|section| Self::from_section(&with_integers(section)).map_err(name_it)).transpose()
    }

    pub fn model_opt() -> Self {
        Self {
            method: Method::ModelOpt,
            groups: Vec::new(),
            block: None,
            activations: true,
            zeros: false,
            shuffled: false,
        }
    }

    fn from_section(config: &Value) -> Result<Self> {
        if config["quant_method"] == "modelopt" || !config["quant_algo"].is_null() {
            one_of(config, "quant_algo", &MODEL_OPT_ALGORITHMS.map(Value::from))?;
            return Ok(Self::model_opt());
        }
        let methods = ["gptq", "awq", "auto-round", "compressed-tensors", "quark", "fp8"].map(Value::from);
        let mut groups = vec![&config["group_size"]];
        let mut activations = false;
        let is_on = |key: &str| read::<bool>(config, key).map(|flag| flag == Some(true));
        let mut zeros = false;
        let mut block = None;
        let mut shuffled = is_on("desc_act")? && !is_on("static_groups")?;
        let method = match one_of(config, "quant_method", &methods)?.as_str() {
            Some("gptq") => gptq(config)?,
            Some("auto-round") => {
                groups.extend(members(&config["extra_config"]).map(|(_, module)| &module["group_size"]));
                activations = config["act_bits"].as_u64().is_some_and(|bits| bits < 16);
                auto_round(config)?
            }
            Some("awq") => {
                require(config, "bits", 4)?;
                one_of(config, "version", &[Value::Null, "gemm".into(), "GEMM".into()])?;
                Method::Awq
            }
            Some("compressed-tensors") => {
                compressed_tensors(config)?;
                for (_, group) in members(&config["config_groups"]) {
                    groups.push(&group["weights"]["group_size"]);
                    block = block.or(block_size(&group["weights"], "block_structure")?);
                    activations |= !group["input_activations"].is_null() || !group["output_activations"].is_null();
                }
                let weights = || members(&config["config_groups"]).map(|(_, group)| &group["weights"]);
                let all = |holds: fn(&Value) -> bool| weights().next().is_some() && weights().all(holds);
                (zeros, shuffled) = (all(|it| it["symmetric"] == false), all(|it| it["actorder"] == "group"));
                activations |= !config["kv_cache_scheme"].is_null();
                Method::CompressedTensors
            }
            Some("quark") => {
                let layers = members(&config["layer_quant_config"]).map(|(_, layer)| layer);
                let mut all = layers.chain([&config["global_quant_config"]]);
                activations = all.any(|it| !it["input_tensors"].is_null() || !it["output_tensors"].is_null());
                quark(config)?
            }
            _ => {
                require(config, "fmt", "e4m3")?;
                activations = !config["activation_scheme"].is_null();
                block = block_size(config, "weight_block_size")?;
                Method::Fp8
            }
        };
        let mut sizes = Vec::new();
        for size in groups {
            let size = parse::<Option<i64>>(size).map_err(|error| Error::Config(format!("group_size: {error}")))?;
            // -1 stands for whole rows.
            sizes.extend(size.filter(|&size| size > 0).map(|size| size as usize));
        }
        Ok(Self { method, groups: sizes, block, activations, zeros, shuffled })
    }
}

fn block_size(config: &Value, key: &str) -> Result<Option<[usize; 2]>> {
    let block = parse::<Option<[usize; 2]>>(&config[key]).ok().filter(|block| block.is_none_or(|it| !it.contains(&0)));
    block.ok_or_else(|| Error::Config(format!("{key} = {} is not supported", config[key])))
}

fn gptq(config: &Value) -> Result<Method> {
    one_of(config, "bits", &[4.into(), 8.into()])?;
    require(config, "is_marlin_format", false)?;
    require(config, "pack_dtype", "int32")?;
    let mut zero_offset = 1;
    for key in ["checkpoint_format", "format"] {
        if *one_of(config, key, &[Value::Null, "gptq".into(), "gptq_v2".into()])? == "gptq_v2" {
            zero_offset = 0;
        }
    }
    let symmetric = read::<bool>(config, "sym")?.unwrap_or(true);
    members(&config["dynamic"]).try_for_each(|(_, module)| require(module, "sym", symmetric))?;
    Ok(Method::Gptq { symmetric, zero_offset })
}

/// AutoRound writes the tensors of GPTQ or of AWQ.
fn auto_round(config: &Value) -> Result<Method> {
    one_of(config, "bits", &[4.into(), 8.into()])?;
    require(config, "data_type", "int")?;
    let symmetric = read::<bool>(config, "sym")?.unwrap_or(true);
    let is_quantised = |module: &&Value| module["bits"].as_u64().is_none_or(|bits| bits < 16);
    for module in members(&config["extra_config"]).map(|(_, module)| module).filter(is_quantised) {
        require(module, "sym", symmetric)?;
        require(module, "data_type", "int")?;
    }
    match config["packing_format"].as_str() {
        Some("auto_round:auto_gptq") => Ok(Method::Gptq { symmetric, zero_offset: 1 }),
        Some("auto_round:gptqmodel") => Ok(Method::Gptq { symmetric, zero_offset: 0 }),
        Some("auto_round:auto_awq") => Ok(Method::Awq),
        // These differ only in their zero points, which a symmetric file does not need.
        None | Some("auto_round") if symmetric => Ok(Method::Gptq { symmetric, zero_offset: 0 }),
        _ => Err(Error::Config(format!("packing_format = {} is not supported", config["packing_format"]))),
    }
}

pub fn mlx() -> Error {
    Error::Config("this is an MLX checkpoint, which is not supported; use the original model or a GGUF file".into())
}

fn compressed_tensors(config: &Value) -> Result<()> {
    let named =
        ["pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", "float-quantized", "mixed-precision"];
    let formats = [&named.map(Value::from)[..], &[Value::Null]].concat();
    one_of(config, "format", &formats)?;
    refuse_if_set(config, "transform_config")?;
    require(config, "sparsity_config.format", "dense")?;
    for (_, group) in members(&config["config_groups"]).filter(|(_, group)| !group["weights"].is_null()) {
        one_of(group, "format", &formats)?;
        one_of(group, "weights.num_bits", &[4.into(), 8.into()])?;
        let strategies = ["group", "channel", "tensor_group", "tensor", "block"].map(Value::from);
        one_of(group, "weights.strategy", &strategies[..if group["weights"]["type"] == "float" { 5 } else { 2 }])?;
    }
    Ok(())
}

fn quark(config: &Value) -> Result<Method> {
    let element = |scheme: &Value| {
        let name = one_of(scheme, "weight.dtype", &["fp4", "fp6_e2m3", "fp6_e3m2"].map(Value::from))?;
        require(scheme, "weight.group_size", 32)?;
        require(scheme, "weight.scale_format", "e8m0")?;
        Ok::<_, Error>(match name.as_str() {
            Some("fp6_e2m3") => Mx::Fp6(2),
            Some("fp6_e3m2") => Mx::Fp6(3),
            _ => Mx::Fp4,
        })
    };
    require(config, "export.weight_format", "real_quantized")?;
    refuse_if_set(config, "layer_type_quant_config")?;
    for step in config["algo_config"].as_array().into_iter().flatten() {
        check(step["name"] != "rotation" && step["name"] != "quarot", || {
            format!("algo_config has {}, which is not supported", step["name"])
        })?;
    }
    let mut patterns = Vec::new();
    for (pattern, scheme) in members(&config["layer_quant_config"]).filter(|(_, scheme)| !scheme["weight"].is_null()) {
        let parsed = glob::Pattern::new(pattern).map_err(|error| Error::Config(format!("{pattern:?}: {error}")))?;
        patterns.push((parsed, element(scheme)?));
    }
    Ok(Method::Quark { patterns, others: element(&config["global_quant_config"])? })
}

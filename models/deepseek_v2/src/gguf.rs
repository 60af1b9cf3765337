//! DeepSeek-V2 in a GGUF file. Old files keep `kv_b_proj` whole; new ones split it into the two stacks that latent
//! attention (MLA) uses, and state the widths of the KV cache where the old ones state those of a head.

use burn_moe_common::config::{check, parse, rope_section, rope_setting};
use burn_moe_common::convert::{Convertible, Format, Mapping, Named, Settings};
use burn_moe_common::gguf::{Alias, Metadata, YARN_KEYS};
use burn_moe_common::{Loader, Result};
use serde_json::{Value, json};

use crate::DeepSeekV2;
use crate::config::{Config, Latent};

const NAMES: [Alias; 11] = [
    Alias::new("self_attn.q_a_proj", "attn_q_a"),
    Alias::new("self_attn.q_a_layernorm", "attn_q_a_norm"),
    Alias::new("self_attn.q_b_proj", "attn_q_b"),
    Alias::new("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    Alias::new("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    Alias::new("self_attn.kv_b_proj", "attn_kv_b"),
    Alias::new("self_attn.k_b_proj", "attn_k_b"),
    Alias::new("self_attn.v_b_proj", "attn_v_b"),
    Alias::new("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    Alias::new("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    Alias::new("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

/// The experts of full V2, its groups, and the groups that a token may use.
const FULL_ROUTING: [usize; 3] = [160, 8, 3];

/// Tells the loader the file's names, and returns its settings as a `config.json`.
pub fn adapt(gguf: Metadata, loader: &mut Loader) -> Result<Value> {
    gguf.architecture(&["deepseek2"])?;
    gguf.require("rope.scaling.type", &[json!("none"), json!("yarn")])?;
    gguf.require("expert_weights_norm", &[json!(false)])?;
    let mut config = gguf.config("deepseek_v2")?;
    loader.alias(&NAMES);

    let width = |key: &str| gguf.size_or(&format!("{key}_mla"), gguf.size(key)?);
    let rotated = gguf.size("rope.dimension_count")?;
    config["qk_rope_head_dim"] = rotated.into();
    config["qk_nope_head_dim"] = width("attention.key_length")?.saturating_sub(rotated).into();
    config["v_head_dim"] = width("attention.value_length")?.into();
    config["kv_lora_rank"] = gguf.size("attention.kv_lora_rank")?.into();
    if gguf.has("blk.0.attn_q_a.weight") {
        config["q_lora_rank"] = gguf.size("attention.q_lora_rank")?.into();
    }

    let keys = [
        ("first_k_dense_replace", "leading_dense_block_count"),
        ("n_shared_experts", "expert_shared_count"),
        ("routed_scaling_factor", "expert_weights_scale"),
    ];
    gguf.copy(&mut config, &keys);
    // llama.cpp reads 0 as no scaling.
    if config["routed_scaling_factor"].as_f64() == Some(0.0) {
        config["routed_scaling_factor"] = json!(1.0);
    }
    let experts = gguf.size("expert_count")?;
    let mut groups = [gguf.size_or("expert_group_count", 0)?, gguf.size_or("expert_group_used_count", 0)?];
    if groups[0] == 0 && experts == FULL_ROUTING[0] {
        groups = [FULL_ROUTING[1], FULL_ROUTING[2]];
        loader.note("the file does not record its groups of experts; using DeepSeek-V2's, the best 3 of 8".into());
    }
    config["n_routed_experts"] = experts.into();
    if groups[0] > 1 {
        config["topk_method"] = "group_limited_greedy".into();
        (config["n_group"], config["topk_group"]) = (groups[0].into(), groups[1].into());
    }

    if gguf.get("rope.scaling.type") == "yarn" {
        // A file records only `mscale_all_dim`, as a tenth of itself. Published models have an equal `mscale`.
        let mscale =
            gguf.get("rope.scaling.yarn_log_multiplier").as_f64().map(|tenth| 10.0 * tenth).filter(|&it| it != 0.0);
        config["rope_scaling"] = json!({ "type": "yarn", "mscale": mscale, "mscale_all_dim": mscale });
        gguf.copy(&mut config["rope_scaling"], &YARN_KEYS);
    }
    Ok(config)
}

impl Convertible for DeepSeekV2 {
    fn mapping(config: &Value, loader: &mut Loader) -> Result<Mapping> {
        let mut config = loader.hub_config(config, adapt)?;
        config["architectures"] = json!(["DeepseekV2ForCausalLM"]);
        // transformers has other defaults for these, or takes no null.
        let defaults =
            [("q_lora_rank", Value::Null), ("n_shared_experts", json!(0)), ("routed_scaling_factor", json!(1.0))];
        for (key, default) in defaults {
            if config[key].is_null() {
                config[key] = default;
            }
        }
        if let Some(scaling) = config.get_mut("rope_scaling").and_then(Value::as_object_mut) {
            scaling.retain(|_, value| !value.is_null());
        }
        Ok(Mapping::new(config, NAMES.into(), None))
    }

    fn settings(json: &Value) -> Result<Settings> {
        let Config { decoder, attention, blocks, yarn, .. } = Config::from_json(json)?;
        let mut settings = Settings::new("deepseek2", &decoder);
        let rotated = attention.qk_rope_head_dim;
        let grouped = json["topk_method"] == "group_limited_greedy";
        let of_groups = |key: &str| if grouped { parse::<usize>(&json[key]) } else { Ok(1) };
        let counts = [
            ("attention.head_count", attention.num_attention_heads),
            ("attention.head_count_kv", 1),
            // Without it, llama.cpp loads only those models that have as many layers as V2-Lite.
            ("attention.q_lora_rank", attention.q_lora_rank.unwrap_or(0)),
            ("attention.kv_lora_rank", attention.kv_lora_rank),
            ("attention.key_length", attention.kv_lora_rank + rotated),
            ("attention.value_length", attention.kv_lora_rank),
            ("attention.key_length_mla", attention.qk_nope_head_dim + rotated),
            ("attention.value_length_mla", attention.v_head_dim),
            ("rope.dimension_count", rotated),
            ("feed_forward_length", blocks.intermediate_size),
            ("leading_dense_block_count", blocks.first_k_dense_replace),
            ("expert_count", blocks.n_routed_experts),
            ("expert_used_count", blocks.router().top_k()),
            ("expert_shared_count", blocks.n_shared_experts.unwrap_or(0)),
            ("expert_feed_forward_length", blocks.moe_intermediate_size),
            ("expert_group_count", of_groups("n_group")?),
            ("expert_group_used_count", of_groups("topk_group")?),
            // Softmax.
            ("expert_gating_func", 1),
        ];
        for (key, count) in counts {
            settings.set(key, count);
        }
        let scale = json["routed_scaling_factor"].as_f64().unwrap_or(1.0) as f32;
        check(scale != 0.0, || "routed_scaling_factor is 0, which GGUF reads as no scaling".into())?;
        settings.set("expert_weights_scale", scale);
        settings.set("rope.freq_base", rope_setting(json, "rope_theta")?.unwrap_or(10_000.0));
        if of_groups("n_group")? > 1 {
            settings.beyond_llama_cpp("DeepSeek-V2's ranking of groups of experts");
        }
        if yarn.is_some() {
            add_yarn(&mut settings, &json[rope_section(json)?])?;
        }
        Ok(settings)
    }

    fn arrange(config: &Value, mut tensors: Named, format: Format) -> Result<Named> {
        let Config { decoder, attention, .. } = Config::from_json(config)?;
        let Latent { num_attention_heads: heads, kv_lora_rank: rank, qk_nope_head_dim: key, .. } = attention;
        let period = key + attention.v_head_dim;
        for layer in 0..decoder.num_hidden_layers {
            let [whole, keys, values] =
                ["kv_b", "k_b", "v_b"].map(|part| format!("model.layers.{layer}.self_attn.{part}_proj.weight"));
            if format == Format::Gguf {
                if let Some(whole) = tensors.remove(&whole).map(|whole| whole.reshaped(&[heads, period, rank])) {
                    tensors.extend([(keys, whole.part(0..key).transposed()), (values, whole.part(key..period))]);
                }
            } else if let Some((keys, values)) = tensors.remove(&keys).zip(tensors.remove(&values)) {
                tensors.insert(whole, keys.transposed().above(values).reshaped(&[heads * period, rank]));
            }
        }
        Ok(tensors)
    }
}

fn add_yarn(settings: &mut Settings, scaling: &Value) -> Result<()> {
    let number = |key: &str, absent: f64| scaling[key].as_f64().unwrap_or(absent);
    let (mscale, all) = (number("mscale", 1.0), number("mscale_all_dim", 0.0));
    let implied = if all == 0.0 { 1.0 } else { all };
    check(mscale == implied, || {
        format!("GGUF cannot record an mscale ({mscale}) that differs from mscale_all_dim ({all})")
    })?;
    settings.set("rope.scaling.type", "yarn");
    settings.set("rope.scaling.factor", number("factor", 1.0) as f32);
    settings.set("rope.scaling.original_context_length", number("original_max_position_embeddings", 4096.0) as usize);
    settings.set("rope.scaling.yarn_beta_fast", number("beta_fast", 32.0) as f32);
    settings.set("rope.scaling.yarn_beta_slow", number("beta_slow", 1.0) as f32);
    settings.set("rope.scaling.yarn_log_multiplier", (0.1 * all) as f32);
    // llama.cpp does not read these keys for this architecture.
    for (key, assumed) in [("beta_fast", 32.0), ("beta_slow", 1.0)] {
        let found = number(key, assumed);
        if found != assumed {
            settings.misread_by_llama_cpp(&format!("YaRN's {key} = {found}"));
        }
    }
    Ok(())
}

//! Qwen3 and Qwen3.5 in a GGUF file. A model that is loaded from one keeps Qwen3.5's values as the file has them, not
//! as the hub does: see `weights.rs`.

use burn_moe_common::config::{check_range, parse};
use burn_moe_common::convert::{Change, Convertible, FUSED_EXPERTS, Format, Mapping, Named, Setting, Settings};
use burn_moe_common::gguf::{Alias, Metadata};
use burn_moe_common::{Loader, Result};
use serde_json::{Value, json};

use crate::Qwen3;
use crate::config::{Block, Config, DeltaNetConfig, Sparse};

const DRAFT_LAYERS: &str = "mtp_num_hidden_layers";

const NAMES: [Alias; 6] = [
    Alias::new("self_attn.q_norm", "attn_q_norm"),
    Alias::new("self_attn.k_norm", "attn_k_norm"),
    Alias::new("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    Alias::new("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    Alias::new("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    Alias::new("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

/// The tensor aliases that Qwen3.5 adds or changes. These come before [`NAMES`]. A draft head is the block after the
/// model's `layers`.
fn hybrid_names(sizes: DeltaNetConfig, layers: usize) -> [Alias; 24] {
    let norm = |hub, file| Alias::new(hub, file).changed(Change::NONE.mapped(|gain| gain + 1.0, |gain| gain - 1.0));
    // The hub lists the value heads of each key head together. A file cycles through the key heads.
    let (keys, heads) = (sizes.linear_num_key_heads, sizes.linear_num_value_heads);
    let (single, wide) = ([keys, heads / keys, 1], [keys, heads / keys, sizes.linear_value_head_dim]);
    let after_keys = Change::dealt_rows(sizes.channels() - sizes.values(), wide);
    let rates = Change::dealt_columns(single).mapped(|log| -log.exp(), |rate| (-rate).ln());
    let joined = sizes.channels() + sizes.values();
    [
        norm("model.norm", "output_norm"),
        norm("input_layernorm", "attn_norm"),
        norm("post_attention_layernorm", "post_attention_norm"),
        norm("self_attn.q_norm", "attn_q_norm"),
        norm("self_attn.k_norm", "attn_k_norm"),
        Alias::new("linear_attn.in_proj_qkv", "attn_qkv").changed(after_keys),
        Alias::new("linear_attn.in_proj_z", "attn_gate").changed(Change::dealt_rows(0, wide)),
        Alias::new("linear_attn.in_proj_a", "ssm_alpha").changed(Change::dealt_rows(0, single)),
        Alias::new("linear_attn.in_proj_b", "ssm_beta").changed(Change::dealt_rows(0, single)),
        Alias::new("linear_attn.conv1d", "ssm_conv1d").changed(after_keys),
        Alias::new("linear_attn.A_log", "ssm_a").changed(rates),
        Alias::new("linear_attn.dt_bias", "ssm_dt.bias").changed(Change::dealt_columns(single)),
        Alias::new("linear_attn.norm", "ssm_norm"),
        Alias::new("linear_attn.out_proj", "ssm_out").changed(Change::dealt_columns(wide)),
        Alias::draft_head(layers),
        Alias::new("mtp.fc", "nextn.eh_proj"),
        norm("mtp.pre_fc_norm_embedding", "nextn.enorm"),
        norm("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
        norm("mtp.norm", "nextn.shared_head_norm"),
        // Ollama's name.
        Alias::new("linear_attn.dt_bias", "ssm_dt").changed(Change::dealt_columns(single)),
        // Newer files of the dense models join the projections in pairs.
        Alias::new("linear_attn.in_proj_qkv", "attn_qkv_gate").part(0, joined),
        Alias::new("linear_attn.in_proj_z", "attn_qkv_gate").part(sizes.channels(), joined),
        Alias::new("linear_attn.in_proj_b", "ssm_beta_alpha").part(0, 2 * heads),
        Alias::new("linear_attn.in_proj_a", "ssm_beta_alpha").part(heads, 2 * heads),
    ]
}

/// Tells the loader the file's names, and returns its settings as a `config.json`.
pub fn adapt(gguf: Metadata, loader: &mut Loader) -> Result<Value> {
    let architecture = gguf.architecture(Qwen3::GGUF_ARCHITECTURES)?;
    let (hybrid, moe) = (architecture.starts_with("qwen35"), architecture.ends_with("moe"));
    let mut config = gguf.config(&architecture.replace("qwen35", "qwen3_5").replace("moe", "_moe"))?;
    gguf.add_attention(&mut config)?;
    loader.alias(&NAMES);

    let layers = parse(&config["num_hidden_layers"])?;
    check_range("block_count", gguf.size("block_count")?, u16::MAX.into())?;

    if moe {
        gguf.require("expert_weights_scale", &[json!(0), json!(1)])?;
        config["num_experts"] = gguf.size("expert_count")?.into();
        // Files seldom record it, and every published model has it.
        config["norm_topk_prob"] = true.into();
        gguf.copy(&mut config, &[("norm_topk_prob", "expert_weights_norm")]);
        config["mlp_only_layers"] =
            (0..layers).filter(|layer| gguf.has(&format!("blk.{layer}.ffn_down.weight"))).collect();
        gguf.copy(&mut config, &[("shared_expert_intermediate_size", "expert_shared_feed_forward_length")]);
    }
    if hybrid {
        add_delta_net(gguf, &mut config, layers, loader)?;
    }
    Ok(config)
}

/// Leaves out what the model has not taken of a GGUF file's blocks after its `layers`.
pub fn skip_draft_blocks(loader: &mut Loader, layers: usize) -> Result<()> {
    let blocks = loader.gguf().map_or(Ok(0), |gguf| gguf.size("block_count"))?;
    (layers..blocks).for_each(|draft| loader.skip(&format!("blk.{draft}.")));
    Ok(())
}

fn add_delta_net(gguf: Metadata, config: &mut Value, layers: usize, loader: &mut Loader) -> Result<()> {
    let heads = gguf.size("ssm.time_step_rank")?;
    config["linear_num_value_heads"] = heads.into();
    config["linear_num_key_heads"] = gguf.size("ssm.group_count")?.into();
    config["linear_key_head_dim"] = gguf.size("ssm.state_size")?.into();
    config["linear_value_head_dim"] = (gguf.size("ssm.inner_size")? / heads.max(1)).into();
    config["linear_conv_kernel_dim"] = gguf.size("ssm.conv_kernel")?.into();
    gguf.copy(config, &[("full_attention_interval", "full_attention_interval")]);
    if let Some(recurrent) = gguf.get("attention.recurrent_layers").as_array() {
        let kind = |recurrent: &Value| if *recurrent == true { "linear_attention" } else { "full_attention" };
        config["layer_types"] = recurrent.iter().take(layers).map(kind).collect();
    } else if let Some(heads) = gguf.get("attention.head_count_kv").as_array() {
        let kind = |heads: &Value| if *heads == 0 { "linear_attention" } else { "full_attention" };
        config["layer_types"] = heads.iter().take(layers).map(kind).collect();
    }
    // Ollama says which order the value heads have.
    gguf.require("ssm.v_head_reordered", &[json!(true)])?;
    loader.alias(&hybrid_names(DeltaNetConfig::from_json(config)?, layers));
    Ok(())
}

impl Convertible for Qwen3 {
    fn mapping(config: &Value, loader: &mut Loader) -> Result<Mapping> {
        let outer = loader.hub_config(config, adapt)?;
        let parsed = Config::from_json(&outer)?;
        // Only the text model is written.
        let mut config = if parsed.nested { outer["text_config"].clone() } else { outer.clone() };
        config["tie_word_embeddings"] = parsed.decoder.tie_word_embeddings.into();
        if config["eos_token_id"].is_null() && !outer["eos_token_id"].is_null() {
            config["eos_token_id"] = outer["eos_token_id"].clone();
        }
        let (model_type, class) = match (parsed.delta_net.is_some(), is_moe(&outer)) {
            (false, false) => ("qwen3", "Qwen3ForCausalLM"),
            (false, true) => ("qwen3_moe", "Qwen3MoeForCausalLM"),
            (true, false) => ("qwen3_5_text", "Qwen3_5ForCausalLM"),
            (true, true) => ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
        };
        config["model_type"] = model_type.into();
        config["architectures"] = json!([class]);
        if loader.has_draft_head() || !config[DRAFT_LAYERS].is_null() {
            config[DRAFT_LAYERS] = usize::from(loader.has_draft_head()).into();
        }
        let aliases = parsed
            .delta_net
            .into_iter()
            .flat_map(|sizes| hybrid_names(sizes, parsed.decoder.num_hidden_layers))
            .chain(NAMES)
            .collect();
        Ok(Mapping::new(config, aliases, parsed.delta_net.map(|_| FUSED_EXPERTS)))
    }

    fn settings(json: &Value) -> Result<Settings> {
        let config = Config::from_json(json)?;
        let moe = is_moe(json);
        let family = if config.delta_net.is_some() { "qwen35" } else { "qwen3" };
        let mut settings = Settings::new(&format!("{family}{}", if moe { "moe" } else { "" }), &config.decoder);
        settings.add_attention(&config.attention);
        if let Some(width) = parse::<Option<usize>>(&json["intermediate_size"])? {
            settings.set("feed_forward_length", width);
        }
        if moe {
            write_experts(&mut settings, json, &config)?;
        }
        if let Some(sizes) = config.delta_net {
            write_delta_net(&mut settings, &config, sizes);
        }
        if json[DRAFT_LAYERS] == 1 {
            settings.set("block_count", config.decoder.num_hidden_layers + 1);
            settings.set("nextn_predict_layers", 1usize);
        }
        Ok(settings)
    }

    fn arrange(_: &Value, tensors: Named, _: Format) -> Result<Named> {
        Ok(tensors
            .into_iter()
            .map(|(name, values)| (name.replace("model.language_model.", "model."), values))
            .collect())
    }
}

fn is_moe(config: &Value) -> bool {
    config["model_type"].as_str().is_some_and(|name| name.contains("moe"))
}

fn write_experts(settings: &mut Settings, json: &Value, config: &Config) -> Result<()> {
    let sparse: Sparse = parse(json)?;
    settings.set("expert_count", sparse.num_experts);
    settings.set("expert_used_count", sparse.num_experts_per_tok);
    settings.set("expert_feed_forward_length", sparse.moe_intermediate_size);
    if config.delta_net.is_some() {
        settings.set("expert_shared_feed_forward_length", sparse.shared_expert_intermediate_size.unwrap_or(0));
    } else if !sparse.norm_topk_prob {
        settings.set("expert_weights_norm", false);
        settings.misread_by_llama_cpp("norm_topk_prob = false");
    }
    if (0..config.decoder.num_hidden_layers).any(|layer| matches!(config.block_at(layer), Ok(Block::Dense(_)))) {
        settings.beyond_llama_cpp("dense layers in Qwen3-MoE");
    }
    Ok(())
}

fn write_delta_net(settings: &mut Settings, config: &Config, sizes: DeltaNetConfig) {
    settings.set("ssm.time_step_rank", sizes.linear_num_value_heads);
    settings.set("ssm.group_count", sizes.linear_num_key_heads);
    settings.set("ssm.state_size", sizes.linear_key_head_dim);
    settings.set("ssm.inner_size", sizes.values());
    settings.set("ssm.conv_kernel", sizes.linear_conv_kernel_dim);
    if sizes.linear_key_head_dim != sizes.linear_value_head_dim {
        settings.beyond_llama_cpp("a linear_value_head_dim that differs from linear_key_head_dim");
    }

    // M-RoPE shares the rotated pairs among three axes of position, which are equal for text. A fourth gets none.
    let pairs = config.attention.frequencies().len() as i32;
    settings.set("rope.dimension_sections", Setting::Integers(vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]));

    let layers = 0..config.decoder.num_hidden_layers;
    let recurrent: Vec<bool> = layers.map(|layer| config.delta_net_at(layer).is_some()).collect();
    let interval = 1 + recurrent.iter().take_while(|&&recurrent| recurrent).count();
    settings.set("full_attention_interval", interval);
    if recurrent.iter().enumerate().any(|(layer, &recurrent)| recurrent == (layer + 1).is_multiple_of(interval)) {
        settings.set("attention.recurrent_layers", Setting::Flags(recurrent));
        settings.beyond_llama_cpp("layer_types with no fixed interval");
    }
}

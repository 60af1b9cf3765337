//! Where each of the family's weights is in a checkpoint, and in what form.

use burn_moe_common::layers::{Attention, ExpertLayout, FeedForward, Linear, Mlp, Moe, RmsNorm, Vocabulary};
use burn_moe_common::{Architecture, Loader, Part, Result, Stored, Unsaved};
use burn_moe_rocm::{Master, Op, Router};
use serde_json::Value;

use crate::config::{Block, Config, DeltaNetConfig, Sparse};
use crate::delta_net::DeltaNet;
use crate::draft::Head;
use crate::gguf;
use crate::model::{Layer, Mixer, Qwen3};

impl Architecture for Qwen3 {
    fn build(config: &Value, loader: &mut Loader) -> Result<Self> {
        let config = &loader.hub_config(config, gguf::adapt)?;
        let config = Config::from_json(config)?;
        // Text-only exports come with either prefix, whatever their config looks like.
        let has = |prefix| loader.has(&format!("{prefix}.embed_tokens.weight"));
        let long = has("model.language_model") || config.nested && !has("model");
        let prefix = if long { "model.language_model" } else { "model" };

        let vocabulary = Vocabulary::load(loader, prefix, &config.decoder)?;
        let layers =
            loader.layers(config.decoder.num_hidden_layers, |loader, at| layer(loader, prefix, &config, at))?;
        let norm = norm(loader, &format!("{prefix}.norm"), config.decoder.hidden_size, &config)?;
        let head = match config.delta_net {
            Some(_) => loader.draft_head("mtp.fc.weight", |loader| draft_head(loader, &config))?,
            None => None,
        };
        // The vision model, and whatever is left of draft layers.
        loader.skip_modules(&["visual", "vision_tower", "vision_model", "mtp"]);
        loader.skip("v.");
        loader.skip("mm.");
        gguf::skip_draft_blocks(loader, layers.len())?;
        Ok(Self { vocabulary, layers, norm, draft_head: Unsaved(head), config })
    }

    fn parts(&mut self) -> Vec<Part<'_>> {
        let mut parts = self.vocabulary.parts();
        for layer in &mut self.layers {
            parts.extend(match &mut layer.mixer {
                Mixer::Attention(attention) => attention.parts(),
                Mixer::DeltaNet(delta_net) | Mixer::CycledDeltaNet(delta_net) => delta_net.parts(),
            });
            parts.extend(layer.mlp.parts());
        }
        parts
    }
}

fn draft_head(loader: &mut Loader, config: &Config) -> Result<Head> {
    let (hidden, layer) = (config.decoder.hidden_size, config.decoder.num_hidden_layers);
    Ok(Head {
        pre_fc_norm_embedding: norm(loader, "mtp.pre_fc_norm_embedding", hidden, config)?,
        pre_fc_norm_hidden: norm(loader, "mtp.pre_fc_norm_hidden", hidden, config)?,
        fc: Linear::load(loader, "mtp.fc", [hidden, 2 * hidden])?,
        input_layernorm: norm(loader, "mtp.layers.0.input_layernorm", hidden, config)?,
        self_attn: attention(loader, "mtp.layers.0.self_attn", config, layer)?,
        post_attention_layernorm: norm(loader, "mtp.layers.0.post_attention_layernorm", hidden, config)?,
        mlp: feed_forward(loader, "mtp.layers.0.mlp", config, layer)?,
        norm: norm(loader, "mtp.norm", hidden, config)?,
        layer,
    })
}

fn norm(loader: &mut Loader, name: &str, width: usize, config: &Config) -> Result<RmsNorm> {
    // Qwen3.5 stores its gains as their difference from 1, but a GGUF file has added the 1 already.
    let load =
        if config.delta_net.is_some() && loader.gguf().is_none() { RmsNorm::load_zero_centred } else { RmsNorm::load };
    load(loader, name, width, config.decoder.rms_norm_eps)
}

fn layer(loader: &mut Loader, prefix: &str, config: &Config, index: usize) -> Result<Layer> {
    let hidden = config.decoder.hidden_size;
    let at = |name| format!("{prefix}.layers.{index}.{name}");
    Ok(Layer {
        input_layernorm: norm(loader, &at("input_layernorm"), hidden, config)?,
        mixer: match config.delta_net_at(index) {
            // A GGUF file reorders the value heads, and with them columns that share quantised blocks. They stay so.
            Some(sizes) if loader.gguf().is_some() => {
                Mixer::CycledDeltaNet(delta_net(loader, &at("linear_attn"), config, sizes, index)?)
            }
            Some(sizes) => Mixer::DeltaNet(delta_net(loader, &at("linear_attn"), config, sizes, index)?),
            None => Mixer::Attention(attention(loader, &at("self_attn"), config, index)?),
        },
        post_attention_layernorm: norm(loader, &at("post_attention_layernorm"), hidden, config)?,
        mlp: feed_forward(loader, &at("mlp"), config, index)?,
    })
}

fn feed_forward(loader: &mut Loader, name: &str, config: &Config, layer: usize) -> Result<FeedForward> {
    Ok(match config.block_at(layer)? {
        Block::Sparse(sparse) => FeedForward::Sparse(moe(loader, name, config, sparse)?),
        Block::Dense(width) => FeedForward::Dense(Mlp::load(loader, name, config.decoder.hidden_size, width)?),
    })
}

fn attention(loader: &mut Loader, name: &str, config: &Config, layer: usize) -> Result<Attention> {
    let attention = Attention::load(loader, name, &config.attention, layer, config.delta_net.is_some())?;
    let mut head_norm = |which| norm(loader, &format!("{name}.{which}"), config.attention.head_dim, config);
    Ok(attention.with_head_norms(head_norm("q_norm")?, head_norm("k_norm")?))
}

fn delta_net(
    loader: &mut Loader,
    name: &str,
    config: &Config,
    sizes: DeltaNetConfig,
    layer: usize,
) -> Result<DeltaNet> {
    let hidden = config.decoder.hidden_size;
    let at = |part| format!("{name}.{part}");
    let heads = sizes.linear_num_value_heads;
    let channels = sizes.channels();
    let taps = sizes.linear_conv_kernel_dim;
    // A GGUF file holds the rates themselves.
    let rates =
        if loader.gguf().is_some() { Stored::AsUsed } else { Stored::Mapped(|log| -log.exp(), |rate| (-rate).ln()) };
    loader.require(Op::CausalConv)?;
    loader.require(Op::DeltaRule(sizes.linear_key_head_dim, sizes.linear_value_head_dim))?;
    Ok(DeltaNet {
        in_proj_qkv: Linear::load(loader, &at("in_proj_qkv"), [channels, hidden])?,
        in_proj_z: Linear::load(loader, &at("in_proj_z"), [sizes.values(), hidden])?,
        in_proj_a: Linear::load(loader, &at("in_proj_a"), [heads, hidden])?,
        in_proj_b: Linear::load(loader, &at("in_proj_b"), [heads, hidden])?,
        conv: loader.small(&at("conv1d.weight"), &[channels, 1, taps], Stored::Transposed(channels))?,
        rate: Master::new(loader.small(&at("A_log"), &[heads], rates)?, |rate| (-rate).log(), |log| -log.exp()),
        dt_bias: loader.small(&at("dt_bias"), &[heads], Stored::AsUsed)?,
        // The one norm of Qwen3.5 that is not zero-centred.
        norm: RmsNorm::load(loader, &at("norm"), sizes.linear_value_head_dim, config.decoder.rms_norm_eps)?,
        out_proj: Linear::load(loader, &at("out_proj"), [hidden, sizes.values()])?,
        layer,
        config: sizes,
        ops: loader.ops(),
    })
}

fn moe(loader: &mut Loader, name: &str, config: &Config, sparse: &Sparse) -> Result<Moe> {
    let hidden = config.decoder.hidden_size;
    let count = sparse.num_experts;
    let at = |part| format!("{name}.{part}");
    let usual = if config.delta_net.is_some() { ExpertLayout::Fused } else { ExpertLayout::Apart };
    let experts =
        |loader: &mut Loader| usual.load(loader, &at("experts"), [count, sparse.moe_intermediate_size, hidden]);
    let router = Router::top(sparse.num_experts_per_tok).renormalized(sparse.norm_topk_prob);
    let moe = Moe::load(loader, &at("gate"), [count, hidden], router, experts)?;
    let Some(width) = sparse.shared_expert_intermediate_size else { return Ok(moe) };
    let shared = Mlp::load(loader, &at("shared_expert"), hidden, width)?;
    Ok(moe.with_shared(shared, Some(Linear::load(loader, &at("shared_expert_gate"), [1, hidden])?)))
}

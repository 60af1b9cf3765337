//! Where each of DeepSeek-V2's weights is in a checkpoint, and in what form.

use burn::tensor::{DType, Tensor};
use burn_moe_common::layers::{ExpertLayout, FeedForward, Linear, Mlp, Moe, RmsNorm, Vocabulary};
use burn_moe_common::{Architecture, Loader, Part, Result};
use burn_moe_rocm::{Layout, Op};
use serde_json::Value;

use crate::attention::LatentAttention;
use crate::config::{Blocks, Config, Latent};
use crate::gguf;
use crate::model::{DeepSeekV2, Layer};

/// The epsilon of the norms inside attention, which do not follow `rms_norm_eps`.
const LATENT_EPSILON: f32 = 1e-6;

impl Architecture for DeepSeekV2 {
    fn build(config: &Value, loader: &mut Loader) -> Result<Self> {
        let config = &loader.hub_config(config, gguf::adapt)?;
        let config = Config::from_json(config)?;
        let decoder = &config.decoder;
        Ok(Self {
            vocabulary: Vocabulary::load(loader, "model", decoder)?,
            layers: loader.layers(decoder.num_hidden_layers, |loader, index| layer(loader, &config, index))?,
            norm: RmsNorm::load(loader, "model.norm", decoder.hidden_size, decoder.rms_norm_eps)?,
            config,
        })
    }

    fn parts(&mut self) -> Vec<Part<'_>> {
        let layers = self.layers.iter_mut().flat_map(|layer| [layer.self_attn.parts(), layer.mlp.parts()]);
        self.vocabulary.parts().into_iter().chain(layers.flatten()).collect()
    }
}

fn layer(loader: &mut Loader, config: &Config, index: usize) -> Result<Layer> {
    let hidden = config.decoder.hidden_size;
    let epsilon = config.decoder.rms_norm_eps;
    let at = |name| format!("model.layers.{index}.{name}");
    Ok(Layer {
        input_layernorm: RmsNorm::load(loader, &at("input_layernorm"), hidden, epsilon)?,
        self_attn: attention(loader, &at("self_attn"), config, index)?,
        post_attention_layernorm: RmsNorm::load(loader, &at("post_attention_layernorm"), hidden, epsilon)?,
        mlp: if index < config.blocks.first_k_dense_replace {
            FeedForward::Dense(Mlp::load(loader, &at("mlp"), hidden, config.blocks.intermediate_size)?)
        } else {
            FeedForward::Sparse(moe(loader, &at("mlp"), hidden, &config.blocks)?)
        },
    })
}

fn attention(loader: &mut Loader, name: &str, config: &Config, layer: usize) -> Result<LatentAttention> {
    let hidden = config.decoder.hidden_size;
    let at = |part| format!("{name}.{part}");
    let Latent {
        num_attention_heads: heads,
        kv_lora_rank: rank,
        qk_nope_head_dim: key,
        qk_rope_head_dim: rotated,
        v_head_dim: value,
        q_lora_rank,
    } = config.attention;
    loader.require(Op::SplitHeads)?;
    loader.require(Op::LatentAttention(rank, rotated))?;
    // Each head's queries, their latent form and its result.
    loader.activations(heads * (key + 2 * rotated + 2 * rank));

    let keys = [heads, rank, key];
    let values = [heads, value, rank];
    let kv_b = at("kv_b_proj.weight");
    let (k_b_proj, v_b_proj) = if loader.has(&at("k_b_proj.weight")) {
        // Some GGUF files hold both forms.
        loader.skip(&format!("blk.{layer}.attn_kv_b."));
        (loader.stack(&at("k_b_proj.weight"), keys)?, loader.stack(&at("v_b_proj.weight"), values)?)
    } else {
        // `kv_b_proj` holds each head's key rows and then its value rows, all as wide as the latent.
        let keys = loader.stack_within(&kv_b, keys, [0, key + value], Layout::InOut)?;
        (keys, loader.stack_within(&kv_b, values, [key, key + value], Layout::OutIn)?)
    };

    let mut compression = |rank| -> Result<_> {
        let down = Linear::load(loader, &at("q_a_proj"), [rank, hidden])?;
        Ok((down, RmsNorm::load(loader, &at("q_a_layernorm"), rank, LATENT_EPSILON)?))
    };
    let (q_name, q_depth) = q_lora_rank.map_or(("q_proj", hidden), |rank| ("q_b_proj", rank));
    Ok(LatentAttention {
        q_compression: q_lora_rank.map(&mut compression).transpose()?,
        q_proj: Linear::load(loader, &at(q_name), [heads * (key + rotated), q_depth])?,
        kv_a_proj_with_mqa: Linear::load(loader, &at("kv_a_proj_with_mqa"), [rank + rotated, hidden])?,
        kv_a_layernorm: RmsNorm::load(loader, &at("kv_a_layernorm"), rank, LATENT_EPSILON)?,
        k_b_proj,
        v_b_proj,
        heads: Tensor::arange(0..heads as i64, (&loader.device(), DType::I32)),
        o_proj: Linear::load(loader, &at("o_proj"), [hidden, heads * value])?,
        layer,
        scale: config.softmax_scale(),
        config: config.attention,
        ops: loader.ops(),
        taps: ["k_b_proj.weight", "v_b_proj.weight"].map(|name| loader.tap(&at(name))),
    })
}

fn moe(loader: &mut Loader, name: &str, hidden: usize, config: &Blocks) -> Result<Moe> {
    let (count, width) = (config.n_routed_experts, config.moe_intermediate_size);
    let experts =
        |loader: &mut Loader| ExpertLayout::Apart.load(loader, &format!("{name}.experts"), [count, width, hidden]);
    let moe = Moe::load(loader, &format!("{name}.gate"), [count, hidden], config.router(), experts)?;
    // The shared experts are stored as one block, as wide as all of them.
    Ok(match config.n_shared_experts {
        Some(shared @ 1..) => {
            moe.with_shared(Mlp::load(loader, &format!("{name}.shared_experts"), hidden, shared * width)?, None)
        }
        _ => moe,
    })
}

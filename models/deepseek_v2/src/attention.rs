use burn::module::Module;
use burn::tensor::{Int, Tensor};
use burn_moe_common::layers::{Input, Linear, RmsNorm};
use burn_moe_common::{CacheSpec, Part, Result, State, Tap};
use burn_moe_rocm::{Ops, Places, Weight};

use crate::config::Latent;

/// Multi-head latent attention (MLA), in its absorbed form.
///
/// A head's keys and values are `K·c` and `V·c` for one latent `c` that all heads share. They are never formed: the
/// query is taken into the latent space by `Kᵀ`, and the weighted sum of latents is taken out of it by `V`. So the KV
/// cache holds only `c` and one small RoPE key for each token.
#[derive(Module, Debug)]
pub struct LatentAttention {
    /// The first half of the query's projection, where it is compressed.
    pub q_compression: Option<(Linear, RmsNorm)>,
    pub q_proj: Linear,
    pub kv_a_proj_with_mqa: Linear,
    pub kv_a_layernorm: RmsNorm,
    /// `Kᵀ` and `V` of each head, as stacks of experts that every token goes to.
    pub k_b_proj: Weight,
    pub v_b_proj: Weight,
    /// `0..heads`: the ids of those experts.
    pub heads: Tensor<1, Int>,
    pub o_proj: Linear,
    pub layer: usize,
    pub scale: f32,
    #[module(skip)]
    pub config: Latent,
    #[module(skip)]
    pub ops: Ops,
    /// Those of `k_b_proj` and `v_b_proj`.
    #[module(skip)]
    pub taps: [Tap; 2],
}

impl LatentAttention {
    pub fn caches(&self) -> Vec<CacheSpec> {
        vec![CacheSpec::PerToken([1, self.config.kv_lora_rank + self.config.qk_rope_head_dim])]
    }

    pub fn parts(&mut self) -> Vec<Part<'_>> {
        let compression = self.q_compression.as_mut().map(|(down, _)| down);
        let dense = [&mut self.q_proj, &mut self.kv_a_proj_with_mqa, &mut self.o_proj].into_iter().chain(compression);
        dense.map(Linear::part).chain([&mut self.k_b_proj, &mut self.v_b_proj].map(Part::from)).collect()
    }

    pub fn forward(&self, x: Input, places: &Places, state: &mut State) -> Result<Tensor<2>> {
        let Latent { kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, .. } = self.config;

        let first = self.q_compression.as_ref().map_or(&self.q_proj, |(down, _)| down);
        let [mut q, key] = Linear::forward_all([first, &self.kv_a_proj_with_mqa], x)?;
        if let Some((_, norm)) = &self.q_compression {
            q = self.q_proj.forward(norm.forward(q)?)?;
        }
        let (q, q_rotated) = self.ops.split_heads_flat(q, [qk_nope_head_dim, qk_rope_head_dim])?;
        let key = self.ops.split_heads(key, [kv_lora_rank, qk_rope_head_dim])?;

        let q = [self.each_head(q, &self.k_b_proj, &self.taps[0])?, q_rotated];
        let norm = self.kv_a_layernorm.parts();
        let ([cache], rotary) = state.layer(self.layer)?;
        let mixed = self.ops.normed_latent_attention([q, key], norm, cache, places, rotary, self.scale)?;
        self.o_proj.forward(self.each_head(mixed.flatten(0, 1), &self.v_b_proj, &self.taps[1])?.flatten(1, 2))
    }

    /// Multiplies each head of `[tokens·heads, in]` by its own matrix.
    fn each_head(&self, x: Tensor<2>, weight: &Weight, tap: &Tap) -> Result<Tensor<3>> {
        let [heads, out, _] = weight.dims();
        let tokens = x.dims()[0] / heads;
        let ids = self.heads.clone().unsqueeze::<2>().expand([tokens, heads]).reshape([tokens * heads, 1]);
        tap.routed(&x, &ids, heads)?;
        Ok(self.ops.grouped_gemm(x, weight, ids)?.reshape([tokens, heads, out]))
    }
}

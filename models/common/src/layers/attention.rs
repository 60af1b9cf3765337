use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_moe_rocm::{Op, Ops, Places};

use super::{Input, Linear, RmsNorm};
use crate::config::AttentionConfig;
use crate::{CacheSpec, Loader, Part, Result, State};

/// Causal grouped-query attention with rotary position embedding (RoPE).
#[derive(Module, Debug)]
pub struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    /// Whether `q_norm` and `k_norm` span all heads, and not each one.
    #[module(skip)]
    norms_span_heads: bool,
    layer: usize,
    kv_heads: usize,
    head_dim: usize,
    has_gate: bool,
    scale: f32,
    #[module(skip)]
    ops: Ops,
}

impl Attention {
    /// Loads `{name}.q_proj` and its siblings, for the KV cache of `layer`. With `has_gate`, each head of `q_proj` is a
    /// query and then a gate, whose sigmoid multiplies that head's result.
    pub fn load(
        loader: &mut Loader,
        name: &str,
        config: &AttentionConfig,
        layer: usize,
        has_gate: bool,
    ) -> Result<Self> {
        let AttentionConfig { hidden_size: hidden, num_key_value_heads: kv_heads, head_dim, .. } = *config;
        let (queries, keys) = (config.num_attention_heads * head_dim, kv_heads * head_dim);
        loader.require(Op::Attention(head_dim))?;
        if has_gate {
            loader.require(Op::SplitHeads)?;
        }
        Ok(Self {
            q_proj: Linear::load(
                loader,
                &format!("{name}.q_proj"),
                [if has_gate { 2 * queries } else { queries }, hidden],
            )?,
            k_proj: Linear::load(loader, &format!("{name}.k_proj"), [keys, hidden])?,
            v_proj: Linear::load(loader, &format!("{name}.v_proj"), [keys, hidden])?,
            o_proj: Linear::load(loader, &format!("{name}.o_proj"), [hidden, queries])?,
            q_norm: None,
            k_norm: None,
            norms_span_heads: false,
            layer,
            kv_heads,
            head_dim,
            has_gate,
            scale: (head_dim as f32).sqrt().recip(),
            ops: loader.ops(),
        })
    }

    /// Multiplies scores by `scale`, not by `1 / sqrt(head_dim)`.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Normalises each query and key head before RoPE. Both take the epsilon of `q_norm`.
    #[must_use]
    pub fn with_head_norms(self, q_norm: RmsNorm, k_norm: RmsNorm) -> Self {
        Self { q_norm: Some(q_norm), k_norm: Some(k_norm), norms_span_heads: false, ..self }
    }

    /// Normalises each token's queries, and its keys, over all heads together before RoPE, as OLMoE does.
    #[must_use]
    pub fn with_projection_norms(self, q_norm: RmsNorm, k_norm: RmsNorm) -> Self {
        Self { norms_span_heads: true, ..self.with_head_norms(q_norm, k_norm) }
    }

    /// Its weights, for [`Architecture::parts`](crate::Architecture::parts).
    pub fn parts(&mut self) -> Vec<Part<'_>> {
        [&mut self.q_proj, &mut self.k_proj, &mut self.v_proj, &mut self.o_proj].map(Linear::part).into()
    }

    /// The layer's KV cache: `[2 · kv_heads, head_dim]` for each token.
    pub fn caches(&self) -> Vec<CacheSpec> {
        vec![CacheSpec::PerToken([2 * self.kv_heads, self.head_dim])]
    }

    /// Writes the keys and values of `x`, `[tokens, hidden_size]`, to the KV cache, and attends. The result has the
    /// shape of `x`.
    pub fn forward(&self, x: impl Into<Input>, places: &Places, state: &mut State) -> Result<Tensor<2>> {
        let heads = |x: Tensor<2>| {
            let [tokens, width] = x.dims();
            x.reshape([tokens, width / self.head_dim, self.head_dim])
        };
        let [mut q, mut k, v] = Linear::forward_all([&self.q_proj, &self.k_proj, &self.v_proj], x)?;
        let mut norms = self.q_norm.as_ref().zip(self.k_norm.as_ref());
        if let Some((q_norm, k_norm)) = norms.take_if(|_| self.norms_span_heads) {
            q = q_norm.forward(q)?;
            k = k_norm.forward(k)?;
        }
        let (q, gate) = if self.has_gate {
            let [q, gate] = self.ops.split_heads(q, [self.head_dim; 2])?;
            (q, Some(gate))
        } else {
            (heads(q), None)
        };

        let qkv = [q, heads(k), heads(v)];
        let ([cache], rotary) = state.layer(self.layer)?;
        let mixed = match norms {
            Some((query, key)) => {
                self.ops.normed_attention(qkv, query.paired(key), cache, places, rotary, self.scale)?
            }
            None => self.ops.attention(qkv, cache, places, rotary, self.scale)?,
        };
        self.o_proj.forward(
            match gate {
                Some(gate) => gated(mixed, gate),
                None => mixed,
            }
            .flatten(1, 2),
        )
    }
}

/// `x · sigmoid(gate)`, in F32 and rounded once. These are Burn's own element-wise ops, which Fusion makes one kernel of.
fn gated(x: Tensor<3>, gate: Tensor<3>) -> Tensor<3> {
    let dtype = x.dtype();
    let [x, gate] = [x, gate].map(|values| if dtype == DType::F64 { values } else { values.cast(DType::F32) });
    // The clamp changes no result that F32 can show, and keeps infinity out of the gradient.
    (x / ((-gate).clamp_max(88.0).exp() + 1.0)).cast(dtype)
}

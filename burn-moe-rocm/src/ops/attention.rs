use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Tensor, TensorData};
use rayon::prelude::*;

use crate::error::require;
use crate::extension::{Attend, HeadNorms, LatentNorm, MoeOps};
use crate::{Cache, Op, Ops, Places, Result, composable};

/// Rotary position embedding (RoPE): pair `i` of a head's elements turns by `position · frequencies[i]`.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// F32 `[context, 2, pairs]`, cosines then sines. A table made on the host is the same on every
    /// device, where sines of large angles are not.
    pub(crate) turns: Tensor<1>,
    pub(crate) pairs: usize,
}

impl Rotary {
    /// Tabulates positions `0..context`. Turned pairs are also multiplied by `factor`, which is 1 except under YaRN.
    pub fn new(frequencies: &[f32], factor: f32, context: usize, device: &Device) -> Self {
        let pairs = frequencies.len();
        let mut turns = vec![0.0; context * 2 * pairs];
        turns.par_chunks_mut(2 * pairs.max(1)).enumerate().with_min_len(1024).for_each(|(position, row)| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let angle = position as f32 * frequency;
                row[pair] = angle.cos() * factor;
                row[pair + pairs] = angle.sin() * factor;
            }
        });
        Self { turns: Tensor::from_data(TensorData::new(turns, [context * 2 * pairs]), (device, DType::F32)), pairs }
    }
}

impl Ops {
    /// Causal grouped-query attention over a KV cache of shape `[slots, 2·kv_heads, context, width]`, or
    /// `[pages, 2·kv_heads, page_size, width]` if the places are paged. It may be of any
    /// [`CacheType`](crate::CacheType).
    ///
    /// `q` is `[tokens, heads, width]`; `k` and `v` are `[tokens, kv_heads, width]`. Queries and keys are rotated
    /// (RoPE) and rounded: with `n` frequencies, pair `i` is elements `i` and `i + n`, and elements from `2n` on stay
    /// as they are. Keys and values are written to their places. Then each token attends to its slot up to its own
    /// position, with scores multiplied by `scale`. The result has the shape of `q`.
    pub fn attention(
        &self,
        qkv: [Tensor<3>; 3],
        cache: &mut Cache,
        places: &Places,
        rotary: &Rotary,
        scale: f32,
    ) -> Result<Tensor<3>> {
        self.attend(qkv, None, cache, places, rotary, scale)
    }

    /// [`attention`](Self::attention), after an [`rms_norm`](Self::rms_norm) of each query head and each key head.
    /// `norms` holds the queries' gain, the keys' gain, and epsilon.
    pub fn normed_attention(
        &self,
        qkv: [Tensor<3>; 3],
        norms: ([Tensor<1>; 2], f32),
        cache: &mut Cache,
        places: &Places,
        rotary: &Rotary,
        scale: f32,
    ) -> Result<Tensor<3>> {
        self.attend(qkv, Some(norms), cache, places, rotary, scale)
    }

    fn attend(
        &self,
        [q, k, v]: [Tensor<3>; 3],
        norms: Option<([Tensor<1>; 2], f32)>,
        cache: &mut Cache,
        places: &Places,
        rotary: &Rotary,
        scale: f32,
    ) -> Result<Tensor<3>> {
        let [tokens, heads, width] = q.dims();
        let kv_heads = k.dims()[1];
        let pairs = rotary.pairs;
        let op = Op::Attention(width);
        require!(
            op,
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} query heads cannot share {kv_heads} key heads"
        );
        require!(op, (1..=width / 2).contains(&pairs), "{pairs} rotary frequencies do not fit heads of width {width}");
        let inputs = [("q", &q, [heads, width]), ("k", &k, [kv_heads, width]), ("v", &v, [kv_heads, width])];
        let (call, mut native) = self.check_attention(op, &inputs, [2 * kv_heads, width], cache, places, rotary)?;
        for gain in norms.iter().flat_map(|(gains, _)| gains) {
            native &= self.check_gain(op, gain, &q)?;
        }

        let call = Attend { scale, ..call };
        Ok(if tokens == 0 {
            q
        } else if native {
            let [q, k, v] = [q, k, v].map(Tensor::into_dispatch);
            let past = cache.take(&rotary.turns);
            let places = places.table.tensor().into_dispatch();
            let turns = rotary.turns.clone().into_dispatch();
            let norms = norms.map_or(HeadNorms::Neither, |(gains, epsilon)| {
                let [query, key] = gains.map(|gain| gain.cast(DType::F32).into_dispatch());
                HeadNorms::Both(query, key, epsilon)
            });
            cache.keep(Dispatch::attention(q, k, v, norms, past, places, turns, call))
        } else {
            let normed = |x: Tensor<3>, which: usize| match &norms {
                Some((gains, epsilon)) => {
                    composable::rms_norm(x.clone().flatten(0, 1), gains[which].clone(), *epsilon).reshape(x.dims())
                }
                None => x,
            };
            let (q, k) = (normed(q, 0), normed(k, 1));
            composable::attention([q, k, v], cache, places, rotary, call)
        })
    }

    /// Causal multi-head latent attention (MLA) over a KV cache of shape `[slots, 1, context, latent + rotated]`.
    ///
    /// `q` is the queries in two parts: `[tokens, heads, latent]`, already taken into the latent space, and
    /// `[tokens, heads, rotated]`. `key` is `[tokens, 1, latent]` and `[tokens, 1, rotated]`, which all heads share.
    /// The second parts are rotated (RoPE) in pairs of neighbours. A score is the dot product of both parts, times
    /// `scale`, and the values are the keys' first parts. The result is `[tokens, heads, latent]`.
    pub fn latent_attention(
        &self,
        q: [Tensor<3>; 2],
        key: [Tensor<3>; 2],
        cache: &mut Cache,
        places: &Places,
        rotary: &Rotary,
        scale: f32,
    ) -> Result<Tensor<3>> {
        self.attend_latent([q, key], None, cache, places, rotary, scale)
    }

    /// [`latent_attention`](Self::latent_attention) of `[q, key]`, after an [`rms_norm`](Self::rms_norm) of the key's
    /// first part. `norm` holds its gain and epsilon.
    pub fn normed_latent_attention(
        &self,
        q_and_key: [[Tensor<3>; 2]; 2],
        norm: (Tensor<1>, f32),
        cache: &mut Cache,
        places: &Places,
        rotary: &Rotary,
        scale: f32,
    ) -> Result<Tensor<3>> {
        self.attend_latent(q_and_key, Some(norm), cache, places, rotary, scale)
    }

    fn attend_latent(
        &self,
        [q, mut key]: [[Tensor<3>; 2]; 2],
        norm: Option<(Tensor<1>, f32)>,
        cache: &mut Cache,
        places: &Places,
        rotary: &Rotary,
        scale: f32,
    ) -> Result<Tensor<3>> {
        let [tokens, heads, latent] = q[0].dims();
        let rotated = 2 * rotary.pairs;
        let op = Op::LatentAttention(latent, rotated);
        require!(op, heads * latent * rotated > 0, "there are {heads} heads, {latent} wide with {rotated} rotated");
        let inputs = [
            ("the latent query", &q[0], [heads, latent]),
            ("the rotated query", &q[1], [heads, rotated]),
            ("the latent key", &key[0], [1, latent]),
            ("the rotated key", &key[1], [1, rotated]),
        ];
        let (call, mut native) = self.check_attention(op, &inputs, [1, latent + rotated], cache, places, rotary)?;
        if let Some((gain, _)) = &norm {
            native &= self.check_gain(op, gain, &key[0])?;
        }

        let call = Attend { scale, ..call };
        Ok(if tokens == 0 {
            q[0].clone()
        } else if native {
            let [[q, q_rotated], [k, k_rotated]] = [q, key].map(|parts| parts.map(Tensor::into_dispatch));
            let places = places.table.tensor().into_dispatch();
            let turns = rotary.turns.clone().into_dispatch();
            let past = cache.take(&rotary.turns);
            let norm = norm.map_or(LatentNorm::Absent, |(gain, epsilon)| {
                LatentNorm::Present(gain.cast(DType::F32).into_dispatch(), epsilon)
            });
            cache.keep(Dispatch::latent_attention(q, q_rotated, k, k_rotated, norm, past, places, turns, call))
        } else {
            if let Some((gain, epsilon)) = norm {
                key[0] = composable::rms_norm(key[0].clone().flatten(0, 1), gain, epsilon).unsqueeze_dim(1);
            }
            composable::latent_attention(q, key, cache, places, rotary, call)
        })
    }

    /// Checks the gain of a norm of `heads`, and returns whether native code can take it.
    fn check_gain(&self, op: Op, gain: &Tensor<1>, heads: &Tensor<3>) -> Result<bool> {
        let width = heads.dims()[2];
        require!(op, gain.dims() == [width], "heads are {width} wide, but a gain has {} values", gain.dims()[0]);
        self.runs_native(op, None, heads.dtype(), &[heads.device(), gain.device()])
    }

    /// Checks each named input and the cache against their heads and widths. Returns the call, with a scale of 1,
    /// and whether native code runs it.
    fn check_attention(
        &self,
        op: Op,
        inputs: &[(&str, &Tensor<3>, [usize; 2])],
        cached: [usize; 2],
        cache: &Cache,
        places: &Places,
        rotary: &Rotary,
    ) -> Result<(Attend, bool)> {
        let tokens = inputs[0].1.dims()[0];
        let dtype = inputs[0].1.dtype();
        let [slots, heads, rows, width] = cache.dims;
        require!(
            op,
            slots * rows > 0 && [heads, width] == cached,
            "the cache is {:?}, but its heads and width must be {cached:?}",
            cache.dims
        );
        let mut devices = vec![cache.values.device(), places.table.tensor().device(), rotary.turns.device()];
        for &(name, tensor, [heads, width]) in inputs {
            let (found, expected) = ((tensor.dims(), tensor.dtype()), ([tokens, heads, width], dtype));
            require!(op, found == expected, "{name} is {found:?}, not {expected:?}");
            devices.push(tensor.device());
        }
        places.check(op, tokens)?;
        let layout = cache.layout(op, places.shape)?;
        let context = layout.context;
        let tabulated = rotary.turns.dims()[0] / (2 * rotary.pairs);
        require!(op, tabulated >= context, "the rotary table has {tabulated} positions, the cache {context}");
        let native = self.runs_native(op, None, dtype, &devices)?
            && (cache.values.dtype() == dtype || self.runs_native(op, None, cache.values.dtype(), &devices)?);
        Ok((
            Attend { cache: layout, pass: places.shape, pairs: rotary.pairs, scale: 1.0, relaxed: self.relaxed },
            native,
        ))
    }
}

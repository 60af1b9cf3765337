//! The calls that between them launch every kernel.

use std::ops::Range;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Distribution, Int, Tensor, TensorData};
use burn_moe_rocm::{
    Cache, CacheType, DeltaNetWeights, Draw, Draws, Encoding, ExpertCache, Experts, Ids, KeySharing, Layout, Ops,
    Packed, Place, Places, PreNorm, Result, Rotary, Router, Routes, Schedule, SlotPlan, Weight,
};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// The steps in the sampling case's table of draws: more calls than a device without graphs makes while a case is
/// timed.
const SAMPLING_STEPS: usize = 1024;

pub type Call = Box<dyn FnMut(Ops) -> Result<Tensor<2>>>;

pub struct Case {
    pub name: &'static str,
    pub schedule: Option<Schedule>,
    pub prepare: fn(&mut Inputs) -> Call,
}

pub const CASES: &[Case] = &[
    Case {
        name: "linear, direct",
        schedule: Some(Schedule::Direct),
        prepare: |inputs| linear(inputs, 1, Layout::OutIn),
    },
    Case {
        name: "linear, tiled",
        schedule: Some(Schedule::Tiled),
        prepare: |inputs| linear(inputs, 50, Layout::OutIn),
    },
    Case {
        name: "[in, out], direct",
        schedule: Some(Schedule::Direct),
        prepare: |inputs| linear(inputs, 1, Layout::InOut),
    },
    Case {
        name: "[in, out], tiled",
        schedule: Some(Schedule::Tiled),
        prepare: |inputs| linear(inputs, 7, Layout::InOut),
    },
    Case { name: "experts, direct", schedule: Some(Schedule::Direct), prepare: |inputs| experts(inputs, 1) },
    Case { name: "experts, tiled", schedule: Some(Schedule::Tiled), prepare: |inputs| experts(inputs, 10) },
    Case { name: "experts from the host", schedule: None, prepare: cached_experts },
    Case { name: "gradients of a product", schedule: None, prepare: product_gradients },
    Case { name: "gradient of experts", schedule: None, prepare: expert_gradient },
    Case { name: "packed, direct", schedule: Some(Schedule::Direct), prepare: |inputs| packed(inputs, K_QUANTS, 1) },
    Case { name: "packed, tiled", schedule: Some(Schedule::Tiled), prepare: |inputs| packed(inputs, K_QUANTS, 50) },
    Case { name: "IQ3 and IQ2_S, direct", schedule: Some(Schedule::Direct), prepare: |inputs| packed(inputs, IQ3, 1) },
    Case { name: "IQ2 and IQ1_S, tiled", schedule: Some(Schedule::Tiled), prepare: |inputs| packed(inputs, IQ2, 7) },
    Case {
        name: "IQ1_M, FP4, FP8, direct",
        schedule: Some(Schedule::Direct),
        prepare: |inputs| packed(inputs, SMALL_FLOATS, 1),
    },
    Case { name: "embedding", schedule: None, prepare: embedding },
    Case { name: "router", schedule: None, prepare: router },
    Case { name: "argmax", schedule: None, prepare: argmax },
    Case { name: "sampling", schedule: None, prepare: sampling },
    Case { name: "norm", schedule: None, prepare: norm },
    Case { name: "norm in a product", schedule: Some(Schedule::Direct), prepare: normed_linear },
    Case { name: "attention", schedule: None, prepare: |inputs| attention(inputs, CacheType::Float(inputs.dtype)) },
    Case { name: "attention, q8_0", schedule: None, prepare: |inputs| attention(inputs, CacheType::Q8_0) },
    Case { name: "latent attention", schedule: None, prepare: latent_attention },
    Case { name: "convolution", schedule: None, prepare: convolution },
    Case {
        name: "delta rule, recurrent",
        schedule: Some(Schedule::Direct),
        prepare: |inputs| delta_rule(inputs, 1, false),
    },
    Case {
        name: "delta rule, chunked",
        schedule: Some(Schedule::Tiled),
        prepare: |inputs| delta_rule(inputs, 64, false),
    },
    Case {
        name: "delta rule, relaxed",
        schedule: Some(Schedule::Tiled),
        prepare: |inputs| delta_rule(inputs, 64, true),
    },
    Case { name: "DeltaNet layer", schedule: None, prepare: delta_net },
];

/// Makes a case's tensors: small and the same on every device, or too large for any cache.
pub struct Inputs {
    device: Device,
    dtype: DType,
    large: bool,
    rng: Xoshiro256PlusPlus,
    /// The bytes that a call must read, from which its bandwidth is computed.
    pub bytes: usize,
}

impl Inputs {
    pub fn small(device: &Device, dtype: DType) -> Self {
        Self { device: device.clone(), dtype, large: false, rng: Xoshiro256PlusPlus::seed_from_u64(0), bytes: 0 }
    }

    pub fn large(device: &Device) -> Self {
        Self { large: true, ..Self::small(device, Self::timed_dtype(device)) }
    }

    pub fn timed_dtype(device: &Device) -> DType {
        if device.supports_dtype(DType::BF16) { DType::BF16 } else { DType::F32 }
    }

    fn size<T>(&self, small: T, large: T) -> T {
        if self.large { large } else { small }
    }

    fn floats<const D: usize>(&mut self, shape: [usize; D], limit: f64, dtype: DType) -> Tensor<D> {
        let count = shape.iter().product::<usize>();
        self.bytes += count * dtype.size();
        if self.large {
            return Tensor::random(shape, Distribution::Uniform(-limit, limit), (&self.device, dtype));
        }
        let values: Vec<f64> = (0..count).map(|_| self.rng.random_range(-limit..limit)).collect();
        Tensor::from_data(TensorData::new(values, shape), (&self.device, dtype))
    }

    fn activations<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        self.floats(shape, 1.0, self.dtype)
    }

    /// Random weights. They are F16 when values are checked, so that the rounding in registers is checked too.
    fn weights<const D: usize>(&mut self, shape: [usize; D]) -> Param<Tensor<D>> {
        Param::from_tensor(self.floats(shape, 3.0 / (shape[D - 1] as f64).sqrt(), self.size(DType::F16, self.dtype)))
    }

    fn cache(&mut self, dims: [usize; 4], dtype: DType) -> Cache {
        self.cache_of(dims, CacheType::Float(dtype))
    }

    fn cache_of(&mut self, dims: [usize; 4], held_as: CacheType) -> Cache {
        self.bytes += dims[..3].iter().product::<usize>() * held_as.row_bytes(dims[3]);
        Cache::of_type(dims, held_as, &self.device)
    }

    /// The number of tokens and their places: a short prefill when values are checked, and `positions` of every slot
    /// when timing.
    fn places(&self, slots: usize, positions: Range<usize>) -> (usize, Places) {
        let (slots, positions) = self.size((1..2, 0..20), (0..slots, positions));
        let places: Vec<_> =
            slots.flat_map(|slot| positions.clone().map(move |position| Place::new(slot, position))).collect();
        (places.len(), Places::new(&places, &self.device).expect("each slot's tokens are in order"))
    }

    /// I32 ids that cycle through `0..count`.
    fn ids<const D: usize>(&self, shape: [usize; D], count: usize) -> Tensor<D, Int> {
        let ids = (0..count as i32).cycle().take(shape.iter().product()).collect();
        Tensor::from_data(TensorData::new(ids, shape), (&self.device, DType::I32))
    }
}

fn linear(inputs: &mut Inputs, tokens: usize, layout: Layout) -> Call {
    let [out, depth] = inputs.size([136, 512], [65_536, 4096]);
    let shape = if layout == Layout::OutIn { [out, depth] } else { [depth, out] };
    let x = inputs.activations([tokens, depth]);
    let weight = Weight::dense(inputs.weights(shape), layout, inputs.dtype);
    Box::new(move |ops| ops.linear(x.clone(), &weight))
}

fn experts(inputs: &mut Inputs, routes_per_expert: usize) -> Call {
    let [count, width, hidden] = inputs.size([8, 64, 128], [64, 768, 2048]);
    let [gate_up, down] = [[count, 2 * width, hidden], [count, hidden, width]]
        .map(|shape| Weight::stack(inputs.weights(shape), inputs.dtype));
    let layer = Experts::fused(gate_up, down);
    let tokens = routes_per_expert * count / 4;
    let x = inputs.activations([tokens, hidden]);
    let routes = Routes::new(inputs.ids([tokens, 4], count), inputs.floats([tokens, 4], 1.0, DType::F32));
    Box::new(move |ops| ops.experts(x.clone(), &layer, &routes))
}

/// Those of the input and of the weight, as rows of one matrix.
fn product_gradients(inputs: &mut Inputs) -> Call {
    let ([count, out, depth], tokens) = (inputs.size([4, 64, 128], [64, 1536, 2048]), inputs.size(80, 4096));
    let stack = inputs.floats([count, out, depth], 1.0, inputs.dtype).autodiff().require_grad();
    let weight = Weight::stack(Param::initialized(ParamId::new(), stack.clone()), inputs.dtype);
    let (x, ids) = (inputs.activations([tokens, depth]).autodiff().require_grad(), inputs.ids([tokens, 1], count));
    let upstream = inputs.activations([tokens, 1, out]);
    Box::new(move |ops| {
        let gradients = (ops.grouped_gemm(x.clone(), &weight, ids.clone())? * upstream.clone()).backward();
        let of_stack = stack.grad(&gradients).map(|stack| stack.flatten(0, 1));
        Ok(Tensor::cat(x.grad(&gradients).into_iter().chain(of_stack).collect(), 0))
    })
}

/// That of the route weights, through frozen experts.
fn expert_gradient(inputs: &mut Inputs) -> Call {
    let [count, width, hidden] = inputs.size([8, 64, 128], [64, 768, 2048]);
    let [gate_up, down] = [[count, 2 * width, hidden], [count, hidden, width]]
        .map(|shape| Weight::stack(inputs.weights(shape), inputs.dtype));
    let (layer, tokens) = (Experts::fused(gate_up, down), 10 * count);
    let [x, upstream] = [(); 2].map(|()| inputs.activations([tokens, hidden]));
    let weights = inputs.floats([tokens, 4], 1.0, DType::F32).autodiff().require_grad();
    let routes = Routes::new(inputs.ids([tokens, 4], count), weights.clone());
    Box::new(move |ops| {
        let gradients = (ops.experts(x.clone(), &layer, &routes)? * upstream.clone()).backward();
        Ok(weights.grad(&gradients).expect("the result depends on the route weights"))
    })
}

/// Two layers that take turns in the least cache, so that every expert crosses the link. A device that can have no cache
/// holds them itself.
fn cached_experts(inputs: &mut Inputs) -> Call {
    let [count, width, hidden] = inputs.size([4, 32, 64], [16, 768, 2048]);
    let mut layers = [(); 2].map(|()| {
        let [gate_up, down] = [[count, 2 * width, hidden], [count, hidden, width]]
            .map(|shape| Weight::stack(inputs.weights(shape), inputs.dtype));
        Experts::fused(gate_up, down)
    });
    let forms = layers.iter().map(Experts::forms).collect::<Result<Vec<_>>>().unwrap_or_default();
    if let Some(Ok(cache)) = SlotPlan::new(&forms, 0, u64::MAX).map(|plan| ExpertCache::new(plan, &inputs.device)) {
        layers = [0, 1].map(|index| layers[index].copied_to(&Device::flex()).cached(&cache, index));
    }
    let x = inputs.activations([count / 4, hidden]);
    let routes = Routes::new(inputs.ids([count / 4, 4], count), inputs.floats([count / 4, 4], 1.0, DType::F32));
    Box::new(move |ops| Ok(ops.experts(x.clone(), &layers[0], &routes)? + ops.experts(x.clone(), &layers[1], &routes)?))
}

/// An encoding, the bytes that it has for 256 weights, and where among them its F16 factors start, if it has any.
type Blocks = (Encoding, usize, Option<usize>);

/// Between them, these have codes of two parts, a table, and scales with and without minima.
const K_QUANTS: [Blocks; 3] =
    [(Encoding::Q4K, 144, Some(0)), (Encoding::Iq4Xs, 136, Some(0)), (Encoding::Q6K, 210, Some(208))];
const IQ3: [Blocks; 3] =
    [(Encoding::Iq3S, 110, Some(0)), (Encoding::Iq3Xxs, 98, Some(0)), (Encoding::Iq2S, 82, Some(0))];
const IQ2: [Blocks; 3] =
    [(Encoding::Iq2Xs, 74, Some(0)), (Encoding::Iq2Xxs, 66, Some(0)), (Encoding::Iq1S, 50, Some(0))];
const SMALL_FLOATS: [Blocks; 3] =
    [(Encoding::Iq1M, 56, None), (Encoding::Nvfp4, 144, None), (Encoding::Fp8 { group: 128 }, 256, None)];

/// A random matrix, whose values are neither huge nor all tiny.
fn packed_weight(inputs: &mut Inputs, (encoding, size, factors): Blocks, shape: [usize; 3]) -> Packed {
    let length = shape[2] / 256 * size;
    let mut bytes: Vec<u8> = (0..length + 63 * size).map(|_| inputs.rng.random()).collect();
    for block in bytes.chunks_mut(size) {
        match (factors, encoding) {
            // Near 2⁻¹⁴.
            (Some(first), _) => block.iter_mut().skip(first + 1).step_by(2).take(2).for_each(|high| *high = 4),
            // The top of its factor, which is then near 2⁻⁷.
            (None, Encoding::Iq1M) => block[55] = 0x20,
            // No E4M3 float is then NaN.
            (None, _) => block.iter_mut().for_each(|byte| *byte &= 0xbf),
        }
    }
    inputs.bytes += shape[1] * length;
    let row = |index: usize| &bytes[index % 64 * size..][..length];
    let packed = match encoding {
        Encoding::Fp8 { group } => Packed::from_fp8(group, shape, |index, codes, scales| {
            codes.copy_from_slice(row(index));
            scales.fill(0.05);
        }),
        Encoding::Nvfp4 => Packed::from_blocks(encoding, shape, row).and_then(|it| it.with_factors(|_| 0.05)),
        _ => Packed::from_blocks(encoding, shape, row),
    };
    packed.expect("whole blocks")
}

/// An MLP whose gate, up and down have these encodings.
fn packed(inputs: &mut Inputs, [gate, up, down]: [Blocks; 3], tokens: usize) -> Call {
    let [width, hidden] = inputs.size([256, 256], [32_768, 4096]);
    let [gate, up, down] = [(gate, [1, width, hidden]), (up, [1, width, hidden]), (down, [1, hidden, width])]
        .map(|(blocks, shape)| packed_weight(inputs, blocks, shape).into_weight(inputs.dtype, &inputs.device));
    let block = Experts::new(gate, up, down);
    // It is timed as `--dtype auto` runs it. The definition rounds where that does not, so it is checked without.
    let x = inputs.activations([tokens, hidden]);
    let relaxed = inputs.large;
    Box::new(move |ops| if relaxed { ops.relaxed() } else { ops }.mlp(x.clone(), &block))
}

fn embedding(inputs: &mut Inputs) -> Call {
    let [rows, width] = inputs.size([50, 128], [32_768, 4096]);
    let table = Weight::dense(inputs.weights([rows, width]), Layout::OutIn, inputs.dtype);
    let mut ids = Ids::new(&vec![0; rows], &inputs.device);
    let refreshed = ids.overwrite(&(0..rows as i32).rev().collect::<Vec<_>>());
    Box::new(move |ops| refreshed.clone().and_then(|()| ops.embedding(ids.tensor(), &table)))
}

fn router(inputs: &mut Inputs) -> Call {
    let logits = inputs.activations([inputs.size(9, 1 << 19), 256]);
    let checked = !inputs.large;
    Box::new(move |ops| {
        let routes = ops.route(logits.clone(), Router::top(8).grouped(8, 3).renormalized(true))?;
        // A wrong id and a wrong weight must both show.
        Ok(if checked { routes.weights() * routes.ids().cast(burn::tensor::FloatDType::F32) } else { routes.weights() })
    })
}

fn argmax(inputs: &mut Inputs) -> Call {
    let logits = inputs.activations(inputs.size([3, 1000], [1024, 131_072]));
    Box::new(move |ops| Ok(ops.argmax(logits.clone())?.float().unsqueeze()))
}

/// Sampling with the settings that Qwen3.5's model card recommends, a bias and a mask.
fn sampling(inputs: &mut Inputs) -> Call {
    let [rows, vocabulary] = inputs.size([3, 1000], [256, 131_072]);
    let logits = inputs.activations([rows, vocabulary]);
    let mut draw = Draw::default();
    draw.temperature = 1.0;
    draw.top_k = 20;
    draw.top_p = 0.95;
    draw.presence_penalty = 1.5;
    draw.logit_bias = &[(1, 2.0)];
    let mask = vec![0x7fff_fffe; vocabulary.div_ceil(32)];
    draw.mask = &mask;
    let mut draws = Draws::new(&vec![draw; rows], SAMPLING_STEPS, &inputs.device);
    Box::new(move |ops| Ok(ops.sample(logits.clone(), &mut draws)?.float().unsqueeze()))
}

fn norm(inputs: &mut Inputs) -> Call {
    let shape = [inputs.size(5, 32_768), 2048];
    let x = inputs.activations(shape);
    let branch = inputs.activations(shape);
    let gain = inputs.floats([2048], 2.0, DType::F32);
    Box::new(move |ops| Ok(ops.add_rms_norm(x.clone(), branch.clone(), 0.5, gain.clone(), 1e-6)?.1))
}

fn normed_linear(inputs: &mut Inputs) -> Call {
    let [out, depth] = inputs.size([136, 512], [131_072, 2048]);
    let [x, branch] = [(); 2].map(|()| inputs.activations([3, depth]));
    let norm = PreNorm::new(x, inputs.floats([depth], 2.0, DType::F32), 1e-6).after(branch, 0.5);
    let weight = Weight::dense(inputs.weights([out, depth]), Layout::OutIn, inputs.dtype);
    Box::new(move |ops| ops.normed_linears(norm.clone(), [&weight]).map(|(_, [result])| result))
}

fn attention(inputs: &mut Inputs, held_as: CacheType) -> Call {
    let [slots, kv_heads, context] = inputs.size([2, 1, 512], [8, 8, 16_384]);
    let (tokens, places) = inputs.places(slots, context - 1..context);
    let qkv = [4 * kv_heads, kv_heads, kv_heads].map(|heads| inputs.activations([tokens, heads, 128]));
    let mut cache = inputs.cache_of([slots, 2 * kv_heads, context, 128], held_as);
    let rotary = Rotary::new(&[0.3; 64], 1.0, context, &inputs.device);
    Box::new(move |ops| Ok(ops.attention(qkv.clone(), &mut cache, &places, &rotary, 0.3)?.flatten(1, 2)))
}

fn latent_attention(inputs: &mut Inputs) -> Call {
    let [slots, heads, context] = inputs.size([2, 2, 512], [16, 16, 16_384]);
    let (tokens, places) = inputs.places(slots, context - 1..context);
    let [q, key] = [heads, 1].map(|heads| inputs.activations([tokens, heads * 576]));
    let mut cache = inputs.cache([slots, 1, context, 576], inputs.dtype);
    let rotary = Rotary::new(&[0.3; 32], 1.0, context, &inputs.device);
    let norm = (inputs.floats([512], 2.0, DType::F32), 1e-6);
    Box::new(move |ops| {
        let parts = [ops.split_heads(q.clone(), [512, 64])?, ops.split_heads(key.clone(), [512, 64])?];
        Ok(ops.normed_latent_attention(parts, norm.clone(), &mut cache, &places, &rotary, 0.1)?.flatten(1, 2))
    })
}

fn convolution(inputs: &mut Inputs) -> Call {
    let (tokens, places) = inputs.places(4, 0..4096);
    let channels = inputs.size(64, 8192);
    let x = inputs.activations([tokens, channels]);
    let taps = inputs.floats([4, channels], 1.0, DType::F32);
    let mut state = inputs.cache([4, 1, 3, channels], inputs.dtype);
    Box::new(move |ops| ops.causal_conv(x.clone(), taps.clone(), &mut state, &places))
}

fn delta_rule(inputs: &mut Inputs, tokens_each: usize, relaxed: bool) -> Call {
    let [slots, heads] = inputs.size([2, 2], [128, 32]);
    let (tokens, places) = inputs.places(slots, 1..1 + tokens_each);
    let qkv = inputs.activations([tokens, 2 * heads * 128]);
    let gates = [(); 2].map(|()| inputs.activations([tokens, heads]));
    let rates = [-inputs.floats([heads], 1.0, DType::F32).abs(), inputs.floats([heads], 1.0, DType::F32)];
    let mut state = inputs.cache([slots, heads, 128, 128], DType::F32);
    Box::new(move |ops| {
        let ops = if relaxed { ops.relaxed() } else { ops };
        ops.delta_rule(qkv.clone(), gates.clone(), rates.clone(), KeySharing::Grouped, &mut state, &places)
    })
}

fn delta_net(inputs: &mut Inputs) -> Call {
    let [slots, heads, each] = inputs.size([1, 2, 3], [128, 32, 1]);
    let places: Vec<_> = (0..slots * each).map(|token| Place::new(token / each, 1 + token % each)).collect();
    let projections = [256 * heads, 128 * heads, heads, heads].map(|width| inputs.activations([places.len(), width]));
    let [rate, bias, gain] = [heads, heads, 128].map(|count| inputs.floats([count], 1.0, DType::F32));
    let taps = inputs.floats([4, 256 * heads], 1.0, DType::F32);
    let weights = DeltaNetWeights { taps, rate: -rate.abs(), bias, gain, epsilon: 1e-6, sharing: KeySharing::Grouped };
    let mut caches =
        [inputs.cache([slots, 1, 3, 256 * heads], inputs.dtype), inputs.cache([slots, heads, 128, 128], DType::F32)];
    let places = Places::new(&places, &inputs.device).expect("each slot's tokens are in order");
    Box::new(move |ops| ops.gated_delta_net(projections.clone(), weights.clone(), &mut caches, &places))
}

//! The backend extension: what a backend with native code implements.
//!
//! Arguments arrive validated and not empty. A weight's value dtype is that of the activations.
//! Expert ids and places are I32.

#![allow(clippy::too_many_arguments, reason = "the extension macro tracks only tensors that are arguments")]
#![allow(clippy::type_complexity, reason = "the extension macro returns only tuples of tensors")]
#![allow(clippy::large_enum_variant, reason = "the extension macro takes no boxes")]

#[cfg(feature = "gpu")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, ExtensionType, backend_extension};
#[cfg(feature = "gpu")]
use burn::tensor::{DType, Shape};

pub use crate::cache_layout::{CacheLayout, PassShape, Run};
use crate::packed::Packing;
use crate::store::CachedBlock;
use crate::{Encoding, KeySharing, Ops, Router, Schedule};

/// The output rows of a stored weight that an op reads.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub first: usize,
    pub count: usize,
    /// Whether the tensor's last two axes are `[in, out]`.
    pub transposed: bool,
}

impl Rows {
    /// Reorders a stored tensor's shape or strides as `[experts, out, in]`; a matrix gets `no_experts`.
    pub fn logical<T: Copy>(&self, axes: &[T], no_experts: T) -> [T; 3] {
        let [experts, rows, columns] = match *axes {
            [rows, columns] => [no_experts, rows, columns],
            [experts, rows, columns] => [experts, rows, columns],
            _ => unreachable!("a weight has rank 2 or 3"),
        };
        if self.transposed { [experts, columns, rows] } else { [experts, rows, columns] }
    }
}

/// A weight, and the rows of it that an op reads.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum Operand<B: Backend> {
    /// An unquantised weight of rank 2 or 3, in its stored dtype.
    Plain(FloatTensor<B>, Rows),
    Packed(IntTensor<B>, Rows, Packing),
    /// GGML's blocks as bytes, and the packing that they would take.
    Blocks(IntTensor<B>, Rows, Packing, Encoding),
}

/// The weights of a SwiGLU block, or of a layer of them.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub struct Block<B: Backend> {
    #[extension_type]
    pub gate: Operand<B>,
    #[extension_type]
    pub up: Operand<B>,
    #[extension_type]
    pub down: Operand<B>,
}

/// A layer's routed experts.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum Routed<B: Backend> {
    Resident(#[extension_type] Block<B>),
    /// On the host, behind a cache on the GPU.
    Cached(CachedBlock),
}

/// A layer's shared expert.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum Shared<B: Backend> {
    Absent,
    Plain(#[extension_type] Block<B>),
    Gated(#[extension_type] Block<B>, #[extension_type] Operand<B>),
}

impl<B: Backend> Shared<B> {
    /// The shared expert's weights and its gate's, each if the layer has it.
    pub fn into_parts(self) -> (Option<Block<B>>, Option<Operand<B>>) {
        match self {
            Self::Absent => (None, None),
            Self::Plain(block) => (Some(block), None),
            Self::Gated(block, gate) => (Some(block), Some(gate)),
        }
    }
}

/// The norms of query and key heads: their F32 gains, and epsilon.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum HeadNorms<B: Backend> {
    Neither,
    Both(FloatTensor<B>, FloatTensor<B>, f32),
}

/// The norm of a latent key: its F32 gain, and epsilon.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum LatentNorm<B: Backend> {
    Absent,
    Present(FloatTensor<B>, f32),
}

/// A weight that an op may be given.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum Further<B: Backend> {
    Absent,
    Present(#[extension_type] Operand<B>),
}

impl<B: Backend> Further<B> {
    pub fn into_option(self) -> Option<Operand<B>> {
        if let Self::Present(weight) = self { Some(weight) } else { None }
    }
}

/// A router's F32 selection bias.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum Bias<B: Backend> {
    Absent,
    Present(FloatTensor<B>),
}

impl<B: Backend> Bias<B> {
    pub fn into_option(self) -> Option<FloatTensor<B>> {
        if let Self::Present(bias) = self { Some(bias) } else { None }
    }
}

/// What an op does to its input first.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "gpu"))]
pub enum Prologue<B: Backend> {
    Absent,
    /// An RMS norm: its F32 gain, and epsilon.
    Norm(FloatTensor<B>, f32),
    /// The same, after adding a branch times a scale.
    AddNorm(FloatTensor<B>, f32, FloatTensor<B>, f32),
}

impl<B: MoeOps> Prologue<B> {
    /// Runs it by itself. Returns the sum, and what the op multiplies.
    pub fn run(self, x: FloatTensor<B>) -> (FloatTensor<B>, FloatTensor<B>) {
        match self {
            Self::Absent => (x.clone(), x),
            Self::Norm(gain, epsilon) => (x.clone(), B::rms_norm(x, gain, epsilon)),
            Self::AddNorm(gain, epsilon, branch, scale) => B::add_rms_norm(x, branch, gain, scale, epsilon),
        }
    }
}

/// For Fusion, the shape and dtype of `x` times a weight of this width.
#[cfg(feature = "gpu")]
fn product(x: &TensorSpec, out: usize) -> TensorSpec {
    TensorSpec::new(Shape::new([x.shape[0], out]), x.dtype)
}

/// For Fusion, the shapes and dtypes of expert ids (I32) and route weights (F32), each `[tokens, top_k]`.
#[cfg(feature = "gpu")]
fn routes(tokens: usize, router: &Router) -> [TensorSpec; 2] {
    [DType::I32, DType::F32].map(|dtype| TensorSpec::new(Shape::new([tokens, router.top_k]), dtype))
}

/// Tokens that the delta rule and attention take together in prefill.
pub const DELTA_CHUNK: usize = 16;
/// The mean tokens in a run from which a GPU's chunked delta rule is worth its extra kernel.
pub const CHUNKED_FROM: usize = 8;

/// The settings of grouped-query or latent attention.
#[derive(Clone, Copy, Debug)]
pub struct Attend {
    pub cache: CacheLayout,
    pub pass: PassShape,
    pub pairs: usize,
    pub scale: f32,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "the CPU attends in F32"))]
    pub relaxed: bool,
}

/// The settings of the delta rule.
#[derive(Clone, Copy, Debug)]
pub struct Delta {
    pub state: [usize; 4],
    pub key_heads: usize,
    pub sharing: KeySharing,
    pub pass: PassShape,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "the CPU has one schedule"))]
    pub schedule: Option<Schedule>,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "the CPU computes in F32"))]
    pub relaxed: bool,
}

/// The settings of a Gated DeltaNet layer.
#[derive(Clone, Copy, Debug)]
pub struct DeltaLayer {
    pub rule: Delta,
    /// The convolution's taps, less one.
    pub window: usize,
    pub epsilon: f32,
}

/// What a strided copy moves: `count` pieces of `length` elements, and on each side the first one's start and the step
/// to the next.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub count: usize,
    pub length: usize,
    pub from: [usize; 2],
    pub to: [usize; 2],
}

impl Region {
    /// Each piece's start in the source and in the target.
    pub fn starts(self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.count).map(move |piece| [self.from, self.to].map(|[start, step]| start + piece * step))
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Fusion: cfg(feature = "gpu"))]
pub trait MoeOps: Backend {
    // `out` is the width of the result, for Fusion.

    #[fusion(dtype = x, shape = Shape::new([x[0], *out]))]
    fn linear(x: FloatTensor<Self>, #[extension_type] weight: Operand<Self>, out: usize, ops: Ops)
    -> FloatTensor<Self>;

    /// Up to four dense layers on one input. Returns the prologue's sum, and then their results. The macro takes no
    /// lists, so that sum also stands in for the results of absent weights, whose `outs` are its width.
    #[fusion(meta = |x, _, _, _, _, _, outs, _| {
        let [a, b, c, d] = outs.map(|out| product(x, out));
        (x.clone(), a, b, c, d)
    })]
    fn linears(
        x: FloatTensor<Self>,
        #[extension_type] prologue: Prologue<Self>,
        #[extension_type] a: Operand<Self>,
        #[extension_type] b: Further<Self>,
        #[extension_type] c: Further<Self>,
        #[extension_type] d: Further<Self>,
        outs: [usize; 4],
        ops: Ops,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = x, shape = Shape::new([x[0], *out]))]
    fn mlp(x: FloatTensor<Self>, #[extension_type] block: Block<Self>, out: usize, ops: Ops) -> FloatTensor<Self>;

    #[fusion(dtype = x, shape = Shape::new([ids[0], ids[1], *out]))]
    fn grouped_gemm(
        x: FloatTensor<Self>,
        #[extension_type] weight: Operand<Self>,
        ids: IntTensor<Self>,
        out: usize,
        ops: Ops,
    ) -> FloatTensor<Self>;

    /// The weighted sum of each token's routed experts, `[tokens, out]`. Route weights are F32.
    #[fusion(dtype = x, shape = Shape::new([x[0], *out]))]
    fn experts(
        x: FloatTensor<Self>,
        #[extension_type] experts: Routed<Self>,
        ids: IntTensor<Self>,
        route_weights: FloatTensor<Self>,
        out: usize,
        on_input: bool,
        ops: Ops,
    ) -> FloatTensor<Self>;

    /// [`grouped_gemm`](Self::grouped_gemm) of a row for each route, and then the weighted sum of each token's routes.
    #[fusion(dtype = x, shape = Shape::new([ids[0], *out]))]
    fn combined_gemm(
        x: FloatTensor<Self>,
        #[extension_type] weight: Operand<Self>,
        ids: IntTensor<Self>,
        route_weights: FloatTensor<Self>,
        out: usize,
        ops: Ops,
    ) -> FloatTensor<Self>;

    /// `silu(gate) · up`, where each row of `x` is a gate and then an up.
    #[fusion(dtype = x, shape = Shape::new([x[0], x[1] / 2]))]
    fn swiglu(x: FloatTensor<Self>) -> FloatTensor<Self>;

    /// For `weights · swiglu(x)`, with an F32 weight for each row and the gradient `upstream`: the gradient of `x`, the
    /// value itself, and the gradient of the weights.
    #[fusion(meta = |x, upstream, weights| (x.clone(), upstream.clone(), weights.clone()))]
    fn swiglu_backward(
        x: FloatTensor<Self>,
        upstream: FloatTensor<Self>,
        weights: FloatTensor<Self>,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    // In the next two, `upstream` and the input each have a row for each token or for each route.

    /// The gradient of a grouped GEMM's input, which has this `shape`.
    #[fusion(dtype = upstream, shape = Shape::new(*shape))]
    fn input_gradient(
        upstream: FloatTensor<Self>,
        #[extension_type] weight: Operand<Self>,
        ids: IntTensor<Self>,
        shape: [usize; 2],
    ) -> FloatTensor<Self>;

    /// The gradient of its weight, as `[experts, out, in]` in the `stored` dtype.
    #[fusion(dtype = *stored, shape = Shape::new([*experts, upstream[1], x[1]]))]
    fn weight_gradient(
        upstream: FloatTensor<Self>,
        x: FloatTensor<Self>,
        ids: IntTensor<Self>,
        experts: usize,
        stored: burn::tensor::DType,
    ) -> FloatTensor<Self>;

    /// A whole MoE block. Returns the prologue's sum, the `[tokens, out]` result, and `[tokens, top_k]` expert ids and
    /// route weights.
    #[fusion(meta = |x, _, _, _, _, _, router, out, _| {
        let [ids, weights] = routes(x.shape[0], router);
        (x.clone(), product(x, *out), ids, weights)
    })]
    fn sparse_block(
        x: FloatTensor<Self>,
        #[extension_type] prologue: Prologue<Self>,
        #[extension_type] scorer: Operand<Self>,
        #[extension_type] bias: Bias<Self>,
        #[extension_type] experts: Routed<Self>,
        #[extension_type] shared: Shared<Self>,
        router: Router,
        out: usize,
        ops: Ops,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = DType::I32, shape = Shape::new([logits[0]]))]
    fn argmax(logits: FloatTensor<Self>) -> IntTensor<Self>;

    /// Samples a token from each row of `logits`. Returns the I32 ids, and the [table of draws](crate::sampling::table)
    /// with them written into its own buffer.
    #[fusion(meta = |logits, table, _| (TensorSpec::new(Shape::new([logits.shape[0]]), DType::I32), table.clone()))]
    fn sample(logits: FloatTensor<Self>, table: IntTensor<Self>, step: usize) -> (IntTensor<Self>, IntTensor<Self>);

    /// The rows of `table` at `ids`, which are I32 or I64, as `[tokens, out]` in `value_dtype`.
    #[fusion(dtype = *value_dtype, shape = Shape::new([ids[0], *out]))]
    fn embedding(
        ids: IntTensor<Self>,
        #[extension_type] table: Operand<Self>,
        out: usize,
        value_dtype: burn::tensor::DType,
    ) -> FloatTensor<Self>;

    /// Top-k routing. Returns I32 expert ids and F32 route weights, each `[tokens, top_k]`.
    #[fusion(meta = |logits, _, router| <(_, _)>::from(routes(logits.shape[0], router)))]
    fn route(
        logits: FloatTensor<Self>,
        #[extension_type] bias: Bias<Self>,
        router: Router,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// The RMS norm of each row of `x`. `gain` is F32.
    #[fusion(dtype = x, shape = x)]
    fn rms_norm(x: FloatTensor<Self>, gain: FloatTensor<Self>, epsilon: f32) -> FloatTensor<Self>;

    #[fusion(dtype = x, shape = x)]
    fn gated_rms_norm(
        x: FloatTensor<Self>,
        gate: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        epsilon: f32,
    ) -> FloatTensor<Self>;

    /// Returns `x + branch_scale · branch`, and the RMS norm of that sum.
    #[fusion(meta = |x, _, _, _, _| (x.clone(), x.clone()))]
    fn add_rms_norm(
        x: FloatTensor<Self>,
        branch: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        branch_scale: f32,
        epsilon: f32,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// If `flat`, the first part is `[tokens·heads, width]`.
    #[fusion(meta = |x, widths, flat| {
        let [tokens, heads] = [x.shape[0], x.shape[1] / (widths[0] + widths[1])];
        let first = if *flat { Shape::new([tokens * heads, widths[0]]) } else { Shape::new([tokens, heads, widths[0]]) };
        (TensorSpec::new(first, x.dtype), TensorSpec::new(Shape::new([tokens, heads, widths[1]]), x.dtype))
    })]
    fn split_heads(x: FloatTensor<Self>, widths: [usize; 2], flat: bool) -> (FloatTensor<Self>, FloatTensor<Self>);

    // The next four return their result and their cache, which is flat and is written in its own buffer.

    #[fusion(meta = |q, _, _, _, cache, _, _, _| (q.clone(), cache.clone()))]
    fn attention(
        q: FloatTensor<Self>,
        k: FloatTensor<Self>,
        v: FloatTensor<Self>,
        #[extension_type] norms: HeadNorms<Self>,
        cache: FloatTensor<Self>,
        places: IntTensor<Self>,
        turns: FloatTensor<Self>,
        call: Attend,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    #[fusion(meta = |q, _, _, _, _, cache, _, _, _| (q.clone(), cache.clone()))]
    fn latent_attention(
        q: FloatTensor<Self>,
        q_rotated: FloatTensor<Self>,
        k: FloatTensor<Self>,
        k_rotated: FloatTensor<Self>,
        #[extension_type] norm: LatentNorm<Self>,
        cache: FloatTensor<Self>,
        places: IntTensor<Self>,
        turns: FloatTensor<Self>,
        call: Attend,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// A causal convolution of each channel, then SiLU. `taps` are F32 `[n, channels]`, flattened.
    #[fusion(meta = |x, _, state, _, _, _| (x.clone(), state.clone()))]
    fn causal_conv(
        x: FloatTensor<Self>,
        taps: FloatTensor<Self>,
        state: FloatTensor<Self>,
        places: IntTensor<Self>,
        dims: [usize; 4],
        pass: PassShape,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// The gated delta rule. `rate` and `bias` are F32 `[heads]`.
    #[fusion(meta = |qkv, _, _, _, _, state, _, call| {
        (TensorSpec::new(Shape::new([qkv.shape[0], call.state[1] * call.state[2]]), qkv.dtype), state.clone())
    })]
    fn delta_rule(
        qkv: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        rate: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        state: FloatTensor<Self>,
        places: IntTensor<Self>,
        call: Delta,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// [`causal_conv`](Self::causal_conv), [`delta_rule`](Self::delta_rule) and a gated norm of each head, for runs of
    /// at most [`Places::LONGEST_TENTATIVE`](crate::Places::LONGEST_TENTATIVE) tokens. Returns the result and both caches.
    #[fusion(meta = |_, z, _, _, _, _, _, _, window, memory, _, _| (z.clone(), window.clone(), memory.clone()))]
    fn delta_net(
        qkv: FloatTensor<Self>,
        z: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        taps: FloatTensor<Self>,
        rate: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        window: FloatTensor<Self>,
        memory: FloatTensor<Self>,
        places: IntTensor<Self>,
        call: DeltaLayer,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// Returns `target`, with a region of `source` written into its own buffer. Both are flat.
    #[fusion(dtype = target, shape = target)]
    fn copy(target: FloatTensor<Self>, source: FloatTensor<Self>, region: Region) -> FloatTensor<Self>;

    /// [`copy`](Self::copy) from one part of `target` to another, which it does not overlap.
    #[fusion(dtype = target, shape = target)]
    fn copy_within(target: FloatTensor<Self>, region: Region) -> FloatTensor<Self>;

    /// Returns `target`, starting with the values of `source`.
    #[fusion(dtype = target, shape = target)]
    fn overwrite(target: IntTensor<Self>, source: IntTensor<Self>) -> IntTensor<Self>;
}

//! CubeCL kernels.
//!
//! A matrix product is a *schedule* (`gemm::direct`, `gemm::tiled`), a *decoder* (`decode`) and an
//! *epilogue* (`gemm::Epilogue`). Model sizes are compile-time constants of a kernel; token counts are not.
//!
//! Kernels are launched without bounds checks. Each guards its own indices, and each launch says why
//! they are in range.

#![allow(clippy::too_many_arguments, reason = "a kernel's buffers and dtypes are separate arguments")]
#![allow(clippy::collapsible_if, reason = "a compile-time condition cannot be joined to a run-time one")]
#![allow(
    clippy::needless_range_loop,
    clippy::manual_is_multiple_of,
    reason = "kernels have no iterators, and few methods"
)]

pub mod ahead;
mod argmax;
mod attention;
pub mod buffers;
mod conv;
mod cooperative;
mod copy;
mod cores;
mod decode;
mod delta;
pub mod devices;
mod early;
mod embedding;
mod gemm;
mod hardware;
mod intrinsics;
mod launch;
mod layers;
mod lowering;
mod norm;
mod places;
mod rounding;
mod router;
mod sample;
mod split;
mod staging;
pub mod store;
mod stored;
mod sums;
mod swiglu;
mod unpack;
mod warpgroups;

use burn::backend::{DispatchDevice, TensorMetadata};
use burn::tensor::{DType, Device};
use burn_cubecl::ops::reshape;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};

use crate::extension::{
    Attend, Bias, Block, Delta, DeltaLayer, Further, HeadNorms, LatentNorm, MoeOps, Operand, PassShape, Prologue,
    Region, Routed, Shared,
};
use crate::{Ops, Router};
use attention::Past;
use gemm::{Epilogue, Routing};
pub use hardware::supports;
use stored::Stored;

/// CubeCL's device, if `device` is one.
pub fn cube_device(device: &Device) -> Option<CubeDevice> {
    let device = device.clone().without_autodiff();
    let DispatchDevice::Cube(device) = device.as_dispatch() else { return None };
    Some(device.clone())
}

impl MoeOps for CubeBackend {
    fn linear(x: CubeTensor, weight: Operand<Self>, _: usize, ops: Ops) -> CubeTensor {
        layers::plain(&Routing::dense(&x, ops), &x, weight, ops).launch()
    }

    fn linears(
        x: CubeTensor,
        prologue: Prologue<Self>,
        a: Operand<Self>,
        b: Further<Self>,
        c: Further<Self>,
        d: Further<Self>,
        _: [usize; 4],
        ops: Ops,
    ) -> (CubeTensor, CubeTensor, CubeTensor, CubeTensor, CubeTensor) {
        let weights = [a].into_iter().chain([b, c, d].into_iter().filter_map(Further::into_option));
        let (sum, results) = layers::linears(x, prologue, weights, ops);
        let mut results = results.into_iter();
        let mut next = || results.next().unwrap_or_else(|| sum.clone());
        (sum.clone(), next(), next(), next(), next())
    }

    fn mlp(x: CubeTensor, block: Block<Self>, _: usize, ops: Ops) -> CubeTensor {
        layers::mlp(x, block, ops)
    }

    fn grouped_gemm(x: CubeTensor, weight: Operand<Self>, ids: CubeTensor, out: usize, ops: Ops) -> CubeTensor {
        let [tokens, top_k] = ids.shape().dims();
        let weight = Stored::weight(weight, ops.relaxed);
        let routing = Routing::routed(&x, ids, weight.experts, ops);
        reshape(routing.product(x, vec![weight], Epilogue::Plain).launch(), [tokens, top_k, out].into())
    }

    fn experts(
        x: CubeTensor,
        experts: Routed<Self>,
        ids: CubeTensor,
        route_weights: CubeTensor,
        _: usize,
        on_input: bool,
        ops: Ops,
    ) -> CubeTensor {
        layers::experts(x, experts, [ids, route_weights], on_input, ops)
    }

    fn combined_gemm(
        x: CubeTensor,
        weight: Operand<Self>,
        ids: CubeTensor,
        route_weights: CubeTensor,
        _: usize,
        ops: Ops,
    ) -> CubeTensor {
        let weight = Stored::weight(weight, ops.relaxed);
        let routing = Routing::routed(&x, ids, weight.experts, ops);
        routing.product(x, vec![weight], Epilogue::Combine).weighted(Some(route_weights)).launch()
    }

    fn swiglu(x: CubeTensor) -> CubeTensor {
        swiglu::forward(x)
    }

    fn swiglu_backward(
        x: CubeTensor,
        upstream: CubeTensor,
        weights: CubeTensor,
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        swiglu::backward(x, upstream, weights)
    }

    fn input_gradient(upstream: CubeTensor, weight: Operand<Self>, ids: CubeTensor, shape: [usize; 2]) -> CubeTensor {
        let sums_routes = shape[0] == ids.shape()[0];
        gemm::backward::input_gradient(upstream, Stored::weight(weight, false), ids, sums_routes)
    }

    fn weight_gradient(
        upstream: CubeTensor,
        x: CubeTensor,
        ids: CubeTensor,
        experts: usize,
        stored: DType,
    ) -> CubeTensor {
        gemm::backward::weight_gradient(upstream, x, ids, experts, stored)
    }

    fn sparse_block(
        x: CubeTensor,
        prologue: Prologue<Self>,
        scorer: Operand<Self>,
        bias: Bias<Self>,
        experts: Routed<Self>,
        shared: Shared<Self>,
        router: Router,
        _: usize,
        ops: Ops,
    ) -> (CubeTensor, CubeTensor, CubeTensor, CubeTensor) {
        layers::sparse_block(x, prologue, (scorer, bias.into_option(), router), experts, shared, ops)
    }

    fn argmax(logits: CubeTensor) -> CubeTensor {
        argmax::launch(logits)
    }

    fn sample(logits: CubeTensor, table: CubeTensor, step: usize) -> (CubeTensor, CubeTensor) {
        (sample::launch(logits, &table, step), table)
    }

    fn embedding(ids: CubeTensor, table: Operand<Self>, _: usize, value_dtype: DType) -> CubeTensor {
        embedding::launch(&Stored::weight(table, false), ids, value_dtype)
    }

    fn route(logits: CubeTensor, bias: Bias<Self>, router: Router) -> (CubeTensor, CubeTensor) {
        let choice = router::Choice::new(logits, bias.into_option(), router);
        choice.launch();
        (choice.ids, choice.weights)
    }

    fn rms_norm(x: CubeTensor, gain: CubeTensor, epsilon: f32) -> CubeTensor {
        norm::launch(x, None, None, gain, epsilon).1
    }

    fn gated_rms_norm(x: CubeTensor, gate: CubeTensor, gain: CubeTensor, epsilon: f32) -> CubeTensor {
        norm::launch(x, None, Some(gate), gain, epsilon).1
    }

    fn add_rms_norm(
        x: CubeTensor,
        branch: CubeTensor,
        gain: CubeTensor,
        branch_scale: f32,
        epsilon: f32,
    ) -> (CubeTensor, CubeTensor) {
        norm::launch(x, Some((branch, branch_scale)), None, gain, epsilon)
    }

    fn split_heads(x: CubeTensor, widths: [usize; 2], flat: bool) -> (CubeTensor, CubeTensor) {
        split::split_heads(x, widths, flat)
    }

    fn attention(
        q: CubeTensor,
        k: CubeTensor,
        v: CubeTensor,
        norms: HeadNorms<Self>,
        cache: CubeTensor,
        places: CubeTensor,
        turns: CubeTensor,
        call: Attend,
    ) -> (CubeTensor, CubeTensor) {
        Past { cache, places, turns, call }.grouped([q, k, v], norms)
    }

    fn latent_attention(
        q: CubeTensor,
        q_rotated: CubeTensor,
        k: CubeTensor,
        k_rotated: CubeTensor,
        norm: LatentNorm<Self>,
        cache: CubeTensor,
        places: CubeTensor,
        turns: CubeTensor,
        call: Attend,
    ) -> (CubeTensor, CubeTensor) {
        Past { cache, places, turns, call }.latent([q, q_rotated], [k, k_rotated], norm)
    }

    fn causal_conv(
        x: CubeTensor,
        taps: CubeTensor,
        state: CubeTensor,
        places: CubeTensor,
        dims: [usize; 4],
        pass: PassShape,
    ) -> (CubeTensor, CubeTensor) {
        (conv::launch(x, taps, &state, &places, dims, pass.tokens), state)
    }

    fn delta_rule(
        qkv: CubeTensor,
        a: CubeTensor,
        b: CubeTensor,
        rate: CubeTensor,
        bias: CubeTensor,
        state: CubeTensor,
        places: CubeTensor,
        call: Delta,
    ) -> (CubeTensor, CubeTensor) {
        (delta::launch(qkv, [a, b, rate, bias], &state, &places, call), state)
    }

    fn delta_net(
        qkv: CubeTensor,
        z: CubeTensor,
        a: CubeTensor,
        b: CubeTensor,
        taps: CubeTensor,
        rate: CubeTensor,
        bias: CubeTensor,
        gain: CubeTensor,
        window: CubeTensor,
        memory: CubeTensor,
        places: CubeTensor,
        call: DeltaLayer,
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let out = delta::fused::launch([qkv, z, a, b], [taps, rate, bias, gain], [&window, &memory], &places, call);
        (out, window, memory)
    }

    fn copy(target: CubeTensor, source: CubeTensor, region: Region) -> CubeTensor {
        copy::launch(target, Some(&source), region)
    }

    fn copy_within(target: CubeTensor, region: Region) -> CubeTensor {
        copy::launch(target, None, region)
    }

    fn overwrite(target: CubeTensor, source: CubeTensor) -> CubeTensor {
        let region = Region { count: source.shape()[0], length: 1, from: [0, 1], to: [0, 1] };
        copy::launch(target, Some(&source), region)
    }
}

//! Threaded SIMD code for the Flex backend.
//!
//! Activations are held as F32 between the steps of an op, rounded where the contract says so.
//! The instruction set (AVX2, AVX-512 or NEON) is chosen at run time, from one source.

mod attention;
mod backward;
mod decode;
mod gemm;
mod grid;
#[cfg(target_arch = "x86_64")]
mod int16;
mod matrix;
mod product;
mod recurrent;
mod rows;
mod scales;
mod simd;
mod stack;
mod streams;
mod tensor;
mod threads;
mod unpack;

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Shape, TensorData};
use burn_flex::{Flex, FlexTensor};
use rayon::prelude::*;

use crate::extension::{
    Attend, Bias, Block, Delta, DeltaLayer, Further, HeadNorms, LatentNorm, MoeOps, Operand, PassShape, Prologue,
    Region, Routed, Shared,
};
use crate::{Ops, Router};
use gemm::Routing;
use stack::{Activations, Stack};
use tensor::{floats, integers, store, store_at};

fn linears(x: &FlexTensor, weights: impl IntoIterator<Item = Operand<Flex>>, ops: Ops) -> Vec<FlexTensor> {
    let tokens = x.shape()[0];
    let dtype = x.dtype();
    let values = floats(x);
    let x = Activations::new(&values, ops);
    let product = |weight| {
        let weight = Stack::new(weight, dtype);
        store(gemm::project(&x, &weight, &Routing::dense(tokens), None), [tokens, weight.rows.count], dtype)
    };
    weights.into_iter().map(product).collect()
}

impl MoeOps for Flex {
    fn linear(x: FlexTensor, weight: Operand<Self>, _: usize, ops: Ops) -> FlexTensor {
        linears(&x, [weight], ops).remove(0)
    }

    fn linears(
        x: FlexTensor,
        prologue: Prologue<Self>,
        a: Operand<Self>,
        b: Further<Self>,
        c: Further<Self>,
        d: Further<Self>,
        _: [usize; 4],
        ops: Ops,
    ) -> (FlexTensor, FlexTensor, FlexTensor, FlexTensor, FlexTensor) {
        let weights = [a].into_iter().chain([b, c, d].into_iter().filter_map(Further::into_option));
        let (sum, x) = prologue.run(x);
        let mut results = linears(&x, weights, ops).into_iter();
        let mut next = || results.next().unwrap_or_else(|| sum.clone());
        (sum.clone(), next(), next(), next(), next())
    }

    fn mlp(x: FlexTensor, Block { gate, up, down }: Block<Self>, out: usize, ops: Ops) -> FlexTensor {
        let tokens = x.shape()[0];
        let dtype = x.dtype();
        let [gate, up, down] = [gate, up, down].map(|weight| Stack::new(weight, dtype));
        let routing = Routing::dense(tokens);
        let inner = gemm::swiglu(&Activations::new(&floats(&x), ops), &gate, &up, &routing, None);
        store(gemm::project(&Activations::new(&inner, ops), &down, &routing, None), [tokens, out], dtype)
    }

    fn grouped_gemm(x: FlexTensor, weight: Operand<Self>, ids: FlexTensor, out: usize, ops: Ops) -> FlexTensor {
        let [tokens, top_k] = ids.shape().dims();
        let dtype = x.dtype();
        let weight = Stack::new(weight, dtype);
        let routing = Routing::sorted(&integers(ids), weight.experts);
        let values = gemm::project(&Activations::new(&floats(&x), ops), &weight, &routing, None);
        store(values, [tokens, top_k, out], dtype)
    }

    fn experts(
        x: FlexTensor,
        experts: Routed<Self>,
        ids: FlexTensor,
        route_weights: FlexTensor,
        out: usize,
        on_input: bool,
        ops: Ops,
    ) -> FlexTensor {
        let [tokens, top_k] = ids.shape().dims();
        let dtype = x.dtype();
        let Routed::Resident(Block { gate, up, down }) = experts else { unreachable!("only a GPU has a cache") };
        let [gate, up, down] = [gate, up, down].map(|weight| Stack::new(weight, dtype));
        let routing = Routing::sorted(&integers(ids), down.experts);
        let weights = floats(&route_weights);
        let inner =
            gemm::swiglu(&Activations::new(&floats(&x), ops), &gate, &up, &routing, on_input.then_some(&weights));
        let results = gemm::project(&Activations::new(&inner, ops), &down, &routing, (!on_input).then_some(&weights));
        store(gemm::combine(&results, top_k, out), [tokens, out], dtype)
    }

    fn combined_gemm(
        x: FlexTensor,
        weight: Operand<Self>,
        ids: FlexTensor,
        route_weights: FlexTensor,
        out: usize,
        ops: Ops,
    ) -> FlexTensor {
        let [tokens, top_k] = ids.shape().dims();
        let weight = Stack::new(weight, x.dtype());
        let routing = Routing::sorted(&integers(ids), weight.experts);
        let results =
            gemm::project(&Activations::new(&floats(&x), ops), &weight, &routing, Some(&floats(&route_weights)));
        store(gemm::combine(&results, top_k, out), [tokens, out], x.dtype())
    }

    fn swiglu(x: FlexTensor) -> FlexTensor {
        let (rows, width, dtype) = (x.shape()[0], x.shape()[1] / 2, x.dtype());
        let mut out = crate::pages::zeroed(rows * width);
        out.par_chunks_mut(width).zip(floats(&x).par_chunks(2 * width)).with_min_len(64).for_each(|(out, x)| {
            out.copy_from_slice(&x[..width]);
            simd::swiglu(out, &x[width..], 1.0, dtype);
        });
        store(out, [rows, width], dtype)
    }

    fn swiglu_backward(
        x: FlexTensor,
        upstream: FlexTensor,
        weights: FlexTensor,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let [of_x, weighted, of_weights] = backward::swiglu(&floats(&x), &floats(&upstream), &floats(&weights));
        let like = |values, tensor: FlexTensor| store(values, tensor.shape(), tensor.dtype());
        (like(of_x, x), like(weighted, upstream), like(of_weights, weights))
    }

    fn input_gradient(upstream: FlexTensor, weight: Operand<Self>, ids: FlexTensor, shape: [usize; 2]) -> FlexTensor {
        let weight = Stack::new(weight, upstream.dtype());
        let routing = Routing::sorted(&integers(ids), weight.experts);
        let rows = backward::input_gradient(&floats(&upstream), &weight, &routing);
        let summed = routing.routes / shape[0];
        store(if summed > 1 { gemm::combine(&rows, summed, shape[1]) } else { rows }, shape, upstream.dtype())
    }

    fn weight_gradient(
        upstream: FlexTensor,
        x: FlexTensor,
        ids: FlexTensor,
        experts: usize,
        stored: DType,
    ) -> FlexTensor {
        let [rows, depth] = [upstream.shape()[1], x.shape()[1]];
        let routing = Routing::sorted(&integers(ids), experts);
        let values = backward::weight_gradient(&floats(&upstream), &floats(&x), [rows, depth], &routing);
        store(values, [experts, rows, depth], stored)
    }

    fn sparse_block(
        x: FlexTensor,
        prologue: Prologue<Self>,
        scorer: Operand<Self>,
        bias: Bias<Self>,
        experts: Routed<Self>,
        shared: Shared<Self>,
        router: Router,
        out: usize,
        ops: Ops,
    ) -> (FlexTensor, FlexTensor, FlexTensor, FlexTensor) {
        let (stream, x) = prologue.run(x);
        let (ids, weights) = Self::route(linears(&x, [scorer], ops).remove(0), bias, router);
        let routed = Self::experts(x.clone(), experts, ids.clone(), weights.clone(), out, false, ops);
        let (Some(block), gate) = shared.into_parts() else { return (stream, routed, ids, weights) };
        let mut sum = floats(&Self::mlp(x.clone(), block, out, ops)).into_owned();
        if let Some(gate) = gate {
            for (row, logit) in sum.chunks_mut(out).zip(floats(&Self::linear(x.clone(), gate, 1, ops)).iter()) {
                simd::scale(row, 1.0 / (1.0 + (-logit).exp()), x.dtype());
            }
        }
        simd::add_scaled(&mut sum, &floats(&routed), 1.0);
        (stream, store(sum, routed.shape(), x.dtype()), ids, weights)
    }

    fn argmax(logits: FlexTensor) -> FlexTensor {
        let [rows, width] = logits.shape().dims();
        FlexTensor::from_data(TensorData::new(rows::argmax(&floats(&logits), width), [rows]))
    }

    fn sample(logits: FlexTensor, table: FlexTensor, step: usize) -> (FlexTensor, FlexTensor) {
        let mut table = integers(table);
        let ids = crate::sampling::table::sample(&floats(&logits), logits.shape()[1], &mut table, step);
        [ids, table].map(|values| FlexTensor::from_data(TensorData::from(values.as_slice()))).into()
    }

    fn embedding(ids: FlexTensor, table: Operand<Self>, out: usize, value_dtype: DType) -> FlexTensor {
        let table = Stack::new(table, value_dtype);
        let ids = integers::<i64>(ids);
        let mut values = vec![0.0; ids.len() * out];
        values.par_chunks_mut(out).zip(&ids).with_min_len(16).for_each(|(row, &id)| {
            if (0..table.rows.count as i64).contains(&id) {
                table.read_row(id as usize, row);
            }
        });
        store(values, [ids.len(), out], value_dtype)
    }

    fn route(logits: FlexTensor, bias: Bias<Self>, router: Router) -> (FlexTensor, FlexTensor) {
        let [tokens, experts] = logits.shape().dims();
        let bias = bias.into_option().map(|bias| floats(&bias).into_owned());
        let (ids, weights) = rows::route(&floats(&logits), bias.as_deref(), experts, router);
        let shape = [tokens, router.top_k];
        (FlexTensor::from_data(TensorData::new(ids, shape)), store(weights, shape, DType::F32))
    }

    fn rms_norm(x: FlexTensor, gain: FlexTensor, epsilon: f32) -> FlexTensor {
        store(rows::rms_norm(&floats(&x), &floats(&gain), epsilon), x.shape(), x.dtype())
    }

    fn gated_rms_norm(x: FlexTensor, gate: FlexTensor, gain: FlexTensor, epsilon: f32) -> FlexTensor {
        let gated = rows::gated_rms_norm(&floats(&x), &floats(&gate), &floats(&gain), epsilon, x.dtype());
        store(gated, gate.shape(), gate.dtype())
    }

    fn add_rms_norm(
        x: FlexTensor,
        branch: FlexTensor,
        gain: FlexTensor,
        branch_scale: f32,
        epsilon: f32,
    ) -> (FlexTensor, FlexTensor) {
        let mut sum = floats(&x).into_owned();
        simd::add_scaled(&mut sum, &floats(&branch), branch_scale);
        let sum = store(sum, x.shape(), x.dtype());
        (sum.clone(), Self::rms_norm(sum, gain, epsilon))
    }

    fn split_heads(x: FlexTensor, [first, second]: [usize; 2], flat: bool) -> (FlexTensor, FlexTensor) {
        let [tokens, width] = x.shape().dims();
        let (values, heads) = (floats(&x), width / (first + second));
        let part = |start: usize, length: usize, shape: Shape| {
            let heads: Vec<_> = values.chunks(first + second).map(|head| &head[start..start + length]).collect();
            store(heads.concat(), shape, x.dtype())
        };
        let shape = if flat { [tokens * heads, first].into() } else { [tokens, heads, first].into() };
        (part(0, first, shape), part(first, second, [tokens, heads, second].into()))
    }

    fn attention(
        q: FlexTensor,
        k: FlexTensor,
        v: FlexTensor,
        norms: HeadNorms<Self>,
        mut cache: FlexTensor,
        places: FlexTensor,
        turns: FlexTensor,
        call: Attend,
    ) -> (FlexTensor, FlexTensor) {
        let [q, k] = match norms {
            HeadNorms::Both(query, key, epsilon) => {
                [Self::rms_norm(q, query, epsilon), Self::rms_norm(k, key, epsilon)]
            }
            HeadNorms::Neither => [q, k],
        };
        (attention::Pass::new(call, places, &floats(&turns)).grouped([q, k, v], &mut cache), cache)
    }

    fn latent_attention(
        q: FlexTensor,
        q_rotated: FlexTensor,
        k: FlexTensor,
        k_rotated: FlexTensor,
        norm: LatentNorm<Self>,
        mut cache: FlexTensor,
        places: FlexTensor,
        turns: FlexTensor,
        call: Attend,
    ) -> (FlexTensor, FlexTensor) {
        let k = match norm {
            LatentNorm::Present(gain, epsilon) => Self::rms_norm(k, gain, epsilon),
            LatentNorm::Absent => k,
        };
        (attention::Pass::new(call, places, &floats(&turns)).latent([q, q_rotated], [k, k_rotated], &mut cache), cache)
    }

    fn causal_conv(
        x: FlexTensor,
        taps: FlexTensor,
        mut state: FlexTensor,
        places: FlexTensor,
        dims: [usize; 4],
        pass: PassShape,
    ) -> (FlexTensor, FlexTensor) {
        let runs = pass.recurrent_runs(&integers(places), dims[0]);
        let out = recurrent::causal_conv(&floats(&x), &floats(&taps), &mut state, &runs, dims[3]);
        (store(out, x.shape(), x.dtype()), state)
    }

    fn delta_rule(
        qkv: FlexTensor,
        a: FlexTensor,
        b: FlexTensor,
        rate: FlexTensor,
        bias: FlexTensor,
        mut state: FlexTensor,
        places: FlexTensor,
        call: Delta,
    ) -> (FlexTensor, FlexTensor) {
        let runs = call.pass.recurrent_runs(&integers(places), call.state[0]);
        let inputs = recurrent::DeltaInputs {
            qkv: &floats(&qkv),
            a: &floats(&a),
            b: &floats(&b),
            rate: &floats(&rate),
            bias: &floats(&bias),
        };
        let out = recurrent::delta_rule(&inputs, &mut state, &runs, call);
        (store(out, [call.pass.tokens, call.state[1] * call.state[2]], qkv.dtype()), state)
    }

    fn delta_net(
        qkv: FlexTensor,
        z: FlexTensor,
        a: FlexTensor,
        b: FlexTensor,
        taps: FlexTensor,
        rate: FlexTensor,
        bias: FlexTensor,
        gain: FlexTensor,
        window: FlexTensor,
        memory: FlexTensor,
        places: FlexTensor,
        call: DeltaLayer,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let dims = [call.rule.state[0], 1, call.window, qkv.shape()[1]];
        let (qkv, window) = Self::causal_conv(qkv, taps, window, places.clone(), dims, call.rule.pass);
        let (recalled, memory) = Self::delta_rule(qkv, a, b, rate, bias, memory, places, call.rule);
        // The CPU's norm takes rows as wide as the gain, whatever the shape.
        (Self::gated_rms_norm(recalled, z, gain, call.epsilon), window, memory)
    }

    fn copy(mut target: FlexTensor, source: FlexTensor, region: Region) -> FlexTensor {
        for [from, to] in region.starts() {
            store_at(&mut target, to, &floats(&tensor::window(&source, from, region.length)));
        }
        target
    }

    fn copy_within(mut target: FlexTensor, region: Region) -> FlexTensor {
        for [from, to] in region.starts() {
            let values = floats(&tensor::window(&target, from, region.length)).into_owned();
            store_at(&mut target, to, &values);
        }
        target
    }

    fn overwrite(mut target: FlexTensor, source: FlexTensor) -> FlexTensor {
        let source = integers::<i32>(source);
        target.storage_mut()[..source.len()].copy_from_slice(&source);
        target
    }
}

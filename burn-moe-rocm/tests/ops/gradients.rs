//! The backward pass: products against F64 loops, and a whole layer against PyTorch.

use burn::module::{Module, Param};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::DType::{self, F16, F32};
use burn::tensor::{Device, Gradients, Tensor};
use burn_moe_rocm::nn::MoeConfig;
use burn_moe_rocm::{Experts, Layout, Lora, Routes, Weight};
use safetensors::SafeTensors;

use crate::reference::{Call, Layer, dot, round};
use crate::samples::{encodings, sample};
use crate::support::{On, Random, values};

/// From `tools/make_gradient_fixtures.py`.
const LAYER: &[u8] = include_bytes!("../data/layer.safetensors");

fn leaf<const D: usize>(on: &On, values: &[f64], shape: [usize; D], dtype: DType) -> Tensor<D> {
    on.tensor(values, shape, dtype).autodiff().require_grad()
}

fn param<const D: usize>(leaf: &Tensor<D>) -> Param<Tensor<D>> {
    Param::initialized(Default::default(), leaf.clone())
}

fn backward<const D: usize>(on: &On, result: Tensor<D>, upstream: &[f64]) -> Gradients {
    let upstream = on.tensor(upstream, result.dims(), result.dtype());
    (result * upstream).cast(F32).sum().backward()
}

/// The gradients of a grouped product's input and of its `[experts, out, in]` weight.
fn of_product(x: &[f64], weight: &[f64], ids: &[i64], upstream: &[f64], depth: usize) -> [Vec<f64>; 2] {
    let (top_k, out) = (ids.len() / (x.len() / depth), upstream.len() / ids.len());
    let (mut of_x, mut of_weight) = (vec![0.0; x.len()], vec![0.0; weight.len()]);
    for (route, &id) in ids.iter().enumerate().filter(|(_, id)| (0..(weight.len() / out / depth) as i64).contains(id)) {
        for (row, column) in (0..out).flat_map(|row| (0..depth).map(move |column| (row, column))) {
            let (input, stored) = (route / top_k * depth + column, (id as usize * out + row) * depth + column);
            of_x[input] += upstream[route * out + row] * weight[stored];
            of_weight[stored] += upstream[route * out + row] * x[input];
        }
    }
    [of_x, of_weight]
}

fn check_product(on: &On, shape @ [experts, out, depth]: [usize; 3], [tokens, top_k]: [usize; 2], dtypes: [DType; 2]) {
    let (mut random, [stored, dtype]) = (Random::new(60), dtypes);
    let (x, weight) = (random.floats(tokens * depth, 1.0, dtype), random.floats(experts * out * depth, 1.0, dtype));
    // The last expert gets no route, and some routes no expert.
    let ids: Vec<i64> = random.below(tokens * top_k, experts).into_iter().map(|id| id - 1).collect();
    let upstream = random.floats(ids.len() * out, 1.0, dtype);
    let run = || {
        let (input, stack) = (leaf(on, &x, [tokens, depth], dtype), leaf(on, &weight, shape, stored));
        let ids = on.ids(&ids, [tokens, top_k], DType::I32);
        let result = on.ops.grouped_gemm(input.clone(), &Weight::stack(param(&stack), dtype), ids).unwrap();
        let gradients = backward(on, result, &upstream);
        (input.grad(&gradients).unwrap(), stack.grad(&gradients).unwrap())
    };
    let ((of_x, of_weight), expected) = (run(), of_product(&x, &weight, &ids, &upstream, depth));
    let case = format!("{shape:?}, {tokens} tokens, {dtypes:?}");
    assert!(of_weight.dtype() == stored && values(run().1) == values(of_weight.clone()), "{case}");
    on.assert_close(of_x, &expected[0], &case);
    on.assert_close(of_weight.cast(dtype), &expected[1], &case);
}

fn a_grouped_product_has_the_gradients_of_its_definition(on: &On) {
    let half = on.half();
    for dtypes in [[F32, F32], [half, half], [F32, F16]] {
        check_product(on, [4, 72, 136], [50, 3], dtypes);
    }
    // Rows that no vector load suits, and those that Hopper's instructions take, with short sums and long ones.
    check_product(on, [3, 5, 19], [7, 1], [half, half]);
    check_product(on, [3, 192, 320], [70, 2], [half, half]);
    check_product(on, [2, 64, 64], [600, 2], [half, half]);
}

fn a_dense_weight_gets_its_gradient_in_its_own_layout(on: &On) {
    let (mut random, dtype, [tokens, out, depth]) = (Random::new(61), on.half(), [9, 24, 40]);
    let [x, weight, upstream] =
        [tokens * depth, out * depth, tokens * out].map(|count| random.floats(count, 1.0, dtype));
    let [of_x, of_weight] = of_product(&x, &weight, &[0; 9], &upstream, depth);
    let transposed =
        |values: &[f64]| (0..out * depth).map(|at| values[at % out * depth + at / out]).collect::<Vec<_>>();
    for (layout, shape, stored, expected) in [
        (Layout::OutIn, [out, depth], weight.clone(), of_weight.clone()),
        (Layout::InOut, [depth, out], transposed(&weight), transposed(&of_weight)),
    ] {
        let (input, matrix) = (leaf(on, &x, [tokens, depth], dtype), leaf(on, &stored, shape, dtype));
        let result = on.ops.linear(input.clone(), &Weight::dense(param(&matrix), layout, dtype)).unwrap();
        let gradients = backward(on, result, &upstream);
        on.assert_close(input.grad(&gradients).unwrap(), &of_x, "input");
        on.assert_close(matrix.grad(&gradients).unwrap(), &expected, "weight");
    }
}

fn gradients_pass_through_every_packed_encoding(on: &On) {
    for (index, encoding) in encodings().into_iter().enumerate() {
        let (mut random, dtype, ids) = (Random::new(62), [on.half(), F32][index % 2], [1, 0, 1, 1, -1, 0]);
        let (packed, weight) = sample(encoding, [2, 40, 256], &mut random);
        let weight: Vec<f64> = weight.into_iter().map(|value| round(value, dtype)).collect();
        let (x, upstream) = (random.floats(3 * 256, 1.0, dtype), random.floats(6 * 40, 1.0, dtype));
        let (input, stack) = (leaf(on, &x, [3, 256], dtype), packed.into_weight(dtype, &on.device));
        let result = on.ops.grouped_gemm(input.clone(), &stack, on.ids(&ids, [3, 2], DType::I32)).unwrap();
        let found = input.grad(&backward(on, result, &upstream)).unwrap();
        on.assert_close(found, &of_product(&x, &weight, &ids, &upstream, 256)[0], &encoding.to_string());
    }
}

/// Central differences of the reference, for weights on either side.
fn route_weights_and_the_input_get_their_gradients(on: &On) {
    let (mut random, ids) = (Random::new(63), [0, 2, 1, -1, 2, 2]);
    let layer: Layer = random.layer([3, 8, 16], F32);
    let (inputs, upstream) = ([48, 6].map(|count| random.floats(count, 1.0, F32)), random.floats(48, 1.0, F32));
    for on_input in [false, true] {
        let leaves = [leaf(on, &inputs[0], [3, 16], F32), leaf(on, &inputs[1], [3, 2], F32)];
        let routes = Routes::new(on.ids(&ids, [3, 2], DType::I32), leaves[1].clone());
        let routes = if on_input { routes.weighted_on_input() } else { routes };
        let result = on.ops.experts(leaves[0].clone(), &on.experts(&layer, [F32; 2]), &routes).unwrap();
        let gradients = backward(on, result, &upstream);
        for (which, leaf) in leaves.iter().enumerate() {
            let loss = |at: usize, step: f64| {
                let mut moved = inputs.clone();
                moved[which][at] += step;
                dot(&layer.forward(Call { on_input, ..Call::new(&moved[0], &ids, &moved[1], DType::F64) }), &upstream)
            };
            let expected: Vec<f64> =
                (0..inputs[which].len()).map(|at| (loss(at, 1e-6) - loss(at, -1e-6)) / 2e-6).collect();
            on.assert_close(leaf.grad(&gradients).unwrap(), &expected, &format!("input {which}, {on_input}"));
        }
    }
}

fn stored(name: &str) -> (Vec<f64>, Vec<usize>) {
    let view = SafeTensors::deserialize(LAYER).unwrap().tensor(name).unwrap();
    (view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect(), view.shape().to_vec())
}

fn a_layer_has_pytorchs_gradients(on: &On) {
    fn read<const D: usize>(on: &On, name: &str) -> Tensor<D> {
        let (values, shape) = stored(name);
        leaf(on, &values, shape.try_into().unwrap(), F32)
    }

    let names = ["x", "gate_up", "down", "shared_gate_up", "shared_down"];
    for kind in ["softmax", "sigmoid"] {
        let (leaves, scorer) = (names.map(|name| read::<3>(on, name)), read::<2>(on, "scorer"));
        let experts = |at: usize| {
            Experts::fused(Weight::stack(param(&leaves[at]), F32), Weight::stack(param(&leaves[at + 1]), F32))
        };
        let mut layer = MoeConfig::new(24, 16, 6, 2).with_sigmoid(kind == "sigmoid").init(&on.device);
        layer.scorer = Weight::dense(param(&scorer), Layout::OutIn, F32);
        (layer.experts, layer.shared, layer.ops) = (experts(1), Some(experts(3)), on.ops);
        layer.selection_bias = layer.selection_bias.map(|_| param(&read(on, "bias")));

        let output = layer.forward(leaves[0].clone()).unwrap();
        let expected = |name: &str| stored(&format!("{kind}.{name}")).0;
        on.assert_close(output.hidden.clone(), &expected("out"), kind);
        on.assert_close(output.load_balancing_loss(), &expected("balance"), kind);
        let loss = output.load_balancing_loss() * 10.0 + (output.hidden * read(on, "upstream")).sum();
        let gradients = loss.backward();
        on.assert_close(scorer.grad(&gradients).unwrap(), &expected("scorer"), kind);
        for (name, leaf) in names.into_iter().zip(&leaves) {
            on.assert_close(leaf.grad(&gradients).unwrap(), &expected(name), &format!("{kind}, {name}"));
        }
    }
}

tests!(unscheduled for
    a_grouped_product_has_the_gradients_of_its_definition,
    a_dense_weight_gets_its_gradient_in_its_own_layout,
    gradients_pass_through_every_packed_encoding,
    route_weights_and_the_input_get_their_gradients,
    a_layer_has_pytorchs_gradients,
);

#[test]
fn a_narrow_weight_keeps_small_updates() {
    let on = On::cpu_native();
    let mut weight = on.dense(&[1.0; 8], [1, 8], Layout::OutIn, [DType::BF16, F32]).train();
    let sum = |weight: &Weight| on.ops.linear(on.tensor(&[1.0; 8], [1, 8], F32), weight).unwrap().sum();
    let mut optimiser = SgdConfig::new().init();
    for _ in 0..10 {
        let gradients = GradientsParams::from_grads(sum(&weight).backward(), &weight);
        weight = optimiser.step(1e-4, weight, gradients);
    }
    on.assert_close(sum(&weight.valid()), &[8.0 * 0.999], "ten steps");
}

#[test]
fn a_new_layer_is_counted_shown_and_checks_its_adapters() {
    let device = Device::flex();
    let layer = MoeConfig::new(24, 16, 6, 2).with_d_shared(Some(8)).init(&device);
    assert_eq!(layer.to_string(), "Moe {d_model: 24, num_experts: 6, top_k: 2, params: 7632}");
    let error = layer.scorer.with_lora(Lora::init([1, 7, 24], 2, 1.0, &device)).unwrap_err().to_string();
    assert!(error.contains("does not fit the rows 0..7 of [1, 6, 24]"), "{error}");
}

#[test]
fn selected_experts_and_rows_keep_their_packed_values() {
    for encoding in encodings() {
        for (shape, size) in [([3, 16, 256], 16), ([1, 16, 256], 1)] {
            let (packed, expected) = sample(encoding, shape, &mut Random::new(64));
            let weight = packed.into_weight(F32, &Device::flex());
            let selected = if size > 1 { weight.select_experts(&[2, 0]) } else { weight.select_rows(&[2, 0]) };
            let found = (0..2 * size).flat_map(selected.unwrap().rows().unwrap()).map(f64::from);
            assert!(
                found.eq([2, 0].iter().flat_map(|at| &expected[at * size * 256..][..size * 256]).copied()),
                "{encoding}"
            );
        }
    }
}

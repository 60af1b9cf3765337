//! Relaxed ops in F32, which is how a model runs on Vulkan by default. There they multiply on cooperative matrices,
//! whose operands are F16.

use burn::tensor::DType::{BF16, F32};
use burn_moe_rocm::{Cache, Encoding, Experts, Layout, Rotary};

use crate::reference::{self, Call, Layer};
use crate::samples::{layers, sample};
use crate::support::{On, Random, prompt, values};
use crate::{attention, experts, linear};

fn relaxed(on: &On) -> On {
    On { device: on.device.clone(), ops: on.ops.relaxed(), may_round_f32: true }
}

fn dense_products_match(on: &On) {
    linear::check(&relaxed(on), [139, 136, 140], Layout::OutIn, [BF16, F32]);
    linear::check(&relaxed(on), [37, 257, 255], Layout::InOut, [F32, F32]);
}

/// Each layer has more routes than one square. Lavapipe takes many minutes to compile these.
fn packed_layers_match(on: &On) {
    let on = relaxed(on);
    for [gate, up, down] in layers().into_iter().chain([[Encoding::Q4K, Encoding::Q4K, Encoding::Q6K]]) {
        let (mut random, shape @ [count, width, hidden]) = (Random::new(48), [2, 256, 256]);
        let stacks = [(gate, shape), (up, shape), (down, [count, hidden, width])];
        let [gate, up, down] = stacks.map(|(encoding, shape)| sample(encoding, shape, &mut random));
        let [first, second, third] = [gate.0, up.0, down.0].map(|packed| packed.into_weight(F32, &on.device));
        let layer = Layer { shape, gate: gate.1, up: up.1, down: down.1 };
        let x = random.floats(13 * hidden, 0.1, F32);
        let (ids, weights) = (random.below(39, count), random.floats(39, 1.0, F32));
        let call = Call::new(&x, &ids, &weights, F32);
        let found = experts::run(&on, &Experts::new(first, second, third), hidden, call);
        on.assert_close(found, &layer.forward(call), "relaxed");
    }
}

/// F16 holds nothing above 65,504, and loses bits below 6e-5.
fn each_row_keeps_its_precision_however_large_or_small(on: &On) {
    let (on, mut random) = (relaxed(on), Random::new(49));
    let (sizes, weight) = ([1e30, 1e-30, 0.0, 7e4, 1.0], random.floats(24 * 64, 1.0, BF16));
    let x: Vec<f64> =
        sizes.iter().flat_map(|size| random.floats(64, 1.0, F32).into_iter().map(move |it| it * size)).collect();
    let dense = on.dense(&weight, [24, 64], Layout::OutIn, [BF16, F32]);
    let found = on.ops.linear(on.tensor(&x, [sizes.len(), 64], F32), &dense).unwrap();
    for (row, expected) in reference::linear(&x, &weight, 64, F32).chunks(24).enumerate() {
        on.assert_close(found.clone().narrow(0, row, 1), expected, &format!("a row near {:e}", sizes[row]));
    }
}

tests!([| gpu_tiled] for dense_products_match, packed_layers_match, each_row_keeps_its_precision_however_large_or_small);

fn attention_matches(on: &On) {
    let case =
        |heads, kv_heads, width, context| attention::Case { heads, kv_heads, width, pairs: 16, context, dtype: F32 };
    let passes = [[prompt(1, 0..19), prompt(0, 0..3)].concat(), prompt(1, 19..40)];
    attention::check(&relaxed(on), case(8, 1, 256, 40), &passes);
    let paged = attention::Storage { page_size: Some(8), held_as: Some(burn_moe_rocm::CacheType::Q8_0) };
    attention::check_stored(&relaxed(on), case(3, 3, 64, 48), paged, &passes);
    attention::check(&relaxed(on), case(2, 1, 32, 1024), &[prompt(0, 0..300)]);
}

/// Scaling keys up and queries down changes no score, and scaling values scales the result.
fn attention_takes_keys_and_values_beyond_f16(on: &On) {
    let (large, mut random) = (2f64.powi(30), Random::new(50));
    let inputs = [(); 3].map(|()| random.floats(20 * 32, 1.5, F32));
    let attend = |on: &On, factors: [f64; 3]| {
        let qkv = [0, 1, 2].map(|nth| on.tensor(&inputs[nth], [20, 1, 32], F32) * factors[nth]);
        let mut cache = Cache::new([1, 2, 20, 32], F32, &on.device);
        let rotary = Rotary::new(&[0.5; 16], 1.0, 20, &on.device);
        on.ops.attention(qkv, &mut cache, &on.places(&prompt(0, 0..20)), &rotary, 0.25).unwrap()
    };
    let expected = values(attend(&On::cpu_composable(), [1.0; 3]) * large);
    relaxed(on).assert_close(attend(&relaxed(on), [1.0 / large, large, large]), &expected, "large keys and values");
}

tests!([| gpu_native] for attention_matches, attention_takes_keys_and_values_beyond_f16);

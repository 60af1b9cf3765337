//! Packed weights, in every op that takes a weight.

use burn::tensor::DType::{self, BF16, F16, F32};
use burn_moe_rocm::{Encoding, Experts, Integers, Packed};

use crate::experts::run;
use crate::reference::{self, Call, Layer, round};
use crate::samples::{encodings, layers, sample};
use crate::support::{On, Random, values};

#[test]
fn the_host_decoder_gives_the_exact_values() {
    for encoding in encodings() {
        let (packed, expected) = sample(encoding, [2, 16, 768], &mut Random::new(40));
        assert!(packed.expand().iter::<f64>().eq(expected), "{encoding}");
    }
}

#[test]
fn a_grid_type_takes_at_most_a_tenth_more_than_in_its_file() {
    for encoding in Encoding::BLOCKS.iter().copied().filter(|it| it.to_string().starts_with("IQ")) {
        // In shorter rows, padding takes IQ1_S to 1.12.
        for depth in [1024, 2048].into_iter().filter(|&depth| depth > 1024 || encoding != Encoding::Iq1S) {
            let row = crate::samples::blocks(encoding, [1, 1, depth], &mut Random::new(1)).0.len() as u64;
            assert!(encoding.bytes([256, 512, depth]).unwrap() * 10 <= 256 * 512 * row * 11, "{encoding}, {depth}");
        }
    }
}

fn lookup_gives_the_exact_values(on: &On) {
    for (index, encoding) in encodings().into_iter().enumerate() {
        let (dtype, (packed, table)) =
            ([F32, on.half(), F32, F16][index % 4], sample(encoding, [1, 24, 512], &mut Random::new(41)));
        let ids: Vec<i64> = (-1..25).rev().collect();
        let found = on.ops.embedding(on.ids(&ids, [26], DType::I32), &packed.into_weight(dtype, &on.device)).unwrap();
        let rows = table.chunks(512).rev().flatten().map(|&value| round(value, dtype));
        assert!(
            values(found).into_iter().eq([0.0; 512].into_iter().chain(rows).chain([0.0; 512])),
            "{encoding}, {dtype:?}"
        );
    }
}

tests!(unscheduled for lookup_gives_the_exact_values);

fn every_encoding_serves_experts(on: &On) {
    // Unique ids, a repeated one, and one with no expert.
    let (ids, weights) = ([2, 0, 1, 1, -1, 2], [0.5, 0.25, 0.75, 1.0, 1.0, 0.125]);
    for (index, encodings) in layers().into_iter().enumerate() {
        let (mut random, dtype) =
            (Random::new(42), if index % 3 == 0 && index % 4 != 0 || on.half() != BF16 { F32 } else { BF16 });
        let [gate, up, down] = encodings.map(|encoding| sample(encoding, [3, 256, 256], &mut random));
        let [first, second, third] = [gate.0, up.0, down.0].map(|packed| packed.into_weight(dtype, &on.device));
        let (experts, layer) =
            (Experts::new(first, second, third), Layer { shape: [3, 256, 256], gate: gate.1, up: up.1, down: down.1 });
        let x = random.floats(3 * 256, 0.1, dtype);
        for on_input in [false, true] {
            let call = Call { on_input, ..Call::new(&x, &ids, &weights, dtype) };
            on.assert_close(
                run(on, &experts, 256, call),
                &layer.forward(call),
                &format!("{encodings:?}, {dtype:?}, {on_input}"),
            );
        }
    }
}

/// DeepSeek-V2-Lite's rows are no multiple of 256, and one of them none of 128.
fn rows_may_end_inside_a_group_or_a_slice(on: &On) {
    let integers = Encoding::Integers(Integers::new(4, 128, F16));
    for (encoding, [tokens, out, depth]) in
        [(integers, [1, 5, 10944]), (Encoding::Q5_0, [2, 37, 1408]), (Encoding::Q8_0, [70, 137, 96])]
    {
        let mut random = Random::new(43);
        let ((packed, weight), x) =
            (sample(encoding, [1, out, depth], &mut random), random.floats(tokens * depth, 1.0, BF16));
        let found = on.ops.linear(on.tensor(&x, [tokens, depth], BF16), &packed.into_weight(BF16, &on.device)).unwrap();
        on.assert_close(found, &reference::linear(&x, &weight, depth, BF16), &encoding.to_string());
    }
}

fn gate_and_up_may_be_fused_or_one_of_them_plain(on: &On) {
    let (mut random, shape) = (Random::new(44), [2, 32, 64]);
    let (mut layer, x) = (random.layer(shape, BF16), random.floats(2 * 64, 0.2, BF16));
    let (down, call) = (on.stack(&layer.down, [2, 64, 32], [BF16, BF16]), Call::new(&x, &[1, 0], &[1.0, 0.5], BF16));

    let (gate, (up, values)) = (on.stack(&layer.gate, shape, [BF16, BF16]), sample(Encoding::Q4_0, shape, &mut random));
    layer.up = values;
    let mixed = Experts::new(gate, up.into_weight(BF16, &on.device), down.clone());
    on.assert_close(run(on, &mixed, 64, call), &layer.forward(call), "a plain gate");

    let (both, values) = sample(Encoding::Q4_0, [2, 64, 64], &mut random);
    [layer.gate, layer.up] =
        [0, 1].map(|half| values.chunks(32 * 64).skip(half).step_by(2).flatten().copied().collect());
    on.assert_close(
        run(on, &Experts::fused(both.into_weight(BF16, &on.device), down), 64, call),
        &layer.forward(call),
        "fused",
    );
}

/// An input of 1 and -1 against two weights that BF16 cannot tell apart.
fn values_are_rounded_before_they_are_multiplied(on: &On) {
    let packed = Packed::from_integers(Integers::new(8, 32, F32), [1, 1, 64], &[], |_, row| {
        row.codes.fill(129);
        row.scales.copy_from_slice(&[1.0, 1.001]);
    });
    let x: Vec<f64> = (0..64).map(|column| if column < 32 { 1.0 } else { -1.0 }).collect();
    assert_eq!(
        values(on.ops.linear(on.tensor(&x, [1, 64], BF16), &packed.unwrap().into_weight(BF16, &on.device)).unwrap()),
        [0.0]
    );
}

tests!(everywhere for
    every_encoding_serves_experts,
    rows_may_end_inside_a_group_or_a_slice,
    gate_and_up_may_be_fused_or_one_of_them_plain,
    values_are_rounded_before_they_are_multiplied,
);

#[test]
fn what_cannot_be_packed_is_refused_with_the_reason() {
    let blocks = |encoding, depth| Packed::from_blocks(encoding, [1, 1, depth], |_| [0; 18]);
    let integers = |format, groups| Packed::from_integers(format, [1, 1, 32], groups, |_, _| ());
    let cases = [
        (blocks(Encoding::Q4K, 1408), "rows that are a multiple of 256"),
        (blocks(Encoding::Q4_0, 64), "has 18 bytes, not 36"),
        (blocks(Encoding::F16, 32), "is not packed"),
        (blocks(Encoding::Integers(Integers::new(4, 32, F16)), 32), "has no blocks"),
        (integers(Integers::new(3, 32, F16), &[]), "4 or 8 bits"),
        (integers(Integers::new(4, 16, F16), &[]), "groups that are a multiple of 32"),
        (integers(Integers::new(4, 32, F16).shuffled(true), &[1; 32]), "each below 1"),
    ];
    for (result, reason) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

/// Inputs that are all positive are the worst case for a sum that has an offset taken out of it.
fn relaxed_products_are_nearer_than_one_rounding_to_bf16(on: &On) {
    for encoding in encodings() {
        let mut random = Random::new(45);
        let (packed, weight) = sample(encoding, [1, 8, 512], &mut random);
        let x: Vec<f64> = random.floats(512, 1.0, BF16).iter().map(|value| value.abs()).collect();
        let found = on.ops.relaxed().linear(on.tensor(&x, [1, 512], F32), &packed.into_weight(F32, &on.device));
        let expected = reference::linear(&x, &weight, 512, F32);
        let limit = expected.iter().fold(0.0, |most, value| value.abs().max(most)) / 512.0;
        for (found, expected) in values(found.unwrap()).into_iter().zip(expected) {
            assert!((found - expected).abs() < limit, "{encoding}: {found}, not {expected} ± {limit}");
        }
    }
}

/// Each layer has more routes than one square, and rows that end inside a slice.
fn relaxed_layers_match(on: &On) {
    let on = On { ops: on.ops.relaxed(), device: on.device.clone(), ..*on };
    let layers = [
        ([Encoding::Q4K, Encoding::Q2K, Encoding::Q8_0], [2, 96, 256], 3),
        ([Encoding::Mxfp4, Encoding::Q5_1, Encoding::Q6K], [2, 256, 160], 1),
        ([Encoding::Nvfp4, Encoding::Iq3Xxs, Encoding::Fp8 { group: 32 }], [2, 96, 256], 1),
    ];
    for ([gate, up, down], shape @ [experts, width, hidden], top_k) in layers {
        let mut random = Random::new(46);
        let stacks = [(gate, shape), (up, shape), (down, [experts, hidden, width])];
        let [gate, up, down] = stacks.map(|(encoding, shape)| sample(encoding, shape, &mut random));
        let [first, second, third] = [gate.0, up.0, down.0].map(|packed| packed.into_weight(BF16, &on.device));
        let layer = Layer { shape, gate: gate.1, up: up.1, down: down.1 };
        let x = random.floats(39 / top_k * hidden, 0.1, BF16);
        let (ids, weights) = (random.below(39, experts), random.floats(39, 1.0, F32));
        let call = Call::new(&x, &ids, &weights, BF16);
        on.assert_close(run(&on, &Experts::new(first, second, third), hidden, call), &layer.forward(call), "relaxed");
    }
}

fn relaxed_products_keep_nan_and_zero(on: &On) {
    let weight = sample(Encoding::Q4_1, [1, 3, 64], &mut Random::new(47)).0.into_weight(BF16, &on.device);
    let mut x = [0.0; 128];
    x[100] = f64::NAN;
    let found = values(on.ops.relaxed().linear(on.tensor(&x, [2, 64], BF16), &weight).unwrap());
    assert!(found[..3] == [0.0; 3] && found[3..].iter().all(|value| value.is_nan()), "{found:?}");
}

tests!(natively for relaxed_layers_match, relaxed_products_keep_nan_and_zero);
tests!([cpu_native | gpu_direct] for relaxed_products_are_nearer_than_one_rounding_to_bf16);

fn a_scale_that_is_nan_stays_nan(on: &On) {
    let packed = Packed::from_blocks(Encoding::Q4_0, [1, 1, 32], |_| [0xff; 18]).unwrap();
    let found = on.ops.embedding(on.ids(&[0], [1], DType::I32), &packed.into_weight(BF16, &on.device));
    assert!(values(found.unwrap()).iter().all(|value| value.is_nan()));
}

tests!(unscheduled for a_scale_that_is_nan_stays_nan);

/// Few tokens split the depth among workgroups. On Hopper, many take `wgmma`, whose last tile here is a quarter full.
fn dense_tiles_of_any_height_match(on: &On) {
    let (mut random, dtype) = (Random::new(70), on.half());
    let all = if std::env::var_os("AMD_INTERPRETER_TARGET").is_some() { vec![Encoding::Q4K] } else { encodings() };
    for encoding in all {
        let (packed, weight) = sample(encoding, [1, 136, 1024], &mut random);
        let packed = packed.into_weight(dtype, &on.device);
        for (tokens, ops) in [(9, on.ops), (150, on.ops.relaxed())] {
            let x = random.floats(tokens * 1024, 0.1, dtype);
            let found = ops.linear(on.tensor(&x, [tokens, 1024], dtype), &packed).unwrap();
            on.assert_close(
                found,
                &crate::reference::linear(&x, &weight, 1024, dtype),
                &format!("{encoding}, {tokens} tokens"),
            );
        }
    }
}

/// Experts with from one to four quarters of a tall tile, and one with two tiles.
fn tall_tiles_of_experts_match(on: &On) {
    let (mut random, shape @ [count, width, hidden], dtype) = (Random::new(71), [5, 256, 256], on.half());
    let stacks = [(Encoding::Q4K, shape), (Encoding::Q8_0, shape), (Encoding::Q6K, [count, hidden, width])];
    let [gate, up, down] = stacks.map(|(encoding, shape)| sample(encoding, shape, &mut random));
    let [first, second, third] = [gate.0, up.0, down.0].map(|packed| packed.into_weight(dtype, &on.device));
    let layer = Layer { shape, gate: gate.1, up: up.1, down: down.1 };
    let ids: Vec<i64> = (0..).zip([3, 40, 90, 125, 132]).flat_map(|(id, routes)| vec![id; routes]).collect();
    let (x, weights) = (random.floats(ids.len() / 2 * hidden, 0.1, dtype), random.floats(ids.len(), 1.0, F32));
    let call = Call::new(&x, &ids, &weights, dtype);
    let found = crate::experts::run(on, &Experts::new(first, second, third), hidden, call);
    on.assert_close(found, &layer.forward(call), "tall tiles");
}

tests!([| gpu_tiled] for dense_tiles_of_any_height_match, tall_tiles_of_experts_match);

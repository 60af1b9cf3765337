//! Cases that need a real GPU, for its speed or for tens of gigabytes.

use burn::module::{Module, Param};
use burn::tensor::DType::{self, BF16, F32};
use burn::tensor::{Distribution, Tensor};
use burn_moe_rocm::{Experts, Layout, Weight};

use crate::attention::{self, Case, Storage};
use crate::experts::run;
use crate::reference::{self, Call, Layer};
use crate::samples::{encodings, sample};
use crate::support::{On, Random, prompt, values};

fn the_last_expert_lies_past_32_bits(on: &On) {
    let mut random = Random::new(21);
    let (rows, x) = (random.floats(8 * 4096, 1.0, BF16), random.floats(4096, 1.0, BF16));
    let stack = Tensor::<3>::zeros([513, 2048, 4096], (&on.device, BF16));
    let stack = stack.slice_assign([512..513, 2040..2048, 0..4096], on.tensor(&rows, [1, 8, 4096], BF16));
    let weight = Weight::stack(Param::from_tensor(stack), BF16);
    let found = on.ops.grouped_gemm(on.tensor(&x, [1, 4096], BF16), &weight, on.ids(&[0, 512], [1, 2], DType::I32));
    let expected = [vec![0.0; 2048 + 2040], reference::linear(&x, &rows, 4096, BF16)].concat();
    on.assert_close(found.unwrap(), &expected, "the last expert");
    drop(weight);
    on.device.memory_cleanup();
}

/// Several stages of positions, with as many heads for each key as make whole warpgroups on Hopper.
fn long_prompts_attend_at_published_widths(on: &On) {
    let passes = [[prompt(1, 0..140), prompt(0, 0..5)].concat(), prompt(1, 140..161), vec![(0, 5), (1, 161)]];
    let storage = Storage { page_size: Some(32), held_as: None };
    for (heads, kv_heads, width, dtype) in [(8, 1, 128, BF16), (4, 1, 256, BF16), (8, 2, 64, DType::F16)] {
        attention::check_stored(on, Case { heads, kv_heads, width, pairs: 32, context: 192, dtype }, storage, &passes);
    }
}

fn long_prompts_attend_in_the_latent_space(on: &On) {
    let storage = Storage { page_size: Some(32), held_as: None };
    attention::check_latent(on, (4, 512, 64, 256, BF16, storage), &[prompt(1, 0..70), prompt(1, 70..75)]);
}

fn the_last_activation_lies_past_32_bits(on: &On) {
    const LAST: usize = 1 << 20;
    // Once in the input, and once in the output.
    for [out, depth] in [[8, 4096], [4096, 8]] {
        let mut random = Random::new(22);
        let (weight, row) = (random.floats(out * depth, 1.0, BF16), random.floats(depth, 1.0, BF16));
        let x = Tensor::<2>::zeros([LAST + 1, depth], (&on.device, BF16));
        let x = x.slice_assign([LAST..LAST + 1, 0..depth], on.tensor(&row, [1, depth], BF16));
        let found = on.ops.linear(x, &on.dense(&weight, [out, depth], Layout::OutIn, [BF16, BF16])).unwrap();
        assert_eq!(values(found.clone().narrow(0, 0, 1)), vec![0.0; out]);
        on.assert_close(found.narrow(0, LAST, 1), &reference::linear(&row, &weight, depth, BF16), "the last row");
        on.device.memory_cleanup();
    }
}

tests!([| gpu_direct gpu_tiled gpu_composable] for the_last_expert_lies_past_32_bits, the_last_activation_lies_past_32_bits);

/// The benchmark's cases. Some of each one's tokens are checked against the CPU's code, which the rest
/// of the suite checks against the reference.
fn published_shapes_match_the_simd_code(on: &On) {
    const HIDDEN: usize = 2048;
    let (cpu, mut random) = (On::cpu_native(), Random::new(23));
    for (count, top_k, width) in [(256, 8, 512), (128, 8, 768), (64, 6, 1408)] {
        let stack = |shape: [usize; 3]| {
            let values = Tensor::<3>::random(shape, Distribution::Normal(0.0, 0.02), &on.device).cast(BF16);
            Weight::stack(Param::from_tensor(values), BF16)
        };
        let experts = Experts::fused(stack([count, 2 * width, HIDDEN]), stack([count, HIDDEN, width]));
        let on_cpu = experts.clone().to_device(&cpu.device);
        for tokens in [1, 8, 64, 512, 4096] {
            let x = Tensor::<2>::random([tokens, HIDDEN], Distribution::Normal(0.0, 1.0), &on.device).cast(BF16);
            let (ids, weights) = (random.below(tokens * top_k, count), random.floats(tokens * top_k, 1.0, F32));
            let found = on.ops.experts(x.clone(), &experts, &on.routes(&ids, &weights, top_k)).unwrap();

            let some: Vec<i64> = (0..tokens as i64).rev().step_by(tokens.div_ceil(64)).collect();
            let chosen = cpu.ids(&some, [some.len()], DType::I32);
            let [x, found] = [x, found].map(|rows| rows.to_device(&cpu.device).select(0, chosen.clone()));
            let all = cpu.routes(&ids, &weights, top_k);
            let routes =
                burn_moe_rocm::Routes::new(all.ids().select(0, chosen.clone()), all.weights().select(0, chosen));
            let expected = values(cpu.ops.experts(x, &on_cpu, &routes).unwrap());
            on.assert_close(found, &expected, &format!("{count} experts, {tokens} tokens"));
        }
    }
}

tests!([| gpu_native] for long_prompts_attend_at_published_widths, long_prompts_attend_in_the_latent_space,
    published_shapes_match_the_simd_code);

/// At Qwen3.5's widths, where the windows of a streamed tile go round several times.
fn packed_layers_match_at_full_width(on: &On) {
    let shape @ [count, width, hidden] = [4, 512, 2048];
    let (on, dtype) = (On { device: on.device.clone(), ops: on.ops.relaxed(), ..*on }, on.half());
    for (index, encoding) in encodings().into_iter().enumerate() {
        // A tile of each depth of pipeline.
        let (mut random, tokens) = (Random::new(24), [5, 90][index % 2]);
        let [gate, up, down] = [shape, shape, [count, hidden, width]].map(|it| sample(encoding, it, &mut random));
        let [first, second, third] = [gate.0, up.0, down.0].map(|packed| packed.into_weight(dtype, &on.device));
        let (x, ids) = (random.floats(tokens * hidden, 0.02, dtype), random.below(2 * tokens, count));
        let weights = random.floats(2 * tokens, 1.0, F32);
        let (call, layer) =
            (Call::new(&x, &ids, &weights, dtype), Layer { shape, gate: gate.1, up: up.1, down: down.1 });
        let found = run(&on, &Experts::new(first, second, third), hidden, call);
        on.assert_close(found, &layer.forward(call), &encoding.to_string());
    }
}

tests!([| gpu_direct gpu_tiled] for packed_layers_match_at_full_width);

//! Dense products and embedding lookup.

use burn::module::Param;
use burn::tensor::DType::{self, BF16, F16, F32};
use burn_moe_rocm::{Experts, Layout, Ops, Policy, Weight};

use crate::reference::{self, Call, round};
use crate::support::{DTYPES, On, Random, values};

const LAYOUTS: [Layout; 2] = [Layout::OutIn, Layout::InOut];

pub fn check(on: &On, [tokens, out, depth]: [usize; 3], layout: Layout, dtypes @ [stored, dtype]: [DType; 2]) {
    let mut random = Random::new(1);
    let (x, weight) = (random.floats(tokens * depth, 1.0, dtype), random.floats(out * depth, 1.0, stored));
    let found = on.ops.linear(on.tensor(&x, [tokens, depth], dtype), &on.dense(&weight, [out, depth], layout, dtypes));
    let case = format!("{tokens}×{out}×{depth}, {layout:?}, {dtypes:?}");
    on.assert_close(found.unwrap(), &reference::linear(&x, &weight, depth, dtype), &case);
}

fn every_encoding_works_in_every_dtype(on: &On) {
    for (stored, dtype) in DTYPES.into_iter().flat_map(|stored| DTYPES.map(|dtype| (stored, dtype))) {
        check(on, [3, 40, 72], Layout::OutIn, [stored, dtype]);
    }
}

fn both_layouts_work_across_several_tiles(on: &On) {
    for layout in LAYOUTS {
        check(on, [139, 136, 140], layout, [BF16, BF16]);
        check(on, [70, 136, 72], layout, [F16, F32]);
        check(on, [7, 72, 128], layout, [F16, BF16]);
        check(on, [7, 8, 128], layout, [F16, BF16]);
    }
}

fn few_deep_rows_are_split_and_added_up(on: &On) {
    check(on, [1, 6, 6920], Layout::OutIn, [BF16, F32]);
}

fn odd_widths_lose_no_tail(on: &On) {
    for [out, depth] in [[1, 511], [255, 257], [257, 1], [511, 255]] {
        check(on, [2, out, depth], Layout::OutIn, [BF16, BF16]);
    }
    check(on, [2, 257, 255], Layout::InOut, [F32, F32]);
}

fn no_tokens_give_nothing_and_no_depth_gives_zeros(on: &On) {
    let weight = on.dense(&[1.0; 24], [3, 8], Layout::OutIn, [F32, F32]);
    assert_eq!(on.ops.linear(on.tensor(&[], [0, 8], F32), &weight).unwrap().dims(), [0, 3]);
    let weight = on.dense(&[], [3, 0], Layout::OutIn, [F32, F32]);
    assert_eq!(values(on.ops.linear(on.tensor(&[], [2, 0], F32), &weight).unwrap()), [0.0; 6]);
}

fn views_of_tensors_are_read_as_their_values(on: &On) {
    let mut random = Random::new(2);
    let (x, weight) = (random.floats(16 * 3, 1.0, F32), random.floats(10 * 24, 1.0, F32));
    let window = Param::from_tensor(on.tensor(&weight, [10, 24], F32).slice([2..10, 5..21]));
    let found = on.ops.linear(on.tensor(&x, [16, 3], F32).transpose(), &Weight::dense(window, Layout::OutIn, F32));
    let x: Vec<f64> = (0..48).map(|at| x[at % 16 * 3 + at / 16]).collect();
    let weight: Vec<f64> = weight.chunks(24).skip(2).flat_map(|row| row[5..21].to_vec()).collect();
    on.assert_close(found.unwrap(), &reference::linear(&x, &weight, 16, F32), "views");
}

fn a_dense_block_may_mix_layouts_and_encodings(on: &On) {
    let mut random = Random::new(3);
    let (mut layer, x) = (random.layer([1, 40, 24], F16), random.floats(5 * 24, 1.0, BF16));
    layer.up.iter_mut().for_each(|value| *value = round(*value, BF16));
    let block = Experts::new(
        on.dense(&layer.gate, [40, 24], Layout::InOut, [F16, BF16]),
        on.dense(&layer.up, [40, 24], Layout::OutIn, [BF16, BF16]),
        on.dense(&layer.down, [24, 40], Layout::InOut, [F32, BF16]),
    );
    let found = on.ops.mlp(on.tensor(&x, [5, 24], BF16), &block).unwrap();
    on.assert_close(found, &layer.forward(Call::new(&x, &[0; 5], &[1.0; 5], BF16)), "dense block");
}

/// Four tokens take the direct schedule by themselves, and five the tiled one.
fn large_f32_activations_are_never_narrowed(on: &On) {
    let weight = on.dense(&[2f64.powi(-12); 64], [8, 8], Layout::OutIn, [F16, F32]);
    let unforced = if on.ops == Ops::new(Policy::Composable) { on.ops } else { Ops::new(Policy::Native) };
    for (tokens, ops) in [1, 4, 5, 13, 14, 26, 27].into_iter().flat_map(|tokens| [(tokens, on.ops), (tokens, unforced)])
    {
        let found = ops.linear(on.tensor(&vec![70_000.0; tokens * 8], [tokens, 8], F32), &weight).unwrap();
        on.assert_close(found, &vec![70_000.0 / 512.0; tokens * 8], &format!("{tokens} tokens"));
    }
}

tests!(everywhere for
    every_encoding_works_in_every_dtype,
    both_layouts_work_across_several_tiles,
    few_deep_rows_are_split_and_added_up,
    odd_widths_lose_no_tail,
    no_tokens_give_nothing_and_no_depth_gives_zeros,
    views_of_tensors_are_read_as_their_values,
    a_dense_block_may_mix_layouts_and_encodings,
    large_f32_activations_are_never_narrowed,
);

fn lookup_rounds_rows_and_gives_zeros_for_unknown_ids(on: &On) {
    let cases = [
        (16, Layout::OutIn, BF16, DType::I32),
        (16, Layout::InOut, BF16, DType::I64),
        (13, Layout::OutIn, F32, DType::I64),
    ];
    for (width, layout, dtype, id_dtype) in cases {
        let table = Random::new(4).floats(24 * width, 1.0, F16);
        // The last would be row 1 if it were cut to 32 bits.
        let ids = [23, 0, 7, 7, -1, 24, if id_dtype == DType::I64 { (1 << 32) + 1 } else { i32::MIN.into() }];
        let found = on.ops.embedding(on.ids(&ids, [7], id_dtype), &on.dense(&table, [24, width], layout, [F16, dtype]));
        let rows = ids[..4].iter().flat_map(|&id| &table[id as usize * width..][..width]);
        let expected: Vec<f64> = rows.map(|&value| round(value, dtype)).chain(vec![0.0; 3 * width]).collect();
        assert_eq!(values(found.unwrap()), expected, "{layout:?}, {dtype:?}");
    }
}

tests!(unscheduled for lookup_rounds_rows_and_gives_zeros_for_unknown_ids);

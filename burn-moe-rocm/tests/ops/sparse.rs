//! The ops that run several products together.

use burn::tensor::DType::{BF16, F16, F32};
use burn_moe_rocm::{Encoding, Layout, Router, SparseBlock};

use crate::reference::{self, Call, round, softmax};
use crate::samples::sample;
use crate::support::{On, Random, integers};

fn linears_give_what_each_layer_does(on: &On) {
    let mut random = Random::new(50);
    let x = random.floats(2 * 256, 1.0, BF16);
    let mut dense = |out, layout, stored| {
        let values = random.floats(out * 256, 0.2, stored);
        (on.dense(&values, [out, 256], layout, [stored, BF16]), values)
    };
    let (a, b, c) = (dense(70, Layout::OutIn, F32), dense(1, Layout::OutIn, F16), dense(16, Layout::InOut, BF16));
    let (packed, values) = sample(Encoding::Q6K, [1, 33, 256], &mut random);
    let d = (packed.into_weight(BF16, &on.device), values);
    let (input, layers) = (on.tensor(&x, [2, 256], BF16), [&a, &d, &b, &c, &d]);
    let results = [
        Vec::from(on.ops.linears(input.clone(), layers.map(|layer| &layer.0)).unwrap()),
        on.ops.linears(input.clone(), [&a.0, &d.0, &b.0]).unwrap().into(),
        on.ops.linears(input, [&a.0, &d.0]).unwrap().into(),
    ];
    for (found, (_, weight)) in results.into_iter().flat_map(|results| results.into_iter().zip(layers)) {
        on.assert_close(found, &reference::linear(&x, weight, 256, BF16), "linears");
    }
}

fn a_sparse_block_adds_its_shared_expert(on: &On) {
    let mut random = Random::new(51);
    let (layer, shared, x) =
        (random.layer([5, 16, 24], F32), random.layer([1, 40, 24], F32), random.floats(3 * 24, 1.0, F32));
    let [scorer, gate] = [5, 1].map(|out| random.floats(out * 24, 1.0, F32));
    let (mut ids, mut weights) = (Vec::new(), Vec::new());
    for logits in reference::linear(&x, &scorer, 24, F32).chunks(5) {
        let mut ranked: Vec<(i64, f64)> = (0..).zip(softmax(logits)).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ids.extend(ranked[..2].iter().map(|it| it.0));
        weights.extend(ranked[..2].iter().map(|it| it.1));
    }
    let routed = layer.forward(Call::new(&x, &ids, &weights, F32));
    let addend = shared.forward(Call::new(&x, &[0; 3], &[1.0; 3], F32));
    let sigmoids: Vec<f64> = reference::linear(&x, &gate, 24, F32).iter().map(|it| 1.0 / (1.0 + (-it).exp())).collect();

    let [scorer, gate] =
        [scorer, gate].map(|values| on.dense(&values, [values.len() / 24, 24], Layout::OutIn, [F32; 2]));
    let [experts, shared] = [layer, shared].map(|layer| on.experts(&layer, [F32; 2]));
    let block = SparseBlock::new(&scorer, Router::top(2), &experts);
    let cases = [
        (block, vec![0.0; 3]),
        (block.with_shared(&shared, None), vec![1.0; 3]),
        (block.with_shared(&shared, Some(&gate)), sigmoids),
    ];
    for (block, factors) in cases {
        let (found, routes) = on.ops.sparse_block(on.tensor(&x, [3, 24], F32), block).unwrap();
        let expected: Vec<f64> = (0..3 * 24).map(|at| round(routed[at] + addend[at] * factors[at / 24], F32)).collect();
        assert_eq!(integers(routes.ids()), ids);
        on.assert_close(found, &expected, &format!("{factors:?}"));
    }
    let refused = on.ops.sparse_block(on.tensor(&x, [3, 24], F32), block.with_shared(&shared, Some(&scorer)));
    assert!(refused.unwrap_err().to_string().contains("gate has 1 × 5 outputs, not 1 × 1"));
}

tests!(everywhere for linears_give_what_each_layer_does, a_sparse_block_adds_its_shared_expert);

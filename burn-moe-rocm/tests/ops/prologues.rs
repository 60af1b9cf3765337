//! Products that compute their input's norm themselves.

use burn::tensor::DType::{self, BF16, F32};
use burn_moe_rocm::{Encoding, Layout, PreNorm, Router, SparseBlock};

use crate::reference::{self, Call, round, softmax};
use crate::samples::sample;
use crate::support::{On, Random, integers};

/// A random pre-norm of `[tokens, width]`, with the sum and the norm that it should give.
fn pre_norm(
    on: &On,
    shape @ [tokens, width]: [usize; 2],
    dtype: DType,
    random: &mut Random,
) -> (PreNorm, [Vec<f64>; 2]) {
    let [x, branch] = [(); 2].map(|()| random.floats(tokens * width, 2.0, dtype));
    let gain = random.floats(width, 1.5, F32);
    let norm = PreNorm::new(on.tensor(&x, shape, dtype), on.tensor(&gain, [width], F32), 1e-3);
    // An even number of tokens has no branch.
    let scale = if tokens % 2 == 0 { 0.0 } else { 0.5 };
    let norm = if tokens % 2 == 0 { norm } else { norm.after(on.tensor(&branch, shape, dtype), 0.5) };
    let sum: Vec<f64> = x.iter().zip(&branch).map(|(x, branch)| round(x + scale * branch, dtype)).collect();
    let normed = sum.chunks(width).flat_map(|row| reference::rms_norm(row, &gain, 1e-3, dtype)).collect();
    (norm, [sum, normed])
}

fn linears_take_a_norm(on: &On) {
    let mut random = Random::new(60);
    for (tokens, width, dtype, relaxed) in
        [(1, 2304, BF16, true), (3, 256, BF16, true), (2, 256, F32, false), (7, 256, BF16, true)]
    {
        let dtype = if dtype == BF16 { on.half() } else { dtype };
        let (norm, [sum, normed]) = pre_norm(on, [tokens, width], dtype, &mut random);
        let (packed, first) = sample(Encoding::Q4K, [1, 21, width], &mut random);
        let second = random.floats(5 * width, 0.1, BF16);
        let weights =
            [packed.into_weight(dtype, &on.device), on.dense(&second, [5, width], Layout::OutIn, [F32, dtype])];
        let ops = if relaxed { on.ops.relaxed() } else { on.ops };
        let (stream, found) = ops.normed_linears(norm, weights.each_ref()).unwrap();
        on.assert_close(stream, &sum, "the sum");
        for (found, weight) in found.into_iter().zip([first, second]) {
            on.assert_close(found, &reference::linear(&normed, &weight, width, dtype), &format!("{tokens} of {width}"));
        }
    }
}

fn a_sparse_block_takes_a_norm(on: &On) {
    let mut random = Random::new(61);
    let (layer, scorer) = (random.layer([40, 8, 96], F32), random.floats(40 * 96, 0.3, F32));
    let (experts, gate) = (on.experts(&layer, [F32; 2]), on.dense(&scorer, [40, 96], Layout::OutIn, [F32; 2]));
    for tokens in [1, 4] {
        let (norm, [sum, normed]) = pre_norm(on, [tokens, 96], F32, &mut random);
        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        for logits in reference::linear(&normed, &scorer, 96, F32).chunks(40) {
            let mut ranked: Vec<(i64, f64)> = (0..).zip(softmax(logits)).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            ids.extend(ranked[..3].iter().map(|it| it.0));
            weights.extend(ranked[..3].iter().map(|it| it.1));
        }
        let block = SparseBlock::new(&gate, Router::top(3), &experts);
        let (stream, found, routes) = on.ops.normed_sparse_block(norm, block).unwrap();
        assert_eq!(integers(routes.ids()), ids);
        on.assert_close(stream, &sum, "the sum");
        on.assert_close(found, &layer.forward(Call::new(&normed, &ids, &weights, F32)), &format!("{tokens} tokens"));
    }
}

tests!(unscheduled for linears_take_a_norm, a_sparse_block_takes_a_norm);

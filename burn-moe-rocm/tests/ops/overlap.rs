//! Graphs whose kernels start before the one ahead has ended.

use burn::tensor::DType::F32;
use burn::tensor::{Tensor, TensorData, capture};
use burn_moe_rocm::{Encoding, GraphInput, Layout, PreNorm, Router, SparseBlock, gpu_of, overlap_kernels};

use crate::samples::sample;
use crate::support::{On, Random, values};

const WIDTH: usize = 256;
const LAYERS: usize = 3;

/// Each replay has another input, so a kernel that did not wait would find the last replay's values.
fn an_overlapped_graph_gives_the_bits_of_plain_launches(on: &On) {
    let (mut random, dtype, ops) = (Random::new(70), on.half(), on.ops.relaxed());
    let projection = sample(Encoding::Q4K, [1, WIDTH, WIDTH], &mut random).0.into_weight(dtype, &on.device);
    let experts = on.experts(&random.layer([8, 32, WIDTH], dtype), [dtype; 2]);
    let gate = on.dense(&random.floats(8 * WIDTH, 0.3, dtype), [8, WIDTH], Layout::OutIn, [dtype; 2]);
    let gain = on.tensor(&random.floats(WIDTH, 1.5, F32), [WIDTH], F32);
    let layers = |x: Tensor<2>| {
        (0..LAYERS).fold(x, |x, _| {
            let (x, [mixed]) = ops.normed_linears(PreNorm::new(x, gain.clone(), 1e-6), [&projection]).unwrap();
            let norm = PreNorm::new(x, gain.clone(), 1e-6).after(mixed, 1.0);
            ops.normed_sparse_block(norm, SparseBlock::new(&gate, Router::top(2), &experts)).unwrap().1
        })
    };
    let capability = gpu_of(&on.device).and_then(|gpu| gpu.target.strip_prefix("sm_")?.parse::<u32>().ok());

    let input = std::cell::RefCell::new(GraphInput::new([1, WIDTH], dtype, &on.device));
    // SAFETY: no op writes a weight.
    let mut graph = capture(&on.device, || (layers(input.borrow().tensor()), unsafe { overlap_kernels(&on.device) }));
    // A layer is four kernels.
    let expected = if capability.is_some_and(|it| it >= 90) { 4 * LAYERS - 1 } else { 0 };
    assert_eq!(*graph.output().1.as_ref().unwrap(), expected, "relaxed edges");
    for _ in 0..if expected > 0 { 200 } else { 2 } {
        let x = TensorData::new(random.floats(WIDTH, 2.0, dtype), [1, WIDTH]).convert_dtype(dtype);
        input.borrow_mut().overwrite(x.clone()).unwrap();
        // SAFETY: the closure keeps every tensor that it touched.
        let found = unsafe { graph.replay() }.0.clone();
        assert_eq!(values(found), values(layers(Tensor::from_data(x, (&on.device, dtype)))));
    }
}

tests!([| gpu_native] for an_overlapped_graph_gives_the_bits_of_plain_launches);

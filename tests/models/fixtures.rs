//! The project's own small checkpoints.

use burn::tensor::DType::{BF16, F16, F32};
use burn_moe::{Residency, Role};

use crate::support::{FIXTURES, On, Reference, all_logits, fixture, sorted_errors};

fn f32_logits_match(on: &On) {
    FIXTURES.iter().for_each(|name| on.check_logits(&fixture(name), F32));
}

fn half_precision_logits_are_near(on: &On) {
    FIXTURES.iter().for_each(|name| on.check_logits(&fixture(name), on.half()));
    on.check_logits(&fixture("qwen3_moe"), F16);
}

tests!(f32_logits_match on [cpu_native cpu_composable | gpu_direct gpu_tiled gpu_composable]);
tests!(half_precision_logits_are_near on [cpu_native cpu_composable | gpu_direct gpu_tiled gpu_composable]);

/// One pass of one model, which is all that an interpreted device has time to compile of Burn's own kernels.
fn the_fallback_runs(on: &On) {
    let (folder, reference) = (fixture("qwen3_moe"), Reference::of(&fixture("qwen3_moe")));
    let found = all_logits(&on.load(&folder, BF16), &reference.ids[..3]);
    assert!(sorted_errors(&found, &reference.logits[..found.len()], 323)[1] < 0.3);
}

tests!(the_fallback_runs on [| gpu_composable]);

fn an_f16_model_gives_the_same_bits_kept_and_expanded(on: &On) {
    let folder = fixture("qwen3");
    for dtype in on.among([BF16, F32]) {
        let [kept, expanded] = [Residency::Keep, Residency::Expand].map(|residency| {
            let model = burn_moe::Model::load(&folder, &on.options(dtype).with_residency(residency)).unwrap();
            for tensor in model.plan().tensors.iter().filter(|tensor| tensor.role != Role::Small) {
                let size = if residency == Residency::Keep { 2 } else { dtype.size() };
                let bytes = (size * tensor.shape.iter().product::<usize>()) as u64;
                assert_eq!((&*tensor.stored_as, tensor.residency, tensor.bytes), ("F16", residency, bytes));
            }
            all_logits(&model, &Reference::of(&folder).ids)
        });
        assert!(kept == expanded, "{dtype:?}");
    }
}

tests!(an_f16_model_gives_the_same_bits_kept_and_expanded on [cpu_native | gpu_direct gpu_tiled]);

//! Running a pass in pretence, so that its kernels are compiled side by side and not one after another.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Tensor;
use burn_moe_common::stage::{self, Boundary};
use burn_moe_common::{Pass, State};
use burn_moe_rocm::compile_ahead;

use crate::Result;
use crate::model::ModelRef;

/// The sizes of pass that have had a dry run. Passes of about one size share nearly all their kernels, and any
/// other is compiled when it is launched.
#[derive(Clone, Debug, Default)]
pub struct DryRunSizes(Arc<Mutex<BTreeSet<[u32; 2]>>>);

/// Makes a dry run of a pass with this many tokens and rows of logits, and of `sample` on those, if it is the first of
/// its size.
pub fn prepare(
    model: ModelRef,
    size: [usize; 2],
    pass: &Pass,
    state: &mut State,
    sample: impl FnOnce(Tensor<2>) -> Result<()>,
) {
    let size = size.map(|count| usize::BITS - count.leading_zeros());
    let is_new = model.runtime.dry_run_sizes.0.lock().unwrap_or_else(PoisonError::into_inner).insert(size);
    // Composable ops would write the caches in earnest.
    if !is_new || !model.can_be_captured() {
        return;
    }
    let dtype = model.network.vocabulary().dtype();
    let zeros = |from: Boundary| {
        let dims @ [tokens, width] = from.dims();
        (from.layer, Tensor::<1>::zeros([tokens * width], (&from.device, dtype)).reshape(dims))
    };
    compile_ahead(&stage::devices(model.network), || {
        let logits = stage::walk(|from| stage::run(model.network, from.map(zeros), pass, state));
        // The real pass meets the same error.
        drop(logits.map(sample));
    });
}

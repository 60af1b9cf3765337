//! Running a pass in pretence, so that its kernels are compiled side by side and not one after another.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Tensor;
use burn_moe_common::stage::{self, Boundary};
use burn_moe_common::{Pass, State};
use burn_moe_rocm::compile_ahead;

use crate::Result;
use crate::model::ModelRef;

/// The classes of pass that have had a dry run. Passes of one class share their kernels.
#[derive(Clone, Debug, Default)]
pub struct DryRunSizes(Arc<Mutex<BTreeSet<Class>>>);

/// A pass's [classes](Pass::size_classes), and whether its logits are sampled.
type Class = ([usize; 4], bool);

/// Makes a dry run of a pass, and of any `sample` on its logits, if it is the first of its class.
pub fn prepare(model: ModelRef, pass: &Pass, state: &mut State, sample: Option<&dyn Fn(Tensor<2>) -> Result<()>>) {
    let class = (pass.size_classes(), sample.is_some());
    let is_new = model.runtime.dry_run_sizes.0.lock().unwrap_or_else(PoisonError::into_inner).insert(class);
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
        drop(logits.map(|logits| sample.map(|sample| sample(logits))));
    });
}

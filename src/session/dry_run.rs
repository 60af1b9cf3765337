//! Running a pass in pretence, so that its kernels are compiled side by side and not one after another.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Tensor;
use burn_moe_common::{Boundary, Reached, State};
use burn_moe_rocm::{Place, compile_ahead};

use crate::{Model, Result};

/// The sizes of pass that have had a dry run. Passes of about one size share nearly all their kernels, and any
/// other is compiled when it is launched.
#[derive(Clone, Debug, Default)]
pub struct DryRunSizes(Arc<Mutex<BTreeSet<[u32; 2]>>>);

/// Makes a dry run of a pass that gives logits for `outputs` or else for all its tokens, if it is the first of its size.
pub fn prepare(model: &Model, tokens: &[(u32, Place)], outputs: Option<&[usize]>, state: &mut State) {
    let size = [tokens.len(), outputs.map_or(0, <[_]>::len)].map(|count| usize::BITS - count.leading_zeros());
    let is_new = model.dry_run_sizes().0.lock().unwrap_or_else(PoisonError::into_inner).insert(size);
    // Composable ops would write the caches in earnest.
    if is_new && model.can_be_captured() {
        // The real pass meets the same error.
        compile_ahead(&model.network().stage_devices(), || drop(dry_run(model, tokens, outputs, state)));
    }
}

fn dry_run(model: &Model, tokens: &[(u32, Place)], outputs: Option<&[usize]>, state: &mut State) -> Result<()> {
    let (pass, mut from) = (super::pass(model, tokens, outputs)?, None);
    loop {
        match model.network().stage(from, &pass, state)? {
            Reached::Boundary(Boundary { layer, device, .. }) => {
                let width = model.network().config().hidden_size;
                let stream = Tensor::<1>::zeros([tokens.len() * width], (&device, model.dtype()));
                from = Some((layer, stream.reshape([tokens.len(), width])));
            }
            Reached::Logits(logits) => return model.likeliest(logits).map(drop),
            _ => return Ok(()),
        }
    }
}

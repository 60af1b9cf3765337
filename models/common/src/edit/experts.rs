//! Changing which experts a model's routers can choose.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Sparse, sparse_blocks};
use crate::{Architecture, Error, Plan, Result};

/// The routed experts to keep, by the index of their layer. A layer that is not named keeps all.
///
/// As JSON it is an object such as `{"0": [1, 4, 5], "1": [0, 2, 7]}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ExpertSet(pub BTreeMap<usize, Vec<usize>>);

impl ExpertSet {
    /// The sorted experts of each block that it names.
    fn check(&self, blocks: &[Sparse]) -> Result<Vec<Option<Vec<usize>>>> {
        if let Some(layer) = self.0.keys().find(|&&layer| blocks.iter().all(|it| it.layer != layer)) {
            return Err(Error::Request(format!("the model has no experts in a layer {layer}")));
        }
        let check = |Sparse { block, layer, .. }: &Sparse| {
            let Some(mut kept) = self.0.get(layer).cloned() else { return Ok(None) };
            kept.sort_unstable();
            let (count, top_k) = (block.expert_count(), block.router().top_k());
            let problem = if let Some(last) = kept.last().filter(|&&last| last >= count) {
                format!("has {count} experts, and none numbered {last}")
            } else if let Some(pair) = kept.windows(2).find(|pair| pair[0] == pair[1]) {
                format!("is to keep the expert {} twice", pair[0])
            } else if kept.len() < top_k {
                format!("chooses {top_k} experts, so it cannot keep only {}", kept.len())
            } else {
                return Ok(Some(kept));
            };
            Err(Error::Request(format!("the layer {layer} {problem}")))
        };
        blocks.iter().map(check).collect()
    }
}

/// Has every router choose `top_k` experts.
pub fn set_top_k(model: &mut impl Architecture, plan: &mut Plan, top_k: usize) -> Result<()> {
    let blocks = sparse_blocks(model, plan)?;
    if blocks.is_empty() {
        return Err(Error::Request("the model has no experts".into()));
    }
    for Sparse { block, .. } in blocks {
        plan.note_activations(block.set_top_k(top_k)?);
    }
    Ok(())
}

/// Keeps the routers from choosing the experts that are not in `kept`. It replaces any earlier mask.
pub fn mask(model: &mut impl Architecture, plan: &Plan, kept: &ExpertSet) -> Result<()> {
    let blocks = sparse_blocks(model, plan)?;
    for (kept, Sparse { block, .. }) in kept.check(&blocks)?.into_iter().zip(blocks) {
        block.set_mask(kept.as_deref());
    }
    Ok(())
}

/// Removes the experts that are not in `kept`, and numbers the others anew in their old order.
pub fn prune(model: &mut impl Architecture, plan: &mut Plan, kept: &ExpertSet) -> Result<()> {
    let blocks = sparse_blocks(model, plan)?;
    for (kept, Sparse { block, layer, tensors }) in kept.check(&blocks)?.into_iter().zip(blocks) {
        let Some(kept) = kept else { continue };
        let groups = block.router().groups();
        let size = block.expert_count() / groups;
        if (0..groups).any(|group| kept.iter().filter(|&expert| expert / size == group).count() * groups != kept.len())
        {
            let problem = format!("must keep equally many experts of each of its {groups} groups of {size}");
            return Err(Error::Request(format!("the layer {layer} {problem}")));
        }
        let changed = block.keep(&kept)?;
        tensors.into_iter().take(changed).flatten().for_each(|index| plan.tensors[index].keep(&kept));
    }
    Ok(())
}

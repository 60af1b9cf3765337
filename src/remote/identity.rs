//! Telling whether two machines have the same model.

use std::path::Path;

use burn_moe_common::Checkpoint;
use rayon::prelude::*;

use super::message::Identity;
use crate::Result;

/// A checkpoint is read whole up to this size. Of a larger one, about as much is, in evenly spaced blocks and with the
/// start of every tensor.
const SAMPLED_BYTES: usize = 256 << 20;
const BLOCK_BYTES: usize = 16 << 10;

fn short(hasher: &blake3::Hasher) -> u64 {
    u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a digest has 32 bytes"))
}

fn add(identity: &mut Identity, checkpoint: &Checkpoint, owner: &str) -> Result<()> {
    let tensors: Vec<_> = checkpoint.names().filter_map(|name| Some((name, checkpoint.tensor(name)?))).collect();
    let stride = tensors.iter().map(|(_, it)| it.bytes.len()).sum::<usize>().div_ceil(SAMPLED_BYTES).max(1);
    let digests = tensors.par_iter().map(|(name, tensor)| {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{} {:?}", tensor.element, tensor.shape).as_bytes());
        tensor.bytes.chunks(BLOCK_BYTES).step_by(stride).for_each(|block| _ = hasher.update(block));
        (format!("{owner}tensor {name}"), short(&hasher))
    });
    identity.par_extend(digests);
    for (key, value) in checkpoint.config().as_object().into_iter().flatten() {
        identity
            .insert(format!("{owner}setting {key}"), short(blake3::Hasher::new().update(value.to_string().as_bytes())));
    }
    Ok(checkpoint.files().check()?)
}

pub fn of(model: &Path, adapter: Option<&Path>) -> Result<Identity> {
    let mut identity = Identity::new();
    add(&mut identity, &Checkpoint::open(model)?, "the ")?;
    if let Some(adapter) = adapter {
        add(&mut identity, &Checkpoint::open_adapter(adapter)?, "the adapter's ")?;
    }
    Ok(identity)
}

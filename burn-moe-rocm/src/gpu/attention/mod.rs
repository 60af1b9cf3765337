//! Attention in two steps: RoPE with the write to the KV cache, then flash attention over the cache.

mod attend;
mod flash_cooperative;
mod flash_lanes;
mod flash_matrix;
mod latent;
mod rotary;
mod rows;

use burn::backend::TensorMetadata;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use crate::extension::{Attend, HeadNorms, LatentNorm};
use crate::gpu::launch::empty;
use attend::Values;
use rows::Held;

/// A KV cache, with what every attention kernel needs beside it: the table of places, the RoPE table and the settings.
pub struct Past {
    pub cache: CubeTensor,
    pub places: CubeTensor,
    pub turns: CubeTensor,
    pub call: Attend,
}

impl Past {
    /// Has `write` put the pass's keys and values into the tensor that it is given. That is the cache, or if the flag is
    /// set a buffer of `[tokens, cache heads, width]`, which is then converted into the cache.
    fn store(&self, like: &CubeTensor, write: impl FnOnce(&CubeTensor, bool)) {
        let held = Held::of(self, like);
        if held == Held::Same {
            return write(&self.cache, false);
        }
        let rows = empty(like, [self.call.pass.tokens, self.call.cache.heads, self.call.cache.width], like.dtype);
        write(&rows, true);
        rows::store(&rows, self, held);
    }

    /// Grouped-query attention. Returns the result and the KV cache.
    pub fn grouped(self, qkv: [CubeTensor; 3], norms: HeadNorms<CubeBackend>) -> (CubeTensor, CubeTensor) {
        let q = rotary::launch(qkv, norms, &self);
        (attend::launch(q, &self, Values::Apart), self.cache)
    }

    /// Latent attention. Returns the result and the KV cache.
    pub fn latent(
        self,
        q: [CubeTensor; 2],
        key: [CubeTensor; 2],
        norm: LatentNorm<CubeBackend>,
    ) -> (CubeTensor, CubeTensor) {
        let values = Values::InKeys(q[0].shape()[2]);
        let q = latent::launch(q, key, norm, &self);
        (attend::launch(q, &self, values), self.cache)
    }
}

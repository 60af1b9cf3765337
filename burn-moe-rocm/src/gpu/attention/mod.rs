//! Attention in two steps: rotation with the cache write, then the sum over the cache.

mod attend;
mod flash_cooperative;
mod flash_lanes;
mod flash_matrix;
mod latent;
mod rotary;

use burn::backend::TensorMetadata;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;

use crate::extension::{Attend, HeadNorms};
use attend::Values;

/// A cache, and what every kernel needs to find its way there.
pub struct Past {
    pub cache: CubeTensor,
    pub places: CubeTensor,
    pub turns: CubeTensor,
    pub call: Attend,
}

impl Past {
    /// Returns the result and the cache.
    pub fn grouped(self, qkv: [CubeTensor; 3], norms: HeadNorms<CubeBackend>) -> (CubeTensor, CubeTensor) {
        let q = rotary::launch(qkv.map(into_contiguous), norms, &self);
        (attend::launch(q, &self, Values::Apart), self.cache)
    }

    /// Returns the result and the cache.
    pub fn latent(self, q: [CubeTensor; 2], key: [CubeTensor; 2]) -> (CubeTensor, CubeTensor) {
        let values = Values::InKeys(q[0].shape()[2]);
        let q = latent::launch(q.map(into_contiguous), key.map(into_contiguous), &self);
        (attend::launch(q, &self, values), self.cache)
    }
}

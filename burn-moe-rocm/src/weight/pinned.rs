//! A weight on the host whose values a GPU's kernels can fetch.

use std::sync::Arc;

use burn::module::{Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Int, Tensor, TensorData};
use burn_flex::{Flex, FlexTensor};

use super::{Values, Weight};
use crate::ExpertCache;
use crate::store::Pinned;

type Peek<const D: usize, K> = fn(Tensor<D, K>) -> Option<FlexTensor>;

fn floats(tensor: Tensor<3>) -> Option<FlexTensor> {
    tensor.try_into_primitive::<Flex>().ok()
}

fn words(tensor: Tensor<1, Int>) -> Option<FlexTensor> {
    tensor.try_into_primitive::<Flex>().ok()
}

/// The bytes of a tensor whose storage holds exactly its elements, in order.
fn whole(tensor: &FlexTensor) -> Option<&[u8]> {
    let layout = tensor.layout();
    let fills = layout.num_elements() * burn::backend::TensorMetadata::dtype(tensor).size() == tensor.bytes().len();
    (fills && layout.is_contiguous()).then(|| tensor.bytes())
}

/// A parameter that moves into pinned memory when it is first used, and whenever a record is loaded into it.
fn pinning<const D: usize, K: Basic + Send + Sync + 'static>(
    param: Param<Tensor<D, K>>,
    peek: Peek<D, K>,
    cache: &ExpertCache,
) -> Param<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
{
    let cache = cache.clone();
    let pin = move |tensor: Tensor<D, K>| {
        let stored = peek(tensor.clone()).map(|stored| stored.to_contiguous());
        let Some(bytes) = stored.and_then(|stored| cache.pin(whole(&stored)?)) else { return tensor };
        let dtype = tensor.dtype();
        Tensor::from_data(TensorData::from_bytes(bytes, tensor.shape(), dtype), (&Device::flex(), dtype))
    };
    param.init_mapper(pin.clone()).load_mapper(pin)
}

impl Weight {
    /// This stack, with its values in memory that is pinned for the GPU of `cache`.
    pub(crate) fn pinned_for(self, cache: &ExpertCache) -> Self {
        let values = match self.values {
            Values::Stack(values) => Values::Stack(values.changed(|param| pinning(param, floats, cache))),
            Values::Packed(values) => Values::Packed(pinning(values, words, cache)),
            matrix @ Values::Dense(_) => matrix,
        };
        Self { values, blocks: None, ..self }
    }

    /// The pinned memory that holds the values, if they are in any.
    pub(crate) fn pinned(&self) -> Option<Arc<Pinned>> {
        let stored = match &self.values {
            Values::Stack(values) => floats(values.val()),
            Values::Packed(values) => words(values.val()),
            Values::Dense(_) => None,
        };
        Pinned::find(whole(&stored?)?)
    }
}

//! The tensor API. Each op validates once, answers the empty cases, and picks an implementation.

mod argmax;
pub mod attention;
pub mod cache;
pub mod delta_net;
mod embedding;
pub mod experts;
pub mod graph_io;
pub mod ids;
mod linear;
pub mod norm;
pub mod places;
pub mod recurrent;
pub mod router;
pub mod sample;
pub mod sparse;
mod split;
mod stepwise;

use burn::tensor::{DType, Device, Int, Tensor};

use crate::error::require;
use crate::weight::Part;
use crate::{Op, Ops, Result};

impl Ops {
    /// Checks that `x` can be multiplied by `parts`, and says whether native code does it.
    fn multiplies_natively(&self, op: Op, x: &Tensor<2>, parts: &[Part], others: &[Device]) -> Result<bool> {
        self.routes_natively(op, x, parts, false, others)
    }

    /// [`multiplies_natively`](Self::multiplies_natively), for weights that may be `cached` on the device of `x`.
    fn routes_natively(&self, op: Op, x: &Tensor<2>, parts: &[Part], cached: bool, others: &[Device]) -> Result<bool> {
        let (width, depth) = (x.dims()[1], parts[0].dims()[2]);
        require!(op, width == depth, "the input is {width} wide, but the weight takes {depth}");
        let mut devices = [&[x.device()], others].concat();
        for part in parts {
            part.weight.encoding()?;
            let (found, expected) = (x.dtype(), part.weight.dtype());
            require!(
                op,
                found == expected,
                "the input is {}, but the weight's value dtype is {}",
                found.name(),
                expected.name()
            );
            devices.extend((!cached).then(|| part.weight.device()));
        }
        let native = self.runs_native(op, Some(parts[0].weight.encoding()?), x.dtype(), &devices)?;
        require!(op, native || !cached, "only native ops can run experts through a cache");
        Ok(native)
    }
}

/// Whether a product has no terms, so that its result is all zeros.
fn is_empty(x: &Tensor<2>, parts: &[Part]) -> bool {
    x.dims().contains(&0) || parts.iter().any(|part| part.dims().contains(&0))
}

fn zeros_like<const D: usize>(x: &Tensor<2>, shape: [usize; D]) -> Tensor<D> {
    Tensor::zeros(shape, (&x.device(), x.dtype()))
}

/// Ids as I32. One too large for that stays out of every range, where a plain cast would wrap it.
fn narrow_ids<const D: usize>(ids: Tensor<D, Int>) -> Tensor<D, Int> {
    match ids.dtype() {
        DType::I32 => ids,
        _ => ids.cast(DType::I64).clamp(-1, i32::MAX).cast(DType::I32),
    }
}

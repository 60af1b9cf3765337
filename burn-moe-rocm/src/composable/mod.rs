//! Every op in Burn's own tensor ops: its definition, and the fallback. Gradients flow through it.

mod attention;
mod chunked;
mod gemm;
mod norm;
mod recurrent;
mod router;

use burn::tensor::{DType, Int, Tensor};

use crate::Places;
use crate::extension::Run;
pub use attention::{attention, latent_attention};
pub use gemm::{combine, embedding, experts, grouped, linear, swiglu, weighted};
pub use norm::{add_rms_norm, gated_rms_norm, rms_norm};
pub use recurrent::{causal_conv, delta_rule};
pub use router::{route, route_weights};

/// `x` in the dtype that arithmetic happens in.
pub fn widen<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if x.dtype() == DType::F64 { x } else { x.cast(DType::F32) }
}

/// The sigmoid of `x`, in the dtype that [`widen`] gives. The clamp changes no result that F32 can show, and keeps
/// infinity out of the gradient.
fn sigmoid(x: Tensor<2>) -> Tensor<2> {
    ((-widen(x)).clamp_max(88.0).exp() + 1.0).recip()
}

/// `r(x · sigmoid(gate))`, for a gate of one column.
pub fn gated(x: Tensor<2>, gate: Tensor<2>) -> Tensor<2> {
    let dtype = x.dtype();
    (widen(x) * sigmoid(gate)).cast(dtype)
}

pub fn argmax(logits: Tensor<2>) -> Tensor<1, Int> {
    let [_, width] = logits.dims();
    let logits = widen(logits);
    let logits = logits.clone().mask_fill(logits.is_nan(), f32::INFINITY);
    let largest = logits.clone().max_dim(1);
    let places = Tensor::<1, Int>::arange(0..width as i64, (&logits.device(), DType::I32)).unsqueeze::<2>();
    let first = places.expand(logits.dims()).mask_fill(logits.lower(largest.clone()), i32::MAX).min_dim(1);
    first.mask_fill(largest.is_inf(), -1).squeeze_dim(1)
}

/// The runs of a pass that lie inside a cache of this size, read back to the host.
fn runs(places: &Places, slots: usize, context: usize) -> Vec<Run> {
    places.shape.runs(&places.table.tensor().into_data().iter().collect::<Vec<_>>(), slots, context)
}

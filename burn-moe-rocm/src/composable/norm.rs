use burn::tensor::Tensor;

use super::{sigmoid, widen};

pub fn rms_norm(x: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Tensor<2> {
    let dtype = x.dtype();
    let x = widen(x);
    let gain = gain.cast(x.dtype()).unsqueeze();
    (x.clone() / (x.square().mean_dim(1) + epsilon).sqrt() * gain).cast(dtype)
}

pub fn add_rms_norm(
    x: Tensor<2>,
    branch: Tensor<2>,
    branch_scale: f32,
    gain: Tensor<1>,
    epsilon: f32,
) -> (Tensor<2>, Tensor<2>) {
    let dtype = x.dtype();
    let sum = (widen(x) + widen(branch) * branch_scale).cast(dtype);
    (sum.clone(), rms_norm(sum, gain, epsilon))
}

pub fn gated_rms_norm(x: Tensor<2>, gate: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Tensor<2> {
    let dtype = x.dtype();
    (widen(rms_norm(x, gain, epsilon)) * widen(gate.clone()) * sigmoid(gate)).cast(dtype)
}

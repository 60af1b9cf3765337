//! A mixture-of-experts layer inside your own Burn module: inference on the native ops, and a step of gradient
//! descent through the composable ones. It needs only `burn-moe-rocm`, and Burn with `autodiff`.
//!
//! ```sh
//! cargo run --release -p burn-moe --example moe_layer
//! ```

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{DType, Device, Distribution, Gradients, Tensor};
use burn_moe_rocm::{Experts, Layout, Ops, Policy, Router, Weight};

const TOKENS: usize = 64;
const HIDDEN: usize = 32;
const WIDTH: usize = 16;
const EXPERTS: usize = 8;
const LEARNING_RATE: f32 = 10.0;

/// A residual block that sends each token to two experts.
#[derive(Module, Debug)]
struct Block {
    gate: Weight,
    experts: Experts,
}

fn random<const D: usize>(shape: [usize; D], deviation: f64, device: &Device) -> Tensor<D> {
    Tensor::random(shape, Distribution::Normal(0.0, deviation), device)
}

impl Block {
    fn new(device: &Device) -> Self {
        let stack = |shape: [usize; 3]| Weight::stack(Param::from_tensor(random(shape, 0.1, device)), DType::F32);
        Self {
            gate: Weight::dense(Param::from_tensor(random([EXPERTS, HIDDEN], 0.1, device)), Layout::OutIn, DType::F32),
            experts: Experts::fused(stack([EXPERTS, 2 * WIDTH, HIDDEN]), stack([EXPERTS, HIDDEN, WIDTH])),
        }
    }

    fn forward(&self, ops: Ops, x: Tensor<2>) -> burn_moe_rocm::Result<Tensor<2>> {
        let routes = ops.route(ops.linear(x.clone(), &self.gate)?, Router::top(2).renormalized(true))?;
        Ok(ops.experts(x.clone(), &self.experts, &routes)? + x)
    }
}

/// Moves each parameter against its gradient.
struct Descent(Gradients);

impl ModuleMapper for Descent {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(gradient) = param.val().grad(&self.0) else { return param };
        param.map(|value| (value.without_autodiff() - gradient * LEARNING_RATE).autodiff().require_grad())
    }
}

fn mean_squared_error(found: Tensor<2>, target: Tensor<2>) -> Tensor<1> {
    (found - target).square().mean()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::flex();
    device.seed(0);
    let block = Block::new(&device);
    let (x, target) = (random([TOKENS, HIDDEN], 1.0, &device), random([TOKENS, HIDDEN], 1.0, &device));

    // `Ops::default()` would choose for itself: native ops, except under autodiff.
    let (native, composable) = (Ops::new(Policy::Native), Ops::new(Policy::Composable));
    let before: f32 = mean_squared_error(block.forward(native, x.clone())?, target.clone()).into_scalar();

    let block = block.train();
    let loss = mean_squared_error(block.forward(composable, x.clone().autodiff())?, target.clone().autodiff());
    let block = block.map(&mut Descent(loss.backward())).valid();

    let after: f32 = mean_squared_error(block.forward(native, x)?, target).into_scalar();
    println!("loss {before:.4} before the step, {after:.4} after");
    if after < before { Ok(()) } else { Err("the step did not lower the loss".into()) }
}

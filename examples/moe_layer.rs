//! A mixture-of-experts layer inside your own Burn module, trained with a Burn optimiser.
//!
//! ```sh
//! cargo run --release -p burn-moe --example moe_layer
//! ```

use burn_moe::DeviceChoice;
use burn_moe::burn::optim::{AdamConfig, GradientsParams};
use burn_moe::burn::tensor::{Distribution, Tensor};
use burn_moe::burn::{self, module::Module};
use burn_moe::nn::{Moe, MoeConfig};

const HIDDEN: usize = 32;

/// A residual block that sends each token to two of eight experts.
#[derive(Module, Debug)]
struct Block {
    moe: Moe,
}

impl Block {
    /// The mean squared error, and the loss that keeps all experts in use.
    fn losses(&self, x: Tensor<3>, target: Tensor<3>) -> burn_moe::ops::Result<[Tensor<1>; 2]> {
        let output = self.moe.forward(x.clone())?;
        let balance = output.load_balancing_loss();
        Ok([(x + output.hidden - target).square().mean(), balance])
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = DeviceChoice::Auto.open()?.autodiff();
    device.seed(0);
    let mut block = Block { moe: MoeConfig::new(HIDDEN, 16, 8, 2).init(&device) };
    let [x, target] = [(); 2].map(|()| Tensor::<3>::random([4, 16, HIDDEN], Distribution::Normal(0.0, 1.0), &device));

    let mut optimiser = AdamConfig::new().init();
    let mut errors = Vec::new();
    for _ in 0..50 {
        let [error, balance] = block.losses(x.clone(), target.clone())?;
        errors.push(error.clone().into_scalar::<f32>());
        let gradients = GradientsParams::from_grads((error + balance * 0.01).backward(), &block);
        block = optimiser.step(1e-2, block, gradients);
    }
    let (before, after) = (errors[0], errors[errors.len() - 1]);
    println!("error {before:.4} at first, {after:.4} after training");
    if after < before { Ok(()) } else { Err("training did not lower the error".into()) }
}

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use burn_moe_common::layers::{Input, Linear, RmsNorm};
use burn_moe_common::{CacheSpec, Part, Result, State};
use burn_moe_rocm::{DeltaNetWeights, KeySharing, Master, Ops, Places};

use crate::config::DeltaNetConfig;

/// Gated DeltaNet: linear attention, whose memory of a sequence is one matrix for each head.
#[derive(Module, Debug)]
pub struct DeltaNet {
    pub in_proj_qkv: Linear,
    pub in_proj_z: Linear,
    pub in_proj_a: Linear,
    pub in_proj_b: Linear,
    /// The causal convolution's weights: F32 `[taps, channels]`, flattened.
    pub conv: Param<Tensor<1>>,
    /// Each value head's decay rate, `−exp(A_log)`, as F32. It is trained as `A_log`, so that it stays negative.
    pub rate: Master<1>,
    pub dt_bias: Param<Tensor<1>>,
    pub norm: RmsNorm,
    pub out_proj: Linear,
    pub layer: usize,
    #[module(skip)]
    pub config: DeltaNetConfig,
    #[module(skip)]
    pub ops: Ops,
}

impl DeltaNet {
    /// The layer's two caches: the convolution's last inputs, and the delta rule's recurrent state.
    pub fn caches(&self) -> Vec<CacheSpec> {
        let sizes = &self.config;
        vec![
            CacheSpec::Window([1, sizes.linear_conv_kernel_dim - 1, sizes.channels()]),
            CacheSpec::Recurrent([
                sizes.linear_num_value_heads,
                sizes.linear_value_head_dim,
                sizes.linear_key_head_dim,
            ]),
        ]
    }

    pub fn parts(&mut self) -> Vec<Part<'_>> {
        let Self { in_proj_qkv, in_proj_z, in_proj_a, in_proj_b, out_proj, .. } = self;
        [in_proj_qkv, in_proj_z, in_proj_a, in_proj_b, out_proj].map(Linear::part).into()
    }

    pub fn forward(&self, x: Input, sharing: KeySharing, places: &Places, state: &mut State) -> Result<Tensor<2>> {
        let inputs = Linear::forward_all([&self.in_proj_qkv, &self.in_proj_z, &self.in_proj_a, &self.in_proj_b], x)?;
        let taps = self.conv.val().reshape([self.config.linear_conv_kernel_dim, self.config.channels()]);
        let (gain, epsilon) = self.norm.parts();
        let weights = DeltaNetWeights { taps, rate: self.rate.val(), bias: self.dt_bias.val(), gain, epsilon, sharing };
        self.out_proj.forward(state.gated_delta_net(self.layer, self.ops, inputs, weights, places)?)
    }
}

use burn::module::Module;
use burn::tensor::Tensor;
use burn_moe_common::layers::{Attention, FeedForward, Linear, Residual, RmsNorm};
use burn_moe_common::{DraftHead, Result, State, Upload};
use burn_moe_rocm::Places;

/// Qwen3.5's multi-token-prediction head: one gated attention layer, on the model's hidden state joined with the
/// embedding of the next token.
#[derive(Module, Debug)]
pub struct Head {
    pub pre_fc_norm_embedding: RmsNorm,
    pub pre_fc_norm_hidden: RmsNorm,
    pub fc: Linear,
    pub input_layernorm: RmsNorm,
    pub self_attn: Attention,
    pub post_attention_layernorm: RmsNorm,
    pub mlp: FeedForward,
    pub norm: RmsNorm,
    /// The number of the model's own layers.
    pub layer: usize,
}

impl DraftHead for Head {
    fn attend(&self, hidden: Tensor<2>, following: Tensor<2>, places: &Places, state: &mut State) -> Result<Tensor<2>> {
        let halves = vec![self.pre_fc_norm_embedding.forward(following)?, self.pre_fc_norm_hidden.forward(hidden)?];
        let x = Residual::new(self.fc.forward(Tensor::cat(halves, 1))?);
        x.add(&self.input_layernorm, 1.0, |x| self.self_attn.forward(x, places, state))?.into_tensor()
    }

    fn finish(&self, stream: Tensor<2>, state: &mut State) -> Result<Tensor<2>> {
        let x = Residual::new(stream);
        x.add(&self.post_attention_layernorm, 1.0, |x| self.mlp.forward(x, self.layer, state))?.normed(&self.norm)
    }

    fn upload(&self, upload: &mut Upload) {
        self.visit(upload);
    }
}

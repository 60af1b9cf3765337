use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_moe_rocm::{Op, Ops, Weight};

use crate::config::DecoderConfig;
use crate::{Loader, Part, Result, Role};

/// The embedding and the output layer. When they are tied there is one weight, so no saving, loading
/// or moving can part them.
#[derive(Module, Debug)]
pub struct Vocabulary {
    embed_tokens: Weight,
    lm_head: Option<Weight>,
    #[module(skip)]
    ops: Ops,
}

impl Vocabulary {
    /// Loads `{prefix}.embed_tokens.weight` and, unless they are tied, `lm_head.weight`. As in transformers, a head that
    /// differs from the embedding is used even if the settings tie them.
    pub fn load(loader: &mut Loader, prefix: &str, config: &DecoderConfig) -> Result<Self> {
        let shape = [config.vocab_size, config.hidden_size];
        let embedding = format!("{prefix}.embed_tokens.weight");
        let embed_tokens = loader.matrix(&embedding, shape, Role::Embedding)?;
        let lm_head = if config.tie_word_embeddings && !loader.has_own("lm_head.weight", &embedding) {
            loader.require(Op::Linear)?;
            None
        } else {
            Some(loader.matrix("lm_head.weight", shape, Role::Dense)?)
        };
        Ok(Self { embed_tokens, lm_head, ops: loader.ops() })
    }

    /// Its weights, for [`Architecture::parts`](crate::Architecture::parts).
    pub fn parts(&mut self) -> Vec<Part<'_>> {
        [&mut self.embed_tokens].into_iter().chain(&mut self.lm_head).map(Part::from).collect()
    }

    /// The dtype of the model's activations.
    pub fn dtype(&self) -> DType {
        self.embed_tokens.dtype()
    }

    /// The model's device.
    pub fn device(&self) -> Device {
        self.embed_tokens.device()
    }

    /// Looks up `[tokens]` ids in the embedding table, giving `[tokens, hidden_size]`.
    pub fn embed(&self, ids: Tensor<1, Int>) -> Result<Tensor<2>> {
        Ok(self.ops.embedding(ids, &self.embed_tokens)?)
    }

    /// The output layer: from `[tokens, hidden_size]` hidden states to `[tokens, vocab_size]` logits.
    pub fn project(&self, x: Tensor<2>) -> Result<Tensor<2>> {
        Ok(self.ops.linear(x, self.lm_head.as_ref().unwrap_or(&self.embed_tokens))?)
    }
}

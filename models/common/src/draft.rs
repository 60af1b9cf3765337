//! Drafting: guessing the next few tokens cheaply, so that one pass of the model can verify them all.

use burn::module::{Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor};
use burn::tensor::{Device, Tensor};
use burn_moe_rocm::Places;

use crate::load::Upload;
use crate::{Error, Result, State};

/// How many tokens a round drafts. They come from the model's own [head](DraftHead), or else from earlier text that
/// ends as the latest does. Only drafts that the model would have chosen anyway are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drafts {
    /// As many as pay, by how many were accepted, the size of the batch and where the model runs. A head is loaded only
    /// if the whole model fits beside it.
    #[default]
    Auto,
    /// This many, up to [`MOST`](Self::MOST). With 0 there are no rounds, and no head is loaded.
    Fixed(usize),
}

impl Drafts {
    /// The most drafts in a round.
    pub const MOST: usize = Places::LONGEST_TENTATIVE - 1;
    /// The numbers of drafts that [`Auto`](Self::Auto) chooses among, and the most sequences that it drafts for.
    pub const AUTO_COUNTS: [usize; 2] = [1, 3];
    #[doc(hidden)]
    pub const AUTO_SEQUENCES: usize = 4;

    pub(crate) fn check(self) -> Result<()> {
        match self {
            Self::Fixed(count) if count > Self::MOST => {
                Err(Error::Request(format!("a round can draft at most {} tokens, not {count}", Self::MOST)))
            }
            _ => Ok(()),
        }
    }

    /// The tokens of all the passes that can verify drafts for a batch of `sequences`.
    pub(crate) fn verified_tokens(self, sequences: usize) -> usize {
        match self {
            Self::Auto if sequences <= Self::AUTO_SEQUENCES => {
                Self::AUTO_COUNTS.iter().map(|count| sequences * (count + 1)).sum()
            }
            Self::Fixed(count @ 1..) => sequences.saturating_mul(count + 1),
            _ => 0,
        }
    }
}

/// A multi-token-prediction head: one more layer, which predicts the token after the next. Its cache is the state's
/// layer after the model's last.
pub trait DraftHead {
    /// Takes each token's final hidden state and the embedding of the token that follows it, both
    /// `[tokens, hidden_size]`, and writes the head's cache. Returns the head's residual stream so far.
    fn attend(&self, hidden: Tensor<2>, following: Tensor<2>, places: &Places, state: &mut State) -> Result<Tensor<2>>;

    /// From rows of that stream to hidden states, whose logits predict the token after the following one. Those states
    /// also stand in for the model's when the head drafts further.
    fn finish(&self, stream: Tensor<2>, state: &mut State) -> Result<Tensor<2>>;

    /// Calls [`Module::visit`].
    fn upload(&self, upload: &mut Upload);
}

/// A part of a model that moves with it, but is in none of its records and is not trained. A record then has the same
/// form whether or not a draft head was loaded.
#[derive(Clone, Debug)]
pub struct Unsaved<M>(pub M);

impl<M: Module> Module for Unsaved<M> {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn map<T: ModuleMapper>(self, _: &mut T) -> Self {
        self
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device))
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}

impl<M> ModuleDisplayDefault for Unsaved<M> {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&"not in records").optional()
    }
}

impl<M> ModuleDisplay for Unsaved<M> {}

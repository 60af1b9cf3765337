//! The layers that architectures are composed of. Activations are `[tokens, width]`, with the tokens
//! of all sequences flattened together.

mod attention;
mod feed_forward;
mod input;
mod linear;
mod moe;
mod norm;
mod residual;
mod vocabulary;

pub use attention::Attention;
pub use feed_forward::{ExpertLayout, FeedForward, Mlp};
pub use input::Input;
pub use linear::Linear;
pub use moe::Moe;
pub use norm::RmsNorm;
pub use residual::Residual;
pub use vocabulary::Vocabulary;

pub use crate::stage::Branch;

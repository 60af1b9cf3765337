//! Mixture-of-experts language models on [Burn](https://burn.dev).
//!
//! [`Model`] loads any supported checkpoint, and a [`chat::Chat`] holds a conversation with it.
//!
//! ```no_run
//! use burn_moe::chat::{Chat, Piece};
//! use burn_moe::{DeviceChoice, LoadOptions, Model, Tokenizer};
//!
//! let folder = "granite-3.1-1b-a400m-instruct";
//! let model = Model::load(folder, &LoadOptions::new(&DeviceChoice::Auto.open()?))?;
//! let tokenizer = Tokenizer::load(folder)?;
//! let mut chat = Chat::new(&model, &tokenizer, 4096)?;
//! for piece in chat.say("What are the three primary colors?")? {
//!     if let Piece::Answer(text) = piece? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), burn_moe::Error>(())
//! ```
//!
//! [`Model::generate`] continues a prompt as it stands. Beneath both, a [`Session`] feeds the model tokens and a
//! [`Sampler`] chooses the next. Threads can share a model and a tokenizer.
//!
//! ```
//! use burn_moe::{DeviceChoice, GenerateOptions, LoadOptions, Model, Tokenizer};
//!
//! # let folder = "tests/fixtures/granite_moe";
//! let model = Model::load(folder, &LoadOptions::new(&DeviceChoice::Cpu.open()?))?;
//! let tokenizer = Tokenizer::load(folder)?;
//!
//! let options = GenerateOptions::new(8).with_end_tokens(tokenizer.end_tokens());
//! let mut text = tokenizer.stream().until(tokenizer.stop_strings());
//! for id in model.generate(&tokenizer.encode("The three primary colors", true)?, &options)? {
//!     print!("{}", text.push(id?)?);
//!     if text.stopped() {
//!         break;
//!     }
//! }
//! println!("{}", text.finish()?);
//! # Ok::<(), burn_moe::Error>(())
//! ```
//!
//! The default build runs on the CPU. Features add AMD GPUs (`rocm`), NVIDIA GPUs (`cuda`), any GPU through
//! Vulkan (`vulkan`), GGUF files (`gguf`) and downloads from the Hugging Face hub (`hub`).

pub mod chat;
mod contain;
#[cfg(feature = "gguf")]
pub mod convert;
mod device;
mod error;
pub mod eval;
mod generate;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
mod rank;
mod reasoning;
mod sample;
mod session;
mod tokenizer;
mod turn;

pub use burn_moe_common::{
    CpuExperts, DeviceMemory, LoadOptions, Memory, Plan, PlannedTensor, Residency, Role, Snapshot,
};
pub use burn_moe_rocm::{Encoding, Implementation, Integers, Op, Ops, Policy, Schedule};
pub use device::DeviceChoice;
pub use error::{Error, Result};
pub use generate::{Cancel, FinishReason, GenerateOptions, Generation};
pub use model::{LoadProgress, Model};
pub use rank::Logprobs;
pub use sample::{Sampler, Sampling};
pub use session::{Logits, Session};
pub use tokenizer::{TextStream, Tokenizer};

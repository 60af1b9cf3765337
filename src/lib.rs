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
//! An [`engine::Engine`] runs many requests together, for any number of threads or async tasks. A [`Session`] feeds a
//! model tokens step by step, [`Model::forward`] gives tensors, and [`architecture`] is for models of your own.
//! [`Model::apply_lora`] and [`Model::loss`] fine-tune, [`Model::pruned`] removes experts, and [`nn`] has a layer for
//! your own Burn modules, on the [`ops`] that the models use.
//! [`Model::generate`] continues a prompt as it stands:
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
//! Vulkan (`vulkan`), conversion (`gguf`), downloads from the Hugging Face hub (`hub`) and other machines (`remote`).

pub mod architecture;
pub mod chat;
mod constraint;
mod contain;
#[cfg(feature = "gguf")]
pub mod convert;
mod device;
mod edit;
pub mod engine;
mod error;
pub mod eval;
mod families;
mod generate;
#[cfg(feature = "hub")]
pub mod hub;
mod logprobs;
mod model;
mod reasoning;
pub mod remote;
mod sample;
mod session;
mod tokenizer;
mod train;
mod turn;

pub use burn;
pub use burn_moe_common::{
    CpuExperts, DeviceMemory, Drafts, ExpertCacheSize, ExpertSet, LoadOptions, LoraConfig, Memory, Plan, PlannedTensor,
    PoolOptions, Residency, Role, Snapshot, StateSize,
};
pub use burn_moe_rocm as ops;
pub use burn_moe_rocm::{CacheType, CacheUse, Encoding, Implementation, Integers, Op, Ops, Policy, Schedule, nn};
pub use constraint::{Constraint, Format};
pub use device::DeviceChoice;
pub use error::{Error, Result};
pub use families::BuiltIn;
pub use generate::{Cancel, FinishReason, GenerateOptions, Generation};
pub use logprobs::Logprobs;
pub use model::{LoadProgress, Model};
pub use sample::{LogitsProcessor, Sampler, Sampling};
pub use session::{Logits, Output, Session};
pub use tokenizer::{TextStream, Tokenizer};

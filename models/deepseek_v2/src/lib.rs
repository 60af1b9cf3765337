//! DeepSeek-V2 and V2-Lite as a Burn module.
//!
//! ```
//! use burn::tensor::{DType, Device};
//! use burn_moe_common::{Architecture, Checkpoint, LanguageModel, LoadOptions, Pass, StateSize};
//! use burn_moe_deepseek_v2::DeepSeekV2;
//! use burn_moe_rocm::Place;
//!
//! # let folder = "../../tests/fixtures/deepseek_v2_lite";
//! let device = Device::flex();
//! let model = DeepSeekV2::load(&Checkpoint::open(folder)?, &LoadOptions::new(&device))?;
//!
//! // A prompt of three tokens, and the logits of only its last.
//! let prompt: Vec<_> = [17, 4, 9].into_iter().zip(0..).map(|(id, at)| (id, Place::new(0, at))).collect();
//! let logits = model.forward(&Pass::new(&prompt, &device)?.with_outputs(&[2])?, &mut model.new_state(1, 64)?)?;
//! assert_eq!(logits.dims(), [1, model.config().vocab_size]);
//!
//! // This small model caches a latent of 64 and a rotated key of 16, for a token in each of 2 layers.
//! let one_token = StateSize::unpaged(1, 1, None);
//! assert_eq!(model.state_layout().bytes(&one_token, DType::F32), 2 * (64 + 16) * 4);
//! # Ok::<(), burn_moe_common::Error>(())
//! ```

mod attention;
mod config;
mod gguf;
mod model;
mod weights;

pub use model::DeepSeekV2;

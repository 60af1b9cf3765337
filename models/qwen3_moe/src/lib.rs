//! Qwen3.5 (MoE and dense; text only), Qwen3-MoE and Qwen3 as a Burn module.
//!
//! ```
//! use burn::tensor::Device;
//! use burn_moe_common::{Architecture, Checkpoint, LanguageModel, LoadOptions, Pass};
//! use burn_moe_qwen3::Qwen3;
//! use burn_moe_rocm::Place;
//!
//! # let folder = "../../tests/fixtures/qwen3_5_moe";
//! let device = Device::flex();
//! let model = Qwen3::load(&Checkpoint::open(folder)?, &LoadOptions::new(&device))?;
//!
//! // Two tokens of one sequence, in slot 0 of a state with room for 64.
//! let mut state = model.new_state(1, 64)?;
//! let prompt = Pass::new(&[(17, Place::new(0, 0)), (4, Place::new(0, 1))], &device)?;
//! assert_eq!(model.forward(&prompt, &mut state)?.dims(), [2, model.config().vocab_size]);
//!
//! // Recurrent state cannot be cut back, so trying a third token twice takes a snapshot.
//! let (after_prompt, next) = (state.snapshot(0, 2)?, Pass::new(&[(9, Place::new(0, 2))], &device)?);
//! let first = model.forward(&next, &mut state)?;
//! state.restore(0, &after_prompt)?;
//! assert_eq!(model.forward(&next, &mut state)?.into_data(), first.into_data());
//! # Ok::<(), burn_moe_common::Error>(())
//! ```

mod config;
mod delta_net;
mod draft;
mod gguf;
mod model;
mod weights;

pub use model::Qwen3;

//! What the burn-moe model crates share: configuration, layers, state and loading.
//!
//! A model crate implements [`Architecture`], which builds it from a [`Loader`], and
//! [`LanguageModel`], which runs it. A model is immutable; what changes lives in a [`State`].

pub mod config;
pub mod convert;
mod draft;
#[doc(hidden)]
pub mod edit;
mod error;
pub mod gguf;
#[doc(hidden)]
pub mod importance;
pub mod layers;
mod load;
mod model;
mod pass;
#[doc(hidden)]
pub mod stage;
mod state;
mod yarn;

pub use burn_moe_checkpoint::Checkpoint;
pub use draft::{DraftHead, Drafts, Unsaved};
pub use edit::{ExpertSet, LoraConfig, Part};
pub use error::{Error, Result};
pub use importance::Tap;
#[doc(hidden)]
pub use load::Share;
pub use load::{
    CpuExperts, DeviceMemory, ExpertCacheSize, LoadOptions, Loader, Memory, Plan, PlannedTensor, PoolOptions,
    Residency, Role, Stored, Upload,
};
pub use model::{Architecture, LanguageModel};
pub use pass::Pass;
pub use state::{CacheSpec, ExpertScores, Snapshot, State, StateLayout, StateSize};
#[doc(hidden)]
pub use state::{Tape, Trace};

//! What it takes to write an architecture of your own.
//!
//! Implement [`LanguageModel`], which runs it, and [`Architecture`], which builds it from a [`Loader`]. Then
//! [`Model::load_as`](crate::Model::load_as) loads it, and sessions, graphs, the engine and evaluation all take it.
//! `examples/olmoe` in the repository is a whole one.

pub use burn_moe_common::{
    Architecture, CacheSpec, DraftHead, Error, LanguageModel, Loader, Part, Result, Role, State, StateLayout, Stored,
    Unsaved, Upload, config, layers,
};
pub use burn_moe_rocm::{
    Cache, DeltaNetWeights, Experts, KeySharing, Layout, Master, Op, Ops, Places, Rotary, Router, Routes, Weight,
};
pub use serde_json::Value;

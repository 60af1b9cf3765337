//! Whole models against transformers.
//!
//! Tests named `gpu_*` need a GPU feature and a device, real or interpreted. Those in `oracles`,
//! `published` and `trained` need the folder that `BURN_MOE_DATA` names, and `trained` also the default model from the
//! hub. All of these are ignored unless asked for.

#[macro_use]
mod support;

#[cfg(feature = "gguf")]
mod calibration;
mod chat;
mod compiling;
mod constraints;
mod control_tokens;
#[cfg(feature = "gguf")]
mod convert;
mod engine;
mod eval;
mod expert_cache;
mod fixtures;
mod gguf;
mod loading;
mod mapping;
mod memory;
mod mutations;
mod oracles;
mod outside;
mod placement;
mod pruning;
mod published;
mod quantised;
mod released;
mod replies;
mod saving;
mod sessions;
mod settings;
mod small_trained;
mod templates;
mod text;
mod tokenizer_config;
#[cfg(feature = "hub")]
mod trained;
mod training;
mod variations;

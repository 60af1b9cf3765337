//! Running some of a model's layers on other machines.
//!
//! Each of those runs a [`Worker`] with its own copy of the model. A client names them in
//! [`LoadOptions::with_workers`](crate::LoadOptions::with_workers), keeps the vocabulary and the first layers, and
//! gives each worker a run of the others by its memory.
//!
//! ```no_run
//! use burn_moe::{DeviceChoice, LoadOptions, Model};
//!
//! let options = LoadOptions::new(&DeviceChoice::Auto.open()?).with_workers(&["192.168.1.20:7070"]);
//! let model = Model::load("DeepSeek-V2-Q4_K_M.gguf", &options)?;
//! # Ok::<(), burn_moe::Error>(())
//! ```
//!
//! Requests travel as a custom op of Burn's remote backend, over a WebSocket that is not encrypted.

#![cfg_attr(not(feature = "remote"), allow(dead_code, reason = "nothing can connect without the feature"))]

#[cfg(feature = "remote")]
mod connection;
#[cfg(feature = "remote")]
mod identity;
#[cfg(feature = "remote")]
mod key;
mod link;
mod message;
#[cfg(feature = "remote")]
mod stage;
#[cfg(feature = "remote")]
mod worker;

pub(crate) use link::{Handle, Workers};
pub(crate) use message::{Reply, Request, StagePass, is_stream};
#[cfg(feature = "remote")]
pub use worker::Worker;

/// The environment variable that holds the key which a worker and its clients share.
pub const KEY_VARIABLE: &str = "BURN_MOE_WORKER_KEY";

/// What stands in for the transport in a build without it.
#[cfg(not(feature = "remote"))]
mod connection {
    use std::net::SocketAddr;

    use super::{Reply, Request};

    const LACKING: &str = "this build of burn-moe lacks the `remote` feature";

    pub enum Connection {}

    impl Connection {
        pub fn probe(_: &str) -> Result<SocketAddr, String> {
            Err(LACKING.into())
        }

        pub fn open(_: SocketAddr) -> Result<Self, String> {
            Err(LACKING.into())
        }

        pub fn call(&self, _: &Request) -> Result<Reply, String> {
            match *self {}
        }
    }
}

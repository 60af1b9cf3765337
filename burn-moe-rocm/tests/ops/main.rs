//! One suite for every implementation, against plain F64 loops.
//!
//! Tests named `gpu_*` need a GPU feature and a device, real or interpreted, so they are ignored unless
//! asked for. Those in `large` also need tens of gigabytes on it. Those in `budgets` and `faults` need the
//! AMD interpreter and a process each: `.ci/amd` runs them.

#[macro_use]
mod support;

mod attention;
mod budgets;
mod caches;
mod contract;
mod experts;
mod fallback;
#[cfg(feature = "rocm")]
mod faults;
mod gradients;
mod large;
mod linear;
mod mapped;
mod memory;
mod norm;
mod overlap;
mod packed;
mod prologues;
mod records;
mod recurrent;
mod reference;
mod relaxed;
mod router;
mod samples;
mod sampling;
mod shapes;
mod sparse;
mod store;

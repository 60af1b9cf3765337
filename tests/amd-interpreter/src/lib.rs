//! A stand-in for `libamdhip64` that interprets AMD code objects on the CPU.
//!
//! `hip` takes the program's calls. `code_object` has `llvm-objdump` disassemble a kernel, and `program` decodes that
//! text once, into closures with resolved operands. `workgroup` runs them wave by wave, while `global` and `shared`
//! check every access. The README lists the settings, the faults and what is not modelled.

#![cfg(target_os = "linux")]
#![allow(clippy::needless_range_loop, reason = "a lane number is the natural index into a register")]

mod code_object;
mod cross_lane;
mod global;
mod hip;
mod load_store;
mod matrix;
mod memory;
mod ops;
mod parse;
mod pinned;
mod program;
mod report;
mod scalar;
mod settings;
mod shared;
mod source;
mod stream;
#[cfg(test)]
mod tests;
mod vector;
mod wave;
mod workgroup;

//! Mixture-of-experts ops for [Burn](https://burn.dev): a router, grouped GEMM, and the few other
//! ops that a decoder-only model needs, over weights that stay in their stored form.
//!
//! Every op is a method of [`Ops`] and exists three ways: as CubeCL kernels (features `rocm`, `cuda`
//! and `vulkan`), as SIMD code for the Flex CPU backend, and as composable tensor code, which is its
//! definition and runs everywhere else. The tensors' device picks among them. Under autodiff, the products have a
//! native backward pass, and [`nn`] has a layer to train.
//!
//! ```
//! use burn::module::Param;
//! use burn::tensor::{DType, Device, Distribution, Tensor};
//! use burn_moe_rocm::{Experts, Layout, Ops, Router, Weight};
//!
//! let (device, normal) = (Device::flex(), Distribution::Normal(0.0, 0.1));
//! let (experts, hidden, width) = (8, 64, 32);
//!
//! // F16 in memory, F32 in the arithmetic.
//! let stack = |shape: [usize; 3]| {
//!     let stored = Tensor::<3>::random(shape, normal, &device).cast(DType::F16);
//!     Weight::stack(Param::from_tensor(stored), DType::F32)
//! };
//! let layer = Experts::fused(stack([experts, 2 * width, hidden]), stack([experts, hidden, width]));
//! let gate = Param::from_tensor(Tensor::random([experts, hidden], normal, &device));
//! let gate = Weight::dense(gate, Layout::OutIn, DType::F32);
//!
//! let ops = Ops::default();
//! let x = Tensor::<2>::random([5, hidden], normal, &device);
//! let routes = ops.route(ops.linear(x.clone(), &gate)?, Router::top(2).renormalized(true))?;
//! assert_eq!(ops.experts(x, &layer, &routes)?.dims(), [5, hidden]);
//! # Ok::<(), burn_moe_rocm::Error>(())
//! ```
//!
//! # Numerical contract
//!
//! Below, `r` rounds to the dtype of the activations, to nearest even. The native ops promise:
//!
//! - Dot products, router probabilities, norm statistics, softmax and recurrent state are F32.
//! - A kept weight behaves as if it had been expanded to its value dtype, but is never copied.
//! - The same input on the same device gives the same bits.
//! - Nothing is read back to the host, so every op can be captured in a graph.
//!
//! The composable path rounds at the same points, but may copy weights, reads ids and positions
//! back to the host and, on NVIDIA, multiplies F32 as TF32.

mod autodiff;
mod cache_layout;
mod composable;
mod cpu;
mod device;
mod error;
mod extension;
#[cfg(feature = "gpu")]
mod gpu;
mod gpus;
mod instructions;
pub mod nn;
mod ops;
mod packed;
mod pages;
mod policy;
mod q8_0;
mod sampling;
mod store;
mod weight;

pub use device::{DeviceInfo, compile_ahead, device_name, gpu_memory, gpu_of, overlap_kernels, size_class};
pub use error::{Error, Result};
#[cfg(feature = "cuda")]
pub use gpu::devices::open_cuda;
#[cfg(feature = "rocm")]
pub use gpu::devices::open_rocm;
#[cfg(feature = "vulkan")]
pub use gpu::devices::open_vulkan;
pub use gpus::{Api, Gpu, GpuKind, GpuMemory};
pub use ops::attention::Rotary;
pub use ops::cache::{Cache, CacheType};
pub use ops::delta_net::DeltaNetWeights;
pub use ops::experts::Experts;
#[doc(hidden)]
pub use ops::graph_io::{GraphInput, GraphOutput};
pub use ops::ids::Ids;
pub use ops::norm::PreNorm;
pub use ops::places::{PageTable, Place, PlaceTable, Places};
pub use ops::recurrent::KeySharing;
pub use ops::router::{Router, Routes};
pub use ops::sample::Draws;
pub use ops::sparse::SparseBlock;
pub use packed::{IntegerRow, Packed};
pub use policy::{Implementation, Op, Ops, Policy, Schedule};
pub use sampling::{Draw, top_logits};
pub use store::{CacheUse, ExpertCache, SlotPlan};
pub use weight::{Counted, Encoding, Integers, Layout, Lora, Master, Weight};

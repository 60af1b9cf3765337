//! The implementations under test, and data that is the same on the host and on a device.

use burn::module::Param;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_moe_rocm::{Experts, Layout, Ops, Place, Places, Policy, Routes, Schedule, Weight};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::reference::{Layer, round};

pub const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// Makes one test of each `fn(&On)` for each of the named implementations.
macro_rules! tests {
    ($implementations:tt for $($case:ident),+ $(,)?) => { $(tests!(@case $case $implementations);)+ };
    (@case $case:ident everywhere) => { tests!(@case $case [cpu_native cpu_composable | gpu_direct gpu_tiled gpu_composable]); };
    (@case $case:ident natively) => { tests!(@case $case [cpu_native | gpu_direct gpu_tiled]); };
    (@case $case:ident unscheduled) => { tests!(@case $case [cpu_native cpu_composable | gpu_native gpu_composable]); };
    (@case $case:ident [$($cpu:ident)* | $($gpu:ident)*]) => {
        mod $case {
            $(#[test]
            fn $cpu() {
                super::$case(&$crate::support::On::$cpu());
            })*
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $gpu() {
                super::$case(&$crate::support::On::$gpu());
            })*
        }
    };
}

/// An implementation.
pub struct On {
    pub device: Device,
    pub ops: Ops,
    /// Whether F32 operands may keep only 11 bits: as TF32 in Burn's own product, or as F16 in a relaxed one.
    pub may_round_f32: bool,
}

type Open = fn() -> burn_moe_rocm::Result<Device>;

fn gpu() -> Device {
    // Gives every tensor an allocation of its own, so that the interpreter or a sanitizer sees an overrun
    // that would otherwise land in a pool.
    #[cfg(feature = "gpu")]
    {
        use cubecl::config::memory::PersistentMemory;
        use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

        static CONFIGURED: std::sync::Once = std::sync::Once::new();
        CONFIGURED.call_once(|| {
            let mut config = CubeClRuntimeConfig::default();
            config.memory.persistent_memory = PersistentMemory::Enforced;
            CubeClRuntimeConfig::set(config);
        });
    }
    let attempts: Vec<(&str, Open)> = vec![
        #[cfg(feature = "rocm")]
        ("rocm:0", || burn_moe_rocm::open_rocm(0)),
        #[cfg(feature = "cuda")]
        ("cuda:0", || burn_moe_rocm::open_cuda(0)),
        #[cfg(feature = "vulkan")]
        ("vulkan:0", || burn_moe_rocm::open_vulkan(0, true)),
    ];
    let wanted = std::env::var("BURN_MOE_DEVICE");
    let attempts = attempts.iter().filter(|(name, _)| wanted.as_ref().ok().is_none_or(|wanted| wanted == name));
    attempts.map(|(_, open)| open()).find_map(Result::ok).expect("no GPU, or no GPU feature")
}

impl On {
    pub fn cpu_native() -> Self {
        Self { device: Device::flex(), ops: Ops::new(Policy::Native), may_round_f32: false }
    }

    pub fn cpu_composable() -> Self {
        Self { ops: Ops::new(Policy::Composable), ..Self::cpu_native() }
    }

    pub fn gpu_native() -> Self {
        Self { device: gpu(), ..Self::cpu_native() }
    }

    pub fn gpu_direct() -> Self {
        Self { ops: Ops::new(Policy::Native).with_schedule(Schedule::Direct), ..Self::gpu_native() }
    }

    pub fn gpu_tiled() -> Self {
        Self { ops: Ops::new(Policy::Native).with_schedule(Schedule::Tiled), ..Self::gpu_native() }
    }

    pub fn gpu_composable() -> Self {
        Self { device: gpu(), ops: Ops::new(Policy::Composable), may_round_f32: true }
    }

    /// BF16 if its device has it.
    pub fn half(&self) -> DType {
        if self.device.supports_dtype(DType::BF16) { DType::BF16 } else { DType::F16 }
    }

    pub fn tensor<const D: usize>(&self, values: &[f64], shape: [usize; D], dtype: DType) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values.to_vec(), shape).convert_dtype(dtype), (&self.device, dtype))
    }

    pub fn ids<const D: usize>(&self, ids: &[i64], shape: [usize; D], dtype: DType) -> Tensor<D, Int> {
        Tensor::from_data(TensorData::new(ids.to_vec(), shape), (&self.device, dtype))
    }

    /// From values in `[out, in]` order, whatever the layout.
    pub fn dense(
        &self,
        values: &[f64],
        [out, depth]: [usize; 2],
        layout: Layout,
        [stored, dtype]: [DType; 2],
    ) -> Weight {
        let tensor = if layout == Layout::OutIn {
            self.tensor(values, [out, depth], stored)
        } else {
            let transposed: Vec<f64> = (0..out * depth).map(|at| values[at % out * depth + at / out]).collect();
            self.tensor(&transposed, [depth, out], stored)
        };
        Weight::dense(Param::from_tensor(tensor), layout, dtype)
    }

    pub fn stack(&self, values: &[f64], shape: [usize; 3], [stored, dtype]: [DType; 2]) -> Weight {
        Weight::stack(Param::from_tensor(self.tensor(values, shape, stored)), dtype)
    }

    /// With gate and up in one tensor.
    pub fn experts(&self, layer: &Layer, dtypes: [DType; 2]) -> Experts {
        let [experts, width, hidden] = layer.shape;
        let halves = |expert| [&layer.gate, &layer.up].map(|half| &half[expert * width * hidden..][..width * hidden]);
        let gate_up = (0..experts).flat_map(halves).collect::<Vec<_>>().concat();
        let down = self.stack(&layer.down, [experts, hidden, width], dtypes);
        Experts::fused(self.stack(&gate_up, [experts, 2 * width, hidden], dtypes), down)
    }

    pub fn routes(&self, ids: &[i64], weights: &[f64], top_k: usize) -> Routes {
        let shape = [ids.len() / top_k, top_k];
        Routes::new(self.ids(ids, shape, DType::I32), self.tensor(weights, shape, DType::F32))
    }

    /// From each token's slot and position.
    pub fn places(&self, pass: &[(usize, usize)]) -> Places {
        Places::new(&pass.iter().map(|&(slot, position)| Place::new(slot, position)).collect::<Vec<_>>(), &self.device)
            .unwrap()
    }

    /// No element may be further off than a fixed share of the largest: two units in the last place
    /// for the half types, whose results are rounded, and the noise of a long sum for F32.
    #[track_caller]
    pub fn assert_close<const D: usize>(&self, found: Tensor<D>, expected: &[f64], case: &str) {
        let share = match found.dtype() {
            DType::BF16 => 2f64.powi(-6),
            _ if self.may_round_f32 => 2f64.powi(-8),
            DType::F16 => 2f64.powi(-9),
            _ => 1e-5,
        };
        let (found, limit) = (values(found), share * expected.iter().fold(0.0, |most, value| value.abs().max(most)));
        assert_eq!(found.len(), expected.len(), "{case}");
        for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert!((found - expected).abs() <= limit, "{case}: element {at} is {found}, not {expected} ± {limit}");
        }
    }
}

pub fn prompt(slot: usize, positions: std::ops::Range<usize>) -> Vec<(usize, usize)> {
    positions.map(|position| (slot, position)).collect()
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

pub fn integers<const D: usize>(tensor: Tensor<D, Int>) -> Vec<i64> {
    tensor.into_data().iter().collect()
}

pub struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Uniform in `±limit`, and exact in `dtype`.
    pub fn floats(&mut self, count: usize, limit: f64, dtype: DType) -> Vec<f64> {
        (0..count).map(|_| round(self.0.random_range(-limit..limit), dtype)).collect()
    }

    pub fn below(&mut self, count: usize, limit: usize) -> Vec<i64> {
        (0..count).map(|_| self.0.random_range(0..limit as i64)).collect()
    }

    /// Scaled so that activations stay near 1.
    pub fn layer(&mut self, shape @ [experts, width, hidden]: [usize; 3], dtype: DType) -> Layer {
        let mut matrices = |depth: usize| self.floats(experts * width * hidden, 3.0 / (depth as f64).sqrt(), dtype);
        Layer { shape, gate: matrices(hidden), up: matrices(hidden), down: matrices(width) }
    }
}

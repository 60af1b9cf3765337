//! The choice between native and composable code.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};

use crate::error::require;
use crate::{Encoding, Error, Result, device_name};

/// The ops, with the caller's choice of implementation. See the [crate] documentation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ops {
    policy: Policy,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) relaxed: bool,
}

/// What to do about native code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Use native code where it exists. Elsewhere fall back, and say so once through `tracing`.
    #[default]
    Auto,
    /// Require native code: a missing kernel is an [`Error::MissingKernel`].
    Native,
    /// Never use native code for an op. Copies into a buffer in place have no composable form, and ignore the policy.
    Composable,
}

/// How a GPU divides a matrix product or the delta rule. The CPU has one way, and ignores this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// For few tokens, as in decode: no sort and no padding, split along the depth when the grid is small.
    Direct,
    /// For many tokens, as in prefill: a counting sort on the device, then tiles on the matrix cores.
    Tiled,
}

/// The code that runs an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Implementation {
    /// CubeCL kernels.
    Gpu,
    /// Threaded SIMD code on the Flex backend.
    Cpu,
    /// Burn's own tensor ops.
    Composable,
}

/// An op, with the sizes that decide whether it has a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// [`Ops::linear`] and [`Ops::mlp`].
    Linear,
    /// [`Ops::embedding`].
    Embedding,
    /// [`Ops::route`], among this many experts.
    Router(usize),
    /// [`Ops::grouped_gemm`] and [`Ops::experts`], over this many experts.
    GroupedGemm(usize),
    /// [`Ops::rms_norm`] and its variants.
    RmsNorm,
    /// [`Ops::attention`], with heads of this width.
    Attention(usize),
    /// [`Ops::latent_attention`], with these latent and rotated widths.
    LatentAttention(usize, usize),
    /// [`Ops::split_heads`].
    SplitHeads,
    /// [`Ops::causal_conv`].
    CausalConv,
    /// [`Ops::delta_rule`], with keys and values of these widths.
    DeltaRule(usize, usize),
    /// [`Ops::argmax`].
    Argmax,
    /// [`Ops::sample`], from a vocabulary of this size.
    Sample(usize),
    /// [`Ids::overwrite`](crate::Ids::overwrite), and the copying of a [`Cache`](crate::Cache).
    Copy,
    /// The making of [`Places`](crate::Places), which has no kernel.
    Places,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Linear => "linear",
            Self::Embedding => "embedding",
            Self::Router(_) => "router",
            Self::GroupedGemm(_) => "grouped GEMM",
            Self::RmsNorm => "RMS norm",
            Self::Attention(_) => "attention",
            Self::LatentAttention(..) => "latent attention",
            Self::SplitHeads => "head split",
            Self::CausalConv => "causal convolution",
            Self::DeltaRule(..) => "delta rule",
            Self::Argmax => "argmax",
            Self::Sample(_) => "sampling",
            Self::Copy => "copy",
            Self::Places => "places",
        })
    }
}

impl Ops {
    /// Ops that follow `policy`.
    pub fn new(policy: Policy) -> Self {
        Self { policy, schedule: None, relaxed: false }
    }

    /// Forces one GPU schedule whatever the number of tokens, for tests and benchmarks.
    #[must_use]
    pub fn with_schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Lets kernels take any faster way through packed weights that costs no more accuracy than BF16 does.
    /// Their values are then not always rounded to the value dtype before they are multiplied.
    ///
    /// On Vulkan, tiled GEMMs and prefill attention may also round their F32 operands to F16, to reach matrix cores.
    /// Activations are scaled to fit, but weights must be within F16's range.
    #[must_use]
    pub fn relaxed(self) -> Self {
        Self { relaxed: true, ..self }
    }

    /// The code that would run `op`, so that a loader can decide before it uploads anything.
    ///
    /// `encoding` is that of the op's weight, if it has one; `dtype` is that of the activations.
    pub fn implementation(
        &self,
        op: Op,
        encoding: Option<Encoding>,
        dtype: DType,
        device: &Device,
    ) -> Result<Implementation> {
        if self.policy == Policy::Composable {
            return Ok(Implementation::Composable);
        }
        native(op, dtype, device).or_else(|reason| {
            let missing = Error::MissingKernel {
                op,
                encoding: encoding.map(Box::new),
                dtype,
                device: device_name(device),
                reason,
            };
            if self.policy == Policy::Native {
                return Err(missing);
            }
            warn_once(format!("{missing}; running composable code instead"));
            Ok(Implementation::Composable)
        })
    }

    /// Whether native code runs `op` on inputs that live on `devices`, which must be one device.
    pub(crate) fn runs_native(
        &self,
        op: Op,
        encoding: Option<Encoding>,
        dtype: DType,
        devices: &[Device],
    ) -> Result<bool> {
        // One input under autodiff is enough to put the whole op there.
        let device = devices.iter().find(|device| device.is_autodiff()).unwrap_or(&devices[0]);
        for other in devices {
            require!(
                op,
                other == device,
                "inputs are on two devices, {} and {}",
                device_name(device),
                device_name(other)
            );
        }
        Ok(self.implementation(op, encoding, dtype, device)? != Implementation::Composable)
    }
}

/// The native implementation for this case, or the reason that there is none.
fn native(op: Op, dtype: DType, device: &Device) -> std::result::Result<Implementation, String> {
    if device.is_autodiff() && !matches!(op, Op::Linear | Op::GroupedGemm(_) | Op::Router(_) | Op::Embedding) {
        return Err("only products, the router and the embedding track gradients natively".into());
    }
    if Encoding::of(dtype).is_none() {
        return Err("native ops take f32, bf16 and f16".into());
    }
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => Ok(Implementation::Cpu),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device) => crate::gpu::supports(op, dtype, device).map(|()| Implementation::Gpu),
        #[allow(unreachable_patterns, reason = "the application's Burn features decide which backends exist")]
        _ => Err("this backend has no native ops; GPUs need the `rocm`, `cuda` or `vulkan` feature".into()),
    }
}

pub(crate) fn warn_once(message: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(message.clone()) {
        tracing::warn!("{message}");
    }
}

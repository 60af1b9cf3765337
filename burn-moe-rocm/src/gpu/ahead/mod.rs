//! Compiling kernels before they are needed, side by side.
//!
//! CubeCL compiles a kernel at its first launch, on the device's one thread. In a *dry run*, our launches go to a
//! stand-in for the device instead. It has them compiled into CubeCL's kernel cache, where the device then finds them.

#[cfg(any(feature = "rocm", feature = "cuda"))]
mod stand_in;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use burn::tensor::{Device, StreamId};
use burn_cubecl::CubeDevice;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::device::DeviceId;
use cubecl::prelude::Client;

use super::cube_device;

#[derive(Default)]
struct DryRuns {
    /// The streams that are in a dry run, each with one of its devices.
    running: Vec<(StreamId, DeviceId)>,
    stand_ins: HashMap<DeviceId, Option<Client>>,
}

fn dry_runs() -> MutexGuard<'static, DryRuns> {
    static ALL: LazyLock<Mutex<DryRuns>> = LazyLock::new(Mutex::default);
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The client that takes the launches for `device`, if the current stream is in a dry run.
pub fn stand_in(device: &CubeDevice) -> Option<Client> {
    let all = dry_runs();
    all.running.contains(&(StreamId::current(), device.to_id())).then(|| all.stand_ins.get(&device.to_id())?.clone())?
}

/// Runs `work` with its kernels compiled but not launched. See [`compile_ahead`](crate::compile_ahead).
pub fn dry_run(devices: &[Device], work: impl FnOnce()) {
    let Some(stand_ins) = devices.iter().map(start).collect::<Option<Vec<_>>>() else { return };
    let dry_run = DryRun::begin(devices);
    work();
    drop(dry_run);
    // A kernel that failed here fails again when it is launched, with its cause.
    stand_ins.iter().for_each(|stand_in| drop(stand_in.flush()));
}

/// The device's stand-in, if it can have one. A second Vulkan server would open the device again.
fn start(device: &Device) -> Option<Client> {
    let device = &cube_device(device)?;
    let new = || match device {
        _ if !CubeClRuntimeConfig::get().compilation.cache => None,
        #[cfg(feature = "rocm")]
        CubeDevice::Hip(_) => stand_in::start::<cubecl::hip::HipRuntime>(&device.client()),
        #[cfg(feature = "cuda")]
        CubeDevice::Cuda(_) => stand_in::start::<cubecl::cuda::CudaRuntime>(&device.client()),
        _ => None,
    };
    // Not under the lock, which a launch on the device's thread may be waiting for.
    let known = dry_runs().stand_ins.get(&device.to_id()).cloned();
    known.unwrap_or_else(|| {
        let started = new();
        dry_runs().stand_ins.entry(device.to_id()).or_insert(started).clone()
    })
}

/// A guard that keeps a stream in a dry run until it is dropped. Fusion launches ops some time after they are called,
/// so both ends wait for it.
struct DryRun<'a> {
    devices: &'a [Device],
    stream: StreamId,
}

impl<'a> DryRun<'a> {
    fn begin(devices: &'a [Device]) -> Self {
        let dry_run = Self { devices, stream: StreamId::current() };
        dry_run.wait();
        dry_runs().running.extend(dry_run.keys());
        dry_run
    }

    fn keys(&self) -> Vec<(StreamId, DeviceId)> {
        self.devices.iter().filter_map(cube_device).map(|device| (self.stream, device.to_id())).collect()
    }

    /// Waits for every device. A failure shows at the next read.
    fn wait(&self) {
        self.devices.iter().for_each(|device| drop(device.sync()));
    }
}

impl Drop for DryRun<'_> {
    fn drop(&mut self) {
        self.wait();
        let own = self.keys();
        dry_runs().running.retain(|key| !own.contains(key));
    }
}

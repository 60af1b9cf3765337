//! Vulkan devices: their numbers, and what the kernels need of one.

use std::sync::LazyLock;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, DeviceType};
use burn_cubecl::CubeDevice;
use cubecl::ir::features::TypeUsage;

use super::launch::{CHUNK, UNITS, element};

/// Discrete GPUs first, and drivers that run on the CPU last. Listing them loads every driver, so it is done once.
pub static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| Device::enumerate(DeviceType::Vulkan).to_vec());

/// The shared memory that the largest tile takes in F32, rounded up to what desktop drivers offer at least.
const SHARED_BYTES: usize = 32 << 10;

/// Whether it is a driver that runs on the CPU, such as lavapipe.
pub fn is_software(device: &Device) -> bool {
    let kind = cubecl::wgpu::WgpuDeviceKind::Cpu;
    matches!(device.as_dispatch(), DispatchDevice::Cube(CubeDevice::Wgpu(device)) if device.kind == kind)
}

/// What the device lacks, if anything.
pub fn check(device: &CubeDevice, dtype: DType) -> Result<(), String> {
    let client = device.client();
    let (properties, hardware) = (client.properties(), &client.properties().hardware);
    let stores = |dtype| properties.type_usage(element(dtype)).contains(TypeUsage::Buffer);
    let needs = [
        (dtype != DType::BF16, "activations in f32 or f16 on Vulkan"),
        // An older driver gets WGSL in place of SPIR-V, and then lacks this.
        (properties.features.device_memory_scope, "Vulkan 1.2"),
        (
            stores(DType::F16) && stores(DType::U16) && stores(DType::I64),
            "16-bit floats, and 16-bit and 64-bit integers",
        ),
        (hardware.plane_size_min as usize >= CHUNK, "subgroups of at least 8 lanes"),
        (hardware.max_units_per_cube as usize >= UNITS, "workgroups of 256 threads"),
        (hardware.max_shared_memory_size >= SHARED_BYTES, "32 KiB of shared memory"),
    ];
    needs.iter().find(|(has, _)| !has).map_or(Ok(()), |(_, what)| Err(format!("the kernels need {what}")))
}

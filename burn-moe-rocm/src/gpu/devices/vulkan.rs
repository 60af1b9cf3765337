//! Vulkan devices: their numbers, their memory, and what the kernels need of one.

use std::sync::LazyLock;

use ash::vk;
use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};
use burn_cubecl::CubeDevice;
use cubecl::ir::features::TypeUsage;
use cubecl::wgpu::{WgpuDeviceKind, wgpu};

use super::kernel_cache;
use crate::gpu::hardware::SHARED_BYTES;
use crate::gpu::launch::{CHUNK, THREADS, element};
use crate::gpus::Driver;
use crate::{Api, Error, Gpu, GpuKind, GpuMemory};

const AMD: u32 = 0x1002;
const NVIDIA: u32 = 0x10de;

pub struct Vulkan;

/// Every Vulkan device with its wgpu adapter: discrete GPUs first, and drivers that run on the CPU last. Listing them
/// loads every driver, so it is done once.
static DEVICES: LazyLock<Vec<(Device, wgpu::Adapter)>> = LazyLock::new(|| {
    let devices = Device::enumerate(burn::tensor::DeviceType::Vulkan).to_vec();
    let backends = wgpu::Backends::VULKAN;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapters = cubecl::future::block_on(instance.enumerate_adapters(backends));
    // CubeCL numbers the adapters of each type in the order that wgpu lists them.
    let with_adapter = |device: Device| {
        let DispatchDevice::Cube(CubeDevice::Wgpu(wgpu_device)) = device.as_dispatch() else { return None };
        let (kind, nth) = match wgpu_device.kind {
            WgpuDeviceKind::DiscreteGpu(nth) => (wgpu::DeviceType::DiscreteGpu, nth),
            WgpuDeviceKind::IntegratedGpu(nth) => (wgpu::DeviceType::IntegratedGpu, nth),
            WgpuDeviceKind::VirtualGpu(nth) => (wgpu::DeviceType::VirtualGpu, nth),
            WgpuDeviceKind::Other(nth) => (wgpu::DeviceType::Other, nth),
            WgpuDeviceKind::Cpu => (wgpu::DeviceType::Cpu, 0),
            _ => return None,
        };
        let adapter = adapters.iter().filter(|adapter| adapter.get_info().device_type == kind).nth(nth)?;
        Some((device, adapter.clone()))
    };
    let mut devices: Vec<_> = devices.into_iter().filter_map(with_adapter).collect();
    devices.sort_by_key(|(_, adapter)| kind(adapter) as u8);
    devices
});

/// The index of a Vulkan device: the `N` of `vulkan:N`.
pub fn index_of(device: &Device) -> Option<usize> {
    DEVICES.iter().position(|(known, _)| known == device)
}

impl Driver for Vulkan {
    fn gpus(&self) -> crate::Result<Vec<Gpu>> {
        let describe = |(index, (_, adapter)): (usize, &(Device, wgpu::Adapter))| {
            let info = adapter.get_info();
            let queried = query(adapter);
            let is_old = queried.is_none_or(|queried| queried.version < vk::API_VERSION_1_2);
            Gpu {
                api: Api::Vulkan,
                index,
                name: info.name,
                target: format!("{} {}", info.driver, info.driver_info).trim().into(),
                kind: kind(adapter),
                native_api: [(AMD, Api::Rocm), (NVIDIA, Api::Cuda)]
                    .into_iter()
                    .find_map(|(vendor, api)| (vendor == info.vendor).then_some(api)),
                total_memory: queried.map_or(0, |queried| queried.total),
                problem: is_old.then(|| "its driver is older than Vulkan 1.2".into()),
            }
        };
        if DEVICES.is_empty() {
            Err(Api::Vulkan.no_gpu())
        } else {
            Ok(DEVICES.iter().enumerate().map(describe).collect())
        }
    }

    fn open(&self, index: usize) -> crate::Result<Device> {
        kernel_cache::turn_on();
        let device = &DEVICES[index].0;
        // Burn panics if it cannot bring the device up, and has no call that would say so first.
        let started = std::panic::catch_unwind(|| device.identity());
        started.map_err(|_| Error::Unavailable("its driver could not start it".into()))?;
        Ok(device.clone())
    }

    fn memory(&self, index: usize) -> Option<GpuMemory> {
        // Even an integrated GPU's budget is a share of the host's memory, which leaves the CPU the rest.
        Some(GpuMemory { free: query(&DEVICES.get(index)?.1)?.free, is_hosts: false })
    }
}

fn kind(adapter: &wgpu::Adapter) -> GpuKind {
    match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => GpuKind::Discrete,
        wgpu::DeviceType::Cpu => GpuKind::Software,
        _ => GpuKind::Integrated,
    }
}

/// What wgpu does not tell of a device: its version of Vulkan, and the bytes of its largest heap of device memory.
#[derive(Clone, Copy)]
struct Queried {
    version: u32,
    total: u64,
    free: u64,
}

fn query(adapter: &wgpu::Adapter) -> Option<Queried> {
    // SAFETY: the handles are only read, while the adapter lives.
    let raw = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let shared = raw.shared_instance();
    let capabilities = raw.physical_device_capabilities();
    let version = capabilities.properties().api_version.min(shared.instance_api_version());
    if version < vk::API_VERSION_1_1 {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default();
    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME);
    if has_budget {
        properties = properties.push_next(&mut budget);
    }
    // SAFETY: the function is part of Vulkan 1.1, and the budget is asked for only where its extension is present.
    unsafe { shared.raw_instance().get_physical_device_memory_properties2(raw.raw_physical_device(), &mut properties) };
    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let (at, heap) = heaps
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size)?;
    let free = if has_budget { budget.heap_budget[at].saturating_sub(budget.heap_usage[at]) } else { heap.size };
    Some(Queried { version, total: heap.size, free })
}

/// Checks that a Vulkan device can run the kernels on activations of `dtype`, or says what it lacks.
pub fn check(device: &CubeDevice, dtype: DType) -> Result<(), String> {
    let client = device.client();
    let properties = client.properties();
    let hardware = &properties.hardware;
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
        (hardware.max_units_per_cube as usize >= THREADS, "workgroups of 256 threads"),
        (hardware.max_shared_memory_size >= SHARED_BYTES, "32 KiB of shared memory"),
    ];
    needs.iter().find(|(has, _)| !has).map_or(Ok(()), |(_, what)| Err(format!("the kernels need {what}")))
}

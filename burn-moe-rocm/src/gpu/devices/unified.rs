//! The memory of an integrated GPU, which is the host's own.
//!
//! The firmware sets part of it aside for the GPU, and Linux's `amdgpu` calls that VRAM. The driver also lends the GPU
//! the host's pages, up to a limit that it calls GTT. ROCm allocates from the larger of the two. The total that HIP
//! reports can be half of what it will hand out, and its free memory ignores what the host's programs take.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::GpuMemory;

/// The VRAM and GTT pools of one GPU as `amdgpu` reports them, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct AmdPools {
    vram: u64,
    gtt: u64,
    gtt_used: u64,
}

impl AmdPools {
    /// Reads from sysfs the pools of the GPU at a PCI address, such as `0000:c5:00.0`.
    #[cfg(feature = "rocm")]
    pub fn of(address: &str) -> Option<Self> {
        let read = |name: &str| {
            std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/mem_info_{name}")).ok()?.trim().parse().ok()
        };
        Some(Self { vram: read("vram_total")?, gtt: read("gtt_total")?, gtt_used: read("gtt_used")? })
    }
}

/// The memory that an integrated GPU can get, given the bytes that its driver says are free.
pub fn memory(reported_free: u64, pools: Option<AmdPools>) -> GpuMemory {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    within(system.available_memory(), reported_free, pools)
}

fn within(host_free: u64, reported_free: u64, pools: Option<AmdPools>) -> GpuMemory {
    let free = match pools {
        Some(pools) if pools.vram >= pools.gtt => return GpuMemory { free: reported_free, is_hosts: false },
        Some(pools) => reported_free.max(pools.gtt.saturating_sub(pools.gtt_used)).min(host_free),
        None => reported_free.max(host_free),
    };
    GpuMemory { free, is_hosts: free == host_free }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The free memory and `is_hosts` of a Strix Halo with 128 GiB. All sizes are in GiB.
    fn strix_halo(host_free: u64, reported_free: u64, [vram, gtt, gtt_used]: [u64; 3]) -> (u64, bool) {
        let memory = within(host_free, reported_free, Some(AmdPools { vram, gtt, gtt_used }));
        (memory.free, memory.is_hosts)
    }

    #[test]
    fn memory_that_the_firmware_set_aside_is_not_the_hosts() {
        assert_eq!(strix_halo(28, 95, [96, 16, 0]), (95, false));
    }

    #[test]
    fn borrowed_memory_ends_at_the_drivers_limit_or_the_hosts() {
        assert_eq!(strix_halo(120, 62, [1, 64, 2]), (62, false));
        assert_eq!(strix_halo(120, 62, [1, 124, 2]), (120, true));
        assert_eq!(strix_halo(30, 62, [1, 64, 2]), (30, true));
    }
}

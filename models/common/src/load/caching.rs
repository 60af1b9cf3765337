//! Whether a model's routed experts can go behind caches on its GPUs, and how large those are.

use burn_moe_rocm::{ExpertCache, Implementation, SlotPlan, device_name};
use bytesize::ByteSize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::memory::{Needs, mapping_limits};
use super::placement::Placement;
use super::{Plan, PlannedTensor, Role};

/// Pinned memory cannot be paged out, so an eighth of what the host has available is left to others, up to this.
const HOST_RESERVE: u64 = 4 << 30;

/// The placement `whole` with every routed expert behind a cache of `bytes`, or of all the memory that is left. The
/// error says why that cannot be.
pub fn place(plan: &Plan, whole: &Placement, needs: &Needs, bytes: Option<u64>) -> Result<Placement, String> {
    whole.devices.iter().try_for_each(ExpertCache::check_device).map_err(|error| error.to_string())?;
    let bare = whole.with_slots(vec![None; whole.devices.len()]);
    let routed: Vec<&PlannedTensor> = plan.tensors.iter().filter(|tensor| bare.is_cached(tensor.site)).collect();
    if routed.is_empty() {
        return Err("the model has no routed experts".into());
    } else if routed.iter().any(|tensor| tensor.implementation != Implementation::Gpu || tensor.role != Role::Experts) {
        return Err("the experts do not run on native kernels".into());
    }
    let size: u64 = routed.iter().map(|tensor| tensor.bytes).sum();
    if let Some(room) = pinnable().filter(|&room| size > room) {
        return Err(format!("the experts take {}, and the host can spare {}", ByteSize(size), ByteSize(room)));
    }

    let memory = needs.memory(&bare);
    let mut slots = Vec::new();
    for (stage, (device, on)) in whole.devices.iter().zip(&memory.devices).enumerate() {
        let own: Vec<_> = routed.iter().filter(|tensor| whole.stage(tensor.site.layer) == stage).collect();
        let form = |it: &&&PlannedTensor| (it.encoding, [it.shape[0], it.shape[1], it.shape[2]]);
        let blocks = own.chunk_by(|a, b| a.site.routed == b.site.routed);
        let layers: Vec<Vec<_>> = blocks.map(|stacks| stacks.iter().map(form).collect()).collect();
        let left = on.limit.map_or(u64::MAX, |limit| limit.saturating_sub(on.total()));
        let planned = SlotPlan::new(&layers, bytes.unwrap_or(left), ExpertCache::largest_buffer(device));
        let planned = planned.ok_or("a layer's experts are too many, too large, or of sizes that cannot be fetched")?;
        if bytes.is_none() && planned.bytes() > left {
            return Err(format!("{} has no room for one layer's experts", device_name(device)));
        }
        slots.push((!layers.is_empty()).then_some(planned));
    }
    Ok(whole.with_slots(slots))
}

/// The bytes that may be pinned, if the system says what it has.
fn pinnable() -> Option<u64> {
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let group = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let available = mapping_limits().chain(group).fold(system.available_memory(), u64::min);
    (system.total_memory() > 0).then(|| available - HOST_RESERVE.min(available / 8))
}

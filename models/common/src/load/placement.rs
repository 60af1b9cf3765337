//! Which device each layer goes to, and whose experts stay on the CPU.

use burn::tensor::Device;
use burn_moe_rocm::{DeviceInfo, SlotPlan, device_name};

use super::memory::Needs;
use super::pool::PoolSizes;
use super::{LoadOptions, Plan, Share, caching};
use crate::{Error, LanguageModel, Result, StateSize};

/// How many layers keep their routed experts on the CPU while the rest of the model runs on a GPU. They are
/// the first that have experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuExperts {
    /// None if the model fits, or if a [cache of experts](ExpertCacheSize) can be had. Otherwise the fewest layers that
    /// let it fit, unless the GPU is an integrated one that can use all of the host's memory.
    #[default]
    AsNeeded,
    /// This many layers, or all if there are fewer. With none, a model that does not fit is refused.
    Layers(usize),
}

impl CpuExperts {
    /// Keeps the routed experts of every layer on the CPU.
    pub const ALL: Self = Self::Layers(usize::MAX);
}

/// The size of the cache through which a GPU runs routed experts that stay in the host's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExpertCacheSize {
    /// No cache if the model fits, and otherwise all the memory that is left.
    #[default]
    AsNeeded,
    /// No cache. Experts that do not fit run on the CPU.
    Off,
    /// This many bytes on each GPU, or one layer's experts if that is more, even if the model fits. A model that can
    /// have no cache is refused.
    Bytes(u64),
}

/// Where in a model a tensor is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    pub layer: Option<usize>,
    /// If the tensor holds routed experts, the number of their sparse block within the model.
    pub routed: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// The devices that the layers are divided among. The first also has what is in no layer, so ids and logits are on
    /// one device.
    pub devices: Vec<Device>,
    /// The first layer of each device after the first.
    starts: Vec<usize>,
    /// Layers below this keep their routed experts on the CPU.
    hosted: usize,
    /// For each device, the slots through which it runs its layers' experts, if it has such layers. Empty if there is
    /// no cache.
    pub slots: Vec<Option<SlotPlan>>,
    /// Why there is no cache, if one was wanted.
    pub uncached: Option<String>,
    /// What this process holds, unless that is the whole model.
    pub share: Option<Share>,
}

impl Placement {
    /// Everything on the first device.
    pub fn unsplit(options: &LoadOptions) -> Result<Self> {
        let devices = [std::slice::from_ref(&options.device), &options.more_devices].concat();
        if let Some((_, twice)) = devices.iter().enumerate().find(|&(at, device)| devices[..at].contains(device)) {
            return Err(Error::Request(format!("the device {} is named twice", device_name(twice))));
        } else if devices.len() > 1 && devices.iter().any(|device| DeviceInfo::of(device).is_host) {
            return Err(Error::Request("layers are divided among GPUs only; the CPU can take their experts".into()));
        }
        Ok(Self {
            starts: vec![usize::MAX; devices.len() - 1],
            devices,
            share: options.share.clone(),
            ..Self::on(Device::flex())
        })
    }

    pub fn on(device: Device) -> Self {
        Self { devices: vec![device], starts: Vec::new(), hosted: 0, slots: Vec::new(), uncached: None, share: None }
    }

    /// The index in `devices` of a layer's device. What is in no layer is on the first.
    pub fn stage(&self, layer: Option<usize>) -> usize {
        layer.map_or(0, |layer| self.starts.partition_point(|&start| start <= layer))
    }

    pub fn holds(&self, site: Site) -> bool {
        self.share.as_ref().is_none_or(|share| share.holds(site))
    }

    /// This placement, with all experts beside their layers.
    pub fn without_hosting(&self) -> Self {
        Self { hosted: 0, slots: Vec::new(), ..self.clone() }
    }

    /// Whether a tensor stays in the host's memory, for the CPU or for a cache.
    pub fn is_hosted(&self, site: Site) -> bool {
        self.holds(site) && site.routed.is_some() && site.layer.is_some_and(|layer| layer < self.hosted)
    }

    pub fn is_cached(&self, site: Site) -> bool {
        self.is_hosted(site) && !self.slots.is_empty()
    }

    /// Whether a tensor holds experts that the CPU runs.
    pub fn is_offloaded(&self, site: Site) -> bool {
        self.is_hosted(site) && self.slots.is_empty()
    }

    /// Whether some experts are not on the device of their layer.
    pub fn hosts_experts(&self) -> bool {
        self.hosted > 0
    }

    /// This placement, with all routed experts behind caches of these slots.
    pub fn with_slots(&self, slots: Vec<Option<SlotPlan>>) -> Self {
        Self { hosted: usize::MAX, slots, ..self.clone() }
    }

    pub fn device(&self, site: Site) -> Device {
        if self.is_hosted(site) { Device::flex() } else { self.devices[self.stage(site.layer)].clone() }
    }

    /// The placement that `options` call for, given the plan of any other. If none fits, the one that comes nearest.
    pub fn choose(plan: &Plan, model: &dyn LanguageModel, options: &LoadOptions) -> Result<Self> {
        let pool = options.pool.as_ref().map(|pool| PoolSizes::new(plan, model, pool)).transpose()?;
        let needs =
            |size: fn(&PoolSizes) -> StateSize| Needs::new(plan, model, pool.as_ref().map_or(plan.memory.size, size));
        let sparse = plan.sparse_layers();
        let with_hosted = |count: usize, needs: &Needs| {
            let hosted = sparse[..count.min(sparse.len())].last().map_or(0, |last| last + 1);
            Self { hosted, ..plan.placement.clone() }.split(needs)
        };
        let assured = needs(PoolSizes::assured);
        let whole = with_hosted(0, &assured);
        let gains_nothing = DeviceInfo::of(&options.device).is_host || plan.has_unified_memory() || sparse.is_empty();
        // The pool that a model too large gets, and then smaller ones for want of room.
        let pools = [needs(PoolSizes::beside_cache), assured.clone()];
        let uncached = match (options.cpu_experts, options.expert_cache) {
            (CpuExperts::Layers(count), _) => return Ok(with_hosted(count, &assured)),
            (_, ExpertCacheSize::Bytes(bytes)) => {
                let refusal = |why| Error::Request(format!("there can be no cache of experts: {why}"));
                return caching::place(plan, &whole, &assured, Some(bytes)).map_err(refusal);
            }
            _ if gains_nothing || assured.memory(&whole).check().is_ok() => return Ok(whole),
            (_, ExpertCacheSize::Off) => None,
            (_, ExpertCacheSize::AsNeeded) => {
                let place = |needs| caching::place(plan, &whole, needs, None);
                match place(&pools[0]).or_else(|_| place(&pools[1])) {
                    Ok(cached) => return Ok(cached),
                    Err(why) => Some(why),
                }
            }
        };
        let fewest = |needs: &Needs| {
            let mut all = (1..=sparse.len()).map(|count| with_hosted(count, needs));
            all.find(|placement| needs.memory(placement).check().is_ok())
        };
        Ok(Self { uncached, ..pools.iter().find_map(fewest).unwrap_or_else(|| with_hosted(sparse.len(), &assured)) })
    }

    /// This placement, with the layers cut into runs that leave the fullest device as empty as it can be.
    fn split(self, needs: &Needs) -> Self {
        let rooms: Vec<_> = (0..self.devices.len()).map(|stage| needs.room(&self, stage)).collect();
        Self { starts: divide(&needs.layer_sizes(&self), &rooms)[..rooms.len() - 1].to_vec(), ..self }
    }
}

/// Where each device's run of layers ends. A room is what the device holds anyway, and its limit.
pub fn divide(sizes: &[u64], rooms: &[(u64, u64)]) -> Vec<usize> {
    let ends_at = |fullness: f64| {
        let mut next = 0;
        let fill = |&(mut used, limit): &(u64, u64)| {
            while let Some(&size) = sizes.get(next)
                && used.saturating_add(size) as f64 <= fullness * limit as f64
            {
                (used, next) = (used.saturating_add(size), next + 1);
            }
            next
        };
        rooms.iter().map(fill).collect::<Vec<_>>()
    };
    // Bisects the fullness by its logarithm, over all that sizes in 64 bits can give.
    let (mut low, mut high) = (-64f64, 64f64);
    for _ in 0..48 {
        let middle = low.midpoint(high);
        *(if ends_at(middle.exp2()).last() == Some(&sizes.len()) { &mut high } else { &mut low }) = middle;
    }
    ends_at(high.exp2())
}

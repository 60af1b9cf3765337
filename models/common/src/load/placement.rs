//! Which device each layer goes to, and whose experts stay on the CPU.

use burn::tensor::Device;
use burn_moe_rocm::{DeviceInfo, device_name};

use super::memory::Needs;
use super::pool::PoolSizes;
use super::{LoadOptions, Plan};
use crate::{Error, LanguageModel, Result};

/// How many layers keep their routed experts on the CPU while the rest of the model runs on a GPU. They are
/// the first that have experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuExperts {
    /// The fewest layers that let the model fit. That is none on an integrated GPU that can use all of the host's
    /// memory.
    #[default]
    AsNeeded,
    /// This many layers, or all if there are fewer. With none, a model that does not fit is refused.
    Layers(usize),
}

impl CpuExperts {
    /// Keeps the routed experts of every layer on the CPU.
    pub const ALL: Self = Self::Layers(usize::MAX);
}

/// Where in a model a tensor is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    pub layer: Option<usize>,
    /// Whether the tensor is one of the layer's routed experts.
    pub routed: bool,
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
        Ok(Self { starts: vec![usize::MAX; devices.len() - 1], devices, hosted: 0 })
    }

    pub fn on(device: Device) -> Self {
        Self { devices: vec![device], starts: Vec::new(), hosted: 0 }
    }

    /// The index in `devices` of a layer's device. What is in no layer is on the first.
    pub fn stage(&self, layer: Option<usize>) -> usize {
        layer.map_or(0, |layer| self.starts.partition_point(|&start| start <= layer))
    }

    pub fn is_hosted(&self, site: Site) -> bool {
        site.routed && site.layer.is_some_and(|layer| layer < self.hosted)
    }

    pub fn device(&self, site: Site) -> Device {
        if self.is_hosted(site) { Device::flex() } else { self.devices[self.stage(site.layer)].clone() }
    }

    /// The placement that `options` call for, given the plan of any other. If none fits, the one that comes nearest.
    pub fn choose(plan: &Plan, model: &dyn LanguageModel, options: &LoadOptions) -> Result<Self> {
        let size = match &options.pool {
            Some(pool) => PoolSizes::new(plan, model, pool)?.assured(),
            None => plan.memory.size,
        };
        let needs = Needs::new(plan, model, size);
        let sparse = plan.sparse_layers();
        let with_hosted = |count: usize| {
            let hosted = sparse[..count.min(sparse.len())].last().map_or(0, |last| last + 1);
            Self { hosted, ..plan.placement.clone() }.split(&needs)
        };
        Ok(match options.cpu_experts {
            CpuExperts::Layers(count) => with_hosted(count),
            CpuExperts::AsNeeded if DeviceInfo::of(&options.device).is_host || plan.has_unified_memory() => {
                with_hosted(0)
            }
            CpuExperts::AsNeeded => (0..sparse.len())
                .map(with_hosted)
                .find(|placement| needs.memory(placement).check().is_ok())
                .unwrap_or_else(|| with_hosted(sparse.len())),
        })
    }

    /// This placement, with the layers cut into runs that leave the fullest device as empty as it can be.
    fn split(self, needs: &Needs) -> Self {
        let sizes = needs.layer_sizes(&self);
        let rooms: Vec<_> = (0..self.devices.len()).map(|stage| needs.room(&self, stage)).collect();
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
        Self { starts: ends_at(high.exp2())[..rooms.len() - 1].to_vec(), ..self }
    }
}

//! The expert store: experts that live in pinned host memory, and a cache of them on a GPU.

#![cfg_attr(not(feature = "gpu"), allow(dead_code, reason = "only a GPU has a cache"))]

mod pinned;
pub(crate) mod slots;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use burn::tensor::{Bytes, Device, StreamId};
pub(crate) use pinned::Pinned;
pub use slots::SlotPlan;

use crate::extension::Rows;
use crate::{Api, Error, Result, Weight, device_name};

/// Slots on a ROCm or CUDA GPU for the experts that were used last, of layers whose weights stay on the host.
///
/// Give each layer's weights to [`Experts::cached`](crate::Experts::cached), and run them as if they were on the GPU.
/// Kernels turn expert ids into slots and fetch what is absent, so the host is never asked, a step can be captured as
/// a graph, and the results are those of the same weights on the device, bit for bit.
///
/// ```no_run
/// use burn_moe_rocm::{Api, ExpertCache, Experts, SlotPlan};
///
/// # fn cache(layers: Vec<Experts>) -> burn_moe_rocm::Result<Vec<Experts>> {
/// let gpu = Api::Rocm.open(0)?;
/// let forms = layers.iter().map(Experts::forms).collect::<Result<Vec<_>, _>>()?;
/// let plan = SlotPlan::new(&forms, 8 << 30, ExpertCache::largest_buffer(&gpu)).expect("experts that a cache can hold");
/// let cache = ExpertCache::new(plan, &gpu)?;
/// Ok(layers.into_iter().enumerate().map(|(layer, experts)| experts.cached(&cache, layer)).collect())
/// # }
/// ```
#[derive(Clone)]
pub struct ExpertCache(pub(crate) Arc<Store>);

pub(crate) struct Store {
    pub plan: SlotPlan,
    device: Device,
    gpu: (Api, usize),
    /// All passes through the cache go on this stream, which puts them in order.
    stream: StreamId,
    /// The stream on which the next layer's experts are fetched during a prompt.
    pub side_stream: StreamId,
    tenants: Mutex<Tenants>,
    /// Why some weights could not be pinned.
    failure: OnceLock<Error>,
    #[cfg(feature = "gpu")]
    pub slots: OnceLock<crate::gpu::store::Slots>,
}

/// The weights that each layer has been run with, the latest last. Clones of a model share a cache, and one of them
/// may have loaded other weights since.
struct Tenants {
    layers: Vec<Vec<(u32, Vec<Weak<Pinned>>)>>,
    next_key: u32,
}

/// One layer's pinned weights.
#[derive(Clone)]
pub struct Tenant {
    pub(crate) layer: usize,
    /// The cache knows its expert `e` as `key + e`. No key is 0, which marks an empty slot.
    pub(crate) key: u32,
    pub(crate) stacks: Vec<Arc<Pinned>>,
}

/// What an op needs to run a layer through its cache.
#[derive(Clone, Debug)]
pub struct CachedBlock {
    pub(crate) cache: ExpertCache,
    pub(crate) tenant: Tenant,
    /// The stack and the rows of gate, up and down.
    pub(crate) parts: [(usize, Rows); 3],
}

/// How well an [`ExpertCache`] has done. An expert counts once for each pass that needs it, however many tokens do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUse {
    /// The experts that passes needed.
    pub needed: u64,
    /// The experts that were fetched from the host.
    pub fetched: u64,
}

impl CacheUse {
    /// The share of needed experts that did not have to be fetched, if any were needed.
    pub fn hit_rate(self) -> Option<f64> {
        (self.needed > 0).then(|| self.needed.saturating_sub(self.fetched) as f64 / self.needed as f64)
    }

    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            needed: self.needed.saturating_sub(earlier.needed),
            fetched: self.fetched.saturating_sub(earlier.fetched),
        }
    }
}

impl std::iter::Sum for CacheUse {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self { needed: a.needed + b.needed, fetched: a.fetched + b.fetched })
    }
}

impl ExpertCache {
    /// A cache on `device`. Its slots are allocated when it is first used.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] unless the device is a ROCm or CUDA GPU whose driver can pin memory.
    pub fn new(plan: SlotPlan, device: &Device) -> Result<Self> {
        let gpu = Self::pinning_gpu(device)?;
        Ok(Self(Arc::new(Store {
            tenants: Mutex::new(Tenants { layers: vec![Vec::new(); plan.layers.len()], next_key: 1 }),
            plan,
            device: device.clone(),
            gpu,
            stream: StreamId::current(),
            side_stream: StreamId::allocate(),
            failure: OnceLock::new(),
            #[cfg(feature = "gpu")]
            slots: OnceLock::new(),
        })))
    }

    /// Checks that `device` can have a cache, by pinning one page.
    ///
    /// # Errors
    ///
    /// Those of [`new`](Self::new).
    pub fn check_device(device: &Device) -> Result<()> {
        Self::pinning_gpu(device).map(drop)
    }

    fn pinning_gpu(device: &Device) -> Result<(Api, usize)> {
        let refusal = || Error::Unavailable(format!("{} cannot read the host's memory", device_name(device)));
        let gpu = crate::device::address(device).filter(|&(api, _)| api != Api::Vulkan).ok_or_else(refusal)?;
        Pinned::copy(&[0; 4096], gpu, || ()).map(|_| gpu)
    }

    /// The largest buffer that `device` allocates, for [`SlotPlan::new`].
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub fn largest_buffer(device: &Device) -> u64 {
        #[cfg(feature = "gpu")]
        if let Some(device) = crate::gpu::cube_device(device) {
            return device.client().properties().memory.max_page_size;
        }
        u64::MAX
    }

    /// Its slots.
    pub fn plan(&self) -> &SlotPlan {
        &self.0.plan
    }

    /// The GPU that has the slots.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Why some of its layers' weights could not be pinned, if that has happened. The cache cannot run those layers.
    pub fn failure(&self) -> Option<&Error> {
        self.0.failure.get()
    }

    /// Its counts so far. This allocates the slots if nothing has yet, and waits for the device.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the slots could not be allocated, or the device has failed.
    pub fn usage(&self) -> Result<CacheUse> {
        #[cfg(feature = "gpu")]
        return self.on_stream(|| {
            let failed = |cause: String| Error::Device(format!("{} failed: {cause}", device_name(self.device())));
            self.device().sync().map_err(|error| failed(error.to_string()))?;
            let [needed, fetched] = crate::gpu::store::Slots::of(self).counts().map_err(failed)?;
            Ok(CacheUse { needed, fetched })
        });
        #[cfg(not(feature = "gpu"))]
        Ok(CacheUse::default())
    }

    pub(crate) fn on_stream<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.stream.executes(work)
    }

    /// A pinned copy of a stack's bytes. `None` if the driver refuses, which is then the cache's failure.
    pub(crate) fn pin(&self, bytes: &[u8]) -> Option<Bytes> {
        #[cfg(feature = "gpu")]
        let wait = crate::gpu::store::waiter(self.device(), [self.0.stream, self.0.side_stream]);
        #[cfg(not(feature = "gpu"))]
        let wait = || ();
        Pinned::copy(bytes, self.0.gpu, wait).map_err(|error| self.0.failure.set(error)).ok()
    }

    /// The tenant that `stacks` make in `layer`, unless they are not pinned for this GPU or not of the planned form.
    pub(crate) fn tenant(&self, layer: usize, stacks: &[&Weight]) -> Option<Tenant> {
        let planned = self.0.plan.layers.get(layer)?;
        let forms = stacks.iter().map(|stack| Some((stack.encoding().ok()?, stack.dims())));
        if !forms.eq(planned.stacks.iter().copied().map(Some)) {
            return None;
        }
        let stacks = stacks.iter().map(|stack| stack.pinned().filter(|pinned| pinned.gpu == self.0.gpu));
        let stacks: Vec<Arc<Pinned>> = stacks.collect::<Option<_>>()?;

        let mut tenants = self.0.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        let Tenants { layers, next_key } = &mut *tenants;
        let known = &mut layers[layer];
        known.retain(|(_, stacks)| stacks.iter().all(|stack| stack.strong_count() > 0));
        let same = known.iter().position(|(_, own)| own.iter().map(Weak::as_ptr).eq(stacks.iter().map(Arc::as_ptr)));
        let key = match same {
            Some(at) => known.remove(at).0,
            None => std::mem::replace(next_key, next_key.checked_add(planned.experts() as u32)?),
        };
        known.push((key, stacks.iter().map(Arc::downgrade).collect()));
        Some(Tenant { layer, key, stacks })
    }

    /// The weights that `layer` was last run with, if they are still alive.
    pub(crate) fn last_tenant(&self, layer: usize) -> Option<Tenant> {
        let (key, stacks) =
            self.0.tenants.lock().unwrap_or_else(PoisonError::into_inner).layers.get(layer)?.last()?.clone();
        Some(Tenant { layer, key, stacks: stacks.iter().map(Weak::upgrade).collect::<Option<_>>()? })
    }
}

impl fmt::Debug for ExpertCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} expert slots on {}", self.plan().slots(), device_name(self.device()))
    }
}

impl fmt::Debug for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the pinned experts of layer {}", self.layer)
    }
}

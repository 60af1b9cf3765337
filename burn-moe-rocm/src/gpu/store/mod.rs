//! The device's side of an [`ExpertCache`].
//!
//! A layer takes two more launches than it would with its experts on the device: `assign` and `fetch`. During a long
//! prompt the link is the limit, so the next layer's experts are fetched meanwhile on a second stream. Its router has
//! not run yet, so those are the absent ones among the experts that the last long pass needed.

mod assign;
mod fetch;

use std::sync::{Mutex, PoisonError};

use burn::backend::TensorMetadata;
use burn::tensor::{Bytes, DType, Device, StreamId};
use burn_cubecl::CubeDevice;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::ahead::stand_in;
use super::cube_device;
use super::hardware::{Hardware, dialect};
use super::launch::{THREADS, addresses, buffer, client, empty, grid};
use super::stored::{SlotPlace, Stored};
use crate::ExpertCache;
use crate::store::slots::PoolLayout;
use crate::store::{CachedBlock, Tenant};
use assign::{RequestLaunch, RoutesLaunch, Sizes};

/// With this many routes for each expert, a pass needs nearly all of them, and they are worth fetching ahead.
const STREAMING_ROUTES: usize = 16;
/// Workgroups that fetch while the pass waits: enough to have a whole expert in flight.
const FETCHING_WORKGROUPS: usize = 128;

/// A cache's buffers.
pub struct Slots {
    /// Each pool's slots, and their order of use.
    pools: Vec<[CubeTensor; 2]>,
    /// For each layer, a word for each expert: whether its last long pass needed it.
    remembered: Vec<CubeTensor>,
    counts: CubeTensor,
    /// A buffer that was allocated on the side stream after its last fetch, until a kernel has waited for it.
    arrival: Mutex<Option<CubeTensor>>,
}

fn flat(device: &CubeDevice, handle: Handle) -> CubeTensor {
    let words = handle.size() as usize / 4;
    CubeTensor::new_contiguous(device.client(), device.clone(), [words].into(), handle, DType::U32)
}

fn on_stream(mut client: Client, stream: StreamId) -> Client {
    // SAFETY: CubeCL itself orders the streams that share a buffer, and keeps it alive for them.
    unsafe { client.set_stream(stream) };
    client
}

/// A function that waits for everything that has been launched on `streams`.
pub fn waiter(device: &Device, streams: [StreamId; 2]) -> impl Fn() + Send + Sync + 'static {
    let clients = cube_device(device).map(|device| streams.map(|stream| on_stream(device.client(), stream)));
    move || clients.iter().flatten().for_each(|client| drop(cubecl::future::block_on(client.sync())))
}

impl Slots {
    /// The buffers of `cache`, which are allocated now if they have not been.
    pub fn of(cache: &ExpertCache) -> &Self {
        cache.0.slots.get_or_init(|| {
            let device = &cube_device(cache.device()).expect("a cache is on a GPU");
            let client = device.client();
            let upload = |words: Vec<u32>| flat(device, client.create(Bytes::from_elems(words)));
            let pool = |layout: &PoolLayout| {
                let slots = client.empty(layout.bytes() as usize);
                for (index, grid) in layout.grids.iter().enumerate() {
                    let (start, table) = (layout.grid_start(index) as u64, grid.table().as_flattened());
                    let own = slots.clone().offset_start(start).offset_end(layout.bytes() - start - table.len() as u64);
                    client.write(&own, Bytes::from_bytes_vec(table.to_vec()));
                }
                [flat(device, slots), upload((0..layout.slots as u32).flat_map(|slot| [slot, 0]).collect())]
            };
            client.memory_persistent_allocation((), |()| Self {
                pools: cache.plan().pools.iter().map(pool).collect(),
                remembered: cache.plan().layers.iter().map(|layer| upload(vec![1; layer.experts()])).collect(),
                counts: upload(vec![0; 4]),
                arrival: Mutex::default(),
            })
        })
    }

    /// The experts that were needed, and those that were fetched.
    pub fn counts(&self) -> Result<[u64; 2], String> {
        let client = &self.counts.client;
        // Only a read tells whether an allocation failed.
        let first_words = self.pools.iter().map(|[slots, _]| slots.handle.clone().offset_end(slots.handle.size() - 4));
        let read = client.read([self.counts.handle.clone()].into_iter().chain(first_words).collect());
        let read = read.map_err(|error| error.to_string())?;
        Ok(bytemuck::pod_read_unaligned(&read[0][..16]))
    }
}

/// One layer's view of its cache.
struct Layer<'a> {
    cache: &'a ExpertCache,
    slots: &'a Slots,
    tenant: &'a Tenant,
    pool: usize,
    experts: usize,
}

/// Brings the experts of `ids` into slots. Returns gate, up and down as stacks of all the slots, and each route's slot.
pub fn admit(block: &CachedBlock, ids: CubeTensor, relaxed: bool) -> ([Stored; 3], CubeTensor) {
    let ids = into_contiguous(ids);
    let layer = Layer::new(&block.cache, &block.tenant);
    let slots = empty(&ids, ids.shape(), DType::I32);
    let streams = ids.shape().num_elements() >= STREAMING_ROUTES * layer.experts;
    let moves = layer.assign(Some([&ids, &slots]), streams, None);
    layer.fetch(&moves, client(&ids), FETCHING_WORKGROUPS);
    // A graph has one stream.
    if streams
        && !ids.client.is_capturing()
        && let Some(next) = block.cache.last_tenant(block.tenant.layer + 1)
    {
        Layer::new(&block.cache, &next).fetch_beside(&layer);
    }
    (block.parts.map(|(stack, rows)| Stored::in_slots(&layer.place_of(stack), rows, relaxed)), slots)
}

impl<'a> Layer<'a> {
    fn new(cache: &'a ExpertCache, tenant: &'a Tenant) -> Self {
        let plan = cache.plan();
        let pool = plan.pools.iter().position(|pool| pool.layers.contains(&tenant.layer));
        let experts = plan.layers[tenant.layer].experts();
        Self { cache, slots: Slots::of(cache), tenant, pool: pool.expect("each layer has a pool"), experts }
    }

    fn layout(&self) -> &PoolLayout {
        &self.cache.plan().pools[self.pool]
    }

    /// Starts to fetch the remembered experts on the side stream, unless they and those of `running` cannot both fit.
    fn fetch_beside(&self, running: &Self) {
        if self.pool == running.pool && self.layout().slots < self.experts + running.experts {
            return;
        }
        let moves = self.assign(None, false, Some(running));
        // A few workgroups fill the link, and leave the rest of the device to the running layer.
        let workgroups = (Hardware::of(&moves).multiprocessors / 8).clamp(4, 16);
        if let Some(stand_in) = stand_in(&moves.device) {
            return self.fetch(&moves, stand_in, workgroups);
        }
        let side = on_stream(moves.client.clone(), self.cache.0.side_stream);
        self.fetch(&moves, side.clone(), workgroups);
        *self.slots.arrival.lock().unwrap_or_else(PoisonError::into_inner) = Some(flat(&moves.device, side.empty(4)));
    }

    /// Assigns slots to the experts of some ids, and writes each route's; or without ids, to the remembered experts.
    /// The slots of a layer that is `running` are not taken. Returns the list of what to fetch.
    fn assign(&self, routes: Option<[&CubeTensor; 2]>, remember: bool, running: Option<&Self>) -> CubeTensor {
        let PoolLayout { slots, least, ref layers, .. } = *self.layout();
        let [_, order] = &self.slots.pools[self.pool];
        let count = routes.map_or(0, |[ids, _]| ids.shape().num_elements());
        // The experts that uniform routes would need in each layer.
        let expected = self.experts as f64 * (1.0 - (-(count as f64) / self.experts as f64).exp());
        let popular = match routes {
            Some(_) if expected * layers.len() as f64 <= slots as f64 => 1,
            Some(_) => 2 * count.div_ceil(self.experts) as u32,
            None => u32::MAX,
        };
        // What is left for each layer when the absent experts of two pass through the front.
        let share = slots.saturating_sub(2 * least) / layers.len().saturating_sub(2).max(1);
        let (busy_key, busy_count) = running.map_or((0, 0), |layer| (layer.tenant.key, layer.experts as u32));
        let mut arrival = self.slots.arrival.lock().unwrap_or_else(PoisonError::into_inner);
        let arrival = arrival.take_if(|_| stand_in(&order.device).is_none());
        let moves = empty(order, [1 + self.experts, 2], DType::U32);
        // SAFETY: ids are checked against the layer, and entries against the pool. The pool has a spare slot for every
        // absent expert, since it can hold this layer and any that is running.
        unsafe {
            assign::assign_slots::launch_unchecked(
                &client(order),
                grid(1),
                CubeDim::new_1d(THREADS as u32),
                routes.map(|[ids, slots]| RoutesLaunch::new(buffer(ids), buffer(slots))).into(),
                buffer(arrival.as_ref().unwrap_or(&moves)),
                buffer(order),
                buffer(&self.slots.remembered[self.tenant.layer]),
                buffer(&moves),
                buffer(&self.slots.counts),
                RequestLaunch::new(
                    self.tenant.key,
                    busy_key,
                    busy_count,
                    popular,
                    share as u32,
                    remember.into(),
                    count,
                ),
                Sizes { experts: self.experts, slots, plane: Hardware::of(order).plane },
            );
        }
        moves
    }

    fn fetch(&self, moves: &CubeTensor, client: Client, workgroups: usize) {
        let [pool, _] = &self.slots.pools[self.pool];
        let shape = fetch::Shape {
            extents: self.cache.plan().layers[self.tenant.layer].extents.clone(),
            first_slot: self.layout().first_slot(),
            stride: self.layout().stride,
            dialect: dialect(pool),
        };
        // SAFETY: `assign` lists only the layer's experts and the pool's slots, and the stacks have the planned forms.
        // They stay pinned until the device has been waited for.
        unsafe {
            fetch::fetch_experts::launch_unchecked(
                &client,
                grid(workgroups),
                CubeDim::new_1d(THREADS as u32),
                addresses([pool]),
                buffer(moves),
                buffer(pool),
                self.tenant.stacks.iter().map(|stack| stack.address).collect(),
                shape,
            );
        }
    }

    fn place_of(&self, stack: usize) -> SlotPlace<'_> {
        let (pool, layer) = (self.layout(), &self.cache.plan().layers[self.tenant.layer]);
        let mut starts = layer.extents.iter().filter(|it| it.stack == stack).map(|it| pool.first_slot() + it.to);
        SlotPlace {
            buffer: &self.slots.pools[self.pool][0],
            pool,
            form: layer.stacks[stack],
            rows: starts.next().expect("a stack has rows"),
            groups: starts.next(),
        }
    }
}

//! Turning expert ids into slots, in one workgroup.
//!
//! A pool's *order* lists its slots, each with the key of the expert that it holds, from the least recently used on.
//! Absent experts take the first slots that the pass does not need. Entries that are *renewed* then move to the end, and
//! the others keep their order.
//!
//! A pass that needs most of every layer would push each expert out just before its next use. So such a pass renews only
//! the experts that many of its tokens chose, and enough others to give each layer its share of the pool. The rest pass
//! through the slots at the front.

use cubecl::prelude::*;

use crate::gpu::launch::THREADS;
use crate::gpu::sums::team_scan;

/// A slot and its key, or a move's slot and expert.
pub type Pair = Vector<u32, Const<2>>;

const ABSENT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sizes {
    pub experts: usize,
    pub slots: usize,
    pub plane: usize,
}

/// The settings of one call.
#[derive(CubeLaunch, CubeType)]
pub struct Request {
    /// The key of the layer's first expert.
    pub key: u32,
    /// The first of a run of keys whose slots must not be taken, and their number.
    pub busy_key: u32,
    pub busy_count: u32,
    /// The routes that an expert needs to be renewed.
    pub popular: u32,
    /// Absent experts are renewed anyway until the layer has this many slots.
    pub share: u32,
    /// Whether to note in `remembered` which experts were needed.
    pub remember: u32,
    pub routes: usize,
}

/// The routes of a pass, and where their slots go.
#[derive(CubeLaunch, CubeType)]
pub struct Routes {
    pub ids: Box<[i32]>,
    pub slots: Box<[i32]>,
}

/// Finds slots for the experts of `routes`, or without routes for those that are `remembered`. `moves[0]` gets the number
/// of experts to fetch, and they follow it. `counts` are the low and high words of the experts needed and fetched.
///
/// `_arrival` is never read. If it was allocated on another stream, CubeCL makes this kernel wait for that stream.
#[cube(launch_unchecked)]
pub fn assign_slots(
    mut routes: ComptimeOption<Routes>,
    _arrival: &[u32],
    order: &mut [Pair],
    remembered: &mut [u32],
    moves: &mut [Pair],
    counts: &mut [u32],
    request: Request,
    #[comptime] sizes: Sizes,
) {
    let thread = UNIT_POS as usize;
    let (experts, held) = (comptime!(sizes.experts), comptime!(sizes.slots.div_ceil(THREADS)));
    let own_experts = comptime!(experts.div_ceil(THREADS));
    // For each expert, its routes and its slot; and the absent experts in order.
    let demand = Shared::<[Atomic<u32>]>::new_slice(experts);
    let mut found = Shared::<[u32]>::new_slice(experts);
    let mut absent = Shared::<[u32]>::new_slice(experts);

    let mut slots = Array::<u32>::new(held);
    let mut keys = Array::<u32>::new(held);
    #[unroll]
    for i in 0..held {
        let entry = order[min(thread * held + i, sizes.slots - 1)];
        slots[i] = entry.extract(0usize);
        keys[i] = entry.extract(1usize);
    }
    for expert in range_stepped(thread, experts, THREADS) {
        demand[expert].store(if comptime!(routes.is_some()) { 0u32.runtime() } else { remembered[expert] });
        found[expert] = ABSENT;
    }
    sync_cube();
    #[comptime]
    if let ComptimeOption::Some(routes) = &routes {
        for route in range_stepped(thread, request.routes, THREADS) {
            let expert = u32::reinterpret(routes.ids[route]) as usize;
            if expert < experts {
                demand[expert].fetch_add(1u32);
            }
        }
        sync_cube();
    }

    // One bit for each of this thread's entries. A tally has a count in each half of a word.
    let mut spare = 0u32;
    let mut renewed = 0u32;
    let mut tally = 0u32;
    #[unroll]
    for i in 0..held {
        if thread * held + i < sizes.slots {
            let mut wanted = 0u32;
            if keys[i] >= request.key && keys[i] < request.key + experts as u32 {
                let expert = (keys[i] - request.key) as usize;
                found[expert] = slots[i];
                wanted = demand[expert].load();
                tally += 1u32 << 16;
            }
            let busy = keys[i] >= request.busy_key && keys[i] < request.busy_key + request.busy_count;
            if wanted == 0 && !busy {
                spare |= comptime!(1u32 << i);
                tally += 1;
            }
            renewed |= select(wanted >= request.popular, comptime!(1u32 << i), 0u32);
        }
    }
    let (spare_before, entries) = scan(tally, sizes.plane);

    let mut missing = 0u32;
    let mut tally = 0u32;
    #[unroll]
    for i in 0..own_experts {
        let expert = thread * own_experts + i;
        if expert < experts {
            let needed = min(demand[expert].load(), 1u32);
            let miss = select(found[expert] == ABSENT, needed, 0u32);
            missing |= miss << comptime!(i as u32);
            tally += (needed << 16) + miss;
            if request.remember != 0 {
                remembered[expert] = needed;
            }
        }
    }
    let (absent_before, totals) = scan(tally, sizes.plane);
    let misses = totals & 0xffff;
    let mut rank = absent_before & 0xffff;
    #[unroll]
    for i in 0..own_experts {
        let expert = thread * own_experts + i;
        if missing & comptime!(1u32 << i) != 0 {
            absent[rank as usize] = expert as u32;
            rank += 1;
        }
    }
    sync_cube();

    let admitted = request.share - min(entries >> 16, request.share);
    let mut rank = spare_before & 0xffff;
    #[unroll]
    for i in 0..held {
        if spare & comptime!(1u32 << i) != 0 && rank < misses {
            let expert = absent[rank as usize];
            keys[i] = request.key + expert;
            found[expert as usize] = slots[i];
            moves[1 + rank as usize] = pair(slots[i], expert);
            let stays = rank < admitted || demand[expert as usize].load() >= request.popular;
            renewed |= select(stays, comptime!(1u32 << i), 0u32);
            rank += 1;
        }
    }
    let (renewed_before, all_renewed) = scan(renewed.count_ones(), sizes.plane);
    let mut moved = renewed_before as usize;
    #[unroll]
    for i in 0..held {
        if thread * held + i < sizes.slots {
            let goes_last = renewed & comptime!(1u32 << i) != 0;
            let place = select(goes_last, sizes.slots - all_renewed as usize + moved, thread * held + i - moved);
            order[place] = pair(slots[i], keys[i]);
            moved += select(goes_last, 1usize, 0usize);
        }
    }

    #[comptime]
    if let ComptimeOption::Some(routes) = &mut routes {
        for route in range_stepped(thread, request.routes, THREADS) {
            let expert = u32::reinterpret(routes.ids[route]) as usize;
            routes.slots[route] = i32::reinterpret(select(expert < experts, found[min(expert, experts - 1)], ABSENT));
        }
        if thread == 0 {
            add_wide(counts, 0usize, totals >> 16);
        }
    }
    if thread == 0 {
        moves[0] = pair(misses, 0u32);
        add_wide(counts, 2usize, misses);
    }
}

#[cube]
fn pair(first: u32, second: u32) -> Pair {
    let mut both = Pair::new(first);
    both.insert(1usize, second);
    both
}

/// Adds to the 64-bit count whose low word is `counts[at]`.
#[cube]
fn add_wide(counts: &mut [u32], #[comptime] at: usize, more: u32) {
    let low = counts[at] + more;
    counts[at] = low;
    if low < more {
        counts[at + 1] += 1;
    }
}

/// The sum over the threads before this one, and over the whole workgroup. It holds a barrier.
#[cube]
fn scan(value: u32, #[comptime] plane: usize) -> (u32, u32) {
    let mut sums = Shared::<[u32]>::new_slice(comptime!(THREADS / plane));
    let (within, sum) = team_scan(value, plane);
    let own = UNIT_POS as usize / plane;
    if UNIT_POS as usize % plane == 0 {
        sums[own] = sum;
    }
    sync_cube();
    let mut before = within;
    let mut total = 0u32;
    #[unroll]
    for other in 0..comptime!(THREADS / plane) {
        before += select(own > other, sums[other], 0u32);
        total += sums[other];
    }
    (before, total)
}

//! How a budget of device memory is cut into slots for experts.
//!
//! A *pool* is one buffer of equal slots, which several layers share. Layers whose experts differ in size get pools of
//! their own, unless sharing one leaves room for more experts.

use crate::Encoding;
use crate::packed::Packing;
use crate::packed::grid::Grid;

/// The most slots in a pool. One workgroup holds their order of use in registers, and the sort has a bucket for each.
const MOST_SLOTS: usize = 4096;
/// The most experts in a layer. The kernel that assigns slots keeps three words of shared memory for each.
const MOST_EXPERTS: usize = 2048;
/// In a larger buffer, packed words would need 64-bit indices.
const MOST_BYTES: u64 = (8 << 30) - (1 << 20);
/// Bytes that every part of a slot is aligned to.
const ALIGNMENT: usize = 256;
/// Bytes that a thread fetches at a time.
pub const VECTOR: usize = 16;

/// The encoding and the `[experts, out, in]` shape of a stack.
pub type StackForm = (Encoding, [usize; 3]);

/// A run of bytes that each expert has in a stack on the host, and where it lies in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// Which of the layer's stacks holds it.
    pub stack: usize,
    /// Where the first expert's run starts in that stack. The others follow with no gap.
    pub from: usize,
    pub length: usize,
    pub to: usize,
}

/// What a slot holds of a layer's expert.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotLayout {
    pub stacks: Vec<StackForm>,
    /// Each stack's rows, and then its table of groups if it is shuffled.
    pub extents: Vec<Extent>,
    pub grids: Vec<Grid>,
    bytes: usize,
}

impl SlotLayout {
    fn new(stacks: &[StackForm]) -> Option<Self> {
        let mut layout = Self { stacks: stacks.to_vec(), extents: Vec::new(), grids: Vec::new(), bytes: 0 };
        for (stack, &(encoding, shape @ [_, out, depth])) in stacks.iter().enumerate() {
            if let Some(dtype) = encoding.dtype() {
                layout.add(stack, 0, out * depth * dtype.size());
                continue;
            }
            let packing = Packing::new(encoding, shape).ok()?;
            layout.add(stack, 0, 4 * out * packing.row_words);
            if packing.is_shuffled() {
                layout.add(stack, 4 * packing.rows_end(), 2 * depth);
            }
            layout.grids.extend(packing.grid());
        }
        let whole = layout.extents.iter().all(|extent| extent.length > 0 && extent.length.is_multiple_of(VECTOR));
        (whole && !stacks.is_empty() && (1..=MOST_EXPERTS).contains(&layout.experts())).then_some(layout)
    }

    fn add(&mut self, stack: usize, from: usize, length: usize) {
        self.extents.push(Extent { stack, from, length, to: self.bytes });
        self.bytes += length.next_multiple_of(ALIGNMENT);
    }

    pub fn experts(&self) -> usize {
        self.stacks[0].1[0]
    }
}

/// One buffer: the grids that its layers' codes index, and then its slots.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolLayout {
    pub layers: Vec<usize>,
    pub grids: Vec<Grid>,
    pub slots: usize,
    /// The bytes of a slot.
    pub stride: usize,
    /// The most experts that one of its layers has, which is the fewest slots that work.
    pub least: usize,
    /// The experts of all its layers.
    experts: usize,
}

impl PoolLayout {
    fn new(members: Vec<usize>, layers: &[SlotLayout]) -> Self {
        let own = || members.iter().map(|&layer| &layers[layer]);
        let mut grids = Vec::new();
        for grid in own().flat_map(|layer| &layer.grids) {
            if !grids.contains(grid) {
                grids.push(*grid);
            }
        }
        let stride = own().map(|layer| layer.bytes).max().unwrap_or(0);
        let least = own().map(SlotLayout::experts).max().unwrap_or(0);
        let experts = own().map(SlotLayout::experts).sum();
        Self { layers: members, grids, slots: least, stride, least, experts }
    }

    /// Where the grid of that index starts, in bytes. After the last come the slots.
    pub fn grid_start(&self, index: usize) -> usize {
        self.grids[..index].iter().map(|grid| (4 * grid.words()).next_multiple_of(ALIGNMENT)).sum()
    }

    pub fn first_slot(&self) -> usize {
        self.grid_start(self.grids.len())
    }

    pub fn bytes(&self) -> u64 {
        (self.first_slot() + self.slots * self.stride) as u64
    }

    /// The most slots that a buffer of `largest` bytes may have.
    fn most_slots(&self, largest: u64) -> usize {
        MOST_SLOTS.min((largest as usize).saturating_sub(self.first_slot()) / self.stride)
    }
}

/// The slots of an [`ExpertCache`](crate::ExpertCache), worked out from sizes alone.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotPlan {
    pub(crate) layers: Vec<SlotLayout>,
    pub(crate) pools: Vec<PoolLayout>,
}

impl SlotPlan {
    /// As many slots as `budget` bytes hold, in buffers of at most `largest_buffer`. Each layer lists the encoding and
    /// `[experts, out, in]` shape of its gate, its up if that is apart, and its down.
    ///
    /// The slots must hold one layer's experts at least, so the plan's [`bytes`](Self::bytes) can be over the budget.
    /// `None` if no cache can hold such experts: over 2048 in a layer, or matrices that are not a multiple of 16 bytes.
    pub fn new(layers: &[Vec<StackForm>], budget: u64, largest_buffer: u64) -> Option<Self> {
        let layers: Vec<SlotLayout> = layers.iter().map(|stacks| SlotLayout::new(stacks)).collect::<Option<_>>()?;
        let mut by_size: Vec<usize> = (0..layers.len()).collect();
        by_size.sort_by_key(|&layer| layers[layer].bytes);
        let mut groups: Vec<Vec<usize>> =
            by_size.chunk_by(|&a, &b| layers[a].bytes == layers[b].bytes).map(<[usize]>::to_vec).collect();

        let pools_of = |groups: &[Vec<usize>]| -> Vec<PoolLayout> {
            groups.iter().map(|group| PoolLayout::new(group.clone(), &layers)).collect()
        };
        let score = |groups: &[Vec<usize>]| fill(&mut pools_of(groups), budget, |_| usize::MAX);
        while let Some(merged) = (1..groups.len())
            .map(|at| [&groups[..at - 1], &[groups[at - 1..=at].concat()], &groups[at + 1..]].concat())
            .max_by(|a, b| score(a).total_cmp(&score(b)))
            .filter(|merged| score(merged) > score(&groups))
        {
            groups = merged;
        }

        // Neighbouring layers go to different buffers, so that one can be filled while the other is read.
        let largest = largest_buffer.min(MOST_BYTES);
        let mut whole = pools_of(&groups);
        fill(&mut whole, budget, |_| usize::MAX);
        let mut parts = Vec::new();
        for mut pool in whole {
            let most = Some(pool.most_slots(largest)).filter(|&most| most >= pool.least)?;
            let count = pool.slots.div_ceil(most).min(pool.slots / pool.least).min(pool.layers.len());
            pool.layers.sort_unstable();
            parts.extend((0..count).map(|first| pool.layers[first..].iter().copied().step_by(count).collect()));
        }
        let mut pools = pools_of(&parts);
        fill(&mut pools, budget, |pool| pool.most_slots(largest));
        Some(Self { layers, pools })
    }

    /// The device memory that the slots take.
    pub fn bytes(&self) -> u64 {
        self.pools.iter().map(PoolLayout::bytes).sum()
    }

    /// The number of experts that the device holds at a time.
    pub fn slots(&self) -> usize {
        self.pools.iter().map(|pool| pool.slots).sum()
    }

    /// The number of experts in all the layers.
    pub fn experts(&self) -> usize {
        self.pools.iter().map(|pool| pool.experts).sum()
    }
}

/// Gives every pool slots for the same share of its experts, as far as its least and `most` allow. Returns that share,
/// or minus the bytes needed if even the least are over the budget.
fn fill(pools: &mut [PoolLayout], budget: u64, most: impl Fn(&PoolLayout) -> usize) -> f64 {
    let mut bytes_at = |share: f64| {
        for pool in pools.iter_mut() {
            pool.slots = ((share * pool.experts as f64) as usize).min(most(pool)).max(pool.least);
        }
        pools.iter().map(PoolLayout::bytes).sum::<u64>()
    };
    let least = bytes_at(0.0);
    if least > budget {
        return -(least as f64);
    } else if bytes_at(1.0) <= budget {
        return 1.0;
    }
    let (mut fitting, mut too_much) = (0.0f64, 1.0);
    for _ in 0..32 {
        let share = fitting.midpoint(too_much);
        *(if bytes_at(share) <= budget { &mut fitting } else { &mut too_much }) = share;
    }
    bytes_at(fitting);
    fitting
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A layer of Qwen3.5-35B-A3B.
    fn layer(down: Encoding) -> Vec<StackForm> {
        vec![(Encoding::Q4K, [256, 512, 2048]), (Encoding::Q4K, [256, 512, 2048]), (down, [256, 2048, 512])]
    }

    #[test]
    fn sizes_share_a_pool_only_where_that_holds_more_experts() {
        let layers: Vec<_> = (0..40).map(|at| layer([Encoding::Q4K, Encoding::Q6K][at % 2])).collect();
        let plan = |budget| SlotPlan::new(&layers, budget, u64::MAX).unwrap();
        assert_eq!([0, 600 << 20, 9 << 30].map(|budget| plan(budget).pools.len()), [1, 1, 2]);
        assert_eq!([plan(0).slots(), plan(u64::MAX).slots(), plan(0).experts()], [256, 10_240, 10_240]);
        assert!((9 << 30) - plan(9 << 30).bytes() < 5 << 20);

        // One layer of larger experts stays whole, and does not widen the others' slots.
        let odd = [vec![layer(Encoding::Q4K); 39], vec![layer(Encoding::F32)]].concat();
        let pools = SlotPlan::new(&odd, 9 << 30, u64::MAX).unwrap().pools;
        assert_eq!((&pools.last().unwrap().layers, pools.last().unwrap().slots), (&vec![39], 256));
    }

    #[test]
    fn no_buffer_is_larger_than_the_device_allows() {
        let layers = vec![layer(Encoding::Q4K); 40];
        let plan = SlotPlan::new(&layers, 13 << 30, 4 << 30).unwrap();
        assert!(plan.pools.iter().all(|pool| pool.bytes() <= 4 << 30) && (13 << 30) - plan.bytes() < 8 << 20);
        assert_eq!(SlotPlan::new(&layers, 13 << 30, 100 << 20), None);
    }
}

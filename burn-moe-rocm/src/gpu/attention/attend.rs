//! Flash attention over the KV cache: the choice of a kernel, each with no score matrix.
//!
//! With few tokens, several workgroups split the positions between them, and a second kernel merges their results.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::rows::Held;
use super::{Past, flash_cooperative, flash_lanes, flash_matrix};
use crate::extension::CacheLayout;
use crate::gpu::early::await_inputs;
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, Chunk, THREADS, buffer, client, element, empty, grid};
use crate::gpu::sums::team_max;

/// The fewest positions of the cache for each split.
const SPLIT_POSITIONS: usize = 128;
const MAX_SPLITS: usize = 128;

/// Where the KV cache holds the values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Values {
    /// In the second half of the cache's heads, as in grouped-query attention.
    Apart,
    /// As this many leading elements of each key, as in latent attention.
    InKeys(usize),
}

/// The head counts and widths that an attention kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub queries: usize,
    pub cached: usize,
    pub keys: usize,
    /// Chunks in a key and in a value.
    pub key_chunks: usize,
    pub value_chunks: usize,
    pub held: Held,
}

impl Heads {
    /// Query heads for each key head.
    pub fn sharing(&self) -> usize {
        self.queries / self.keys
    }
}

/// Where a kernel writes: each split's normalised result, and if there are several, its largest score and its sum
/// of exponentials.
pub struct Parts {
    pub splits: usize,
    pub results: CubeTensor,
    pub stats: Option<CubeTensor>,
}

/// Attends with `q`, `[tokens, heads, width]`, which is contiguous and has had RoPE. Returns
/// `[tokens, heads, value_width]` in the dtype of `q`.
pub fn launch(q: CubeTensor, past: &Past, values: Values) -> CubeTensor {
    let [tokens, queries, width] = q.shape().dims();
    let CacheLayout { heads: cached, context, .. } = past.call.cache;
    let hardware = Hardware::of(&q);
    let held = Held::of(past, &q);
    let (keys, value_width) = match values {
        Values::Apart => (cached / 2, width),
        Values::InKeys(width) => (cached, width),
    };
    let heads = Heads { queries, cached, keys, key_chunks: width / CHUNK, value_chunks: value_width / CHUNK, held };
    let out = empty(&q, [tokens, queries, value_width], q.dtype);
    // The number of splits comes from the cache's size, not the sequences' lengths, so that a captured launch suits
    // every step.
    let parts = |workgroups: usize| {
        let splits = (2 * hardware.multiprocessors / workgroups).min(context / SPLIT_POSITIONS).clamp(1, MAX_SPLITS);
        let scratch = |width| (splits > 1).then(|| empty(&q, [tokens, queries, splits, width], DType::F32));
        Parts { splits, results: scratch(value_width).unwrap_or_else(|| out.clone()), stats: scratch(2) }
    };
    let matrices = hardware.matrices_for(q.dtype, past.call.relaxed);
    let parts = if let Some(plan) = flash_matrix::Plan::new(heads, past.call.pass, &hardware) {
        flash_matrix::launch(&q, past, plan, parts)
    } else if let Some(plan) =
        matrices.and_then(|matrices| flash_cooperative::Plan::new(heads, past.call.pass, matrices))
    {
        flash_cooperative::launch(&q, past, plan, hardware.plane, parts)
    } else {
        flash_lanes::launch(&q, past, flash_lanes::Plan::new(heads, &hardware), parts)
    };
    if let Some(stats) = &parts.stats {
        // SAFETY: each workgroup is checked against the number of heads, and reads its own head's splits.
        unsafe {
            merge_early::launch_unchecked(
                &client(&q),
                grid(tokens * queries),
                CubeDim::new_1d(THREADS as u32),
                buffer(&parts.results),
                buffer(stats),
                buffer(&out),
                tokens * queries,
                parts.splits,
                heads.value_chunks,
                hardware.plane,
                element(q.dtype),
            )
        };
    }
    out
}

/// `1 / total`, or zero where nothing was attended to.
#[cube]
pub fn normalizer(total: f32) -> f32 {
    select(total == 0.0, 0.0f32, 1.0 / total)
}

/// Merges the splits' results, each weighted by its share of the softmax. There is a workgroup for each head. Its
/// threads form teams that span a value, and each team takes some of the splits.
#[cube(launch_unchecked)]
fn merge_early<F: Float>(
    parts: &[Chunk<f32>],
    stats: &[Vector<f32, Const<2>>],
    out: &mut [Chunk<F>],
    heads: usize,
    splits: usize,
    #[comptime] chunks: usize,
    #[comptime] plane: usize,
    #[define(F)] _dtype: ElemType,
) {
    await_inputs();
    if CUBE_POS >= heads {
        terminate!();
    }
    let (thread, first, teams) = (UNIT_POS as usize, CUBE_POS * splits, comptime!(THREADS / chunks));
    let mut peak = f32::MIN.runtime();
    // A sequence that is short for its cache leaves the later splits empty.
    let mut used = 1u32;
    for split in range_stepped(thread % plane, splits, plane) {
        let own = stats[first + split];
        peak = max(peak, own.extract(0usize));
        used = select(own.extract(1usize) == 0.0, used, split as u32 + 1);
    }
    peak = team_max::<f32>(peak, plane);
    let used = team_max::<u32>(used, plane) as usize;

    let mut total = 0.0f32;
    let mut mixed = Chunk::<f32>::new(0.0);
    for round in range_stepped(thread / chunks, used, comptime!(4 * teams)) {
        #[unroll]
        for i in 0..4usize {
            let split = round + comptime!(i * teams);
            let row = first + min(split, used - 1);
            let share = stats[row].extract(1usize) * (stats[row].extract(0usize) - peak).exp();
            let share = select(split < used, share, 0.0f32);
            total += share;
            mixed = fma(Chunk::<f32>::new(share), parts[row * chunks + thread % chunks], mixed);
        }
    }
    let mut mixes = Shared::<[Chunk<f32>]>::new_slice(THREADS);
    let mut totals = Shared::<[f32]>::new_slice(THREADS);
    mixes[thread] = mixed;
    totals[thread] = total;
    sync_cube();
    if thread < chunks {
        for team in 1..teams {
            mixed += mixes[team * chunks + thread];
            total += totals[team * chunks + thread];
        }
        out[CUBE_POS * chunks + thread] = Chunk::<F>::cast_from(mixed * Chunk::<f32>::new(normalizer(total)));
    }
}

//! How attention on cooperative matrices is divided.

use crate::extension::{DELTA_CHUNK, PassShape};
use crate::gpu::attention::attend::Heads;
use crate::gpu::cooperative::Matrices;
use crate::gpu::cores::SIDE;
use crate::gpu::hardware::SHARED_BYTES;
use crate::gpu::launch::{CHUNK, THREADS};

/// The mean number of tokens in a chunk from which its fragment, which has a row for each of 16, is full enough.
const FEWEST_TOKENS: usize = 4;
/// The sums of the result that a thread may hold in registers.
const MOST_SUMS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub heads: Heads,
    /// Query heads that a workgroup serves. They share a key head.
    pub together: usize,
    /// Positions in a stage.
    pub positions: usize,
    pub side: usize,
    pub workers: usize,
}

impl Plan {
    /// `None` if the pass is mostly decode, or heads are no whole number of fragments.
    pub fn new(heads: Heads, pass: PassShape, matrices: Matrices) -> Option<Self> {
        let whole = (heads.key_chunks | heads.value_chunks).is_multiple_of(SIDE / CHUNK);
        if !whole || pass.tokens < FEWEST_TOKENS * pass.chunks {
            return None;
        }
        let side = matrices.side;
        let workers = matrices.workers(THREADS);
        let plans = [4, 2, 1]
            .into_iter()
            .filter(|&together| heads.sharing().is_multiple_of(together))
            .flat_map(|together| [64, 32, 16].map(|positions| Self { heads, together, positions, side, workers }));
        plans.into_iter().find(|plan| {
            plan.queries() * heads.value_chunks * CHUNK <= MOST_SUMS * THREADS && plan.shared_bytes() <= SHARED_BYTES
        })
    }

    /// Rows of the scores: a chunk's tokens for one head, then for the next.
    pub fn queries(&self) -> usize {
        self.together * DELTA_CHUNK
    }

    /// Threads that share the softmax of one query.
    pub fn team(&self) -> usize {
        THREADS / self.queries()
    }

    /// Whether the cache holds values apart from keys.
    pub fn values_apart(&self) -> bool {
        self.heads.cached > self.heads.keys
    }

    /// Chunks from one staged position to the next. An odd number puts them in different banks.
    pub fn stage_pitch(&self) -> usize {
        self.heads.key_chunks + 1
    }

    /// Values from one query's F32 scores to the next's. Vulkan wants rows to start at multiples of 16 bytes.
    pub fn score_pitch(&self) -> usize {
        self.positions + 4
    }

    /// Values from one query's F16 exponentials to the next's. These rows also start at multiples of 16 bytes.
    pub fn weight_pitch(&self) -> usize {
        self.positions + 8
    }

    /// The length of the scores' array. At the end, the result passes through it, a fragment for each worker at a time.
    pub fn scores(&self) -> usize {
        (self.queries() * self.score_pitch()).max(self.workers * self.side * self.side)
    }

    /// Fragments across the result.
    pub fn result_columns(&self) -> usize {
        self.heads.value_chunks * CHUNK / self.side
    }

    /// Fragments in the result. Workers take them in turn.
    pub fn result_fragments(&self) -> usize {
        self.queries() / self.side * self.result_columns()
    }

    fn shared_bytes(&self) -> usize {
        let stage = 16 * self.positions * self.stage_pitch();
        stage + 4 * self.scores() + 2 * self.queries() * self.weight_pitch() + 4 * THREADS
    }
}

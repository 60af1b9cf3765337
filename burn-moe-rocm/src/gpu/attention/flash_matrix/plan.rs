//! How flash attention on matrix cores is divided.

use crate::extension::{DELTA_CHUNK, PassShape};
use crate::gpu::attention::attend::Heads;
use crate::gpu::attention::rows::Held;
use crate::gpu::cores::{Cores, SIDE};
use crate::gpu::hardware::Hardware;
use crate::gpu::intrinsics::Dialect;
use crate::gpu::launch::THREADS;

/// Chunks in a cache line.
pub const LINE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub heads: Heads,
    /// Workgroups for each chunk of the pass and key head.
    pub blocks: usize,
    /// Fragments of queries in a workgroup.
    pub groups: usize,
    /// Planes that share each fragment of queries, and divide the head's width between them.
    pub shares: usize,
    /// Fragments of positions in a stage.
    pub span: usize,
    /// Whether there are two stages, filled by asynchronous copies.
    pub copies: bool,
    /// Whether four planes at a time multiply by Hopper's [`wgmma`](super::warpgroups).
    pub warpgroups: bool,
    pub cores: Cores,
    pub dialect: Dialect,
    pub plane: usize,
}

impl Plan {
    /// `None` if the device has no matrix cores for it, or heads are no whole number of fragments.
    pub fn new(heads: Heads, pass: PassShape, hardware: &Hardware) -> Option<Self> {
        let Hardware { cores, dialect, plane, .. } = *hardware;
        // An asynchronous copy cannot convert what it moves.
        let roomy = hardware.is_roomy() && hardware.copies && heads.held == Held::Same;
        let decoding = pass.tokens == pass.runs;
        let registers = (heads.key_chunks * cores.words() + heads.value_chunks * cores.sums()) / 2;
        let most = if cores == Cores::Mma { 200 } else { 136 };
        let divides = |&shares: &usize| (heads.key_chunks | heads.value_chunks).is_multiple_of(2 * shares);
        let mut fitting = [1, 2, 4].into_iter().filter(divides).filter(|shares| registers <= most * shares);
        // A decode step has few queries, so it takes its planes from the width.
        let shares = if decoding { fitting.next_back() } else { fitting.next() }.filter(|_| cores != Cores::Plain)?;

        let fragments = (heads.sharing() * if decoding { 1 } else { DELTA_CHUNK }).div_ceil(SIDE);
        let blocks = fragments.div_ceil(THREADS / plane / shares);
        let groups = fragments.div_ceil(blocks);
        let whole_lines = heads.key_chunks.is_multiple_of(LINE) && heads.value_chunks.is_multiple_of(LINE * shares);
        let warpgroups = roomy && hardware.warpgroups && !decoding && groups.is_multiple_of(4) && whole_lines;
        let plan =
            |span| Self { heads, blocks, groups, shares, span, copies: roomy, warpgroups, cores, dialect, plane };
        let (spans, room): (&[usize], _) = match roomy {
            true if warpgroups => (&[8, 4, 3, 2], hardware.shared_bytes),
            true if registers <= 100 * shares => (&[4, 2, 1], 144 << 10),
            true => (&[2, 1], 144 << 10),
            false => (&[2, 1], hardware.shared_bytes / 2),
        };
        spans.iter().map(|&span| plan(span)).find(|plan| 16 * plan.staged() + 4 * plan.exchanged() <= room)
    }

    pub fn threads(&self) -> usize {
        self.groups * self.shares * self.plane
    }

    /// Positions in a stage.
    pub fn positions(&self) -> usize {
        self.span * SIDE
    }

    /// Fragments of a key's width that a plane takes.
    pub fn key_fragments(&self) -> usize {
        self.heads.key_chunks / 2 / self.shares
    }

    pub fn value_fragments(&self) -> usize {
        self.heads.value_chunks / 2 / self.shares
    }

    /// Chunks for each staged position. An odd number puts them in different banks; warpgroups swizzle them instead.
    pub fn pitch(&self) -> usize {
        self.heads.key_chunks + usize::from(!self.warpgroups)
    }

    /// Chunks from one line of a staged position to its next.
    pub fn line_stride(&self) -> usize {
        if self.warpgroups { self.positions() * LINE } else { LINE }
    }

    /// Where a stage's values start. They are its keys, unless the cache holds them apart.
    pub fn values(&self) -> usize {
        if self.heads.cached > self.heads.keys { self.positions() * self.pitch() } else { 0 }
    }

    /// Chunks in a stage.
    pub fn stage(&self) -> usize {
        self.values() + self.positions() * self.pitch()
    }

    /// Where the queries start, after all stages, if warpgroups multiply them.
    pub fn queries(&self) -> usize {
        self.stage() * if self.copies { 2 } else { 1 }
    }

    /// Chunks from one line of a staged query to its next.
    pub fn query_line_stride(&self) -> usize {
        self.groups * SIDE * LINE
    }

    /// Chunks of shared memory for stages and queries.
    pub fn staged(&self) -> usize {
        self.queries() + if self.warpgroups { self.groups * SIDE * self.heads.key_chunks } else { 0 }
    }

    /// A lane's scores for a stage.
    pub fn scores(&self) -> usize {
        self.span * self.cores.sums()
    }

    /// A lane's share of its queries' results.
    pub fn results(&self) -> usize {
        self.value_fragments() * self.cores.sums()
    }

    /// Floats of shared memory in which planes add up their shares of the scores.
    pub fn exchanged(&self) -> usize {
        if self.shares > 1 { self.threads() * self.scores() } else { 1 }
    }
}

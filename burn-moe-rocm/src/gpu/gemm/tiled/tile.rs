//! Tile sizes for the tiled schedule: a small table by hardware and load, so nothing is tuned at start.

use burn::tensor::DType;

use super::warpgroups_dequant::SLICE;
use crate::gpu::cores::{Block, Cores, SIDE};
use crate::gpu::decode::Portion;
use crate::gpu::gemm::Problem;
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::CHUNK;
use crate::gpu::stored::{Access, View};
use crate::gpu::unpack::SUB_BLOCK_CHUNKS;

const MOST_SPLITS: usize = 8;

/// How weights reach the matrix cores. Each way is the main loop in the module of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// Plain weights, by asynchronous copies into shared memory.
    AsyncPlain,
    /// Any weights, dequantised on their way into shared memory.
    SharedDequant,
    /// Packed weights, loaded and dequantised in the registers of the lanes that multiply them.
    RegisterDequant,
    /// Packed weights, copied asynchronously into shared memory and then dequantised in registers.
    AsyncDequant,
    /// Plain weights, copied asynchronously and multiplied by Hopper's `wgmma`.
    Warpgroups,
    /// Packed weights, dequantised as in `AsyncDequant` and multiplied by `wgmma`.
    WarpgroupsDequant,
}

impl Way {
    /// Whether weights are dequantised by the lanes that multiply them, so that a stage holds only activations.
    pub fn dequantises_in_registers(self) -> bool {
        matches!(self, Self::RegisterDequant | Self::AsyncDequant | Self::WarpgroupsDequant)
    }

    pub fn uses_warpgroups(self) -> bool {
        matches!(self, Self::Warpgroups | Self::WarpgroupsDequant)
    }
}

/// A workgroup's share of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Routes that the tile is laid out for, a multiple of [`SIDE`].
    pub tokens: usize,
    /// Routes that the tile can be given: `tokens`, or 8, the half of a fragment that one NVIDIA `mma` takes.
    pub present: usize,
    /// Weight rows, gate's and up's together.
    pub rows: usize,
    /// Chunks of the depth staged at a time.
    pub chunks: usize,
    /// Planes along the tokens and along the rows.
    pub planes: [usize; 2],
    /// Slices of the depth that shared memory holds.
    pub stages: usize,
    /// Workgroups that each take an equal part of the depth: see [`split`](super::split).
    pub splits: usize,
    pub way: Way,
    /// Whether stages are filled by asynchronous copies.
    pub copies: bool,
    /// Whether each lane stores its own sums, since shared memory cannot be written an element at a time.
    pub scatters: bool,
    pub cores: Cores,
    pub plane: usize,
}

/// Routes in a tile, given the mean for an expert. A quarter more, so that most experts need one tile
/// and are read once.
pub fn tokens(hardware: &Hardware, mean_routes: usize, problem: &Problem) -> usize {
    // Dequantising leaves `mma` no registers for more than 64 routes.
    let tall =
        hardware.is_roomy() && problem.weight.packing().is_none() || dequantises_for_warpgroups(problem, hardware);
    let most = if tall { 128 } else { 64 };
    let least =
        if packed_way(problem, hardware) == Some(Way::AsyncDequant) && mean_routes < 4 { SIDE / 2 } else { SIDE };
    (mean_routes + mean_routes / 4).next_power_of_two().clamp(least, most)
}

/// The way that dequantises in registers, if the weights, the activations and the matrix cores allow one.
fn packed_way(problem: &Problem, hardware: &Hardware) -> Option<Way> {
    let packed = [problem.weight, problem.up].iter().all(|view| view.packing().is_some() && !view.is_shuffled());
    // Two lanes of RDNA 3 supply each value, and would both have to decode it.
    let suits = problem.x.access == Access::AlongDepth && !matches!(hardware.cores, Cores::Plain | Cores::Wmma(1));
    (packed && suits).then_some(if hardware.copies && hardware.is_roomy() {
        Way::AsyncDequant
    } else {
        Way::RegisterDequant
    })
}

fn dequantises_for_warpgroups(problem: &Problem, hardware: &Hardware) -> bool {
    let suits = packed_way(problem, hardware) == Some(Way::AsyncDequant) && problem.weight.depth.is_multiple_of(SLICE);
    suits && hardware.warpgroups
}

impl Tile {
    /// Chooses the tile for `present` routes. `dtypes` are those of the activations, the weight and up.
    pub fn new(present: usize, problem: &Problem, dtypes: [DType; 3], hardware: &Hardware) -> Self {
        // Without matrix cores, lanes exchange nothing, so narrow planes can be laid out as wider ones.
        let cores = hardware.cores;
        let plane = hardware.plane.max(32);
        let scatters = !hardware.dialect.recasts();
        let shuffled = problem.weight.is_shuffled() || problem.up.is_shuffled();
        let tokens = present.max(SIDE);
        let (rows, planes, way) = (128, [1, 4], Way::SharedDequant);
        let base = Self {
            tokens,
            present,
            rows,
            chunks: 8,
            planes,
            stages: 1,
            splits: 1,
            way,
            copies: false,
            scatters,
            cores,
            plane,
        };
        if let Some(way) = packed_way(problem, hardware) {
            let copies = way == Way::AsyncDequant;
            // The inputs of a larger tile leave no room for a third stage.
            let stages = if copies { 2 + usize::from(tokens <= 32) } else { 1 };
            let by_warpgroups = tokens >= 64 && dequantises_for_warpgroups(problem, hardware);
            let way = if by_warpgroups { Way::WarpgroupsDequant } else { way };
            return Self { chunks: cores.parts() * SUB_BLOCK_CHUNKS, stages, way, copies, ..base };
        }
        // The deep tile has few threads: too few to decode, and each takes 16 rows where `[in, out]` aligns only 8.
        let aligned = [problem.x, problem.weight, problem.up].iter().all(|view| view.access == Access::AlongDepth);
        let as_stored = dtypes[1..].iter().all(|&stored| stored == dtypes[0]);
        // In a slice of one sub-block, all threads read the same part of a table of groups. AMD keeps that in scalar
        // registers, and spills some. F32 has no room in shared memory for two sub-blocks.
        let plain_depth = if shuffled && dtypes[0] != DType::F32 { 64 } else { 32 };
        let (rows, depth, planes) = match (cores, tokens) {
            (Cores::Plain, 16) => (128, plain_depth, [1, 4]),
            // 128 threads whatever the plane, so that each has a chunk of the gate to load.
            (Cores::Plain, _) => (64, plain_depth, [64 / plane, 2]),
            (_, 16) if hardware.is_roomy() && aligned => (64, 128, [1, 2]),
            (_, 16 | 32) => (128, 64, [1, 4]),
            // RDNA 3 holds each operand twice over, and four planes would spill their larger shares.
            (Cores::Wmma(_), _) => (128, 64, [2, 4]),
            _ => (128, 64, [2, 2]),
        };
        let copies = hardware.copies
            && hardware.is_roomy()
            && as_stored
            && aligned
            && problem.weight.depth.is_multiple_of(depth);
        // A warpgroup for each 64 routes. Two fill a multiprocessor, so they need enough rows to fill the grid.
        if copies && hardware.warpgroups && tokens >= 64 && problem.operands() * problem.weight.rows >= 512 {
            let (rows, planes) = (2 * tokens, [tokens / SIDE, 1]);
            return Self { rows, planes, stages: 4, way: Way::Warpgroups, copies, ..base };
        }
        let (stages, way) = if copies { (3, Way::AsyncPlain) } else { (1, Way::SharedDequant) };
        Self { rows, chunks: depth / CHUNK, planes, stages, way, copies, ..base }
    }

    /// The tile of the kernel for cooperative matrices. That has its own way to divide the product, so the planes
    /// here only count its threads: 128, which each take one sub-block of a packed gate.
    pub fn cooperative(tokens: usize) -> Self {
        Self {
            tokens,
            present: tokens,
            rows: 128,
            chunks: 8,
            planes: [1, 4],
            stages: 1,
            splits: 1,
            way: Way::SharedDequant,
            copies: false,
            scatters: false,
            cores: Cores::Plain,
            plane: 32,
        }
    }

    /// This tile, with its depth split until `workgroups` of them would fill the device.
    pub fn filling(mut self, workgroups: usize, problem: &Problem, hardware: &Hardware) -> Self {
        while self.splits < MOST_SPLITS
            && workgroups * self.splits <= hardware.multiprocessors
            && self.steps(problem).is_multiple_of(2)
            && self.steps(problem) >= 4
        {
            self.splits *= 2;
        }
        self
    }

    /// Slices of the depth that a workgroup takes.
    pub fn steps(&self, problem: &Problem) -> usize {
        problem.weight.chunks().div_ceil(self.chunks) / self.splits
    }

    pub fn threads(&self) -> usize {
        self.planes[0] * self.planes[1] * self.plane
    }

    /// Rows that the workgroup's threads cover when each takes one chunk.
    pub fn loaders(&self) -> usize {
        self.threads() / self.chunks
    }

    /// Columns of the output.
    pub fn outputs(&self, problem: &Problem) -> usize {
        self.rows / problem.operands()
    }

    /// Rows of the routes that a thread loads.
    pub fn tokens_per_loader(&self) -> usize {
        self.present.div_ceil(self.loaders())
    }

    /// Rows of each weight that a thread loads.
    pub fn rows_per_loader(&self, problem: &Problem) -> usize {
        self.outputs(problem) / self.loaders()
    }

    /// What a thread loads of one slice of a weight. If it is packed, some threads may have nothing to load.
    pub fn portion(&self, problem: &Problem, view: View) -> Portion {
        Portion { view, rows: (self.rows_per_loader(problem) / view.span()).max(1), span: view.span() }
    }

    /// One plane's share of the tile.
    pub fn block(&self) -> Block {
        Block {
            tokens: self.tokens / self.planes[0] / SIDE,
            rows: self.rows / self.planes[1] / SIDE,
            chunks: self.chunks,
            // An odd number of chunks puts the same chunk of neighbouring rows in different banks.
            // Warpgroups swizzle them instead.
            pitch: self.chunks + usize::from(!self.way.uses_warpgroups()),
            cores: self.cores,
            plane: self.plane,
        }
    }

    /// Chunks in one stage: the routes' rows, then the weights'.
    pub fn stage(&self) -> usize {
        (self.present + if self.way.dequantises_in_registers() { 0 } else { self.rows }) * self.block().pitch
    }

    /// Chunks from one row of the finished tile to the next.
    pub fn output_pitch(&self, problem: &Problem) -> usize {
        self.outputs(problem) / CHUNK + 1
    }

    /// Chunks of shared memory. The finished tile reuses the stages.
    pub fn shared(&self, problem: &Problem) -> usize {
        (self.stages * self.stage()).max(self.tokens * self.output_pitch(problem))
    }
}

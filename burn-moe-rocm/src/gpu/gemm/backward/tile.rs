//! What the backward kernel is compiled for.

use burn::backend::TensorMetadata;
use burn::tensor::DType;

use crate::gpu::cores::{Cores, SIDE};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::CHUNK;
use crate::gpu::stored::{Access, Stored, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gradient {
    /// A tile is some of an expert's routes. The right operand is the weight.
    Input,
    /// A tile is some of an expert's rows. The right operand is the input.
    Weight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub gradient: Gradient,
    /// The upstream gradient.
    pub left: View,
    pub right: View,
    /// Routes for each row of the left operand, and of the right one if that is the input.
    pub routes_per_row: [usize; 2],
    pub experts: usize,
}

impl Problem {
    pub fn new(gradient: Gradient, left: &Stored, right: &Stored, routes: usize, experts: usize) -> Self {
        let per_row = |operand: &Stored| routes / operand.tensor.shape()[0];
        let routes_per_row = [per_row(left), if gradient == Gradient::Weight { per_row(right) } else { 1 }];
        Self { gradient, left: left.view, right: right.view, routes_per_row, experts }
    }
}

/// A workgroup's part of a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub height: usize,
    pub width: usize,
    /// Terms that are staged at a time, and how many such slices shared memory holds.
    pub slice: usize,
    pub stages: usize,
    /// Planes down and across. Without matrix cores, they only count the threads.
    pub planes: [usize; 2],
    pub plane: usize,
    pub cores: Cores,
    /// Whether Hopper's `wgmma` multiplies.
    pub warpgroups: bool,
    /// Whether each lane stores its fragments' sums by itself, since the result has another dtype than shared memory.
    pub scatters: bool,
}

impl Tile {
    /// `dtypes` are those of the left operand, the right one and the result.
    pub fn new(problem: &Problem, routes: usize, dtypes: [DType; 3], hardware: &Hardware) -> Self {
        let cores = hardware.cores;
        let plane = hardware.plane.max(32);
        let planes = [1, if cores == Cores::Plain { 128 / plane } else { 4 }];
        let scatters = cores != Cores::Plain && dtypes[2] != dtypes[0];
        let portable =
            Self { height: 64, width: 128, slice: 32, stages: 1, planes, plane, cores, warpgroups: false, scatters };

        let is_plain = |view: View| view.access == Access::AlongDepth && view.depth.is_multiple_of(64);
        let can_copy = hardware.copies && is_plain(problem.left) && is_plain(problem.right) && dtypes[1] == dtypes[0];
        if !(can_copy && hardware.warpgroups) {
            return portable;
        }
        // With short sums, a workgroup mostly waits for memory. Two smaller ones then share a multiprocessor.
        let is_short = problem.gradient == Gradient::Weight && routes / problem.experts <= 256;
        let (width, stages) = if is_short { (128, 3) } else { (256, 4) };
        Self { height: 128, width, slice: 64, stages, planes: [8, 1], warpgroups: true, ..portable }
    }

    pub fn threads(&self) -> usize {
        self.planes[0] * self.planes[1] * self.plane
    }

    /// The sums that a thread holds.
    pub fn sums(&self) -> usize {
        self.height * self.width / self.threads()
    }

    /// A plane's fragments, down and across.
    pub fn fragments(&self) -> [usize; 2] {
        [self.height / self.planes[0] / SIDE, self.width / self.planes[1] / SIDE]
    }

    /// The tiles of one entry of the sorted routes, down and across.
    pub fn blocks(&self, problem: &Problem) -> [usize; 2] {
        let down = if problem.gradient == Gradient::Weight { problem.left.depth.div_ceil(self.height) } else { 1 };
        [down, problem.right.depth.div_ceil(self.width)]
    }

    /// The rows of the left operand in a stage, and the chunks of each.
    pub fn left(&self, problem: &Problem) -> [usize; 2] {
        match problem.gradient {
            Gradient::Input => [self.height, self.slice / CHUNK],
            Gradient::Weight => [self.slice, self.height / CHUNK],
        }
    }

    /// Chunks after each staged row. One puts neighbouring rows in different banks; warpgroups swizzle them instead.
    fn padding(&self) -> usize {
        usize::from(!self.warpgroups)
    }

    /// The chunk of a stage at which the right operand starts.
    pub fn right_start(&self, problem: &Problem) -> usize {
        let [rows, chunks] = self.left(problem);
        rows * (chunks + self.padding())
    }

    /// Chunks in a stage.
    pub fn stage(&self, problem: &Problem) -> usize {
        self.right_start(problem) + self.slice * (self.width / CHUNK + self.padding())
    }

    /// Chunks of shared memory. Finished fragments reuse the stages.
    pub fn shared(&self, problem: &Problem) -> usize {
        let finished = if self.cores == Cores::Plain { 0 } else { self.height * (self.width / CHUNK + 1) };
        (self.stages * self.stage(problem)).max(finished)
    }
}

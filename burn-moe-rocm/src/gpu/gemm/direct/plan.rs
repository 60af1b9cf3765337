//! How a GEMV of the direct schedule is divided among workgroups and lanes.

use crate::gpu::gemm::{Epilogue, Problem};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, THREADS};
use crate::gpu::stored::Access;
use crate::gpu::unpack::{SUB_BLOCK_CHUNKS, int16};

/// Lanes in a team: a plane of RDNA for plain rows, and one cache line of packed ones, which are shorter.
const TEAM: usize = 32;
const SMALL_TEAM: usize = 8;
/// The 128-bit loads of weights that a lane has in flight, which is what hides the memory's latency.
const IN_FLIGHT: usize = 8;
/// Rows of packed weights that must share a workgroup's int16 activations to pay for quantising them.
const SHARING_ROWS: usize = 16;
/// More shared memory than this leaves too few workgroups resident on any device.
const MOST_SHARED: usize = 56 << 10;

/// The division of one GEMV, which its kernel is compiled for. A *team* of lanes takes a few weight rows, and each lane
/// loads a *piece* of a row at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub problem: Problem,
    /// Chunks in a piece.
    pub span: usize,
    /// Lanes in a team.
    pub team: usize,
    /// Rows of each weight that a team takes.
    pub rows: usize,
    /// Split-K: the teams that take parts of the same rows' depth.
    pub splits: usize,
    /// Whether activations are quantised to [`int16`] and staged in shared memory.
    pub int16: bool,
}

impl Plan {
    /// Plans for about `items` rows of output. `None` if the product needs more threads or shared memory than a
    /// workgroup has.
    pub fn new(problem: Problem, items: usize, hardware: &Hardware) -> Option<Self> {
        let views = [problem.weight, problem.up];
        let span = problem.weight.wide_span().max(problem.up.wide_span());
        let relaxed =
            views.iter().all(|view| view.reader().is_some_and(|it| it.relaxed && it.packing.has_integer_products()));
        let mut plan = Self { problem, span, team: 1, rows: 1, splits: 1, int16: relaxed };

        // Ranks that do not divide a workgroup leave fewer lanes idle in small teams.
        let widest = (if span == 1 && plan.ranks().is_power_of_two() { TEAM } else { SMALL_TEAM })
            .min(plan.pieces().next_power_of_two().max(4));
        plan.team = widest.min(problem.plane).min(THREADS / plan.ranks().next_power_of_two()).max(1);
        let transposed = views.iter().any(|view| view.access == Access::AcrossRows);
        plan.rows = match span {
            _ if transposed => CHUNK,
            1 => (IN_FLIGHT / (problem.operands() * plan.steps().next_power_of_two())).clamp(1, 4),
            _ if views.iter().any(|view| view.is_shuffled()) => 1,
            // A packed piece is smaller than its input, so it pays to share that among rows first.
            _ => (if relaxed { 16 } else { 8 } / span / problem.operands()).max(1),
        };
        plan.team = plan.team.max(plan.rows);
        if plan.parts() > THREADS / plan.team {
            return None;
        }

        let fill = |mut plan: Self, room: usize| {
            while let Some(finer) = plan.split() {
                let sparse = items * plan.workgroups() < 2 * hardware.multiprocessors;
                let pays = !plan.int16 || finer.outputs() * problem.operands() >= SHARING_ROWS;
                // AMD's compiler may keep all of a lane's plain pieces in registers at once.
                let long = plan.steps() > if plan.span > 1 { 4 } else { 2 * IN_FLIGHT } && plan.ranks() == 1;
                if plan.shared_bytes() <= room && !((sparse || long) && pays) {
                    break;
                }
                plan = finer;
            }
            while plan.shared_bytes() > room && plan.rows > 1 && !transposed {
                plan.rows /= 2;
            }
            Some(plan).filter(|plan| plan.shared_bytes() <= room)
        };
        let usual = (hardware.shared_bytes / 2).min(MOST_SHARED);
        let plain = Self { int16: false, rows: if transposed { CHUNK } else { 1 }, ..plan };
        fill(plan, usual).or_else(|| fill(plain, usual)).or_else(|| fill(plain, hardware.shared_bytes))
    }

    /// This plan with its split-K doubled, if there are enough teams and pieces for that.
    fn split(self) -> Option<Self> {
        Some(Self { splits: 2 * self.splits, ..self }).filter(|finer| finer.groups() > 0 && self.steps() > 1)
    }

    /// Top-k ranks that are summed into a row of the output: `top_k` when combining, otherwise 1.
    pub fn ranks(&self) -> usize {
        if self.problem.epilogue == Epilogue::Combine { self.problem.top_k } else { 1 }
    }

    /// Teams that add to the same outputs.
    pub fn parts(&self) -> usize {
        self.ranks() * self.splits
    }

    /// Groups in a workgroup. A group is the [`parts`](Self::parts) teams that add to the same outputs.
    pub fn groups(&self) -> usize {
        THREADS / self.team / self.parts()
    }

    /// Rows of each weight that a workgroup takes.
    pub fn outputs(&self) -> usize {
        self.groups() * self.rows
    }

    /// Workgroups that compute one row of the output.
    pub fn workgroups(&self) -> usize {
        self.problem.weight.rows.div_ceil(self.outputs())
    }

    /// Pieces in a weight row.
    pub fn pieces(&self) -> usize {
        self.problem.weight.chunks() / self.span
    }

    /// Lanes that share a weight row, and so the pieces from one of a lane's steps to the next.
    pub fn stride(&self) -> usize {
        self.splits * self.team
    }

    /// Pieces of a row that a lane takes.
    pub fn steps(&self) -> usize {
        self.pieces().div_ceil(self.stride())
    }

    /// Pieces of a row that a lane loads before it uses any. Inputs that are not staged need registers too.
    pub fn batch(&self) -> usize {
        let bits = self.problem.weight.packing().map_or(4, |packing| packing.bits[0].max(4));
        let loads = self.problem.operands() * self.rows * bits / 4;
        let most = if self.span > 1 && !self.int16 { 1 } else { (IN_FLIGHT / loads).max(1) };
        self.steps().div_ceil(self.steps().div_ceil(most))
    }

    /// Where in shared memory an operand's tails start, in vectors. They follow the int16 activations, as
    /// `[group, rank, row]`.
    pub fn tails(&self, operand: usize) -> usize {
        let sub_blocks = if self.int16 { self.ranks() * self.problem.x.chunks() / SUB_BLOCK_CHUNKS } else { 0 };
        let before: usize = [self.problem.weight, self.problem.up][..operand].iter().map(|it| it.tail_vectors()).sum();
        sub_blocks * int16::VECTORS + before * self.ranks() * self.outputs()
    }

    /// Vectors of shared memory for int16 activations and tails.
    pub fn staged(&self) -> usize {
        self.tails(self.problem.operands())
    }

    /// Floats of shared memory for the teams' sums, `[part, operand, output]`, and then each rank's route weight.
    pub fn terms(&self) -> usize {
        self.parts() * self.problem.operands() * self.outputs() + self.ranks()
    }

    /// Bytes of shared memory to budget for. The terms get a fixed allowance, since another product of the same launch
    /// may have more of them than this one.
    fn shared_bytes(&self) -> usize {
        16 * self.staged() + 12 * THREADS
    }
}

//! How a GEMV of the direct schedule is divided among workgroups and lanes.

use crate::gpu::gemm::{Epilogue, Problem};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, THREADS};
use crate::gpu::router::Rule;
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
    /// Tokens of a dense layer that a workgroup takes together, so that it reads each weight once for all.
    pub tokens: usize,
    /// Whether a [prologue](super::inputs) normalises the activations, and stages them.
    pub normed: bool,
    /// The routing that each workgroup does for itself, if the expert ids are not known yet.
    pub routing: Option<Rule>,
    /// Whether tails reach shared memory by asynchronous copies.
    pub copies: bool,
}

impl Plan {
    /// Plans for about `items` rows of output, or groups of `tokens` rows. `None` if the product needs more threads,
    /// registers or shared memory than a workgroup has.
    pub fn new(problem: Problem, items: usize, tokens: usize, normed: bool, hardware: &Hardware) -> Option<Self> {
        let views = [problem.weight, problem.up];
        let span = problem.weight.wide_span().max(problem.up.wide_span());
        let relaxed =
            views.iter().all(|view| view.reader().is_some_and(|it| it.relaxed && it.packing.has_integer_products()));
        let mut plan = Self {
            problem,
            span,
            team: 1,
            rows: 1,
            splits: 1,
            int16: relaxed,
            tokens,
            normed,
            routing: None,
            copies: hardware.copies,
        };
        if normed && !plan.can_norm() {
            return None;
        }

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
        if tokens > 1 && !views.iter().any(|view| view.is_shuffled()) {
            // Reading the activations of several tokens would take longer than reading the weights.
            plan.rows = plan.rows.max(if relaxed { 4 } else { 2 } / problem.operands());
        }
        plan.team = plan.team.max(plan.rows);
        if plan.parts() > THREADS / plan.team {
            return None;
        }

        // Every workgroup repeats a prologue, and the staging of several tokens.
        let enough = if normed || tokens > 1 { hardware.multiprocessors / 2 } else { 2 * hardware.multiprocessors };
        // Combining leaves no teams for split-K, so one token's workgroups take fewer rows instead.
        if problem.epilogue == Epilogue::Combine && !transposed && items * plan.workgroups() < enough {
            plan.rows = plan.rows.div_ceil(2);
        }
        let fill = |mut plan: Self, room: usize| {
            while let Some(finer) = plan.split() {
                let sparse = items * plan.workgroups() < enough;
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
        if normed || tokens > 1 {
            return fill(plan, usual);
        }
        fill(plan, usual).or_else(|| fill(plain, usual)).or_else(|| fill(plain, hardware.shared_bytes))
    }

    /// Halves of sub-blocks in a row of the activations.
    pub fn halves(&self) -> usize {
        self.problem.x.chunks() / 2
    }

    /// Rows of the activations that a workgroup reads.
    pub fn inputs(&self) -> usize {
        self.ranks() * self.tokens
    }

    /// Lanes that add up their squares for a norm, all in one row.
    pub fn norm_team(&self) -> usize {
        (1 << self.halves().trailing_zeros()).min(self.problem.plane)
    }

    /// Halves of sub-blocks that each thread normalises.
    pub fn norm_rounds(&self) -> usize {
        (self.tokens * self.halves()).div_ceil(THREADS)
    }

    /// Whether rows are contiguous sub-blocks, and few enough to stay in registers between the steps of a norm.
    fn can_norm(&self) -> bool {
        let x = self.problem.x;
        let whole = x.access == Access::AlongDepth && x.row_stride == x.depth && x.depth.is_multiple_of(4 * CHUNK);
        whole && self.norm_rounds() <= 2 && self.halves() / self.norm_team() <= 32
    }

    /// Whether a lane loads its activations with its weights, and keeps them in registers meanwhile. NVIDIA's compiler
    /// would give each 16-bit value a register of its own.
    pub fn holds_inputs(&self) -> bool {
        !self.int16 && !self.normed && self.tokens == 1 && !self.copies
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

    /// Where in shared memory an operand's tails start, in vectors. They follow any staged activations, as
    /// `[group, rank, row]`.
    pub fn tails(&self, operand: usize) -> usize {
        let chunks = self.inputs() * self.problem.x.chunks();
        let inputs =
            if self.int16 { chunks / SUB_BLOCK_CHUNKS * int16::VECTORS } else { 2 * chunks * usize::from(self.normed) };
        let before: usize = [self.problem.weight, self.problem.up][..operand].iter().map(|it| it.tail_vectors()).sum();
        inputs + before * self.ranks() * self.outputs()
    }

    /// Vectors of shared memory for activations and tails.
    pub fn staged(&self) -> usize {
        self.tails(self.problem.operands())
    }

    /// Where among the [`terms`](Self::terms) each rank's route weight is. The teams' sums come before, as
    /// `[token, part, operand, output]`.
    pub fn scales(&self) -> usize {
        self.tokens * self.parts() * self.problem.operands() * self.outputs()
    }

    /// Where among them the shared expert's outputs are, when combining.
    pub fn addends(&self) -> usize {
        self.scales() + self.ranks()
    }

    /// Floats of shared memory for all that the outputs are made of.
    pub fn terms(&self) -> usize {
        self.addends() + if self.problem.epilogue == Epilogue::Combine { self.outputs() } else { 0 }
    }

    /// Floats of shared memory for a prologue's sums of squares.
    pub fn squares(&self) -> usize {
        if self.normed { self.tokens * self.halves() / self.norm_team() } else { 0 }
    }

    /// Bytes of shared memory to budget for. The terms get a fixed allowance, since another product of the same launch
    /// may have more of them than this one.
    fn shared_bytes(&self) -> usize {
        16 * self.staged() + 12 * THREADS * self.tokens.div_ceil(2)
    }
}

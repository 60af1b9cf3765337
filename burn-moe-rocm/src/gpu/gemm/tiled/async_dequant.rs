//! The GEMM main loop that dequantises in registers, as [`register_dequant`](super::register_dequant) does, but brings
//! the packed words through shared memory by NVIDIA's asynchronous copies.
//!
//! A lane needs a few scattered words of each row. Loaded one by one, they would make more requests than the L2 cache
//! can look up. So each *strip* of a row (its low bits, its high bits, each field) is copied a *window* at a time,
//! which serves one step or several.

use cubecl::prelude::*;

use super::register_dequant::{SUB_BLOCK_WORDS, multiply, own_row, own_sub_block, put_sub_block, stage};
use super::tile::Tile;
use super::warpgroups_dequant;
use super::work::{Work, block_origin};
use crate::gpu::cores::SIDE;
use crate::gpu::gemm::Problem;
use crate::gpu::launch::{Chunk, Words};
use crate::gpu::staging::{commit, copy, copy_alone, wait};
use crate::gpu::stored::View;
use crate::gpu::unpack::{self, Origin, SUB_BLOCK_CHUNKS};
use crate::gpu::warpgroups;
use crate::packed::packing::FIELDS;

/// The fewest words in a window: a sector of the cache.
const SECTOR: usize = 8;
const STRIPS: usize = 2 + FIELDS;

/// One of a packed row's five runs of words, and how shared memory buffers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Strip {
    /// Its first word in a row.
    start: usize,
    /// `bytes` bytes of the strip cover `sub_blocks` sub-blocks.
    bytes: usize,
    sub_blocks: usize,
    /// Words in a window, and the steps that it serves.
    window: usize,
    period: usize,
    /// The vectors of a row that hold a window, which may start in the middle of one.
    width: usize,
    /// The vector of a row after the last window's.
    end: usize,
    /// Windows of each row that shared memory holds, from its vector `first` on.
    buffers: usize,
    first: usize,
}

/// The strips of a weight, `rows` rows at a time. Absent ones have no bytes and take no room.
fn strips(view: &View, rows: usize, tile: &Tile) -> [Strip; STRIPS] {
    let packing = view.packing().expect("only packed weights are streamed");
    let per_step = tile.cores.parts();
    let [low, high] = packing.bits;
    let fields = packing.fields.map(|field| (field.start, field.bytes, field.sub_blocks));
    let mut next = 0;
    [(0, 4 * low, 1), (packing.tail(), 4 * high, 1), fields[0], fields[1], fields[2]].map(
        |(start, bytes, sub_blocks)| {
            let window = (per_step * bytes / 4).max(SECTOR);
            let words = (packing.sub_blocks().div_ceil(sub_blocks) * bytes).div_ceil(4);
            let period = 4 * window * sub_blocks / (per_step * bytes.max(1));
            let width = if bytes == 0 { 0 } else { (start % 4 + window.min(words)).div_ceil(4) };
            let buffers = ((tile.stages - 1).div_ceil(period) + 1).min(words.div_ceil(window));
            let end = start / 4 + words.saturating_sub(1) / window * window / 4 + width;
            let first = next;
            next += buffers * rows * width;
            Strip { start, bytes, sub_blocks, window, period, width, end, buffers, first }
        },
    )
}

/// The tile's rows of one packed weight, as windows of their strips in shared memory.
#[derive(CubeType)]
struct Stream {
    staged: Shared<[Words]>,
    #[cube(comptime)]
    strips: [Strip; STRIPS],
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    view: View,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl Stream {
    fn new(#[comptime] rows: usize, #[comptime] view: View, #[comptime] tile: Tile) -> Self {
        let strips = comptime!(strips(&view, rows, &tile));
        let vectors = comptime!(strips.iter().map(|it| it.buffers * rows * it.width).sum::<usize>().max(1));
        Stream { staged: Shared::<[Words]>::new_slice(vectors), strips, rows, view, tile }
    }

    /// Starts this thread's copies of the windows that `step` is the first to need.
    fn request(&mut self, values: &[Words], work: &Work, step: usize) {
        let threads = comptime!(self.tile.threads());
        #[unroll]
        for nth in 0..STRIPS {
            let strip = comptime!(self.strips[nth]);
            let count = comptime!(self.rows * strip.width);
            if step % strip.period == 0 || comptime!(self.tile.splits > 1) && step == work.first_step {
                let window = step / comptime!(strip.period);
                #[unroll]
                for round in 0..comptime!(count.div_ceil(threads)) {
                    let index = UNIT_POS as usize + comptime!(round * threads);
                    if comptime!((round + 1) * threads <= count) || index < count {
                        let from = self.source(work, window, round, strip);
                        let to = strip.first + window % strip.buffers * count + index;
                        // The windows of a field are many steps apart.
                        if comptime!(nth >= 2) {
                            copy_alone::<f32, Const<4>>(values, from, &mut self.staged, to);
                        } else {
                            copy::<f32, Const<4>>(values, from, &mut self.staged, to, true);
                        }
                    }
                }
            }
        }
    }

    /// The vector that this thread copies in one round. Most strips need no clamps, and their rounds are evenly spaced.
    fn source(&self, work: &Work, window: usize, #[comptime] round: usize, #[comptime] strip: Strip) -> usize {
        let (view, threads, own) = (comptime!(self.view), comptime!(self.tile.threads()), UNIT_POS as usize);
        let (row, within) = if comptime!(threads.is_multiple_of(strip.width)) {
            (own / strip.width + comptime!(round * threads / strip.width), own % strip.width)
        } else {
            ((own + comptime!(round * threads)) / strip.width, (own + comptime!(round * threads)) % strip.width)
        };
        let pitch = comptime!(view.row_stride / 4);
        let mut row = work.column + row;
        let mut vector = comptime!(strip.start / 4) + window * comptime!(strip.window / 4) + within;
        if comptime!(!view.rows.is_multiple_of(self.rows)) {
            row = min(row, view.rows - 1);
        }
        if comptime!(strip.end > pitch) {
            vector = min(vector, pitch - 1);
        }
        work.expert * comptime!(view.expert_stride / 4) + comptime!(view.start / 4) + row * pitch + vector
    }

    /// Dequantises this lane's sub-block of each row into `out`, from the block's `first`th fragment of rows on.
    fn decode<F: Float>(
        &self,
        values: &[Words],
        first_row: usize,
        step: usize,
        out: &mut Array<u32>,
        #[comptime] first: usize,
    ) {
        let (tile, reader) = (comptime!(self.tile), comptime!(self.view.reader().unwrap()));
        let [low, high] = comptime!(reader.packing.bits);
        let origin =
            Origin { expert: 0usize, tail: 0usize, sub_block: own_sub_block(step, comptime!(self.view), tile) };
        #[unroll]
        for nth in 0..comptime!(self.rows / tile.planes[1] / SIDE * tile.cores.rows()) {
            let row = first_row + own_row(nth, tile);
            let mut words = Array::<u32>::new(comptime!(unpack::registers(&reader.packing)));
            #[unroll]
            for part in 0..STRIPS {
                let (strip, at) = (
                    comptime!(self.strips[part]),
                    comptime!([0, low, low + high, low + high + 1, low + high + 2][part]),
                );
                if comptime!(strip.bytes > 0) {
                    let buffer = step / strip.period % strip.buffers;
                    let vector = strip.first + (buffer * comptime!(self.rows) + row) * strip.width;
                    let word = comptime!(strip.start % 4)
                        + origin.sub_block / strip.sub_blocks * strip.bytes / 4 % strip.window;
                    let count = comptime!(strip.bytes.div_ceil(4));
                    unpack::load_words::<f32, Const<4>>(
                        &self.staged,
                        4 * vector + word,
                        &mut words,
                        at,
                        count,
                        reader.dialect,
                    );
                } else if comptime!(part > 1) {
                    words[at] = 0u32;
                }
            }
            let mut sub_block = Array::<Chunk<F>>::new(SUB_BLOCK_CHUNKS);
            unpack::decode::<F, f32, Const<4>, f32, Const<4>>(
                values,
                values,
                &origin,
                &words,
                &mut sub_block,
                0usize,
                1usize,
                reader,
            );
            put_sub_block::<F>(&sub_block, out, first, nth, tile);
        }
    }
}

/// Adds this plane's block of the product to `sums`, with copies running `tile.stages - 1` slices ahead.
#[cube]
pub fn accumulate<F: Float, W: Float, U: Float, NX: Size, NW: Size, NU: Size>(
    x: &[Vector<F, NX>],
    weight: &[Vector<W, NW>],
    up: &[Vector<U, NU>],
    work: &Work,
    x_starts: &Array<usize>,
    members: &Shared<[u32]>,
    shared: &mut Shared<[Chunk<F>]>,
    sums: &mut Array<f32>,
    #[comptime] problem: Problem,
    #[comptime] tile: Tile,
) {
    let (x, weight, up) = (x.downcast::<Chunk<F>>(), weight.downcast::<Words>(), up.downcast::<Words>());
    let (operands, outputs) = (comptime!(problem.operands()), comptime!(tile.outputs(&problem)));
    let (_, staged_row) = block_origin(tile);
    let mut weights = Stream::new(outputs, problem.weight, tile);
    let mut ups = Stream::new(comptime!(tile.rows - outputs), problem.up, tile);

    let (steps, ahead) = (comptime!(tile.steps(&problem)), comptime!(tile.stages - 1));
    let by_warpgroups = comptime!(tile.way.uses_warpgroups());
    if by_warpgroups {
        warpgroups::declare_sums(comptime!(tile.block().sums()));
        sync_cube();
    }
    for requested in 0..comptime!(steps + ahead) {
        if requested >= ahead {
            wait(comptime!(ahead - 1));
            if by_warpgroups {
                warpgroups::publish_copies();
            }
            // After this, everyone's copies for this step have landed, and the last step's room is free.
            sync_cube();
        }
        if requested < steps {
            let step = work.first_step + requested;
            weights.request(weight, work, step);
            ups.request(up, work, step);
            if by_warpgroups {
                warpgroups_dequant::stage::<F>(x, work, members, step, shared, problem, tile);
            } else {
                stage::<F>(x, work, x_starts, step, shared, problem, tile);
            }
        }
        commit();
        if requested >= ahead {
            let step = work.first_step + requested - ahead;
            let mut decoded = Array::<u32>::new(comptime!(2 * tile.cores.rows() * SUB_BLOCK_WORDS));
            weights.decode::<F>(weight, staged_row / operands, step, &mut decoded, 0usize);
            ups.decode::<F>(up, staged_row / operands, step, &mut decoded, 1usize);
            let start = step % tile.stages * comptime!(tile.stage());
            if by_warpgroups {
                warpgroups_dequant::multiply::<F>(&decoded, &*shared, start, work, tile);
            } else {
                multiply::<F>(&decoded, &*shared, start, work, sums, tile);
            }
        }
    }
    if by_warpgroups {
        warpgroups::read_sums(sums, comptime!(tile.block().sums()));
    }
}

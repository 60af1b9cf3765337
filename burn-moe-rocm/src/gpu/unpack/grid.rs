//! Widening sub-blocks whose codes index a [`Grid`] to plain bytes, as [`Grid::widen`] does on the host.
//!
//! The grid lies after the weight's rows, and is small enough to stay in the first cache. Lanes read it at different
//! places, which constant memory would serve one lane at a time.

use cubecl::prelude::*;

use super::{Reader, load_words};
use crate::packed::grid::Grid;
use crate::packed::packing::{FIELDS, quad_mask};

/// The sub-blocks that were loaded to `words[at..]`, from `sub_block` on, as [`Reader::widened`] would have loaded them.
#[cube]
pub fn widen<W: Float, N: Size>(
    values: &[Vector<W, N>],
    words: &Array<u32>,
    sub_block: usize,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) -> Array<u32> {
    let grid: Grid = comptime!(reader.packing.grid().unwrap());
    let [low, high] = comptime!(reader.packing.bits);
    let fields = comptime!(at + sub_blocks * (low + high));
    let mut wide = Array::<u32>::new(comptime!(sub_blocks * (8 + FIELDS)));
    #[unroll]
    for nth in 0..sub_blocks {
        let shift = (sub_block + nth) * comptime!(grid.indices() * grid.stride()) % 32;
        let highs = words[comptime!(fields + nth * FIELDS + 2)] >> shift as u32;
        #[unroll]
        for entry in 0..comptime!(grid.indices()) {
            let first = comptime!(8 * nth + entry * grid.quads);
            let own = highs >> comptime!((entry * grid.stride()) as u32);
            let mut index = (words[comptime!(at + nth * low + entry / 4)] >> comptime!(entry as u32 % 4 * 8)) & 255;
            if comptime!(grid.high_bits > 0) {
                index |= (own & comptime!((1u32 << grid.high_bits) - 1)) << 8;
            }
            let place = comptime!(reader.table) + index as usize * grid.quads;
            load_words::<W, N>(values, place, &mut wide, first, grid.quads, reader.dialect);
            #[unroll]
            for q in first..comptime!(first + grid.quads) {
                if comptime!(grid.has_signs) {
                    let word =
                        words[comptime!(if high > 0 { at + sub_blocks * low + nth } else { at + nth * low + 1 })];
                    let signs = (word >> comptime!(q as u32 % 8)) & comptime!(quad_mask(1));
                    wide[q] = (wide[q] ^ ((signs << 7) - signs)) + signs;
                } else {
                    wide[q] -= ((own >> comptime!(grid.high_bits as u32)) & 1) * comptime!(2 * quad_mask(1));
                }
            }
        }
    }
    #[unroll]
    for i in 0..comptime!(sub_blocks * FIELDS) {
        wide[comptime!(8 * sub_blocks + i)] = words[comptime!(fields + i)];
    }
    wide
}

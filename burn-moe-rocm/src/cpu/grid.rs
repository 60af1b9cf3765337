//! Widening rows whose codes index a grid, so that the CPU's kernels can read them as plain bytes.

use std::cell::RefCell;

use pulp::{Simd, WithSimd};

use super::unpack::PackedRows;
use crate::packed::Packing;
use crate::packed::definition::Codes;
use crate::packed::grid::Grid;
use crate::pages::prefetch;

thread_local! {
    static WIDENED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

/// Gives `work` the first `count` of `rows` in their [widened](Packing::widened) packing.
pub fn with_widened(rows: PackedRows, count: usize, work: impl FnOnce(PackedRows)) {
    let Codes::Grid(grid) = rows.packing.codes else { return work(rows) };
    let packing = &rows.packing.widened();
    WIDENED.with_borrow_mut(|words| {
        // With a spare row, since a product may read past the last.
        words.resize(words.len().max((count + 1) * packing.row_words), 0);
        crate::instructions::best().dispatch(Widen {
            rows,
            grid,
            wide: packing,
            out: &mut words[..count * packing.row_words],
        });
        work(PackedRows { packing, words, first: 0, dtype: rows.dtype });
    });
}

struct Widen<'a> {
    rows: PackedRows<'a>,
    grid: Grid,
    wide: &'a Packing,
    out: &'a mut [u32],
}

impl WithSimd for Widen<'_> {
    type Output = ();

    /// Each grid gets a loop of its own, in which its sizes are constants.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        match self.grid {
            Grid::IQ2_XXS => self.run(Grid::IQ2_XXS),
            Grid::IQ2_XS => self.run(Grid::IQ2_XS),
            Grid::IQ2_S => self.run(Grid::IQ2_S),
            Grid::IQ3_XXS => self.run(Grid::IQ3_XXS),
            Grid::IQ3_S => self.run(Grid::IQ3_S),
            _ => self.run(Grid::IQ1),
        }
    }
}

impl Widen<'_> {
    #[inline(always)]
    fn run(self, grid: Grid) {
        let Self { rows: PackedRows { packing, words, first, .. }, wide, out, .. } = self;
        let scales = packing.fields[0].start..packing.fields[2].start;
        for (out, index) in out.chunks_exact_mut(wide.row_words).zip(first..) {
            let row = &words[index * packing.row_words..][..packing.row_words];
            prefetch(words, (index + 4) * packing.row_words, packing.row_words);
            let (codes, fields) = out.split_at_mut(wide.fields[0].start);
            for (sub_block, quads) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                *quads = packing.widen(grid, row, sub_block);
            }
            fields[..scales.len()].copy_from_slice(&row[scales.clone()]);
        }
    }
}

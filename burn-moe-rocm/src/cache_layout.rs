//! How a token's place becomes an address in a cache. `gpu/places.rs` reads the same table in kernels.

use std::ops::Range;

/// Entries that the table of places has for each token.
pub const PLACE_COLUMNS: usize = 6;

/// The sizes of a pool of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paging {
    pub pages: usize,
    /// Tokens in a page: a power of two.
    pub page_size: usize,
    /// The most tokens in a sequence.
    pub context: usize,
}

/// The counts of a pass. A *run* is the tokens of one sequence, and a *chunk* up to
/// [`DELTA_CHUNK`](crate::extension::DELTA_CHUNK) of a run's.
///
/// Its table of places holds, for each token, `[slot, position, tokens of its run before it, tokens in its run, the
/// index in the table of its run's first page, tokens of its run that recurrent state keeps]`.
/// Then come the first token of each run, the first token of each
/// chunk, and the pages of each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PassShape {
    pub tokens: usize,
    pub runs: usize,
    pub chunks: usize,
    /// The most tokens in a run.
    pub longest: usize,
    /// Whether recurrent state may keep less than a whole run: see [`PlaceTable::keeping`](crate::PlaceTable::keeping).
    pub tentative: bool,
    pub paging: Option<Paging>,
}

/// `count` tokens of a pass from `first` on, which take the positions of `slot` from `position` on.
pub struct Run {
    pub first: usize,
    pub count: usize,
    pub slot: usize,
    pub position: usize,
    /// The pages that hold its keys and values, from position 0 to its last token.
    pub pages: Vec<usize>,
    /// The tokens that recurrent state keeps.
    pub kept: usize,
}

impl PassShape {
    /// Where the table lists the runs.
    pub fn first_run(&self) -> usize {
        PLACE_COLUMNS * self.tokens
    }

    /// Where the table lists the chunks.
    pub fn first_chunk(&self) -> usize {
        self.first_run() + self.runs
    }

    /// Where the table lists the pages.
    pub fn first_page(&self) -> usize {
        self.first_chunk() + self.chunks
    }

    /// The runs of `table`, as far as they lie within this many slots and positions.
    pub fn runs(&self, table: &[i32], slots: usize, context: usize) -> Vec<Run> {
        let context = self.paging.map_or(context, |paging| paging.context);
        let run = |&first: &i32| {
            let first = first as usize;
            let [slot, position, _, length, first_page, kept] =
                std::array::from_fn(|column| table[PLACE_COLUMNS * first + column] as usize);
            (slot < slots && position < context).then(|| {
                let count = length.min(context - position);
                let pages = self.paging.map_or(1, |paging| (position + count).div_ceil(paging.page_size));
                let pages = table[first_page..][..pages].iter().map(|&page| page as usize).collect();
                Run { first, count, slot, position, pages, kept }
            })
        };
        table[self.first_run()..self.first_chunk()].iter().filter_map(run).collect()
    }

    /// The runs as recurrent ops take them: a run that keeps some tokens has no others.
    pub fn recurrent_runs(&self, table: &[i32], slots: usize) -> Vec<Run> {
        let cut = |run: Run| Run { count: if run.kept > 0 { run.kept } else { run.count }, ..run };
        self.runs(table, slots, usize::MAX).into_iter().map(cut).collect()
    }
}

/// A KV cache of shape `[pages, heads, page_rows, width]`, as one pass sees it. Without paging, each slot is one page.
#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    pub heads: usize,
    pub page_rows: usize,
    pub width: usize,
    /// A place at or past either of these is outside the cache.
    pub slots: usize,
    pub context: usize,
    /// Whether rows are [quantised to Q8_0](crate::q8_0).
    pub quantised: bool,
}

impl CacheLayout {
    /// The number of the cache's row that holds `position` of `head`, in a sequence that has these pages.
    pub fn row(&self, pages: &[usize], head: usize, position: usize) -> usize {
        (pages[position / self.page_rows] * self.heads + head) * self.page_rows + position % self.page_rows
    }

    /// Cuts `positions` where a page ends, and after `most` positions. Each part's rows are neighbours in the cache.
    pub fn spans(&self, positions: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let page_rows = self.page_rows;
        let mut start = positions.start;
        std::iter::from_fn(move || {
            let length = (page_rows - start % page_rows).min(most).min(positions.end - start);
            start += length;
            (length > 0).then(|| start - length..start)
        })
    }

    /// Elements of the cache's tensor in a row.
    pub fn row_length(&self) -> usize {
        if self.quantised { crate::q8_0::row_words(self.width) } else { self.width }
    }
}

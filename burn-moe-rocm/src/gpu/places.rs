//! The table of places, as [`PassShape`](crate::cache_layout::PassShape) describes it.

use cubecl::prelude::*;

use crate::cache_layout::{CacheLayout, PLACE_COLUMNS};

/// A token's row of the table. A negative slot or position comes out past the end of every cache.
#[derive(CubeType)]
pub struct Place {
    pub slot: usize,
    pub position: usize,
    /// The token's index in its run, and the number of tokens in that run.
    pub offset: usize,
    pub length: usize,
}

#[cube]
pub fn entry(table: &[i32], index: usize) -> usize {
    u32::reinterpret(table[index]) as usize
}

#[cube]
pub fn place(table: &[i32], token: usize) -> Place {
    let row = PLACE_COLUMNS * token;
    Place {
        slot: entry(table, row),
        position: entry(table, row + 1),
        offset: entry(table, row + 2),
        length: entry(table, row + 3),
    }
}

/// The tokens of a token's run that recurrent state keeps.
#[cube]
pub fn kept(table: &[i32], token: usize) -> usize {
    entry(table, PLACE_COLUMNS * token + 5)
}

/// The sizes of a KV cache that kernels take at run time, as [`CacheLayout`] has them.
#[derive(CubeType, CubeLaunch)]
pub struct Pool {
    pub slots: usize,
    pub context: usize,
    pub page_rows: usize,
    /// A position, shifted right by this, is the number of its page within the sequence.
    pub page_shift: usize,
}

/// The [`Pool`] argument for a KV cache. A page that holds a whole context need not be a power of two, since every
/// position is below the next one.
pub fn pool(layout: CacheLayout) -> PoolLaunch {
    let page_shift = layout.page_rows.next_power_of_two().ilog2().min(31) as usize;
    PoolLaunch::new(layout.slots, layout.context, layout.page_rows, page_shift)
}

/// How many positions a token sees: none, if its place is outside the cache.
#[cube]
pub fn visible(table: &[i32], token: usize, pool: &Pool) -> usize {
    let slot = entry(table, PLACE_COLUMNS * token);
    let position = entry(table, PLACE_COLUMNS * token + 1);
    select(slot < pool.slots && position < pool.context, position + 1, 0usize)
}

/// The pages of one sequence.
#[derive(CubeType)]
pub struct Pages {
    /// The index in the table at which the sequence's page numbers start.
    first: usize,
    /// Rows of a head in a page, which is also the distance from a position of one head to the same of the next.
    pub rows: usize,
    shift: usize,
    #[cube(comptime)]
    heads: usize,
}

#[cube]
impl Pages {
    /// The pages of the sequence that `token` belongs to, in a cache with this many heads.
    pub fn of(table: &[i32], token: usize, pool: &Pool, #[comptime] heads: usize) -> Pages {
        Pages { first: entry(table, PLACE_COLUMNS * token + 4), rows: pool.page_rows, shift: pool.page_shift, heads }
    }

    /// The KV cache's row for a head and a position, as in [`CacheLayout::row`]. The position must be [`visible`] to
    /// one of the sequence's tokens.
    pub fn row(&self, table: &[i32], head: usize, position: usize) -> usize {
        let page = position >> self.shift;
        (entry(table, self.first + page) * comptime!(self.heads) + head) * self.rows + position - (page << self.shift)
    }
}

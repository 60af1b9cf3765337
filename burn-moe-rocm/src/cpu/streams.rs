//! The order in which a product reads its rows.
//!
//! A core fetches several distant runs of memory faster than one. So a matrix is cut into equal parts, its *streams*,
//! and a row of each is read at a time.

/// The indices of `count` rows, one from each stream at a time. The last row is repeated if they do not divide evenly.
#[inline(always)]
pub fn side_by_side<const STREAMS: usize>(count: usize) -> impl Iterator<Item = [usize; STREAMS]> {
    let each = count.div_ceil(STREAMS);
    (0..each).map(move |row| std::array::from_fn(|stream| (stream * each + row).min(count - 1)))
}

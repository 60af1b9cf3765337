//! Loading the words of some units into registers.

use cubecl::prelude::*;

use crate::packed::Packing;
use crate::packed::packing::Field;

/// The registers that [`load_low`] and [`load_tail`] fill for each unit: its codes, and a word of each field.
pub fn registers(packing: &Packing) -> usize {
    packing.bits[0] + packing.bits[1] + 2
}

/// Kernels declare every weight as floats. A packed one is declared as F32, and only its bits are used.
#[cube]
fn word<W: Float, N: Size>(values: &[Vector<W, N>], index: usize) -> u32 {
    u32::reinterpret(values.with_vector_size::<Const<1>>()[index].extract(0usize))
}

/// Loads `count` words from `index` on into `out[at..]`, in the widest vectors that they fill.
#[cube]
pub fn load_words<W: Float, N: Size>(
    values: &[Vector<W, N>],
    index: usize,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] count: usize,
) {
    if comptime!(count == 1) {
        out[at] = word::<W, N>(values, index);
    } else if comptime!(count == 2) {
        let pair = values.with_vector_size::<Const<2>>()[index / 2];
        out[at] = u32::reinterpret(pair.extract(0usize));
        out[at + 1] = u32::reinterpret(pair.extract(1usize));
    } else {
        #[unroll]
        for vector in 0..comptime!(count / 4) {
            let four = values[index / 4 + vector];
            #[unroll]
            for i in 0..4usize {
                out[comptime!(at + 4 * vector + i)] = u32::reinterpret(four.extract(i));
            }
        }
    }
}

/// The word that holds an entry of a field, in the row whose tail starts at the word `tail`.
#[cube]
pub fn field_word<W: Float, N: Size>(
    tails: &[Vector<W, N>],
    tail: usize,
    index: usize,
    #[comptime] field: Field,
    #[comptime] packing: Packing,
) -> u32 {
    if comptime!(field.bytes == 0) {
        0u32.runtime()
    } else {
        word::<W, N>(tails, tail + comptime!(field.start - packing.tail()) + index / comptime!(4 / field.bytes))
    }
}

/// Moves an entry to the low bits of its word.
#[cube]
pub fn entry(word: u32, index: usize, #[comptime] field: Field) -> u32 {
    if comptime!(field.bytes.is_multiple_of(4)) {
        word
    } else {
        word >> (index % comptime!(4 / field.bytes) * comptime!(8 * field.bytes)) as u32
    }
}

/// Loads the low bits of `units` units of the row at word `start`, from `unit` on, a multiple of `units`, into
/// `out[at..]`.
#[cube]
pub fn load_low<W: Float, N: Size>(
    values: &[Vector<W, N>],
    start: usize,
    unit: usize,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] units: usize,
    #[comptime] packing: Packing,
) {
    let low = comptime!(packing.bits[0]);
    load_words::<W, N>(values, start + unit * low, out, at, comptime!(units * low));
}

/// Loads what follows them in `out`: their high bits, then the two fields of each.
#[cube]
pub fn load_tail<W: Float, N: Size>(
    tails: &[Vector<W, N>],
    tail: usize,
    unit: usize,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] units: usize,
    #[comptime] packing: Packing,
) {
    let (low, high) = (comptime!(packing.bits[0]), comptime!(packing.bits[1]));
    load_words::<W, N>(tails, tail + unit * high, out, comptime!(at + units * low), comptime!(units * high));
    #[unroll]
    for i in 0..comptime!(2 * units) {
        let field = comptime!(packing.fields[i % 2]);
        out[comptime!(at + units * (low + high) + i)] =
            field_word::<W, N>(tails, tail, (unit + comptime!(i / 2)) / field.units, field, packing);
    }
}

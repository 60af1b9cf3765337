//! Loading the words of some sub-blocks into registers.

use cubecl::prelude::*;

use super::Reader;
use crate::gpu::intrinsics::Dialect;
use crate::packed::Packing;
use crate::packed::packing::{FIELDS, Field};

/// The registers that [`load_low`] and [`load_tail`] fill for each sub-block: its codes, and a word of each field.
pub fn registers(packing: &Packing) -> usize {
    packing.bits[0] + packing.bits[1] + FIELDS
}

/// The word at `index` of a packed weight. Kernels declare such a weight as F32, and use only its bits.
#[cube]
fn word<W: Float, N: Size>(values: &[Vector<W, N>], index: usize, #[comptime] dialect: Dialect) -> u32 {
    if comptime!(dialect.recasts()) {
        u32::reinterpret(values.with_vector_size::<Const<1>>()[index].extract(0usize))
    } else {
        let (four, even) = (Vector::<u32, Const<4>>::reinterpret(values[index / 4]), index % 2 == 0);
        let low = select(even, four.extract(0usize), four.extract(1usize));
        select(index % 4 < 2, low, select(even, four.extract(2usize), four.extract(3usize)))
    }
}

/// Loads `count` words from `index` on into `out[at..]`, in the widest vectors that they fill.
#[cube]
pub fn load_words<W: Float, N: Size>(
    values: &[Vector<W, N>],
    index: usize,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] count: usize,
    #[comptime] dialect: Dialect,
) {
    if comptime!(count == 1 || count == 2 && !dialect.recasts()) {
        #[unroll]
        for i in 0..count {
            out[at + i] = word::<W, N>(values, index + i, dialect);
        }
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
    #[comptime] reader: Reader,
) -> u32 {
    if comptime!(field.bytes == 0) {
        0u32.runtime()
    } else {
        word::<W, N>(
            tails,
            tail + comptime!(field.start - reader.packing.tail()) + index / comptime!(4 / field.bytes),
            reader.dialect,
        )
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

/// Loads the low bits of `sub_blocks` sub-blocks of the row at word `start`, from `sub_block` on, a multiple of
/// `sub_blocks`, into `out[at..]`.
#[cube]
pub fn load_low<W: Float, N: Size>(
    values: &[Vector<W, N>],
    start: usize,
    sub_block: usize,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) {
    let low = comptime!(reader.packing.bits[0]);
    load_words::<W, N>(values, start + sub_block * low, out, at, comptime!(sub_blocks * low), reader.dialect);
}

/// Loads the rest of the sub-blocks that [`load_low`] began, after their low bits in `out`: their high bits, then a
/// word of every field for each.
#[cube]
pub fn load_tail<W: Float, N: Size>(
    tails: &[Vector<W, N>],
    tail: usize,
    sub_block: usize,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] sub_blocks: usize,
    #[comptime] reader: Reader,
) {
    let (low, high) = (comptime!(reader.packing.bits[0]), comptime!(reader.packing.bits[1]));
    load_words::<W, N>(
        tails,
        tail + sub_block * high,
        out,
        comptime!(at + sub_blocks * low),
        comptime!(sub_blocks * high),
        reader.dialect,
    );
    #[unroll]
    for i in 0..comptime!(FIELDS * sub_blocks) {
        let field = comptime!(reader.packing.fields[i % FIELDS]);
        out[comptime!(at + sub_blocks * (low + high) + i)] =
            field_word::<W, N>(tails, tail, (sub_block + comptime!(i / FIELDS)) / field.sub_blocks, field, reader);
    }
}

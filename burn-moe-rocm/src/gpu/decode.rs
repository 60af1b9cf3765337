//! The decoder: it loads a stored matrix, and dequantises or converts it to chunks of values in registers.
//!
//! Reading has two steps, so that a kernel can do other work while its loads are in flight:
//! [`Fetched::load`] loads stored words, and [`Fetched::decode`] turns them into the value dtype. Both
//! schedules and the embedding read through here. A chunk is always eight values along the depth, whatever
//! the layout, so sums run in the same order for every plain encoding. A *piece* is the `span` chunks of a row
//! that a thread takes together: one, or whole sub-blocks of a packed weight.

use burn::tensor::DType;
use cubecl::prelude::*;
use half::{bf16, f16};

use super::intrinsics::Dialect;
use super::launch::{CHUNK, Chunk, Words, chunks};
use super::stored::{Access, View};
use super::unpack::{self, Origin, SUB_BLOCK_CHUNKS, int16};

/// One chunk of the row whose first element is at `start`.
#[cube]
pub fn fetch_row<W: Float, N: Size>(
    values: &[Vector<W, N>],
    start: usize,
    chunk: usize,
    #[comptime] view: View,
) -> Chunk<W> {
    if comptime!(view.access == Access::AlongDepth) {
        Chunk::<W>::cast_from(values[start / CHUNK + chunk])
    } else {
        let mut stored = Chunk::<W>::empty();
        #[unroll]
        for i in 0..CHUNK {
            let k = chunk * CHUNK + i;
            let value = W::cast_from(values[start + min(k, view.depth - 1) * view.depth_stride]);
            stored.insert(i, select(k < view.depth, value, W::from_int(0)));
        }
        stored
    }
}

/// The same piece of some neighbouring rows of an expert. Rows past the end repeat earlier ones, for the
/// caller to discard.
#[derive(CubeType)]
pub struct Spot {
    pub expert: usize,
    /// The first of the rows, a multiple of their number.
    pub row: usize,
    pub piece: usize,
}

/// How much a thread fetches at a time, and from what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Portion {
    pub view: View,
    pub rows: usize,
    pub span: usize,
}

impl Portion {
    /// The words that one row's piece takes, if it is read as words.
    fn words(&self) -> usize {
        match self.view.access {
            Access::Packed(reader) => self.sub_blocks() * unpack::registers(&reader.packing),
            Access::InWords(dtype) => self.span * CHUNK * dtype.size() / 4,
            _ => 0,
        }
    }

    fn sub_blocks(&self) -> usize {
        self.span / SUB_BLOCK_CHUNKS
    }

    /// Its stored dtype, if it is plain and read as words.
    fn plain_words(&self) -> Option<DType> {
        if let Access::InWords(dtype) = self.view.access { Some(dtype) } else { None }
    }
}

/// A [`Portion`] in registers, as stored: in `words` if it is packed or read as words, otherwise in `chunks`.
#[derive(CubeType)]
pub struct Fetched<W: Float> {
    chunks: Array<Chunk<W>>,
    words: Array<u32>,
    #[cube(comptime)]
    portion: Portion,
}

#[cube]
impl<W: Float> Fetched<W> {
    pub fn new(#[comptime] portion: Portion) -> Self {
        Fetched::<W> {
            chunks: chunks::<W>(comptime!(if portion.words() == 0 { portion.rows * portion.span } else { 1 })),
            words: Array::new(comptime!((portion.rows * portion.words()).max(1))),
            portion,
        }
    }

    /// Loads the whole portion at `spot`.
    pub fn load<N: Size>(&mut self, values: &[Vector<W, N>], spot: &Spot) {
        let portion = comptime!(self.portion);
        self.load_low::<N>(values, spot);
        #[unroll]
        for row in 0..portion.rows {
            self.load_tail::<W, N>(values, tail(spot, row, portion.view), spot, row);
        }
    }

    /// Loads the portion at `spot`, except the tails (high bits and scales) of packed rows.
    pub fn load_low<N: Size>(&mut self, values: &[Vector<W, N>], spot: &Spot) {
        let portion = comptime!(self.portion);
        if comptime!(portion.words() == 0) {
            #[unroll]
            for i in 0..portion.span {
                let (chunk, at) = (spot.piece * portion.span + i, comptime!(i * portion.rows));
                fetch::<W, N>(values, spot.expert, spot.row, chunk, &mut self.chunks, at, portion.rows, portion.view);
            }
        } else {
            let words = comptime!(portion.words());
            #[unroll]
            for row in 0..portion.rows {
                let (start, at) = (row_start(spot.expert, spot.row + row, portion.view), comptime!(row * words));
                if comptime!(portion.plain_words().is_some()) {
                    let first = start / comptime!(4 / portion.plain_words().unwrap().size()) + spot.piece * words;
                    unpack::load_words::<W, N>(values, first, &mut self.words, at, words, Dialect::Portable);
                } else {
                    let (sub_blocks, reader) =
                        (comptime!(portion.sub_blocks()), comptime!(portion.view.reader().unwrap()));
                    unpack::load_low::<W, N>(
                        values,
                        start,
                        spot.piece * sub_blocks,
                        &mut self.words,
                        at,
                        sub_blocks,
                        reader,
                    );
                }
            }
        }
    }

    /// Loads one packed row's high bits and scales, from a tail that starts at the word `tail`. A plain row has none.
    pub fn load_tail<T: Float, M: Size>(
        &mut self,
        tails: &[Vector<T, M>],
        tail: usize,
        spot: &Spot,
        #[comptime] row: usize,
    ) {
        let portion = comptime!(self.portion);
        if comptime!(portion.view.packing().is_some()) {
            let (sub_blocks, reader) = (comptime!(portion.sub_blocks()), comptime!(portion.view.reader().unwrap()));
            let at = comptime!(row * portion.words());
            unpack::load_tail::<T, M>(tails, tail, spot.piece * sub_blocks, &mut self.words, at, sub_blocks, reader);
        }
    }

    /// Copies the loaded words of `from`, which must have the same portion.
    pub fn copy_words(&mut self, from: &Self) {
        #[unroll]
        for i in 0..comptime!(self.portion.rows * self.portion.words()) {
            self.words[i] = from.words[i];
        }
    }

    /// One row's piece, dequantised and rounded to the value dtype `F`, to nearest even. `spot` is the one loaded.
    pub fn decode<F: Float, N: Size>(
        &self,
        values: &[Vector<W, N>],
        spot: &Spot,
        #[comptime] row: usize,
    ) -> Array<Chunk<F>> {
        self.decode_with::<F, N, W, N>(values, values, tail(spot, row, comptime!(self.portion.view)), spot, row)
    }

    /// [`decode`](Self::decode) for a row whose tail starts at the word `tail` of another buffer, such as shared
    /// memory.
    pub fn decode_with<F: Float, N: Size, T: Float, M: Size>(
        &self,
        values: &[Vector<W, N>],
        tails: &[Vector<T, M>],
        tail: usize,
        spot: &Spot,
        #[comptime] row: usize,
    ) -> Array<Chunk<F>> {
        let portion = comptime!(self.portion);
        let (at, sub_blocks) = (comptime!(row * portion.words()), comptime!(portion.sub_blocks()));
        let mut out = Array::<Chunk<F>>::new(portion.span);
        if comptime!(portion.view.packing().is_some()) {
            let origin = Origin { expert: spot.expert, tail, sub_block: spot.piece * sub_blocks };
            let reader = comptime!(portion.view.reader().unwrap());
            unpack::decode::<F, W, N, T, M>(values, tails, &origin, &self.words, &mut out, at, sub_blocks, reader);
        } else {
            #[unroll]
            for i in 0..portion.span {
                let first = comptime!(at + i * portion.words() / portion.span);
                out[i] = match comptime!(portion.plain_words()) {
                    None => plain::<W, F>(self.chunks[comptime!(i * portion.rows + row)], portion.view),
                    Some(DType::BF16) => from_bf16::<F>(&self.words, first, portion.view),
                    Some(DType::F16) => convert::<f16, F>(join::<f16, Const<4>>(&self.words, first)),
                    Some(_) => convert::<f32, F>(join::<f32, Const<8>>(&self.words, first)),
                };
            }
        }
        out
    }

    /// `sum` plus the dot product of one packed row's piece with activations quantised to [`int16`].
    pub fn dot_int16<N: Size>(
        &self,
        values: &[Vector<W, N>],
        inputs: &Array<Words>,
        spot: &Spot,
        sum: f32,
        #[comptime] row: usize,
    ) -> f32 {
        let portion = comptime!(self.portion);
        let (at, sub_blocks) = (comptime!(row * portion.words()), comptime!(portion.sub_blocks()));
        int16::dot::<W, N>(
            values,
            &self.words,
            spot.piece * sub_blocks,
            inputs,
            sum,
            at,
            sub_blocks,
            comptime!(portion.view.reader().unwrap()),
        )
    }
}

/// The chunk that the `N` words from `words[at]` on hold.
#[cube]
pub fn join<E: Float, N: Size>(words: &Array<u32>, #[comptime] at: usize) -> Chunk<E> {
    let mut joined = Vector::<u32, N>::empty();
    #[unroll]
    for i in 0..N::value() {
        joined.insert(i, words[at + i]);
    }
    Chunk::<E>::reinterpret(joined)
}

/// The first element of a row. Rows past the end repeat the last.
#[cube]
pub fn row_start(expert: usize, row: usize, #[comptime] view: View) -> usize {
    expert * view.expert_stride + view.start + min(row, view.rows - 1) * view.row_stride
}

#[cube]
fn tail(spot: &Spot, #[comptime] row: usize, #[comptime] view: View) -> usize {
    row_start(spot.expert, spot.row + row, view) + comptime!(view.packing().map_or(0, |packing| packing.tail()))
}

/// The same chunk of `count` plain rows from `row` on, into `out[at..]`.
#[cube]
fn fetch<W: Float, N: Size>(
    values: &[Vector<W, N>],
    expert: usize,
    row: usize,
    chunk: usize,
    out: &mut Array<Chunk<W>>,
    #[comptime] at: usize,
    #[comptime] count: usize,
    #[comptime] view: View,
) {
    if comptime!(view.access == Access::AcrossRows) {
        let matrix = expert * view.expert_stride + view.start;
        let mut columns = Array::<Vector<W, N>>::new(CHUNK);
        #[unroll]
        for i in 0..CHUNK {
            let k = chunk * CHUNK + i;
            let first = matrix + min(k, view.depth - 1) * view.depth_stride + min(row, view.rows - count);
            columns[i] = values[first / count];
        }
        #[unroll]
        for r in 0..count {
            let mut stored = Chunk::<W>::empty();
            #[unroll]
            for i in 0..CHUNK {
                let inside = chunk * CHUNK + i < view.depth;
                stored.insert(i, select(inside, columns[i].extract(r), W::from_int(0)));
            }
            out[at + r] = stored;
        }
    } else {
        #[unroll]
        for r in 0..count {
            out[at + r] = fetch_row::<W, N>(values, row_start(expert, row + r, view), chunk, view);
        }
    }
}

#[cube]
fn plain<W: Float, F: Float>(stored: Chunk<W>, #[comptime] view: View) -> Chunk<F> {
    if comptime!(view.disguised) {
        let bits = Chunk::<u32>::cast_from(Chunk::<u16>::reinterpret(stored));
        Chunk::<F>::cast_from(Chunk::<f32>::reinterpret(bits << Chunk::<u32>::new(16u32)))
    } else {
        convert::<W, F>(stored)
    }
}

/// The chunk of BF16 from `words[at]` on.
#[cube]
fn from_bf16<F: Float>(words: &Array<u32>, #[comptime] at: usize, #[comptime] view: View) -> Chunk<F> {
    if comptime!(view.disguised) {
        plain::<f16, F>(join::<f16, Const<4>>(words, at), view)
    } else {
        convert::<bf16, F>(join::<bf16, Const<4>>(words, at))
    }
}

#[cube]
fn convert<W: Float, F: Float>(stored: Chunk<W>) -> Chunk<F> {
    let (from, to) = (elem_type_of::<W>(), elem_type_of::<F>());
    if comptime!(from == to) {
        Chunk::<F>::cast_from(stored)
    } else {
        Chunk::<F>::cast_from(Chunk::<f32>::cast_from(stored))
    }
}

/// Writes a chunk of a row of `width` values that starts at `start`. `N` is a chunk if that divides `width`, else 1.
#[cube]
pub fn store_row<F: Float, N: Size>(
    out: &mut [Vector<F, N>],
    start: usize,
    chunk: usize,
    values: Chunk<F>,
    #[comptime] width: usize,
) {
    if comptime!(width.is_multiple_of(CHUNK)) {
        out[start / CHUNK + chunk] = Vector::<F, N>::cast_from(values);
    } else {
        #[unroll]
        for i in 0..CHUNK {
            if chunk * CHUNK + i < width {
                out[start + chunk * CHUNK + i] = Vector::<F, N>::cast_from(values.extract(i));
            }
        }
    }
}

/// The vector width that [`store_row`] needs.
pub fn store_width(width: usize) -> usize {
    if width.is_multiple_of(CHUNK) { CHUNK } else { 1 }
}

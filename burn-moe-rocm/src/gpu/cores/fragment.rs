//! Matrix-core products of operands that a plane holds in registers.
//!
//! A *fragment* is a 16×16 operand or result of a matrix instruction, spread over a plane's lanes. A lane holds its
//! share of an operand as `[row, word]`, with two values to a word. It supplies [`Cores::rows`] rows, and one of the
//! [`Cores::parts`] of their depth. Both operands may order the depth in any one way; the *natural* order is the one
//! that [`column`] gives.
//!
//! A lane's sums belong to the rows that it supplies of one operand, its *own*. So they can become an operand in
//! turn, without leaving the lane.

use cubecl::prelude::*;
use half::bf16;

use super::mfma::{self, Quad};
use super::{Cores, SIDE, mma, wmma};
use crate::gpu::decode::join;
use crate::gpu::intrinsics::{Dialect, HIGH_HALVES, permute};
use crate::gpu::launch::{CHUNK, Chunk};

type Pair<E> = Vector<E, Const<2>>;

impl Cores {
    /// Rows of an operand fragment that each lane supplies.
    pub fn rows(self) -> usize {
        if self == Self::Mma { 2 } else { 1 }
    }

    /// Lanes that share one row of an operand fragment, each with an equal part of its depth.
    pub fn parts(self) -> usize {
        if let Self::Wmma(parts) = self { parts } else { 4 }
    }

    /// Words of each row that a lane supplies.
    pub fn run(self) -> usize {
        SIDE / 2 / self.parts()
    }

    /// Words in a lane's share of an operand fragment.
    pub fn words(self) -> usize {
        self.rows() * self.run()
    }

    /// F32 sums that a lane holds of one result fragment.
    pub fn sums(self) -> usize {
        if self == Self::Mfma { 4 } else { 8 }
    }

    /// Which of a lane's own rows its `nth` sum belongs to.
    pub fn row_of(self, nth: usize) -> usize {
        nth / 2 % self.rows()
    }
}

/// The `nth` row that this lane supplies, as a row of the fragment.
#[cube]
pub fn row(#[comptime] nth: usize, #[comptime] cores: Cores) -> usize {
    if comptime!(cores == Cores::Mma) {
        UNIT_POS_X as usize / 4 + comptime!(8 * nth)
    } else {
        UNIT_POS_X as usize % SIDE
    }
}

/// Which of the [`Cores::parts`] of a row's depth this lane supplies.
#[cube]
pub fn part(#[comptime] cores: Cores) -> usize {
    (UNIT_POS_X as usize / comptime!(if cores == Cores::Mma { 1 } else { SIDE })) % comptime!(cores.parts())
}

/// The first of the two values that a row's `word` holds, in natural order.
#[cube]
pub fn column(#[comptime] word: usize, #[comptime] cores: Cores) -> usize {
    if comptime!(cores == Cores::Mma) {
        2 * part(cores) + comptime!(8 * word)
    } else {
        2 * (part(cores) * comptime!(cores.run()) + word)
    }
}

/// The rows of the own and of the other operand that this lane's `nth` sum belongs to.
#[cube]
pub fn position<F: Float>(#[comptime] nth: usize, #[comptime] cores: Cores) -> (usize, usize) {
    if comptime!(cores == Cores::Mma) {
        mma::position(nth)
    } else {
        let (other, own) = if comptime!(cores == Cores::Mfma) { mfma::position(nth) } else { wmma::position::<F>(nth) };
        (own, other)
    }
}

/// The XOR distances to the other lanes that hold sums of the same own row, for a reduction along that row.
pub fn distances(cores: Cores) -> Vec<u32> {
    match cores {
        Cores::Mma => vec![1, 2],
        Cores::Mfma => vec![16, 32],
        _ => vec![16],
    }
}

/// `sums[at..] += own · otherᵀ`, for the fragments at `own[own_at..]` and `other[other_at..]`.
#[cube]
pub fn multiply<F: Float>(
    own: &Array<u32>,
    other: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] starts: [usize; 3],
    #[comptime] cores: Cores,
) {
    let (own_at, other_at, at) = (comptime!(starts[0]), comptime!(starts[1]), comptime!(starts[2]));
    if comptime!(cores == Cores::Mma) {
        #[unroll]
        for half in 0..2usize {
            multiply_half::<F>(own, other, sums, starts, half);
        }
    } else if comptime!(cores == Cores::Mfma) {
        mfma::execute::<F>(quad::<F>(other, other_at), quad::<F>(own, own_at), sums, at);
    } else {
        let mut a = Array::<Chunk<F>>::new(comptime!(cores.run() / 4));
        let mut b = Array::<Chunk<F>>::new(comptime!(cores.run() / 4));
        #[unroll]
        for i in 0..comptime!(cores.run() / 4) {
            a[i] = join::<F, Const<4>>(other, comptime!(other_at + 4 * i));
            b[i] = join::<F, Const<4>>(own, comptime!(own_at + 4 * i));
        }
        wmma::execute::<F>(&a, &b, sums, at);
    }
}

/// One of the two `mma` instructions of [`multiply`] on NVIDIA: the own fragment times one `half`, 8 rows, of the
/// other.
#[cube]
pub fn multiply_half<F: Float>(
    own: &Array<u32>,
    other: &Array<u32>,
    sums: &mut Array<f32>,
    #[comptime] starts: [usize; 3],
    #[comptime] half: usize,
) {
    let words = comptime!([0, 2, 1, 3].map(|word| starts[0] + word));
    mma::execute::<F>(own, other, sums, words, comptime!(starts[1] + 2 * half), comptime!(starts[2] + 4 * half));
}

#[cube]
fn quad<F: Float>(words: &Array<u32>, #[comptime] at: usize) -> Quad<F> {
    let mut pair = Pair::<u32>::new(words[at]);
    pair.insert(1usize, words[at + 1]);
    Quad::<F>::reinterpret(pair)
}

/// Scatters one chunk of this lane's `row`th row into its operand fragments at `out[at..]`. The chunk is the lane's
/// `nth` along the depth.
#[cube]
pub fn put<F: Float>(
    values: Chunk<F>,
    out: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] row: usize,
    #[comptime] nth: usize,
    #[comptime] cores: Cores,
) {
    let (words, run) = (Vector::<u32, Const<4>>::reinterpret(values), comptime!(cores.run()));
    #[unroll]
    for i in 0..4usize {
        let word = comptime!(4 * nth + i);
        out[comptime!(at + word / run * cores.words() + row * run + word % run)] = words.extract(i);
    }
}

/// Loads this lane's share of a fragment, or of its transpose, in natural order. The fragment's first chunk is
/// `shared[start]`, and its rows are `pitch` chunks apart.
#[cube]
pub fn read<F: Float>(
    shared: &Shared<[Chunk<F>]>,
    start: usize,
    #[comptime] pitch: usize,
    #[comptime] transposed: bool,
    #[comptime] cores: Cores,
) -> Array<u32> {
    let (lane, run) = (UNIT_POS_X as usize, comptime!(cores.run()));
    let mut out = Array::<u32>::new(comptime!(cores.words()));
    if comptime!(cores == Cores::Mma) {
        // Eight lanes name the rows of each quarter of the fragment.
        let at = start
            + if transposed {
                lane % 16 * pitch + lane / 16
            } else {
                (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2
            };
        let quarters = mma::load::<F>(shared, at, transposed);
        #[unroll]
        for i in 0..4usize {
            out[i] = quarters[i];
        }
    } else if transposed {
        let values = shared.as_slice().with_vector_size::<Const<1>>();
        #[unroll]
        for word in 0..run {
            let at = (start + column(word, cores) * pitch) * CHUNK + row(0usize, cores);
            let mut pair = Pair::<F>::new(values[at].extract(0usize));
            pair.insert(1usize, values[at + comptime!(pitch * CHUNK)].extract(0usize));
            out[word] = u32::reinterpret(pair);
        }
    } else if comptime!(cores == Cores::Mfma) {
        let quads = shared.as_slice().with_vector_size::<Const<4>>();
        let pair = Pair::<u32>::reinterpret(quads[2 * (start + row(0usize, cores) * pitch) + part(cores)]);
        out[0] = pair.extract(0usize);
        out[1] = pair.extract(1usize);
    } else {
        #[unroll]
        for i in 0..comptime!(run / 4) {
            put::<F>(shared[start + row(0usize, cores) * pitch + part(cores) + i], &mut out, 0usize, 0usize, i, cores);
        }
    }
    out
}

/// The fragment of `sums[at..]`, rounded to `F`, as an own operand whose depth is in natural order.
#[cube]
pub fn of_sums<F: Float>(sums: &Array<f32>, #[comptime] at: usize, #[comptime] cores: Cores) -> Array<u32> {
    let mut out = Array::<u32>::new(comptime!(cores.words()));
    #[unroll]
    for word in 0..comptime!(cores.words()) {
        let mut pair = Pair::<f32>::empty();
        if comptime!(cores == Cores::Wmma(1)) {
            // The first half of the plane holds the even columns, and the second the odd ones.
            let (own, odd) = (sums[at + word], UNIT_POS_X >= 16);
            let theirs = plane_shuffle_xor(own, 16u32);
            pair.insert(0usize, select(odd, theirs, own));
            pair.insert(1usize, select(odd, own, theirs));
        } else {
            let first = comptime!(at + if cores == Cores::Mma { word % 2 * 4 + word / 2 * 2 } else { 2 * word });
            pair.insert(0usize, sums[first]);
            pair.insert(1usize, sums[first + 1]);
        }
        out[word] = round_pair::<F>(pair, cores);
    }
    out
}

/// Two sums as a word of `F`. AMD has no instruction that makes BF16, and rounding ties away from zero takes it a quarter
/// of the compiler's sequence.
#[cube]
fn round_pair<F: Float>(pair: Pair<f32>, #[comptime] cores: Cores) -> u32 {
    let (to, bf16_type) = (elem_type_of::<F>(), elem_type_of::<bf16>());
    if comptime!(cores != Cores::Mma && to == bf16_type) {
        let carried = Pair::<u32>::reinterpret(pair) + Pair::<u32>::new(0x8000u32);
        permute(carried.extract(0usize), carried.extract(1usize), HIGH_HALVES.runtime(), Dialect::Amd)
    } else {
        u32::reinterpret(Pair::<F>::cast_from(pair))
    }
}

//! Rows of a KV cache that are not held in the activations' dtype: in another one, or in [Q8_0](crate::q8_0).

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use half::f16;

use super::Past;
use crate::gpu::early::await_inputs;
use crate::gpu::launch::{CHUNK, Chunk, THREADS, addresses, buffer, client, element, grid};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::q8_0::BLOCK;

/// Chunks that share a Q8_0 scale.
const BLOCK_CHUNKS: usize = BLOCK / CHUNK;
/// Chunks whose four scales fill one vector of two words.
const GROUP_CHUNKS: usize = 4 * BLOCK_CHUNKS;

/// How a cache holds its rows, compared with the activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Held {
    Same,
    OtherDtype,
    Q8_0,
}

impl Held {
    pub fn of(past: &Past, activations: &CubeTensor) -> Self {
        match (past.call.cache.quantised, past.cache.dtype == activations.dtype) {
            (true, _) => Self::Q8_0,
            (false, true) => Self::Same,
            (false, false) => Self::OtherDtype,
        }
    }

    /// Elements of the cache's tensor that hold a chunk of values. Kernels see the cache as vectors of that many.
    pub fn vector(self) -> usize {
        if self == Self::Q8_0 { 2 } else { CHUNK }
    }

    /// The number of [`vector`](Self::vector)s in a cache row of this many chunks.
    fn row_vectors(self, chunks: usize) -> usize {
        if self == Self::Q8_0 { chunks + chunks.div_ceil(GROUP_CHUNKS) } else { chunks }
    }

    /// Chunks that one thread of [`convert_rows`] writes.
    fn thread_chunks(self) -> usize {
        if self == Self::Q8_0 { GROUP_CHUNKS } else { 1 }
    }
}

/// Loads one of the `chunks` chunks of a row of the KV cache as `F`, dequantising it if the cache is Q8_0.
#[cube]
pub fn load<F: Float, C: Float, N: Size>(
    cache: &[Vector<C, N>],
    row: usize,
    chunk: usize,
    #[comptime] chunks: usize,
    #[comptime] held: Held,
) -> Chunk<F> {
    let start = row * comptime!(held.row_vectors(chunks));
    if comptime!(held == Held::Same) {
        Chunk::<F>::cast_from(cache[start + chunk])
    } else if comptime!(held == Held::OtherDtype) {
        Chunk::<F>::cast_from(Chunk::<f32>::cast_from(cache[start + chunk]))
    } else {
        let codes = Vector::<f32, N>::cast_from(cache[start + chunk]);
        let scales = Vector::<f32, N>::cast_from(cache[start + chunks + chunk / GROUP_CHUNKS]);
        let block = chunk / BLOCK_CHUNKS % 4;
        let pair =
            select(block < 2, u32::reinterpret(scales.extract(0usize)), u32::reinterpret(scales.extract(1usize)));
        let halves = Vector::<f16, Const<2>>::reinterpret(pair >> (block % 2 * 16) as u32);
        let scale = f32::cast_from(halves.extract(0usize));
        let mut values = Chunk::<f32>::new(0.0);
        #[unroll]
        for i in 0..CHUNK {
            // The code goes to the top byte, where its sign counts.
            let raised = u32::reinterpret(codes.extract(comptime!(i / 4))) << comptime!(24 - 8 * (i as u32 % 4));
            values.insert(i, f32::cast_from(i32::reinterpret(raised & 0xff00_0000u32)));
        }
        Chunk::<F>::cast_from(values * Chunk::<f32>::new(scale * comptime!(1.0 / 16_777_216.0f32)))
    }
}

/// Writes `rows`, `[tokens, cache heads, width]`, to their tokens' places in the KV cache, cast or quantised as `held`
/// says.
pub fn store(rows: &CubeTensor, past: &Past, held: Held) {
    let layout = past.call.cache;
    let chunks = layout.width / CHUNK;
    let threads = past.call.pass.tokens * layout.heads * chunks.div_ceil(held.thread_chunks());
    // SAFETY: each thread is checked against their number, each place against the cache, and each chunk against its row.
    unsafe {
        convert_rows_early::launch_unchecked(
            &client(rows),
            grid(threads.div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([rows, &past.cache]),
            held.vector(),
            buffer(rows),
            buffer(&past.places),
            buffer(&past.cache),
            threads,
            pool(layout),
            layout.heads,
            chunks,
            held,
            [rows.dtype, past.cache.dtype].map(element),
        );
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn convert_rows_early<F: Float, C: Float, N: Size>(
    rows: &[Chunk<F>],
    places: &[i32],
    cache: &mut [Vector<C, N>],
    threads: usize,
    pool: &Pool,
    #[comptime] heads: usize,
    #[comptime] chunks: usize,
    #[comptime] held: Held,
    #[define(F, C)] _dtypes: [ElemType; 2],
) {
    await_inputs();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    if index >= threads {
        terminate!();
    }
    let parts = comptime!(chunks.div_ceil(held.thread_chunks()));
    let part = index % parts;
    let token = index / parts / heads;
    let length = visible(places, token, pool);
    if length == 0 {
        terminate!();
    }
    let from = index / parts * chunks;
    let row = Pages::of(places, token, pool, heads).row(places, index / parts % heads, length - 1);
    let to = row * comptime!(held.row_vectors(chunks));
    if comptime!(held != Held::Q8_0) {
        cache[to + part] = Vector::<C, N>::cast_from(Chunk::<f32>::cast_from(rows[from + part]));
    } else {
        let mut low_scales = 0u32;
        let mut high_scales = 0u32;
        for block in 0..4usize {
            let first = part * GROUP_CHUNKS + block * BLOCK_CHUNKS;
            let end = min(first + BLOCK_CHUNKS, chunks);
            let mut largest = comptime!(f32::MIN_POSITIVE * 127.0).runtime();
            for chunk in first..end {
                let values = Chunk::<f32>::cast_from(rows[from + chunk]);
                #[unroll]
                for i in 0..CHUNK {
                    largest = max(largest, values.extract(i).abs());
                }
            }
            let factor = 127.0 / largest;
            for chunk in first..end {
                let values = Chunk::<f32>::cast_from(rows[from + chunk]);
                cache[to + chunk] = words::<C, N>(codes(values, factor, 0usize), codes(values, factor, 4usize));
            }
            let scale = u32::reinterpret(Vector::<f16, Const<2>>::new(f16::cast_from(largest / 127.0))) & 0xffffu32;
            let placed = scale << (block % 2 * 16) as u32;
            low_scales |= select(block < 2, placed, 0u32);
            high_scales |= select(block < 2, 0u32, placed);
        }
        cache[to + chunks + part] = words::<C, N>(low_scales, high_scales);
    }
}

/// Four values from `first` on, each times `factor` and rounded to a signed byte.
#[cube]
fn codes(values: Chunk<f32>, factor: f32, #[comptime] first: usize) -> u32 {
    let mut word = 0u32;
    #[unroll]
    for i in 0..4usize {
        // Adding 1.5·2²³ rounds to an integer, and leaves it in the low bits.
        let rounded = u32::reinterpret(fma(values.extract(comptime!(first + i)), factor, 12_582_912.0f32));
        word |= (rounded & 0xffu32) << comptime!(8 * i as u32);
    }
    word
}

/// Two words as a vector of a Q8_0 cache, whose tensor is F32.
#[cube]
fn words<C: Float, N: Size>(low: u32, high: u32) -> Vector<C, N> {
    let mut both = Vector::<f32, N>::new(f32::reinterpret(low));
    both.insert(1usize, f32::reinterpret(high));
    Vector::<C, N>::cast_from(both)
}

//! RoPE for latent attention. Joins the latent and the rotated part of each query, and of the key as it goes into the
//! KV cache.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use crate::gpu::early::{start_next, wait};
use crate::gpu::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::gpu::split::spaced_rows;

/// Writes the joined key to the KV cache, and returns the joined queries, `[tokens, heads, latent + rotated]`.
pub fn launch([q, q_rotated]: [CubeTensor; 2], [k, k_rotated]: [CubeTensor; 2], past: &Past) -> CubeTensor {
    let [q, k] = [q, k].map(into_contiguous);
    let [(q_rotated, q_pitch), (k_rotated, k_pitch)] = [q_rotated, k_rotated].map(spaced_rows);
    let [tokens, heads, latent] = q.shape().dims();
    let width = past.call.cache.width;
    let out = empty(&q, [tokens, heads, width], q.dtype);
    let vector = vector_width(latent | (2 * past.call.pairs));
    // SAFETY: each thread is checked against the number of tokens, and each place against the cache,
    // whose positions the table covers.
    past.store(&q, |target, buffered| unsafe {
        join_and_store_early::launch_unchecked(
            &client(&q),
            grid((tokens * (heads + 1) * width / vector).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&out, target]),
            vector,
            buffer(&q),
            buffer(&q_rotated),
            buffer(&k),
            buffer(&k_rotated),
            buffer(&past.places),
            buffer(&past.turns),
            buffer(&out),
            buffer(target),
            tokens,
            pool(past.call.cache),
            heads,
            [latent / vector, 2 * past.call.pairs / vector],
            [q_pitch / vector, k_pitch / vector],
            buffered,
            element(q.dtype),
        );
    });
    out
}

/// One thread for each vector of each query head and of the key. `vectors` counts those of the two parts, and `pitches`
/// those from one row of `q_rotated` and of `k_rotated` to the next.
#[cube(launch_unchecked, address_type = "dynamic")]
fn join_and_store_early<F: Float, N: Size>(
    q: &[Vector<F, N>],
    q_rotated: &[Vector<F, N>],
    k: &[Vector<F, N>],
    k_rotated: &[Vector<F, N>],
    places: &[i32],
    turns: &[f32],
    out: &mut [Vector<F, N>],
    cache: &mut [Vector<F, N>],
    tokens: usize,
    pool: &Pool,
    #[comptime] heads: usize,
    #[comptime] vectors: [usize; 2],
    #[comptime] pitches: [usize; 2],
    #[comptime] buffered: bool,
    #[define(F)] _dtype: ElemType,
) {
    start_next();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let width = comptime!(vectors[0] + vectors[1]);
    let (token, head, column) = (index / width / (heads + 1), index / width % (heads + 1), index % width);
    let length = visible(places, min(token, tokens - 1), pool);
    let position = max(length, 1) - 1;
    wait();
    if token < tokens {
        if head < heads {
            let row = token * heads + head;
            out[row * width + column] =
                joined::<F, N>(q, q_rotated, row, column, turns, position, vectors, comptime!(pitches[0]));
        } else if length > 0 {
            let row =
                if buffered { token } else { Pages::of(places, token, pool, 1usize).row(places, 0usize, position) };
            cache[row * width + column] =
                joined::<F, N>(k, k_rotated, token, column, turns, position, vectors, comptime!(pitches[1]));
        }
    }
}

#[cube]
fn joined<F: Float, N: Size>(
    latent: &[Vector<F, N>],
    rotated: &[Vector<F, N>],
    row: usize,
    column: usize,
    turns: &[f32],
    position: usize,
    #[comptime] vectors: [usize; 2],
    #[comptime] pitch: usize,
) -> Vector<F, N> {
    let plain = comptime!(vectors[0]);
    if column < plain {
        latent[row * plain + column]
    } else {
        let size = N::value();
        let (own, pairs) = (comptime!(size / 2), comptime!(vectors[1] * size / 2));
        let mut values = Vector::<f32, N>::cast_from(rotated[row * pitch + column - plain]);
        #[unroll]
        for pair in 0..own {
            let (a, b) = (values.extract(comptime!(2 * pair)), values.extract(comptime!(2 * pair + 1)));
            let turn = position * 2 * pairs + (column - plain) * own + pair;
            let (cos, sin) = (turns[turn], turns[turn + pairs]);
            values.insert(comptime!(2 * pair), a * cos - b * sin);
            values.insert(comptime!(2 * pair + 1), b * cos + a * sin);
        }
        Vector::<F, N>::cast_from(values)
    }
}

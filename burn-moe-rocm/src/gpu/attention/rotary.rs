//! Applies any RMS norm and then RoPE to query and key heads, and writes keys and values to the KV cache.

use burn::backend::TensorMetadata;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use crate::extension::HeadNorms;
use crate::gpu::early::{await_inputs, prefetch};
use crate::gpu::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::gpu::rounding::widen;
use crate::gpu::split::spaced_rows;
use crate::gpu::sums::element_sum;

/// The numbers of query and key heads, and a head's width and RoPE pairs. `width` and `pairs` count vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Heads {
    queries: usize,
    keys: usize,
    width: usize,
    /// Vectors from one query head to the next.
    pitch: usize,
    pairs: usize,
}

/// Writes keys and values to the KV cache, and returns the queries after RoPE, `[tokens, heads, width]`.
pub fn launch([q, k, v]: [CubeTensor; 3], norms: HeadNorms<CubeBackend>, past: &Past) -> CubeTensor {
    let ((q, pitch), k, v) = (spaced_rows(q), into_contiguous(k), into_contiguous(v));
    let [tokens, queries, width] = q.shape().dims();
    let vector = vector_width(past.call.pairs);
    let heads = Heads {
        queries,
        keys: k.shape()[1],
        width: width / vector,
        pitch: pitch / vector,
        pairs: past.call.pairs / vector,
    };
    let out = empty(&q, q.shape(), q.dtype);
    let (gains, epsilon) = match norms {
        HeadNorms::Both(query, key, epsilon) => (Some([query, key].map(into_contiguous)), epsilon),
        HeadNorms::Neither => (None, 0.0),
    };
    let gain = |which: usize| gains.as_ref().map(|gains| buffer(&gains[which])).into();
    // SAFETY: each thread is checked against the number of tokens, and each place against the cache,
    // whose positions the table covers.
    past.store(&q, |target, buffered| unsafe {
        rotate_and_store_early::launch_unchecked(
            &client(&q),
            grid((tokens * (heads.queries + heads.keys) * heads.width).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&q, target]),
            vector,
            buffer(&q),
            buffer(&k),
            buffer(&v),
            gain(0),
            gain(1),
            buffer(&past.places),
            buffer(&past.turns),
            buffer(&out),
            buffer(target),
            tokens,
            pool(past.call.cache),
            epsilon,
            heads,
            buffered,
            element(q.dtype),
        );
    });
    out
}

/// One thread for each vector of each query head and each key head.
#[cube(launch_unchecked, address_type = "dynamic")]
fn rotate_and_store_early<F: Float, N: Size>(
    q: &[Vector<F, N>],
    k: &[Vector<F, N>],
    v: &[Vector<F, N>],
    q_gain: ComptimeOption<&[Vector<f32, N>]>,
    k_gain: ComptimeOption<&[Vector<f32, N>]>,
    places: &[i32],
    turns: &[Vector<f32, N>],
    out: &mut [Vector<F, N>],
    cache: &mut [Vector<F, N>],
    tokens: usize,
    pool: &Pool,
    epsilon: f32,
    #[comptime] heads: Heads,
    #[comptime] buffered: bool,
    #[define(F)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let all = comptime!(heads.queries + heads.keys);
    let (token, head, column) = (index / heads.width / all, index / heads.width % all, index % heads.width);
    let length = visible(places, min(token, tokens - 1), pool);
    let position = max(length, 1) - 1;
    prefetch(turns, position * comptime!(2 * heads.pairs) + column % comptime!(2 * heads.pairs));
    prefetch_gain::<N>(&q_gain, column);
    prefetch_gain::<N>(&k_gain, column);
    await_inputs();
    if token < tokens {
        if head < heads.queries {
            let row = token * heads.queries + head;
            out[row * heads.width + column] =
                rotate::<F, N>(q, &q_gain, epsilon, row * heads.pitch, column, turns, position, heads);
        } else if length > 0 {
            let row = (token * heads.keys + head - heads.queries) * heads.width;
            let key = rotate::<F, N>(k, &k_gain, epsilon, row, column, turns, position, heads);
            if buffered {
                let at = row + token * comptime!(heads.keys * heads.width) + column;
                cache[at] = key;
                cache[at + comptime!(heads.keys * heads.width)] = v[row + column];
            } else {
                let pages = Pages::of(places, token, pool, comptime!(2 * heads.keys));
                let at = pages.row(places, head - heads.queries, position) * heads.width + column;
                cache[at] = key;
                cache[at + pages.rows * comptime!(heads.keys * heads.width)] = v[row + column];
            }
        }
    }
}

#[cube]
fn prefetch_gain<N: Size>(gain: &ComptimeOption<&[Vector<f32, N>]>, column: usize) {
    #[comptime]
    if let ComptimeOption::Some(gain) = gain {
        prefetch(&gain[column..column + 1], 0usize);
    }
}

#[cube]
fn rotate<F: Float, N: Size>(
    x: &[Vector<F, N>],
    gain: &ComptimeOption<&[Vector<f32, N>]>,
    epsilon: f32,
    row: usize,
    column: usize,
    turns: &[Vector<f32, N>],
    position: usize,
    #[comptime] heads: Heads,
) -> Vector<F, N> {
    let (pair, first) = (column % heads.pairs, column < heads.pairs);
    let other = select(first, pair + heads.pairs, pair);
    let mut value = x[row + column];
    let mut partner = x[row + other];
    #[comptime]
    if let ComptimeOption::Some(gain) = gain {
        // Each thread reads the whole head, which its neighbours bring into the cache anyway.
        let mut squares = Vector::<f32, N>::new(0.0);
        for i in 0..heads.width {
            let wide = Vector::<f32, N>::cast_from(x[row + i]);
            squares = fma(wide, wide, squares);
        }
        let count = (heads.width * N::value()) as f32;
        let factor = Vector::<f32, N>::new(1.0 / (element_sum::<N>(squares) / count + epsilon).sqrt());
        value = Vector::<F, N>::cast_from(Vector::<f32, N>::cast_from(value) * factor * gain[column]);
        partner = Vector::<F, N>::cast_from(Vector::<f32, N>::cast_from(partner) * factor * gain[other]);
    }
    if column < comptime!(2 * heads.pairs) {
        let turn = position * comptime!(2 * heads.pairs) + pair;
        let sine = turns[turn + heads.pairs] * Vector::<f32, N>::new(select(first, -1.0f32, 1.0f32));
        value = Vector::<F, N>::cast_from(widen::<F, N>(value) * turns[turn] + widen::<F, N>(partner) * sine);
    }
    value
}

//! Applies any RMS norm and then RoPE to query and key heads, and writes keys and values to the KV cache.

use burn::backend::TensorMetadata;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use crate::extension::HeadNorms;
use crate::gpu::early::{start_next, wait};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::gpu::rounding::widen;
use crate::gpu::split::spaced_rows;
use crate::gpu::sums::{element_sum, team_sum};

/// The numbers of query and key heads, and a head's width and RoPE pairs. `width` and `pairs` count vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Heads {
    queries: usize,
    keys: usize,
    width: usize,
    /// Vectors from one query head to the next.
    pitch: usize,
    pairs: usize,
    /// Whether the threads of a head are a team, which can add up its squares.
    in_teams: bool,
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
        in_teams: Hardware::of(&q).plane.is_multiple_of(width / vector),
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
    start_next();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let all = comptime!(heads.queries + heads.keys);
    let (own_token, head, column) = (index / heads.width / all, index / heads.width % all, index % heads.width);
    let token = min(own_token, tokens - 1);
    let length = visible(places, token, pool);
    let position = max(length, 1) - 1;
    let is_query = head < heads.queries;
    let row =
        select(is_query, token * heads.queries + head, token * heads.keys + max(head, heads.queries) - heads.queries);

    let (pair, first) = (column % heads.pairs, column < heads.pairs);
    let other = select(first, pair + heads.pairs, pair);
    let turn = position * comptime!(2 * heads.pairs) + pair;
    let (cosine, sine) =
        (turns[turn], turns[turn + heads.pairs] * Vector::<f32, N>::new(select(first, -1.0f32, 1.0f32)));
    let mut gains = Array::<Vector<f32, N>>::new(2usize);
    if is_query {
        load_gains::<N>(&q_gain, column, other, &mut gains);
    } else {
        load_gains::<N>(&k_gain, column, other, &mut gains);
    }
    wait();

    let mut value = read::<F, N>(q, k, is_query, row, column, heads);
    let mut partner = read::<F, N>(q, k, is_query, row, other, heads);
    if comptime!(q_gain.is_some()) {
        let mut squares = 0.0f32;
        if comptime!(heads.in_teams) {
            let wide = Vector::<f32, N>::cast_from(value);
            squares = team_sum(element_sum::<N>(wide * wide), heads.width);
        } else {
            for i in 0..heads.width {
                let wide = Vector::<f32, N>::cast_from(read::<F, N>(q, k, is_query, row, i, heads));
                squares += element_sum::<N>(wide * wide);
            }
        }
        let factor = Vector::<f32, N>::new(1.0 / (squares / (heads.width * N::value()) as f32 + epsilon).sqrt());
        value = Vector::<F, N>::cast_from(Vector::<f32, N>::cast_from(value) * factor * gains[0]);
        partner = Vector::<F, N>::cast_from(Vector::<f32, N>::cast_from(partner) * factor * gains[1]);
    }
    if column < comptime!(2 * heads.pairs) {
        value = Vector::<F, N>::cast_from(widen::<F, N>(value) * cosine + widen::<F, N>(partner) * sine);
    }

    let own = row * heads.width + column;
    if own_token < tokens {
        if is_query {
            out[own] = value;
        } else if length > 0 {
            if buffered {
                let at = own + token * comptime!(heads.keys * heads.width);
                cache[at] = value;
                cache[at + comptime!(heads.keys * heads.width)] = v[own];
            } else {
                let pages = Pages::of(places, token, pool, comptime!(2 * heads.keys));
                let at = pages.row(places, head - heads.queries, position) * heads.width + column;
                cache[at] = value;
                cache[at + pages.rows * comptime!(heads.keys * heads.width)] = v[own];
            }
        }
    }
}

#[cube]
fn load_gains<N: Size>(
    gain: &ComptimeOption<&[Vector<f32, N>]>,
    column: usize,
    other: usize,
    gains: &mut Array<Vector<f32, N>>,
) {
    #[comptime]
    if let ComptimeOption::Some(gain) = gain {
        gains[0] = gain[column];
        gains[1] = gain[other];
    }
}

/// A vector of one of the query heads or of the key heads.
#[cube]
fn read<F: Float, N: Size>(
    q: &[Vector<F, N>],
    k: &[Vector<F, N>],
    is_query: bool,
    row: usize,
    column: usize,
    #[comptime] heads: Heads,
) -> Vector<F, N> {
    if is_query { q[row * heads.pitch + column] } else { k[row * heads.width + column] }
}

//! RoPE for latent attention. Joins the latent and the rotated part of each query, and of the key as it goes into the
//! KV cache.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use crate::gpu::early::await_inputs;
use crate::gpu::launch::{THREADS, addresses, buffer, client, element, empty, grid};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::gpu::split::spaced_rows;

type Pair<F> = Vector<F, Const<2>>;

/// Writes the joined key to the KV cache, and returns the joined queries, `[tokens, heads, latent + rotated]`.
pub fn launch([q, q_rotated]: [CubeTensor; 2], [k, k_rotated]: [CubeTensor; 2], past: &Past) -> CubeTensor {
    let [q, k] = [q, k].map(into_contiguous);
    let [(q_rotated, q_pitch), (k_rotated, k_pitch)] = [q_rotated, k_rotated].map(spaced_rows);
    let [tokens, heads, latent] = q.shape().dims();
    let width = past.call.cache.width;
    let out = empty(&q, [tokens, heads, width], q.dtype);
    // SAFETY: each thread is checked against the number of tokens, and each place against the cache,
    // whose positions the table covers.
    past.store(&q, |target, buffered| unsafe {
        join_and_store_early::launch_unchecked(
            &client(&q),
            grid((tokens * (heads + 1) * width / 2).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&out, target]),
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
            [latent / 2, past.call.pairs],
            [q_pitch / 2, k_pitch / 2],
            buffered,
            element(q.dtype),
        );
    });
    out
}

/// One thread for each pair of each query head and of the key. `pairs` counts those of the two parts, and `pitches`
/// those from one row of `q_rotated` and of `k_rotated` to the next.
#[cube(launch_unchecked, address_type = "dynamic")]
fn join_and_store_early<F: Float>(
    q: &[Pair<F>],
    q_rotated: &[Pair<F>],
    k: &[Pair<F>],
    k_rotated: &[Pair<F>],
    places: &[i32],
    turns: &[f32],
    out: &mut [Pair<F>],
    cache: &mut [Pair<F>],
    tokens: usize,
    pool: &Pool,
    #[comptime] heads: usize,
    #[comptime] pairs: [usize; 2],
    #[comptime] pitches: [usize; 2],
    #[comptime] buffered: bool,
    #[define(F)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let width = comptime!(pairs[0] + pairs[1]);
    let (token, head, column) = (index / width / (heads + 1), index / width % (heads + 1), index % width);
    let length = visible(places, min(token, tokens - 1), pool);
    let position = max(length, 1) - 1;
    await_inputs();
    if token < tokens {
        if head < heads {
            let row = token * heads + head;
            out[row * width + column] =
                joined::<F>(q, q_rotated, row, column, turns, position, pairs, comptime!(pitches[0]));
        } else if length > 0 {
            let row =
                if buffered { token } else { Pages::of(places, token, pool, 1usize).row(places, 0usize, position) };
            cache[row * width + column] =
                joined::<F>(k, k_rotated, token, column, turns, position, pairs, comptime!(pitches[1]));
        }
    }
}

#[cube]
fn joined<F: Float>(
    latent: &[Pair<F>],
    rotated: &[Pair<F>],
    row: usize,
    column: usize,
    turns: &[f32],
    position: usize,
    #[comptime] pairs: [usize; 2],
    #[comptime] pitch: usize,
) -> Pair<F> {
    let (plain, turned) = (comptime!(pairs[0]), comptime!(pairs[1]));
    if column < plain {
        latent[row * plain + column]
    } else {
        let pair = Pair::<f32>::cast_from(rotated[row * pitch + column - plain]);
        let (a, b) = (pair.extract(0usize), pair.extract(1usize));
        let turn = position * 2 * turned + column - plain;
        let (cos, sin) = (turns[turn], turns[turn + turned]);
        let mut result = Pair::<f32>::new(a * cos - b * sin);
        result.insert(1usize, b * cos + a * sin);
        Pair::<F>::cast_from(result)
    }
}

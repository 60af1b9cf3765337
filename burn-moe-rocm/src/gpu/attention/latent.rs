//! Applies any RMS norm and RoPE for latent attention. Joins the latent and the rotated part of each query, and of the key
//! as it goes into the KV cache.

use burn::backend::TensorMetadata;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Past;
use crate::extension::LatentNorm;
use crate::gpu::early::{start_next, wait};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use crate::gpu::places::{Pages, Pool, pool, visible};
use crate::gpu::split::spaced_rows;
use crate::gpu::sums::{element_sum, team_sum};

/// How rows of queries or of keys lie in memory, in vectors. Each pair is for the latent and the rotated part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Rows {
    widths: [usize; 2],
    /// From one row to the next.
    pitches: [usize; 2],
    /// Threads that share a row.
    team: usize,
}

impl Rows {
    fn width(&self) -> usize {
        self.widths[0] + self.widths[1]
    }

    /// Vectors of a joined row that one thread takes.
    fn rounds(&self) -> usize {
        self.width().div_ceil(self.team)
    }
}

/// Writes the joined key to the KV cache, and returns the joined queries, `[tokens, heads, latent + rotated]`.
pub fn launch(q: [CubeTensor; 2], key: [CubeTensor; 2], norm: LatentNorm<CubeBackend>, past: &Past) -> CubeTensor {
    let [tokens, heads, latent] = q[0].shape().dims();
    let vector = vector_width(latent | (2 * past.call.pairs));
    let (widths, team) = ([latent / vector, 2 * past.call.pairs / vector], Hardware::of(&q[0]).plane.min(32));
    let [(q, q_rows), (key, key_rows)] = [q, key].map(|parts| {
        let [(plain, first), (rotated, second)] = parts.map(spaced_rows);
        ([plain, rotated], Rows { widths, pitches: [first / vector, second / vector], team })
    });
    let (gain, epsilon) = match norm {
        LatentNorm::Present(gain, epsilon) => (Some(into_contiguous(gain)), epsilon),
        LatentNorm::Absent => (None, 0.0),
    };
    let out = empty(&q[0], [tokens, heads, past.call.cache.width], q[0].dtype);
    // SAFETY: each thread is checked against the number of tokens, and each place against the cache,
    // whose positions the table covers.
    past.store(&out, |target, buffered| unsafe {
        join_and_store_early::launch_unchecked(
            &client(&out),
            grid((tokens * (heads + 1) * team).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&q[0], &q[1], &out, target]),
            vector,
            buffer(&q[0]),
            buffer(&q[1]),
            buffer(&key[0]),
            buffer(&key[1]),
            gain.as_ref().map(buffer).into(),
            buffer(&past.places),
            buffer(&past.turns),
            buffer(&out),
            buffer(target),
            tokens,
            pool(past.call.cache),
            epsilon,
            heads,
            q_rows,
            key_rows,
            buffered,
            element(out.dtype),
        );
    });
    out
}

/// A team of threads for each query head and for the key.
#[cube(launch_unchecked, address_type = "dynamic")]
fn join_and_store_early<F: Float, N: Size>(
    q: &[Vector<F, N>],
    q_rotated: &[Vector<F, N>],
    k: &[Vector<F, N>],
    k_rotated: &[Vector<F, N>],
    gain: ComptimeOption<&[Vector<f32, N>]>,
    places: &[i32],
    turns: &[f32],
    out: &mut [Vector<F, N>],
    cache: &mut [Vector<F, N>],
    tokens: usize,
    pool: &Pool,
    epsilon: f32,
    #[comptime] heads: usize,
    #[comptime] q_rows: Rows,
    #[comptime] key_rows: Rows,
    #[comptime] buffered: bool,
    #[define(F)] _dtype: ElemType,
) {
    start_next();
    let (team, rounds, plain) = (comptime!(q_rows.team), comptime!(q_rows.rounds()), comptime!(q_rows.widths[0]));
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let (own_token, head, lane) = (index / team / (heads + 1), index / team % (heads + 1), index % team);
    let token = min(own_token, tokens - 1);
    let length = visible(places, token, pool);
    let position = max(length, 1) - 1;
    let is_key = head == heads;
    let mut gains = Array::<Vector<f32, N>>::new(rounds);
    #[comptime]
    if let ComptimeOption::Some(gain) = &gain {
        #[unroll]
        for round in 0..rounds {
            gains[round] = gain[min(lane + comptime!(round * team), plain - 1)];
        }
    }
    wait();

    let mut values = Array::<Vector<F, N>>::new(rounds);
    // See `launch::chunks`.
    #[unroll]
    for round in 0..rounds {
        values[round] = Vector::<F, N>::new(F::from_int(0));
    }
    if is_key {
        join::<F, N>(k, k_rotated, token, lane, turns, position, &mut values, key_rows);
    } else {
        join::<F, N>(q, q_rotated, token * heads + head, lane, turns, position, &mut values, q_rows);
    }
    if comptime!(gain.is_some()) {
        let mut squares = 0.0f32;
        #[unroll]
        for round in 0..comptime!(plain.div_ceil(team)) {
            let wide = Vector::<f32, N>::cast_from(values[round]);
            squares += select(lane + comptime!(round * team) < plain, element_sum::<N>(wide * wide), 0.0f32);
        }
        let mean = team_sum(squares, team) / (plain * N::value()) as f32;
        let factor = Vector::<f32, N>::new(1.0 / (mean + epsilon).sqrt());
        #[unroll]
        for round in 0..comptime!(plain.div_ceil(team)) {
            if is_key && lane + comptime!(round * team) < plain {
                values[round] =
                    Vector::<F, N>::cast_from(Vector::<f32, N>::cast_from(values[round]) * factor * gains[round]);
            }
        }
    }

    if own_token < tokens {
        if !is_key {
            store::<F, N>(&values, out, token * heads + head, lane, q_rows);
        } else if length > 0 {
            let row =
                if buffered { token } else { Pages::of(places, token, pool, 1usize).row(places, 0usize, position) };
            store::<F, N>(&values, cache, row, lane, key_rows);
        }
    }
}

/// Reads a lane's vectors of a row, and turns those of its rotated part.
#[cube]
fn join<F: Float, N: Size>(
    latent: &[Vector<F, N>],
    rotated: &[Vector<F, N>],
    row: usize,
    lane: usize,
    turns: &[f32],
    position: usize,
    values: &mut Array<Vector<F, N>>,
    #[comptime] rows: Rows,
) {
    let (plain, turned) = (comptime!(rows.widths[0]), comptime!(rows.widths[1]));
    #[unroll]
    for round in 0..comptime!(rows.rounds()) {
        let column = lane + comptime!(round * rows.team);
        if column < plain {
            values[round] = latent[row * comptime!(rows.pitches[0]) + column];
        } else {
            let own = min(column - plain, turned - 1);
            let vector = rotated[row * comptime!(rows.pitches[1]) + own];
            values[round] = turn::<F, N>(vector, turns, position, own, turned);
        }
    }
}

/// RoPE of pairs of neighbours, in vector `index` of a part that has `count`.
#[cube]
fn turn<F: Float, N: Size>(
    vector: Vector<F, N>,
    turns: &[f32],
    position: usize,
    index: usize,
    #[comptime] count: usize,
) -> Vector<F, N> {
    let size = N::value();
    let (own, pairs) = (comptime!(size / 2), comptime!(count * size / 2));
    let mut values = Vector::<f32, N>::cast_from(vector);
    #[unroll]
    for pair in 0..own {
        let (a, b) = (values.extract(comptime!(2 * pair)), values.extract(comptime!(2 * pair + 1)));
        let at = position * 2 * pairs + index * own + pair;
        let (cos, sin) = (turns[at], turns[at + pairs]);
        values.insert(comptime!(2 * pair), a * cos - b * sin);
        values.insert(comptime!(2 * pair + 1), b * cos + a * sin);
    }
    Vector::<F, N>::cast_from(values)
}

#[cube]
fn store<F: Float, N: Size>(
    values: &Array<Vector<F, N>>,
    target: &mut [Vector<F, N>],
    row: usize,
    lane: usize,
    #[comptime] rows: Rows,
) {
    #[unroll]
    for round in 0..comptime!(rows.rounds()) {
        let column = lane + comptime!(round * rows.team);
        if column < comptime!(rows.width()) {
            target[row * comptime!(rows.width()) + column] = values[round];
        }
    }
}

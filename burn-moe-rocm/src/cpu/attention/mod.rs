//! Attention, with the KV cache read a page at a time as a matrix of keys and one of values for each key head.

mod past;
mod tiled;

use burn::backend::TensorMetadata;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::product::product;
use super::simd;
use super::tensor::{floats, integers, store, store_at};
use crate::extension::{Attend, Run};
use crate::q8_0;
use past::Past;

/// The fewest tokens of a sequence in a pass that take the tiled kernel. Fewer would leave most of its lanes empty.
const TILED_FROM: usize = 8;
/// The most positions that [`attend_one_token`] multiplies at once. Dequantised, they stay in the processor's cache.
const DECODE_POSITIONS: usize = 256;

/// One query head of one token, and the row of the result that it fills.
struct Query<'a> {
    x: &'a [f32],
    position: usize,
    out: &'a mut [f32],
}

pub struct Pass<'a> {
    call: Attend,
    runs: Vec<Run>,
    /// Each token's run and position, if it has a place in the cache.
    places: Vec<Option<(usize, usize)>>,
    turns: &'a [f32],
}

impl<'a> Pass<'a> {
    pub fn new(call: Attend, table: FlexTensor, turns: &'a [f32]) -> Self {
        let mut places = vec![None; call.pass.tokens];
        let runs = call.pass.runs(&integers(table), call.cache.slots, call.cache.context);
        for (index, run) in runs.iter().enumerate() {
            (0..run.count).for_each(|offset| places[run.first + offset] = Some((index, run.position + offset)));
        }
        Self { call, runs, places, turns }
    }

    pub fn grouped(&self, [q, k, v]: [FlexTensor; 3], cache: &mut FlexTensor) -> FlexTensor {
        let kv_heads = k.shape()[1];
        let width = k.shape()[2];
        let pairs = self.call.pairs;
        let rotate = |x| self.rotate(x, |pair| (pair, pair + pairs));
        self.write(cache, 0, kv_heads, &rotate(&k));
        self.write(cache, kv_heads, kv_heads, &floats(&v));
        store(self.attend(&rotate(&q), cache, [kv_heads, kv_heads, width]), q.shape(), q.dtype())
    }

    pub fn latent(&self, q: [FlexTensor; 2], key: [FlexTensor; 2], cache: &mut FlexTensor) -> FlexTensor {
        let width = q[0].shape()[2];
        let join = |[latent, rotated]: &[FlexTensor; 2]| {
            let latent = floats(latent);
            let rotated = self.rotate(rotated, |pair| (2 * pair, 2 * pair + 1));
            latent
                .chunks(width)
                .zip(rotated.chunks(2 * self.call.pairs))
                .flat_map(<[_; 2]>::from)
                .collect::<Vec<_>>()
                .concat()
        };
        self.write(cache, 0, 1, &join(&key));
        store(self.attend(&join(&q), cache, [1, 0, width]), q[0].shape(), q[0].dtype())
    }

    /// Applies RoPE to `[tokens, heads, width]` and rounds it. `elements` gives the two columns of each pair.
    fn rotate(&self, x: &FlexTensor, elements: impl Fn(usize) -> (usize, usize) + Sync) -> Vec<f32> {
        let [_, heads, width] = x.shape().dims();
        let pairs = self.call.pairs;
        let mut out = floats(x).into_owned();
        out.par_chunks_mut(heads * width).zip(&self.places).with_min_len(32).for_each(|(token, place)| {
            let Some((_, position)) = place else { return };
            let (cos, sin) = self.turns[position * 2 * pairs..][..2 * pairs].split_at(pairs);
            for head in token.chunks_mut(width) {
                for ((a, b), (cos, sin)) in (0..pairs).map(&elements).zip(cos.iter().zip(sin)) {
                    (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
                }
            }
            simd::scale(token, 1.0, x.dtype());
        });
        out
    }

    /// Writes `[tokens, heads, width]` to the tokens' places, in the cache's heads from `first` on.
    fn write(&self, cache: &mut FlexTensor, first: usize, heads: usize, rows: &[f32]) {
        let layout = self.call.cache;
        let quantised = layout.quantised.then(|| q8_0::quantise(rows, layout.width));
        for (index, row) in quantised.as_deref().unwrap_or(rows).chunks(layout.row_length()).enumerate() {
            if let Some((run, position)) = self.places[index / heads] {
                store_at(cache, layout.row(&self.runs[run].pages, first + index % heads, position) * row.len(), row);
            }
        }
    }

    /// Causal attention of `q`, `[tokens, heads, width]`, over the KV cache. Returns `[tokens, heads, value_width]`.
    /// The values of key head `h` are the first `value_width` columns of the cache's head `to_values + h`.
    fn attend(&self, q: &[f32], cache: &FlexTensor, [key_heads, to_values, value_width]: [usize; 3]) -> Vec<f32> {
        let layout = self.call.cache;
        let width = layout.width;
        let heads = q.len() / width / self.places.len();
        let group = heads / key_heads;
        // For a token on its own, halves of a large group keep two threads busy.
        let heads_together = if group >= 8 && group.is_multiple_of(2) { group / 2 } else { group };
        let mut out = vec![0.0; self.places.len() * heads * value_width];

        // The queries of each run and key head, token by token.
        let mut lists: Vec<Vec<Query>> = (0..self.runs.len() * key_heads).map(|_| Vec::new()).collect();
        for (row, (x, out)) in q.chunks(width).zip(out.chunks_mut(value_width)).enumerate() {
            if let Some((run, position)) = self.places[row / heads] {
                lists[run * key_heads + row % heads / group].push(Query { x, position, out });
            }
        }
        lists.par_iter_mut().enumerate().for_each(|(list, queries)| {
            let run = &self.runs[list / key_heads];
            let head = list % key_heads;
            let in_tiles = run.count >= TILED_FROM;
            let together = if in_tiles { tiled::QUERIES } else { heads_together };
            let attend = if in_tiles { tiled::attend } else { attend_one_token };
            queries.par_chunks_mut(together).for_each(|queries| {
                let length = queries[queries.len() - 1].position + 1;
                let (bytes, dtype) = (cache.bytes(), cache.dtype());
                let past = |head, depth| Past { bytes, dtype, layout, pages: &run.pages, head, length, depth };
                attend(queries, past(head, width), past(to_values + head, value_width), self.call.scale);
            });
        });
        out
    }
}

/// Decode attention for some query heads of one token, which share each load of their keys and values.
fn attend_one_token(queries: &mut [Query], keys: Past, values: Past, scale: f32) {
    let mut scores = vec![0.0; queries.len() * keys.length];
    let mut dequantised = Vec::new();
    let x: Vec<&[f32]> = queries.iter().map(|query| query.x).collect();
    for span in keys.spans(DECODE_POSITIONS) {
        let mut out: Vec<_> = scores.chunks_mut(keys.length).map(|scores| &mut scores[span.clone()]).collect();
        product(&x, keys.rows(span, &mut dequantised), &mut out);
    }
    scores.chunks_mut(keys.length).for_each(|scores| simd::softmax(scores, scale));

    let mut parts = vec![0.0; queries.len() * values.depth];
    for span in values.spans(DECODE_POSITIONS) {
        let weights: Vec<_> = scores.chunks(keys.length).map(|scores| &scores[span.clone()]).collect();
        let rows = values.rows(span, &mut dequantised).transposed();
        product(&weights, rows, &mut parts.chunks_mut(values.depth).collect::<Vec<_>>());
        for (query, part) in queries.iter_mut().zip(parts.chunks(values.depth)) {
            simd::add_scaled(query.out, part, 1.0);
        }
    }
}

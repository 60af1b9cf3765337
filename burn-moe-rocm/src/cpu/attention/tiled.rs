//! Flash attention for prefill: several tokens' queries share each load of a key or a value, under an online softmax.
//!
//! Each lane is one query, so nothing is ever summed across lanes.

// Everything here must be inlined into `with_simd`, as in `product`, hence the plain loops.
#![expect(clippy::needless_range_loop)]

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

use super::{Past, Query};
use crate::cpu::simd::exp;

/// The queries of one task: a whole number of panels on every instruction set.
pub const QUERIES: usize = 64;
/// The positions whose scores are held at once.
const POSITIONS: usize = 96;
/// The rows of a register tile. `ROWS × VECTORS` sums and their operands take 15 of AVX2's 16 registers. With all 16,
/// the compiler spills one.
const ROWS: usize = 6;
const VECTORS: usize = 2;

/// One number for each query of a panel.
type Lanes<S> = [<S as Simd>::f32s; VECTORS];

/// Writes each query's attention result to its `out`. `queries` are in the order of their positions. The keys and
/// values have each position up to the last query's.
pub fn attend(queries: &mut [Query], keys: Past, values: Past, scale: f32) {
    crate::instructions::best().dispatch(Task { queries, keys, values, scale });
}

struct Task<'a, 'b> {
    queries: &'a mut [Query<'b>],
    keys: Past<'a>,
    values: Past<'a>,
    scale: f32,
}

impl WithSimd for Task<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut panels = Vec::new();
        for queries in self.queries.chunks_mut(VECTORS * S::F32_LANES) {
            panels.push(Panel::new(simd, queries));
        }
        let mut scores = [[simd.splat_f32s(0.0); VECTORS]; POSITIONS];
        let mut buffers: [Vec<f32>; 4] = Default::default();
        let width = self.keys.layout.width;
        for span in self.keys.spans(POSITIONS) {
            let (first, count) = (span.start, span.len());
            let [dequantised_keys, dequantised_values, wide_keys, wide_values] = &mut buffers;
            let keys = self.keys.rows(span.clone(), dequantised_keys).widened(wide_keys);
            let values = self.values.rows(span, dequantised_values).widened(wide_values);
            for panel in &mut panels {
                let seen = (panel.queries[panel.queries.len() - 1].position + 1).saturating_sub(first);
                let scores = &mut scores[..seen.min(count)];
                multiply(simd, keys, [width, 1], &panel.x, None, scores);
                let decay = panel.weigh(simd, scores, first, self.scale);
                multiply(simd, values, [1, width], scores, Some(decay), &mut panel.sums);
            }
        }
        panels.into_iter().for_each(Panel::finish);
    }
}

/// As many queries as [`Lanes`] holds, with their online softmax.
struct Panel<'a, 'b, S: Simd> {
    queries: &'a mut [Query<'b>],
    /// The queries' elements.
    x: Vec<Lanes<S>>,
    /// The largest score so far. The weights are `exp(score - largest)`.
    largest: Lanes<S>,
    /// The sum of the weights.
    total: Lanes<S>,
    /// The weighted sum of each column of the values.
    sums: Vec<Lanes<S>>,
}

impl<'a, 'b, S: Simd> Panel<'a, 'b, S> {
    #[inline(always)]
    fn new(simd: S, queries: &'a mut [Query<'b>]) -> Self {
        let zeros = [simd.splat_f32s(0.0); VECTORS];
        let (mut x, sums) = (vec![zeros; queries[0].x.len()], vec![zeros; queries[0].out.len()]);
        for (lane, query) in queries.iter().enumerate() {
            x.iter_mut().zip(query.x).for_each(|(lanes, &value)| cast_slice_mut(lanes)[lane] = value);
        }
        Self { queries, x, largest: [simd.splat_f32s(f32::MIN); VECTORS], total: zeros, sums }
    }

    /// Turns the products with the keys from position `first` on into weights. Returns the factor by which the earlier
    /// weights shrink.
    #[inline(always)]
    fn weigh(&mut self, simd: S, scores: &mut [Lanes<S>], first: usize, scale: f32) -> Lanes<S> {
        let mut largest = self.largest;
        let scale = simd.splat_f32s(scale);
        for (position, scores) in (first..).zip(&mut *scores) {
            for v in 0..VECTORS {
                scores[v] = simd.mul_f32s(scores[v], scale);
            }
            if position > self.queries[0].position {
                let earlier = self.queries.partition_point(|query| query.position < position);
                cast_slice_mut(scores)[..earlier].fill(f32::NEG_INFINITY);
            }
            for v in 0..VECTORS {
                largest[v] = simd.max_f32s(largest[v], scores[v]);
            }
        }
        let mut added = [simd.splat_f32s(0.0); VECTORS];
        for scores in scores {
            for v in 0..VECTORS {
                scores[v] = exp(simd, simd.sub_f32s(scores[v], largest[v]));
                added[v] = simd.add_f32s(added[v], scores[v]);
            }
        }
        let mut decay = std::mem::replace(&mut self.largest, largest);
        for v in 0..VECTORS {
            decay[v] = exp(simd, simd.sub_f32s(decay[v], largest[v]));
            self.total[v] = simd.mul_add_e_f32s(self.total[v], decay[v], added[v]);
        }
        decay
    }

    fn finish(self) {
        for (lane, query) in self.queries.iter_mut().enumerate() {
            let of_query = |lanes: &Lanes<S>| cast_slice::<_, f32>(lanes)[lane];
            let factor = of_query(&self.total).recip();
            query.out.iter_mut().zip(&self.sums).for_each(|(out, sums)| *out = of_query(sums) * factor);
        }
    }
}

/// `out[row] = out[row] · keep + Σ matrix[row, k] · x[k]`, where the matrix has these `strides`.
#[inline(always)]
fn multiply<S: Simd>(
    simd: S,
    matrix: &[f32],
    strides: [usize; 2],
    x: &[Lanes<S>],
    keep: Option<Lanes<S>>,
    out: &mut [Lanes<S>],
) {
    let mut row = 0;
    while let Some(rows) = out[row..].first_chunk_mut::<ROWS>() {
        multiply_rows(simd, &matrix[row * strides[0]..], strides, x, keep, rows);
        row += ROWS;
    }
    if let Some(rows) = out[row..].first_chunk_mut::<4>() {
        multiply_rows(simd, &matrix[row * strides[0]..], strides, x, keep, rows);
        row += 4;
    }
    for row in row..out.len() {
        multiply_rows(simd, &matrix[row * strides[0]..], strides, x, keep, std::array::from_mut(&mut out[row]));
    }
}

#[inline(always)]
fn multiply_rows<S: Simd, const R: usize>(
    simd: S,
    matrix: &[f32],
    [row_stride, depth_stride]: [usize; 2],
    x: &[Lanes<S>],
    keep: Option<Lanes<S>>,
    out: &mut [Lanes<S>; R],
) {
    assert!((R - 1) * row_stride + x.len().saturating_sub(1) * depth_stride < matrix.len());
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; R];
    for (k, x) in x.iter().enumerate() {
        for r in 0..R {
            // SAFETY: the largest such index is checked above.
            let element = simd.splat_f32s(unsafe { *matrix.get_unchecked(r * row_stride + k * depth_stride) });
            for v in 0..VECTORS {
                sums[r][v] = simd.mul_add_e_f32s(element, x[v], sums[r][v]);
            }
        }
    }
    for r in 0..R {
        for v in 0..VECTORS {
            out[r][v] = match keep {
                Some(keep) => simd.mul_add_e_f32s(out[r][v], keep[v], sums[r][v]),
                None => sums[r][v],
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::DType;
    use rand::prelude::*;

    use super::*;
    use crate::extension::CacheLayout;

    /// The vectors are emulated, since a processor picks only one width.
    #[test]
    fn the_vector_widths_of_neon_and_avx512_match_plain_loops() {
        check(pulp::Scalar128b);
        check(pulp::Scalar512b);
    }

    /// Compares the kernel with F64 loops, for three heads of each token at positions on both sides of a tile's end.
    fn check(simd: impl Simd) {
        const WIDTH: usize = 11;
        let first = POSITIONS - 7;
        let count = QUERIES - 5;
        let mut rng = StdRng::seed_from_u64(1);
        let mut random = |rows| (0..rows * WIDTH).map(|_| rng.random_range(-2.0..2.0)).collect::<Vec<f32>>();
        let rows = first + count.div_ceil(3);
        let (x, k, v, mut out) = (random(count), random(rows), random(rows), random(count));
        let heads = x.chunks(WIDTH).zip(out.chunks_mut(WIDTH)).enumerate();
        let mut queries: Vec<_> = heads.map(|(i, (x, out))| Query { x, position: first + i / 3, out }).collect();
        let layout = CacheLayout { heads: 1, page_rows: rows, width: WIDTH, slots: 1, context: rows, quantised: false };
        let [keys, values] = [&k, &v].map(|stored| Past {
            bytes: cast_slice(stored),
            dtype: DType::F32,
            layout,
            pages: &[0],
            head: 0,
            length: rows,
            depth: WIDTH,
        });
        Task { queries: &mut queries, keys, values, scale: 0.5 }.with_simd(simd);

        for Query { x, position, out } in queries {
            let score = |key: &[f32]| key.iter().zip(x).map(|(&k, &x)| f64::from(k) * f64::from(x)).sum::<f64>();
            let weights: Vec<_> = k.chunks(WIDTH).take(position + 1).map(|key| (0.5 * score(key)).exp()).collect();
            for (column, &found) in out.iter().enumerate() {
                let sum: f64 = weights.iter().zip(v.chunks(WIDTH)).map(|(w, row)| w * f64::from(row[column])).sum();
                let expected = sum / weights.iter().sum::<f64>();
                assert!((f64::from(found) - expected).abs() < 1e-5, "{simd:?} at {position}: {found}, not {expected}");
            }
        }
    }
}

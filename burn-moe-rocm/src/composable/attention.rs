use std::ops::Range;

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, DType, Tensor, TensorData};

use super::{runs, widen};
use crate::extension::{Attend, CacheLayout, Run};
use crate::{Cache, Places, Rotary, q8_0};

impl Run {
    /// This run's tokens of `[tokens, heads, width]`, as `[heads, tokens, width]`.
    fn heads(&self, x: &Tensor<3>) -> Tensor<3> {
        x.clone().narrow(0, self.first, self.count).swap_dims(0, 1)
    }

    /// RoPE: rotates the pairs `(a[i], b[i])` of two `[heads, tokens, pairs]` tensors, and rounds them to their dtype.
    fn turn(&self, pairs: [Tensor<3>; 2], rotary: &Rotary) -> [Tensor<3>; 2] {
        let dtype = pairs[0].dtype();
        let [a, b] = pairs.map(widen);
        let turns = rotary.turns.clone().reshape([1, -1, 2 * rotary.pairs as i32]).narrow(1, self.position, self.count);
        let [cos, sin] = [0, rotary.pairs].map(|start| turns.clone().narrow(2, start, rotary.pairs).cast(a.dtype()));
        [a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin].map(|turned| turned.cast(dtype))
    }

    /// This run's tokens as [`heads`](Self::heads) gives them, with RoPE on the pairs of elements `i` and `i + pairs`.
    fn rotate_halves(&self, x: &Tensor<3>, rotary: &Rotary) -> Tensor<3> {
        let x = self.heads(x);
        let pairs = rotary.pairs;
        let turned = self.turn([0, pairs].map(|start| x.clone().narrow(2, start, pairs)), rotary);
        let [heads, tokens, _] = x.dims();
        x.slice_assign([0..heads, 0..tokens, 0..2 * pairs], Tensor::cat(turned.into(), 2))
    }

    /// This run's `[heads, tokens, latent + rotated]`: the latent part, then the other after RoPE on neighbouring
    /// elements.
    fn rotate_neighbours(&self, [latent, rotated]: &[Tensor<3>; 2], rotary: &Rotary) -> Tensor<3> {
        let pairs = self.heads(rotated).reshape([rotated.dims()[1], self.count, rotary.pairs, 2]);
        let turned = self.turn([0, 1].map(|which| pairs.clone().narrow(3, which, 1).squeeze_dim(3)), rotary);
        Tensor::cat(vec![self.heads(latent), Tensor::stack::<4>(turned.into(), 3).flatten(2, 3)], 2)
    }

    /// Writes `rows`, `[cache heads, tokens, width]`, to the KV cache, and returns the sequence's rows up to the run's
    /// end in their dtype. Q8_0 rows are quantised and dequantised on the host.
    fn append(&self, cache: &mut Cache, layout: CacheLayout, rows: Tensor<3>) -> Tensor<3> {
        let dtype = rows.dtype();
        let CacheLayout { heads, page_rows, width, quantised, .. } = layout;
        let dims = [cache.dims[0], heads, page_rows, layout.row_length()];
        let region = |span: &Range<usize>| {
            let first = layout.row(&self.pages, 0, span.start);
            let page = first / page_rows / heads;
            [page..page + 1, 0..heads, first % page_rows..first % page_rows + span.len(), 0..dims[3]]
        };
        let end = self.position + self.count;
        let held = if quantised { on_host(rows, |rows| q8_0::quantise(rows, width)) } else { rows };
        let held = held.cast(cache.values.dtype());
        for span in layout.spans(self.position..end, usize::MAX) {
            let part = held.clone().narrow(1, span.start - self.position, span.len()).unsqueeze();
            cache.values.inplace(|flat| flat.reshape(dims).slice_assign(region(&span), part).flatten(0, 3));
        }

        let pages =
            layout.spans(0..end, usize::MAX).map(|span| cache.values.clone().reshape(dims).slice(region(&span)));
        let past = Tensor::cat(pages.collect(), 2).squeeze_dim(0);
        let dequantise = |words: &[f32]| {
            let mut values = Vec::new();
            q8_0::dequantise(words, width, &mut values);
            values
        };
        if quantised { on_host(past, dequantise) } else { past }.cast(dtype)
    }

    /// Writes this run's rows of `out`. `q` is `[heads, tokens, _]`; keys and values are `[kv_heads, seen, _]`.
    fn attend(&self, out: Tensor<3>, [q, keys, values]: [Tensor<3>; 3], scale: f32) -> Tensor<3> {
        let [heads, tokens, depth] = q.dims();
        let [kv_heads, seen, width] = values.dims();
        let dtype = q.dtype();
        let future = Tensor::<2, Bool>::tril_mask([tokens, seen], self.position as i64, &q.device());
        let queries = widen(q).reshape([kv_heads, heads / kv_heads, tokens, depth]);
        let scores = queries.matmul(widen(keys).swap_dims(1, 2).unsqueeze_dim(1)) * scale;
        let future = future.unsqueeze::<4>().expand(scores.dims());
        let mixed = softmax(scores.mask_fill(future, f32::NEG_INFINITY), 3).matmul(widen(values).unsqueeze_dim(1));
        let mixed = mixed.reshape([heads, tokens, width]).swap_dims(0, 1).cast(dtype);
        out.slice_assign([self.first..self.first + tokens, 0..heads, 0..width], mixed)
    }
}

/// Runs `convert` on the host over `[heads, tokens, _]`, as F32. The rows that it returns may have another width.
fn on_host(rows: Tensor<3>, convert: impl FnOnce(&[f32]) -> Vec<f32>) -> Tensor<3> {
    let [heads, tokens, _] = rows.dims();
    let device = rows.device();
    let converted = convert(&rows.into_data().iter().collect::<Vec<f32>>());
    let shape = [heads, tokens, converted.len() / (heads * tokens)];
    Tensor::from_data(TensorData::new(converted, shape), (&device, DType::F32))
}

pub fn attention(
    [q, k, v]: [Tensor<3>; 3],
    cache: &mut Cache,
    places: &Places,
    rotary: &Rotary,
    Attend { cache: layout, scale, .. }: Attend,
) -> Tensor<3> {
    let kv_heads = k.dims()[1];
    runs(places, layout.slots, layout.context).iter().fold(q.zeros_like(), |out, run| {
        let past = run.append(cache, layout, Tensor::cat(vec![run.rotate_halves(&k, rotary), run.heads(&v)], 0));
        let [keys, values] = [0, kv_heads].map(|first| past.clone().narrow(0, first, kv_heads));
        run.attend(out, [run.rotate_halves(&q, rotary), keys, values], scale)
    })
}

pub fn latent_attention(
    q: [Tensor<3>; 2],
    key: [Tensor<3>; 2],
    cache: &mut Cache,
    places: &Places,
    rotary: &Rotary,
    Attend { cache: layout, scale, .. }: Attend,
) -> Tensor<3> {
    let latent = q[0].dims()[2];
    runs(places, layout.slots, layout.context).iter().fold(q[0].zeros_like(), |out, run| {
        let past = run.append(cache, layout, run.rotate_neighbours(&key, rotary));
        run.attend(out, [run.rotate_neighbours(&q, rotary), past.clone(), past.narrow(2, 0, latent)], scale)
    })
}

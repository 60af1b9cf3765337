use burn::tensor::Tensor;
use burn::tensor::activation::{relu, sigmoid, silu};

use super::{chunked, widen};
use crate::extension::{Delta, Run};
use crate::{Cache, Places};

/// The runs of a pass that have a slot, read back to the host.
fn recurrent_runs(places: &Places, slots: usize) -> Vec<Run> {
    places.shape.recurrent_runs(&places.table.tensor().into_data().iter().collect::<Vec<_>>(), slots)
}

impl Run {
    /// Runs `step` on this run's recurrent state, `[heads, rows, width]` and zeros at position 0, and stores its
    /// result.
    fn advance(&self, state: &mut Cache, step: impl FnOnce(Tensor<3>) -> Tensor<3>) {
        let [_, heads, rows, width] = state.dims;
        let size = heads * rows * width;
        let dtype = state.values.dtype();
        let before = state.values.clone().narrow(0, self.slot * size, size).reshape([heads, rows, width]);
        let after = step(widen(if self.position == 0 { before.zeros_like() } else { before })).cast(dtype);
        if self.kept > 0 {
            state.values.inplace(|all| all.slice_assign(self.slot * size..(self.slot + 1) * size, after.flatten(0, 2)));
        }
    }
}

pub fn causal_conv(x: Tensor<2>, taps: Tensor<2>, state: &mut Cache, places: &Places) -> Tensor<2> {
    let [count, channels] = taps.dims();
    let dtype = x.dtype();
    let x = widen(x);
    let taps = taps.cast(x.dtype());
    let mut out = x.zeros_like();
    for run in recurrent_runs(places, state.dims[0]) {
        run.advance(state, |before| {
            let inputs = Tensor::cat(vec![before.squeeze_dim(0), x.clone().narrow(0, run.first, run.count)], 0);
            let term = |tap| inputs.clone().narrow(0, tap, run.count) * taps.clone().narrow(0, tap, 1);
            let sum = (1..count).fold(term(0), |sum, tap| sum + term(tap));
            out.inplace(|out| out.slice_assign([run.first..run.first + run.count, 0..channels], silu(sum)));
            inputs.narrow(0, run.count, count - 1).unsqueeze()
        });
    }
    out.cast(dtype)
}

pub fn delta_rule(
    qkv: Tensor<2>,
    [a, b]: [Tensor<2>; 2],
    [rate, bias]: [Tensor<1>; 2],
    state: &mut Cache,
    places: &Places,
    Delta { key_heads, sharing, .. }: Delta,
) -> Tensor<2> {
    let [tokens, _] = qkv.dims();
    let [slots, heads, width, key_width] = state.dims;
    let dtype = qkv.dtype();
    // The state is F32 even in an F64 model.
    let [qkv, a, b] = [qkv, a, b].map(|x| x.cast(state.values.dtype()));
    let keys = key_heads * key_width;
    let run = sharing.run(heads, key_heads);
    // `[tokens, heads, 1, key_width]`, each key head repeated for the heads that read it.
    let l2_normalised = |start| {
        let x = qkv.clone().narrow(1, start, keys).reshape([tokens, key_heads, 1, key_width]);
        let x = x.clone() / (x.square().sum_dim(3) + 1e-6).sqrt();
        x.repeat_dim(2, run).repeat_dim(1, heads / key_heads / run).reshape([tokens, heads, 1, key_width])
    };
    let (q, k) = (l2_normalised(0) / (key_width as f32).sqrt(), l2_normalised(keys));
    let v = qkv.clone().narrow(1, 2 * keys, heads * width).reshape([tokens, heads, width, 1]);
    let shifted = a + bias.unsqueeze();
    let softplus = relu(shifted.clone()) + (-shifted.abs()).exp().log1p();
    let [log_decay, beta] = [softplus * rate.unsqueeze(), sigmoid(b)].map(|x| x.reshape([tokens, heads, 1, 1]));

    if qkv.is_autodiff() {
        let inputs = [q, k, v, log_decay, beta].map(|x| x.flatten::<3>(2, 3));
        let mut out = inputs[2].zeros_like();
        for run in recurrent_runs(places, slots) {
            run.advance(state, |before| {
                let (own, after) =
                    chunked::delta_rule(inputs.clone().map(|x| x.narrow(0, run.first, run.count)), before);
                out.inplace(|out| out.slice_assign([run.first..run.first + run.count, 0..heads, 0..width], own));
                after
            });
        }
        return out.flatten(1, 2).cast(dtype);
    }
    let decay = log_decay.exp();
    let mut out = vec![v.clone().narrow(0, 0, 1).squeeze_dim::<3>(0).zeros_like(); tokens];
    for run in recurrent_runs(places, slots) {
        run.advance(state, |before| {
            (run.first..run.first + run.count).fold(before, |s, token| {
                let [q, k, v, decay, beta] =
                    [&q, &k, &v, &decay, &beta].map(|x| x.clone().narrow(0, token, 1).squeeze_dim::<3>(0));
                let s = s * decay;
                let s = s.clone() + (v - (s * k.clone()).sum_dim(2)) * beta * k;
                out[token] = (s.clone() * q).sum_dim(2);
                s
            })
        });
    }
    Tensor::cat(out, 0).reshape([tokens, heads * width]).cast(dtype)
}

//! The causal convolution and the delta rule.

use burn::tensor::DType::{self, BF16, F16, F32};
use burn::tensor::Tensor;
use burn_moe_rocm::KeySharing::{self, Cycled, Grouped};
use burn_moe_rocm::{Cache, DeltaNetWeights, Place, PlaceTable};

use crate::reference::dot;
use crate::support::{On, Random, prompt, values};

/// Prompts of several chunks and of less than the convolution's window, a decode step with a token in
/// no slot, a continuation, and a slot that starts again.
fn passes() -> [Vec<(usize, usize)>; 4] {
    [
        [prompt(1, 0..37), prompt(0, 0..2)].concat(),
        vec![(0, 2), (2, 0), (1, 37)],
        [prompt(0, 3..19), prompt(1, 38..41)].concat(),
        [prompt(1, 0..2), prompt(0, 19..20)].concat(),
    ]
}

fn the_convolution_carries_its_inputs_between_passes(on: &On) {
    for (count, channels, dtype) in [(4, 24, BF16), (4, 7, F32), (2, 8, F16)] {
        let mut random = Random::new(26);
        let (taps, mut state) =
            (random.floats(count * channels, 1.0, F32), Cache::new([2, 1, count - 1, channels], dtype, &on.device));
        let mut seen: [Vec<Vec<f64>>; 3] = Default::default();
        for pass in passes() {
            let (x, mut expected) = (random.floats(pass.len() * channels, 2.0, dtype), Vec::new());
            for (&(slot, position), row) in pass.iter().zip(x.chunks(channels)) {
                seen[slot].truncate(position);
                seen[slot].push(row.to_vec());
                expected.extend((0..channels).map(|channel| {
                    let terms = seen[slot].iter().rev().zip(taps.chunks(channels).rev());
                    let sum: f64 = terms.map(|(input, tap)| input[channel] * tap[channel]).sum();
                    if slot < 2 { sum / (1.0 + (-sum).exp()) } else { 0.0 }
                }));
            }
            let (x, taps) = (on.tensor(&x, [pass.len(), channels], dtype), on.tensor(&taps, [count, channels], F32));
            let found = on.ops.causal_conv(x, taps, &mut state, &on.places(&pass)).unwrap();
            on.assert_close(found, &expected, &format!("{count} taps of {channels}, {} tokens", pass.len()));
        }
    }
}

tests!(unscheduled for the_convolution_carries_its_inputs_between_passes);

fn check_delta_rule(on: &On, [key_heads, heads, key_width, width]: [usize; 4], sharing: KeySharing, dtype: DType) {
    let (mut random, keys) = (Random::new(27), key_heads * key_width);
    let channels = 2 * keys + heads * width;
    // From a head that forgets almost nothing to one that forgets everything at once.
    let (rate, bias) = ([-0.01, -0.3, -3.0, -300.0], random.floats(heads, 1.0, F32));
    let mut state = Cache::new([2, heads, width, key_width], F32, &on.device);
    let mut memories = vec![vec![0.0; width * key_width]; 3 * heads];
    let unit = |x: &[f64]| x.iter().map(|value| value / (dot(x, x) + 1e-6).sqrt()).collect::<Vec<_>>();

    for pass in passes() {
        let [qkv, a, b] = [channels, heads, heads].map(|width| random.floats(pass.len() * width, 2.0, dtype));
        let mut expected = Vec::new();
        for (index, (a, b)) in a.iter().zip(&b).enumerate() {
            let (head, (slot, position), row) = (index % heads, pass[index / heads], &qkv[index / heads * channels..]);
            let key_head = if sharing == Cycled { head % key_heads } else { head / (heads / key_heads) };
            let [q, k] = [0, keys].map(|start| unit(&row[start + key_head * key_width..][..key_width]));
            let decay = if position == 0 { 0.0 } else { (rate[head] * (a + bias[head]).exp().ln_1p()).exp() };
            for (s, v) in memories[slot * heads + head].chunks_mut(key_width).zip(&row[2 * keys + head * width..]) {
                s.iter_mut().for_each(|s| *s *= decay);
                let delta = (v - dot(s, &k)) / (1.0 + (-b).exp());
                s.iter_mut().zip(&k).for_each(|(s, k)| *s += k * delta);
                expected.push(if slot < 2 { dot(s, &q) / (key_width as f64).sqrt() } else { 0.0 });
            }
        }
        let (qkv, gates) =
            (on.tensor(&qkv, [pass.len(), channels], dtype), [a, b].map(|x| on.tensor(&x, [pass.len(), heads], dtype)));
        let rates = [&rate[..heads], &bias].map(|x| on.tensor(x, [heads], F32));
        let found = on.ops.delta_rule(qkv, gates, rates, sharing, &mut state, &on.places(&pass)).unwrap();
        on.assert_close(found, &expected, &format!("keys of {key_width}, {dtype:?}, {} tokens", pass.len()));
    }
}

fn the_delta_rule_carries_its_state_between_passes(on: &On) {
    check_delta_rule(on, [2, 4, 32, 48], Grouped, F32);
    check_delta_rule(on, [2, 4, 8, 16], Cycled, F32);
    check_delta_rule(on, [1, 2, 128, 16], Grouped, BF16);
    check_delta_rule(on, [1, 1, 8, 16], Grouped, F16);
}

tests!(everywhere for the_delta_rule_carries_its_state_between_passes);

/// The CPU takes four rows of a state at a time, each in whole vectors.
#[test]
fn the_cpus_delta_rule_takes_widths_that_leave_a_rest() {
    check_delta_rule(&On::cpu_native(), [2, 4, 19, 7], Grouped, F32);
}

/// Only BF16 takes the matrix cores.
fn the_relaxed_delta_rule_is_as_close(on: &On) {
    let relaxed = On { device: on.device.clone(), ops: on.ops.relaxed(), may_round_f32: on.may_round_f32 };
    check_delta_rule(&relaxed, [1, 2, 128, 64], Grouped, on.half());
    check_delta_rule(&relaxed, [2, 4, 32, 48], Cycled, on.half());
}

tests!([| gpu_tiled] for the_relaxed_delta_rule_is_as_close);

/// A Gated DeltaNet layer with two slots.
struct DeltaNet {
    on: On,
    weights: DeltaNetWeights,
    caches: [Cache; 2],
    /// The widths of `qkv`, `z`, `a` and `b`.
    widths: [usize; 4],
    dtype: DType,
}

impl DeltaNet {
    fn new(on: &On, [key_heads, heads, key_width, width]: [usize; 4], sharing: KeySharing, dtype: DType) -> Self {
        let (mut random, channels) = (Random::new(28), 2 * key_heads * key_width + heads * width);
        let taps = on.tensor(&random.floats(4 * channels, 1.0, F32), [4, channels], F32);
        let [rate, bias, gain] =
            [heads, heads, width].map(|count| on.tensor(&random.floats(count, 1.0, F32), [count], F32));
        Self {
            on: On { device: on.device.clone(), ..*on },
            weights: DeltaNetWeights { taps, rate: -rate.abs(), bias, gain, epsilon: 1e-6, sharing },
            caches: [([2, 1, 3, channels], dtype), ([2, heads, width, key_width], F32)]
                .map(|(dims, dtype)| Cache::new(dims, dtype, &on.device)),
            widths: [channels, heads * width, heads, heads],
            dtype,
        }
    }

    /// A token's inputs depend only on its place and on `seed`.
    fn feed(&mut self, pass: &[(usize, usize)], seed: usize, kept: Option<&[usize]>) -> Tensor<2> {
        let inputs = [0, 1, 2, 3].map(|nth| {
            let row = |&(slot, position)| {
                Random::new((((seed * 9 + slot) * 99 + position) * 4 + nth) as u64).floats(
                    self.widths[nth],
                    2.0,
                    self.dtype,
                )
            };
            self.on.tensor(&pass.iter().flat_map(row).collect::<Vec<_>>(), [pass.len(), self.widths[nth]], self.dtype)
        });
        let places: Vec<_> = pass.iter().map(|&(slot, position)| Place::new(slot, position)).collect();
        let table =
            kept.into_iter().fold(PlaceTable::new(&places, None).unwrap(), |table, kept| table.keeping(kept).unwrap());
        self.on
            .ops
            .gated_delta_net(inputs, self.weights.clone(), &mut self.caches, &table.upload(&self.on.device))
            .unwrap()
    }
}

/// The reference is the three separate ops in Burn's own, each of which has its own test.
fn a_whole_layer_is_its_three_ops(on: &On) {
    for (sizes, sharing, dtype) in
        [([2, 4, 32, 48], Grouped, F32), ([2, 6, 128, 128], Cycled, F32), ([1, 1, 8, 16], Grouped, on.half())]
    {
        let [mut found, mut expected] = [on, &On::cpu_composable()].map(|on| DeltaNet::new(on, sizes, sharing, dtype));
        for pass in [[prompt(1, 0..3), prompt(0, 0..2)].concat(), vec![(0, 2), (2, 0), (1, 3)], vec![(1, 0), (0, 3)]] {
            on.assert_close(
                found.feed(&pass, 0, None),
                &values(expected.feed(&pass, 0, None)),
                &format!("{sizes:?}, {pass:?}"),
            );
        }
    }
}

fn a_tentative_pass_keeps_only_what_it_is_told_to(on: &On) {
    let [mut found, mut expected] =
        [on, &On::cpu_composable()].map(|on| DeltaNet::new(on, [2, 4, 16, 16], Grouped, F32));
    let start = [prompt(0, 0..2), prompt(1, 0..3)].concat();
    on.assert_close(found.feed(&start, 0, None), &values(expected.feed(&start, 0, None)), "the start");

    let tried = [prompt(0, 2..6), prompt(1, 3..7)].concat();
    let mut ahead = DeltaNet {
        on: On::cpu_composable(),
        weights: expected.weights.clone(),
        caches: expected.caches.clone(),
        ..expected
    };
    on.assert_close(found.feed(&tried, 1, Some(&[0, 0])), &values(ahead.feed(&tried, 1, None)), "the trial");
    found.feed(&tried, 1, Some(&[1, 3]));
    expected.feed(&[prompt(0, 2..3), prompt(1, 3..6)].concat(), 1, None);
    let next = [(0, 3), (1, 6)];
    on.assert_close(found.feed(&next, 2, None), &values(expected.feed(&next, 2, None)), "what follows");
}

tests!([cpu_native cpu_composable | gpu_native gpu_direct gpu_composable] for a_whole_layer_is_its_three_ops);
tests!(unscheduled for a_tentative_pass_keeps_only_what_it_is_told_to);

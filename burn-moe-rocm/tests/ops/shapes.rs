//! Seeded random shapes, for what the chosen cases of the other files do not foresee.

use burn::tensor::DType::{F16, F32};
use burn_moe_rocm::{Encoding, Experts, Layout};

use crate::attention::{self, Case};
use crate::experts::{check_random, run};
use crate::linear;
use crate::reference::{Call, Layer};
use crate::samples::sample;
use crate::support::{On, Random, prompt};

/// A GPU compiles kernels for each, and an interpreted one is slow besides.
fn cases(on: &On) -> impl Iterator<Item = Random> {
    let interpreted = std::env::var_os("AMD_INTERPRETER_TARGET").is_some();
    (0..if on.device == burn::tensor::Device::flex() {
        200
    } else if interpreted {
        2
    } else {
        6
    })
        .map(Random::new)
}

impl Random {
    /// From 1 to `most`, and half the time a multiple of 8, which takes other paths.
    fn size(&mut self, most: usize) -> usize {
        let size = self.count(most);
        if self.count(2) == 1 { size } else { size.next_multiple_of(8) }
    }

    fn count(&mut self, most: usize) -> usize {
        self.below(1, most)[0] as usize + 1
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.count(choices.len()) - 1]
    }
}

fn plain_products_match(on: &On) {
    for mut random in cases(on) {
        let dtypes = [random.one_of(&crate::support::DTYPES), random.one_of(&[F32, F16, on.half()])];
        let layout = random.one_of(&[Layout::OutIn, Layout::InOut]);
        linear::check(on, [random.count(40), random.size(150), random.size(300)], layout, dtypes);
        let (shape, routes) =
            ([random.count(9), random.size(70), random.size(90)], [random.count(20), random.count(5)]);
        check_random(on, shape, routes, dtypes, random.count(2) == 1);
    }
}

fn packed_experts_match(on: &On) {
    let short_blocks =
        [Encoding::Q4_0, Encoding::Q4_1, Encoding::Q5_0, Encoding::Q5_1, Encoding::Q8_0, Encoding::Iq4Nl];
    for mut random in cases(on) {
        let shape @ [count, width, hidden] = [random.count(4), 32 * random.count(3), 32 * random.count(5)];
        let (dtype, tokens, top_k) = (random.one_of(&[F32, on.half()]), random.count(12), random.count(3));
        let encodings = [(); 3].map(|()| random.one_of(&short_blocks));
        let [gate, up] = [0, 1].map(|at| sample(encodings[at], shape, &mut random));
        let down = sample(encodings[2], [count, hidden, width], &mut random);
        let [first, second, third] = [gate.0, up.0, down.0].map(|packed| packed.into_weight(dtype, &on.device));
        let (x, ids) = (random.floats(tokens * hidden, 0.1, dtype), random.below(tokens * top_k, count + 1));
        let weights = random.floats(tokens * top_k, 1.0, F32);
        let (call, layer) =
            (Call::new(&x, &ids, &weights, dtype), Layer { shape, gate: gate.1, up: up.1, down: down.1 });
        let case = format!("{encodings:?}, {shape:?}, {tokens} × {top_k}, {dtype:?}");
        on.assert_close(run(on, &Experts::new(first, second, third), hidden, call), &layer.forward(call), &case);
    }
}

/// The GPU's kernels take fewer widths. The prompts are long enough to end anywhere in a tile.
#[test]
fn attention_on_the_cpu_matches() {
    for mut random in (0..60).map(Random::new) {
        let (kv_heads, width, dtype) = (random.count(2), 1 + random.size(40), random.one_of(&crate::support::DTYPES));
        let (heads, pairs) = (kv_heads * random.count(9), random.count(width / 2));
        let [first, second, other] = [150, 70, 12].map(|most| random.count(most));
        let passes = [prompt(1, 0..first), [prompt(0, 0..other), prompt(1, first..first + second)].concat()];
        let context = (first + second).max(other);
        attention::check(&On::cpu_native(), Case { heads, kv_heads, width, pairs, context, dtype }, &passes);
    }
}

tests!(natively for plain_products_match, packed_experts_match);

//! The delta rule a chunk of tokens at a time. Autodiff then keeps a state for each chunk, and not for each token.

use burn::tensor::{Tensor, TensorData};

const CHUNK: usize = 32;

/// A `[1, CHUNK, CHUNK]` matrix of ones where `holds(row, column)`, and zeros elsewhere.
fn mask(like: &Tensor<3>, holds: impl Fn(usize, usize) -> bool) -> Tensor<3> {
    let values: Vec<f32> = (0..CHUNK * CHUNK).map(|at| u8::from(holds(at / CHUNK, at % CHUNK)).into()).collect();
    Tensor::from_data(TensorData::new(values, [1, CHUNK, CHUNK]), (&like.device(), like.dtype()))
}

/// The inverse of the identity plus the part of `lower` that is below the diagonal. Blocks double in size, which is as
/// stable as substitution. A series of powers would cancel badly where keys repeat.
fn inverse(lower: Tensor<3>) -> Tensor<3> {
    let identity = mask(&lower, |row, column| row == column).expand(lower.dims());
    (0..CHUNK.ilog2()).fold(identity, |inverse, level| {
        let corners = lower.clone() * mask(&lower, |row, column| row > column && (row ^ column) >> level == 1);
        inverse.clone() - inverse.clone().matmul(corners).matmul(inverse)
    })
}

/// Takes `[tokens, heads, _]` of one sequence, where the log of the decay and beta are one wide, and the state
/// `[heads, width, key_width]`. Returns `[tokens, heads, width]`, and the state after them.
pub fn delta_rule(inputs: [Tensor<3>; 5], mut state: Tensor<3>) -> (Tensor<3>, Tensor<3>) {
    let [tokens, heads, _] = inputs[0].dims();
    let chunks = tokens.div_ceil(CHUNK);
    // `[chunks · heads, CHUNK, _]`. A token of zeros changes no state.
    let [q, k, v, log_decay, beta] = inputs.map(|x| {
        let width = x.dims()[2];
        let padded = Tensor::zeros([chunks * CHUNK, heads, width], (&x.device(), x.dtype()));
        let padded = padded.slice_assign([0..tokens, 0..heads, 0..width], x);
        padded.reshape([chunks, CHUNK, heads, width]).swap_dims(1, 2).reshape([chunks * heads, CHUNK, width])
    });
    let seen = mask(&q, |row, column| row >= column);
    let since_start = (log_decay.swap_dims(1, 2) * seen.clone()).sum_dim(2);
    let between = ((since_start.clone() - since_start.clone().swap_dims(1, 2)) * seen.clone()).exp() * seen;
    let whole = since_start.clone().narrow(1, CHUNK - 1, 1);

    let solve = inverse(k.clone().matmul(k.clone().swap_dims(1, 2)) * between.clone() * beta.clone());
    let written = solve.clone().matmul(v * beta.clone());
    let erased = solve.matmul(k.clone() * beta * since_start.clone().exp());
    let scores = q.clone().matmul(k.clone().swap_dims(1, 2)) * between;
    let (q, k) = (q * since_start.clone().exp(), k * (whole.clone() - since_start).exp());

    let mut out = Vec::new();
    for chunk in 0..chunks {
        let [written, erased, scores, q, k, whole] =
            [&written, &erased, &scores, &q, &k, &whole].map(|x| x.clone().narrow(0, chunk * heads, heads));
        let recall = |keys: Tensor<3>| keys.matmul(state.clone().swap_dims(1, 2));
        let changes = written - recall(erased);
        out.push((recall(q) + scores.matmul(changes.clone())).swap_dims(0, 1));
        state = state * whole.exp() + changes.swap_dims(1, 2).matmul(k);
    }
    (Tensor::cat(out, 0).narrow(0, 0, tokens), state)
}

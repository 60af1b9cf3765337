//! The gated delta rule. The state has a row for each value element, and rows never mix, so both
//! schedules divide a head by rows.

mod chunked;
pub mod fused;
mod recurrent;
mod scan_matrix;
mod spans;

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::hardware::Hardware;
use super::launch::{CHUNK, empty};
use crate::Schedule;
use crate::extension::{CHUNKED_FROM, Delta};

/// The head counts and widths that a delta-rule kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Heads {
    heads: usize,
    key_heads: usize,
    /// Neighbouring heads that read the same key head.
    run: usize,
    /// Elements in a value.
    width: usize,
    /// Chunks in a key.
    chunks: usize,
}

impl Heads {
    fn of(call: Delta) -> Self {
        let Delta { state: [_, heads, width, key_width], key_heads, sharing, .. } = call;
        Self { heads, key_heads, run: sharing.run(heads, key_heads), width, chunks: key_width / CHUNK }
    }

    /// Chunks in a token's queries, keys and values together.
    fn row(&self) -> usize {
        2 * self.key_heads * self.chunks + self.heads * self.width / CHUNK
    }
}

/// The buffers of a call, all contiguous.
struct Operands<'a> {
    qkv: CubeTensor,
    /// `a`, `b`, `rate` and `bias`.
    gates: [CubeTensor; 4],
    state: &'a CubeTensor,
    places: &'a CubeTensor,
    out: CubeTensor,
}

/// Updates `state` in place, and returns `[tokens, heads · width]` in the dtype of `qkv`.
pub fn launch(
    qkv: CubeTensor,
    gates: [CubeTensor; 4],
    state: &CubeTensor,
    places: &CubeTensor,
    call: Delta,
) -> CubeTensor {
    let sizes = Heads::of(call);
    let out = empty(&qkv, [call.pass.tokens, sizes.heads * sizes.width], qkv.dtype);
    let operands = Operands { qkv: into_contiguous(qkv), gates: gates.map(into_contiguous), state, places, out };
    let long = call.pass.tokens >= CHUNKED_FROM * call.pass.runs;
    if call.schedule.map_or(long, |it| it == Schedule::Tiled) || Hardware::of(&operands.qkv).plane < sizes.chunks {
        chunked::launch(&operands, call, sizes);
    } else {
        recurrent::launch(&operands, call, sizes);
    }
    operands.out
}

/// The index in chunks of a token's query for `head`. Its key is `key_heads · chunks` further on.
#[cube]
fn query_at(token: usize, head: usize, #[comptime] sizes: Heads) -> usize {
    token * comptime!(sizes.row()) + head / sizes.run % sizes.key_heads * sizes.chunks
}

/// The index in elements of one element of a token's value for `head`.
#[cube]
fn value_at(token: usize, head: usize, element: usize, #[comptime] sizes: Heads) -> usize {
    (token * comptime!(sizes.row()) + comptime!(2 * sizes.key_heads * sizes.chunks)) * CHUNK
        + head * sizes.width
        + element
}

/// The logarithm of a token's decay, and its β.
#[cube]
fn gates_of<F: Float>(
    a: &[F],
    b: &[F],
    rate: &[f32],
    bias: &[f32],
    token: usize,
    head: usize,
    #[comptime] sizes: Heads,
) -> (f32, f32) {
    let shifted = f32::cast_from(a[token * sizes.heads + head]) + bias[head];
    let softplus = max(shifted, 0.0f32) + (-shifted.abs()).exp().log1p();
    (rate[head] * softplus, 1.0 / (1.0 + (-f32::cast_from(b[token * sizes.heads + head])).exp()))
}

/// The factor that L2-normalises a key whose elements' squares add up to `squares`.
#[cube]
fn key_scale(squares: f32) -> f32 {
    1.0 / (squares + 1e-6).sqrt()
}

/// The factor that L2-normalises a query and divides it by the square root of the key width.
#[cube]
fn query_scale(squares: f32, #[comptime] sizes: Heads) -> f32 {
    key_scale(squares) * comptime!(((sizes.chunks * CHUNK) as f32).sqrt().recip())
}

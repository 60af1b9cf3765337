//! The causal depthwise convolution over tokens, followed by SiLU.
//!
//! Only a run's first few tokens read the state, and it is overwritten in the same launch. So the thread of
//! a run's first token computes all of those and then writes the state; later tokens have a thread each.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{THREADS, addresses, buffer, client, element, empty, grid, vector_width};
use super::places::place;

/// Convolves `x`, `[tokens, channels]`, with F32 `taps`, `[kept + 1, channels]`. `state` holds each slot's last `kept`
/// inputs, and is updated in place.
pub fn launch(
    x: CubeTensor,
    taps: CubeTensor,
    state: &CubeTensor,
    places: &CubeTensor,
    [slots, _, kept, channels]: [usize; 4],
    tokens: usize,
) -> CubeTensor {
    let x = into_contiguous(x);
    let taps = into_contiguous(taps);
    let vector = vector_width(channels).min(4);
    let out = empty(&x, [tokens, channels], x.dtype);
    // SAFETY: each thread is checked against the number of tokens and each slot against the state, and
    // a thread reads and writes only tokens of its own run.
    unsafe {
        causal_conv::launch_unchecked(
            &client(&x),
            grid((tokens * channels / vector).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&x, state]),
            vector,
            buffer(&x),
            buffer(&taps),
            buffer(places),
            buffer(state),
            buffer(&out),
            tokens,
            slots,
            kept,
            channels / vector,
            element(x.dtype),
        );
    }
    out
}

/// `kept` is one less than the taps, and `row` is the vectors in a token.
#[cube(launch_unchecked, address_type = "dynamic")]
fn causal_conv<F: Float, N: Size>(
    x: &[Vector<F, N>],
    taps: &[Vector<f32, N>],
    places: &[i32],
    state: &mut [Vector<F, N>],
    out: &mut [Vector<F, N>],
    tokens: usize,
    slots: usize,
    #[comptime] kept: usize,
    #[comptime] row: usize,
    #[define(F)] _dtype: ElemType,
) {
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let (token, column) = (index / row, index % row);
    if token >= tokens {
        terminate!();
    }
    let place = place(places, token);
    if place.slot >= slots {
        out[index] = Vector::zeroed();
        terminate!();
    }
    let leading = place.offset == 0;
    let state_at = place.slot * kept * row + column;
    if !leading && place.offset < kept {
        terminate!();
    }

    // The inputs before the next token, oldest first.
    let mut window = Array::<Vector<F, N>>::new(kept);
    #[unroll]
    for j in 0..kept {
        window[j] = if leading {
            select(place.position == 0, Vector::zeroed(), state[state_at + j * row])
        } else {
            x[index - (kept - j) * row]
        };
    }
    for next in 0..select(leading, min(place.length, kept), 1usize) {
        let input = x[index + next * row];
        let mut sum = Vector::<f32, N>::cast_from(input) * taps[kept * row + column];
        #[unroll]
        for j in 0..kept {
            sum += Vector::<f32, N>::cast_from(window[j]) * taps[j * row + column];
            window[j] = if comptime!(j + 1 < kept) { window[comptime!((j + 1).min(kept - 1))] } else { input };
        }
        out[index + next * row] = Vector::cast_from(sum / (Vector::<f32, N>::new(1.0) + (-sum).exp()));
    }
    if leading {
        #[unroll]
        for j in 0..kept {
            state[state_at + j * row] =
                if place.length > kept { x[index + (place.length - kept + j) * row] } else { window[j] };
        }
    }
}

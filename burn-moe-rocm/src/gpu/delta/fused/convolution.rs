//! The convolution and SiLU of a workgroup's channels, in three steps so that no load waits for another.

use cubecl::prelude::*;

use super::{Run, Sizes, row_at};
use crate::gpu::launch::CHUNK;
use crate::gpu::rounding::round;

impl Sizes {
    /// Channels for each thread.
    fn rounds(&self) -> usize {
        self.channels().div_ceil(self.threads)
    }

    /// The channels of all workgroups together.
    fn all_channels(&self) -> usize {
        self.heads.row() * CHUNK
    }
}

/// What a thread holds of its channels.
#[derive(CubeType)]
pub struct Convolution {
    /// `[round, tap]`.
    weights: Array<f32>,
    /// The inputs before the next token, oldest first, as `[round, token]`.
    last: Array<f32>,
    /// `[round, token]`.
    inputs: Array<f32>,
    #[cube(comptime)]
    sizes: Sizes,
}

#[cube]
impl Convolution {
    /// Loads the taps and the window.
    pub fn load<F: Float>(taps: &[f32], window: &[F], run: &Run, #[comptime] sizes: Sizes) -> Convolution {
        let (rounds, kept, all) = (comptime!(sizes.rounds()), comptime!(sizes.window), comptime!(sizes.all_channels()));
        let mut weights = Array::<f32>::new(comptime!(rounds * (kept + 1)));
        let mut last = Array::<f32>::new(comptime!(rounds * kept));
        #[unroll]
        for round in 0..rounds {
            let channel = channel_at(round, run, sizes);
            #[unroll]
            for j in 0..comptime!(kept + 1) {
                weights[comptime!(round * (kept + 1) + j)] = taps[j * all + channel];
            }
            #[unroll]
            for j in 0..kept {
                let before = window[(select(run.resumes, run.slot, 0usize) * kept + j) * all + channel];
                last[comptime!(round * kept + j)] = select(run.resumes, f32::cast_from(before), 0.0f32);
            }
        }
        Convolution { weights, last, inputs: Array::new(comptime!(rounds * sizes.tokens)), sizes }
    }

    pub fn load_inputs<F: Float>(&mut self, qkv: &[F], run: &Run) {
        let sizes = comptime!(self.sizes);
        #[unroll]
        for round in 0..comptime!(sizes.rounds()) {
            #[unroll]
            for t in 0..sizes.tokens {
                let start = (run.first + min(run.count - 1, t)) * comptime!(sizes.all_channels());
                self.inputs[comptime!(round * sizes.tokens + t)] =
                    f32::cast_from(qkv[start + channel_at(round, run, sizes)]);
            }
        }
    }

    /// Puts the rounded results into `mixed` as `[token, channel]`, and moves the window on.
    pub fn run<F: Float>(&mut self, window: &mut [F], run: &Run, mixed: &mut Shared<[f32]>) {
        let sizes = comptime!(self.sizes);
        let (kept, all) = (comptime!(sizes.window), comptime!(sizes.all_channels()));
        #[unroll]
        for nth in 0..comptime!(sizes.rounds()) {
            let own = UNIT_POS as usize + comptime!(nth * sizes.threads);
            let (weights, last) = (comptime!(nth * (kept + 1)), comptime!(nth * kept));
            if own < comptime!(sizes.channels()) {
                #[unroll]
                for t in 0..sizes.tokens {
                    if run.count > t {
                        let input = self.inputs[comptime!(nth * sizes.tokens + t)];
                        let mut sum = input * self.weights[comptime!(weights + kept)];
                        #[unroll]
                        for j in 0..kept {
                            sum += self.last[comptime!(last + j)] * self.weights[comptime!(weights + j)];
                            self.last[comptime!(last + j)] = if comptime!(j + 1 < kept) {
                                self.last[comptime!(last + (j + 1).min(kept - 1))]
                            } else {
                                input
                            };
                        }
                        mixed[comptime!(t * sizes.channels()) + own] = round::<F>(sum / (1.0 + (-sum).exp()));
                    }
                }
                if run.writes {
                    #[unroll]
                    for j in 0..kept {
                        let at = (run.slot * kept + j) * all + channel_at(nth, run, sizes);
                        window[at] = F::cast_from(self.last[comptime!(last + j)]);
                    }
                }
            }
        }
    }
}

/// The number among all channels of this thread's in one round. Threads past the last repeat it.
#[cube]
fn channel_at(#[comptime] round: usize, run: &Run, #[comptime] sizes: Sizes) -> usize {
    let own = min(UNIT_POS as usize + comptime!(round * sizes.threads), comptime!(sizes.channels() - 1));
    let (key, keys) = (comptime!(sizes.key()), comptime!(sizes.heads.key_heads * sizes.key()));
    let of_value = 2 * keys + row_at(max(own, 2 * key) - 2 * key, run, sizes);
    select(own < 2 * key, own / key * keys + run.key_head * key + own % key, of_value)
}

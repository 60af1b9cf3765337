//! All of a Gated DeltaNet layer between its projections, for passes with few tokens in each run: the convolution, the
//! recurrent delta rule and the gated norm.
//!
//! A workgroup takes one run and one key head, with the value heads that read it. No other workgroup touches those
//! channels or that state, so all three steps fit one launch. A team of lanes holds rows of the state in registers.

mod convolution;

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{Heads, gates_of, key_scale, query_scale};
use crate::extension::DeltaLayer;
use crate::gpu::early::{await_inputs, prefetch};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, element, empty, grid};
use crate::gpu::places::{kept, place};
use crate::gpu::rounding::round;
use crate::gpu::sums::{dot, team_sum};
use convolution::Convolution;

/// A lane's chunk is two *quads* of a row, so that each access of a team covers whole cache lines.
const QUAD: usize = 4;
type Quad = Vector<f32, Const<QUAD>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sizes {
    heads: Heads,
    /// The convolution's taps, less one.
    window: usize,
    /// The most tokens in a run.
    tokens: usize,
    threads: usize,
    plane: usize,
}

impl Sizes {
    /// Value heads for each key head.
    fn share(&self) -> usize {
        self.heads.heads / self.heads.key_heads
    }

    fn key(&self) -> usize {
        self.heads.chunks * CHUNK
    }

    /// A workgroup's rows of the state, which are also its value channels.
    fn rows(&self) -> usize {
        self.share() * self.heads.width
    }

    /// Rows that a team holds at a time.
    fn batch(&self) -> usize {
        self.rows().div_ceil(self.teams()).min(4)
    }

    /// A workgroup's channels: its query, its key and its values.
    fn channels(&self) -> usize {
        2 * self.key() + self.rows()
    }

    /// Lanes that share a row of the state.
    fn team(&self) -> usize {
        self.heads.chunks.min(8).min(self.plane)
    }

    fn teams(&self) -> usize {
        self.threads / self.team()
    }

    /// Chunks of a row that a lane holds.
    fn held(&self) -> usize {
        self.heads.chunks / self.team()
    }
}

/// From the projections `[qkv, z, a, b]` and the F32 weights `[taps, rate, bias, gain]` to `[tokens, heads · width]`.
/// `window` and `memory` are updated in place.
pub fn launch(
    inputs: [CubeTensor; 4],
    weights: [CubeTensor; 4],
    [window, memory]: [&CubeTensor; 2],
    places: &CubeTensor,
    call: DeltaLayer,
) -> CubeTensor {
    let ([qkv, z, a, b], [taps, rate, bias, gain]) = (inputs.map(into_contiguous), weights.map(into_contiguous));
    let (hardware, pass) = (Hardware::of(&qkv), call.rule.pass);
    let tokens = pass.longest.next_power_of_two();
    let mut sizes =
        Sizes { heads: Heads::of(call.rule), window: call.window, tokens, threads: 0, plane: hardware.plane };
    // Two larger workgroups would not fit one of AMD's compute units.
    let most = (if hardware.is_roomy() { 512 } else { 256 }).min(hardware.max_threads);
    sizes.threads = (sizes.rows() * sizes.team()).next_power_of_two().clamp(64, most);
    let (workgroups, out) = (pass.runs * sizes.heads.key_heads, empty(&z, z.shape(), z.dtype));
    // SAFETY: each workgroup is checked against their number and each slot against the state, a run's tokens are all in
    // the pass, and threads clamp or check their channels and rows.
    unsafe {
        delta_net_early::launch_unchecked(
            &client(&qkv),
            grid(workgroups),
            CubeDim::new_1d(sizes.threads as u32),
            addresses([&qkv, memory]),
            buffer(&qkv),
            buffer(&z),
            buffer(&a),
            buffer(&b),
            buffer(&taps),
            buffer(&rate),
            buffer(&bias),
            buffer(&gain),
            buffer(places),
            buffer(window),
            buffer(memory),
            buffer(&out),
            pass.first_run(),
            workgroups,
            call.rule.state[0],
            call.epsilon,
            sizes,
            element(qkv.dtype),
        );
    }
    out
}

/// A workgroup's run.
#[derive(CubeType)]
struct Run {
    key_head: usize,
    slot: usize,
    first: usize,
    /// The tokens to compute.
    count: usize,
    /// Whether it starts from the state in its slot, and whether it leaves its own there.
    resumes: bool,
    writes: bool,
}

/// The value head of one of a key head's rows.
#[cube]
fn head_of(row: usize, key_head: usize, #[comptime] sizes: Sizes) -> usize {
    let nth = row / sizes.heads.width;
    if comptime!(sizes.heads.run == 1) {
        key_head + nth * sizes.heads.key_heads
    } else {
        key_head * sizes.heads.run + nth
    }
}

/// The number among all heads' rows of one of the workgroup's.
#[cube]
fn row_at(row: usize, run: &Run, #[comptime] sizes: Sizes) -> usize {
    head_of(row, run.key_head, sizes) * sizes.heads.width + row % sizes.heads.width
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn delta_net_early<F: Float>(
    qkv: &[F],
    z: &[F],
    a: &[F],
    b: &[F],
    taps: &[f32],
    rate: &[f32],
    bias: &[f32],
    gain: &[f32],
    places: &[i32],
    window: &mut [F],
    memory: &mut [Quad],
    out: &mut [F],
    first_run: usize,
    workgroups: usize,
    slots: usize,
    epsilon: f32,
    #[comptime] sizes: Sizes,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let (thread, index) = (UNIT_POS as usize, CUBE_POS / sizes.heads.key_heads);
    let first = if comptime!(sizes.tokens == 1) { index } else { places[first_run + index] as usize };
    let (start, kept) = (place(places, first), kept(places, first));
    let placed = start.slot < slots;
    let run = Run {
        key_head: CUBE_POS % sizes.heads.key_heads,
        slot: start.slot,
        first,
        count: select(kept == 0, start.length, kept),
        resumes: placed && start.position > 0,
        writes: placed && kept > 0,
    };
    let (rows, width) = (comptime!(sizes.rows()), comptime!(sizes.heads.width));
    let all_rows = comptime!(sizes.heads.heads * width);

    // Everything that comes from memory is asked for before anything is waited for.
    let mut state = Array::<Chunk<f32>>::new(comptime!(sizes.batch() * sizes.held()));
    load_rows(&*memory, &run, 0usize, &mut state, sizes);
    let mut convolution = Convolution::load::<F>(taps, &*window, &run, sizes);
    let rounds = comptime!(rows.div_ceil(sizes.threads));
    let mut gains = Array::<f32>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        gains[round] = gain[min(thread + comptime!(round * sizes.threads), rows - 1) % width];
    }
    prefetch(rate, thread % sizes.heads.heads);
    prefetch(bias, thread % sizes.heads.heads);
    await_inputs();

    convolution.load_inputs::<F>(qkv, &run);
    let mut gates = Array::<F>::new(comptime!(rounds * sizes.tokens));
    #[unroll]
    for round in 0..rounds {
        let row = min(thread + comptime!(round * sizes.threads), rows - 1);
        #[unroll]
        for t in 0..sizes.tokens {
            let at = (first + min(run.count - 1, t)) * all_rows + row_at(row, &run, sizes);
            gates[comptime!(round * sizes.tokens + t)] = z[at];
        }
    }
    // Each token's decay and β for each value head.
    let mut steps = Shared::<[Vector<f32, Const<2>>]>::new_slice(comptime!(sizes.tokens * sizes.share()));
    // The last threads have the least to convolve.
    for at in range_stepped(comptime!(sizes.threads - 1) - thread, run.count * comptime!(sizes.share()), sizes.threads)
    {
        let head = head_of(at % comptime!(sizes.share()) * width, run.key_head, sizes);
        let (log_decay, beta) =
            gates_of::<F>(a, b, rate, bias, first + at / comptime!(sizes.share()), head, sizes.heads);
        let mut step = Vector::<f32, Const<2>>::new(log_decay.exp());
        step.insert(1usize, beta);
        steps[at] = step;
    }
    let mut mixed = Shared::<[f32]>::new_aligned_slice(comptime!(sizes.tokens * sizes.channels()), 32usize);
    convolution.run::<F>(window, &run, &mut mixed);
    sync_cube();

    let mut results = Shared::<[f32]>::new_slice(comptime!(sizes.tokens * rows));
    #[unroll]
    for batch in 0..comptime!(rows.div_ceil(sizes.batch() * sizes.teams())) {
        if comptime!(batch > 0) {
            load_rows(&*memory, &run, batch, &mut state, sizes);
        }
        for t in 0..run.count {
            advance::<F>(&mut state, &mixed, &steps, &mut results, t, batch, sizes);
        }
        #[unroll]
        for nth in 0..comptime!(sizes.batch()) {
            let row = own_row(batch, nth, sizes);
            if run.writes && row < rows {
                #[unroll]
                for i in 0..comptime!(2 * sizes.held()) {
                    let mut quad = Quad::empty();
                    #[unroll]
                    for j in 0..QUAD {
                        quad.insert(
                            j,
                            state[comptime!(nth * sizes.held() + i / 2)].extract(comptime!(i % 2 * QUAD + j)),
                        );
                    }
                    memory[quad_at(&run, row, i, sizes)] = quad;
                }
            }
        }
    }
    sync_cube();

    // A head is a multiple of 16 wide, so 16 neighbouring threads have the same one.
    let team = comptime!(sizes.plane.min(16));
    #[unroll]
    for nth in 0..rounds {
        let own = thread + comptime!(nth * sizes.threads);
        let row = min(own, rows - 1);
        #[unroll]
        for t in 0..sizes.tokens {
            if start.length > t && own - own % sizes.plane < rows {
                let start = min(run.count - 1, t) * rows;
                let mut squares = 0.0f32;
                #[unroll]
                for i in 0..comptime!(width / team) {
                    let other = results[start + row / width * width + thread % team + comptime!(i * team)];
                    squares = fma(other, other, squares);
                }
                let factor = 1.0 / (team_sum(squares, team) / comptime!(width as f32) + epsilon).sqrt();
                let normed = round::<F>(results[start + row] * factor * gains[nth]);
                let gate = f32::cast_from(gates[comptime!(nth * sizes.tokens + t)]);
                let value = select(placed && run.count > t, normed * gate / (1.0 + (-gate).exp()), 0.0f32);
                if own < rows {
                    out[(first + t) * all_rows + row_at(row, &run, sizes)] = F::cast_from(value);
                }
            }
        }
    }
}

/// The `nth` row that this thread's team holds in a batch. It may be past the last.
#[cube]
fn own_row(#[comptime] batch: usize, #[comptime] nth: usize, #[comptime] sizes: Sizes) -> usize {
    comptime!((batch * sizes.batch() + nth) * sizes.teams()) + UNIT_POS as usize / comptime!(sizes.team())
}

/// The `nth` quad of a key that this lane takes.
#[cube]
fn own_quad(#[comptime] nth: usize, #[comptime] sizes: Sizes) -> usize {
    comptime!(nth * sizes.team()) + UNIT_POS as usize % comptime!(sizes.team())
}

#[cube]
fn quad_at(run: &Run, row: usize, #[comptime] nth: usize, #[comptime] sizes: Sizes) -> usize {
    let rows = comptime!(sizes.heads.heads * sizes.heads.width);
    (run.slot * rows + row_at(row, run, sizes)) * comptime!(2 * sizes.heads.chunks) + own_quad(nth, sizes)
}

#[cube]
fn load_rows(
    memory: &[Quad],
    run: &Run,
    #[comptime] batch: usize,
    state: &mut Array<Chunk<f32>>,
    #[comptime] sizes: Sizes,
) {
    #[unroll]
    for i in 0..comptime!(sizes.batch() * sizes.held()) {
        state[i] = Chunk::<f32>::new(0.0);
    }
    if run.resumes {
        #[unroll]
        for i in 0..comptime!(sizes.batch() * sizes.held()) {
            let row = min(own_row(batch, comptime!(i / sizes.held()), sizes), comptime!(sizes.rows() - 1));
            let mut chunk = Chunk::<f32>::empty();
            #[unroll]
            for half in 0..2usize {
                let quad = memory[quad_at(run, row, comptime!(i % sizes.held() * 2 + half), sizes)];
                #[unroll]
                for j in 0..QUAD {
                    chunk.insert(comptime!(half * QUAD + j), quad.extract(j));
                }
            }
            state[i] = chunk;
        }
    }
}

/// This lane's `nth` chunk of the key at `start`.
#[cube]
fn chunk_of(mixed: &Shared<[f32]>, start: usize, #[comptime] nth: usize, #[comptime] sizes: Sizes) -> Chunk<f32> {
    let mut chunk = Chunk::<f32>::empty();
    #[unroll]
    for i in 0..CHUNK {
        chunk.insert(i, mixed[start + own_quad(comptime!(2 * nth + i / QUAD), sizes) * QUAD + comptime!(i % QUAD)]);
    }
    chunk
}

/// The delta rule for token `t`, on the rows that this team holds.
#[cube]
fn advance<F: Float>(
    state: &mut Array<Chunk<f32>>,
    mixed: &Shared<[f32]>,
    steps: &Shared<[Vector<f32, Const<2>>]>,
    results: &mut Shared<[f32]>,
    t: usize,
    #[comptime] batch: usize,
    #[comptime] sizes: Sizes,
) {
    let (key, held, rows) = (comptime!(sizes.key()), comptime!(sizes.held()), comptime!(sizes.rows()));
    let (start, lanes) = (t * comptime!(sizes.channels()), comptime!(sizes.plane.min(key)));
    let mut qq = 0.0f32;
    let mut kk = 0.0f32;
    let mut qk = 0.0f32;
    #[unroll]
    for i in 0..comptime!(key / lanes) {
        let at = start + UNIT_POS as usize % lanes + comptime!(i * lanes);
        qq = fma(mixed[at], mixed[at], qq);
        kk = fma(mixed[at + key], mixed[at + key], kk);
        qk = fma(mixed[at], mixed[at + key], qk);
    }
    let (q_scale, k_scale) = (query_scale(team_sum(qq, lanes), sizes.heads), key_scale(team_sum(kk, lanes)));
    let overlap = team_sum(qk, lanes);

    // Both products are with the state before the update, so that neither waits for the other.
    let mut sums = Array::<f32>::new(comptime!(2 * sizes.batch()));
    #[unroll]
    for i in 0..comptime!(2 * sizes.batch()) {
        sums[i] = 0.0;
    }
    #[unroll]
    for i in 0..comptime!(2 * held) {
        let input = chunk_of(mixed, start + comptime!(i / held * key), comptime!(i % held), sizes);
        #[unroll]
        for nth in 0..comptime!(sizes.batch()) {
            let at = comptime!(i / held * sizes.batch() + nth);
            sums[at] = dot(state[comptime!(nth * held + i % held)], input, sums[at]);
        }
    }
    let mut decays = Array::<f32>::new(comptime!(sizes.batch()));
    let mut deltas = Array::<f32>::new(comptime!(sizes.batch()));
    #[unroll]
    for nth in 0..comptime!(sizes.batch()) {
        let own = own_row(batch, nth, sizes);
        let row = min(own, rows - 1);
        let step = steps[t * comptime!(sizes.share()) + row / sizes.heads.width];
        let (sq, sk) = (
            team_sum(sums[nth], comptime!(sizes.team())),
            team_sum(sums[comptime!(sizes.batch() + nth)], comptime!(sizes.team())),
        );
        decays[nth] = step.extract(0usize);
        deltas[nth] = step.extract(1usize) * (mixed[start + 2 * key + row] - decays[nth] * k_scale * sk) * k_scale;
        if own < rows && UNIT_POS as usize % comptime!(sizes.team()) == 0 {
            results[t * rows + row] = round::<F>((decays[nth] * sq + deltas[nth] * overlap) * q_scale);
        }
    }
    #[unroll]
    for i in 0..held {
        let k = chunk_of(mixed, start + key, i, sizes);
        #[unroll]
        for nth in 0..comptime!(sizes.batch()) {
            let at = comptime!(nth * held + i);
            state[at] = fma(Chunk::<f32>::new(deltas[nth]), k, state[at] * Chunk::<f32>::new(decays[nth]));
        }
    }
}

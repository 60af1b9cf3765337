//! All of a Gated DeltaNet layer between its projections, for passes with few tokens in each run: the convolution, the
//! recurrent delta rule and the gated norm.
//!
//! A workgroup takes one run and one key head, with the value heads that read it. No other workgroup touches those
//! channels or that state, so all three steps fit one launch. A team of lanes holds rows of the state in registers.
//!
//! A multiprocessor takes several microseconds to move that state. So where few runs would leave most of a GPU idle
//! and launches are cheap, the kernel runs in two [`Phase`]s.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{Heads, gates_of, key_scale, query_scale};
use crate::Schedule;
use crate::extension::DeltaLayer;
use crate::gpu::early::{await_inputs, prefetch};
use crate::gpu::hardware::Hardware;
use crate::gpu::intrinsics::Dialect;
use crate::gpu::launch::{CHUNK, Chunk, addresses, buffer, client, element, empty, grid};
use crate::gpu::places::{kept, place};
use crate::gpu::rounding::round;
use crate::gpu::sums::{dot, team_sum};

/// The rows of a workgroup in [`Phase::Rule`].
const PART: usize = 64;
/// A lane's chunk is two *quads* of a row, so that each access of a team covers whole cache lines.
const QUAD: usize = 4;
type Quad = Vector<f32, Const<QUAD>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    Whole,
    /// Several workgroups share a key head's rows, and leave their results without the norm.
    Rule,
    /// What those could not do without waiting for each other: the norm, and the window of the query and the key.
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sizes {
    phase: Phase,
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
        if self.phase == Phase::Rule { PART } else { self.share() * self.heads.width }
    }

    /// Workgroups for each key head.
    fn parts(&self) -> usize {
        self.share() * self.heads.width / self.rows()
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
    let whole = Sizes {
        phase: Phase::Whole,
        heads: Heads::of(call.rule),
        window: call.window,
        tokens,
        threads: 0,
        plane: hardware.plane,
    };
    let is_sparse = 2 * pass.runs * whole.heads.key_heads <= hardware.multiprocessors;
    // Tests reach the phases on any device by asking for this schedule.
    let pays = is_sparse && hardware.dialect == Dialect::Ptx || call.rule.schedule == Some(Schedule::Direct);
    let can_split = whole.rows() > PART && whole.rows().is_multiple_of(PART);
    // Two larger workgroups would not fit one of AMD's compute units.
    let most = (if hardware.is_roomy() { 512 } else { 256 }).min(hardware.max_threads);
    let out = empty(&z, z.shape(), z.dtype);
    for &phase in if pays && can_split { &[Phase::Rule, Phase::Finish][..] } else { &[Phase::Whole] } {
        let mut sizes = Sizes { phase, ..whole };
        sizes.threads = (sizes.rows() * sizes.team()).next_power_of_two().clamp(64, most);
        let workgroups = pass.runs * sizes.heads.key_heads * sizes.parts();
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
    }
    out
}

/// A workgroup's run.
#[derive(CubeType)]
struct Run {
    key_head: usize,
    /// Its first row among those of its key head.
    first_row: usize,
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
    head_of(run.first_row + row, run.key_head, sizes) * sizes.heads.width + (run.first_row + row) % sizes.heads.width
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
    let (thread, parts) = (UNIT_POS as usize, comptime!(sizes.parts()));
    let index = CUBE_POS / parts / sizes.heads.key_heads;
    let first = if comptime!(sizes.tokens == 1) { index } else { places[first_run + index] as usize };
    let (start, kept) = (place(places, first), kept(places, first));
    let placed = start.slot < slots;
    let run = Run {
        key_head: CUBE_POS / parts % sizes.heads.key_heads,
        first_row: CUBE_POS % parts * comptime!(sizes.rows()),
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
    if comptime!(sizes.phase != Phase::Finish) {
        load_rows(&*memory, &run, 0usize, &mut state, sizes);
    }
    prefetch_weights::<F>(taps, rate, bias, gain, &*window, &run, sizes);
    await_inputs();
    let mut results = Shared::<[f32]>::new_slice(comptime!(sizes.tokens * rows));
    let rounds = comptime!(rows.div_ceil(sizes.threads));
    let mut gains = Array::<f32>::new(rounds);
    let mut gates = Array::<f32>::new(comptime!(rounds * sizes.tokens));
    #[unroll]
    for round in 0..rounds {
        let row = min(thread + comptime!(round * sizes.threads), rows - 1);
        gains[round] = gain[row % width];
        #[unroll]
        for t in 0..sizes.tokens {
            let at = (first + min(run.count - 1, t)) * all_rows + row_at(row, &run, sizes);
            gates[comptime!(round * sizes.tokens + t)] = f32::cast_from(z[at]);
            if comptime!(sizes.phase == Phase::Finish) {
                if thread + comptime!(round * sizes.threads) < rows {
                    results[comptime!(t * rows) + row] = f32::cast_from(out[at]);
                }
            }
        }
    }
    // Each token's decay and β for each value head.
    let mut steps = Shared::<[Vector<f32, Const<2>>]>::new_slice(comptime!(sizes.tokens * sizes.share()));
    let count = run.count * comptime!(if sizes.phase == Phase::Finish { 0 } else { sizes.share() });
    // The last threads have the least to convolve.
    for at in range_stepped(comptime!(sizes.threads - 1) - thread, count, sizes.threads) {
        let head = head_of(at % comptime!(sizes.share()) * width, run.key_head, sizes);
        let (log_decay, beta) =
            gates_of::<F>(a, b, rate, bias, first + at / comptime!(sizes.share()), head, sizes.heads);
        let mut step = Vector::<f32, Const<2>>::new(log_decay.exp());
        step.insert(1usize, beta);
        steps[at] = step;
    }
    let mut mixed = Shared::<[f32]>::new_aligned_slice(comptime!(sizes.tokens * sizes.channels()), 32usize);
    convolve::<F>(qkv, taps, window, &run, &mut mixed, sizes);
    sync_cube();

    #[unroll]
    for batch in
        0..comptime!(if sizes.phase == Phase::Finish { 0 } else { rows.div_ceil(sizes.batch() * sizes.teams()) })
    {
        if comptime!(batch > 0) {
            load_rows(&*memory, &run, batch, &mut state, sizes);
        }
        for t in 0..run.count {
            advance::<F>(&mut state, &mixed, &steps, &mut results, run.first_row, t, batch, sizes);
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
                let mut value = results[start + row];
                if comptime!(sizes.phase != Phase::Rule) {
                    let mut squares = 0.0f32;
                    #[unroll]
                    for i in 0..comptime!(width / team) {
                        let other = results[start + row / width * width + thread % team + comptime!(i * team)];
                        squares = fma(other, other, squares);
                    }
                    let factor = 1.0 / (team_sum(squares, team) / comptime!(width as f32) + epsilon).sqrt();
                    let (normed, gate) =
                        (round::<F>(value * factor * gains[nth]), gates[comptime!(nth * sizes.tokens + t)]);
                    value = select(placed && run.count > t, normed * gate / (1.0 + (-gate).exp()), 0.0f32);
                }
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

/// The number among all channels of one of the workgroup's.
#[cube]
fn channel_at(own: usize, run: &Run, #[comptime] sizes: Sizes) -> usize {
    let (key, keys) = (comptime!(sizes.key()), comptime!(sizes.heads.key_heads * sizes.key()));
    let of_value = 2 * keys + row_at(max(own, 2 * key) - 2 * key, run, sizes);
    select(own < 2 * key, own / key * keys + run.key_head * key + own % key, of_value)
}

/// Prefetches the small weights and the window, which a whole step has passed through the cache since.
#[cube]
fn prefetch_weights<F: Float>(
    taps: &[f32],
    rate: &[f32],
    bias: &[f32],
    gain: &[f32],
    window: &[F],
    run: &Run,
    #[comptime] sizes: Sizes,
) {
    let (thread, all) = (UNIT_POS as usize, comptime!(sizes.heads.row() * CHUNK));
    let channel = channel_at(thread % comptime!(sizes.channels()), run, sizes);
    #[unroll]
    for j in 0..comptime!(sizes.window + 1) {
        prefetch(taps, j * all + channel);
        if comptime!(j < sizes.window) {
            prefetch(window, (select(run.resumes, run.slot, 0usize) * sizes.window + j) * all + channel);
        }
    }
    prefetch(rate, thread % sizes.heads.heads);
    prefetch(bias, thread % sizes.heads.heads);
    prefetch(gain, thread % sizes.heads.width);
}

/// The convolution and SiLU of the workgroup's channels, rounded, into `mixed` as `[token, channel]`.
#[cube]
fn convolve<F: Float>(
    qkv: &[F],
    taps: &[f32],
    window: &mut [F],
    run: &Run,
    mixed: &mut Shared<[f32]>,
    #[comptime] sizes: Sizes,
) {
    let (key, all, kept) = (comptime!(sizes.key()), comptime!(sizes.heads.row() * CHUNK), comptime!(sizes.window));
    let channels = comptime!(if sizes.phase == Phase::Finish { 2 * key } else { sizes.channels() });
    for own in range_stepped(UNIT_POS as usize, channels, sizes.threads) {
        let channel = channel_at(own, run, sizes);
        let mut weights = Array::<f32>::new(comptime!(kept + 1));
        let mut inputs = Array::<f32>::new(sizes.tokens);
        // The inputs before the next token, oldest first.
        let mut last = Array::<f32>::new(kept);
        #[unroll]
        for j in 0..comptime!(kept + 1) {
            weights[j] = taps[j * all + channel];
        }
        #[unroll]
        for t in 0..sizes.tokens {
            inputs[t] = f32::cast_from(qkv[(run.first + min(run.count - 1, t)) * all + channel]);
        }
        #[unroll]
        for j in 0..kept {
            let before = window[(select(run.resumes, run.slot, 0usize) * kept + j) * all + channel];
            last[j] = select(run.resumes, f32::cast_from(before), 0.0f32);
        }
        #[unroll]
        for t in 0..sizes.tokens {
            if run.count > t {
                let mut sum = inputs[t] * weights[kept];
                #[unroll]
                for j in 0..kept {
                    sum += last[j] * weights[j];
                    last[j] = if comptime!(j + 1 < kept) { last[comptime!((j + 1).min(kept - 1))] } else { inputs[t] };
                }
                mixed[comptime!(t * sizes.channels()) + own] = round::<F>(sum / (1.0 + (-sum).exp()));
            }
        }
        if run.writes && own >= comptime!(if sizes.phase == Phase::Rule { 2 * key } else { 0 }) {
            #[unroll]
            for j in 0..kept {
                window[(run.slot * kept + j) * all + channel] = F::cast_from(last[j]);
            }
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
    first_row: usize,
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
        let step = steps[t * comptime!(sizes.share()) + (first_row + row) / sizes.heads.width];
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

//! The sequential part of the [chunked](super::chunked) delta rule on matrix cores, for relaxed BF16.
//!
//! A plane holds 16 rows of a head's state as F32 result fragments, for the whole run. Each product takes them rounded
//! to BF16, as it does a span's updates and its two small matrices.

use cubecl::prelude::*;

use super::spans::{FACTORS, RECORD, WEIGHTS};
use super::{Heads, Operands, query_at, value_at};
use crate::extension::{DELTA_CHUNK as SPAN, Delta};
use crate::gpu::cores::{Cores, SIDE, fragment};
use crate::gpu::hardware::Hardware;
use crate::gpu::launch::{CHUNK, Chunk, Words, addresses, buffer, client, element, grid, planes};
use crate::gpu::places::{entry, place};
use crate::gpu::staging::{commit, copy, wait};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    heads: Heads,
    cores: Cores,
    plane: usize,
    planes: usize,
    /// Spans that shared memory holds. With more than one, they arrive by asynchronous copies.
    stages: usize,
}

impl Plan {
    /// `None` unless the device has matrix cores, and keys are whole fragments.
    pub fn new(heads: Heads, hardware: &Hardware) -> Option<Self> {
        let planes = 1 << (heads.width / SIDE).trailing_zeros().min(2);
        let stages = if hardware.copies && hardware.is_roomy() { 4 } else { 1 };
        let plan = Self { heads, cores: hardware.cores, plane: hardware.plane, planes, stages };
        (hardware.cores != Cores::Plain && heads.chunks.is_multiple_of(2)).then_some(plan)
    }

    /// Chunks that a token has in a stage: its query, its key, and the workgroup's part of its value.
    fn chunks(&self) -> usize {
        2 * self.heads.chunks + 2 * self.planes
    }

    /// Chunks from one token to the next. An odd number puts them in different banks.
    fn pitch(&self) -> usize {
        self.chunks() + 1
    }
}

pub fn launch(operands: &Operands, records: &burn_cubecl::tensor::CubeTensor, call: Delta, plan: Plan) {
    let Operands { qkv, state, places, out, .. } = operands;
    let workgroups = call.pass.runs * plan.heads.heads * plan.heads.width / SIDE / plan.planes;
    // SAFETY: each workgroup is checked against their number and each slot against the state. Tokens past the end of a
    // run are clamped for reading and skipped for writing.
    unsafe {
        delta_scan_matrix::launch_unchecked(
            &client(qkv),
            grid(workgroups),
            planes(plan.plane, plan.planes),
            addresses([qkv, *state, records]),
            buffer(qkv),
            buffer(records),
            buffer(places),
            buffer(state),
            buffer(out),
            call.pass.first_run(),
            workgroups,
            call.state[0],
            plan,
            element(qkv.dtype),
        );
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn delta_scan_matrix<F: Float>(
    qkv: &[Chunk<F>],
    records: &[Words],
    places: &[i32],
    state: &mut [f32],
    out: &mut [F],
    first_run: usize,
    workgroups: usize,
    slots: usize,
    #[comptime] plan: Plan,
    #[define(F)] _dtype: ElemType,
) {
    if CUBE_POS >= workgroups {
        terminate!();
    }
    let (sizes, cores, pitch) = (comptime!(plan.heads), comptime!(plan.cores), comptime!(plan.pitch()));
    let (rows, key, sums) =
        (comptime!(sizes.heads * sizes.width), comptime!(sizes.chunks * CHUNK), comptime!(cores.sums()));
    let own_rows = comptime!(plan.planes * SIDE);
    let (first_row, start) =
        (CUBE_POS * own_rows % rows, entry(places, first_run + CUBE_POS / comptime!(rows / own_rows)));
    let run = place(places, start);
    let (placed, offset) = (run.slot < slots, UNIT_POS_Y as usize * SIDE);
    let (fragments, held) = (comptime!(key / SIDE), (run.slot * rows + first_row + offset) * key);

    let mut s = zeros(comptime!(fragments * sums));
    if placed && run.position > 0 {
        #[unroll]
        for i in 0..comptime!(fragments * sums) {
            let (row, column) = fragment::position::<F>(comptime!(i % sums), cores);
            s[i] = state[held + row * key + comptime!(i / sums * SIDE) + column];
        }
    }

    let mut inputs = Shared::<[Chunk<F>]>::new_slice(comptime!(plan.stages * SPAN * pitch));
    let mut noted = Shared::<[Words]>::new_slice(comptime!(plan.stages * SPAN * RECORD / 4));
    let (spans, ahead) = (run.length.div_ceil(SPAN), comptime!(plan.stages - 1));
    for requested in 0..spans + ahead {
        if comptime!(ahead > 0) {
            wait(comptime!(ahead.max(1) - 1));
        }
        // After this, the last span's stage is free, and any copies for this one have landed.
        sync_cube();
        if requested < spans {
            let (done, stage) = (requested * SPAN, requested % plan.stages);
            let count = min(run.length - done, SPAN);
            request::<F>(qkv, records, start + done, count, first_row, stage, &mut inputs, &mut noted, plan);
        }
        if comptime!(ahead > 0) {
            commit();
        } else {
            sync_cube();
        }
        if requested >= ahead {
            let done = (requested - ahead) * SPAN;
            let (stage, count) = ((requested - ahead) % plan.stages, min(run.length - done, SPAN));
            let results = advance::<F>(&mut s, &inputs, &noted, stage, count, plan);
            #[unroll]
            for i in 0..sums {
                let (row, t) = fragment::position::<F>(i, cores);
                if t < count {
                    out[(start + done + t) * rows + first_row + offset + row] =
                        F::cast_from(select(placed, results[i], 0.0f32));
                }
            }
        }
    }

    if placed {
        #[unroll]
        for i in 0..comptime!(fragments * sums) {
            let (row, column) = fragment::position::<F>(comptime!(i % sums), cores);
            state[held + row * key + comptime!(i / sums * SIDE) + column] = s[i];
        }
    }
}

#[cube]
fn zeros(#[comptime] count: usize) -> Array<f32> {
    let mut all = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        all[i] = 0.0;
    }
    all
}

/// This thread's share of staging `count` tokens from `first` on. Later rows repeat the last token.
#[cube]
fn request<F: Float>(
    qkv: &[Chunk<F>],
    records: &[Words],
    first: usize,
    count: usize,
    first_row: usize,
    stage: usize,
    inputs: &mut Shared<[Chunk<F>]>,
    noted: &mut Shared<[Words]>,
    #[comptime] plan: Plan,
) {
    let (sizes, asynchronous) = (comptime!(plan.heads), comptime!(plan.stages > 1));
    // Each token has a team of threads.
    let team = comptime!(plan.planes * plan.plane / SPAN);
    let (t, lane, head) = (UNIT_POS as usize / team, UNIT_POS as usize % team, first_row / sizes.width);
    let token = first + min(t, count - 1);
    let (query, to) = (query_at(token, head, sizes), (stage * SPAN + t) * comptime!(plan.pitch()));
    let value = value_at(token, head, first_row % sizes.width, sizes) / CHUNK;
    #[unroll]
    for part in 0..3usize {
        let length = comptime!(if part < 2 { sizes.chunks } else { 2 * plan.planes });
        let from = if comptime!(part < 2) { query + comptime!(part * sizes.key_heads * sizes.chunks) } else { value };
        #[unroll]
        for round in 0..comptime!(length.div_ceil(team)) {
            let chunk = lane + comptime!(round * team);
            if chunk < length {
                copy::<F, Const<CHUNK>>(
                    qkv,
                    from + chunk,
                    inputs,
                    to + comptime!(part * sizes.chunks) + chunk,
                    asynchronous,
                );
            }
        }
    }
    let vectors = comptime!(RECORD / 4);
    #[unroll]
    for round in 0..comptime!(vectors.div_ceil(team)) {
        let at = lane + comptime!(round * team);
        if at < vectors {
            let from = (token * sizes.heads + head) * vectors + at;
            copy::<f32, Const<4>>(records, from, noted, (stage * SPAN + t) * vectors + at, asynchronous);
        }
    }
}

/// One of a span's two small matrices as an operand. Its rows start `column` values into the tokens' records.
#[cube]
fn small_matrix<F: Float>(
    noted: &Shared<[Words]>,
    stage: usize,
    #[comptime] column: usize,
    #[comptime] cores: Cores,
) -> Array<u32> {
    let pairs = noted.as_slice().with_vector_size::<Const<2>>();
    let mut out = Array::<u32>::new(comptime!(cores.words()));
    #[unroll]
    for i in 0..comptime!(cores.words()) {
        let row = stage * SPAN + fragment::row(comptime!(i / cores.run()), cores);
        let pair = pairs[(row * RECORD + column + fragment::column(comptime!(i % cores.run()), cores)) / 2];
        out[i] = u32::reinterpret(Vector::<F, Const<2>>::cast_from(pair));
    }
    out
}

/// Takes this plane's rows of the state through a staged span of `count` tokens. Returns its results, as a fragment of
/// rows by tokens.
#[cube]
fn advance<F: Float>(
    s: &mut Array<f32>,
    inputs: &Shared<[Chunk<F>]>,
    noted: &Shared<[Words]>,
    stage: usize,
    count: usize,
    #[comptime] plan: Plan,
) -> Array<f32> {
    let (cores, pitch, chunks) = (comptime!(plan.cores), comptime!(plan.pitch()), comptime!(plan.heads.chunks));
    let (sums, queries) = (comptime!(cores.sums()), stage * comptime!(SPAN * pitch));
    let mut sk = zeros(sums);
    let mut results = zeros(sums);
    #[unroll]
    for j in 0..comptime!(chunks / 2) {
        let rounded = fragment::of_sums::<F>(&*s, comptime!(j * sums), cores);
        let k = fragment::read::<F>(inputs, queries + comptime!(chunks + 2 * j), pitch, false, cores);
        let q = fragment::read::<F>(inputs, queries + comptime!(2 * j), pitch, false, cores);
        fragment::multiply::<F>(&rounded, &k, &mut sk, comptime!([0, 0, 0]), cores);
        fragment::multiply::<F>(&rounded, &q, &mut results, comptime!([0, 0, 0]), cores);
    }

    let elements = inputs.as_slice().with_vector_size::<Const<1>>();
    let values = (queries + comptime!(2 * chunks)) * CHUNK + UNIT_POS_Y as usize * SIDE;
    let mut fading = Array::<f32>::new(sums);
    #[unroll]
    for i in 0..sums {
        let (row, t) = fragment::position::<F>(i, cores);
        let factors = noted[((stage * SPAN + t) * RECORD + FACTORS) / 4];
        let value = f32::cast_from(elements[values + t * comptime!(pitch * CHUNK) + row].extract(0usize));
        sk[i] = value - factors.extract(0usize) * sk[i];
        results[i] *= factors.extract(1usize);
        fading[i] = select(t < count, factors.extract(2usize), 0.0f32);
    }
    let mut deltas = zeros(sums);
    let inverse = small_matrix::<F>(noted, stage, 0usize, cores);
    fragment::multiply::<F>(
        &fragment::of_sums::<F>(&sk, 0usize, cores),
        &inverse,
        &mut deltas,
        comptime!([0, 0, 0]),
        cores,
    );
    let weights = small_matrix::<F>(noted, stage, WEIGHTS, cores);
    fragment::multiply::<F>(
        &fragment::of_sums::<F>(&deltas, 0usize, cores),
        &weights,
        &mut results,
        comptime!([0, 0, 0]),
        cores,
    );

    #[unroll]
    for i in 0..sums {
        deltas[i] *= fading[i];
    }
    let faded = fragment::of_sums::<F>(&deltas, 0usize, cores);
    let decay = noted[(stage * SPAN * RECORD + FACTORS) / 4].extract(3usize);
    #[unroll]
    for j in 0..comptime!(chunks / 2) {
        #[unroll]
        for i in comptime!(j * sums)..comptime!((j + 1) * sums) {
            s[i] *= decay;
        }
        let k = fragment::read::<F>(inputs, queries + comptime!(chunks + 2 * j), pitch, true, cores);
        fragment::multiply::<F>(&faded, &k, s, comptime!([0, 0, j * sums]), cores);
    }
    results
}

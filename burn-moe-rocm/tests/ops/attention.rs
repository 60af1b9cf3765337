use std::collections::HashMap;

use burn::tensor::DType::{self, BF16, F16, F32};
use burn_moe_rocm::{Cache, CacheType, PageTable, Place, PlaceTable, Places, Rotary};

use crate::reference::{dot, rms_norm, round, softmax};
use crate::support::{On, Random, prompt, values};

pub struct Case {
    pub heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub pairs: usize,
    pub context: usize,
    pub dtype: DType,
}

/// How a cache of two sequences holds its rows.
#[derive(Clone, Copy, Default)]
pub struct Storage {
    pub page_size: Option<usize>,
    pub held_as: Option<CacheType>,
}

impl Storage {
    fn cache(self, on: &On, [heads, context, width]: [usize; 3], dtype: DType) -> Cache {
        let rows = self.page_size.unwrap_or(context);
        let held_as = self.held_as.unwrap_or(CacheType::Float(dtype));
        Cache::of_type([2 * context.div_ceil(rows), heads, rows, width], held_as, &on.device)
    }

    /// Pages go to the two sequences in turn, from the end of the pool. Any other slot is scratch.
    fn places(self, on: &On, pass: &[(usize, usize)], context: usize) -> Places {
        let Some(page_size) = self.page_size else { return on.places(pass) };
        let pages = 2 * context.div_ceil(page_size);
        let mut table = PageTable::new(pages, page_size, context).unwrap();
        (0..pages as u32).rev().for_each(|page| table.pages_mut(page as usize % 2).push(page));
        let place = |&(slot, position)| if slot < 2 { Place::new(slot, position) } else { Place::SCRATCH };
        PlaceTable::new(&pass.iter().map(place).collect::<Vec<_>>(), Some(&table)).unwrap().upload(&on.device)
    }

    /// What a row reads back as. Q8_0 is as GGML defines it.
    fn stored(self, row: &[f64]) -> Vec<f64> {
        let quantised = |block: &[f64]| {
            let scale = q8_0_scale(block);
            block.iter().map(|value| (value / scale).round() * round(scale, F16)).collect::<Vec<_>>()
        };
        match self.held_as {
            Some(CacheType::Q8_0) => row.chunks(32).flat_map(quantised).collect(),
            Some(other) => row.iter().map(|&value| round(value, other.dtype())).collect(),
            None => row.to_vec(),
        }
    }
}

/// Zeroes the values of a Q8_0 block that lie halfway between two codes, and so may take either.
fn remove_ties(block: &mut [f64]) {
    let scale = q8_0_scale(block);
    block
        .iter_mut()
        .filter(|value| ((**value / scale).abs().fract() - 0.5).abs() < 1e-4)
        .for_each(|value| *value = 0.0);
}

fn q8_0_scale(block: &[f64]) -> f64 {
    block.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0
}

pub fn check(on: &On, case: Case, passes: &[Vec<(usize, usize)>]) {
    check_stored(on, case, Storage::default(), passes);
}

/// Feeds `passes` of (slot, position) to a cache of two slots, and checks each one's output. The second
/// pass normalises its heads.
pub fn check_stored(on: &On, case: Case, storage: Storage, passes: &[Vec<(usize, usize)>]) {
    let Case { heads, kv_heads, width, pairs, context, dtype } = case;
    let frequencies: Vec<f32> = (0..pairs).map(|i| 0.75f32.powi(i as i32)).collect();
    let rotate = |head: &[f64], position: usize| {
        let mut turned = head.to_vec();
        for (i, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            turned[i] = round(head[i] * cos - head[i + pairs] * sin, dtype);
            turned[i + pairs] = round(head[i + pairs] * cos + head[i] * sin, dtype);
        }
        turned
    };
    let (mut cache, rotary) =
        (storage.cache(on, [2 * kv_heads, context, width], dtype), Rotary::new(&frequencies, 1.0, context, &on.device));
    let (mut random, mut written) = (Random::new(17), HashMap::new());

    for (index, pass) in passes.iter().enumerate() {
        let mut inputs = [heads, kv_heads, kv_heads].map(|heads| random.floats(pass.len() * heads * width, 1.5, dtype));
        if storage.held_as == Some(CacheType::Q8_0) {
            inputs[2].chunks_mut(width).flat_map(|row| row.chunks_mut(32)).for_each(remove_ties);
        }
        let (gains, [mut q, mut k, v]) = ([(); 2].map(|()| random.floats(width, 1.5, F32)), inputs.clone());
        if index == 1 {
            for (x, gain) in [&mut q, &mut k].into_iter().zip(&gains) {
                *x = x.chunks(width).flat_map(|head| rms_norm(head, gain, 0.125, dtype)).collect();
            }
        }
        for (row, (k, v)) in k.chunks(width).zip(v.chunks(width)).enumerate() {
            let (slot, position) = pass[row / kv_heads];
            written.insert((slot, row % kv_heads, position), (storage.stored(&rotate(k, position)), storage.stored(v)));
        }
        let mut expected = Vec::new();
        for (row, q) in q.chunks(width).enumerate() {
            let ((slot, position), shared) = (pass[row / heads], row % heads / (heads / kv_heads));
            let seen = if slot < 2 && position < context { position + 1 } else { 0 };
            let (q, past) = (rotate(q, position), (0..seen).map(|earlier| &written[&(slot, shared, earlier)]));
            let past: Vec<_> = past.collect();
            let shares = softmax(&past.iter().map(|(k, _)| dot(&q, k) * 0.25).collect::<Vec<_>>());
            expected
                .extend((0..width).map(|i| past.iter().zip(&shares).map(|((_, v), share)| v[i] * share).sum::<f64>()));
        }

        let qkv = inputs.map(|x| on.tensor(&x, [pass.len(), x.len() / pass.len() / width, width], dtype));
        let (places, gains) = (storage.places(on, pass, context), gains.map(|gain| on.tensor(&gain, [width], F32)));
        let found = match index {
            1 => on.ops.normed_attention(qkv, (gains, 0.125), &mut cache, &places, &rotary, 0.25),
            _ => on.ops.attention(qkv, &mut cache, &places, &rotary, 0.25),
        };
        on.assert_close(found.unwrap(), &expected, &format!("width {width}, {} tokens", pass.len()));
    }
}

fn two_sequences_share_passes(on: &On) {
    let passes = [[prompt(1, 0..19), prompt(0, 0..3)].concat(), vec![(0, 3), (1, 19)], prompt(0, 2..6)];
    check(on, Case { heads: 4, kv_heads: 2, width: 64, pairs: 32, context: 20, dtype: F32 }, &passes);
    check(on, Case { heads: 8, kv_heads: 1, width: 128, pairs: 64, context: 24, dtype: BF16 }, &passes);
    check(on, Case { heads: 3, kv_heads: 1, width: 256, pairs: 32, context: 24, dtype: F16 }, &passes);
    check(on, Case { heads: 2, kv_heads: 2, width: 8, pairs: 3, context: 24, dtype: F32 }, &passes);
    check(on, Case { heads: 2, kv_heads: 1, width: 96, pairs: 48, context: 24, dtype: BF16 }, &passes);
}

fn pages_may_lie_anywhere_and_hold_any_type(on: &On) {
    let passes = [[prompt(1, 0..19), prompt(0, 0..3)].concat(), vec![(0, 3), (2, 0), (1, 19)], prompt(1, 20..26)];
    let q8_0 = Some(CacheType::Q8_0);
    let cases = [
        (64, F32, None),
        (64, on.half(), None),
        (64, F32, Some(CacheType::Float(F16))),
        (64, on.half(), Some(CacheType::Float(F32))),
        // Five blocks, whose scales take two vectors; and a short block.
        (160, on.half(), q8_0),
        (40, F32, q8_0),
    ];
    for (width, dtype, held_as) in cases {
        let case = Case { heads: 4, kv_heads: 2, width, pairs: 16, context: 25, dtype };
        check_stored(on, case, Storage { page_size: Some(8), held_as }, &passes);
    }
}

fn a_long_context_is_split_and_merged(on: &On) {
    let passes = [prompt(0, 0..300), vec![(0, 300), (1, 0)]];
    for dtype in [F32, BF16] {
        check(on, Case { heads: 2, kv_heads: 1, width: 32, pairs: 16, context: 1024, dtype }, &passes);
    }
}

fn a_place_outside_the_cache_writes_and_reads_nothing(on: &On) {
    // Position 20 of slot 0 would be the first of the next head.
    let passes = [prompt(0, 0..19), vec![(2, 0), (usize::MAX, 0), (0, 19), (0, 20)], vec![(0, 19)]];
    for dtype in [F32, BF16] {
        check(on, Case { heads: 4, kv_heads: 2, width: 64, pairs: 32, context: 20, dtype }, &passes);
    }
}

fn latent_attention_matches(on: &On) {
    let passes = [[prompt(1, 0..19), prompt(0, 0..3)].concat(), vec![(0, 3), (2, 0), (1, 19)]];
    let paged = Storage { page_size: Some(4), held_as: None };
    let cases = [
        (2, 512, 64, 512, BF16, paged),
        (3, 32, 16, 20, F32, Storage::default()),
        (3, 32, 16, 20, F32, Storage { held_as: Some(CacheType::Q8_0), ..paged }),
        (2, 512, 64, 20, F32, paged),
    ];
    cases.into_iter().for_each(|case| check_latent(on, case, &passes));
}

/// Against the form that latent attention is defined by: one key head, whose value is the start of its key. The
/// second pass normalises that start.
pub fn check_latent(on: &On, case: (usize, usize, usize, usize, DType, Storage), passes: &[Vec<(usize, usize)>]) {
    let (heads, latent, rotated, context, dtype, storage) = case;
    let frequencies: Vec<f32> = (0..rotated / 2).map(|i| 0.75f32.powi(i as i32)).collect();
    let join = |plain: &[f64], pairs: &[f64], position: usize| {
        let turn = |(pair, frequency): (&[f64], &f32)| {
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            [pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin].map(|value| round(1.25 * value, dtype))
        };
        plain.iter().copied().chain(pairs.chunks(2).zip(&frequencies).flat_map(turn)).collect::<Vec<_>>()
    };
    let mut cache = storage.cache(on, [1, context, latent + rotated], dtype);
    let (rotary, mut random, mut written) =
        (Rotary::new(&frequencies, 1.25, context, &on.device), Random::new(24), [vec![], vec![], vec![]]);
    for (index, pass) in passes.iter().enumerate() {
        let [q, key] = [heads, 1]
            .map(|heads| [latent, rotated].map(|width| random.floats(pass.len() * heads * width, 1.0, dtype)));
        let gain = (index == 1).then(|| random.floats(latent, 1.5, F32));
        let mut k = key.clone();
        if let Some(gain) = &gain {
            k[0] = k[0].chunks(latent).flat_map(|row| rms_norm(row, gain, 0.125, dtype)).collect();
        }
        let mut expected = Vec::new();
        for (token, &(slot, position)) in pass.iter().enumerate() {
            let row = |parts: &[Vec<f64>; 2], row: usize| {
                join(&parts[0][row * latent..][..latent], &parts[1][row * rotated..][..rotated], position)
            };
            written[slot].extend((slot < 2).then(|| storage.stored(&row(&k, token))));
            for query in (0..heads).map(|head| row(&q, token * heads + head)) {
                let shares = softmax(&written[slot].iter().map(|key| dot(&query, key) * 0.25).collect::<Vec<_>>());
                expected.extend(
                    (0..latent)
                        .map(|i| written[slot].iter().zip(&shares).map(|(key, share)| key[i] * share).sum::<f64>()),
                );
            }
        }
        let upload = |[plain, pairs]: &[Vec<f64>; 2], heads| {
            [
                on.tensor(plain, [pass.len(), heads, latent], dtype),
                on.tensor(pairs, [pass.len(), heads, rotated], dtype),
            ]
        };
        let (q, key, places) = (upload(&q, heads), upload(&key, 1), storage.places(on, pass, context));
        let found = match gain.map(|gain| (on.tensor(&gain, [latent], F32), 0.125)) {
            Some(norm) => on.ops.normed_latent_attention([q, key], norm, &mut cache, &places, &rotary, 0.25),
            None => on.ops.latent_attention(q, key, &mut cache, &places, &rotary, 0.25),
        };
        on.assert_close(found.unwrap(), &expected, &format!("latent {latent}, {} tokens", pass.len()));
    }
}

fn heads_are_split_one_by_one(on: &On) {
    for widths @ [first, second] in [[16, 8], [3, 5]] {
        let x = Random::new(25).floats(2 * 3 * (first + second), 1.0, BF16);
        let [left, right] = on.ops.split_heads(on.tensor(&x, [2, 3 * (first + second)], BF16), widths).unwrap();
        assert_eq!([left.dims(), right.dims()], [[2, 3, first], [2, 3, second]]);
        let (lefts, rights): (Vec<_>, Vec<_>) = x.chunks(first + second).map(|head| head.split_at(first)).unzip();
        assert_eq!([values(left), values(right)], [lefts.concat(), rights.concat()]);
        let (flat, right) = on.ops.split_heads_flat(on.tensor(&x, [2, 3 * (first + second)], BF16), widths).unwrap();
        assert_eq!((flat.dims(), right.dims()), ([6, first], [2, 3, second]));
        assert_eq!([values(flat), values(right)], [lefts.concat(), rights.concat()]);
    }
}

tests!(unscheduled for
    two_sequences_share_passes,
    pages_may_lie_anywhere_and_hold_any_type,
    a_long_context_is_split_and_merged,
    a_place_outside_the_cache_writes_and_reads_nothing,
    latent_attention_matches,
    heads_are_split_one_by_one,
);

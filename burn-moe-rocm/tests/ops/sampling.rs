//! Sampling, against its definition in F64 and against the host's own draws.

use burn::tensor::DType::F32;
use burn_moe_rocm::{Draw, Draws};

use crate::support::{On, Random, integers};

const HISTORY: [u32; 9] = [3, 5, 1, 3, 5, 2, 2, 9999, 3];
/// It ends within the second workgroup's range.
const MASK: [u32; 70] = [0x8000_03c1; 70];

fn draw(change: impl FnOnce(&mut Draw<'static>)) -> Draw<'static> {
    let mut draw = Draw::default();
    draw.temperature = 1.0;
    draw.history = &HISTORY;
    draw.prompt_length = 3;
    change(&mut draw);
    draw
}

/// Each filter and penalty alone, and then some together.
fn settings() -> Vec<Draw<'static>> {
    vec![
        draw(|it| it.temperature = 0.0),
        draw(|it| it.temperature = 2.5),
        draw(|it| it.top_k = 3),
        draw(|it| it.top_p = 0.7),
        draw(|it| it.top_p = 0.0),
        draw(|it| it.min_p = 0.3),
        draw(|it| it.repetition_penalty = 3.0),
        draw(|it| it.presence_penalty = 1.5),
        draw(|it| it.frequency_penalty = 0.8),
        draw(|it| it.suppress_tokens = &[1, 3, 99_999]),
        draw(|it| it.no_repeat_ngram_size = 2),
        draw(|it| (it.top_k, it.top_p, it.presence_penalty) = (5, 0.8, 1.5)),
        draw(|it| (it.top_k, it.min_p, it.temperature) = (300, 0.01, 0.6)),
        draw(|it| (it.logit_bias, it.repetition_penalty) = (&[(2, 9.0), (2, 3.0), (1, -2.5), (2400, 15.0)], 2.0)),
        draw(|it| (it.mask, it.top_k) = (&[0b11_1010_0101], 3)),
        draw(|it| (it.mask, it.temperature) = (&MASK, 4.0)),
    ]
}

/// The probability of each token, step by step as the documentation says.
fn distribution(draw: &Draw, logits: &[f64]) -> Vec<f64> {
    let score = |(id, &logit): (u32, &f64)| {
        let penalty = if draw.history.contains(&id) { f64::from(draw.repetition_penalty) } else { 1.0 };
        let count = draw.history[draw.prompt_length..].iter().filter(|&&drawn| drawn == id).count() as f64;
        let taken = f64::from(draw.presence_penalty) * count.min(1.0) + f64::from(draw.frequency_penalty) * count;
        let extended = [draw.history, &[id]].concat();
        let size = draw.no_repeat_ngram_size;
        let repeats = size > 0 && draw.history.windows(size).any(|ngram| extended.ends_with(ngram));
        let is_masked = !draw.mask.is_empty() && draw.mask[0] & (1 << id) == 0;
        let logit = logit + draw.logit_bias.iter().rfind(|bias| bias.0 == id).map_or(0.0, |bias| f64::from(bias.1));
        match logit {
            _ if is_masked || repeats || draw.suppress_tokens.contains(&id) => f64::NEG_INFINITY,
            0.0.. => logit / penalty - taken,
            _ => logit * penalty - taken,
        }
    };
    let scores: Vec<f64> = (0..).zip(logits).map(score).collect();
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order.truncate(if draw.temperature == 0.0 {
        1
    } else if draw.top_k == 0 {
        usize::MAX
    } else {
        draw.top_k
    });
    let weight = |id: usize| ((scores[id] - scores[order[0]]) / f64::from(draw.temperature).max(1e-9)).exp();
    let all: f64 = order.iter().map(|&id| weight(id)).sum();
    let (mut weights, mut before) = (vec![0.0; scores.len()], 0.0);
    for &id in &order {
        if (before == 0.0 || before < f64::from(draw.top_p) * all) && weight(id) >= f64::from(draw.min_p) {
            weights[id] = weight(id);
        }
        before += weight(id);
    }
    weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect()
}

fn draws_follow_the_distribution_of_each_filter_and_penalty(on: &On) {
    // With ties where top-k cuts.
    let logits = [0.5, 2.0, -0.5, 1.5, 1.0, 1.0, f64::NEG_INFINITY, -1.0, 1.0, 0.25];
    // An interpreted device has time for few rows, which still show a token that is not allowed.
    let rows = if std::env::var_os("AMD_INTERPRETER_TARGET").is_some() { 4 } else { 20_000 };
    for setting in settings() {
        let mut draws = vec![setting; rows];
        for (row, draw) in draws.iter_mut().enumerate() {
            // Neighbouring seeds and positions must not be alike.
            (draw.seed, draw.position) = (row as u64 / 100, row as u32 % 100);
        }
        let batch = on.tensor(&logits.repeat(rows), [rows, logits.len()], F32);
        let ids = integers(on.ops.sample(batch, &mut Draws::new(&draws, 1, &on.device)).unwrap());
        for (id, share) in distribution(&setting, &logits).into_iter().enumerate() {
            let count = ids.iter().filter(|&&drawn| drawn == id as i64).count() as f64;
            let deviation = (rows as f64 * share * (1.0 - share)).sqrt();
            assert!(
                (count - rows as f64 * share).abs() <= 4.5 * deviation,
                "{setting:?}: {count} of {id}, not {share}"
            );
        }
    }
}

/// Half-precision logits have many ties. The vocabulary is odd, and spans several workgroups and all their threads.
fn queued_steps_of_mixed_rows_draw_what_the_host_does(on: &On) {
    let (width, steps) = if std::env::var_os("AMD_INTERPRETER_TARGET").is_some() { (2501, 2) } else { (70_001, 6) };
    let mut draws = settings();
    for (row, draw) in draws.iter_mut().enumerate() {
        (draw.seed, draw.position) = (u64::MAX - row as u64, 9);
    }
    let mut logits = Random::new(31).floats(draws.len() * width, 4.0, on.half());
    // Tokens of the history lead, so that the penalties matter at every step.
    logits.chunks_mut(width).for_each(|row| row[1..6].copy_from_slice(&[14.0, 13.0, 14.5, 12.0, 13.5]));
    // But these rows are flat, so that their filters cut among many ties.
    for row in [2, 3, 12] {
        logits[row * width..][1..6].fill(0.0);
    }
    let batch = on.tensor(&logits, [draws.len(), width], on.half());
    let mut uploaded = Draws::new(&draws, steps, &on.device);
    let queued: Vec<_> = (0..steps).map(|_| on.ops.sample(batch.clone(), &mut uploaded).unwrap()).collect();
    assert!(on.ops.sample(batch, &mut uploaded).unwrap_err().to_string().contains("steps"));
    let found: Vec<Vec<i64>> = queued.into_iter().map(integers).collect();

    for (row, (draw, logits)) in draws.iter().zip(logits.chunks(width)).enumerate() {
        let logits: Vec<f32> = logits.iter().map(|&logit| logit as f32).collect();
        let mut history = HISTORY.to_vec();
        for (step, found) in found.iter().enumerate() {
            let mut next: Draw = *draw;
            (next.history, next.position) = (&history, 9 + step as u32);
            let expected = next.sample(&logits).unwrap();
            assert_eq!(found[row], i64::from(expected), "step {step} of {draw:?}");
            history.push(expected);
        }
    }
}

fn a_row_that_is_not_finite_fails_alone(on: &On) {
    let none = f64::NEG_INFINITY;
    let logits = [[0.0, f64::NAN, 0.0], [none, 2.0, none], [f64::INFINITY, 0.0, 0.0], [none; 3]].concat();
    let mut draws = Draws::new(&[draw(|it| (it.top_k, it.top_p) = (2, 0.9)); 4], 1, &on.device);
    assert_eq!(integers(on.ops.sample(on.tensor(&logits, [4, 3], F32), &mut draws).unwrap()), [-1, 1, -1, -1]);
}

tests!([cpu_native cpu_composable | gpu_native] for
    draws_follow_the_distribution_of_each_filter_and_penalty,
    queued_steps_of_mixed_rows_draw_what_the_host_does,
    a_row_that_is_not_finite_fails_alone,
);

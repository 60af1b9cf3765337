//! The largest of a row of logits, without sorting it.

use std::cmp::Ordering;

/// Logits that are compared at once. Few runs hold one that matters.
const RUN: usize = 64;

/// Calls `found` with each logit that is NaN or above the floor. It returns the new floor.
fn scan(logits: &[f32], mut found: impl FnMut(u32, f32) -> f32) {
    let mut floor = f32::NEG_INFINITY;
    for (index, run) in logits.chunks(RUN).enumerate() {
        // A count has no early exit, so it compiles to vector code.
        if run.iter().map(|&logit| u32::from(logit <= floor)).sum::<u32>() == run.len() as u32 {
            continue;
        }
        for (offset, &logit) in run.iter().enumerate() {
            if logit > floor || logit.is_nan() {
                floor = found((index * RUN + offset) as u32, logit);
            }
        }
    }
}

/// The first of the largest logits, and its id. `None` if a logit is NaN, or that one is not finite.
pub fn argmax(logits: &[f32]) -> Option<(u32, f32)> {
    let mut best = (0, f32::NEG_INFINITY);
    // NaN stays once it is found: nothing is above it.
    scan(logits, |id, logit| {
        best = (id, logit);
        logit
    });
    best.1.is_finite().then_some(best)
}

/// The larger value first, and of equals the lower id. Adding zero makes both zeros equal.
pub fn by_rank(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// The `count` largest logits above negative infinity, with their ids, in falling order.
pub fn top_logits(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let (mut kept, mut floor) = (Vec::<(u32, f32)>::new(), f32::NEG_INFINITY);
    scan(logits, |id, logit| {
        kept.push((id, logit));
        if kept.len() / 2 >= count {
            floor = kept.select_nth_unstable_by(count - 1, by_rank).1.1;
            kept.truncate(count);
        }
        floor
    });
    kept.sort_unstable_by(by_rank);
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn argmax_takes_the_first_of_equals_and_refuses_nan_anywhere() {
        assert_eq!(argmax(&[1.0, 3.0, 3.0]).unwrap(), (1, 3.0));
        for at in [0, 70, 199] {
            let mut logits: Vec<f32> = (0..200u8).map(f32::from).collect();
            logits[at] = f32::NAN;
            assert_eq!(argmax(&logits), None);
        }
    }

    #[test]
    fn top_is_the_start_of_a_full_sort() {
        let logits: Vec<f32> = (0..1001u32).map(|id| (id * 7919 % 257) as f32).collect();
        let mut sorted: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        sorted.sort_by(by_rank);
        for count in [0, 1, 2, 20, 600, 1001] {
            assert_eq!(top_logits(&logits, count), &sorted[..count]);
        }
    }
}

//! Running models over a text in overlapping windows.

use std::ops::{ControlFlow, Range};

use burn_moe_common::Pass;
use rayon::prelude::*;

use super::row::{Row, not_finite};
use super::{EvalOptions, ExpertUse, Progress};
use crate::logprobs::check_ids;
use crate::model::ModelRef;
use crate::{Error, Logits, Result, Session};

/// How a text was divided. Each window starts from empty state, `stride` tokens after the one before, and scores
/// the tokens that no earlier window reached. It cannot score its own first token, which nothing predicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Windows {
    /// The tokens in a window. The last may have fewer.
    pub window: usize,
    /// The tokens from the start of one window to the start of the next.
    pub stride: usize,
    /// The number of windows.
    pub count: usize,
    /// The tokens that were scored.
    pub tokens: usize,
}

/// One window: where it starts, and the tokens that it scores, which end it.
struct Span {
    start: usize,
    scored: Range<usize>,
}

/// Divides `length` tokens into windows of at most `limit`.
pub(super) fn divide(length: usize, limit: usize, options: &EvalOptions) -> Result<Windows> {
    let window = options.window.unwrap_or(limit.min(EvalOptions::DEFAULT_WINDOW));
    let stride = options.stride.unwrap_or(window / 2);
    if window < 2 {
        return Err(Error::Input(format!("a window needs at least 2 tokens, not {window}")));
    } else if window > limit {
        return Err(Error::Input(format!("a window of {window} tokens does not fit the context of {limit}")));
    } else if !(1..=window).contains(&stride) {
        return Err(Error::Input(format!("the stride is {stride}, but must be from 1 to the window's {window}")));
    } else if length < 2 {
        return Err(Error::Input(format!("a text needs at least 2 tokens to be scored, and this has {length}")));
    }
    let count = spans(length, window, stride).count();
    let tokens = spans(length, window, stride).map(|span| span.scored.len()).sum();
    Ok(Windows { window, stride, count, tokens })
}

/// The windows of a text of `length` tokens. A list of them would outgrow the text when the stride is short.
fn spans(length: usize, window: usize, stride: usize) -> impl Iterator<Item = Span> {
    let span = move |start: usize| {
        let reached = if start == 0 { 0 } else { start - stride + window };
        Span { start, scored: reached.max(start + 1)..length.min(start + window) }
    };
    (0..length).step_by(stride).map(span).take_while(|span| !span.scored.is_empty())
}

/// Runs `score` on each scored token, and gives its results to `keep` in order. `score` gets each model's prediction,
/// the token's index among the scored ones, and its id. `models` are one, or one and its reference, which has as many
/// logits. Experts are counted in the first.
pub(super) fn slide<T: Send>(
    models: &[ModelRef],
    ids: &[u32],
    windows: Windows,
    options: &EvalOptions,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    score: impl Fn(&[Row], usize, u32) -> Result<T> + Sync,
    mut keep: impl FnMut(T) -> Result<()>,
) -> Result<Option<ExpertUse>> {
    let vocabulary = models[0].vocab_size();
    let chunk = Pass::MAX_OUTPUTS / models.len();
    // A session checks the ids that it is fed, but the last of a window is only looked up in a row of logits.
    check_ids(ids, vocabulary)?;
    let sessions = models.iter().map(|&model| Session::of(model, 1, windows.window.min(ids.len())));
    let mut sessions = sessions.collect::<Result<Vec<_>>>()?;
    let mut so_far = Progress { done: 0, total: windows.tokens };
    so_far.report(&mut progress)?;

    for Span { start, scored } in spans(ids.len(), windows.window, windows.stride) {
        // The overlap needs no logits, and its experts were counted in an earlier window.
        let overlap = &ids[start..scored.start - 1];
        for session in &mut sessions {
            session.reset(0)?;
            session.count_experts(false);
            if !overlap.is_empty() {
                session.feed(&[(0, overlap)], Logits::Last)?;
            }
        }
        sessions[0].count_experts(options.experts);

        for first in scored.clone().step_by(chunk) {
            let end = scored.end.min(first + chunk);
            let logits = sessions.iter_mut().map(|session| session.feed(&[(0, &ids[first - 1..end - 1])], Logits::All));
            let logits = logits.collect::<Result<Vec<_>>>()?;
            let reduce = |at: usize| -> Result<T> {
                let mut rows = Vec::new();
                for (all, name) in logits.iter().zip(["the model", "the reference model"]) {
                    let row = Row::new(&all[(at - first) * vocabulary..][..vocabulary]);
                    rows.push(row.ok_or_else(|| not_finite(name, format!("token {} of the text", at + 1)))?);
                }
                score(&rows, so_far.done + at - first, ids[at])
            };
            // Added in order, so that the number of threads cannot change the result.
            for scored in (first..end).into_par_iter().map(reduce).collect::<Vec<_>>() {
                keep(scored?)?;
            }
            so_far.done += end - first;
            so_far.report(&mut progress)?;
        }
    }
    Ok(options.experts.then(|| sessions[0].expert_use().clone()))
}

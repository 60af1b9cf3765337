//! Greedy decoding that stays on the device.
//!
//! Reading a token back and launching the next step leaves a GPU idle for a good part of a step. So several steps
//! are queued at once, each taking its token from the one before.

use std::time::{Duration, Instant};

use burn::tensor::{Int, Tensor, Transaction};
use burn_moe_common::Pass;
use burn_moe_rocm::Place;

use super::{Logits, Placed, Session, failed};
use crate::Result;
use crate::rank::not_finite;

/// Short enough that streamed text still flows.
const BURST: Duration = Duration::from_millis(40);
const MOST_STEPS: usize = 16;

impl Session<'_> {
    /// [`feed`](Self::feed), and then up to `most` tokens for each feed, each the likeliest after the one before.
    /// The logits stay on the device.
    ///
    /// Every feed gets the same number of tokens: at least one, and on a GPU as many as take about 40 ms. All but
    /// its last have been fed to the sequence, even past an end token. Where the logits are not finite, an error
    /// stands in the token's place; the other feeds are not affected.
    pub fn feed_greedy(&mut self, feeds: &[(usize, &[u32])], most: usize) -> Result<Vec<Vec<Result<u32>>>> {
        let (model, Placed { tokens, lasts, mut lengths }) = (self.model, self.place(feeds)?);
        let decoding = tokens.len() == lasts.len() && (1..=Pass::MAX_TOKENS).contains(&tokens.len());
        let room = feeds.iter().map(|&(sequence, _)| self.context - lengths[sequence]).min().unwrap_or(0);
        let fitting = self.step_time.map_or(1, |time| BURST.div_duration_f64(time) as usize);
        let more = if decoding { most.min(fitting).clamp(1, MOST_STEPS).min(room + 1) - 1 } else { 0 };

        let start = Instant::now();
        let ids = model.with_weights(|| {
            let mut chosen = self.run(&tokens, &lasts, Logits::Last, |logits| model.likeliest(logits))?;
            for _ in 0..more {
                let Some(replay) = self.replay(feeds.len())? else { break };
                let places: Vec<_> =
                    feeds.iter().map(|&(sequence, _)| Place::new(sequence, lengths[sequence])).collect();
                let logits = replay.run(|pass| pass.overwrite_with(chosen[chosen.len() - 1].clone(), &places))?;
                chosen.push(model.likeliest(logits)?);
                feeds.iter().for_each(|&(sequence, _)| lengths[sequence] += 1);
            }
            self.read_ids(chosen)
        })?;
        self.lengths = lengths;
        if decoding {
            self.step_time = Some(start.elapsed() / (ids.len() / feeds.len()) as u32);
        }
        let token = |&id: &i32| id.try_into().map_err(|_| not_finite());
        Ok((0..feeds.len()).map(|feed| ids[feed..].iter().step_by(feeds.len()).map(token).collect()).collect())
    }

    /// With one wait for the device.
    fn read_ids(&self, chosen: Vec<Tensor<1, Int>>) -> Result<Vec<i32>> {
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        let data = chosen.into_iter().fold(Transaction::default(), Transaction::register).try_execute();
        let data = data.map_err(|error| failed(&error, self.bytes))?;
        Ok(data.iter().flat_map(|ids| ids.iter()).collect())
    }
}

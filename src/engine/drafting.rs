//! When to draft, and how much.
//!
//! No clock is read. A verifying pass rounds differently from a plain step, so a choice that followed the time would
//! make a seeded request give other text from one run to the next.

use burn_moe_common::Drafts;
use burn_moe_rocm::DeviceInfo;

use super::Sequence;
use crate::model::ModelRef;

/// What each draft adds to a round, in plain steps of the same batch: to verify it where the experts are on a GPU,
/// where they are read from the host's memory, and to make it with a head. `docs/performance.md` has the measurements.
const VERIFYING: f64 = 0.43;
const VERIFYING_ON_HOST: f64 = 0.6;
const DRAFTING: f64 = 0.13;
/// What each further sequence adds to that. More tokens share fewer experts than they do dense weights.
const PER_SEQUENCE: f64 = 0.07;

/// The longest and the shortest run of last tokens that is looked for in earlier text.
const LONGEST_MATCH: usize = 6;
const SHORTEST_MATCH: usize = 3;
/// The tokens that a sequence waits after its drafts first stop paying. Each further wait is four times as long.
const FIRST_WAIT: usize = 32;
const LONGEST_WAIT: usize = 512;

/// How one sequence's drafts have done.
#[derive(Clone, Debug)]
pub struct Acceptance {
    /// Drafts that were accepted, and those that were judged, both fading with age.
    accepted: f64,
    judged: f64,
    /// The length from which it is worth drafting again.
    resume_at: usize,
    wait: usize,
}

impl Default for Acceptance {
    fn default() -> Self {
        Self { accepted: 1.4, judged: 2.0, resume_at: 0, wait: FIRST_WAIT }
    }
}

impl Acceptance {
    pub fn record(&mut self, accepted: usize, drafts: usize) {
        self.accepted = 0.9 * self.accepted + accepted as f64;
        self.judged = 0.9 * self.judged + (accepted + 1).min(drafts) as f64;
        if accepted == drafts {
            self.wait = FIRST_WAIT;
        }
    }

    /// The tokens that a round of `drafts` is expected to give.
    fn expected(&self, drafts: usize) -> f64 {
        (0..=drafts).map(|accepted| (self.accepted / self.judged).powi(accepted as i32)).sum()
    }

    /// Stops drafting for a while, and then starts from an acceptance at which one draft just pays.
    fn pause(&mut self, length: usize, cost: f64) {
        let wait = (4 * self.wait).min(LONGEST_WAIT);
        *self = Self { accepted: 2.0 * (cost + 0.01), judged: 2.0, resume_at: length + self.wait, wait };
    }
}

/// What the next pass of some decoding sequences is to be.
pub enum Next {
    /// At most this many plain steps.
    Steps(usize),
    /// A round of this many drafts for each. They are given unless the head makes them.
    Round(usize, Option<Vec<u32>>),
}

pub struct Policy {
    drafts: Drafts,
    has_head: bool,
    cost: f64,
    /// The tokens between two searches of a text that had no match. Steps can be queued meanwhile.
    search_every: usize,
}

impl Policy {
    pub fn of(model: ModelRef) -> Self {
        let device = DeviceInfo::of(&model.device());
        let plan = &model.runtime.plan;
        let on_host = device.is_host || plan.cpu_expert_layers() > 0 || model.has_expert_cache();
        let has_head = model.network.draft_head().is_some();
        // Composable ops are too slow for the choice to matter, and never measured.
        let is_native = device.is_host || model.can_be_captured();
        let wanted = if plan.drafts == Drafts::Auto && !is_native { Drafts::Fixed(0) } else { plan.drafts };
        Self {
            drafts: if model.network.can_verify_drafts() { wanted } else { Drafts::Fixed(0) },
            has_head,
            cost: if on_host { VERIFYING_ON_HOST } else { VERIFYING } + if has_head { DRAFTING } else { 0.0 },
            search_every: device.queued_steps,
        }
    }

    /// Whether passes must keep a head's cache up to date.
    pub fn uses_head(&self) -> bool {
        self.has_head && self.drafts != Drafts::Fixed(0)
    }

    /// `running` are all decoding. `head_is_ready` says whether the last pass left the head what it needs for each.
    pub fn next(&self, running: &mut [Sequence], head_is_ready: bool) -> Next {
        let is_auto = self.drafts == Drafts::Auto;
        if self.drafts == Drafts::Fixed(0) || is_auto && running.len() > Drafts::AUTO_SEQUENCES {
            return Next::Steps(usize::MAX);
        } else if self.has_head && !head_is_ready {
            return Next::Steps(1);
        }
        let until = |running: &[Sequence]| {
            running.iter().map(|it| it.acceptance.resume_at.saturating_sub(it.ids.len())).min().unwrap_or(0)
        };
        if let steps @ 1.. = until(running) {
            return Next::Steps(steps);
        }

        let longest = if let Drafts::Fixed(count) = self.drafts { count } else { Drafts::MOST };
        let matches: Vec<_> =
            running.iter().map(|it| if self.has_head { None } else { continuation(&it.ids, longest) }).collect();
        if !self.has_head && matches.iter().all(Option::is_none) {
            running.iter_mut().for_each(|it| it.acceptance.resume_at = it.ids.len() + self.search_every);
            return Next::Steps(self.search_every);
        }
        let cost = self.cost + PER_SEQUENCE * (running.len() - 1) as f64;
        let gain = |count: usize| {
            let own = running.iter().zip(&matches).map(|(it, found)| match self.has_head || found.is_some() {
                true => it.acceptance.expected(count).min(it.remaining as f64),
                false => 1.0,
            });
            own.sum::<f64>() / running.len() as f64 / (1.0 + cost * count as f64)
        };
        let best = Drafts::AUTO_COUNTS.into_iter().max_by(|&a, &b| gain(a).total_cmp(&gain(b)));
        let Some(count) = (if is_auto { best.filter(|&count| gain(count) > 1.0) } else { Some(longest) }) else {
            running.iter_mut().for_each(|it| it.acceptance.pause(it.ids.len(), cost));
            return Next::Steps(until(running));
        };
        let given = matches.iter().flat_map(|found| (0..count).map(|at| found.as_ref().map_or(0, |ids| ids[at])));
        Next::Round(count, (!self.has_head).then(|| given.collect()))
    }
}

/// The `count` tokens that followed the latest of the longest earlier runs that equal the last tokens. If that reaches
/// the end, it goes on from its own start, as a repeating text would.
fn continuation(ids: &[u32], count: usize) -> Option<Vec<u32>> {
    let matched = |end: usize| {
        ids[..end]
            .iter()
            .rev()
            .zip(ids.iter().rev())
            .take(LONGEST_MATCH)
            .take_while(|(earlier, last)| earlier == last)
            .count()
    };
    let end = (1..ids.len()).max_by_key(|&end| matched(end)).filter(|&end| matched(end) >= SHORTEST_MATCH)?;
    Some(ids[end..].iter().copied().cycle().take(count).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_continued_and_then_the_latest() {
        assert_eq!(continuation(&[9, 1, 2, 3, 4, 5, 1, 2, 3, 6, 9, 1, 2, 3], 2), Some(vec![4, 5]));
        assert_eq!(continuation(&[1, 2, 3, 4, 1, 2, 3, 6, 1, 2, 3], 6), Some(vec![6, 1, 2, 3, 6, 1]));
        assert_eq!(continuation(&[1, 2, 3, 4, 2, 3], 2), None);
    }
}

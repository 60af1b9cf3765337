//! Continuous batching. Sequences join and leave between forward passes, which all that are running share.

use std::collections::VecDeque;

use burn_moe_common::{Architecture, StateSize};
use burn_moe_rocm::{CacheUse, DeviceInfo};

use super::batch::{Batch, Part, is_decoding};
use super::drafting::{Next, Policy};
use super::pool::Pool;
use super::prefixes::{Keep, shared_length};
use super::round::{self, Fate};
use super::{EngineOptions, Sequence, Step};
use crate::model::ModelRef;
use crate::session::{Executor, Outcome, Pace, Round, Work};
use crate::{Error, GenerateOptions, Model, Result};

/// What cached prefixes may take on the CPU. Pages there cost memory only once they are written.
const HOST_PREFIX_BYTES: u64 = 2 << 30;

/// Names a sequence within its [`Scheduler`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// What a sequence must keep to, and whether it should mark where to save its recurrent state.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub vocab_size: usize,
    pub context: usize,
    pub saves_states: bool,
}

/// Runs prompts of token ids together, a [`step`](Self::step) at a time, on the thread that made it.
///
/// Its sequences share one pool of cache pages, and reuse the prefixes of those before them. When the pool is full,
/// cached prefixes are evicted first. Then new sequences wait, and the youngest that is running is set aside to be
/// recomputed later. None fails for lack of room.
pub struct Scheduler<'m> {
    executor: Executor<'m>,
    pool: Pool,
    pace: Pace,
    policy: Policy,
    size: StateSize,
    /// Oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    next_id: u64,
}

type Steps = Vec<(SequenceId, Result<Step>)>;

impl<'m> Scheduler<'m> {
    /// Allocates the pool that the options and the device's memory allow, unless not even the smallest fits.
    pub fn new<A: Architecture>(model: &'m Model<A>, options: &EngineOptions) -> Result<Self> {
        let model = model.erased();
        let mut memory = model.runtime.plan.memory_for_pool(model.network, &options.pool)?;
        if let Some(tokens) = model.workers().map(|workers| workers.pool_tokens(&options.pool)).transpose()? {
            let mut smaller = options.pool.clone();
            smaller.tokens = Some(tokens);
            let there = model.runtime.plan.memory_for_pool(model.network, &smaller)?;
            memory = std::cmp::min_by_key(memory, there, |memory| memory.size.pages);
        }
        memory.check()?;
        Self::with_executor(Executor::new(model, &memory.size, memory.total(), true)?, memory.size, options)
    }

    pub(super) fn with_executor(mut executor: Executor<'m>, size: StateSize, options: &EngineOptions) -> Result<Self> {
        let model: ModelRef = executor.model;
        let layout = model.network.state_layout();
        let device = DeviceInfo::of(&model.device());
        let mut one_page = size;
        (one_page.pages, one_page.slots) = (1, 0);
        let page_bytes = layout.bytes(&one_page, model.network.vocabulary().dtype()).max(1);
        let most_idle_pages = if device.is_host { (HOST_PREFIX_BYTES / page_bytes) as usize } else { usize::MAX };
        let queued_steps = options.queued_steps.filter(|_| model.workers().is_none());
        let pace = Pace::new(model.pacing(), options.step_time, queued_steps);
        let policy = Policy::of(model);
        executor.feeds_head = policy.uses_head();
        Ok(Self {
            policy,
            pool: Pool::new(&size, layout.is_recurrent(), options.pool.reuse_prefixes, most_idle_pages)?,
            pace: if model.has_expert_cache() { pace.with_expert_cache() } else { pace },
            executor,
            size,
            running: Vec::new(),
            waiting: VecDeque::new(),
            next_id: 0,
        })
    }

    /// The size of its pool, and the most tokens in a sequence.
    pub fn size(&self) -> StateSize {
        self.size
    }

    /// The number of sequences that have a slot.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// The number of sequences that wait for a slot or for pages.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether it has no sequences.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether decode steps have run, and all of them as hardware graphs.
    pub fn decodes_as_graph(&self) -> bool {
        self.executor.decodes_as_graph()
    }

    /// Queues a prompt, unless it or the options do not suit the model.
    pub fn submit(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<SequenceId> {
        let Limits { vocab_size, context, .. } = self.limits();
        Ok(self.queue(Sequence::new(prompt.to_vec(), options.clone(), vocab_size, context)?, None))
    }

    /// Drops a sequence, which gives no more steps. What it has computed stays cached.
    pub fn cancel(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(at) = self.running.iter().position(|sequence| sequence.id == id) {
            self.release(at);
        }
    }

    /// Admits what it can, and runs one pass: a token of every decoding sequence, and pieces of prompts. If all are
    /// decoding, several passes are queued at once, or one verifies drafts. Returns what the sequences have added, each one's steps in order.
    ///
    /// A sequence ends with a step that has a reason, or with an error. If the device fails, so do all that are running.
    pub fn step(&mut self) -> Vec<(SequenceId, Result<Step>)> {
        let mut steps = self.end_early();
        self.admit();
        if self.running.is_empty() {
            return steps;
        }
        let mut most_steps = usize::MAX;
        if self.running.iter().all(is_decoding) {
            let head_is_ready = self.running.iter().all(|sequence| self.executor.rounds.can_draft(sequence.slot));
            match self.policy.next(&mut self.running, head_is_ready) {
                Next::Round(count, given) if self.reserve(count) => {
                    self.run_round(Round { count, given: given.as_deref() }, &mut steps);
                    return steps;
                }
                Next::Round(..) => (),
                Next::Steps(steps) => most_steps = steps,
            }
        }
        let device = DeviceInfo::of(&self.executor.model.device());
        let fork = self.fork_for_mark(device.cheap_tokens);
        let mut batch = Batch::new(&self.running, &self.pace, device.is_host);
        if let Some((slot, (length, _))) = fork {
            batch.feed_again(&self.running[0], slot, length);
        }
        let more_steps = if batch.can_run_ahead() { self.reserve_ahead(most_steps) } else { 0 };
        let copies = std::mem::take(&mut self.pool.copies);
        let outcome = self.executor.run(Work {
            copies: &copies,
            tokens: &batch.tokens,
            pages: Some(&self.pool.table),
            outputs: &batch.outputs,
            draws: &batch.draws(&self.running),
            masks: Some(&|| batch.masks(&self.running)),
            more_steps,
            read: &batch.read,
            ..Work::default()
        });
        if let Some((slot, (length, keep))) = fork {
            let sequence = &self.running[0];
            self.pool.keep_fork(slot, &sequence.options.cache_salt, &sequence.ids[..length], keep);
        }
        match outcome {
            Ok(outcome) => {
                self.pace.record(batch.prompt_tokens, outcome.step_time);
                self.accept(&batch, more_steps, &outcome, &mut steps);
            }
            Err(error) => self.fail_all(error, &mut steps),
        }
        steps
    }

    /// [`Model::expert_cache_use`], unless the device has failed.
    pub(super) fn expert_cache_use(&self) -> Option<CacheUse> {
        self.executor.model.expert_cache_use().ok()?
    }

    /// Whether workers hold some of the model's layers.
    pub(super) fn has_workers(&self) -> bool {
        self.executor.model.workers().is_some()
    }

    /// Fails unless every worker answers, and connects again to those that were lost. It must be idle.
    pub(super) fn check_workers(&mut self) -> Result<()> {
        self.executor.check_workers().inspect_err(|_| self.pool.distrust(None))
    }

    pub(super) fn limits(&self) -> Limits {
        let vocab_size = self.executor.model.vocab_size();
        Limits { vocab_size, context: self.size.context, saves_states: self.pool.saves_states() }
    }

    /// Queues a checked sequence. Those of one `group` share the slots with others as if they were one request.
    pub(super) fn queue(&mut self, mut sequence: Sequence, group: Option<SequenceId>) -> SequenceId {
        let id = SequenceId(self.next_id);
        self.next_id += 1;
        sequence.id = id;
        sequence.group = group.unwrap_or(id);
        self.waiting.push_back(sequence);
        id
    }

    /// The tokens of its prompt that a running sequence found cached.
    pub(super) fn cached_tokens(&self, id: SequenceId) -> usize {
        self.running.iter().find(|sequence| sequence.id == id).map_or(0, |sequence| sequence.usage.cached_tokens)
    }

    /// Ends the sequences that are cancelled, or have no token left to choose.
    fn end_early(&mut self) -> Steps {
        let all = self.running.iter_mut().chain(&mut self.waiting);
        let ended: Steps =
            all.filter_map(|it| it.early_end().map(|reason| (it.id, Ok(it.step(Some(reason)))))).collect();
        ended.iter().for_each(|&(id, _)| self.cancel(id));
        ended
    }

    /// Gives every running sequence pages for the tokens that it has, setting the youngest aside until they suffice.
    fn make_room(&mut self) {
        while !self.pool.has_room(self.running.iter().map(|sequence| (sequence.slot, sequence.ids.len()))) {
            let youngest = self.release(self.running.len() - 1);
            self.waiting.push_front(youngest);
        }
        self.running.iter().for_each(|sequence| self.pool.reserve(sequence.slot, sequence.ids.len()));
    }

    /// Starts waiting sequences while there are slots and pages. The next is the oldest of the groups that have the
    /// fewest running, so that a large group shares the slots.
    pub(super) fn admit(&mut self) {
        self.make_room();
        let mut deferred = Vec::new();
        while self.running.len() < self.size.sequences {
            let running = |next: &Sequence| self.running.iter().filter(|other| other.group == next.group).count();
            let candidates = self
                .waiting
                .iter()
                .enumerate()
                .filter(|(_, next)| !deferred.contains(&next.group) && next.early_end().is_none());
            let Some((at, next)) = candidates.min_by_key(|(_, next)| (!next.has_run, running(next))) else { return };
            let found = self.pool.find(&next.options.cache_salt, next.reusable());
            // Fewer tokens than this are not worth a wait, or a saved state and the pass that ends there.
            let worthwhile = found.length + self.size.page_size.div_ceil(4);
            if self.pool.reuses_prefixes() && await_prefix(&mut self.running, next, worthwhile) {
                deferred.push(next.group);
                continue;
            }
            let Some(slot) = self.pool.admit(found, next.ids.len()) else { return };
            let Some(mut sequence) = self.waiting.remove(at) else { return };
            sequence.slot = slot;
            sequence.fed = found.length;
            if !std::mem::replace(&mut sequence.has_run, true) {
                sequence.usage.cached_tokens = found.length;
            }
            let is_marked = |&(length, _): &(usize, Keep)| length.abs_diff(found.parting) < worthwhile - found.length;
            if self.pool.saves_states() && found.parting >= worthwhile && !sequence.marks.iter().any(is_marked) {
                sequence.marks.push((found.parting, Keep::Shared));
            }
            save_prefix(&mut self.pool, &mut sequence);
            self.running.push(sequence);
        }
    }

    /// A pass that ends at a mark needs another for the rest of the prompt. If a lone sequence has only `cheap_tokens`
    /// left, it is quicker to feed those before the mark twice in one pass: to it, and to a fork of its recurrent state.
    /// Both write the same keys and values. Returns the fork's slot, and the mark, which the sequence no longer has.
    fn fork_for_mark(&mut self, cheap_tokens: usize) -> Option<(usize, (usize, Keep))> {
        let [sequence] = self.running.as_mut_slice() else { return None };
        let mut ahead = (0..sequence.marks.len()).filter(|&at| sequence.marks[at].0 > sequence.fed);
        let (Some(at), None) = (ahead.next(), ahead.next()) else { return None };
        if !self.pool.saves_states() || sequence.unfed() > cheap_tokens || sequence.is_scoring() {
            return None;
        }
        let mark @ (length, keep) = sequence.marks.swap_remove(at);
        let slot = self.pool.fork(sequence.slot, &sequence.options.cache_salt, &sequence.ids[..length], keep)?;
        Some((slot, mark))
    }

    /// The number of decode steps to queue behind the next, up to `most` with that one, for which it reserves pages.
    fn reserve_ahead(&mut self, most: usize) -> usize {
        let more =
            self.running.iter().map(Sequence::unattended_draws).fold(self.pace.steps().min(most), usize::min) - 1;
        if self.reserve(more) { more } else { 0 }
    }

    /// Gives every running sequence pages for `more` tokens than it has, as far as the context goes, if there is room.
    fn reserve(&mut self, more: usize) -> bool {
        let lengths = self.running.iter().map(|it| (it.slot, self.size.context.min(it.ids.len() + more)));
        let has_room = self.pool.has_room(lengths.clone());
        lengths.filter(|_| has_room).for_each(|(slot, length)| self.pool.reserve(slot, length));
        has_room
    }

    fn run_round(&mut self, drafts: Round, steps: &mut Steps) {
        let copies = std::mem::take(&mut self.pool.copies);
        let fates = match round::run(&mut self.executor, &mut self.running, drafts, (&copies, &self.pool.table), steps)
        {
            Ok(fates) => fates,
            Err(error) => {
                // A sequence that ended in an earlier part of the round has had its last step.
                let failed = steps.len();
                self.fail_all(error, steps);
                let errors = steps.split_off(failed);
                let is_last = |step: &Result<Step>| !step.as_ref().is_ok_and(|step| step.finish.is_none());
                let ended: Vec<_> = steps.iter().filter(|(_, step)| is_last(step)).map(|&(id, _)| id).collect();
                return steps.extend(errors.into_iter().filter(|(id, _)| !ended.contains(id)));
            }
        };
        for (at, fate) in fates.into_iter().enumerate().rev() {
            let sequence = &mut self.running[at];
            if fate == Fate::Failed {
                self.pool.distrust(Some(sequence.slot));
                sequence.fed = 0;
            } else {
                self.executor.rounds.conclude(sequence.slot, &sequence.ids);
            }
            if fate != Fate::Parted {
                self.release(at);
            }
        }
    }

    /// Hands each sequence its results, and releases those that have ended.
    fn accept(&mut self, batch: &Batch, more_steps: usize, outcome: &Outcome, steps: &mut Steps) {
        let width = self.executor.model.vocab_size();
        let logits = |row| batch.read.binary_search(&row).map_or(&[][..], |at| &outcome.logits[at * width..][..width]);
        // From the last, so that releasing one moves none that is still to come.
        for (at, part) in batch.parts.iter().enumerate().rev().filter(|(_, part)| part.tokens > 0) {
            let sequence = &mut self.running[at];
            let id = sequence.id;
            let was_prompt = sequence.fed < sequence.usage.prompt_tokens;
            sequence.fed += part.tokens + more_steps;
            let advanced = advance(sequence, part, outcome, logits, |step| steps.push((id, Ok(step))));
            self.executor.rounds.conclude(sequence.slot, &sequence.ids);
            match advanced {
                Ok(false) if was_prompt => save_prefix(&mut self.pool, sequence),
                Ok(false) => (),
                Ok(true) => drop(self.release(at)),
                Err(error) => {
                    // NaN in one token's values reaches the earlier tokens of its pass.
                    if !part.draws || outcome.drawn.iter().any(|drawn| drawn[part.rows.end - 1].is_none()) {
                        self.pool.distrust(Some(sequence.slot));
                    }
                    sequence.fed = 0;
                    self.release(at);
                    steps.push((id, Err(error)));
                }
            }
        }
    }

    /// A pass that failed may have written anything, or left copies unmade, so nothing in the pool is kept.
    fn fail_all(&mut self, error: Error, steps: &mut Steps) {
        let message = error.to_string();
        // Each that waits for a lost worker would take as long to find that out.
        let is_worker = matches!(error, Error::Worker(_));
        let waiting = self.waiting.drain(..if is_worker { self.waiting.len() } else { 0 });
        let again = || if is_worker { Error::Worker(message.clone()) } else { Error::Device(message.clone()) };
        let mut original = Some(error);
        self.running.iter().for_each(|sequence| self.pool.release(sequence.slot, "", &[]));
        for sequence in self.running.drain(..).chain(waiting) {
            steps.push((sequence.id, Err(original.take().unwrap_or_else(again))));
        }
        self.pool.distrust(None);
    }

    /// Takes a sequence out of its slot, and caches what it has computed.
    fn release(&mut self, at: usize) -> Sequence {
        let sequence = self.running.remove(at);
        // Queued steps may have gone past the end. Keys and values can be cut back, and recurrent state cannot.
        let cut_back = if self.pool.saves_states() { &[][..] } else { &sequence.ids };
        let held = sequence.ids.get(..sequence.fed).unwrap_or(cut_back);
        self.pool.release(sequence.slot, &sequence.options.cache_salt, held);
        sequence
    }
}

/// Gives a sequence its rows of logits and its drawn tokens. Returns whether it has ended.
fn advance<'a>(
    sequence: &mut Sequence,
    part: &Part,
    outcome: &Outcome,
    logits: impl Fn(usize) -> &'a [f32],
    mut emit: impl FnMut(Step),
) -> Result<bool> {
    let drawn_row = part.rows.end - usize::from(part.draws);
    (part.rows.start..drawn_row).try_for_each(|row| sequence.score(logits(row)))?;
    for drawn in outcome.drawn.iter().filter(|_| part.draws) {
        let step = sequence.choose(drawn[drawn_row], logits(drawn_row))?;
        let has_ended = step.finish.is_some();
        emit(step);
        if has_ended {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Caches what a sequence has read of its prompt: at any length without recurrent state, and otherwise at a mark.
fn save_prefix(pool: &mut Pool, sequence: &mut Sequence) {
    let fed = sequence.fed;
    let mark = sequence.marks.iter().find(|&&(length, _)| length == fed).map(|&(_, keep)| keep);
    if let Some(keep) = if pool.saves_states() { mark } else { Some(Keep::Spare) } {
        pool.save(sequence.slot, &sequence.options.cache_salt, &sequence.ids[..fed], keep);
    }
}

/// Whether one of the `running` sequences is about to compute at least `worthwhile` of the tokens that `next` starts
/// with. That one is then marked to save a prefix where they part.
fn await_prefix(running: &mut [Sequence], next: &Sequence, worthwhile: usize) -> bool {
    for other in running.iter_mut().filter(|other| other.options.cache_salt == next.options.cache_salt) {
        let shared = shared_length(&other.ids[..other.usage.prompt_tokens], next.reusable());
        if other.fed < shared && shared >= worthwhile {
            if other.marks.iter().all(|&(length, _)| length != shared) {
                other.marks.push((shared, Keep::Shared));
            }
            return true;
        }
    }
    false
}

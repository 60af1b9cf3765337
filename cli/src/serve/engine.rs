//! Continuous batching. Sequences join and leave between forward passes, which all that are running share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use burn::tensor::Device;
use burn_moe::{Logits, Model, Session};

use super::sequence::{Fed, Sequence};

/// The most tokens of prompts in a pass, on the CPU and on a GPU. Sequences that are decoding wait for them.
const PROMPT_TOKENS: [usize; 2] = [256, 2048];
/// The most in a pass that returns every token's logits: 254 MB of them for the largest vocabulary.
const SCORED_TOKENS: usize = 256;

/// The number of sequences with a slot, and without.
#[derive(Default)]
pub struct Load {
    pub running: AtomicUsize,
    pub waiting: AtomicUsize,
}

pub struct Engine<'m> {
    session: Session<'m>,
    vocab_size: usize,
    prompt_tokens: usize,
    slots: usize,
    /// With their slots, oldest first.
    running: Vec<(usize, Sequence)>,
    /// The sequences of each request that have no slot, oldest request first.
    waiting: Vec<VecDeque<Sequence>>,
}

impl<'m> Engine<'m> {
    pub fn new(model: &'m Model, slots: usize, context: usize) -> burn_moe::Result<Self> {
        Ok(Self {
            session: Session::new(model, slots, context)?,
            vocab_size: model.vocab_size(),
            prompt_tokens: PROMPT_TOKENS[usize::from(model.device() != Device::flex())],
            slots,
            running: Vec::new(),
            waiting: Vec::new(),
        })
    }

    /// Serves for as long as requests can come.
    pub fn run(mut self, requests: &Receiver<Vec<Sequence>>, load: &Load) {
        loop {
            self.waiting.extend(requests.try_iter().map(VecDeque::from));
            self.fill_slots();
            load.running.store(self.running.len(), Ordering::Relaxed);
            load.waiting.store(self.waiting.iter().map(VecDeque::len).sum(), Ordering::Relaxed);
            if self.running.is_empty() {
                let Ok(sequences) = requests.recv() else { return };
                self.waiting.push(sequences.into());
            } else {
                self.feed(Logits::Last, self.prompt_tokens);
                self.feed(Logits::All, SCORED_TOKENS);
            }
        }
    }

    fn fill_slots(&mut self) {
        self.running.retain(|(_, sequence)| sequence.is_live());
        self.waiting.retain_mut(|request| {
            request.retain(Sequence::is_live);
            !request.is_empty()
        });
        while let Some(slot) = self.free_slot()
            && let Some(mut sequence) = self.next_waiting()
        {
            match self.session.reset(slot) {
                Ok(()) => self.running.push((slot, sequence)),
                Err(error) => sequence.fail(&error),
            }
        }
    }

    /// From the oldest of the requests with the fewest sequences running, so that a large one shares the slots.
    fn next_waiting(&mut self) -> Option<Sequence> {
        let running = |next: &Sequence| self.running.iter().filter(|(_, other)| other.shares_request(next)).count();
        let ranks = self.waiting.iter().enumerate().filter_map(|(at, request)| Some((running(request.front()?), at)));
        let (_, at) = ranks.min()?;
        self.waiting[at].pop_front()
    }

    fn free_slot(&self) -> Option<usize> {
        (0..self.slots).find(|slot| self.running.iter().all(|(taken, _)| taken != slot))
    }

    /// One pass for the sequences that need these `logits`: a token of each that is decoding, and `budget` of prompts.
    fn feed(&mut self, logits: Logits, mut budget: usize) {
        let scoring = logits == Logits::All;
        let mut batch: Vec<(usize, usize, &mut Sequence)> = Vec::new();
        for (slot, sequence) in &mut self.running {
            if !sequence.is_live() || sequence.is_scoring() != scoring {
                continue;
            }
            let mut count = sequence.unfed().len();
            if sequence.is_reading_prompt() {
                count = count.min(budget);
                budget -= count;
            }
            if count > 0 {
                batch.push((*slot, count, sequence));
            }
        }
        if batch.is_empty() {
            return;
        }
        let feeds: Vec<(usize, &[u32])> =
            batch.iter().map(|(slot, count, sequence)| (*slot, &sequence.unfed()[..*count])).collect();
        let fed = if batch.iter().all(|(_, _, sequence)| sequence.is_greedy()) {
            // Tokens past a sequence's end are dropped with its slot.
            self.session.feed_greedy(&feeds, batch.iter().map(|it| it.2.remaining()).min().unwrap_or(1)).map(|chosen| {
                for ((_, count, sequence), ids) in batch.iter_mut().zip(chosen) {
                    for (index, id) in ids.into_iter().enumerate() {
                        match id {
                            Ok(id) => sequence.accept(if index == 0 { *count } else { 1 }, Fed::Likeliest(id)),
                            Err(error) if sequence.is_live() => sequence.fail(&error),
                            Err(_) => (),
                        }
                    }
                }
            })
        } else {
            self.session.feed(&feeds, logits).map(|rows| {
                let mut rest = rows.as_slice();
                for (_, count, sequence) in &mut batch {
                    let (own, others) = rest.split_at(self.vocab_size * if scoring { *count } else { 1 });
                    sequence.accept(*count, Fed::Logits(own));
                    rest = others;
                }
            })
        };
        if let Err(error) = fed {
            tracing::warn!("{} sequences failed: {error}", batch.len());
            batch.into_iter().for_each(|(_, _, sequence)| sequence.fail(&error));
        }
    }
}

//! A pass through this process's layers and then its workers'. It is cut into pieces, which are in different stages at
//! once.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use burn::tensor::TensorData;
use burn_moe_common::{Snapshot, StateSize, Trace};

use super::executor::{ChosenExperts, Executor, Kind, Outcome, Token, Work};
use crate::remote::{Handle, Reply, Request, StagePass, Workers, is_stream};
use crate::{Error, Result};

/// A smaller group of decoding sequences takes hardly less time.
const FEWEST_SEQUENCES: usize = 8;
/// A smaller piece of a prompt reads nearly every expert for too few tokens.
const FEWEST_TOKENS: usize = 512;

/// An executor's caches on the model's workers.
pub struct Pipeline<'m> {
    workers: &'m Workers,
    size: StateSize,
    /// On each worker. `None` once their loss has been reported.
    caches: Vec<Option<Handle>>,
    /// The slots that have not started anew since then.
    lost_slots: BTreeSet<usize>,
}

/// A piece of a pass between two stages.
struct Piece<'a> {
    tokens: &'a [Token],
    is_first: bool,
    stream: TensorData,
    routes: Vec<ChosenExperts>,
}

impl<'m> Pipeline<'m> {
    pub fn new(workers: &'m Workers, size: StateSize) -> Result<Self> {
        let caches = workers.links.iter().map(|_| None).collect();
        let mut pipeline = Self { workers, size, caches, lost_slots: BTreeSet::new() };
        pipeline.reopen().map(|()| pipeline)
    }

    fn reopen(&mut self) -> Result<()> {
        for (caches, link) in self.caches.iter_mut().zip(&self.workers.links).filter(|(caches, _)| caches.is_none()) {
            *caches = Some(link.make(&Request::Open(self.size))?);
        }
        Ok(())
    }

    /// Passes on a result. If it is an error, notes any caches that were lost.
    fn noting<T>(&mut self, result: Result<T>) -> Result<T> {
        if result.is_err() && self.caches.iter_mut().filter_map(|it| it.take_if(|it| it.is_lost())).count() > 0 {
            self.lost_slots = (0..self.size.slots).collect();
        }
        result
    }

    /// Fails unless every worker answers. After a failure, what the caches held is gone, and a later call connects
    /// again.
    pub fn check(&mut self) -> Result<()> {
        let ping =
            |pipeline: &Self| pipeline.caches.iter().flatten().try_for_each(|it| it.call(&Request::Ping).map(drop));
        let result = self.reopen().and_then(|()| ping(self));
        self.noting(result)
    }

    /// Copies the caches. If that fails, the copy has lost its sequences.
    pub fn copied(&self) -> Self {
        let copy = |caches: &Option<Handle>| caches.as_ref().and_then(|it| it.make(&Request::Copy(it.id)).ok());
        let caches: Vec<_> = self.caches.iter().map(copy).collect();
        let is_whole = caches.iter().all(Option::is_some);
        Self {
            caches,
            lost_slots: if is_whole { self.lost_slots.clone() } else { (0..self.size.slots).collect() },
            ..*self
        }
    }

    /// Adds the workers' parts to a snapshot of this process's.
    pub fn snapshot(&self, slot: usize, snapshot: &mut Snapshot) -> Result<()> {
        if self.caches.iter().any(Option::is_none) || self.lost_slots.contains(&slot) && snapshot.length() > 0 {
            return Err(lost(slot));
        }
        let take =
            |caches: &Handle| caches.make(&Request::Snapshot { caches: caches.id, slot, length: snapshot.length() });
        snapshot.elsewhere = Some(Arc::new(self.caches.iter().flatten().map(take).collect::<Result<Vec<_>>>()?));
        Ok(())
    }

    pub fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<()> {
        let parts = snapshot.elsewhere.as_ref().and_then(|parts| parts.downcast_ref::<Vec<Handle>>());
        let is_own = |parts: &&Vec<Handle>| parts.iter().zip(&self.workers.links).all(|(part, link)| part.is_on(link));
        let parts = parts.filter(is_own).ok_or_else(|| Error::Input("the snapshot belongs to another model".into()))?;
        // Until every stage has it, the slot holds parts of two sequences.
        self.lost_slots.insert(slot);
        let restore = |(caches, part): (&Handle, &Handle)| {
            part.call(&Request::Restore { caches: caches.id, slot, snapshot: part.id }).map(drop)
        };
        let result = self.reopen().and_then(|()| self.caches.iter().flatten().zip(parts).try_for_each(restore));
        self.noting(result).map(|()| _ = self.lost_slots.remove(&slot))
    }

    /// Runs `work`, which has no further steps. `here` has the first layers and the vocabulary.
    pub fn run(&mut self, here: &mut Executor, mut work: Work) -> Result<Outcome> {
        let trace = work.trace.take();
        if trace.as_ref().is_some_and(|trace| trace.activations || trace.scores.is_some()) {
            return Err(Error::Input(
                "hidden states and scores of experts cannot be had from a worker's layers".into(),
            ));
        }
        self.reopen()?;
        // A scheduler drops its own sequences after an error, and may then start one from another slot's prefix.
        for token in work.tokens.iter().filter(|_| work.pages.is_none()) {
            if token.position == 0 {
                self.lost_slots.remove(&token.slot);
            } else if self.lost_slots.contains(&token.slot) {
                return Err(lost(token.slot));
            }
        }
        let start = Instant::now();
        let pieces = self.flow(here, &work, trace.is_some());
        let pieces = self.noting(pieces)?;

        let (dtype, width) = (pieces[0].stream.dtype(), pieces[0].stream.shape()[1]);
        let rows: Vec<&[u8]> = pieces.iter().flat_map(|it| it.stream.as_bytes().chunks(width * dtype.size())).collect();
        let wanted: Vec<&[u8]> = work.outputs.iter().map(|&token| rows[token]).collect();
        let stream = TensorData::from_bytes_vec(wanted.concat(), [wanted.len(), width], dtype);
        let mut outcome = match wanted.is_empty() {
            true => Outcome { drawn: vec![Vec::new()], ..Outcome::default() },
            false => here.run_here(Work { kind: Kind::Finish(&stream), copies: &[], ..work })?,
        };
        outcome.routes = pieces.into_iter().flat_map(|piece| piece.routes).collect();
        Ok(Outcome { step_time: start.elapsed(), ..outcome })
    }

    /// Takes the pieces of a pass through all the layers.
    fn flow<'a>(&self, here: &mut Executor, work: &Work<'a>, wants_routes: bool) -> Result<Vec<Piece<'a>>> {
        let Work { tokens, copies, pages, .. } = *work;
        let is_decode_step = tokens.windows(2).all(|pair| pair[0].slot != pair[1].slot);
        let count = match is_decode_step {
            true => (tokens.len() / FEWEST_SEQUENCES).clamp(1, 1 + self.caches.len()),
            false => {
                let to_keep_busy = (tokens.len() / FEWEST_TOKENS).min(2 * (1 + self.caches.len()));
                tokens.len().div_ceil(self.workers.piece).max(to_keep_busy)
            }
        };
        let started = tokens.chunks(tokens.len().div_ceil(count)).enumerate().map(|(nth, tokens)| {
            let (copies, trace) = (if nth == 0 { copies } else { &[] }, wants_routes.then(Trace::default));
            let (stream, routes) = here.run_stage(Work { copies, tokens, pages, trace, ..Work::default() }, None)?;
            Ok(Piece { tokens, is_first: nth == 0, stream, routes })
        });
        let on_worker = |caches: &Handle, Piece { tokens, is_first, stream, mut routes }: Piece<'a>| {
            let slots = tokens.chunk_by(|a, b| a.slot == b.slot).map(|run| run[0].slot);
            let pages = pages.map(|table| slots.map(|slot| (slot, table.pages(slot).into())).collect());
            let (copies, shape) = (if is_first { copies.into() } else { Vec::new() }, stream.shape().dims());
            let pass = StagePass { copies, tokens: tokens.into(), pages, stream, wants_routes };
            match caches.call(&Request::Run(caches.id, pass))? {
                Reply::Ran(stream, more) if is_stream(&stream, shape) => {
                    routes.extend(more);
                    Ok(Piece { tokens, is_first, stream, routes })
                }
                _ => Err(caches.unexpected()),
            }
        };
        if count == 1 {
            let through_all = |piece: Result<Piece<'a>>| {
                self.caches.iter().flatten().try_fold(piece?, |it, caches| on_worker(caches, it))
            };
            return started.map(through_all).collect();
        }

        // A thread for each worker. After an error it ends, and so in turn do those before it.
        std::thread::scope(|scope| {
            let (first, mut arriving): (_, Receiver<Result<Piece>>) = channel();
            for caches in self.caches.iter().flatten() {
                let (leaving, next) = channel();
                let (pieces, on_worker) = (std::mem::replace(&mut arriving, next), &on_worker);
                scope.spawn(move || pass_on(pieces.into_iter().map(|piece| on_worker(caches, piece?)), &leaving));
            }
            pass_on(started, &first);
            drop(first);
            arriving.into_iter().collect()
        })
    }
}

/// Sends results on, up to the first error or until nobody takes them.
fn pass_on<T>(results: impl Iterator<Item = Result<T>>, to: &std::sync::mpsc::Sender<Result<T>>) {
    for result in results {
        let has_failed = result.is_err();
        if to.send(result).is_err() || has_failed {
            return;
        }
    }
}

fn lost(slot: usize) -> Error {
    Error::Worker(format!("the sequence {slot} was lost with a worker; reset it, and feed it again"))
}

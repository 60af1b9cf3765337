//! Forward passes over one set of caches, for sessions and the scheduler alike.
//!
//! Reading a token back and launching the next step leaves a GPU idle for a good part of a step. So tokens are drawn
//! on the device, and several decode steps are queued at once, each taking its tokens from the one before.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Element, Int, Tensor, TensorData, Transaction};
use burn_moe_checkpoint::one_line;
use burn_moe_common::layers::Residual;
use burn_moe_common::{ExpertScores, Pass, Snapshot, State, StateSize, Trace, stage};
use burn_moe_rocm::{Draw, Draws, GraphInput, PageTable, Place};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::dry_run;
use super::graph::DecodeGraph;
use super::pieces::Pieces;
use super::pipeline::Pipeline;
use super::rounds::{Round, Rounds, scratch_pass};
use crate::model::ModelRef;
use crate::turn::Turn;
use crate::{Error, Result};

/// A token of a pass, and where it belongs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Token {
    pub id: u32,
    pub slot: usize,
    pub position: usize,
}

/// A copy within the caches.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum CacheCopy {
    /// The keys and values of a page's first `tokens` tokens.
    Page { from: usize, to: usize, tokens: usize },
    /// The recurrent state in a slot.
    Slot { from: usize, to: usize },
}

type Masks = Vec<(usize, Vec<u32>)>;
/// A sparse layer's index, its number of experts and the ids that were chosen.
pub type ChosenExperts = (usize, usize, Vec<i32>);

/// Where the logits of some work come from.
#[derive(Clone, Copy, Default)]
pub enum Kind<'a> {
    /// A pass over its tokens, and then decode steps.
    #[default]
    Pass,
    /// A pass that verifies drafts after each of its tokens. Its steps are that pass's positions.
    Round(Round<'a>),
    /// The last round's positions, from this one on.
    RoundStep(usize),
    /// The residual stream of its outputs, as the last worker has left it.
    Finish(&'a TensorData),
}

/// One pass, and any decode steps that are queued behind it.
#[derive(Default)]
pub struct Work<'a> {
    pub kind: Kind<'a>,
    /// Made first, in this order.
    pub copies: &'a [CacheCopy],
    /// Each sequence's together and in order.
    pub tokens: &'a [Token],
    pub pages: Option<&'a PageTable>,
    /// The indices of the tokens that get a row of logits, in rising order.
    pub outputs: &'a [usize],
    /// For each of those rows, or none.
    pub draws: &'a [Draw<'a>],
    /// Gives masks for some of those draws, by row. It is called while the device computes the logits.
    pub masks: Option<&'a dyn Fn() -> Masks>,
    /// The decode steps that follow, if the pass is one itself and has draws.
    pub more_steps: usize,
    /// The rows of the pass's logits that the host needs, in rising order.
    pub read: &'a [usize],
    /// What to note on the way. A pass with a trace is never replayed as a graph.
    pub trace: Option<Trace>,
}

#[derive(Default)]
pub struct Outcome {
    /// For each step, the token of each draw. `None` stands for logits that are not finite.
    pub drawn: Vec<Vec<Option<u32>>>,
    /// The ids of a round's verifying pass: each sequence's own token, then its drafts.
    pub verified: Vec<Option<u32>>,
    /// The rows that were read.
    pub logits: Vec<f32>,
    /// Those of each sparse layer, if there was a trace.
    pub routes: Vec<ChosenExperts>,
    /// The residual stream in place of all else, if another process has the next layers.
    pub stream: Option<TensorData>,
    /// The trace's scores of experts.
    pub scores: Vec<ExpertScores>,
    /// The logits and the trace, if that asked for activations.
    pub tensors: Option<(Tensor<2>, Trace)>,
    /// What each step took, without any capture or dry run.
    pub step_time: Duration,
}

/// What the steps of one piece of work share.
struct Steps {
    /// The padded size of a captured step that suits the work, or else its pass, whole or in pieces.
    graph: Option<usize>,
    pass: Option<Pass>,
    pieces: Option<Pieces>,
    /// The final hidden states of all steps, each sequence's together, if a draft head needs them.
    hidden: Option<GraphInput>,
    /// The residual stream that another process has handed over.
    handed: Option<TensorData>,
}

pub struct Executor<'m> {
    pub model: ModelRef<'m>,
    state: Rc<RefCell<State>>,
    sequences: usize,
    /// What it needs on the device, the weights included.
    bytes: u64,
    /// By padded number of sequences. `None` if the model cannot be captured.
    graphs: Option<BTreeMap<usize, DecodeGraph<'m>>>,
    /// Drafting's graphs, and what the last pass left unsettled.
    pub rounds: Rounds<'m>,
    /// Whether passes keep the cache of the model's draft head up to date.
    pub feeds_head: bool,
    /// Its caches on the model's workers.
    pipeline: Option<Pipeline<'m>>,
    /// Dropped after the state.
    _lasting: Option<Lasting<'m>>,
}

/// Gives allocations of their own size back to the driver when it is dropped. Burn would keep them for others of
/// exactly that size.
struct Lasting<'m>(ModelRef<'m>);

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        self.0.in_turn(Turn::Devices, || self.0.device().memory_cleanup());
    }
}

impl<'m> Executor<'m> {
    /// Allocates the caches. `bytes` is what the fit check came to. Caches that are `lasting` get allocations of their
    /// own size, where Burn's pools would round them up.
    pub fn new(model: ModelRef<'m>, size: &StateSize, bytes: u64, lasting: bool) -> Result<Self> {
        let allocate = |()| State::new(model.network, size, model.runtime.plan.share().map(|it| it.layers.clone()));
        let state = model.in_turn(Turn::Devices, || {
            if !lasting {
                return allocate(());
            }
            let device = model.device();
            // Fusion allocates when it runs an op, so the wait is inside.
            device.memory_persistent_allocations((), |()| allocate(()).inspect(|_| drop(device.sync())))
        })?;
        let graphs = model.can_be_captured().then(BTreeMap::new);
        let state = Rc::new(RefCell::new(state));
        Ok(Self {
            model,
            rounds: Rounds::new(model, state.clone()),
            feeds_head: false,
            state,
            sequences: size.sequences,
            bytes,
            graphs,
            pipeline: model.workers().map(|workers| Pipeline::new(workers, *size)).transpose()?,
            _lasting: lasting.then(|| Lasting(model)),
        })
    }

    /// Runs `work` on the caches, in its turn.
    pub fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.model.in_turn(Turn::Devices, || work(&mut self.state.borrow_mut()))
    }

    /// Whether decode steps have run, and all of them as hardware graphs.
    pub fn decodes_as_graph(&self) -> bool {
        let graphs = self.graphs.iter().flat_map(BTreeMap::values).map(DecodeGraph::is_hardware);
        graphs.chain(self.rounds.are_graphs()).reduce(|all, one| all && one).unwrap_or(false)
    }

    /// Copies out a sequence that has `length` tokens.
    pub fn snapshot(&self, slot: usize, length: usize) -> Result<Snapshot> {
        let mut snapshot = self.with_state(|state| state.snapshot(slot, length))?;
        self.pipeline.iter().try_for_each(|pipeline| pipeline.snapshot(slot, &mut snapshot)).map(|()| snapshot)
    }

    pub fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<()> {
        self.with_state(|state| state.restore(slot, snapshot))?;
        self.pipeline.iter_mut().try_for_each(|pipeline| pipeline.restore(slot, snapshot))
    }

    /// See [`Pipeline::check`].
    pub fn check_workers(&mut self) -> Result<()> {
        self.pipeline.iter_mut().try_for_each(Pipeline::check)
    }

    /// Runs `work`, and waits for it. After an error, the sequences in it may have been written in part.
    pub fn run(&mut self, work: Work) -> Result<Outcome> {
        let Some(mut pipeline) = self.pipeline.take() else { return self.run_here(work) };
        let outcome = pipeline.run(self, work);
        self.pipeline = Some(pipeline);
        outcome
    }

    /// Runs this process's share of the layers: from the tokens' ids, or from the stream that was `handed` over.
    pub fn run_stage(&mut self, work: Work, handed: Option<TensorData>) -> Result<(TensorData, Vec<ChosenExperts>)> {
        let outputs: Vec<usize> = (0..work.tokens.len()).collect();
        let Outcome { stream, routes, .. } = self.run_from(Work { outputs: &outputs, ..work }, handed)?;
        Ok((stream.expect("a share of the layers gives a stream"), routes))
    }

    /// [`run`](Self::run), without the workers.
    pub fn run_here(&mut self, work: Work) -> Result<Outcome> {
        self.run_from(work, None)
    }

    fn run_from(&mut self, work: Work, handed: Option<TensorData>) -> Result<Outcome> {
        let model = self.model;
        let is_decode_step =
            work.outputs.len() == work.tokens.len() && work.tokens.windows(2).all(|pair| pair[0].slot != pair[1].slot);
        let graph =
            (is_decode_step && work.trace.is_none() && self.graphs.is_some() && !matches!(work.kind, Kind::Finish(_)))
                .then(|| stage::padded_batch(work.tokens.len(), self.sequences.max(work.tokens.len())));
        match (work.kind, graph) {
            (Kind::Pass, Some(size)) if self.graphs.as_ref().is_some_and(|graphs| !graphs.contains_key(&size)) => {
                self.capture(size, &work)?;
            }
            (Kind::Round(round), _) => self.prepare_round([graph.unwrap_or(work.tokens.len()), round.count], &work)?,
            _ => (),
        }
        model.with_weights(Turn::Devices, || self.run_in_turn(work, graph, handed))
    }

    fn capture(&mut self, size: usize, work: &Work) -> Result<()> {
        let model = self.model;
        let scratch_pass = || scratch_pass(model, [size, 1], work.pages);
        // Compiling takes seconds, in which other devices can go on.
        model.with_weights(Turn::Devices, || {
            self.dry_run(&scratch_pass()?, work);
            Ok(())
        })?;
        let capture = || DecodeGraph::capture(model, &self.state, scratch_pass()?, self.feeds_head);
        let graph = model.with_weights(Turn::Capture, capture)?;
        self.graphs.get_or_insert_default().insert(size, graph);
        Ok(())
    }

    fn prepare_round(&mut self, size @ [count, drafts]: [usize; 2], work: &Work) -> Result<()> {
        let model = self.model;
        if self.rounds.has_steps(size) {
            return Ok(());
        }
        model.with_weights(Turn::Devices, || {
            let pass = scratch_pass(model, [count, drafts + 1], work.pages)?;
            dry_run::prepare(model, &pass, &mut self.state.borrow_mut(), None);
            Ok(())
        })?;
        model.with_weights(Turn::Capture, || self.rounds.prepare(size, work.pages, self.graphs.is_some()))
    }

    fn dry_run(&self, pass: &Pass, work: &Work) {
        let sample = |logits: Tensor<2>| {
            let mut draws = self.upload_draws(work, logits.dims()[0], &[]);
            self.sample(logits, &mut draws).map(drop)
        };
        let gives_logits = self.model.runtime.plan.share().is_none();
        dry_run::prepare(self.model, pass, &mut self.state.borrow_mut(), gives_logits.then_some(&sample));
    }

    /// `graph` is the padded size of a captured step that suits the work.
    fn run_in_turn(&mut self, mut work: Work, graph: Option<usize>, mut handed: Option<TensorData>) -> Result<Outcome> {
        // A pass that needs no logits still computes one row, so that its failure is seen here.
        let outputs = if work.outputs.is_empty() { &[0] } else { work.outputs };
        let rows = graph.unwrap_or(outputs.len());
        let is_launched = graph.is_none() && matches!(work.kind, Kind::Pass);
        let pieces = if is_launched { Pieces::of(self.model, &work, outputs)? } else { None };
        let mut pass = None;
        if let Some(pieces) = &pieces {
            self.dry_run(pieces.first(), &work);
        } else if is_launched {
            let mut whole = self.model.pass(&placed(work.tokens, 0, 0), work.pages, None)?;
            handed.take().into_iter().try_for_each(|stream| whole.set_stream(stream))?;
            let selects = outputs.len() < work.tokens.len();
            let pass = pass.insert(if selects { whole.with_outputs(outputs)? } else { whole });
            self.dry_run(pass, &work);
        }

        let start = Instant::now();
        // Copies may read what the last pass left unsettled.
        let stream = match work.kind {
            Kind::Round(Round { given: None, .. }) => self.rounds.settle(work.tokens, rows)?,
            Kind::Round(_) | Kind::Pass => self.rounds.settle(&[], 0)?,
            Kind::RoundStep(_) | Kind::Finish(_) => None,
        };
        for &copy in work.copies {
            match copy {
                CacheCopy::Page { from, to, tokens } => self.state.borrow_mut().copy_page(from, to, tokens),
                CacheCopy::Slot { from, to } => self.state.borrow_mut().copy_slot(from, to),
            }?;
        }
        self.state.borrow_mut().trace = work.trace.take();
        let mut verified = None;
        if let Kind::Round(Round { count, given }) = work.kind {
            verified = Some(self.rounds.verify([rows, count], work.tokens, given, stream, work.pages)?);
        }
        let mut steps = Steps { graph, pass, pieces, hidden: None, handed };
        let logits = self.logits(&work, &mut steps, 0, None);
        let trace = self.state.borrow_mut().trace.take();
        let logits = logits?;

        let mut outcome = Outcome::default();
        if !work.read.is_empty() {
            outcome.logits = self.read_rows(logits.clone(), work.read)?;
        }
        if self.model.runtime.plan.share().is_some() && matches!(work.kind, Kind::Pass) {
            let stream = logits.clone().narrow(0, 0, work.tokens.len()).try_into_data();
            outcome.stream = Some(stream.map_err(|error| self.failed(&error))?);
        } else if !work.draws.is_empty() || work.read.is_empty() {
            let mut draws = self.upload_draws(&work, rows, &work.masks.map_or_else(Vec::new, |masks| masks()));
            let mut drawn = vec![self.sample(logits.clone(), &mut draws)?];
            for step in 1..=work.more_steps {
                let logits = self.logits(&work, &mut steps, step, drawn.last().cloned())?;
                drawn.push(self.sample(logits, &mut draws)?);
            }
            let is_round = verified.is_some();
            outcome.drawn = self.read_tokens(drawn.into_iter().chain(verified))?;
            outcome.verified = outcome.drawn.pop_if(|_| is_round).unwrap_or_default();
            outcome.drawn.iter_mut().for_each(|ids| ids.truncate(work.draws.len()));
        }
        if let Some(hidden) = steps.hidden {
            self.rounds.leave(work.tokens, 1 + work.more_steps, work.pages, hidden.tensor());
        }
        outcome.step_time = start.elapsed() / (1 + work.more_steps as u32);
        if let Some(mut trace) = trace {
            for (layer, experts, ids) in trace.routes.drain(..) {
                outcome.routes.push((layer, experts, self.read(ids)?));
            }
            outcome.scores = trace.scores.take().unwrap_or_default();
            outcome.tensors = trace.activations.then_some((logits, trace));
        }
        Ok(outcome)
    }

    /// The logits of the work's pass, or of a later `step` whose tokens were `drawn` on the device.
    fn logits(
        &mut self,
        work: &Work,
        steps: &mut Steps,
        step: usize,
        drawn: Option<Tensor<1, Int>>,
    ) -> Result<Tensor<2>> {
        match work.kind {
            Kind::Round(_) => return Ok(self.rounds.logits(step)),
            Kind::RoundStep(first) => return Ok(self.rounds.logits(first + step)),
            Kind::Finish(stream) => {
                let (network, device) = (self.model.network, self.model.device());
                let x = Residual::new(Tensor::from_data(stream.clone(), (&device, network.vocabulary().dtype())));
                return Ok(network.logits(network.final_norm(x)?)?);
            }
            Kind::Pass => (),
        }
        let (size, handed) = (steps.graph, steps.handed.take());
        let overwrite = |pass: &mut Pass| {
            handed.into_iter().try_for_each(|stream| pass.set_stream(stream))?;
            pass.overwrite(&placed(work.tokens, step, size.unwrap_or(0)), drawn, work.pages, None)
        };
        let (logits, tape) = match self.graphs.as_mut().zip(size).and_then(|(graphs, size)| graphs.get_mut(&size)) {
            Some(graph) => (graph.replay(overwrite)?, graph.tape()),
            None if let Some(pieces) = &steps.pieces => {
                pieces.forward(self.model, &mut self.state.borrow_mut(), self.feeds_head)?
            }
            None => {
                let pass = steps.pass.as_mut().expect("work without a graph has a pass");
                if step > 0 {
                    overwrite(pass)?;
                }
                self.model.forward(pass, &mut self.state.borrow_mut(), self.feeds_head)?
            }
        };
        if let Some(hidden) = tape.hidden {
            let (tokens, count) = (work.tokens.len(), 1 + work.more_steps);
            let new = || GraphInput::new([tokens * count, hidden.dims()[1]], hidden.dtype(), &hidden.device());
            let all = steps.hidden.get_or_insert_with(new);
            all.overwrite_rows(hidden.narrow(0, 0, tokens), step, count).map_err(burn_moe_common::Error::from)?;
        }
        Ok(logits)
    }

    /// The work's draws, and an argmax for each further row of logits.
    fn upload_draws(&self, work: &Work, rows: usize, masks: &[(usize, Vec<u32>)]) -> Draws {
        let mut draws = work.draws.to_vec();
        draws.resize(rows, Draw::default());
        masks.iter().for_each(|(row, mask)| draws[*row].mask = mask);
        Draws::new(&draws, 1 + work.more_steps, &self.model.device())
    }

    fn sample(&self, logits: Tensor<2>, draws: &mut Draws) -> Result<Tensor<1, Int>> {
        Ok(self.model.runtime.ops.sample(logits, draws).map_err(burn_moe_common::Error::from)?)
    }

    /// Reads several lists of tokens with one wait for the device.
    fn read_tokens(&self, lists: impl Iterator<Item = Tensor<1, Int>>) -> Result<Vec<Vec<Option<u32>>>> {
        let steps = lists.fold(Transaction::default(), Transaction::register).try_execute();
        let steps = steps.map_err(|error| self.failed(&error))?;
        Ok(steps.iter().map(|ids| ids.iter::<i32>().map(|id| id.try_into().ok()).collect()).collect())
    }

    fn read_rows(&self, logits: Tensor<2>, rows: &[usize]) -> Result<Vec<f32>> {
        if rows.len() == logits.dims()[0] {
            return self.read(logits);
        }
        let rows: Vec<i32> = rows.iter().map(|&row| row as i32).collect();
        let rows = Tensor::from_data(rows.as_slice(), (&logits.device(), DType::I32));
        self.read(logits.select(0, rows))
    }

    /// Waits for the device, which is where a failed kernel or allocation shows.
    fn read<K: Basic, E: Element>(&self, values: Tensor<2, K>) -> Result<Vec<E>> {
        let data = values.try_into_data().map_err(|error| self.failed(&error))?;
        data.try_into_vec_as().map_err(|error| self.failed(&error))
    }

    fn failed(&self, error: &dyn std::fmt::Display) -> Error {
        let needed = ByteSize(self.bytes);
        Error::Device(format!("the device failed, in a session that needs about {needed}: {}", one_line(error)))
    }
}

/// The tokens' ids and places `step` positions on, padded to `size` with tokens that touch no cache.
pub(super) fn placed(tokens: &[Token], step: usize, size: usize) -> Vec<(u32, Place)> {
    let mut placed: Vec<_> =
        tokens.iter().map(|token| (token.id, Place::new(token.slot, token.position + step))).collect();
    placed.resize(size.max(tokens.len()), (0, Place::SCRATCH));
    placed
}

/// Copies the caches. The copy captures its own graphs.
impl Clone for Executor<'_> {
    fn clone(&self) -> Self {
        let state = Rc::new(RefCell::new(self.with_state(|state| state.clone())));
        Self {
            rounds: Rounds::new(self.model, state.clone()),
            state,
            graphs: self.graphs.as_ref().map(|_| BTreeMap::new()),
            pipeline: self.pipeline.as_ref().map(Pipeline::copied),
            _lasting: None,
            ..*self
        }
    }
}

/// Destroying a graph waits for its stream, so it needs a turn too.
impl Drop for Executor<'_> {
    fn drop(&mut self) {
        self.model.in_turn(Turn::Devices, || {
            self.graphs = None;
            self.rounds = Rounds::new(self.model, self.state.clone());
        });
    }
}

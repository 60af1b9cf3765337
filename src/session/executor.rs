//! Forward passes over one set of caches, for sessions and the scheduler alike.
//!
//! Reading a token back and launching the next step leaves a GPU idle for a good part of a step. So tokens are drawn
//! on the device, and several decode steps are queued at once, each taking its tokens from the one before.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Element, Int, Tensor, Transaction};
use burn_moe_checkpoint::one_line;
use burn_moe_common::{Pass, State, StateSize, Trace, stage};
use burn_moe_rocm::{DeviceInfo, Draw, Draws, PageTable, Place};
use bytesize::ByteSize;

use super::dry_run;
use super::graph::DecodeGraph;
use crate::model::ModelRef;
use crate::turn::Turn;
use crate::{Error, Result};

/// A token of a pass, and where it belongs.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub id: u32,
    pub slot: usize,
    pub position: usize,
}

/// A copy within the caches.
#[derive(Clone, Copy, Debug)]
pub enum CacheCopy {
    /// The keys and values of a page's first `tokens` tokens.
    Page { from: usize, to: usize, tokens: usize },
    /// The recurrent state in a slot.
    Slot { from: usize, to: usize },
}

type Masks = Vec<(usize, Vec<u32>)>;

/// One pass, and any decode steps that are queued behind it.
#[derive(Default)]
pub struct Work<'a> {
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
    /// The rows that were read.
    pub logits: Vec<f32>,
    /// Each sparse layer's index, its number of experts and the ids that were chosen, if there was a trace.
    pub routes: Vec<(usize, usize, Vec<i32>)>,
    /// The logits and the trace, if that asked for activations.
    pub tensors: Option<(Tensor<2>, Trace)>,
    /// What each step took, without any capture or dry run.
    pub step_time: Duration,
}

pub struct Executor<'m> {
    pub model: ModelRef<'m>,
    state: Rc<RefCell<State>>,
    sequences: usize,
    /// What it needs on the device, the weights included.
    bytes: u64,
    /// By padded number of sequences. `None` if the model cannot be captured.
    graphs: Option<BTreeMap<usize, DecodeGraph<'m>>>,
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
        let allocate = |()| State::new(model.network, size);
        let state = model.in_turn(Turn::Devices, || {
            if !lasting {
                return allocate(());
            }
            let device = model.device();
            // Fusion allocates when it runs an op, so the wait is inside.
            device.memory_persistent_allocations((), |()| allocate(()).inspect(|_| drop(device.sync())))
        })?;
        let graphs = model.can_be_captured().then(BTreeMap::new);
        Ok(Self {
            model,
            state: Rc::new(RefCell::new(state)),
            sequences: size.sequences,
            bytes,
            graphs,
            _lasting: lasting.then(|| Lasting(model)),
        })
    }

    /// Runs `work` on the caches, in its turn.
    pub fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.model.in_turn(Turn::Devices, || work(&mut self.state.borrow_mut()))
    }

    /// Whether decode steps have run, and all of them as hardware graphs.
    pub fn decodes_as_graph(&self) -> bool {
        self.graphs.as_ref().is_some_and(|graphs| !graphs.is_empty() && graphs.values().all(DecodeGraph::is_hardware))
    }

    /// Runs `work`, and waits for it. After an error, the sequences in it may have been written in part.
    pub fn run(&mut self, work: Work) -> Result<Outcome> {
        let model = self.model;
        let is_decode_step =
            work.outputs.len() == work.tokens.len() && work.tokens.windows(2).all(|pair| pair[0].slot != pair[1].slot);
        let graph = (is_decode_step && work.trace.is_none() && self.graphs.is_some())
            .then(|| stage::padded_batch(work.tokens.len(), self.sequences));
        if let Some(size) = graph.filter(|size| self.graphs.as_ref().is_some_and(|graphs| !graphs.contains_key(size))) {
            self.capture(size, &work)?;
        }
        model.with_weights(Turn::Devices, || self.run_in_turn(work, graph))
    }

    fn capture(&mut self, size: usize, work: &Work) -> Result<()> {
        let model = self.model;
        let scratch_pass = || Pass::paged(&vec![(0, Place::SCRATCH); size], work.pages, &model.device());
        // Compiling takes seconds, in which other devices can go on.
        model.with_weights(Turn::Devices, || {
            self.dry_run(&scratch_pass()?, [size, 0], work);
            Ok(())
        })?;
        let graph = model.with_weights(Turn::Capture, || DecodeGraph::capture(model, &self.state, scratch_pass()?))?;
        self.graphs.get_or_insert_default().insert(size, graph);
        Ok(())
    }

    fn dry_run(&self, pass: &Pass, size: [usize; 2], work: &Work) {
        dry_run::prepare(self.model, size, pass, &mut self.state.borrow_mut(), |logits| {
            let mut draws = self.upload_draws(work, logits.dims()[0], &[]);
            self.sample(logits, &mut draws).map(drop)
        });
    }

    /// `graph` is the padded size of a captured step that suits the work.
    fn run_in_turn(&mut self, mut work: Work, graph: Option<usize>) -> Result<Outcome> {
        // A pass that needs no logits still computes one row, so that its failure is seen here.
        let outputs = if work.outputs.is_empty() { &[0] } else { work.outputs };
        let rows = graph.unwrap_or(outputs.len());
        let mut pass = None;
        if graph.is_none() {
            let whole = Pass::paged(&placed(work.tokens, 0, 0), work.pages, &self.model.device())?;
            let selects = outputs.len() < work.tokens.len();
            let pass = pass.insert(if selects { whole.with_outputs(outputs)? } else { whole });
            self.dry_run(pass, [work.tokens.len(), if selects { rows } else { 0 }], &work);
        }

        let start = Instant::now();
        for &copy in work.copies {
            match copy {
                CacheCopy::Page { from, to, tokens } => self.state.borrow_mut().copy_page(from, to, tokens),
                CacheCopy::Slot { from, to } => self.state.borrow_mut().copy_slot(from, to),
            }?;
        }
        self.state.borrow_mut().trace = work.trace.take();
        let logits = self.forward(&work, graph, &mut pass, 0, None);
        let trace = self.state.borrow_mut().trace.take();
        let logits = logits?;

        let mut outcome = Outcome::default();
        if !work.read.is_empty() {
            outcome.logits = self.read_rows(logits.clone(), work.read)?;
        }
        if !work.draws.is_empty() || work.read.is_empty() {
            let mut draws = self.upload_draws(&work, rows, &work.masks.map_or_else(Vec::new, |masks| masks()));
            let mut drawn = vec![self.sample(logits.clone(), &mut draws)?];
            for step in 1..=work.more_steps {
                let logits = self.forward(&work, graph, &mut pass, step, drawn.last().cloned())?;
                drawn.push(self.sample(logits, &mut draws)?);
            }
            outcome.drawn = self.read_tokens(drawn, work.draws.len())?;
        }
        outcome.step_time = start.elapsed() / (1 + work.more_steps as u32);
        if let Some(mut trace) = trace {
            for (layer, experts, ids) in trace.routes.drain(..) {
                outcome.routes.push((layer, experts, self.read(ids)?));
            }
            outcome.tensors = trace.activations.then_some((logits, trace));
        }
        Ok(outcome)
    }

    /// The logits of the work's pass, or of a later `step` whose tokens were `drawn` on the device.
    fn forward(
        &mut self,
        work: &Work,
        graph: Option<usize>,
        pass: &mut Option<Pass>,
        step: usize,
        drawn: Option<Tensor<1, Int>>,
    ) -> Result<Tensor<2>> {
        let overwrite =
            |pass: &mut Pass| pass.overwrite(&placed(work.tokens, step, graph.unwrap_or(0)), drawn, work.pages);
        if let Some(graph) = self.graphs.as_mut().zip(graph).and_then(|(graphs, size)| graphs.get_mut(&size)) {
            return graph.replay(overwrite);
        }
        let pass = pass.as_mut().expect("work without a graph has a pass");
        if step > 0 {
            overwrite(pass)?;
        }
        let network = self.model.network;
        let state = &mut *self.state.borrow_mut();
        Ok(if DeviceInfo::of(&self.model.device()).is_host {
            // On one of the pool's threads, since from outside it every op would put this thread to sleep and wake it.
            rayon::scope(|_| network.forward(pass, state))
        } else {
            network.forward(pass, state)
        }?)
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

    /// The first `count` tokens of each step, with one wait for the device.
    fn read_tokens(&self, drawn: Vec<Tensor<1, Int>>, count: usize) -> Result<Vec<Vec<Option<u32>>>> {
        let steps = drawn.into_iter().fold(Transaction::default(), Transaction::register).try_execute();
        let steps = steps.map_err(|error| self.failed(&error))?;
        Ok(steps.iter().map(|ids| ids.iter::<i32>().take(count).map(|id| id.try_into().ok()).collect()).collect())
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
fn placed(tokens: &[Token], step: usize, size: usize) -> Vec<(u32, Place)> {
    let mut placed: Vec<_> =
        tokens.iter().map(|token| (token.id, Place::new(token.slot, token.position + step))).collect();
    placed.resize(size.max(tokens.len()), (0, Place::SCRATCH));
    placed
}

/// Copies the caches. The copy captures its own graphs.
impl Clone for Executor<'_> {
    fn clone(&self) -> Self {
        let state = Rc::new(RefCell::new(self.with_state(|state| state.clone())));
        Self { state, graphs: self.graphs.as_ref().map(|_| BTreeMap::new()), _lasting: None, ..*self }
    }
}

/// Destroying a graph waits for its stream, so it needs a turn too.
impl Drop for Executor<'_> {
    fn drop(&mut self) {
        self.model.in_turn(Turn::Devices, || self.graphs = None);
    }
}

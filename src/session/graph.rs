//! A decode step, captured once and replayed. Launching a step's few hundred kernels one by one takes
//! several times as long as running them.
//!
//! Each stage of the step is a graph. There is one, unless layers or experts are on other devices.

use std::cell::RefCell;
use std::rc::Rc;

use burn::tensor::{Device, Graph, Tensor, capture};
use burn_moe_common::stage::{self, Boundary, Crossing, Reached};
use burn_moe_common::{Error, Pass, State, Tape};
use burn_moe_rocm::{GraphInput, overlap_kernels};

use crate::Result;
use crate::contain::contain;
use crate::model::ModelRef;

type Launch<'m, T> = Box<dyn FnMut() -> burn_moe_common::Result<T> + 'm>;
type Kept<T> = std::result::Result<T, Rc<RefCell<Option<Error>>>>;

/// Work on one device that is done again and again on the same buffers.
pub enum Repeatable<'m, T> {
    Captured(Graph<Kept<T>, Box<dyn FnMut() -> Kept<T> + 'm>>),
    Launched(Launch<'m, T>),
}

impl<'m, T: Clone> Repeatable<'m, T> {
    /// Captures `launch` on `device`, which runs it several times. With no device, it is launched each time. It must
    /// own or borrow every tensor that it touches, and move none to another buffer.
    pub fn new(device: Option<&Device>, mut launch: impl FnMut() -> burn_moe_common::Result<T> + 'm) -> Self {
        let Some(device) = device else { return Self::Launched(Box::new(launch)) };
        let own = device.clone();
        let mut overlapped = move || {
            let output = launch()?;
            // SAFETY: weights and places are written only between replays, and a layer's projections come between two
            // uses of its caches.
            unsafe { overlap_kernels(&own) }?;
            Ok(output)
        };
        let kept = move || overlapped().map_err(|error| Rc::new(RefCell::new(Some(error))));
        Self::Captured(capture(device, Box::new(kept)))
    }

    fn is_hardware(&self) -> bool {
        matches!(self, Self::Captured(graph) if graph.is_hardware())
    }

    /// What the capture or the last replay gave.
    fn last(&self) -> Result<T> {
        let failed = || Error::Request("the captured step failed".into());
        let Self::Captured(graph) = self else { return Err(failed().into()) };
        graph.output().clone().map_err(|error| error.take().unwrap_or_else(failed).into())
    }

    /// Does the work. A graph's result is valid until its next replay.
    pub fn run(&mut self) -> Result<T> {
        match self {
            Self::Launched(launch) => return Ok(launch()?),
            // SAFETY: the closure keeps alive every buffer that it touched, and native ops never move them. This cannot
            // leave its thread, and the model's weights, which other threads may share, are only read.
            Self::Captured(graph) => contain(|| _ = unsafe { graph.replay() }),
        }
        .map_err(|cause| Error::Device(format!("the device failed: {cause}")))?;
        self.last()
    }
}

/// A graph holds raw buffers and belongs to one thread's stream; the `Rc`s keep it on that thread.
pub struct DecodeGraph<'m> {
    stages: Vec<StageGraph<'m>>,
    pass: Rc<RefCell<Pass>>,
}

struct StageGraph<'m> {
    graph: Repeatable<'m, (Reached, Tape)>,
    /// Where the residual stream comes in, unless the stage starts from the token ids.
    input: Option<Rc<RefCell<GraphInput>>>,
    /// How the stream leaves the stage before, once that is known to be the same in every replay.
    crossing: Option<Crossing>,
}

impl<'m> DecodeGraph<'m> {
    /// Captures `pass`. Capturing runs it several times, so its places must be outside the caches. If `taped`, it
    /// keeps its [`tape`](Self::tape).
    pub fn capture(model: ModelRef<'m>, state: &Rc<RefCell<State>>, pass: Pass, taped: bool) -> Result<Self> {
        let mut step = Self { stages: Vec::new(), pass: Rc::new(RefCell::new(pass)) };
        stage::walk(|from| step.add_stage(model, state, from, taped))?;
        if !step.is_hardware() {
            tracing::warn!("the decode step could not be captured as a graph, so its kernels are launched one by one");
        }
        Ok(step)
    }

    fn add_stage(
        &mut self,
        model: ModelRef<'m>,
        state: &Rc<RefCell<State>>,
        from: Option<Boundary>,
        taped: bool,
    ) -> Result<Reached> {
        let dtype = model.network.vocabulary().dtype();
        let device = from.as_ref().map_or_else(|| model.device(), |from| from.device.clone());
        let from = from.map(|from| (from.layer, Rc::new(RefCell::new(GraphInput::new(from.dims(), dtype, &device)))));
        let input = from.as_ref().map(|(_, input)| input.clone());
        let pass = self.pass.clone();
        let state = state.clone();
        let launch = move || {
            let from = from.as_ref().map(|(layer, input)| (*layer, input.borrow().tensor()));
            let state = &mut *state.borrow_mut();
            state.tape = taped.then(Tape::default);
            let reached = stage::run(model.network, from, &pass.borrow(), state);
            let tape = state.tape.take().unwrap_or_default();
            Ok((reached?, tape))
        };
        let graph = Repeatable::new(Some(&device), launch);
        Ok(self.stages.push_mut(StageGraph { graph, input, crossing: None }).graph.last()?.0)
    }

    /// What the last replay left for drafting.
    pub fn tape(&self) -> Tape {
        self.stages
            .iter()
            .filter_map(|stage| stage.graph.last().ok())
            .fold(Tape::default(), |all, (_, own)| all.then(own))
    }

    pub fn is_hardware(&self) -> bool {
        self.stages.iter().all(|stage| stage.graph.is_hardware())
    }

    /// The logits of the tokens that `overwrite` puts into its pass, valid until the next replay.
    pub fn replay(&mut self, overwrite: impl FnOnce(&mut Pass) -> burn_moe_common::Result<()>) -> Result<Tensor<2>> {
        overwrite(&mut self.pass.borrow_mut())?;
        let buffers_stay = self.is_hardware();
        let mut stages = self.stages.iter_mut();
        stage::walk(|from| {
            let StageGraph { graph, input, crossing } = stages.next().expect("a replay has the stages of its capture");
            if let Some((from, input)) = from.zip(input.as_ref()) {
                let known = crossing.take().unwrap_or_else(|| from.crossing());
                input.borrow_mut().overwrite(known.fetch()?).map_err(Error::from)?;
                *crossing = buffers_stay.then_some(known);
            }
            Ok(graph.run()?.0)
        })
    }
}

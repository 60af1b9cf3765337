//! A decode step, captured once and replayed. Launching a step's few hundred kernels one by one takes
//! several times as long as running them.
//!
//! Each stage of the step is a graph. There is one, unless layers or experts are on other devices.

use std::cell::RefCell;
use std::rc::Rc;

use burn::tensor::{Graph, Tensor, capture};
use burn_moe_common::stage::{self, Boundary, Crossing, Reached};
use burn_moe_common::{Error, Pass, State};
use burn_moe_rocm::GraphInput;

use crate::Result;
use crate::contain::contain;
use crate::model::ModelRef;

type Launch<'m> = Box<dyn FnMut() -> Option<Reached> + 'm>;

/// A graph holds raw buffers and belongs to one thread's stream; the `Rc`s keep it on that thread.
pub struct DecodeGraph<'m> {
    stages: Vec<StageGraph<'m>>,
    pass: Rc<RefCell<Pass>>,
    failure: Rc<RefCell<Option<Error>>>,
}

struct StageGraph<'m> {
    graph: Graph<Option<Reached>, Launch<'m>>,
    /// Where the residual stream comes in, unless the stage starts from the token ids.
    input: Option<Rc<RefCell<GraphInput>>>,
    /// How the stream leaves the stage before, once that is known to be the same in every replay.
    crossing: Option<Crossing>,
}

impl<'m> DecodeGraph<'m> {
    /// Captures `pass`. Capturing runs it several times, so its places must be outside the caches.
    pub fn capture(model: ModelRef<'m>, state: &Rc<RefCell<State>>, pass: Pass) -> Result<Self> {
        let mut step = Self { stages: Vec::new(), pass: Rc::new(RefCell::new(pass)), failure: Rc::default() };
        stage::walk(|from| step.add_stage(model, state, from))?;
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
    ) -> Result<Reached> {
        let dtype = model.network.vocabulary().dtype();
        let device = from.as_ref().map_or_else(|| model.device(), |from| from.device.clone());
        let from = from.map(|from| (from.layer, Rc::new(RefCell::new(GraphInput::new(from.dims(), dtype, &device)))));
        let input = from.as_ref().map(|(_, input)| input.clone());
        let pass = self.pass.clone();
        let failure = self.failure.clone();
        let state = state.clone();
        let launch: Launch = Box::new(move || {
            let from = from.as_ref().map(|(layer, input)| (*layer, input.borrow().tensor()));
            let reached = stage::run(model.network, from, &pass.borrow(), &mut state.borrow_mut());
            reached.map_err(|error| failure.replace(Some(error))).ok()
        });
        let stage = self.stages.push_mut(StageGraph { graph: capture(&device, launch), input, crossing: None });
        stage.graph.output().clone().ok_or_else(|| failed(&self.failure))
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
            let StageGraph { graph, input, crossing } = stages.next().ok_or_else(|| failed(&self.failure))?;
            if let Some((from, input)) = from.zip(input.as_ref()) {
                let known = crossing.take().unwrap_or_else(|| from.crossing());
                input.borrow_mut().overwrite(known.fetch()?).map_err(Error::from)?;
                *crossing = buffers_stay.then_some(known);
            }
            // SAFETY: the closure owns the pass, the input and the state and borrows the model, so every buffer that
            // it touched is alive, and native ops never move them. `DecodeGraph` cannot leave this thread, and the
            // model's weights, which other threads may share, are only read.
            let replayed = contain(|| _ = unsafe { graph.replay() });
            replayed.map_err(|cause| Error::Device(format!("the device failed: {cause}")))?;
            graph.output().clone().ok_or_else(|| failed(&self.failure))
        })
    }
}

fn failed(failure: &RefCell<Option<Error>>) -> crate::Error {
    failure.take().unwrap_or_else(|| Error::Request("the captured step failed".into())).into()
}

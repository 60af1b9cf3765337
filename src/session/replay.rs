//! A decode step, captured once and replayed. Launching a step's few hundred kernels one by one takes
//! several times as long as running them.
//!
//! Each stage of the step is a graph. There is one, unless layers or experts are on other devices.

use std::cell::RefCell;
use std::rc::Rc;

use burn::tensor::{Device, Graph, Tensor, capture};
use burn_moe_common::layers::Crossing;
use burn_moe_common::{Boundary, Error, Pass, Reached, State};
use burn_moe_rocm::{GraphInput, Place};

use crate::contain::contain;
use crate::{Model, Result};

type Step<'m> = Box<dyn FnMut() -> Option<Reached> + 'm>;

/// A graph holds raw buffers and belongs to one thread's stream; the `Rc`s keep it on that thread.
pub struct Replay<'m> {
    stages: Vec<Stage<'m>>,
    pass: Rc<RefCell<Pass>>,
    failure: Rc<RefCell<Option<Error>>>,
}

struct Stage<'m> {
    graph: Graph<Option<Reached>, Step<'m>>,
    /// Its first layer and where the stream comes in, unless it starts from the ids.
    from: Option<(usize, Rc<RefCell<GraphInput>>)>,
    /// Where the stream leaves, once that is known to be the same in every replay.
    exit: Option<Crossing>,
}

impl<'m> Replay<'m> {
    /// Captures a pass of these tokens. Capturing runs it several times, so their places must be outside the caches.
    pub fn capture(model: &'m Model, state: &Rc<RefCell<State>>, tokens: &[(u32, Place)]) -> Result<Self> {
        let pass = Rc::new(RefCell::new(Pass::new(tokens, &model.device())?));
        let mut replay = Self { stages: Vec::new(), pass, failure: Rc::default() };
        let mut reached = replay.add_stage(model, state, &model.device(), None)?;
        while let Reached::Boundary(Boundary { layer, device, .. }) = reached {
            let input = GraphInput::new([tokens.len(), model.network().config().hidden_size], model.dtype(), &device);
            reached = replay.add_stage(model, state, &device, Some((layer, Rc::new(RefCell::new(input)))))?;
        }
        if !replay.is_hardware() {
            tracing::warn!("the decode step could not be captured as a graph, so its kernels are launched one by one");
        }
        Ok(replay)
    }

    fn add_stage(
        &mut self,
        model: &'m Model,
        state: &Rc<RefCell<State>>,
        device: &Device,
        from: Option<(usize, Rc<RefCell<GraphInput>>)>,
    ) -> Result<Reached> {
        let (pass, failure, state, input) = (self.pass.clone(), self.failure.clone(), state.clone(), from.clone());
        let step: Step = Box::new(move || {
            let from = input.as_ref().map(|(layer, input)| (*layer, input.borrow().tensor()));
            let reached = model.network().stage(from, &pass.borrow(), &mut state.borrow_mut());
            reached.map_err(|error| failure.replace(Some(error))).ok()
        });
        let stage = self.stages.push_mut(Stage { graph: capture(device, step), from, exit: None });
        stage.graph.output().clone().ok_or_else(|| failed(&self.failure))
    }

    pub fn is_hardware(&self) -> bool {
        self.stages.iter().all(|stage| stage.graph.is_hardware())
    }

    /// The logits of the tokens that `overwrite` puts into its pass, valid until the next run.
    pub fn run(&mut self, overwrite: impl FnOnce(&mut Pass) -> burn_moe_common::Result<()>) -> Result<Tensor<2>> {
        overwrite(&mut self.pass.borrow_mut())?;
        let mut stream = None;
        for Stage { graph, from, exit } in &mut self.stages {
            if let (Some(stream), Some((_, input))) = (stream.take(), from) {
                input.borrow_mut().overwrite(stream).map_err(Error::from)?;
            }
            // SAFETY: the step owns the pass, the input and the state and borrows the model, so every buffer that it
            // touched is alive, and native ops never move them. `Replay` cannot leave this thread, and the
            // model's weights, which other threads may share, are only read.
            let replayed = contain(|| _ = unsafe { graph.replay() });
            replayed.map_err(|cause| Error::Device(format!("the device failed: {cause}")))?;
            match graph.output() {
                Some(Reached::Logits(logits)) => return Ok(logits.clone()),
                Some(Reached::Boundary(boundary)) => {
                    let crossing = exit.take().unwrap_or_else(|| boundary.stream.clone().leave());
                    stream = Some(crossing.fetch()?);
                    *exit = graph.is_hardware().then_some(crossing);
                }
                _ => break,
            }
        }
        Err(failed(&self.failure))
    }
}

fn failed(failure: &RefCell<Option<Error>>) -> crate::Error {
    failure.take().unwrap_or_else(|| Error::Request("the captured step failed".into())).into()
}

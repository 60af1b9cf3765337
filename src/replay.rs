//! A decode step, captured once and replayed. Launching a step's few hundred kernels one by one takes
//! several times as long as running them.

use std::cell::RefCell;
use std::rc::Rc;

use burn::tensor::{Graph, Tensor, capture};
use burn_moe_common::{Error, Pass, State};
use burn_moe_rocm::Place;

use crate::{Model, Result};

type Step<'m> = Box<dyn FnMut() -> Option<Tensor<2>> + 'm>;

/// A graph holds raw buffers and belongs to one thread's stream; the `Rc`s keep it on that thread.
pub struct Replay<'m> {
    graph: Graph<Option<Tensor<2>>, Step<'m>>,
    pass: Rc<RefCell<Pass>>,
    failure: Rc<RefCell<Option<Error>>>,
}

impl<'m> Replay<'m> {
    /// Captures a pass of `tokens` tokens. Capturing runs it several times, all outside the caches.
    pub fn capture(model: &'m Model, state: Rc<RefCell<State>>, tokens: usize) -> Result<Self> {
        let device = model.device();
        let pass = Rc::new(RefCell::new(Pass::new(&vec![(0, Place::SCRATCH); tokens], &device)?));
        let failure = Rc::new(RefCell::new(None));
        let step: Step = Box::new({
            let (pass, failure) = (pass.clone(), failure.clone());
            move || {
                let logits = model.network().forward(&pass.borrow(), &mut state.borrow_mut());
                logits.map_err(|error| failure.replace(Some(error))).ok()
            }
        });
        let graph = capture(&device, step);
        if !graph.is_hardware() {
            tracing::warn!("the decode step could not be captured as a graph, so its kernels are launched one by one");
        }
        Ok(Self { graph, pass, failure })
    }

    pub fn is_hardware(&self) -> bool {
        self.graph.is_hardware()
    }

    /// The logits of the tokens that `overwrite` puts into its pass, valid until the next run.
    pub fn run(&mut self, overwrite: impl FnOnce(&mut Pass) -> burn_moe_common::Result<()>) -> Result<Tensor<2>> {
        overwrite(&mut self.pass.borrow_mut())?;
        // SAFETY: the step owns the pass and the state and borrows the model, so every buffer that it
        // touched is alive, and native ops never move them. `Replay` cannot leave this thread, and the
        // model's weights, which other threads may share, are only read.
        let logits = unsafe { self.graph.replay() }.clone();
        logits.ok_or_else(|| {
            self.failure.take().unwrap_or_else(|| Error::Request("the captured step failed".into())).into()
        })
    }
}

//! A scheduler that runs one sequence at a time, whenever its caller asks for a token.

use std::collections::VecDeque;

use super::scheduler::Limits;
use super::{EngineOptions, Scheduler, Sequence, SequenceId, Step, Usage};
use crate::model::ModelRef;
use crate::session::Executor;
use crate::{Cancel, FinishReason, Result};

pub struct Inline<'m> {
    scheduler: Scheduler<'m>,
    /// The sequence that has not ended yet, and its switch.
    current: Option<(SequenceId, Option<Cancel>)>,
    /// Steps that were queued ahead, and have not been asked for yet.
    ready: VecDeque<Result<Step>>,
    usage: Usage,
    finish: Option<FinishReason>,
}

impl<'m> Inline<'m> {
    /// Room for one sequence of `context` tokens. The fit check is that of a session of this size, which is what
    /// `LoadOptions::with_room_for` plans for. It leaves out the few states and the page that reuse takes.
    pub fn new(model: ModelRef<'m>, context: usize, reuse_prefixes: bool) -> Result<Self> {
        let mut options = EngineOptions::default().with_sequences(1).with_context(context);
        options.pool.reuse_prefixes = reuse_prefixes;
        let size = model.runtime.plan.whole_pool(model.network, &options.pool)?;
        let memory = model.runtime.plan.memory_for(model.network, 1, context);
        memory.check()?;
        let scheduler = Scheduler::with_executor(Executor::new(model, &size, memory.total(), false)?, size, &options)?;
        Ok(Self { scheduler, current: None, ready: VecDeque::new(), usage: Usage::default(), finish: None })
    }

    pub fn limits(&self) -> Limits {
        self.scheduler.limits()
    }

    /// Starts a sequence, in place of any that has not ended.
    pub fn start(&mut self, sequence: Sequence) {
        self.end(FinishReason::Cancelled);
        self.finish = sequence.early_end().filter(|&reason| reason == FinishReason::Length);
        self.usage = sequence.usage;
        let cancel = sequence.options.cancel.clone();
        let id = self.scheduler.queue(sequence, None);
        self.scheduler.admit();
        self.usage.cached_tokens = self.scheduler.cached_tokens(id);
        self.current = Some((id, cancel));
    }

    /// The sequence's next step, unless it has ended.
    pub fn next_step(&mut self) -> Option<Result<Step>> {
        let (_, cancel) = self.current.as_ref()?;
        if !self.ready.is_empty() && cancel.as_ref().is_some_and(Cancel::is_cancelled) {
            self.ready =
                [Ok(Step { finish: Some(FinishReason::Cancelled), usage: self.usage, ..Step::default() })].into();
        }
        while self.ready.is_empty() && !self.scheduler.is_idle() {
            self.ready.extend(self.scheduler.step().into_iter().map(|(_, step)| step));
        }
        let step = self.ready.pop_front()?;
        match &step {
            Ok(step) => {
                self.usage = step.usage;
                step.finish.into_iter().for_each(|reason| self.end(reason));
            }
            Err(_) => self.current = None,
        }
        Some(step)
    }

    /// Ends the sequence for this reason.
    pub fn end(&mut self, reason: FinishReason) {
        self.current.take().into_iter().for_each(|(id, _)| self.scheduler.cancel(id));
        self.ready.clear();
        self.finish = Some(reason);
    }

    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish
    }

    /// The last sequence's tokens, up to the last step that was given out.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

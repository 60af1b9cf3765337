use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use burn_moe_common::{Architecture, StateSize};

use super::intake::Intake;
use super::scheduler::Limits;
use super::worker::{self, Job, Status, stopped};
use super::{EngineOptions, Reply, Request, Scheduler};
use crate::chat::ChatTemplate;
use crate::{CacheUse, Error, Model, Result, Tokenizer};

/// What the main thread of a program gets on Linux. Kernels are described by deeply nested calls.
const STACK_BYTES: usize = 8 << 20;

/// A [`Scheduler`] on a thread of its own, with a tokenizer. Clones share it, from any thread or async task.
///
/// The thread ends when the last clone and the last [`Reply`] have been dropped. That drop waits for its current pass.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    tokenizer: Arc<Tokenizer>,
    /// Without one, the engine still continues raw prompts.
    template: Result<ChatTemplate>,
    limits: Limits,
    size: StateSize,
    status: Arc<Mutex<Status>>,
    /// Closes when the thread ends.
    alive: async_channel::Receiver<()>,
    /// Dropped before the thread is joined, which ends it.
    jobs: mpsc::Sender<Vec<Job>>,
    _thread: Joined,
}

/// An engine's sequences, and its model's caches of experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// Those that have a slot.
    pub running: usize,
    /// Those that wait for a slot or for pages.
    pub waiting: usize,
    /// How the model's caches of experts have done, if it has any.
    pub expert_cache: Option<CacheUse>,
}

/// A thread that is waited for, so that no process exits while it frees a GPU's memory.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        // A logits processor may own the last handle, and is dropped on the engine's own thread.
        if let Some(thread) = self.0.take().filter(|own| own.thread().id() != thread::current().id()) {
            drop(thread.join());
        }
    }
}

impl Engine {
    /// Allocates the pool and starts the thread. Conversations take the model's own chat template.
    pub fn new<A: Architecture + 'static>(
        model: impl Into<Arc<Model<A>>>,
        tokenizer: impl Into<Arc<Tokenizer>>,
        options: &EngineOptions,
    ) -> Result<Self> {
        let tokenizer = tokenizer.into();
        Self::start(model.into(), ChatTemplate::of(&tokenizer), tokenizer, options.clone())
    }

    /// [`new`](Self::new), with any chat template.
    pub fn with_template<A: Architecture + 'static>(
        model: impl Into<Arc<Model<A>>>,
        tokenizer: impl Into<Arc<Tokenizer>>,
        template: ChatTemplate,
        options: &EngineOptions,
    ) -> Result<Self> {
        Self::start(model.into(), Ok(template), tokenizer.into(), options.clone())
    }

    fn start<A: Architecture + 'static>(
        model: Arc<Model<A>>,
        template: Result<ChatTemplate>,
        tokenizer: Arc<Tokenizer>,
        options: EngineOptions,
    ) -> Result<Self> {
        let (jobs, groups) = mpsc::channel();
        let (started, start) = mpsc::channel();
        let status = Arc::<Mutex<Status>>::default();
        let (own_tokenizer, own_status) = (tokenizer.clone(), status.clone());
        let (living, alive) = async_channel::bounded(1);
        let run = move || {
            let _living = living;
            match Scheduler::new(&model, &options) {
                Ok(scheduler) => {
                    drop(started.send(Ok((scheduler.limits(), scheduler.size()))));
                    worker::serve(scheduler, &own_tokenizer, &groups, &own_status);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };
        let thread = thread::Builder::new().name("burn-moe engine".into()).stack_size(STACK_BYTES).spawn(run);
        let thread = thread.map_err(|error| Error::Device(format!("cannot start the engine's thread: {error}")))?;
        let thread = Joined(Some(thread));
        let (limits, size) = start.recv().map_err(|_| stopped())??;
        Ok(Self(Arc::new(Shared { tokenizer, template, limits, size, status, alive, jobs, _thread: thread })))
    }

    /// Queues a request, unless it does not suit the model. The prompt is rendered and tokenised on the calling thread,
    /// which takes milliseconds for thousands of tokens.
    pub fn submit(&self, request: Request) -> Result<Reply> {
        self.submit_all([request])?.pop().ok_or_else(stopped)
    }

    /// Queues all of the requests, or none. They take their share of the slots as one, so that others can run too.
    ///
    /// For several replies to one prompt, repeat its request with other seeds. The prompt is then read only once.
    pub fn submit_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Reply>> {
        let mut intake = Intake::new(self, self.0.limits);
        let prepared = requests.into_iter().map(|request| intake.prepare(request));
        let (jobs, replies) = prepared.collect::<Result<(Vec<Job>, Vec<Reply>)>>()?;
        self.0.jobs.send(jobs).map_err(|_| stopped())?;
        Ok(replies)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    /// The chat template, or why conversations are refused.
    pub fn template(&self) -> Result<&ChatTemplate> {
        self.0.template.as_ref().map_err(|error| Error::Template(error.to_string()))
    }

    /// The size of its pool, and the most tokens in a sequence.
    pub fn size(&self) -> StateSize {
        self.0.size
    }

    /// Its sequences, as of the start of the current pass.
    pub fn load(&self) -> Load {
        self.0.status.lock().unwrap_or_else(PoisonError::into_inner).load
    }

    /// Why it cannot run requests now, if one of the model's [workers](crate::remote) has failed. It goes on by itself
    /// when that is back.
    pub fn outage(&self) -> Option<String> {
        self.0.status.lock().unwrap_or_else(PoisonError::into_inner).outage.clone()
    }

    /// Completes if the engine's thread has panicked. Every request fails from then on, since its caches cannot be
    /// trusted.
    pub async fn stopped(&self) {
        let _closed = self.0.alive.recv().await;
    }
}

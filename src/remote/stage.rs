//! What a worker does for one client: it loads the layers that it is given, and runs passes through them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};

use burn_moe_common::{Architecture, LoadOptions, Pass, Share, Snapshot, StateSize, Trace};
use burn_moe_rocm::{DeviceInfo, PageTable};

use super::message::{Assignment, Description, Identity, Reply, Request, StagePass, is_stream};
use crate::model::ModelRef;
use crate::session::{Executor, Work};
use crate::turn::Turn;
use crate::{Drafts, Error, Model, Result};

/// The model that a worker was started with.
pub struct Hosted {
    pub path: PathBuf,
    pub options: LoadOptions,
}

impl Hosted {
    pub fn describe<A: Architecture>(&self) -> Result<Description> {
        let model = Model::open_as::<A>(&self.path, &self.options)?;
        let devices = model.plan().memory.devices.iter().take(1 + self.options.more_devices.len());
        let memory = devices.map(|device| device.limit.unwrap_or(u64::MAX)).fold(0, u64::saturating_add);
        let identity: Identity = super::identity::of(&self.path, self.options.lora.as_deref())?;
        Ok(Description { identity, memory, prefill_tokens: DeviceInfo::of(&self.options.device).prefill_tokens })
    }

    fn load<A: Architecture>(&self, assignment: Assignment) -> Result<Model<A>> {
        let Assignment { layers, dtype, cache_type, sequences, context, pool } = assignment;
        let mut options = self.options.clone().with_room_for(sequences, context).with_drafts(Drafts::Fixed(0));
        (options.dtype, options.cache_type) = (dtype.or(options.dtype), cache_type.or(options.cache_type));
        (options.share, options.pool) = (Some(Share { layers, has_vocabulary: false }), pool);
        Model::load_as(&self.path, &options)
    }

    /// Answers requests until the client has gone.
    pub fn serve<A: Architecture>(&self, requests: &Receiver<Request>, replies: &Sender<Reply>) {
        let answer =
            |reply: Result<Reply>| drop(replies.send(reply.unwrap_or_else(|it| Reply::Failed(it.to_string()))));
        let mut next = requests.recv().ok();
        while let Some(request) = next.take() {
            match request {
                Request::Describe => answer(self.describe::<A>().map(Reply::Described)),
                Request::Unload => answer(Ok(Reply::Done)),
                Request::Load(assignment) => match self.load::<A>(assignment.clone()) {
                    Ok(model) => {
                        let (first, last) = (assignment.layers.start, assignment.layers.end.saturating_sub(1));
                        tracing::info!("a client has loaded the layers {first} to {last}");
                        answer(Ok(Reply::Done));
                        next = Stage::new(model.erased()).serve(requests, answer);
                        drop(model);
                        self.options
                            .more_devices
                            .iter()
                            .chain([&self.options.device])
                            .for_each(|it| it.memory_cleanup());
                        tracing::info!("the layers {first} to {last} have been freed");
                        continue;
                    }
                    Err(error) => answer(Err(error)),
                },
                _ => answer(Err(Error::Input("it has loaded no layers".into()))),
            }
            next = requests.recv().ok();
        }
    }
}

struct Stage<'m> {
    model: ModelRef<'m>,
    caches: BTreeMap<u64, (Executor<'m>, StateSize)>,
    snapshots: BTreeMap<u64, Snapshot>,
    last_id: u64,
}

fn unknown(id: u64) -> Error {
    Error::Input(format!("it has nothing numbered {id}"))
}

impl<'m> Stage<'m> {
    fn new(model: ModelRef<'m>) -> Self {
        Self { model, caches: BTreeMap::new(), snapshots: BTreeMap::new(), last_id: 0 }
    }

    /// Returns the request that ends its work, unless the client has gone.
    fn serve(mut self, requests: &Receiver<Request>, answer: impl Fn(Result<Reply>)) -> Option<Request> {
        loop {
            match requests.recv().ok()? {
                request @ (Request::Load(_) | Request::Unload) => return Some(request),
                request => answer(self.handle(request)),
            }
        }
    }

    fn executor(&self, id: u64) -> Result<&(Executor<'m>, StateSize)> {
        self.caches.get(&id).ok_or_else(|| unknown(id))
    }

    fn handle(&mut self, request: Request) -> Result<Reply> {
        let ModelRef { network, runtime } = self.model;
        let id = self.last_id + 1;
        match request {
            Request::Pool(options) => return Ok(Reply::Sized(runtime.plan.memory_for_pool(network, &options)?.size)),
            Request::Run(id, pass) => {
                let (executor, size) = self.caches.get_mut(&id).ok_or_else(|| unknown(id))?;
                return run(executor, size, pass);
            }
            Request::Open(mut size) => {
                size.cache_type = runtime.plan.cache_type;
                let memory = runtime.plan.memory_for_size(network, size);
                memory.check()?;
                self.caches.insert(id, (Executor::new(self.model, &size, memory.total(), true)?, size));
            }
            Request::Copy(from) => drop(self.caches.insert(id, self.executor(from)?.clone())),
            Request::Snapshot { caches, slot, length } => {
                let snapshot = self.executor(caches)?.0.with_state(|state| state.snapshot(slot, length))?;
                self.snapshots.insert(id, snapshot);
            }
            Request::Restore { caches, slot, snapshot } => {
                let snapshot = self.snapshots.get(&snapshot).ok_or_else(|| unknown(snapshot))?;
                self.executor(caches)?.0.with_state(|state| state.restore(slot, snapshot))?;
                return Ok(Reply::Done);
            }
            Request::Free(id) => {
                self.caches.remove(&id);
                self.model.in_turn(Turn::Devices, || self.snapshots.remove(&id));
                return Ok(Reply::Done);
            }
            _ => return Ok(Reply::Done),
        }
        self.last_id = id;
        Ok(Reply::Made(id))
    }
}

/// The ops check the order of the tokens, and each page and copy.
fn run(executor: &mut Executor, size: &StateSize, pass: StagePass) -> Result<Reply> {
    let StagePass { copies, tokens, pages, stream, wants_routes } = pass;
    let shape = [tokens.len(), executor.model.network.config().hidden_size];
    let slots = tokens.iter().map(|token| token.slot).chain(pages.iter().flatten().map(|&(slot, _)| slot));
    if !(1..=Pass::MAX_TOKENS.max(size.sequences)).contains(&tokens.len()) || !is_stream(&stream, shape) {
        return Err(Error::Input(format!("a pass of {} tokens has a stream of {:?}", tokens.len(), stream.shape())));
    } else if slots.max() >= Some(size.slots) || tokens.iter().any(|token| token.position >= size.context) {
        return Err(Error::Input(format!("a token is outside {} slots of {} positions", size.slots, size.context)));
    }
    let mut table = None;
    if let Some(pages) = pages {
        let new = PageTable::new(size.pages, size.page_size, size.context).map_err(burn_moe_common::Error::from)?;
        let table = table.insert(new);
        pages.into_iter().for_each(|(slot, pages)| *table.pages_mut(slot) = pages);
    }
    let (pages, trace) = (table.as_ref(), wants_routes.then(Trace::default));
    let work = Work { copies: &copies, tokens: &tokens, pages, trace, ..Work::default() };
    executor.run_stage(work, Some(stream)).map(|(stream, routes)| Reply::Ran(stream, routes))
}

//! A model's workers, as its client sees them.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use burn_moe_checkpoint::one_line;
use burn_moe_common::{LoadOptions, PoolOptions};
use burn_moe_rocm::DeviceInfo;

use super::connection::Connection;
use super::message::{Assignment, Description, Identity, Reply, Request};
use crate::{Error, Result};

/// After a worker that answers has refused, the waits before the next attempts double from the first to the longest.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// One worker, and the layers that it is to hold.
pub struct Link {
    address: String,
    identity: Arc<Identity>,
    assignment: Assignment,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Connection>,
    is_loaded: bool,
    /// Counts the times that whatever the worker had made was lost.
    losses: u64,
    refusal: Option<Refusal>,
}

/// Why the last attempt to load failed, when, and how long that answer stands.
struct Refusal {
    message: String,
    at: Instant,
    wait: Duration,
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the layers {:?} on {}", self.assignment.layers, self.address)
    }
}

fn failure(address: &str, cause: &str) -> Error {
    Error::Worker(format!("the worker at {address} failed: {}", one_line(&cause)))
}

/// A worker's description of itself, unless it has another model.
fn described(address: &str, reply: Reply, identity: &Identity) -> Result<Description> {
    let description = match reply {
        Reply::Described(description) => description,
        Reply::Failed(cause) => return Err(failure(address, &cause)),
        _ => return Err(failure(address, "it did not describe itself")),
    };
    let theirs = &description.identity;
    match identity.keys().chain(theirs.keys()).find(|&name| identity.get(name) != theirs.get(name)) {
        Some(name) => Err(failure(address, &format!("its copy of the model differs from this one in {name}"))),
        None => Ok(description),
    }
}

fn connect(address: &str, identity: &Identity) -> Result<(Connection, Description)> {
    let failed = |cause: String| failure(address, &cause);
    let connection = Connection::probe(address).and_then(Connection::open).map_err(failed)?;
    let description = described(address, connection.call(&Request::Describe).map_err(failed)?, identity)?;
    Ok((connection, description))
}

impl Link {
    pub fn unexpected(&self) -> Error {
        failure(&self.address, "its reply does not suit the request")
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn exchange(&self, state: &mut State, request: &Request) -> Result<Reply> {
        let lost = || Err("it has lost this model's caches".into());
        match state.connection.as_ref().map_or_else(lost, |connection| connection.call(request)) {
            Ok(Reply::Failed(cause)) => {
                // Its device or its files may have failed for good, so it is to start anew.
                if matches!(request, Request::Run(..)) {
                    (state.is_loaded, state.losses) = (false, state.losses + 1);
                }
                Err(failure(&self.address, &cause))
            }
            Ok(reply) => Ok(reply),
            Err(cause) => {
                *state = State { losses: state.losses + 1, ..State::default() };
                Err(failure(&self.address, &cause))
            }
        }
    }

    /// Connects again and loads the layers, as far as that is needed.
    fn ready(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.lock();
        if state.is_loaded {
            return Ok(state);
        }
        // A worker that has been away may come back changed, so its refusal is forgotten.
        let refusal = state.refusal.take();
        let address = Connection::probe(&self.address).map_err(|cause| failure(&self.address, &cause))?;
        let refusal = match refusal {
            Some(refusal) if refusal.at.elapsed() < refusal.wait => refusal,
            earlier => {
                let Err(error) = self.load(&mut state, address) else { return Ok(state) };
                let wait = earlier.map_or(FIRST_WAIT, |it| (2 * it.wait).min(LONGEST_WAIT));
                Refusal { message: error.to_string(), at: Instant::now(), wait }
            }
        };
        Err(Error::Worker(state.refusal.insert(refusal).message.clone()))
    }

    fn load(&self, state: &mut State, address: SocketAddr) -> Result<()> {
        if state.connection.is_none() {
            state.connection = Some(Connection::open(address).map_err(|cause| failure(&self.address, &cause))?);
        }
        self.exchange(state, &Request::Unload)?;
        described(&self.address, self.exchange(state, &Request::Describe)?, &self.identity)?;
        self.exchange(state, &Request::Load(self.assignment.clone())).map(|_| state.is_loaded = true)
    }

    /// Sends a request that makes something.
    pub fn make(self: &Arc<Self>, request: &Request) -> Result<Handle> {
        let mut state = self.ready()?;
        let reply = self.exchange(&mut state, request)?;
        self.handle(reply, state.losses)
    }

    fn handle(self: &Arc<Self>, reply: Reply, losses: u64) -> Result<Handle> {
        let Reply::Made(id) = reply else { return Err(self.unexpected()) };
        Ok(Handle { link: self.clone(), losses, id })
    }
}

/// Caches or a snapshot on a worker, which are freed with it.
#[derive(Debug)]
pub struct Handle {
    link: Arc<Link>,
    losses: u64,
    pub id: u64,
}

impl Handle {
    /// Whether the worker no longer has it.
    pub fn is_lost(&self) -> bool {
        self.link.lock().losses != self.losses
    }

    /// Sends a request about it.
    pub fn call(&self, request: &Request) -> Result<Reply> {
        let mut state = self.link.lock();
        if state.losses != self.losses {
            return Err(failure(&self.link.address, "it has lost this session's caches"));
        }
        self.link.exchange(&mut state, request)
    }

    /// [`call`](Self::call), for a request that makes something.
    pub fn make(&self, request: &Request) -> Result<Self> {
        self.link.handle(self.call(request)?, self.losses)
    }

    pub fn unexpected(&self) -> Error {
        self.link.unexpected()
    }

    pub fn is_on(&self, link: &Arc<Link>) -> bool {
        Arc::ptr_eq(&self.link, link)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A worker that cannot be reached frees it by itself.
        drop(self.call(&Request::Free(self.id)));
    }
}

/// The workers that have layers, in their order.
#[derive(Clone, Debug, Default)]
pub struct Workers {
    pub links: Vec<Arc<Link>>,
    /// The most tokens in a piece of a prompt, of which each stage works on one at a time.
    pub piece: usize,
}

impl Workers {
    /// Connects to those that `options` name. `divide` takes their memory, and returns where each one's layers start
    /// and where the last one's end. Returns the workers, and the number of layers that stay here.
    pub fn connect(
        model: &Path,
        options: &LoadOptions,
        divide: impl FnOnce(&[u64]) -> Vec<usize>,
    ) -> Result<(Self, usize)> {
        #[cfg(feature = "remote")]
        let identity = Arc::new(super::identity::of(model, options.lora.as_deref())?);
        #[cfg(not(feature = "remote"))]
        let (identity, _) = (Arc::new(Identity::new()), model);
        let addresses = &options.workers;
        if let Some((_, twice)) = addresses.iter().enumerate().find(|&(at, address)| addresses[..at].contains(address))
        {
            return Err(Error::Input(format!("the worker at {twice} is named twice")));
        }
        let found = addresses.iter().map(|address| connect(address, &identity)).collect::<Result<Vec<_>>>()?;
        let bounds = divide(&found.iter().map(|(_, description)| description.memory).collect::<Vec<_>>());

        let LoadOptions { dtype, cache_type, sequences, context, .. } = *options;
        let (mut links, mut most) = (Vec::new(), DeviceInfo::of(&options.device).prefill_tokens);
        for ((address, (connection, description)), bounds) in addresses.iter().zip(found).zip(bounds.windows(2)) {
            let (layers, pool) = (bounds[0]..bounds[1], options.pool.clone());
            if !layers.is_empty() {
                most = most.min(description.prefill_tokens);
                let assignment = Assignment { layers, dtype, cache_type, sequences, context, pool };
                let state = Mutex::new(State { connection: Some(connection), ..State::default() });
                links.push(Arc::new(Link { address: address.clone(), identity: identity.clone(), assignment, state }));
            }
        }
        Ok((Self { links, piece: (most / 2).max(1) }, bounds[0]))
    }

    /// What the user is told of each.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.links.iter().map(|link| {
            let layers = &link.assignment.layers;
            format!("the worker at {} runs the layers {} to {}", link.address, layers.start, layers.end - 1)
        })
    }

    /// Has all of them load their layers while `here` runs.
    pub fn load_beside<T>(&self, here: impl FnOnce() -> Result<T>) -> Result<T> {
        std::thread::scope(|scope| {
            let loads: Vec<_> = self.links.iter().map(|link| scope.spawn(|| link.ready().map(drop))).collect();
            let result = here()?;
            loads.into_iter().try_for_each(|load| load.join().expect("a load does not panic")).map(|()| result)
        })
    }

    /// The most tokens that a pool with these options can have on all of them.
    pub fn pool_tokens(&self, options: &PoolOptions) -> Result<usize> {
        let of_link = |link: &Arc<Link>| match link.exchange(&mut *link.ready()?, &Request::Pool(options.clone()))? {
            Reply::Sized(size) => {
                Ok(size.tokens().saturating_sub(usize::from(options.reuse_prefixes) * size.page_size))
            }
            _ => Err(link.unexpected()),
        };
        self.links.iter().try_fold(usize::MAX, |least, link| Ok(least.min(of_link(link)?)))
    }
}

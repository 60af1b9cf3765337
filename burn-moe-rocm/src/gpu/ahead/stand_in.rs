//! A CubeCL server that only has kernels compiled: each once, by a pool of threads that own real servers.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, mpsc};

use burn::tensor::StreamId;
use cubecl::bytes::Bytes;
use cubecl::device_handle::DeviceHandle;
use cubecl::dry_run::LaunchMode;
use cubecl::future::DynFut;
use cubecl::profile::ProfileDuration;
use cubecl::server::*;
use cubecl::{CubeKernel, MemoryAllocationMode};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl_runtime::client::Client;
use cubecl_runtime::id::KernelId;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{ManagedMemoryHandle, StreamMemoryReport};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::storage::{ComputeStorage, ManagedResource};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// The most threads that compile at once. A compiler takes over 100 MB, and a pass has about this many large kernels.
const MOST_THREADS: usize = 16;

thread_local! {
    static COMPILER: RefCell<Option<Box<dyn Server>>> = const { RefCell::new(None) };
}

/// A client whose `flush` waits until all that it was given to launch is in the kernel cache.
pub fn start<R: Runtime>(real: &Client) -> Option<Client> {
    let device = real.service_id().device;
    let utilities: Arc<ServerUtilities> = DeviceHandle::<R::Server>::new(device).utilities().downcast().ok()?;
    // CubeCL would ask it to time each launch.
    if utilities.logger.profile_level().is_some() {
        return None;
    }
    let threads = std::thread::available_parallelism().ok()?.get().min(MOST_THREADS);
    let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("compiler-{index}"));
    let server = StandIn::<R::Server> {
        device,
        utilities,
        // The same panic comes again at the real launch, where it is reported.
        pool: pool.panic_handler(drop).build().ok()?,
        known: HashSet::new(),
        pending: Vec::new(),
        real: PhantomData,
    };
    // Under another device id, the stand-in has a thread of its own.
    Client::try_init(DeviceId { type_id: !device.type_id, ..device }, server).ok()
}

struct StandIn<S> {
    device: DeviceId,
    utilities: Arc<ServerUtilities>,
    pool: ThreadPool,
    known: HashSet<KernelId>,
    /// A channel for each kernel that was sent to the pool, which hangs up when that kernel is compiled.
    pending: Vec<mpsc::Receiver<()>>,
    real: PhantomData<fn() -> S>,
}

fn only_launches() -> ! {
    unreachable!("a stand-in is given only launches")
}

impl<S: ServerStorage> Server for StandIn<S> {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        _: KernelArguments,
        stream: StreamId,
        _: LaunchMode,
    ) {
        if !self.known.insert(kernel.id()) {
            return;
        }
        let device = self.device;
        let (working, done) = mpsc::channel();
        self.pending.push(done);
        self.pool.spawn_fifo(move || {
            COMPILER.with_borrow_mut(|server| {
                let server = server.get_or_insert_with(|| Box::new(S::init(device)));
                // SAFETY: a skipped launch compiles its kernel, and touches no buffer.
                unsafe { server.launch(kernel, count, KernelArguments::new(), stream, LaunchMode::Skip) };
            });
            drop(working);
        });
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.pending.drain(..).for_each(|done| done.iter().for_each(drop));
        Ok(())
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        only_launches()
    }

    fn end_profile(&mut self, _: StreamId, _: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        only_launches()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Result<(), ServerError> {
        only_launches()
    }

    fn read(&mut self, _: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        only_launches()
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        only_launches()
    }

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        only_launches()
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        only_launches()
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}

impl<S: ServerStorage> ServerStorage for StandIn<S> {
    type Storage = S::Storage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<<S::Storage as ComputeStorage>::Resource>, ServerError> {
        only_launches()
    }
}

impl<S: ServerStorage> DeviceService for StandIn<S> {
    fn init(_: DeviceId) -> Self {
        unreachable!("`start` registers a stand-in")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl<S> ServerCommunication for StandIn<S> {}

impl<S> fmt::Debug for StandIn<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the stand-in for {}", self.device)
    }
}

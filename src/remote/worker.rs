//! A worker's server.

use std::cell::RefCell;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use burn::tensor::{DType, TensorData};
use burn_flex::{Flex, FlexTensor};
use burn_moe_common::{Architecture, LoadOptions};
use burn_remote::ir::{CustomOpIr, HandleContainer, ScalarIr};
use burn_remote::server::{AuthorizationRequest, BackendServer, WebSocketTransport};

use super::connection::{decode, encode};
use super::key;
use super::message::{OP, Reply, Request};
use super::stage::Hosted;
use crate::{BuiltIn, Error, Result};

/// The longest that a client waits for a sign of life.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// Compiling a kernel recurses deeply.
const STACK_BYTES: usize = 8 << 20;

/// Hosts some layers of a model for each client that connects, and frees them when it has gone.
///
/// Whoever has its key can make it compute anything, use up its memory, and connect to other addresses, as Burn's
/// server lets them. They cannot name a file.
///
/// ```no_run
/// use burn_moe::remote::Worker;
/// use burn_moe::{DeviceChoice, LoadOptions};
///
/// let options = LoadOptions::new(&DeviceChoice::Auto.open()?);
/// Worker::bind("DeepSeek-V2-Q4_K_M.gguf", &options, ([127, 0, 0, 1], 7070).into())?.serve()?;
/// # Ok::<(), burn_moe::Error>(())
/// ```
pub struct Worker {
    server: BackendServer<Flex>,
    listener: TcpListener,
    address: SocketAddr,
}

/// The thread that holds a client's layers. It ends when this is dropped.
struct Client {
    requests: Sender<Request>,
    replies: Receiver<Reply>,
    is_busy: bool,
}

thread_local! {
    /// Burn tells an op nothing of its session, but gives each session a thread, which ends with it.
    static CLIENT: RefCell<Option<Client>> = const { RefCell::new(None) };
}

impl Client {
    fn start<A: Architecture>(hosted: Arc<Hosted>) -> Self {
        let ((requests, queue), (answers, replies)) = (channel(), channel());
        let thread = std::thread::Builder::new().name("burn-moe stage".into()).stack_size(STACK_BYTES);
        // A thread that does not start shows as one that has stopped.
        drop(thread.spawn(move || hosted.serve::<A>(&queue, &answers)));
        Self { requests, replies, is_busy: false }
    }

    fn answer(&mut self, request: Request) -> Reply {
        match (request, self.is_busy) {
            (Request::Wait, true) => (),
            (Request::Wait, false) | (_, true) => return Reply::Failed("a request came out of turn".into()),
            (request, false) => drop(self.requests.send(request)),
        }
        let reply = self.replies.recv_timeout(HEARTBEAT);
        self.is_busy = matches!(reply, Err(RecvTimeoutError::Timeout));
        // A panic makes Burn close the session, after which the client connects anew.
        assert!(!matches!(reply, Err(RecvTimeoutError::Disconnected)), "the thread of a client's layers has stopped");
        reply.unwrap_or(Reply::Pending)
    }
}

/// The bytes of the op's tensor, or else of its scalars.
fn argument(handles: &mut HandleContainer<<Flex as burn_remote::ir::BackendIr>::Handle>, op: &CustomOpIr) -> Vec<u8> {
    let Some(tensor) = op.inputs.first() else {
        let word = |scalar: &ScalarIr| if let ScalarIr::UInt(word) = *scalar { word } else { 0 };
        return op.scalars.iter().flat_map(|scalar| word(scalar).to_le_bytes()).collect();
    };
    handles.get_int_tensor::<Flex>(tensor).into_data().as_bytes().to_vec()
}

impl Worker {
    /// Checks the model at `path`, and listens on `address`. No weight is read until a client asks.
    ///
    /// # Errors
    ///
    /// If the model cannot be opened or the address cannot be bound; and if that is not on loopback, and
    /// [`KEY_VARIABLE`](super::KEY_VARIABLE) is not set.
    pub fn bind(path: impl AsRef<Path>, options: &LoadOptions, address: SocketAddr) -> Result<Self> {
        Self::bind_as::<BuiltIn>(path, options, address)
    }

    /// [`bind`](Self::bind), for an [architecture of your own](crate::architecture).
    ///
    /// # Errors
    ///
    /// The same.
    pub fn bind_as<A: Architecture>(
        path: impl AsRef<Path>,
        options: &LoadOptions,
        address: SocketAddr,
    ) -> Result<Self> {
        let key = key::of_worker(address.ip()).map_err(Error::Input)?;
        if !options.workers.is_empty() {
            return Err(Error::Input("a worker cannot have workers of its own".into()));
        }
        let hosted = Arc::new(Hosted { path: path.as_ref().into(), options: options.clone() });
        crate::Model::open_as::<A>(&hosted.path, options)?;

        let listen = || {
            let listener = TcpListener::bind(address)?;
            // Connections inherit it, so that the end of a long reply does not wait for an acknowledgement.
            socket2::SockRef::from(&listener).set_tcp_nodelay(true)?;
            // Burn's keep-alive probes notice a lost client only while no reply is on its way.
            #[cfg(target_os = "linux")]
            socket2::SockRef::from(&listener).set_tcp_user_timeout(Some(Duration::from_secs(30)))?;
            listener.local_addr().map(|address| (listener, address))
        };
        let (listener, address) =
            listen().map_err(|error| Error::Input(format!("cannot listen on {address}: {error}")))?;

        let authorize = move |request: AuthorizationRequest<'_>| {
            if key::admits(&key, request.credential.as_bytes()) {
                return Ok(());
            }
            tracing::warn!("refused a {} with another key", request.client);
            Err("another key".to_owned())
        };
        let server = BackendServer::<Flex>::new([Default::default()]).with_authorizer(authorize);
        let server = server.with_custom_op(OP, move |handles, op, _| {
            let start = || Client::start::<A>(hosted.clone());
            let answer = |request: Request| {
                CLIENT.with_borrow_mut(|client| {
                    // A client that has given up waiting leaves in the middle of a pass, which then runs to its end.
                    match client.take_if(|client| client.is_busy && matches!(request, Request::Unload)) {
                        Some(_) => Reply::Done,
                        None => client.get_or_insert_with(start).answer(request),
                    }
                })
            };
            let reply = encode(&decode(&argument(handles, op)).map_or_else(Reply::Failed, answer));
            let length = [reply.len()];
            let reply = FlexTensor::from_data(TensorData::from_bytes_vec(reply, length, DType::U8));
            op.outputs.first().into_iter().for_each(|out| handles.register_int_tensor::<Flex>(&out.id, reply.clone()));
        });
        Ok(Self { server, listener, address })
    }

    /// The address that it listens on, with the port that was chosen if it was 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves clients until the process ends.
    ///
    /// # Errors
    ///
    /// If the server cannot start or go on.
    pub fn serve(self) -> Result<()> {
        let failed = |error: &dyn std::fmt::Display| Error::Worker(format!("the worker has stopped: {error}"));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let serving = self.server.serve_async(WebSocketTransport::from_listener(self.listener));
        runtime.map_err(|error| failed(&error))?.block_on(serving).map_err(|error| failed(&error))
    }
}

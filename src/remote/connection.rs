//! One session on Burn's remote backend, with the time limits that it lacks.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use burn::tensor::{DType, Shape, TensorData};
use burn_remote::ir::{CustomOpIr, OperationIr, ScalarIr, TensorIr, TensorStatus};
use burn_remote::{ConnectError, HostSpec, RemoteChannel, RouterClient};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::message::{OP, RELEASE};
use super::{KEY_VARIABLE, Reply, Request, key};

/// How long a worker may say nothing.
const SILENCE: Duration = Duration::from_secs(10);
/// How long it may go on saying that it works on anything but a load.
const LONGEST_WORK: Duration = Duration::from_secs(600);
/// Up to this size, a request is among the op's scalars. A tensor would be a write of its own, and since Burn's client
/// leaves Nagle's algorithm on, the op would then wait some 40 ms for that to be acknowledged.
const INLINE_BYTES: usize = 1 << 20;

type Outcome<T> = Result<T, String>;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = format!("{RELEASE}\n").into_bytes();
    rmp_serde::encode::write(&mut bytes, message).expect("messages are plain data");
    bytes
}

/// Bytes after the message are padding.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Outcome<T> {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
    match (parts.next().unwrap_or_default(), parts.next()) {
        (release, Some(rest)) if release == RELEASE.as_bytes() => rmp_serde::from_slice(rest)
            .map_err(|error| format!("a message cannot be read, as from another build: {error}")),
        (release, _) => {
            Err(format!("it runs burn-moe {:.32}, and this is {RELEASE}", release.escape_ascii().to_string()))
        }
    }
}

/// Burn's calls can block for ever, so they run on a thread of their own.
pub struct Connection {
    requests: Sender<Vec<u8>>,
    replies: Receiver<Outcome<Vec<u8>>>,
}

impl Connection {
    /// Finds where an HTTP server answers at `address`. Burn keeps a thread for every attempt to connect, so this comes
    /// first. A tunnel accepts connections even while nothing is behind it.
    pub fn probe(address: &str) -> Outcome<SocketAddr> {
        let ask = |address: SocketAddr| {
            let mut stream = TcpStream::connect_timeout(&address, SILENCE)?;
            stream.set_read_timeout(Some(SILENCE))?;
            stream.write_all(b"HEAD /probe HTTP/1.0\r\n\r\n")?;
            stream.read_exact(&mut [0]).map_err(|_| std::io::Error::other("it does not answer"))?;
            Ok(address)
        };
        let mut reached = Err(std::io::Error::other("no such host"));
        for address in address.to_socket_addrs().map_err(|error| error.to_string())? {
            reached = reached.or_else(|_| ask(address));
        }
        reached.map_err(|error| error.to_string())
    }

    pub fn open(address: SocketAddr) -> Outcome<Self> {
        let host = HostSpec::websocket(&format!("ws://{address}")).with_credential(key::credential(address.ip())?);

        let ((requests, queue), (answers, replies)) = (channel(), channel());
        let thread = std::thread::Builder::new().name("burn-moe link".into());
        thread.spawn(move || converse(&host, &queue, &answers)).map_err(|error| error.to_string())?;
        let connection = Self { requests, replies };
        connection.receive().map(|_| connection)
    }

    /// After an error, the connection is of no more use.
    pub fn call(&self, request: &Request) -> Outcome<Reply> {
        let start = Instant::now();
        let mut bytes = encode(request);
        loop {
            // If the thread has ended, the wait for its answer says so.
            drop(self.requests.send(bytes));
            match decode(&self.receive()?)? {
                Reply::Pending if start.elapsed() > LONGEST_WORK && !matches!(request, Request::Load(_)) => {
                    return Err(format!("a pass has not ended within {} minutes", LONGEST_WORK.as_secs() / 60));
                }
                Reply::Pending => bytes = encode(&Request::Wait),
                reply => return Ok(reply),
            }
        }
    }

    fn receive(&self) -> Outcome<Vec<u8>> {
        self.replies.recv_timeout(SILENCE).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => Err(format!("it has not answered for {} seconds", SILENCE.as_secs())),
            RecvTimeoutError::Disconnected => Err("the connection has closed".into()),
        })
    }
}

/// Connects, and then passes each request on.
fn converse(host: &HostSpec, requests: &Receiver<Vec<u8>>, replies: &Sender<Outcome<Vec<u8>>>) {
    let client = match host.connect(0) {
        Ok(device) => burn_router::get_client::<RemoteChannel>(&device),
        Err(ConnectError::Unauthorized) => {
            return drop(replies.send(Err(format!("it refused the key; set {KEY_VARIABLE} to the worker's"))));
        }
        Err(error) => return drop(replies.send(Err(error.to_string()))),
    };
    drop(replies.send(Ok(Vec::new())));
    // Burn cannot close a session, so the worker is told to free what it holds.
    for request in requests.iter().chain([encode(&Request::Unload)]) {
        let out = TensorIr::uninit(client.create_empty_handle(), Shape::new([1]), DType::U8);
        let mut op = CustomOpIr::new(OP, &[], std::slice::from_ref(&out));
        if request.len() <= INLINE_BYTES {
            let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
            op.scalars = request.chunks(8).map(|bytes| ScalarIr::UInt(word(bytes))).collect();
        } else {
            let length = [request.len()];
            op.inputs.push(client.register_tensor_data(TensorData::new(request, length)).into_ir());
        }
        client.register_op(OperationIr::Custom(op));
        let read = client.read_tensor_async(TensorIr { status: TensorStatus::ReadWrite, ..out });
        let reply = burn::tensor::read_sync(read).map_err(|_| "the connection has closed".to_owned());
        drop(replies.send(reply.map(|data| data.as_bytes().to_vec())));
    }
}
